"""Forecasts from the model's config alone: a rank's peak memory, and what several GPUs gain, which a run measures."""

import logging
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights

from ner_trainer.config import MAX_EPOCHS, Precision, Sharding, TrainConfig, global_batch_size, stated_max_tokens
from ner_trainer.console import gib, log, silenced
from ner_trainer.engine.checkpoint import RunState
from ner_trainer.engine.ddp import Replica
from ner_trainer.engine.model import MOMENTS, build_skeleton, build_trainable, tune_for_training
from ner_trainer.engine.task import Task
from ner_trainer.errors import first_line
from ner_trainer.launch import DEEPSPEED_BUCKET
from ner_trainer.runtime.batching import MAX_TOKEN_BUDGET, GlobalBatches, MicroBatch, RowShape, split_into_shares
from ner_trainer.runtime.devices import precision_for_model
from ner_trainer.runtime.pretrained import layers_of, quiet_transformers

# The rule of thumb: what a plain transformer keeps for each token, layer and hidden unit.
FLOATS_PER_HIDDEN_UNIT = 24

STEPS_SAMPLED = 200
# Estimates, not measurements: a CUDA context, NCCL's buffers, and what an allocator cannot reuse.
CUDA_CONTEXT_BYTES = 600 * 2**20
NCCL_BYTES = 400 * 2**20
FRAGMENTATION = 0.1
# About what one more micro-batch costs: adding its gradients and, on a GPU, launching its kernels.
PASS_IN_SLOTS = {"cpu": 64, "cuda": 256}

# Assumptions of the estimate for several GPUs. None has been checked against a run on several.
NVLINK_OVER_PCIE = 8  # NVLink is taken to join the GPUs of Azure's ND sizes
INFINIBAND, ETHERNET = 12e9, 4e9  # bytes a second, for links of 100 and 40 Gbit/s
EFFICIENCY = 0.4  # of the peak rate of products: a guess for small matrices
TRAFFIC_PER_PARAMETER = 64  # bytes a step: casts, the gradient, its norm and AdamW
HOST_SECONDS_PER_LAYER = 1.5e-3  # a step of 12 layers with no arithmetic takes 17 ms on a CPU
BACKWARD_SHARE = 2 / 3
MAX_SUGGESTED_BATCH = 2048

MAX_WAITING_SHARE = 0.3
MIN_STEPS_TO_WARN = 20  # the first ones are slow, and do not overlap


@dataclass(frozen=True)
class Hardware:
    """What one rank has, and how the run uses it."""

    device_type: str
    memory: int
    precision: Precision
    world_size: int = 1
    sharding: Sharding = "none"
    started: bool = False  # `memory` was measured in a running process, whose runtime is already paid for


@dataclass(frozen=True)
class Breakdown:
    """A rank's peak memory in bytes, by what takes it."""

    weights: int
    gradients: int
    buckets: int
    optimizer: int
    activations: int = 0
    runtime: int = 0
    loading: int = 0  # how far the start passes the peak of a step

    @property
    def total(self) -> int:
        return sum(asdict(self).values())

    def __str__(self) -> str:
        return ", ".join(f"{name} {gib(size)}" for name, size in asdict(self).items() if size)


@dataclass(frozen=True)
class Forecast:
    """The peak memory at one token budget, and the micro-batch that reaches it."""

    fits: bool
    max_tokens: int
    breakdown: Breakdown
    heaviest: MicroBatch


