"""What several GPUs gain over one: an estimate before a run, and a measurement of the waiting during it.

docs/performance.md explains the estimate's inputs.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from ner_trainer.config import TrainConfig, global_batch_size
from ner_trainer.console import log
from ner_trainer.engine.checkpoint import RunState
from ner_trainer.engine.ddp import Replica
from ner_trainer.engine.memory_estimate import Forecaster
from ner_trainer.runtime.pretrained import layers_of

NVLINK_OVER_PCIE = 8
INFINIBAND, ETHERNET = 12e9, 4e9  # bytes a second
EFFICIENCY = 0.4  # of the peak rate of products
TRAFFIC_PER_PARAMETER = 64  # bytes a step: casts, the gradient, its norm and AdamW
HOST_SECONDS_PER_LAYER = 1.5e-3
BACKWARD_SHARE = 2 / 3
MAX_SUGGESTED_BATCH = 2048

MAX_WAITING_SHARE = 0.3
MIN_STEPS_TO_WARN = 20  # the first ones are slow, and do not overlap


class Gpu(NamedTuple):
    half_flops: float
    single_flops: float
    memory_bandwidth: float  # bytes a second, as are all bandwidths
    pcie_bandwidth: float  # three quarters of the nominal one


# By compute capability. A GPU goes by the last that it reaches.
GPUS = {
    0.0: Gpu(4.8e12, 4.8e12, 160e9, 12e9),  # M60
    7.0: Gpu(112e12, 14e12, 900e9, 12e9),  # V100
    7.5: Gpu(65e12, 8.1e12, 320e9, 12e9),  # T4
    8.0: Gpu(312e12, 19.5e12, 1935e9, 24e9),  # A100
    8.6: Gpu(125e12, 31.2e12, 600e9, 24e9),  # A10
    9.0: Gpu(989e12, 67e12, 3350e9, 48e9),  # H100
}


class Links(NamedTuple):
    """How the GPUs are connected."""

    nodes: int = 1
    nvlink: bool = False
    infiniband: bool = False


@dataclass(frozen=True)
class Scaling:
    speedup: float
    is_best_case: bool  # there was no data, so every example was taken to be as long as can be
    warning: str | None = None

    def __str__(self) -> str:
        bound, caveat = ("at most ", ", and less on examples under --max_length") if self.is_best_case else ("", "")
        return f"{bound}{self.speedup:.1f} times as fast as one GPU{caveat}"


def estimate_scaling(forecaster: Forecaster, capability: float, links: Links, has_data: bool) -> Scaling | None:
    """Estimate the speedup over one GPU, with a warning if it is poor.

    Return None where there is nothing to compare: on one GPU, and for a model that is sharded to fit at all.
    """
    config, ranks = forecaster.config, forecaster.hardware.world_size
    if ranks == 1 or forecaster.hardware.sharding != "none":
        return None
    gpu = GPUS[max(least for least in GPUS if least <= capability)]

    def speedup(batch_size: int) -> float:
        """Return how many times as fast all GPUs take a step of this size as one does."""
        alone, together = (_step_seconds(forecaster, gpu, links, batch_size, count) for count in (1, ranks))
        return alone / together

    examples = len(forecaster.task.splits["train"].sizes) if has_data else math.inf
    batch_size = int(min(global_batch_size(config, ranks), examples))
    found = Scaling(speedup(batch_size), is_best_case=not has_data)
    worthwhile = (1 + ranks) / 2  # each GPU beyond the first adds half of one
    if found.speedup >= worthwhile:
        return found
    larger = (batch_size << doublings for doublings in range(1, (MAX_SUGGESTED_BATCH // batch_size).bit_length()))
    better = next((size for size in larger if size <= examples and speedup(size) >= worthwhile), None)
    alternative = f", or --batch_size {better}, which changes what is learnt" if better else ""
    warning = (
        f"By an estimate, not a measurement, {ranks} GPUs train {found}: a step has too little work to share. "
        f"Use fewer GPUs{alternative}.{_compression_advice(config)}"
    )
    return replace(found, warning=warning)


def _step_seconds(forecaster: Forecaster, gpu: Gpu, links: Links, batch_size: int, ranks: int) -> float:
    """Estimate a step's time on this many ranks: the passes, the traffic that they do not hide, and the update."""
    model, config, task = forecaster.dry_run.model, forecaster.config, forecaster.task
    sizes, layers = task.splits["train"].sizes, layers_of(model) or [model]
    tokens = batch_size * (task.max_length if config.pad_to_max_length else float(sizes.mean()))
    depth = max(len(layers), getattr(model.config, "num_hidden_layers", 1))  # ALBERT runs one layer many times
    weights = sum(p.numel() for layer in layers for p in layer.parameters()) * depth / len(layers)
    if model.config.is_encoder_decoder and model.can_generate():  # a subword goes through one of the two stacks
        weights /= 2
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    rate = EFFICIENCY * (gpu.single_flops if forecaster.hardware.precision == "no" else gpu.half_flops)
    products = 6 * weights * tokens / min(ranks, batch_size) / rate
    passes = max(products, HOST_SECONDS_PER_LAYER * depth)

    bandwidth = gpu.pcie_bandwidth * (NVLINK_OVER_PCIE if links.nvlink else 1)
    if links.nodes > 1:
        bandwidth = min(bandwidth, INFINIBAND if links.infiniband else ETHERNET)
    seconds_per_parameter = 2 * (ranks - 1) / ranks * (4 if config.ddp_comm_hook == "no" else 2) / bandwidth  # a ring
    # The embeddings' gradients come last, when there is no backward left to hide behind.
    late = sum(p.numel() for p in model.get_input_embeddings().parameters() if p.requires_grad)
    exposed = max(seconds_per_parameter * trained - BACKWARD_SHARE * passes, seconds_per_parameter * late)
    return float(passes + exposed + TRAFFIC_PER_PARAMETER * trained / gpu.memory_bandwidth)


