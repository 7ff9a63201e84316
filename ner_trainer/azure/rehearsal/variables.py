"""The environment of one process: what Azure documents, what the job sets, and the little this machine must add."""

import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

from ner_trainer.azure.rehearsal.steps import Step
from ner_trainer.config import REHEARSING
from ner_trainer.engine.distributed.launch import LOOPBACK, REQUIRE_GPU

# Where this machine keeps its tools and caches, and how it reaches the hub. A node would inherit nothing else.
INHERITED = re.compile(
    r"HOME|USER|LANG|LC_\w+|TMPDIR|XDG_CACHE_HOME|LD_LIBRARY_PATH|CUDA_HOME|OMP_NUM_THREADS"
    r"|HF_\w+|NER_TRAINER_NO_CACHE|DO_NOT_TRACK|\w+_PROXY|\w+_proxy|SSL_CERT_\w+|\w+_CA_BUNDLE"
)
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def local_gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):  # spares loading torch
        return []
    import torch

    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


def process_variables(step: Step, rank: int, port: int, gpus: list[str]) -> dict[str, str]:
    """`gpus` are those of this process's node; with none it runs on the CPU."""
    folders = (Path(sys.executable).parent, sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath))
    variables = {
        **{name: value for name, value in os.environ.items() if INHERITED.fullmatch(name)},
        "PATH": os.pathsep.join(map(str, folders)),
        "PYTHONUNBUFFERED": "1",
        **step.variables,
        **{name: str(value) for name, value in _azure_variables(step, rank, port).items()},
        REHEARSING: "1",
        "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
    }
    if not gpus:
        variables.pop(REQUIRE_GPU, None)
        variables |= {"ACCELERATE_USE_CPU": "true", "DS_ACCELERATOR": "cpu"}
    return variables


def _azure_variables(step: Step, rank: int, port: int) -> dict[str, int | str]:
    size = step.nodes * step.copies_per_node
    node, local_rank = divmod(rank, step.copies_per_node)
    if step.distribution == "pytorch":
        ranks = {"WORLD_SIZE": size, "RANK": rank, "LOCAL_RANK": local_rank, "NODE_RANK": node}
        return {**ranks, "MASTER_ADDR": LOOPBACK, "MASTER_PORT": port}
    if step.distribution == "mpi":
        ranks = {"SIZE": size, "RANK": rank, "LOCAL_RANK": local_rank, "LOCAL_SIZE": step.copies_per_node}
        mpi: dict[str, int | str] = {f"OMPI_COMM_WORLD_{name}": value for name, value in ranks.items()}
        if step.nodes > 1:
            return mpi | {"AZ_BATCH_MASTER_NODE": f"{LOOPBACK}:{port}"}
        return mpi | {"MASTER_PORT": port}  # Azure names no master on one node, but here the usual port may be taken
    return {}