class Forecaster:
    def __init__(self, task: Task, config: TrainConfig, hardware: Hardware) -> None:
        self.task, self.config, self.hardware = task, config, hardware
        self.row_shape = choose_row_shape(config, task, hardware.device_type)
        self.dry_run = DryRun(task, config, hardware)

    @cached_property
    def fixed(self) -> Breakdown:
        """Return the memory that a rank holds whatever the batch."""
        model, ranks, sharding = self.dry_run.model, self.hardware.world_size, self.hardware.sharding
        total = sum(p.numel() for p in model.parameters())
        trained = [p.numel() for p in model.parameters() if p.requires_grad]
        gradients, moments = 4 * sum(trained), 4 * sum(trained) * len(MOMENTS[self.config.optim])
        if sharding == "none":  # DDP's buckets are the gradients themselves
            return Breakdown(4 * total, gradients, 0, moments)
        if sharding == "optimizer":  # it assigns whole tensors to ranks
            return Breakdown(4 * total, gradients, 0, max(moments // ranks, moments * max(trained) // sum(trained)))
        layers = [sum(p.numel() for p in layer.parameters()) for layer in layers_of(model)]
        # Whole for a moment: the embeddings and two layers, with their gradients.
        gathered = total - sum(layers) + 2 * max(layers, default=0)
        if sharding == "fsdp":
            return Breakdown(4 * total // ranks, gradients // ranks, 2 * 4 * gathered, moments // ranks)
        width = self._deepspeed_weight_bytes
        weights, buckets = width * total, 2 * width * min(DEEPSPEED_BUCKET, total)
        if sharding == "zero3":
            weights, buckets = weights // ranks, buckets + 2 * width * gathered
        return Breakdown(weights, gradients // ranks, buckets, (moments + gradients) // ranks)

    @cached_property
    def min_bytes(self) -> int:
        """Return the memory that a rank needs before it sees any data. ZeRO-3 first loads the whole model."""
        if self.hardware.sharding != "zero3":
            return self.fixed.total
        sizes = [parameter.numel() for parameter in self.dry_run.model.parameters()]
        return max(
            self.fixed.total, self._deepspeed_weight_bytes * (sum(sizes) + max(sizes) // self.hardware.world_size)
        )

    @property
    def _deepspeed_weight_bytes(self) -> int:
        """Return the bytes of one working weight. DeepSpeed keeps float32 masters with the optimizer."""
        return 4 if self.hardware.precision == "no" else 2

    def with_runtime(self, activations: int = 0) -> Breakdown:
        """Add these activations, and what loading, the allocator and CUDA take, to the fixed memory."""
        loading = max(0, self.min_bytes - self.fixed.total - activations)
        runtime = int(FRAGMENTATION * (self.fixed.total + activations + loading))
        if self.hardware.device_type == "cuda" and not self.hardware.started:
            runtime += CUDA_CONTEXT_BYTES + NCCL_BYTES * (self.hardware.world_size > 1)
        return replace(self.fixed, activations=activations, runtime=runtime, loading=loading)

    def at(self, max_tokens: int) -> Forecast:
        """Forecast the peak at a token budget, from the heaviest micro-batch of a sample of steps."""
        sizes = self.task.splits["train"].sizes
        longest = self.row_shape.cut([int(sizes.argmax())], sizes, max_tokens)
        shares = sample_shares(self.task, self.config, self.hardware, self.row_shape, max_tokens)
        heaviest = max(chain(*shares, longest), key=lambda micro_batch: micro_batch.cost)
        try:
            breakdown = self.with_runtime(self.dry_run.activation_bytes(heaviest))
        except RejectsPacking:
            self.row_shape = choose_row_shape(replace(self.config, packing=False), self.task, self.hardware.device_type)
            return self.at(max_tokens)
        return Forecast(breakdown.total <= self.hardware.memory, max_tokens, breakdown, heaviest)

    def best(self) -> Forecast:
        """Forecast at the budget that the options state, else at the largest that fits, else at the smallest."""
        if stated := stated_max_tokens(self.config, self.task.max_length):
            return self.at(stated)
        idle = self.with_runtime()
        spare = self.hardware.memory - idle.total
        room = spare / (1 + FRAGMENTATION) + idle.loading if spare > 0 else 0
        forecast = self.at(MAX_TOKEN_BUDGET[self.hardware.device_type] if room > 0 else 1)
        while True:
            affordable = max(1, int(forecast.heaviest.slots * room / forecast.breakdown.activations))
            if forecast.fits or len(forecast.heaviest.examples) == 1:
                # Batches that were not sampled may be heavier.
                return replace(forecast, max_tokens=min(forecast.max_tokens, affordable))
            forecast = self.at(max(1, int(0.9 * min(affordable, forecast.heaviest.slots))))


class RejectsPacking(Exception):
    """The model failed on packed rows, as DeBERTa does. Training will find that too, and pad."""


class DryRun:
    """Measures a model's activations by a pass without data or, where that cannot run, by a rule of thumb."""

    def __init__(self, task: Task, config: TrainConfig, hardware: Hardware) -> None:
        self.task, self.hardware = task, hardware
        with quiet_transformers(), torch.device("meta"), no_init_weights():
            self.model = build_trainable(task, config, pretrained=False).train()
            self.model.tie_weights()
            _untie_as_loading_would(self.model)
        tune_for_training(self.model, task, hardware.device_type, hardware.sharding)
        self.is_rough = False

    def activation_bytes(self, micro_batch: MicroBatch) -> int:
        """Return a micro-batch's peak memory, above the weights, the gradients and the optimizer's state."""
        if not self.is_rough:
            try:
                return self._trace(micro_batch)
            except Exception as error:  # a model may branch on its data, and torch may move its private modules
                if len(micro_batch.examples) != len(micro_batch.rows):
                    raise RejectsPacking from error
                log.warning(f"The dry run failed ({first_line(error)[:80]}), so the forecast of memory is rough.")
                self.is_rough = True
        sizes = self.model.config
        return int(4 * FLOATS_PER_HIDDEN_UNIT * sizes.hidden_size * sizes.num_hidden_layers * micro_batch.cost)

    def _trace(self, micro_batch: MicroBatch) -> int:
        """Run a micro-batch forward and backward on fake tensors, and return the peak of their bytes."""
        from ner_trainer.engine.fake_tensors import peak_bytes

        work = self.task.coupling.embed if self.task.coupling else self.task.loss
        inputs = self.task.splits["train"].collate(micro_batch)
        with quiet_transformers(), silenced("torch._subclasses.fake_tensor", logging.CRITICAL):  # it logs its errors
            return peak_bytes(self.model, work, inputs, self.hardware)


def _untie_as_loading_would(model: PreTrainedModel) -> None:
    """Give a later T5 an output layer of its own. transformers ties it until it finds other weights for it."""
    is_later_t5 = model.config.model_type in ("mt5", "umt5") or not getattr(model.config, "scale_decoder_outputs", True)
    if is_later_t5 and isinstance(layer := model.get_output_embeddings(), torch.nn.Linear):
        layer.weight = torch.nn.Parameter(torch.empty_like(layer.weight), layer.weight.requires_grad)


def sample_shares(
    task: Task, config: TrainConfig, hardware: Hardware, row_shape: RowShape, max_tokens: int
) -> Iterator[list[MicroBatch]]:
    """Yield the micro-batches of each rank's share of the first steps, as training will cut them."""
    sizes, ranks = task.splits["train"].sizes, hardware.world_size
    batches = GlobalBatches(len(sizes), global_batch_size(config, ranks), config.seed)
    epochs_steps = int((config.num_train_epochs or MAX_EPOCHS) * batches.steps_per_epoch) + 1
    for step in range(min(config.max_train_steps or epochs_steps, max(1, STEPS_SAMPLED // ranks))):
        for share in split_into_shares(batches[step], sizes, ranks):
            yield row_shape.cut(share, sizes, max_tokens)


def choose_row_shape(config: TrainConfig, task: Task, device_type: str) -> RowShape:
    """Choose how examples are laid out in rows: packed or padded, and to what length."""
    if config.pad_to_max_length:
        return RowShape(multiple=task.max_length)
    # Tensor cores want multiples of 8, but padding must not push a row past the model's positions.
    multiple = 8 if device_type == "cuda" and task.max_length % 8 == 0 else 1
    if config.packing and (task.packs or task.packing_fault):
        return RowShape(True, multiple, task.max_length, fixed=bool(config.torch_compile))
    return RowShape(False, multiple, task.max_length, PASS_IN_SLOTS[device_type])


def with_safe_precision(hardware: Hardware, task: Task, config: TrainConfig) -> Hardware:
    """Replace fp16, which was chosen before the model was known, if this model would overflow in it."""
    if hardware.precision != "fp16":
        return hardware
    model_type = build_skeleton(task).config.model_type
    return replace(hardware, precision=precision_for_model(hardware.precision, config.mixed_precision, model_type))


class Gpu(NamedTuple):
    half_flops: float
    single_flops: float
    memory_bandwidth: float  # bytes a second, as are all bandwidths
    pcie_bandwidth: float  # three quarters of the nominal one


# NVIDIA's nominal figures, by compute capability. A GPU goes by the last that it reaches. The M60's and the A10's
# 16-bit rates were not checked against a published specification.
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
