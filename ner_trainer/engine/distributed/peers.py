"""What a rank says when another dies or freezes, and how it leaves without waiting for ranks that may never come."""

import atexit
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from ner_trainer.errors import LOST_CONTACT, TrainingError, first_line

RESUME = "The same command resumes from the last checkpoint."
# gloo raises plain RuntimeErrors. Most name its source file, but not the one that follows a timeout.
GLOO_FAILURE = re.compile(r"gloo[/\\]transport|timeout caused pair closure")
NCCL_SETUP_FAILURE = re.compile(r"nccl(?:System|UnhandledCuda|Internal)Error|ncclInvalid")
# It prints its argument if its standard input closes before a byte has come.
WITNESS = "import sys; sys.stdin.read(1) or print(sys.argv[1], file=sys.stderr)"

_ranks_in_step = True


def close_group_at_exit() -> None:
    atexit.register(_close_group)


def _close_group() -> None:
    """Closing is a collective under NCCL. After a failure it would hang, and hide this exit from the launcher."""
    script_failed = hasattr(sys, "last_value")  # Python sets this when it prints an uncaught exception
    if dist.is_initialized() and _ranks_in_step and not script_failed:
        dist.destroy_process_group()


@contextmanager
def among_peers(timeout: int) -> Iterator[None]:
    """Wrap all that a rank does in its group."""
    global _ranks_in_step
    if not dist.is_initialized() or dist.get_world_size() == 1:
        yield
        return
    who = f"Rank {dist.get_rank()} of {dist.get_world_size()}"
    last_words = (
        f"{who} was ended from outside. If NCCL reports a timeout or a remote error above, or the launcher another "
        "rank's exit, that rank died or froze: its log has the cause. Otherwise this one was killed, as when a node "
        f"is pre-empted or runs out of RAM. {RESUME}"
    )
    _ranks_in_step = False
    with _saying_if_killed(last_words):
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, dist.DistBackendError) and NCCL_SETUP_FAILURE.search(str(error)):
                raise TrainingError(
                    f"{who}: NCCL failed ({str(error).strip().splitlines()[-1].rstrip('.')}). Unless another rank died "
                    "first, check the driver, free GPU memory, the size of /dev/shm and NCCL_SOCKET_IFNAME. "
                    "NCCL_DEBUG=INFO says more, and --ddp_backend gloo does without NCCL."
                ) from error
            if not (isinstance(error, dist.DistError) or GLOO_FAILURE.search(str(error))):
                raise
            detail = first_line(error).rpartition("] ")[2].partition(". ")[0].rstrip(".")
            raise TrainingError(
                f"{who} {LOST_CONTACT} ({detail}): one died, or gave no answer for {timeout} s (--ddp_timeout). "
                "The cause is in the log of the rank that does not say this. If that log just stops, the rank froze "
                f"or was killed, as when a node is pre-empted or runs out of RAM. {RESUME}"
            ) from error
    _ranks_in_step = True


@contextmanager
def _saying_if_killed(message: str) -> Iterator[None]:
    """NCCL raises nothing when a peer is lost: it aborts the process. Only another process can speak after that."""
    command = [sys.executable, "-I", "-S", "-c", WITNESS, message]
    # In a session of its own, since launchers kill a rank's whole process group.
    witness = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
    try:
        yield
    finally:
        witness.communicate(b".")
