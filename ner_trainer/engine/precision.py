"""Which floating-point format the hardware is fast in."""

import os
from typing import cast

import torch

from ner_trainer.config import Precision
from ner_trainer.errors import InputError

DTYPES = {"no": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def gpu_precision(capability: float) -> Precision:
    """By compute capability: `torch.cuda.is_bf16_supported` counts emulation, and says yes on a T4."""
    return "bf16" if capability >= 8 else "fp16" if capability >= 7 else "no"


def native_precision(device: torch.device) -> Precision:
    if device.type == "cuda":
        return gpu_precision(torch.cuda.get_device_capability(device)[0])
    features = torch.cpu.get_capabilities()
    return "bf16" if features.get("avx512_bf16") or features.get("amx_bf16") else "no"


def choose_precision(asked: Precision | str, native: Precision, *, on_gpu: bool) -> Precision:
    # `accelerate launch` exports "no" when it was told nothing, so only another value is a choice.
    launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if asked == "auto":
        asked = native if launcher == "no" else launcher
    if asked == "bf16" and on_gpu and native != "bf16":
        raise InputError(f"This GPU has no bf16. Pass --mixed_precision {native}.")
    if asked not in ("no", "fp16", "bf16"):
        raise InputError(f"The precision {asked} is not supported. Pass --mixed_precision no, fp16 or bf16.")
    return cast(Precision, asked)


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    return torch.autocast(device.type, DTYPES[precision] if precision != "no" else None, enabled=precision != "no")
