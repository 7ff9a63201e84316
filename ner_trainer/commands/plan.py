"""`plan`: whether a run fits its GPUs, the cheapest change if not, and how much faster several GPUs make it.

It needs no GPU and no weights, and makes up the data and the tokenizer where there are none.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import cycle, islice, product
from typing import Any

from datasets import Dataset
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers
from transformers import TokenizersBackend

from ner_trainer.commands.earlier_runs import find_lineage
from ner_trainer.config import Sharding, TrainConfig, global_batch_size
from ner_trainer.console import gib, log, silenced
from ner_trainer.data.corpus import Data, store
from ner_trainer.data.splits import complete_splits, read_splits
from ner_trainer.engine.memory_estimate import (
    Forecast,
    Forecaster,
    Hardware,
    Links,
    Scaling,
    estimate_scaling,
    with_safe_precision,
)
from ner_trainer.engine.task import Task
from ner_trainer.errors import InputError, require_extra
from ner_trainer.launch import check_comm_hook, choose_sharding
from ner_trainer.runtime.batching import DEFAULT_MAX_LENGTH
from ner_trainer.runtime.devices import choose_precision, gpu_precision
from ner_trainer.runtime.pretrained import load_config, load_tokenizer
from ner_trainer.storage import scratch_folder
from ner_trainer.tasks import package_of
from ner_trainer.tasks.ner.head import resolve_head
from ner_trainer.tasks.tokenizer_fit import choose_model

USABLE_SHARE = 0.92  # of a GPU's nominal memory, after error correction and the driver: a "16 GB" T4 shows 14.7 GiB
SUBWORDS_PER_WORD = 2  # on the safe side: English news has about 1.3, and tweets 1.8
# What a plan may propose. The free changes cost neither time nor accuracy, so they are part of every proposal.
FREE_CHANGES = {"max_tokens": "auto", "pad_to_max_length": False}
LORA_RANK = 16
SHORT_WINDOW = 128

TaskBuilder = Callable[[int | None], Task]  # takes --max_length


@dataclass(frozen=True)
class Plan:
    """The memory forecast of a run, what to change if it does not fit, and the speed-up from its GPUs."""

    forecast: Forecast
    hardware: Hardware
    change: dict[str, Any]  # options that make it fit; empty if it fits already, or if nothing does
    advice: str
    scaling: Scaling | None = None
    model: str = ""  # the one that would train

    def as_json(self) -> dict[str, Any]:
        """Return the plan as `plan --json` prints it."""
        return {
            "model": self.model,
            "fits": self.forecast.fits,
            "peak_bytes": self.forecast.breakdown.total,
            "available_bytes": self.hardware.memory,
            "max_tokens": self.forecast.max_tokens,
            "breakdown": asdict(self.forecast.breakdown),
            "world_size": self.hardware.world_size,
            "mixed_precision": self.hardware.precision,
            "sharding": self.hardware.sharding,
            "change": self.change,
            "advice": self.advice,
            "estimated_speedup": self.scaling.speedup if self.scaling else None,
        }


def make_plan(
    config: TrainConfig,
    given: Mapping[str, Data],
    gib_per_gpu: float,
    capability: float,
    world_size: int,
    links: Links,
) -> Plan:
    """Forecast a run's memory and speed-up on the given GPUs, and find the cheapest change if it does not fit."""
    if config.lora_rank:
        require_extra("peft", "lora", "--lora_rank")
    precision = choose_precision(config.mixed_precision, gpu_precision(capability), on_gpu=True)
    sharding = choose_sharding(config.sharding, world_size)
    check_comm_hook(config.ddp_comm_hook, sharding)
    hardware = Hardware("cuda", int(USABLE_SHARE * gib_per_gpu * 2**30), precision, world_size, sharding)
    config, corpora = _planned_inputs(config, world_size, given)
    has_data = _has_data(config, given)
    with _task_builder(config, corpora, has_data) as build_task:
        task = build_task(config.max_length)
        forecaster = Forecaster(task, config, with_safe_precision(hardware, task, config))
        plan = _find_fitting_options(forecaster, build_task)
        scaling = estimate_scaling(forecaster, capability, links, has_data) if plan.forecast.fits else None
    if scaling and scaling.warning:
        log.warning(scaling.warning)
    return replace(plan, scaling=scaling, model=str(config.model_name_or_path))


def _find_fitting_options(forecaster: Forecaster, build_task: TaskBuilder) -> Plan:
    """Return a plan for the options as they are if they fit, and else with the first change that makes them fit."""
    config, task, hardware = forecaster.config, forecaster.task, forecaster.hardware
    forecast = forecaster.best()
    if forecast.fits:
        return Plan(forecast, hardware, {}, "It fits.")
    for change in _candidate_changes(config, hardware, task.max_length):
        if changed := _forecast_if_it_fits(replace(config, **change), build_task, hardware):
            flags = " ".join(f"--{name} {str(value).lower()}" for name, value in change.items())
            advice = f"It does not fit. With {flags} it does, at {gib(changed.breakdown.total)}."
            return Plan(forecast, hardware, change, advice)
    advice = "It does not fit with any setting. Use more or larger GPUs, or a smaller model."
    return Plan(forecast, hardware, {}, advice)


