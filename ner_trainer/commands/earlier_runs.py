"""What a run builds on: its starting model and teacher at their commits, and the runs whose split it keeps.

Releases up to 8d6dfc4 wrote no fingerprints. Those of their runs are made from the run's data, if that is unchanged.

Rank 0 decides for all. A new run goes by its text and the hub's main branch, and one that resumes by its identity.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from datasets import Dataset

from ner_trainer.config import DEFAULT_ENCODER, MULTILINGUAL_ENCODER, TrainConfig
from ner_trainer.console import log, silenced
from ner_trainer.data.corpus import load_corpus
from ner_trainer.data.fingerprints import Fingerprints, RowMask
from ner_trainer.data.records import ReadOptions
from ner_trainer.data.splits import complete_splits, read_splits, splits_as_released
from ner_trainer.engine.checkpoint import RunIdentity
from ner_trainer.engine.distributed import Cluster
from ner_trainer.engine.run_dir import OPTIONS_FILE, RECORD_FILE, SPLIT_FILES
from ner_trainer.engine.task import identify_data
from ner_trainer.errors import InputError
from ner_trainer.launch import JobContext
from ner_trainer.manifest import FINGERPRINTS_FILE, find_fingerprints, find_model
from ner_trainer.runtime.pretrained import cached_commit, latest_commit, pinned
from ner_trainer.storage import FINGERPRINTS_OPENING, first_bytes, is_world_readable, read_json
from ner_trainer.tasks import Model, package_of, read_config, saved_settings
from ner_trainer.tasks.ner.examples import as_words, hash_in_context
from ner_trainer.tasks.ner.tagger import saved_name
from ner_trainer.tasks.tokenizer_fit import choose_model, may_replace_model

DIGEST_KEY = "fingerprints"  # in a model's settings


class Lineage(NamedTuple):
    """The earlier runs that a run builds on."""

    parents: Sequence[Fingerprints] = ()  # of its starting model and its teacher, where ner_trainer trained those
    split_from: Sequence[Fingerprints] = ()  # of the runs whose split it keeps
    is_private: bool = False  # whether some of those are for their owner alone


def find_lineage(config: TrainConfig) -> Lineage:
    """Find the fingerprints of a run's starting model, its teacher and --split_from, and say which split is kept."""
    stated = [read_split_from(str(config.split_from))] if config.states_earlier_run else []
    models = [str(model) for model in (config.model_name_or_path, config.teacher) if model]
    found = {model: fingerprints_of(model, stated) for model in models if saved_settings(read_config(model))}
    known = {model: its for model, its in found.items() if its}
    for model in found.keys() - known.keys():
        log.warning(
            f"What {model} was trained on is unknown, since {Path(model).name}.fingerprints is not beside it. If this "
            "data has any of that text, the scores will be too high. If you have its run, pass that as --split_from."
        )
    keeps_theirs = not config.split_from and config.holdout_fraction > 0  # 0 asks to train on everything
    sources = [str(config.split_from)] if stated else list(known) if keeps_theirs else []
    for source in sources:
        log.info(f"What was held out or trained on for {source} keeps its side.")
    paths = [Path(source).expanduser() for source in {*sources, *known}]
    files = [file for path in paths for file in (path, path / FINGERPRINTS_FILE, *find_fingerprints(path))]
    files = [file for file in files if file.is_file()]
    parents = [its or Fingerprints(is_complete=False) for its in found.values()]
    split_from = list(known.values()) if keeps_theirs else stated
    return Lineage(parents, split_from, bool(paths) and (len(files) < len(paths) or not is_world_readable(files)))


def fingerprints_of(given: Model, also: Iterable[Fingerprints] = ()) -> Fingerprints | None:
    """Return the fingerprints of a model's run, from beside its folder or from among `also`, or None."""
    if not (model := saved_name(given)):  # one in memory may have been trained on anything since
        return None
    settings, folder = saved_settings(read_config(given)), Path(model).resolve()
    if DIGEST_KEY not in settings:
        if settings and (beside := find_fingerprints(Path(model))):  # a job has made them, where the run's data was
            return Fingerprints.read(beside[0])
        return _of_run_without_fingerprints(folder.parent) if settings and folder.name == "model" else None
    candidates = chain(also, map(Fingerprints.read, find_fingerprints(Path(model))))
    return next((found for found in candidates if found.digest == settings[DIGEST_KEY]), None)


def seen_by(model: Model, corpus: Dataset) -> RowMask | None:
    """Tell for each row of a corpus whether a model trained on it. Return None if that is unknown."""
    fingerprints = fingerprints_of(model)
    return fingerprints.seen_in(corpus) if fingerprints else None


