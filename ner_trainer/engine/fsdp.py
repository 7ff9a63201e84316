"""The shardings that torch itself has: ZeRO stage 1 and FSDP2."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, distribute_tensor

from ner_trainer.engine.ddp import WEIGHT, Replica, Work
from ner_trainer.engine.model import OPTIMIZERS, optimizer_arguments
from ner_trainer.runtime.packing import Inputs
from ner_trainer.runtime.platform import return_freed_pages
from ner_trainer.runtime.pretrained import layers_of, reduce_scatter_sums


class Zero1Replica(Replica):
    """Each rank keeps the optimizer's state for some of the parameters. The step is the ordinary one."""

    def _tensors_of(self, kinds: list[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield weights as they are, and each moment as it is sent by the rank that holds it."""
        state = self._local_optimizer.state
        for kind in kinds:
            if kind == WEIGHT:
                yield from super()._tensors_of([kind])
                continue
            mine = [(f"{kind}/{name}", state[p][kind]) for name, p in self.parameters.items() if p in state]
            for owner in range(self.cluster.world_size):
                yield from self.cluster.stream(mine, owner)

    def _build_optimizer(self) -> torch.optim.Optimizer:
        arguments = optimizer_arguments(self.model, self.config)
        optimizer = ZeroRedundancyOptimizer(optimizer_class=OPTIMIZERS[self.config.optim], **arguments)
        optimizer.optim.register_step_post_hook(self.waiting.start)  # the ranks then send each other their weights
        return optimizer

    @property
    def _local_optimizer(self) -> Any:
        return self.optimizer.optim

    def _write_tensor(self, parameter: Tensor, kind: str, value: Tensor) -> None:
        """Set a weight, or a moment if this rank holds it."""
        if kind == WEIGHT or parameter in self._local_optimizer.state:
            super()._write_tensor(parameter, kind, value)


class FsdpReplica(Replica):
    """FSDP2, through torch itself: Accelerate silently ignores its FSDP plugin on a CPU, where we must test it."""

    lockstep = True

    def forward(self, work: Work, inputs: Inputs) -> Tensor:
        """Run `work` on the sharded model under autocast."""
        with self.accelerator.autocast():
            return super().forward(work, inputs)

    def backward(self, loss: Tensor) -> None:
        """Back-propagate a loss, scaled so that the ranks' gradients are averaged even where FSDP sums them."""
        super().backward(loss / self.cluster.world_size if self.reduces_by_sum else loss)

    def infer(self, work: Work, inputs: Inputs) -> Any:
        """Run `work` on the model with every rank taking part, and then shard its weights again."""
        found = self.forward(work, inputs)
        self.wrapped.reshard()  # the root waits, whole, for a backward that is not coming
        return found

    def reducing(self, active: bool) -> Any:
        """Return an empty context: FSDP reduces in every backward."""
        return nullcontext()  # always: putting it off would keep whole gradients

    def _wrap(self) -> nn.Module:
        """Shard each layer and then the whole module over the ranks, and return the module."""
        self.reduces_by_sum = reduce_scatter_sums(self.cluster.device)
        # From our own group: for GPUs under gloo, `init_device_mesh` would form another with NCCL.
        mesh = DeviceMesh.from_group(cast(Any, dist.group.WORLD), self.cluster.device.type)
        # Each layer moves to the device as it is sharded, so the whole model is never there.
        for module in (*layers_of(self.model), self.module):
            fully_shard(module, mesh=mesh)
            module.register_forward_hook(self._trim_heap)
            if trained := [parameter for parameter in module.parameters() if parameter.requires_grad]:
                trained[0].register_post_accumulate_grad_hook(self._trim_heap)
        return self.module

    def _trim_heap(self, *_: Any) -> None:
        """Return freed pages on a CPU, where the holes that gathered tensors leave cost more than sharding saves."""
        if self.cluster.device.type == "cpu":
            return_freed_pages()

    def _build_optimizer(self) -> torch.optim.Optimizer:
        arguments = optimizer_arguments(self.model, self.config)
        arguments["fused"] = self.config.optim == "adamw"  # fused SGD does not take sharded tensors
        return OPTIMIZERS[self.config.optim](**arguments)

    def _step(self, divisor: Tensor | None, overflowed: Tensor) -> None:
        """Divide the gradients by `divisor` and take an optimizer step, unless they overflowed."""
        if not overflowed:
            if divisor is not None:
                torch._foreach_div_([cast(DTensor, p.grad).to_local() for p in self.parameters.values()], divisor)
            self.optimizer.step()

    def _allocate_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = torch.zeros_like(parameter)

    def _unshard(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def _read_tensor(self, parameter: Tensor, kind: str) -> Tensor:
        """Gather a tensor by a plain all-gather of padded shards: `full_tensor` takes one that gloo lacks for GPUs."""
        self._trim_heap()
        shard, ranks = cast(DTensor, self._local_tensor(parameter, kind)).to_local().flatten(), self.cluster.world_size
        whole = shard.new_empty(ranks, math.ceil(len(parameter) / ranks) * parameter.shape[1:].numel())
        dist.all_gather(list(whole), nn.functional.pad(shard, (0, whole.shape[1] - len(shard))))
        return whole.flatten()[: parameter.numel()].view(parameter.shape)

    def _write_tensor(self, parameter: Tensor, kind: str, value: Tensor) -> None:
        local: Any = self._local_tensor(parameter, kind)
        local.copy_(distribute_tensor(value, local.device_mesh, local.placements, src_data_rank=None))