def _compression_advice(config: TrainConfig) -> str:
    """Suggest --ddp_comm_hook, unless it is on or the run trains adapters, which have next to no gradients."""
    return "" if config.ddp_comm_hook != "no" or config.lora_rank else " --ddp_comm_hook halves the gradients' traffic."


class WaitingReport:
    """Measures how much of this attempt's time the ranks spend waiting for each other."""

    def __init__(self, replica: Replica, state: RunState, batch_size: int) -> None:
        self.replica, self.state, self.batch_size = replica, state, batch_size
        self.first_step = state.step
        self.earlier_seconds, self.earlier_waiting = state.seconds, replica.waiting.seconds()
        self.share: float | None = None if replica.lockstep else 0.0  # their waits are inside forward and backward
        self.has_warned = False

    def advise(self, is_last: bool) -> None:
        """Update the share of waiting. Warn once if it is high, while a restart still pays; else log it at the end.

        This is a collective, for a pause between steps.
        """
        cluster, config = self.replica.cluster, self.replica.config
        if cluster.world_size == 1 or self.share is None:
            return
        own = [self.replica.waiting.seconds() - self.earlier_waiting, self.state.seconds - self.earlier_seconds]
        waiting, total = cluster.sum(own)
        self.share = min(1.0, waiting / total)
        finding = f"The {cluster.world_size} processes spend {self.share:.0%} of each step waiting for each other."
        if (
            self.share > MAX_WAITING_SHARE
            and self.state.step - self.first_step >= MIN_STEPS_TO_WARN
            and not self.has_warned
        ):
            self.has_warned = True
            devices = "GPUs" if cluster.device.type == "cuda" else "processes"
            log.warning(
                f"{finding} A --batch_size above {self.batch_size} would pay, though it changes what is learnt; "
                f"so would fewer {devices}.{_compression_advice(config)}"
            )
        elif is_last:
            log.info(finding)