def find_training_data(model: Model) -> Dataset | None:
    """Find the training split of the run that holds a model. Return None if it is gone or has changed."""
    folder = Path(name).resolve() if (name := saved_name(model)) else None
    if folder and folder.name == "model" and (splits := _read_splits_again(folder.parent)):
        return splits["train"]
    log.info("Found no labelled training data of this model. For recall on seen and unseen names, pass --train_file.")
    return None


def has_recorded_hashes(splits: Mapping[str, Dataset], recorded: Mapping[str, str], context: int) -> bool:
    """Tell whether a run's identity has the hash of each split: of its raw text or, as earlier ones do, its words."""
    return all(
        any(hash_in_context(form, context) == recorded.get(split) for form in (corpus, as_words(corpus)))
        for split, corpus in splits.items()
    )


def read_split_from(option: str) -> Fingerprints:
    """Read the fingerprints that --split_from names: a run's, a model's, or their file."""
    path = Path(os.path.expanduser(option))  # noqa: PTH111 (pathlib raises for an unknown user)
    if not os.path.exists(path):  # noqa: PTH110 (pathlib raises for a long name)
        raise InputError(f"--split_from {option} does not exist. Name the --output_dir of an earlier run, or none.")
    if (path / "config.json").is_file() or (path / "MLmodel").is_file():
        found = fingerprints_of(str(find_model(path)))
    elif re.match(FINGERPRINTS_OPENING, first_bytes(file := path if path.is_file() else path / FINGERPRINTS_FILE)):
        found = Fingerprints.read(file)
    else:
        found = _of_run_without_fingerprints(path)
    if found is None:
        raise InputError(
            f"--split_from {option} does not say what a run held out and trained on. Name the --output_dir of a run of "
            f"`train`, or its {FINGERPRINTS_FILE}. An earlier release's run needs its splits/, or its data unchanged."
        )
    return found


def _of_run_without_fingerprints(run: Path) -> Fingerprints | None:
    """Make a run's fingerprints from its data or, if that has changed, from its held-out splits alone."""
    if not (identity := _read_identity(run)):
        return None
    if splits := _read_splits_again(run):
        config = _read_options(run)
        start = read_json(Path(config.model_name_or_path, "config.json"))
        continued = identity["model_name_or_path"].startswith("a folder") and (not start or "ner_trainer" in start)
        parents = [Fingerprints(is_complete=not (continued or config.teacher))]
        return Fingerprints.of_run([splits["train"]], splits, parents)
    options = ReadOptions(task=identity.get("task", TrainConfig.task))
    with silenced():
        held_out = {
            split: load_corpus(run / name, options)
            for split, name in SPLIT_FILES.items()
            if os.access(run / name, os.R_OK)
        }
    return replace(Fingerprints.of_run([], held_out), is_complete=False) if held_out else None


def _read_identity(run: Path) -> dict[str, Any] | None:
    """Read the identity of a run of `train`. Return None for any other folder."""
    with suppress(OSError, KeyError, TypeError):
        identity = (read_json(run / RECORD_FILE) or {})["identity"]
        return dict(identity) if "data" in identity else None
    return None


def _read_options(run: Path) -> TrainConfig:
    return TrainConfig(**yaml.safe_load((run / OPTIONS_FILE).read_bytes()))


def _read_splits_again(run: Path) -> dict[str, Dataset] | None:
    """Read and split a run's data again. Return the splits if the training split still has the recorded hash."""
    if not (identity := _read_identity(run)):
        return None
    # The data may have gone, and the run has already reported on it.
    with suppress(InputError, OSError, KeyError, TypeError, yaml.YAMLError), silenced():
        config = _read_options(run)
        if config.validation_file or config.test_file:  # nothing was held out then, and these may be gone
            config = replace(config, validation_file=None, test_file=None, holdout_fraction=0)
        for splits in _possible_splits(config, read_splits(config, {}, begun=True), run):
            if has_recorded_hashes({"train": splits["train"]}, identity["data"], config.context):
                return splits
    return None


def _possible_splits(config: TrainConfig, corpora: dict[str, Dataset], run: Path) -> Iterator[dict[str, Dataset]]:
    """Yield each way in which a run of this or an earlier release may have split its data."""
    if (run / FINGERPRINTS_FILE).exists():
        yield complete_splits(config, corpora, [Fingerprints.read(run / FINGERPRINTS_FILE)])
    yield from splits_as_released(config, corpora)
    yield complete_splits(config, corpora)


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
