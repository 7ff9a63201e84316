"""When a rank dies, freezes or fails, the others say so in a few lines, and none waits at its exit."""

import atexit
import signal
import sys
from contextlib import suppress
from functools import partial

import pytest
import torch.distributed as dist

from ner_trainer.cli import main
from tests.support.commands import flags
from tests.support.faults import around_loss, freeze_at_step, signal_at_step
from tests.support.ranks import Ranks, outcomes_on, train_with

pytestmark = pytest.mark.distributed

FAULTS = {"dies": partial(signal_at_step, 2, rank=1), "freezes": partial(freeze_at_step, 2)}


def command_line(options, prepare):
    prepare()
    main(flags(options))


@pytest.mark.parametrize(
    ("sharding", "fault"),
    [
        ("none", "freezes"),
        ("fsdp", "dies"),
        pytest.param("zero3", "freezes", marks=pytest.mark.slow),
        pytest.param("none", "dies", marks=pytest.mark.exhaustive),
        pytest.param("fsdp", "freezes", marks=pytest.mark.exhaustive),
        pytest.param("zero3", "dies", marks=[pytest.mark.slow, pytest.mark.exhaustive]),
    ],
)
def test_a_lost_peer_is_explained_and_the_same_command_resumes(options, monkeypatch, sharding, fault):
    """Under zero3 this also shows that DeepSpeed waits no longer than our own group."""
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    options |= {"sharding": sharding, "checkpointing_steps": 2, "ddp_timeout": 30}
    with Ranks(2, command_line, options, FAULTS[fault]) as ranks:
        ranks.processes[0].join(120)
        assert ranks.processes[0].exitcode == 1
        log = ranks.log(0)
    assert "Traceback" not in log
    for part in ("Error: Rank 0 of 2 lost contact", "log of the rank that does not say this", "same command resumes"):
        assert part in log.splitlines()[-1]
    assert outcomes_on(2, train_with, options)[0].metrics["train"]["resumed_from_step"] == 2


def test_the_watchdog_explains_a_rank_that_is_aborted_as_by_nccl(options):
    with Ranks(2, train_with, options, partial(signal_at_step, 2, signal.SIGABRT, rank=0)) as ranks:
        ranks.outcomes()
        ranks.wait_until(lambda: "Rank 0 of 2 was ended from outside" in ranks.log(0), while_running=False)
        assert "ended from outside" not in ranks.log(1)


def fail_as_nccl_does(kind):
    def fail(*_):
        raise dist.DistBackendError(
            f"NCCL error in: NCCLUtils.cpp:94\n{kind}: a call failed.\nLast error:\nNo space left"
        )

    around_loss(fail)


@pytest.mark.parametrize(
    ("kind", "message"), [("ncclSystemError", "NCCL failed (No space left)"), ("ncclRemoteError", "lost contact")]
)
def test_nccls_own_failure_is_not_blamed_on_a_peer(options, kind, message):
    for error in outcomes_on(2, train_with, options, partial(fail_as_nccl_does, kind)):
        assert message in str(error)


def fail(*_):
    raise ValueError("a bug in the user's task")


def closes_the_group_at_exit(options, failing):
    """Under NCCL, closing would wait for the other rank."""
    closed = []
    dist.destroy_process_group = lambda: closed.append(True)
    with suppress(Exception):
        train_with(options, partial(around_loss, fail, rank=0) if failing == "train" else None)
    if failing == "script":
        sys.last_value = ValueError()
    atexit._run_exitfuncs()
    return bool(closed)


@pytest.mark.parametrize("failing", [None, "train", "script"])
def test_the_group_is_closed_at_exit_only_if_nothing_failed(options, failing):
    assert outcomes_on(2, closes_the_group_at_exit, options, failing) == [failing is None] * 2
