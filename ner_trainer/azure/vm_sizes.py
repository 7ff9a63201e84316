"""The GPUs in Azure's VM sizes. The table follows Microsoft's series pages, with memory for one GPU, not for all."""

import csv
import difflib
from dataclasses import dataclass
from datetime import date
from functools import cache
from importlib.resources import files

from ner_trainer.azure.counts import require_counts
from ner_trainer.errors import InputError

DEFAULT_CAPABILITY = 7.5  # for a GPU known only by its memory: fp16, which every current one has


@dataclass(frozen=True)
class VmSize:
    name: str
    gpu: str
    gpus: int
    gib_per_gpu: float
    capability: float
    infiniband: bool = False
    retired_on: date | None = None

    @property
    def is_arm(self) -> bool:
        """These GPUs come with Grace CPUs."""
        return self.gpu.startswith("GB")

    @property
    def may_be_virtual(self) -> bool:
        """Tell whether its GPUs may be vGPUs, as in the NV series, whose drivers can lack CUDA's virtual memory API."""
        return self.name.lower().startswith("standard_nv")

    @property
    def nvlink(self) -> bool:
        """Between all its GPUs, as in the ND series. Some NC sizes have it between pairs."""
        return self.name.startswith("Standard_ND")


@cache
def vm_sizes() -> dict[str, VmSize]:
    """By lower-case name, since Microsoft spells them in either case."""
    rows = csv.DictReader(files(__package__).joinpath("vm_sizes.csv").read_text().splitlines())
    return {
        row["name"].lower(): VmSize(
            row["name"],
            row["gpu"],
            int(row["gpus"]),
            float(row["gib_per_gpu"]),
            float(row["capability"]),
            row["infiniband"] == "true",
            date.fromisoformat(row["retired_on"]) if row["retired_on"] else None,
        )
        for row in rows
    }


def find_vm_size(
    name: str | None, gpus: int | None = None, gpu_memory: float | None = None, capability: float | None = None
) -> VmSize:
    """A size from the table, with whatever is stated overruling it; or one that is described by its GPUs alone."""
    for option, value in (("gpus", gpus), ("gpu_memory", gpu_memory), ("gpu_capability", capability)):
        if value is not None and not 0 < value < float("inf"):
            raise InputError(f"--{option} cannot be {value}. It must be above 0.")
    require_counts(gpus=gpus)
    if known := vm_sizes().get((name or "").lower()):
        stated = gpus or known.gpus, gpu_memory or known.gib_per_gpu, capability or known.capability
        return VmSize(known.name, known.gpu, *stated, known.infiniband, known.retired_on)
    if gpu_memory and (gpus or not name):
        return VmSize(name or "the stated hardware", "GPU", gpus or 1, gpu_memory, capability or DEFAULT_CAPABILITY)
    if not name:
        raise InputError("No hardware is named. Pass --vm_size SIZE, or --gpu_memory GIB and --gpus N.")
    close = difflib.get_close_matches(name.lower(), vm_sizes(), n=1)
    hint = f" Did you mean {vm_sizes()[close[0]].name}?" if close else ""
    raise InputError(f"The VM size {name} is unknown here.{hint} If it is right, add --gpus N and --gpu_memory GIB.")
