"""MERGED."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from ner_trainer.config import TrainConfig, stated_max_tokens
from ner_trainer.console import counted, format_score, gib, log
from ner_trainer.engine.checkpoint import Evaluation, Outcome, RunFingerprint, checkpoint_folder, identify
from ner_trainer.engine.checkpointer import Checkpointer
from ner_trainer.engine.compile import compile_layers, with_compilation_settled
from ner_trainer.engine.ddp import own_accelerator, replica_class
from ner_trainer.engine.distributed import Cluster
from ner_trainer.engine.loop import Loop
from ner_trainer.engine.memory_estimate import Forecast, Forecaster, Hardware, choose_row_shape, suited_to_model
from ner_trainer.engine.model import build_trainable, enable_gradient_checkpointing, tune_for_training
from ner_trainer.engine.run_dir import HeldOut, OutputDir
from ner_trainer.engine.step import WORKERS, Worker
from ner_trainer.engine.task import Task, examples_of
from ner_trainer.engine.tracking import Callback, choose_trackers, log_objective, tracking
from ner_trainer.errors import InputError, TrainingError, require_extra
from ner_trainer.launch import BY_DEEPSPEED, JobContext, check_comm_hook, choose_sharding, launcher_asks
from ner_trainer.runtime.batching import GlobalBatches, RowShape, TokenBudget
from ner_trainer.runtime.devices import (
    choose_precision,
    free_memory,
    is_out_of_memory,
    native_precision,
    nccl_obstacle,
    peak_memory,
    peak_memory_kind,
    release_memory,
    reset_peak_memory,
    without_cudnn_attention,
)
from ner_trainer.runtime.packing import packing_fault
from ner_trainer.scratch import temporary

# --- was engine/setup.py
# From a task and a cluster to a worker that is ready to step: budget, model, packing and sharding.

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
    by_rank = cluster.gather(cluster.run_on_all_ranks(inspect))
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
    forecast, recompute = cluster.run_on_all_ranks(lambda: _forecast(task, config, hardware))
    model = cluster.local_main_first(lambda: build_trainable(task, config))
    tune_for_training(model, task, cluster.device.type, hardware.sharding)
    row_shape = _checked_row_shape(task, config, model, cluster)
    if row_shape != choose_row_shape(config, task, cluster.device.type):  # padded rows are heavier
        forecast, recompute = cluster.run_on_all_ranks(
            lambda: _forecast(task, replace(config, packing=False), hardware)
        )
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
    find_fault = task.packing_fault or partial(packing_fault, longest=longest)
    if row_shape.packing and (fault := cluster.on_main(lambda: find_fault(model))):
        log.info(f"Rows are padded instead of packed for this model: {fault}.")
        return choose_row_shape(replace(config, packing=False), task, cluster.device.type)
    return row_shape


# --- was engine/run.py
# A whole run: admit it to its folder, assemble, resume, train, and report.

Metrics = dict[str, Any]
Report = Callable[[TrainConfig, Outcome], str]  # makes the HTML, on rank 0
SMALL_CORPUS = 2000  # examples


def run(
    task: Task,
    config: TrainConfig,
    cluster: Cluster,
    hardware: Hardware,
    job: JobContext,
    report: Report,
    held_out: HeldOut,
    callback: Callback | None,
    part: str | None = None,
    *,
    private: bool = True,
) -> Metrics:
    """Train on every rank, and return the contents of metrics.json.

    Trackers know one of several runs as `part`. If the data is `private`, so are the files that quote it.
    """
    own_identity = identify(config, task, cluster.world_size, held_out.split_seed)
    if any(other != own_identity for other in cluster.gather(own_identity)):
        raise InputError("The ranks have different data, models or options. Give every node the same ones.")
    if job.is_restartable and (shared := config.checkpoint_dir):
        config = replace(config, checkpoint_dir=cluster.on_main(lambda: checkpoint_folder(shared, own_identity)))
    identity = cluster.on_main(lambda: OutputDir(config, restartable=job.is_restartable).check_resumable(own_identity))
    if task.coupling and min(identity["batch_size"], len(task.splits["train"].sizes)) == 1:
        raise InputError(
            "This loss compares each example with the others of its batch, and here it would be alone. "
            "Use more examples and a larger --batch_size."
        )
    config = replace(config, **{name: identity[name] for name in identity["derived"]})
    output = OutputDir(config, held_out, private=private, restartable=job.is_restartable)
    if metrics := cluster.on_main(output.finished_metrics):
        log.info(f"{output.root} holds this run, finished. To train it again, pass --overwrite_output_dir.")
        return metrics
    cluster.on_main(output.check_writable)
    with ExitStack() as stack:
        stack.callback(release_memory, cluster.device)  # for the caller's next run
        if cluster.is_main:
            stack.enter_context(temporary(output.presence.files))
        gpus = [cluster.device] if cluster.device.type == "cuda" else []
        with torch.random.fork_rng(gpus), torch.enable_grad(), without_cudnn_attention():
            hardware = suited_to_model(hardware, task, config)
            outcome = _train(task, output, identity, cluster, hardware, job, callback, part)
            release_memory(cluster.device)
            outcome.metrics.update(
                cluster.on_main(lambda: task.final_metrics(output.model, outcome.metrics, cluster.device))
            )
        cluster.on_main(lambda: output.finish(outcome.metrics, report(config, outcome)))
    return outcome.metrics


def _train(
    task: Task,
    output: OutputDir,
    identity: RunFingerprint,
    cluster: Cluster,
    hardware: Hardware,
    job: JobContext,
    callback: Callback | None,
    part: str | None,
) -> Outcome:
    config = output.config
    tracker_names = cluster.run_on_all_ranks(lambda: choose_trackers(config, job) if cluster.is_main else [])
    task.prepare_on_ranks(cluster, config.checkpoint_dir)
    reset_peak_memory(cluster.device)
    with build_worker(task, config, cluster, hardware) as worker, ExitStack() as stack:
        cluster.on_main(lambda: output.acquire(identity))
        trackers = stack.enter_context(tracking(tracker_names, config, part))  # only now: some write to the folder
        checkpointer = stack.enter_context(closing(Checkpointer(output, identity, worker)))
        state = checkpointer.resume()
        resumed_from_step = state.step
        compile_layers(worker, hardware)  # only now, since a checkpoint may lower the budget
        batches = GlobalBatches(len(worker.examples.sizes), identity["batch_size"], config.seed)
        loop = Loop(config, batches, worker, checkpointer, trackers, state, callback)
        _describe(loop, hardware)
        loop.train()

        scores = {"validation": state.best_scores} if state.best_scores else {}
        checkpointer.load_best(state)
        if (calibrate := task.calibrate) and "validation" in task.splits:
            predictions = _validation_predictions(loop)
            checkpointer.wait()  # a model that is still being written reads the task
            cluster.on_main(lambda: calibrate(predictions))
        evaluation = _evaluate_best(loop)
        if evaluation and evaluation.split == "test":
            scores["test"] = evaluation.scores
            trackers.log("test", evaluation.scores, state.step)
        checkpointer.publish(state, scores)
        if job.is_sweep_trial and not part:
            cluster.with_heartbeat(
                lambda: log_objective(config, job, state.best_scores, state.step) if cluster.is_main else None
            )
        peaks = cluster.gather(peak_memory(cluster.device))
        training = {
            "steps": state.step,
            "world_size": cluster.world_size,
            "tokens_per_second": state.tokens_per_second,
            "waiting_share": loop.waiting.share,
            "peak_memory_bytes": max(peaks),
            "peak_memory_kind": peak_memory_kind(cluster.device),
            "oom_recoveries": checkpointer.count_recoveries(state),
            "resumed_from_step": resumed_from_step,
        }
        log.info(f"Peak {training['peak_memory_kind']} memory by rank: {', '.join(map(gib, peaks))}")
        return Outcome({"train": training, **scores}, state.losses, state.validations, state.best_step, evaluation)


def _evaluate_best(loop: Loop) -> Evaluation | None:
    task = loop.task
    split = next(split for split in ("test", "validation", "train") if split in task.splits)
    if split == "train":
        examples = examples_of(task, split)
        if len(examples.sizes) > SMALL_CORPUS or (task.draw_epoch and examples is task.splits[split]):
            return None
    evaluation = _evaluation_of_best(loop, split)
    loop.cluster.on_main(lambda: task.warn_of_final_model(split, evaluation.predictions, evaluation.scores))
    if split == "train":  # a small corpus can leave a model that has learnt nothing
        score = format_score(evaluation.scores.get(task.monitor))
        log.info(f"Nothing was held out. On its own training data, the model's {task.monitor} is {score}.")
    return evaluation


def _validation_predictions(loop: Loop) -> list[Any]:
    """The best model's. Unless the report will show them, they need no scoring again."""
    if "test" in loop.task.splits and not (loop.latest and loop.latest.step == loop.state.best_step):
        return loop.predict("validation")
    return _evaluation_of_best(loop, "validation").predictions


def _evaluation_of_best(loop: Loop, split: str) -> Evaluation:
    """The best weights must be loaded."""
    if not (loop.latest and (loop.latest.split, loop.latest.step) == (split, loop.state.best_step)):
        loop.latest = replace(loop.evaluate(split), step=loop.state.best_step or loop.state.step)
    return loop.latest


def _describe(loop: Loop, hardware: Hardware) -> None:
    worker = loop.worker
    trained = worker.replica.parameter_count
    precision = "fp32" if hardware.precision == "no" else hardware.precision
    rows = "packed" if worker.row_shape.packing else "padded"
    by_layer = f" (x{decay:g} a layer down)" if (decay := loop.config.layer_lr_decay) else ""
    log.info(
        f"Training {trained:,} parameters of {loop.config.model_name_or_path} for {counted(loop.total_steps, 'step')}: "
        f"global batch {loop.batches.batch_size}, learning rate {loop.config.learning_rate:g}{by_layer}, "
        f"precision {precision}, sharding {hardware.sharding}, {rows} rows, "
        f"up to {worker.budget.max_tokens:,} tokens at a time"
    )
