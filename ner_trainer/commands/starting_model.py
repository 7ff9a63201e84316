"""Which model a run starts from, and at which commits it takes that and its teacher from the hub.

Rank 0 decides for all. A new run goes by its text and the hub's main branch, and one that resumes by its identity.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from datasets import Dataset

from ner_trainer.config import DEFAULT_ENCODER, MULTILINGUAL_ENCODER, TrainConfig
from ner_trainer.console import log, silenced
from ner_trainer.data.fingerprints import Fingerprints
from ner_trainer.engine.distributed import Cluster
from ner_trainer.engine.identity import RunIdentity
from ner_trainer.engine.task import identify_data
from ner_trainer.errors import InputError
from ner_trainer.launch import JobContext
from ner_trainer.runtime.pretrained import cached_commit, latest_commit, pinned
from ner_trainer.tasks import package_of
from ner_trainer.tasks.tokenizer_fit import choose_model, may_replace_model


class _Start(NamedTuple):
    """The options with the model to train, and the commits of the hub models that they name."""

    config: TrainConfig
    commits: dict[str, str]


def earlier_commits(
    config: TrainConfig, earlier: Sequence[RunIdentity], cluster: Cluster
) -> AbstractContextManager[None]:
    """Pin the commits of a run that this one may resume, for what reads a model before the data. A collective."""
    return pinned(cluster.on_main(lambda: _start_of(config, earlier[0]).commits if earlier else {}))


@contextmanager
def starting_model(
    config: TrainConfig,
    corpora: Mapping[str, Dataset],
    earlier: Sequence[RunIdentity],
    cluster: Cluster,
    split_from: Sequence[Fingerprints] = (),
) -> Iterator[TrainConfig]:
    """Yield the options with the model to train, and pin the hub's models inside the block. A collective."""

    def decide() -> tuple[str, dict[str, str]]:
        """Return the model and the commits. The other options stay each rank's own, as their paths may differ."""
        if not (start := _resumed_start(config, corpora, earlier, split_from)):
            start = _Start(replace(config, model_name_or_path=choose_model(config, corpora)), {})
        return str(start.config.model_name_or_path), _with_latest_commits(start)

    # A download, or reading a teacher's text, may outlast --ddp_timeout.
    with pinned({}):
        model, commits = cluster.broadcast(cluster.with_heartbeat(lambda: decide() if cluster.is_main else ("", {})))
    for name, commit in commits.items():
        log.info(f"This run takes {name} at commit {commit}.")
    with pinned(commits):
        yield config if config.states_model else replace(config, model_name_or_path=model)


def _with_latest_commits(start: _Start) -> dict[str, str]:
    """Return a start's commits, with the latest one for each hub model that has none yet."""
    commits = dict(start.commits)
    for name in _hub_models(start.config):
        try:
            if name not in commits and (commit := latest_commit(name)):
                commits[name] = commit
        except InputError as error:
            if name != start.config.teacher:
                raise
            raise InputError(f"--teacher cannot be used. {error}") from None
    return commits


def _resumed_start(
    config: TrainConfig,
    corpora: Mapping[str, Dataset],
    earlier: Sequence[RunIdentity],
    split_from: Sequence[Fingerprints],
) -> _Start | None:
    """Return the start of the earlier run that this one resumes, or None if there is none."""
    if not (earlier and (_hub_models(config) or may_replace_model(config))):
        return None
    if not JobContext.from_environment().is_restartable:  # it is this run, or this one will be refused
        return _start_of(config, earlier[0])
    # A job keeps the checkpoints of every version of its data, and on new data it starts afresh.
    starts = [_start_of(config, run) for run in earlier]
    for start in (start for number, start in enumerate(starts) if start not in starts[:number]):
        with suppress(InputError), silenced(), pinned(start.commits):  # a new start meets the same fault, or is refused
            data = identify_data(package_of(config.task).build(start.config, corpora, earlier, split_from))
            if any(run.get("data") == data for run, other in zip(earlier, starts, strict=True) if other == start):
                return start
    return None


def _start_of(config: TrainConfig, run: RunIdentity) -> _Start:
    """Return the model and the commits of an earlier run. If it recorded none, the cache's are the best guess."""
    model = run.get("model_name_or_path")
    if may_replace_model(config) and model in (DEFAULT_ENCODER, MULTILINGUAL_ENCODER):
        config = replace(config, model_name_or_path=str(model))
    commits = {name: run.get("commits", {}).get(name) or cached_commit(name) for name in _hub_models(config)}
    return _Start(config, {name: commit for name, commit in commits.items() if commit})


def _hub_models(config: TrainConfig) -> list[str]:
    """List those of the teacher and the starting model that are not folders."""
    names = map(str, filter(None, (config.teacher, config.model_name_or_path)))
    return [name for name in names if not os.path.isdir(name)]  # noqa: PTH112 (pathlib raises for a long name)
