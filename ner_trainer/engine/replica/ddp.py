"""This rank's model, gradients and optimizer, under plain data parallelism. The shardings subclass it."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from transformers import PreTrainedModel

from ner_trainer.config import TrainConfig
from ner_trainer.engine.distributed.cluster import Cluster
from ner_trainer.engine.model import persistent_buffers, set_buffer, trainable_parameters
from ner_trainer.engine.replica.optimizer import MOMENTS, OPTIMIZERS, optimizer_arguments
from ner_trainer.runtime.kernels import add_embedding_gradients_in_place
from ner_trainer.runtime.packing import Inputs

Work = Callable[[PreTrainedModel, Inputs], Any]
WEIGHT = "weight"  # a parameter's value, beside the optimizer's moments for it
BUFFER = "buffer"


class TaskModule(nn.Module):
    """What gets wrapped for distribution. However often a task calls the model, the wrapper sees one forward."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Work, inputs: Inputs) -> Any:
        return work(self.model, inputs)


class Replica:
    lockstep = False  # whether forward passes communicate

    def __init__(self, model: PreTrainedModel, config: TrainConfig, cluster: Cluster, accelerator: Accelerator) -> None:
        self.model, self.config, self.cluster, self.accelerator = model, config, cluster, accelerator
        self.module = TaskModule(model)
        self.buffer_names = persistent_buffers(model)
        self.wrapped: Any = self._wrap()
        self.parameters = trainable_parameters(model)
        self.optimizer: Any = self._build_optimizer()
        self._allocate()

    def forward(self, work: Work, inputs: Inputs) -> Tensor:
        loss: Tensor = self.wrapped(work, inputs)
        return loss

    def backward(self, loss: Tensor) -> None:
        self.accelerator.backward(loss)

    def reducing(self, active: bool) -> AbstractContextManager[None]:
        """A context for one forward and backward, which averages the gradients over the ranks if `active`."""
        return nullcontext() if active else self.accelerator.no_sync(self.wrapped)

    def flush(self) -> None:
        """Average the gradients with a backward pass that adds nothing and needs no memory."""
        self.backward(self.forward(lambda *_: self.anchor * 0, {}))

    def infer(self, work: Work, inputs: Inputs) -> Any:
        return self.module(work, inputs)  # past DDP, so that no other rank has to take part

    def update(self, learning_rate: float) -> bool:
        """Unscale, clip and step. A gradient that is not finite is dropped, on all ranks alike: theirs are equal."""
        scaler, parameters = self.accelerator.scaler, list(self.parameters.values())
        if scaler:
            scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        size = float(self._whole(norm))
        if finite := math.isfinite(size):
            if 0 < self.config.max_grad_norm < size:
                nn.utils.clip_grads_with_norm_(parameters, self.config.max_grad_norm, norm)
            self._set_learning_rate(learning_rate)
            self.optimizer.step()
        if scaler:
            scaler.update()
        self.zero_grad()
        return finite

    def share_buffers(self) -> None:
        """Rank 0's, as DDP would, so that the model that is scored is the one that is saved."""
        if self.buffer_names and self.cluster.world_size > 1:
            for key, value in self.cluster.stream(self._buffers()):
                self.load_tensor(key, value)

    def zero_grad(self) -> None:
        self.model.zero_grad(set_to_none=False)  # they are views of DDP's buckets; new ones would be a second copy

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each weight, moment and buffer, whole, as "kind/name". The names are the same under every sharding."""
        yield from self._weights_and_moments()
        yield from self._buffers()

    def load_tensor(self, key: str, value: Tensor) -> None:
        kind, _, name = key.partition("/")
        with torch.no_grad():
            if kind == BUFFER:
                set_buffer(self.model, name, value)
            else:
                self._write(self.parameters[name], kind, value)

    def set_update_count(self, count: int) -> None:
        """AdamW corrects its moments by the number of updates so far."""
        for state in self._optimizer_state().values():
            if "step" in state:
                state["step"].fill_(count)

    @property
    def scaler_state(self) -> dict[str, Any] | None:
        state = self.accelerator.scaler.state_dict() if self.accelerator.scaler else None
        return {"scale": state["scale"], "good_steps": state["_growth_tracker"]} if state else None

    def load_scaler_state(self, state: dict[str, Any]) -> None:
        if scaler := self.accelerator.scaler:
            scaler.load_state_dict(
                {**scaler.state_dict(), "scale": state["scale"], "_growth_tracker": state["good_steps"]}
            )

    def close(self) -> None:
        """Let go of whatever would outlive the run."""

    def _weights_and_moments(self) -> Iterator[tuple[str, Tensor]]:
        for kind in (WEIGHT, *MOMENTS[self.config.optim]):
            for name, parameter in self.parameters.items():
                yield f"{kind}/{name}", self._read(parameter, kind)

    def _buffers(self) -> list[tuple[str, Tensor]]:
        return [(f"{BUFFER}/{name}", self.model.get_buffer(name).detach().clone()) for name in self.buffer_names]

    def _wrap(self) -> nn.Module:
        # The flush needs a parameter to run through. No optimizer sees this one.
        self.module.anchor = nn.Parameter(torch.zeros(()))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # Accelerate has no other name yet
            wrapped: nn.Module = self.accelerator.prepare(self.module)
        self.anchor = self.module.anchor
        return wrapped

    def _build_optimizer(self) -> torch.optim.Optimizer:
        return OPTIMIZERS[self.config.optim](**optimizer_arguments(self.model, self.config))

    def _allocate(self) -> None:
        """Take an empty step, so that gradients and moments claim their memory now, before activations can."""
        self._allocate_gradients()
        self.optimizer.step()
        self.set_update_count(0)

    def _allocate_gradients(self) -> None:
        self.forward(lambda *_: sum(p.sum() for p in self.parameters.values()) * 0, {}).backward()
        add_embedding_gradients_in_place(self.model)

    def _set_learning_rate(self, learning_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["lr_multiplier"]

    def _optimizer_state(self) -> dict[Tensor, dict[str, Tensor]]:
        state: dict[Tensor, dict[str, Tensor]] = self.optimizer.state
        return state

    def _local(self, parameter: Tensor, kind: str) -> Tensor:
        return parameter.detach() if kind == WEIGHT else self._optimizer_state()[parameter][kind]

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def _read(self, parameter: Tensor, kind: str) -> Tensor:
        return self._whole(self._local(parameter, kind))

    def _write(self, parameter: Tensor, kind: str, value: Tensor) -> None:
        self._local(parameter, kind).copy_(value)
