"""What can be known before a job is written: that its local data reads, and that it fits its GPUs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ner_trainer.azure.job import CORRELATIONS, OBJECTIVES, TRAINING_SOURCES, Job, VmSize, is_remote, require_counts
from ner_trainer.azure.job_arguments import LABELLED_OPTIONS, SPLIT_OPTIONS, is_mltable, local_baseline
from ner_trainer.azure.node import TABLE_FILE
from ner_trainer.config import RAW_TEXT_OPTIONS, PathLike, TrainConfig, list_paths, options_in
from ner_trainer.console import gib, log
from ner_trainer.data.corpus import Data, load_corpus
from ner_trainer.data.corrections import Corrections
from ner_trainer.data.records import ReadOptions
from ner_trainer.data.splits import load_splits
from ner_trainer.data.terms import Terms, read_terms
from ner_trainer.errors import InputError
from ner_trainer.tasks import is_exported
from ner_trainer.tasks.ner.head import resolve_head

if TYPE_CHECKING:
    from ner_trainer.commands.plan import Plan

# Those that a sweep can vary, and that decide how much memory a trial needs.
MEMORY_OPTIONS = (
    "model_name_or_path", "head", "max_length", "max_source_length", "max_target_length", "lora_rank", "optim",
)  # fmt: skip


def plan_on(config: TrainConfig, size: VmSize, nodes: int, given: Mapping[str, Data] = {}) -> "Plan":
    """Forecast a run's memory and speed on `nodes` machines of a VM size. `given` holds splits in memory."""
    require_counts(instance_count=nodes)
    from ner_trainer.commands.plan import make_plan
    from ner_trainer.engine.memory_estimate import Links  # these load transformers

    links = Links(nodes, size.nvlink, size.infiniband)
    return make_plan(config, given, size.gib_per_gpu, size.capability, size.gpus * nodes, links)


def default_objective(config: TrainConfig) -> str:
    """Return the validation score that chooses the task's best model. For pairs, the data decides."""
    if config.task != "pairs":
        return OBJECTIVES[config.task][0]
    source = config.validation_file or config.train_file
    if _only_the_job_reads(source) or not (source or config.dataset_name):
        raise InputError(
            "The pairs cannot be read here, and they decide the sweep's objective. "
            "Pass --objective spearman if they have scores, and else --objective mrr."
        )
    splits = load_splits(_with_only_file(config, source) if source else config, {})
    return "spearman" if "score" in splits.get("validation", splits["train"]).column_names else "mrr"


def check_job(job: Job) -> None:
    """Refuse a job whose local data is faulty, whose sweep could name no winner, or that cannot fit its GPUs."""
    config = _without_remote_data(job.config)
    if job.config.teacher and not is_remote(job.config.teacher):
        from ner_trainer.tasks.ner.teacher import Teacher

        Teacher(job.config)  # which refuses a model that cannot teach
    if job.sweep and not job.script:
        _check_objective(job.config, job.sweep.objective)
    configs = job.sweep.covering_configs(config) if job.sweep else [config]
    for variant in {attrgetter(*MEMORY_OPTIONS)(variant): variant for variant in configs}.values():
        _check_training(job, variant)


def check_baseline(job: Job) -> None:
    """Refuse a baseline that is no tagger. One on Azure, or on the hub under --skip_checks, is left to the job."""
    if not job.baseline or is_remote(job.baseline):
        return
    from ner_trainer.commands.score import require_tagger

    if (folder := local_baseline(job)) or not job.skip_checks:
        require_tagger(str(folder or job.baseline))


def warn_of_pitfalls(job: Job) -> None:
    """Warn of a retired VM size, of an upload that will lack its token, and of an MLTable that will be ignored."""
    if retired_on := job.size.retired_on:
        tense = "was retired" if retired_on <= date.today() else "retires"
        log.warning(
            f"{job.size.name} ({job.size.gpu}) {tense} on {retired_on}, so Azure may have none to give. "
            "The T4 sizes, such as Standard_NC64as_T4_v3 with four, are the nearest that remain."
        )
    if job.config.push_to_hub:
        log.warning(
            "The nodes do not get your hub token, and job.yml is no place for one. Unless they have HF_TOKEN, the job "
            "fails before it trains. You can instead --download the model, and run `hf upload` on it."
        )
    for path in (path for name in LABELLED_OPTIONS for path in list_paths(getattr(job.config, name))):
        if not is_remote(path) and Path(path, TABLE_FILE).is_file():
            log.warning(f"{path} is read as plain files. To apply its {TABLE_FILE}, name {Path(path, TABLE_FILE)}.")


def _check_objective(config: TrainConfig, objective: str | None) -> None:
    """Refuse an objective that the data cannot give: every trial would be paid for, and none would win."""
    if not _may_have_validation(config):
        raise InputError("A sweep ranks its trials on validation data, and this job has none. Pass --validation_file.")
    if config.task == "pairs" and not _only_the_job_reads(config.validation_file or config.train_file):
        monitor = default_objective(config)
        if (objective in CORRELATIONS) != (monitor in CORRELATIONS):
            raise InputError(f"These pairs are scored by {monitor}, and have no {objective}. Drop --objective.")


