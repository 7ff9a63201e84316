"""A rank's peak memory, from the model's config alone: arithmetic for what is fixed, and a dry run for the rest."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import chain

import torch
from transformers import PreTrainedModel
from transformers.initialization import no_init_weights

from ner_trainer.config import MAX_EPOCHS, Precision, Sharding, TrainConfig, global_batch_size, stated_max_tokens
from ner_trainer.console import gib, log, silenced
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
