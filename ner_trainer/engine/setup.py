"""From a task and a cluster to a worker that is ready to step: budget, model, packing and sharding."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from transformers import PreTrainedModel

from ner_trainer.config import TrainConfig, stated_max_tokens
from ner_trainer.console import gib, log
from ner_trainer.engine.compiling import with_compilation_settled
from ner_trainer.engine.distributed.cluster import Cluster
from ner_trainer.engine.distributed.sharding import BY_DEEPSPEED, check_comm_hook, choose_sharding, launcher_asks
from ner_trainer.engine.forecast import Hardware
from ner_trainer.engine.forecast.forecaster import Forecast, Forecaster, choose_row_shape
from ner_trainer.engine.model import build_trainable, enable_gradient_checkpointing, tune_for_training
from ner_trainer.engine.replica import replica_class
from ner_trainer.engine.replica.accelerator import own_accelerator
from ner_trainer.engine.step import WORKERS
from ner_trainer.engine.step.worker import Worker
from ner_trainer.engine.task import Task
from ner_trainer.errors import InputError, TrainingError, require_extra
from ner_trainer.runtime.batching import RowShape, TokenBudget
from ner_trainer.runtime.devices import nccl_obstacle
from ner_trainer.runtime.memory import free_memory, is_out_of_memory
from ner_trainer.runtime.packing import packing_fault
from ner_trainer.runtime.precision import choose_precision, native_precision

SMALLER = "Try --sharding fsdp on several GPUs, --lora_rank 16 or a smaller model; `ner-trainer plan` compares them."
ROOMY_MARGIN = 1.25  # for a run with room for twice the activations that are forecast


def inspect_hardware(config: TrainConfig, cluster: Cluster) -> Hardware:
    """Settle the hardware options, alike on all ranks. This is quick, so it comes before the data is read."""
    device = cluster.device

    def inspect() -> Hardware:
        sharding = choose_sharding(config.sharding, cluster.world_size)
        if sharding in BY_DEEPSPEED:
            require_extra("deepspeed", "deepspeed", f"--sharding {sharding}")
        check_comm_hook(config.ddp_comm_hook, sharding)
        if config.ddp_comm_hook == "bf16" and cluster.world_size > 1 and nccl_obstacle(device):
            raise InputError("torch has --ddp_comm_hook bf16 only for GPUs under NCCL. Pass --ddp_comm_hook fp16.")
        if config.lora_rank:
            require_extra("peft", "lora", "--lora_rank")
        precision = choose_precision(config.mixed_precision, native_precision(device), on_gpu=device.type == "cuda")
        memory = free_memory(device, cluster.local_size)
        return Hardware(device.type, memory, precision, cluster.world_size, sharding, started=True)

    # NCCL connects a pair of ranks when one first sends to the other, with buffers of about 0.4 GB a peer on rank 0.
    # Left until the first validation gathers its predictions, that memory would have been promised to training.
    cluster.gather_on_main(None)
    by_rank = cluster.gather(cluster.together(inspect))
    own = by_rank[cluster.rank]
    if len({hardware.precision for hardware in by_rank}) > 1:  # unlike devices, and one gradient scale for all
        own = replace(own, precision="no")
    if replica_class(own.sharding).lockstep:
        own = replace(own, memory=min(hardware.memory for hardware in by_rank))
    for variable, option in (("GRADIENT_ACCUMULATION_STEPS", "batch_size"), ("GRADIENT_CLIPPING", "max_grad_norm")):
        # `accelerate config` writes 1 unasked, which is what happens here too.
        if launcher_asks(f"ACCELERATE_{variable}") and os.environ[f"ACCELERATE_{variable}"] != "1":
            log.warning(f"The launch config's {variable.lower()} has no effect, since --{option} decides that.")
    return own


@contextmanager
def build_worker(task: Task, config: TrainConfig, cluster: Cluster, hardware: Hardware) -> Iterator[Worker]:
    if launcher_asks("FSDP_ACTIVATION_CHECKPOINTING"):
        config = replace(config, gradient_checkpointing=True)
    config = with_compilation_settled(config, task, hardware)
    forecast, recompute = cluster.together(lambda: _forecast(task, config, hardware))
    model = cluster.local_main_first(lambda: build_trainable(task, config))
    tune_for_training(model, task, cluster.device.type, hardware.sharding)
    row_shape = _checked_row_shape(task, config, model, cluster)
    if row_shape != choose_row_shape(config, task, cluster.device.type):  # padded rows are heavier
        forecast, recompute = cluster.together(lambda: _forecast(task, replace(config, packing=False), hardware))
    if recompute:
        enable_gradient_checkpointing(model)
    with own_accelerator(cluster, hardware.precision, config.ddp_comm_hook) as accelerator:
        try:
            replica = replica_class(hardware.sharding)(model, config, cluster, accelerator)
        except Exception as error:
            if is_out_of_memory(error):
                raise TrainingError(f"Out of memory before the first step ({forecast.breakdown}). {SMALLER}") from error
            raise
        roomy = forecast.breakdown.total + forecast.breakdown.activations <= hardware.memory
        budget = TokenBudget(forecast.max_tokens, ROOMY_MARGIN if roomy else 1.0)
        worker = WORKERS[replica.lockstep, task.coupling is not None](
            task, replica, row_shape, budget, str(forecast.breakdown)
        )
        try:
            yield worker
        finally:
            worker.stop_compiling()
            replica.close()


def _forecast(task: Task, config: TrainConfig, hardware: Hardware) -> tuple[Forecast, bool]:
    """The forecast, and whether it needs gradient checkpointing though the options did not ask for it."""
    forecaster = Forecaster(task, config, hardware)
    if forecaster.least > hardware.memory:
        parts = replace(forecaster.with_runtime(), runtime=0)
        raise InputError(
            f"This model needs {gib(forecaster.least)} a process before it sees any data ({parts}), "
            f"and {gib(hardware.memory)} are free. {SMALLER}"
        )
    forecast = forecaster.best()
    if forecast.fits:
        return forecast, False
    if stated_max_tokens(config, task.max_length):
        log.warning(f"{forecast.max_tokens:,} tokens at a time may not fit ({forecast.breakdown}); see --max_tokens.")
    elif forecaster.dry_run.model.supports_gradient_checkpointing and not config.gradient_checkpointing:
        log.warning("The longest example would not fit in memory, so gradient checkpointing is turned on.")
        return Forecaster(task, replace(config, gradient_checkpointing=True), hardware).best(), True
    return forecast, False


def _checked_row_shape(task: Task, config: TrainConfig, model: PreTrainedModel, cluster: Cluster) -> RowShape:
    row_shape = choose_row_shape(config, task, cluster.device.type)
    longest = min(int(task.splits["train"].sizes.max()), task.max_length)
    find_fault = getattr(task, "packing_fault", None) or partial(packing_fault, longest=longest)
    if row_shape.packing and (fault := cluster.on_main(lambda: find_fault(model))):
        log.info(f"Rows are padded instead of packed for this model: {fault}.")
        return choose_row_shape(replace(config, packing=False), task, cluster.device.type)
    return row_shape