def _candidate_changes(config: TrainConfig, hardware: Hardware, max_length: int) -> Iterator[dict[str, Any]]:
    """Yield changes of options that save memory. Those that only cost time precede those that alter what is learnt."""
    model_changes = [{}, {"max_length": SHORT_WINDOW}] if max_length > SHORT_WINDOW else [{}]
    if not config.lora_rank:
        model_changes += [{**change, "lora_rank": LORA_RANK} for change in model_changes]
    shardings: list[Sharding] = [hardware.sharding]
    if hardware.world_size > 1:
        shardings += [mode for mode in ("optimizer", "fsdp") if mode != hardware.sharding]
    free = {name: value for name, value in FREE_CHANGES.items() if getattr(config, name) != value}
    for model_change, recompute, sharding in product(model_changes, (False, True), shardings):
        change: dict[str, Any] = {**free, **model_change}
        if sharding != hardware.sharding:
            change["sharding"] = sharding
        if recompute and not config.gradient_checkpointing:
            change["gradient_checkpointing"] = True
        if change:
            yield change


def _forecast_if_it_fits(config: TrainConfig, build_task: TaskBuilder, hardware: Hardware) -> Forecast | None:
    """Return the memory forecast for these options, or None if they do not fit or cannot be used."""
    hardware = replace(hardware, sharding=choose_sharding(config.sharding, hardware.world_size))
    try:
        forecaster = Forecaster(build_task(config.max_length), config, hardware)
    except (InputError, ImportError):  # this model has no gradient checkpointing, or peft is not installed
        return None
    if forecaster.with_runtime().total > hardware.memory:  # spares the dry run
        return None
    forecast = forecaster.best()
    return forecast if forecast.fits else None


def planned_task(
    config: TrainConfig, world_size: int, given: Mapping[str, Data] = {}
) -> AbstractContextManager[TaskBuilder]:
    """Open a function from --max_length to the task that `train` would build, on synthetic data if none is given."""
    return _task_builder(*_planned_inputs(config, world_size, given), _has_data(config, given))


def _planned_inputs(
    config: TrainConfig, world_size: int, given: Mapping[str, Data]
) -> tuple[TrainConfig, dict[str, Dataset]]:
    """Return the options with the head and the model that `train` would take, and the data or made-up data."""
    config = resolve_head(config, str(config.model_name_or_path))
    if not _has_data(config, given):
        log.info("With no training data to measure, every example is taken to be --max_length long.")
        if config.task == "ner":  # made-up types say nothing of the model's own
            config = replace(config, keep_types=bool(config.keep_types), missing_types="absent")
        return config, {"train": _synthetic_corpus(config, global_batch_size(config, world_size))}
    corpora = complete_splits(config, read_splits(config, given), find_lineage(config).split_from)
    if not config.has_further_text:  # only such text needs the held-out splits, to leave their sentences out
        corpora = {"train": corpora["train"]}
    return replace(config, model_name_or_path=choose_model(config, corpora)), corpora


@contextmanager
def _task_builder(config: TrainConfig, corpora: Mapping[str, Dataset], has_data: bool) -> Iterator[TaskBuilder]:
    """Yield a function from --max_length to the task. No other option that a plan may change alters the task."""
    with ensure_tokenizer(config) as loadable:

        @cache
        def build_task(max_length: int | None) -> Task:
            with nullcontext() if has_data and max_length == config.max_length else silenced():
                return package_of(config.task).build(replace(loadable, max_length=max_length), corpora)

        yield build_task


def _has_data(config: TrainConfig, given: Mapping[str, Data]) -> bool:
    return bool(config.train_file or config.dataset_name or given) or config.has_further_text


def _synthetic_corpus(config: TrainConfig, count: int) -> Dataset:
    """Make up a corpus of at least `count` records, whose texts all reach --max_length."""
    records = package_of(config.task).dummy_records(config, ["a"] * (config.max_length or DEFAULT_MAX_LENGTH))
    return Dataset.from_file(str(store(islice(cycle(records), max(count, len(records))))))


@contextmanager
def ensure_tokenizer(config: TrainConfig) -> Iterator[TrainConfig]:
    """Yield a config whose model has a tokenizer, so that a config.json is enough to plan with.

    A model without one is replaced by a temporary copy, whose tokenizer only counts words.
    """
    model_config = load_config(model := str(config.model_name_or_path))
    with scratch_folder() as folder:
        try:
            load_tokenizer(model)
        except InputError:
            if _has_data(config, {}):
                log.warning(
                    "The model's tokenizer cannot be loaded, so lengths are estimated from the counts of words."
                )
            model_config.save_pretrained(folder)
            _word_count_tokenizer().save_pretrained(folder)
            config = replace(config, model_name_or_path=folder)
        yield config


def _word_count_tokenizer() -> TokenizersBackend:
    """Build a tokenizer that makes SUBWORDS_PER_WORD subwords of every word."""
    tokenizer = Tokenizer(models.WordLevel({"[UNK]": 0, "a": 1, "b": 2}, "[UNK]"))
    tokenizer.normalizer = normalizers.Replace(Regex(r"\S+"), " a" * SUBWORDS_PER_WORD)
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return TokenizersBackend(tokenizer_object=tokenizer, unk_token="[UNK]", pad_token="[UNK]")
