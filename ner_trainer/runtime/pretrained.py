"""Loading configs, tokenizers and weights from the hub or a folder, with errors that say what to do.

All of them honour `pinned`, so that a run sees one commit of a hub model however often it loads it.

Every difference between the supported versions of torch and transformers is here too, from `checkpoint_activations` on.
Each goes when its floor is raised.
"""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging as transformers_logging
from transformers.utils.hub import cached_file

from ner_trainer.console import log
from ner_trainer.errors import InputError, first_line

# How `accelerate launch` hands its config to the processes.
LAUNCH_CONFIG_PREFIXES = ("ACCELERATE_", "FSDP_", "MEGATRON_LM_", "PARALLELISM_CONFIG_")

# Later releases of transformers 5 say "activation", and warn of the older names.
_CHECKPOINTING = "activation" if hasattr(PreTrainedModel, "activation_checkpointing_enable") else "gradient"

_pins: dict[str, str] = {}  # not a context variable, since a run also loads models in other threads


@contextmanager
def pinned(commits: Mapping[str, str]) -> Iterator[None]:
    """Load these hub models at these commits inside the block, and all others at their main branches."""
    before = dict(_pins)
    _pins.clear()
    _pins.update(commits)
    try:
        yield
    finally:
        _pins.clear()
        _pins.update(before)


def pinned_commit(name: str) -> str | None:
    """Return the commit that a hub model is pinned to, or None."""
    return _pins.get(name)


def cached_commit(name: str) -> str | None:
    """Return the commit at which this machine last saw a hub model's main branch, or None. The hub is not asked."""
    with suppress(ValueError, OSError):  # it is no repository's name
        if isinstance(file := try_to_load_from_cache(name, "config.json"), str):
            return Path(file).parent.name
    return None


def latest_commit(name: str) -> str | None:
    """Return the commit of a hub model's main branch: as the hub says, or offline as the cache does."""
    load_config(name)  # which brings the cache up to date
    return cached_commit(name)


def load_config(name: str) -> PreTrainedConfig:
    """Load a model's config, and explain a path that is not a model's folder."""
    if name.startswith((".", "/")) and not Path(name).is_dir():
        raise InputError(f"The model folder {name} does not exist. Check the path.")
    if os.path.isfile(Path(name, "model", "config.json")) and not Path(name, "config.json").exists():  # noqa: PTH113
        raise InputError(f"{name} is not a model, but holds one. Name {Path(name, 'model')}.")
    if name.encode(errors="replace").decode() != name:
        raise InputError(f"transformers cannot open {name!a}, since that path is not UTF-8. Rename the folder.")
    with _loading("config", name):
        config: PreTrainedConfig = AutoConfig.from_pretrained(name, revision=_pins.get(name), trust_remote_code=False)
    return config


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    """Load a model's fast tokenizer, and refuse one that has no vocabulary."""
    with _loading("tokenizer", name):
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            name, revision=_pins.get(name), trust_remote_code=False
        )
        if not tokenizer.is_fast:
            raise ValueError("it has no fast version, and ner_trainer takes only those")
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ValueError("its vocabulary is missing")
    return tokenizer


