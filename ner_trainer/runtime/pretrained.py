"""MERGED."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging as transformers_logging
from transformers.utils.hub import cached_file

from ner_trainer.console import log
from ner_trainer.errors import InputError, first_line

# --- was runtime/pretrained.py
# Load configs, tokenizers and weights from the hub or a folder, with errors that say what to do.

# How `accelerate launch` hands its config to the processes.
LAUNCH_CONFIG_PREFIXES = ("ACCELERATE_", "FSDP_", "MEGATRON_LM_", "PARALLELISM_CONFIG_")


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
def _loading(part: str, name: str) -> Iterator[None]:
    try:
        with quiet_transformers(), without_launch_config():
            yield
    except MemoryError:
        raise
    except Exception as error:  # the hub, tokenizers and safetensors each raise their own kinds
        raise InputError(
            f"Cannot load the {part} of {name}: {first_line(error).rstrip('.')}. Give a model's name on "
            "huggingface.co, or a folder with its config.json, weights and tokenizer."
        ) from error


def load_config(name: str) -> PreTrainedConfig:
    if name.startswith((".", "/")) and not Path(name).is_dir():
        raise InputError(f"The model folder {name} does not exist. Check the path.")
    if os.path.isfile(Path(name, "model", "config.json")) and not Path(name, "config.json").exists():  # noqa: PTH113
        raise InputError(f"{name} is not a model, but holds one. Name {Path(name, 'model')}.")
    if name.encode(errors="replace").decode() != name:
        raise InputError(f"transformers cannot open {name!a}, since that path is not UTF-8. Rename the folder.")
    with _loading("config", name):
        config: PreTrainedConfig = AutoConfig.from_pretrained(name, trust_remote_code=False)
    return config


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    with _loading("tokenizer", name):
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if not tokenizer.is_fast:
            raise ValueError("it has no fast version, and ner_trainer takes only those")
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ValueError("its vocabulary is missing")
    return tokenizer


def load_weights(auto_class: Any, name: str, config: PreTrainedConfig) -> PreTrainedModel:
    """On the CPU, and in float32 whatever the saved dtype: half-precision weights do not train."""
    with _loading("weights", name):
        model, report = auto_class.from_pretrained(
            name, config=config, dtype=torch.float32, ignore_mismatched_sizes=True, output_loading_info=True
        )
    new = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    if body := sorted(key for key in new if key.startswith(prefix) and "pooler" not in key):
        log.warning(f"{name} lacks {len(body)} of its encoder's weights, such as {body[0]}; they start at random.")
    return cast(PreTrainedModel, model)


def load_tensors(name: str, file: str) -> dict[str, torch.Tensor]:
    """From a file that lies beside the model's own."""
    if Path(name).is_dir() and not Path(name, file).exists():
        raise InputError(f"{name} lacks its {file}. Copy the whole folder again.")
    with _loading(file, name):
        return load_file(str(cached_file(name, file)))


def set_dropout(config: PreTrainedConfig, rate: float) -> None:
    """Some heads fall back on 0.1 where classifier_dropout is unset."""
    for name in ("classifier_dropout", *_dropout_rates(config)):
        setattr(config, name, rate)


def has_dropout(config: PreTrainedConfig) -> bool:
    """Outside any head."""
    return any(rate for name, rate in _dropout_rates(config).items() if not name.startswith(("classif", "summary")))


def _dropout_rates(config: PreTrainedConfig) -> dict[str, float | None]:
    """Each family names them differently."""
    named = {name: value for name, value in config.to_dict().items() if "dropout" in name or name.endswith("pdrop")}
    return {name: value for name, value in named.items() if value is None or type(value) in (int, float)}


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The transformer blocks: the members of the outermost module lists."""
    if isinstance(model, nn.ModuleList):
        return list(model)
    return [layer for child in model.children() for layer in layers_of(child)]


@contextmanager
def without_launch_config() -> Iterator[None]:
    """Hide it from libraries that would act on it. Under FSDP's, transformers loads the weights on one rank alone."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(LAUNCH_CONFIG_PREFIXES)}
    try:
        yield
    finally:
        os.environ.update(hidden)


# --- was runtime/compat.py
# Every difference between the supported versions of torch and transformers. Each goes when its floor is raised.

# Later releases of transformers 5 say "activation", and warn of the older names.
_CHECKPOINTING = "activation" if hasattr(PreTrainedModel, "activation_checkpointing_enable") else "gradient"


def checkpoint_activations(model: PreTrainedModel, **settings: Any) -> None:
    """`settings` are those of `torch.utils.checkpoint.checkpoint`."""
    getattr(model, f"{_CHECKPOINTING}_checkpointing_enable")(settings)


def checkpoints_activations(model: PreTrainedModel) -> bool:
    return bool(getattr(model, f"is_{_CHECKPOINTING}_checkpointing"))


def compiling_layers() -> AbstractContextManager[None]:
    """Dynamo would stop at 8 graphs for a class of layer, and under DDP it would cut each at the buckets."""
    from torch._dynamo import config  # torch 2.7 has no public name for it

    changes = {"recompile_limit": config.accumulated_recompile_limit, "optimize_ddp": False}
    # Else it refuses a checkpointed layer that sets a variable and resets it, as the `kernels` package does.
    if hasattr(config, name := "skip_fwd_side_effects_in_bwd_under_checkpoint"):
        changes[name] = True
    settings: AbstractContextManager[None] = config.patch(changes)
    return settings


def cpu_has_bf16() -> bool:
    if not hasattr(torch.cpu, "get_capabilities"):  # before torch 2.11
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def reduce_scatter_sums(device: torch.device) -> bool:
    """Whether the group sums when FSDP asks it for a mean, as torch 2.7's gloo does without a word. A collective."""
    if torch.__version__ >= "2.9" or dist.get_backend() != "gloo":
        return False
    mean = torch.zeros(1, device=device)
    dist.reduce_scatter_tensor(mean, torch.ones(dist.get_world_size(), device=device), dist.ReduceOp.AVG)
    return float(mean) > 1.5