def _may_have_validation(config: TrainConfig) -> bool:
    """Tell whether training will have validation data. Data that cannot be read here is judged by its path."""
    if config.states_earlier_run:  # that run's validation data may be among this one's
        return True
    if not any(_only_the_job_reads(getattr(config, name)) for name in SPLIT_OPTIONS):
        return "validation" in load_splits(_with_resolved_head(config), {})
    may_hold_splits = config.dataset_name or any(map(_is_folder, config.train_files))
    return bool(config.validation_file or may_hold_splits or (config.holdout_fraction and not config.test_file))


def _is_folder(path: str) -> bool:
    """Tell whether a path or an address names a folder or an MLTable. An address is judged by its spelling."""
    return is_mltable(path) or ("/" in path and not Path(path).suffix if is_remote(path) else Path(path).is_dir())


def _check_training(job: Job, config: TrainConfig) -> None:
    """Check one config's model, data and memory. A script may read data its own way, so it gets only a warning."""
    if not job.script and is_exported(str(config.model_name_or_path)):
        raise InputError(f"{config.model_name_or_path} is an ONNX export. Name the model that it was exported from.")
    if job.script:
        log.info(f"The checks take the script to train --task {config.task}. For any other, pass --skip_checks.")
        try:
            _check_files(job, config)
        except InputError as error:
            log.warning(f"Unless the script reads its data in its own way, it will fail: {error}")
            return
    if is_remote(config.model_name_or_path):
        log.warning("The model is stored on Azure, so its memory is not forecast. `ner-trainer plan` takes a copy.")
    elif job.script and not config.states_model:
        log.info("The script chooses its model, so its memory is not forecast.")
    else:
        _check_memory(job, config)
        is_whole = (config.partial_file, config.terms) == (job.config.partial_file, job.config.terms)
        if is_whole and (config.train_file or config.dataset_name):
            return  # the forecast has read every file
    if not job.script:
        _check_files(job, config)


def _check_files(job: Job, config: TrainConfig) -> None:
    """Read each option's local files by themselves, which raises on a fault."""
    config = _with_resolved_head(config)
    Corrections(ReadOptions.of(config))  # which refuses a faulty file, even if all the data is on Azure
    for source in filter(None, (_readable_here(job.config.train_file), config.validation_file, config.test_file)):
        load_splits(_with_only_file(config, source), {})
    for source in _readable_here(job.config.partial_file):
        load_corpus(source, ReadOptions.of(config).partial)
    if lists := _readable_here(job.config.terms):
        Terms(chain.from_iterable(map(read_terms, lists)), config.label_map)  # which refuses a faulty list


def _readable_here(given: PathLike | Sequence[PathLike] | None) -> list[str]:
    """List those values of a repeatable option that name local files or folders."""
    return [path for path in list_paths(given) if not _only_the_job_reads(path)]


def _with_resolved_head(config: TrainConfig) -> TrainConfig:
    """Return the config with the head of its model filled in, unless that model is stored on Azure."""
    model = str(config.model_name_or_path)
    return config if is_remote(model) else resolve_head(config, model)


def _with_only_file(config: TrainConfig, source: PathLike | Sequence[PathLike]) -> TrainConfig:
    """Return a config that reads this source as its only data, and holds nothing out."""
    others: dict[str, Any] = dict.fromkeys(("validation_file", "test_file", "dataset_name", "dataset_config_name"))
    return replace(config, train_file=source, holdout_fraction=0, **others)


def _only_the_job_reads(value: object) -> bool:
    """Tell whether a value names any data that cannot be read here: an address on Azure, or an MLTable."""
    return any(is_remote(path) or is_mltable(path) for path in (value if isinstance(value, tuple) else [value]))


def _without_remote_data(config: TrainConfig) -> TrainConfig:
    """Return the config without the data that only the job can read, and log what is left unchecked."""
    remote: dict[str, Any] = {
        name: None for name, value in options_in(config, "data").items() if _only_the_job_reads(value)
    }
    if not remote:
        return config
    if not config.teacher or remote.keys() & {"teacher", *RAW_TEXT_OPTIONS}:  # raw text needs something to label it
        remote |= {name: None for name in ("teacher", *RAW_TEXT_OPTIONS) if getattr(config, name)}
    are_mixed = {name for name in remote if isinstance(paths := getattr(config, name), tuple) and _readable_here(paths)}
    unread = (f"{'part of ' * (name in are_mixed)}--{name}" for name in remote)
    log.info(f"Not checked, since only the job can read it: {', '.join(unread)}.")
    if config.task == "ner" and (config.partial_file or config.terms or remote.keys() & TRAINING_SOURCES):
        remote["keep_types"] = False  # only all the training data shows which of the model's types it lacks
    # What is left may look like training data alone, which the job's is not. Incomplete labels would then be refused
    # for want of validation data, so `_check_files` reads them by themselves.
    remote.update(holdout_fraction=0, partial_file=None, terms=None)
    return replace(config, **remote)


def _check_memory(job: Job, config: TrainConfig) -> None:
    """Refuse a job that is forecast not to fit its GPUs, and else log the forecast."""
    found = plan_on(config, job.size, job.instance_count)
    need = f"{gib(found.forecast.breakdown.total)} of the {gib(found.hardware.memory)} on each {job.size.gpu}"
    if not found.forecast.fits:
        raise InputError(f"This job would need {need} of {job.size.name}. {found.advice}")
    log.info(f"It fits: the forecast is {need}, at {found.forecast.max_tokens:,} tokens at a time.")
    if found.scaling and not found.scaling.warning:
        log.info(f"Estimated speed: {found.scaling}.")
