"""One rank's model, gradients and optimizer under plain data parallelism. fsdp.py and deepspeed.py subclass it."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import DDPCommunicationHookType, DistributedDataParallelKwargs
from torch import Tensor, nn
from transformers import PreTrainedModel

from ner_trainer.config import Precision, Sharding, TrainConfig
from ner_trainer.console import muted_stderr
from ner_trainer.engine.distributed import Cluster
from ner_trainer.engine.model import (
    MOMENTS,
    OPTIMIZERS,
    optimizer_arguments,
    persistent_buffers,
    set_buffer,
    trainable_parameters,
)
from ner_trainer.errors import TrainingError
from ner_trainer.launch import LOOPBACK, RANK_VARIABLES
from ner_trainer.runtime.devices import Stopwatch
from ner_trainer.runtime.kernels import add_embedding_gradients_in_place
from ner_trainer.runtime.packing import Inputs

# We have acted on these already; Accelerate would act on them again, or differently.
HANDLED_VARIABLES = (
    *(name for names in RANK_VARIABLES for name in names),
    "ACCELERATE_USE_CPU",
    "ACCELERATE_USE_FSDP",
    "ACCELERATE_USE_DEEPSPEED",
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
)

INITIAL_LOSS_SCALE = 2.0**16
SCALE_GROWTH_INTERVAL = 2000
MAX_LOSS_SCALE = 2.0**64  # gradients of zero never overflow, and the scale itself must not

Work = Callable[[PreTrainedModel, Inputs], Any]
WEIGHT = "weight"  # a parameter's value, beside the optimizer's moments for it
BUFFER = "buffer"


class TaskModule(nn.Module):
    """What gets wrapped for distribution. However often a task calls the model, the wrapper sees one forward."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Work, inputs: Inputs) -> Any:
        """Run a task's function, such as its loss, on the model and the inputs."""
        return work(self.model, inputs)


class AnchoredModule(TaskModule):
    """A `TaskModule` for DDP, with one more parameter for `flush` to run through. No optimizer sees it."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self.anchor = nn.Parameter(torch.zeros(()))

    def forward(self, work: Work, inputs: Inputs) -> Any:
        """Run a task's function, and add a zero that gives the anchor a gradient."""
        if not torch.is_grad_enabled():
            return super().forward(work, inputs)
        # Made first, it gets its gradient last. And were it left unused, DDP would wait for the device in every step.
        zero = self.anchor * 0
        return super().forward(work, inputs) + zero