def load_weights(auto_class: Any, name: str, config: PreTrainedConfig) -> PreTrainedModel:
    """Load a model on the CPU, in float32 whatever the saved dtype, since half-precision weights do not train."""
    with _loading("weights", name):
        model, report = auto_class.from_pretrained(
            name,
            revision=_pins.get(name, "main"),
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    new = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    if body := sorted(key for key in new if key.startswith(prefix) and "pooler" not in key):
        log.warning(f"{name} lacks {len(body)} of its encoder's weights, such as {body[0]}; they start at random.")
    return cast(PreTrainedModel, model)


def load_tensors(name: str, file: str) -> dict[str, torch.Tensor]:
    """Load a safetensors file that lies beside the model's own."""
    if Path(name).is_dir() and not Path(name, file).exists():
        raise InputError(f"{name} lacks its {file}. Copy the whole folder again.")
    with _loading(file, name):
        return load_file(str(cached_file(name, file, revision=_pins.get(name))))


@contextmanager
def _loading(part: str, name: str) -> Iterator[None]:
    """Load quietly inside the block, and turn any failure into an InputError that names the part and the model."""
    try:
        with quiet_transformers(), without_launch_config():
            yield
    except MemoryError:
        raise
    except Exception as error:  # the hub, tokenizers and safetensors each raise their own kinds
        if commit := _pins.get(name):
            raise InputError(
                f"Cannot load the {part} of {name} at commit {commit}: {first_line(error).rstrip('.')}. A run keeps "
                f"the commit that it began with. Fetch it with `hf download {name} --revision {commit}`. If the hub "
                "no longer has it, or it lacks that part, start again with new --output_dir and --checkpoint_dir."
            ) from error
        raise InputError(
            f"Cannot load the {part} of {name}: {first_line(error).rstrip('.')}. Give a model's name on "
            "huggingface.co, or a folder with its config.json, weights and tokenizer."
        ) from error


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide the progress bars, and the report that a new head is new."""
    verbosity, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity(logging.ERROR)
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.enable_progress_bar()


@contextmanager
def without_launch_config() -> Iterator[None]:
    """Hide the environment variables of `accelerate launch` inside the block.

    Libraries would act on them: under FSDP's, transformers loads the weights on one rank alone.
    """
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(LAUNCH_CONFIG_PREFIXES)}
    try:
        yield
    finally:
        os.environ.update(hidden)


def set_dropout(config: PreTrainedConfig, rate: float) -> None:
    """Set every dropout rate of the config, and classifier_dropout, without which some heads fall back on 0.1."""
    for name in ("classifier_dropout", *_dropout_rates(config)):
        setattr(config, name, rate)


def has_dropout(config: PreTrainedConfig) -> bool:
    """Tell whether the model has any dropout outside its head."""
    return any(rate for name, rate in _dropout_rates(config).items() if not name.startswith(("classif", "summary")))


def _dropout_rates(config: PreTrainedConfig) -> dict[str, float | None]:
    """Find the config's dropout rates, which each family names differently."""
    named = {name: value for name, value in config.to_dict().items() if "dropout" in name or name.endswith("pdrop")}
    return {name: value for name, value in named.items() if value is None or type(value) in (int, float)}


def layers_of(model: nn.Module) -> list[nn.Module]:
    """Return the model's transformer blocks: the members of its outermost module lists."""
    if isinstance(model, nn.ModuleList):
        return list(model)
    return [layer for child in model.children() for layer in layers_of(child)]


def checkpoint_activations(model: PreTrainedModel, **settings: Any) -> None:
    """Turn activation checkpointing on. `settings` are those of `torch.utils.checkpoint.checkpoint`."""
    getattr(model, f"{_CHECKPOINTING}_checkpointing_enable")(settings)


def checkpoints_activations(model: PreTrainedModel) -> bool:
    """Tell whether activation checkpointing is on."""
    return bool(getattr(model, f"is_{_CHECKPOINTING}_checkpointing"))


def compiling_layers() -> AbstractContextManager[None]:
    """Return a context with the Dynamo settings for compiling layer by layer.

    By default it stops at 8 graphs for a class of layer, and under DDP it cuts each graph at the buckets.
    """
    from torch._dynamo import config  # torch 2.7 has no public name for it

    changes = {"recompile_limit": config.accumulated_recompile_limit, "optimize_ddp": False}
    # Else it refuses a checkpointed layer that sets a variable and resets it, as the `kernels` package does.
    if hasattr(config, name := "skip_fwd_side_effects_in_bwd_under_checkpoint"):
        changes[name] = True
    settings: AbstractContextManager[None] = config.patch(changes)
    return settings


def cpu_has_bf16() -> bool:
    """Tell whether the CPU has instructions for bf16."""
    if not hasattr(torch.cpu, "get_capabilities"):  # before torch 2.11
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def reduce_scatter_sums(device: torch.device) -> bool:
    """Tell whether reduce-scatter sums when asked for a mean, as torch 2.7's gloo silently does. A collective."""
    if torch.__version__ >= "2.9" or dist.get_backend() != "gloo":
        return False
    mean = torch.zeros(1, device=device)
    dist.reduce_scatter_tensor(mean, torch.ones(dist.get_world_size(), device=device), dist.ReduceOp.AVG)
    return float(mean) > 1.5
