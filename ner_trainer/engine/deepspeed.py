"""DeepSpeed's ZeRO stages 2 and 3, called directly: through Accelerate each CPU rank takes itself for rank 0 of 1."""

import inspect
import warnings
from contextlib import nullcontext
from typing import Any, ClassVar

import deepspeed
import torch
from deepspeed import utils
from deepspeed.utils import groups
from torch import Tensor, nn
from transformers import PreTrainedModel

from ner_trainer.engine.ddp import WEIGHT, Replica, Work
from ner_trainer.engine.model import OPTIMIZERS, optimizer_arguments
from ner_trainer.errors import InputError
from ner_trainer.launch import DEEPSPEED_BUCKET
from ner_trainer.runtime.packing import Inputs

# DeepSpeed calls collectives by names that torch 2.13 has deprecated, and the log would say so many times a step.
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)


class DeepSpeedReplica(Replica):
    """A replica whose precision, loss scaling and clipping are DeepSpeed's, with float32 master weights."""

    lockstep = True
    stage: ClassVar[int]

    def backward(self, loss: Tensor) -> None:
        self.wrapped.backward(loss)

    def reducing(self, active: bool) -> Any:
        """Tell DeepSpeed whether the next backward is the step's last, and return an empty context."""
        self.wrapped.set_gradient_accumulation_boundary(active)  # it reduces each time, and sums until the boundary
        return nullcontext()

    def infer(self, work: Work, inputs: Inputs) -> Any:
        """Run `work` through DeepSpeed's engine. Every rank must take part."""
        return self.wrapped(work, inputs)

    def update(self, learning_rate: float) -> Tensor:
        """Have DeepSpeed clip and step at this rate. Return whether it stepped."""
        self._set_learning_rate(learning_rate)
        self.wrapped.step()
        return torch.full((), bool(self.wrapped.was_step_applied()), device=self.cluster.device)

    @property
    def scaler_state(self) -> dict[str, Any] | None:
        if not self.wrapped.fp16_enabled():
            return None
        scaler = self.optimizer.loss_scaler
        return {"scale": scaler.cur_scale, "good_steps": scaler.cur_iter - scaler.last_overflow_iter - 1}

    def load_scaler_state(self, state: dict[str, Any]) -> None:
        if self.wrapped.fp16_enabled():
            scaler = self.optimizer.loss_scaler
            scaler.cur_scale, scaler.cur_iter, scaler.last_overflow_iter = state["scale"], state["good_steps"], -1

    def close(self) -> None:
        self.wrapped.destroy()

    def _wrap(self) -> nn.Module:
        """Return the model as a DeepSpeed engine, configured from the options."""
        if (found := deepspeed.get_accelerator().device_name()) != self.cluster.device.type:
            raise InputError(f"DeepSpeed chose {found} as its device. Set DS_ACCELERATOR={self.cluster.device.type}.")
        precision = self.accelerator.mixed_precision
        settings = {
            "train_micro_batch_size_per_gpu": 1,  # required, and unused: we cut the batches and scale the loss
            "gradient_clipping": self.config.max_grad_norm,
            "fp16": {"enabled": precision == "fp16", "hysteresis": 1},
            "bf16": {"enabled": precision == "bf16"},
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {
                "stage": self.stage,
                "reduce_bucket_size": DEEPSPEED_BUCKET,
                "allgather_bucket_size": DEEPSPEED_BUCKET,
                "stage3_prefetch_bucket_size": DEEPSPEED_BUCKET,
                "stage3_max_live_parameters": DEEPSPEED_BUCKET,
                "stage3_max_reuse_distance": DEEPSPEED_BUCKET,
            },
        }
        arguments = optimizer_arguments(self.model, self.config)
        # DeepSpeed would copy the group, and the copy would have torch's default timeout in place of --ddp_timeout.
        groups._WORLD_GROUP = torch.distributed.group.WORLD
        # On a CPU this op needs a compiler, and then spins while it waits, which starves ranks that share cores.
        ops = deepspeed.ops.__compatible_ops__
        before, ops["deepspeed_shm_comm"] = ops.get("deepspeed_shm_comm", False), False
        try:
            engine: nn.Module = deepspeed.initialize(
                model=self.module, optimizer=OPTIMIZERS[self.config.optim](**arguments), config=settings
            )[0]
        finally:
            ops["deepspeed_shm_comm"] = before
        return engine

    def _build_optimizer(self) -> Any:
        """Return the optimizer that DeepSpeed's engine has built."""
        return self.wrapped.optimizer

    def _allocate(self) -> None:
        """Run one step that changes no weight, so that DeepSpeed allocates the optimizer's state."""

        # Partitioned parameters exist only during a real forward pass.
        def zero_loss(model: PreTrainedModel, _: Inputs) -> Tensor:
            accepted = inspect.signature(model.forward).parameters
            inputs = {name: ids.to(self.cluster.device) for name, ids in model.dummy_inputs.items() if name in accepted}
            output: Tensor = model(**inputs)[0]
            return (output * 0).float().sum()

        self.reducing(True)
        self.backward(self.forward(zero_loss, {}))
        self.update(0.0)
        self.set_update_count(0)

    @property
    def _local_optimizer(self) -> Any:
        return self.optimizer.optimizer

    def _read_tensor(self, parameter: Tensor, kind: str) -> Tensor:
        """Gather a weight or one of its moments from all ranks, whole and in float32."""
        if kind == WEIGHT:
            return torch.as_tensor(utils.safe_get_full_fp32_param(parameter))
        return torch.as_tensor(utils.safe_get_full_optimizer_state(parameter, kind))


class Zero2Replica(DeepSpeedReplica):
    stage = 2

    def _allocate(self) -> None:
        """Allocate the optimizer's state, and link it to the parameters so that it can be read and set."""
        super()._allocate()
        # DeepSpeed links moments to parameters once the first group has stepped, and so misses the second group's.
        self.optimizer._relink_hp_params_optimizer_state()

    def _write_tensor(self, parameter: Tensor, kind: str, value: Tensor) -> None:
        """Set a weight or one of its moments from its whole value."""
        if kind == WEIGHT:
            utils.safe_set_full_fp32_param(parameter, value)
            parameter.copy_(value)  # the working copy would follow its master only at the next step
        else:
            utils.safe_set_full_optimizer_state(parameter, value, kind)


class Zero3Replica(DeepSpeedReplica):
    stage = 3

    def _write_tensor(self, parameter: Tensor, kind: str, value: Tensor) -> None:
        """Set this rank's shard of a weight or of one of its moments, from its whole value."""
        # DeepSpeed's setters for whole tensors fail where the ranks do not divide the size.
        ranks = self.cluster.world_size
        part = nn.functional.pad(value.flatten(), (0, -value.numel() % ranks)).chunk(ranks)[self.cluster.rank]
        if kind == WEIGHT:
            utils.safe_set_local_fp32_param(parameter, part)
            with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
                parameter.copy_(value)
        else:
            utils.safe_set_local_optimizer_state(parameter, part, kind)