class Replica:
    """This rank's copy of the model, with its gradients and its optimizer."""

    lockstep = False  # whether forward passes communicate

    def __init__(self, model: PreTrainedModel, config: TrainConfig, cluster: Cluster, accelerator: Accelerator) -> None:
        self.model, self.config, self.cluster, self.accelerator = model, config, cluster, accelerator
        self.module = TaskModule(model)
        self.buffer_names = persistent_buffers(model)
        self.loss_scale = LossScale(cluster.device) if accelerator.mixed_precision == "fp16" else None
        self.waiting = Stopwatch(cluster.device)  # for the other ranks, with nothing left to compute
        self.wrapped: Any = self._wrap()
        self.parameters = trainable_parameters(model)
        self.optimizer: Any = self._build_optimizer()
        self._zeroed: list[nn.Parameter] = []  # their gradients are zeroed between steps
        self._dropped: list[nn.Parameter] = []  # and theirs are set to None
        self._allocate()

    def forward(self, work: Work, inputs: Inputs) -> Tensor:
        """Run `work` on the model through the distributed wrapper, for a backward pass to follow."""
        return cast(Tensor, self.wrapped(work, inputs))

    def backward(self, loss: Tensor) -> None:
        """Back-propagate a loss, times fp16's loss scale if there is one."""
        torch.autograd.backward(loss * self.loss_scale.value if self.loss_scale else loss)
        self.waiting.stop()

    def reducing(self, active: bool) -> AbstractContextManager[None]:
        """Return a context for one forward and backward, which averages the gradients over the ranks if `active`."""
        return nullcontext() if active else self.accelerator.no_sync(self.wrapped)

    def flush(self) -> None:
        """Average the gradients over the ranks, with a backward pass that adds nothing and needs no memory."""
        if self.cluster.world_size > 1:
            self.backward(self.forward(lambda *_: 0, {}))

    def infer(self, work: Work, inputs: Inputs) -> Any:
        """Run `work` on the model without DDP, so that no other rank has to take part."""
        return self.module(work, inputs)

    def update(self, learning_rate: float) -> Tensor:
        """Unscale, clip and step in one pass. Return whether it stepped: a gradient that is not finite is dropped.

        The ranks' gradients are equal, so all do alike. The device decides, and the host never waits for it.
        """
        self._fill_missing_gradients()
        norms = torch._foreach_norm([cast(Tensor, parameter.grad) for parameter in self.parameters.values()])
        norm: Tensor = self._unshard(torch.linalg.vector_norm(torch.stack(norms)))
        overflowed = ~norm.isfinite()
        divisor = self.loss_scale.value if self.loss_scale else None
        if self.config.max_grad_norm:
            divisor = (norm / self.config.max_grad_norm).clamp(min=1.0 if divisor is None else divisor)
        self._set_learning_rate(learning_rate)
        self._step(divisor, overflowed)
        self.waiting.stop()
        if self.loss_scale:
            self.loss_scale.update(overflowed)
        self.zero_grad()
        return ~overflowed

    def share_buffers(self) -> None:
        """Copy rank 0's buffers to all ranks, as DDP would, so that the model that is scored is the one saved."""
        if self.buffer_names and self.cluster.world_size > 1:
            for key, value in self.cluster.stream(self.buffers()):
                self.load_tensor(key, value)

    def zero_grad(self) -> None:
        for parameter in self._dropped:
            parameter.grad = None
        if self._zeroed:
            torch._foreach_zero_([cast(Tensor, parameter.grad) for parameter in self._zeroed])

    def keep_gradients(self) -> None:
        """Have backward add into gradients that stay where they are, as CUDA graphs need."""
        self._fill_missing_gradients()
        self._zeroed, self._dropped = list(self.parameters.values()), []

    def tensors(self, *, with_moments: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Yield each weight, moment and buffer, whole, as "kind/name". The names are the same under every sharding."""
        yield from self._tensors_of([WEIGHT, *(MOMENTS[self.config.optim] if with_moments else ())])
        yield from self.buffers()

    def buffers(self) -> list[tuple[str, Tensor]]:
        """Return a copy of each persistent buffer, as "buffer/name"."""
        return [(f"{BUFFER}/{name}", self.model.get_buffer(name).detach().clone()) for name in self.buffer_names]

    @property
    def checkpoint_bytes(self) -> int:
        """Return the size of a checkpoint: the trained weights and their moments."""
        return 4 * self.parameter_count * (1 + len(MOMENTS[self.config.optim]))

    @property
    def model_bytes(self) -> int:
        return 4 * _count_over_shards(self.model.parameters())

    @property
    def parameter_count(self) -> int:
        """Return the number of weights that train, over all shards."""
        return _count_over_shards(self.parameters.values())

    def load_tensor(self, key: str, value: Tensor) -> None:
        """Set a weight, a moment or a buffer from its whole value, under the key that `tensors` gave it."""
        kind, _, name = key.partition("/")
        with torch.no_grad():
            if kind == BUFFER:
                set_buffer(self.model, name, value)
            else:
                self._write_tensor(self.parameters[name], kind, value)

    def set_update_count(self, count: int) -> None:
        """Set the number of updates so far, by which AdamW corrects its moments."""
        for state in self._local_optimizer.state.values():
            if "step" in state:
                state["step"].fill_(count)

    @property
    def scaler_state(self) -> dict[str, Any] | None:
        """Return fp16's loss scale for a checkpoint, or None under any other precision."""
        return self.loss_scale.state() if self.loss_scale else None

    def load_scaler_state(self, state: dict[str, Any]) -> None:
        if self.loss_scale:
            self.loss_scale.load_state(state)

    def close(self) -> None:
        """Release whatever would outlive the run."""

    def _tensors_of(self, kinds: list[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield these kinds of tensors, weights or moments, for each trained parameter: whole, as "kind/name"."""
        for kind in kinds:
            for name, parameter in self.parameters.items():
                yield f"{kind}/{name}", self._read_tensor(parameter, kind)

    def _wrap(self) -> nn.Module:
        """Move the model to the device, and return it wrapped for distribution and mixed precision."""
        if self.cluster.world_size > 1:
            self.module = AnchoredModule(self.model)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # Accelerate has no other name yet
            wrapped: nn.Module = self.accelerator.prepare(self.module)
        if isinstance(self.module, AnchoredModule):
            self.module.anchor.register_hook(self.waiting.start)
        return wrapped

    def _build_optimizer(self) -> torch.optim.Optimizer:
        return OPTIMIZERS[self.config.optim](**optimizer_arguments(self.model, self.config))

    def _allocate(self) -> None:
        """Take an empty step, so that gradients and moments claim their memory now, before activations can."""
        self._allocate_gradients()
        self.optimizer.step()
        self.set_update_count(0)
        # A gradient that is None takes backward's tensor as it is, with nothing to zero or to add. But among ranks
        # they are views of DDP's buckets, and a sparse one needs a dense one to be added to.
        sparse = {m.weight for m in self.model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse}
        for parameter in self.parameters.values():
            (self._zeroed if self.cluster.world_size > 1 or parameter in sparse else self._dropped).append(parameter)
        self.zero_grad()

    def _allocate_gradients(self) -> None:
        """Create every gradient, as zeros, by a backward pass."""
        with muted_stderr():  # DDP advises, once, against find_unused_parameters, which a flush needs
            zero = self.forward(lambda *_: sum(p.sum() for p in self.parameters.values()) * 0, {})
        torch.autograd.backward(zero)
        add_embedding_gradients_in_place(self.model)

    def _step(self, divisor: Tensor | None, overflowed: Tensor) -> None:
        """Step the optimizer on the gradients divided by `divisor`, unless they have overflowed."""
        # A GradScaler passes these to a fused optimizer in the same way.
        self._local_optimizer.grad_scale, self._local_optimizer.found_inf = divisor, overflowed.float()
        self.optimizer.step()

    def _fill_missing_gradients(self) -> None:
        """Give a zero gradient to each parameter that the step did not use, so that it moves as it does among ranks."""
        for parameter in self._dropped:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def _set_learning_rate(self, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["lr_multiplier"]

    @property
    def _local_optimizer(self) -> Any:
        """Return torch's own optimizer, inside whatever shards it."""
        return self.optimizer

    def _local_tensor(self, parameter: Tensor, kind: str) -> Tensor:
        """Return a parameter's weight or one of its moments, as this rank holds it."""
        return parameter.detach() if kind == WEIGHT else cast(Tensor, self._local_optimizer.state[parameter][kind])

    def _unshard(self, tensor: Tensor) -> Tensor:
        """Return the whole of a tensor of which each rank may hold a part."""
        return tensor

    def _read_tensor(self, parameter: Tensor, kind: str) -> Tensor:
        """Return a parameter's weight or one of its moments, whole. Under sharding this is a collective."""
        return self._unshard(self._local_tensor(parameter, kind))

    def _write_tensor(self, parameter: Tensor, kind: str, value: Tensor) -> None:
        """Set a parameter's weight or one of its moments from its whole value."""
        self._local_tensor(parameter, kind).copy_(value)


def replica_class(sharding: Sharding) -> type[Replica]:
    """Import the class for a sharding on demand, as each brings a large part of torch or DeepSpeed with it."""
    if sharding == "none":
        return Replica
    if sharding == "optimizer":
        from ner_trainer.engine.fsdp import Zero1Replica

        return Zero1Replica
    if sharding == "fsdp":
        from ner_trainer.engine.fsdp import FsdpReplica

        return FsdpReplica
    from ner_trainer.engine.deepspeed import Zero2Replica, Zero3Replica

    return Zero2Replica if sharding == "zero2" else Zero3Replica


def _count_over_shards(parameters: Iterable[nn.Parameter]) -> int:
    """Count the weights of these parameters, with the parts that ZeRO-3 keeps on other ranks."""
    return sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in parameters)


class LossScale:
    """fp16's loss scale, with the rules of torch's GradScaler.

    That one would make a pass of its own over the gradients, to find an overflow that their norm shows already.
    """

    def __init__(self, device: torch.device) -> None:
        self.value = torch.full((), INITIAL_LOSS_SCALE, dtype=torch.float32, device=device)
        self.good_steps = torch.zeros((), dtype=torch.int32, device=device)

    def update(self, overflowed: Tensor) -> None:
        """Halve the scale after an overflow, and double it after enough steps without one."""
        good_steps = torch.where(overflowed, 0, self.good_steps + 1)
        grows = good_steps >= SCALE_GROWTH_INTERVAL
        self.value = (self.value * torch.where(overflowed, 0.5, 1.0 + grows)).clamp_(max=MAX_LOSS_SCALE)
        self.good_steps = good_steps.masked_fill_(grows, 0)

    def state(self) -> dict[str, Any]:
        return {"scale": float(self.value), "good_steps": int(self.good_steps)}

    def load_state(self, state: dict[str, Any]) -> None:
        self.value.fill_(state["scale"])
        self.good_steps.fill_(state["good_steps"])


@contextmanager
def isolated_accelerator(cluster: Cluster, precision: Precision, compression: Precision) -> Iterator[Accelerator]:
    """Yield an `Accelerator` for one run, and then restore Accelerate's shared state and the environment."""
    # These are process-wide, and refuse a second precision. The caller may have an Accelerator of its own.
    states = [state._shared_state for state in (PartialState, AcceleratorState, GradientState)]
    saved = [dict(state) for state in states]
    environment = dict(os.environ)
    for state in states:
        state.clear()
    try:
        _export_ranks(cluster)  # for the whole run: DeepSpeed reads LOCAL_RANK in forward, and MPI sets none
        yield _create_accelerator(cluster, precision, compression)
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        for state, contents in zip(states, saved, strict=True):
            state.clear()
            state.update(contents)


def _export_ranks(cluster: Cluster) -> None:
    """Describe the group that has formed in the variables that Accelerate and DeepSpeed read."""
    for name in HANDLED_VARIABLES:
        os.environ.pop(name, None)
    if cluster.world_size > 1:
        local_rank = cluster.device.index if cluster.device.type == "cuda" else cluster.local_rank
        os.environ.update(RANK=str(cluster.rank), WORLD_SIZE=str(cluster.world_size), LOCAL_RANK=str(local_rank))
        os.environ.setdefault("MASTER_ADDR", LOOPBACK)  # demanded, though the group exists
        os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))


def _create_accelerator(cluster: Cluster, precision: Precision, compression: Precision) -> Accelerator:
    """Create an `Accelerator` with our DDP settings, and raise if it does not see the whole group."""
    # Without the first two, DDP starts collectives inside forward, and ranks with unequal work hang.
    ddp = DistributedDataParallelKwargs(
        find_unused_parameters=True,
        broadcast_buffers=False,
        gradient_as_bucket_view=True,
        comm_hook=DDPCommunicationHookType(compression),
    )
    # With a dynamo backend it would compile the task's loss too, for every shape, and turn TF32 on.
    accelerator = Accelerator(
        cpu=cluster.device.type == "cpu", mixed_precision=precision, dynamo_backend="no", kwargs_handlers=[ddp]
    )
    if accelerator.num_processes != cluster.world_size:
        raise TrainingError(
            f"Accelerate sees {accelerator.num_processes} of {cluster.world_size} processes, so they would train "
            "alone. Unset the ACCELERATE_* variables that you set yourself, and launch again."
        )
    if precision == "fp16":
        # Accelerate ignores fp16 on a CPU, which would leave the path that T4 users run untested.
        accelerator.native_amp = True
    return accelerator
