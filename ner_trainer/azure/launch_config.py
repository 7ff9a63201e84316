"""Config files for `accelerate launch`."""

from typing import Any

import yaml

from ner_trainer.config import Precision, Sharding


def launch_config(nodes: int, gpus: int, precision: Precision, sharding: Sharding = "none") -> str:
    settings: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_GPU" if nodes * gpus > 1 else "NO",
        "num_machines": nodes,
        "num_processes": nodes * gpus,  # Accelerate counts over all nodes
        "mixed_precision": precision,
    }
    if sharding == "fsdp":
        settings["distributed_type"] = "FSDP"
        settings["fsdp_config"] = {"fsdp_version": 2, "fsdp_reshard_after_forward": True}
    elif sharding in ("zero2", "zero3"):
        settings["distributed_type"] = "DEEPSPEED"
        # The default, pdsh, needs SSH between the nodes and a hostfile.
        settings["deepspeed_config"] = {"zero_stage": int(sharding[-1]), "deepspeed_multinode_launcher": "standard"}
    header = "# On each node, add --machine_rank, --main_process_ip and --main_process_port.\n" if nodes > 1 else ""
    return header + yaml.safe_dump(settings, sort_keys=False)
