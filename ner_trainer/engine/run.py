"""A whole run: check the folder, build the worker, resume, train, evaluate and publish."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from ner_trainer.config import TrainConfig, stated_max_tokens
from ner_trainer.console import counted, format_score, gib, log
from ner_trainer.engine.checkpoint import Evaluation, Outcome, RunIdentity, identify_run, job_checkpoint_folder
from ner_trainer.engine.checkpointer import Checkpointer
from ner_trainer.engine.compile import compile_layers, should_compile
from ner_trainer.engine.ddp import isolated_accelerator, replica_class
from ner_trainer.engine.distributed import Cluster
from ner_trainer.engine.loop import Loop, count_steps
from ner_trainer.engine.memory_estimate import Forecast, Forecaster, Hardware, choose_row_shape, with_safe_precision
from ner_trainer.engine.model import build_trainable, enable_gradient_checkpointing, tune_for_training
from ner_trainer.engine.run_dir import HeldOut, OutputDir
from ner_trainer.engine.step import WORKERS, Worker
from ner_trainer.engine.task import Scores, Task, examples_of
from ner_trainer.engine.tracking import Callback, choose_trackers, log_objective, tracking
from ner_trainer.errors import InputError, TrainingError, require_extra
from ner_trainer.launch import BY_DEEPSPEED, JobContext, check_comm_hook, choose_sharding, launcher_asks
from ner_trainer.runtime.batching import GlobalBatches, TokenBudget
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
from ner_trainer.runtime.kernels import has_fused_layers
from ner_trainer.runtime.packing import packing_fault
from ner_trainer.runtime.platform import return_freed_pages
from ner_trainer.storage import temporary

MEMORY_ADVICE = (
    "Try --sharding fsdp on several GPUs, --lora_rank 16 or a smaller model; `ner-trainer plan` compares them."
)
ROOMY_MARGIN = 1.25  # for a run with room for twice the activations that are forecast
SHORT_PROBE = 16  # subwords, to try packing with. Our own layers have no sliding window that a short row would hide
MAX_TRAIN_EXAMPLES_TO_SCORE = 2000  # where nothing is held out

Metrics = dict[str, Any]
Report = Callable[[TrainConfig, Outcome], str]  # makes the HTML, on rank 0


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
    """Train on every rank, unless the folder holds this run finished, and return the contents of metrics.json.

    Trackers know one of several runs as `part`. If the data is `private`, so are the files that quote it.
    """
    config, identity = _check_folder(task, config, cluster, job, held_out.split_seed)
    output = OutputDir(config, held_out, private=private, restartable=job.is_restartable)
    if metrics := cluster.on_main(output.finished_metrics):
        log.info(f"{output.root} holds this run, finished. To train it again, pass --overwrite_output_dir.")
        return metrics
    cluster.on_main(output.check_writable)
    with ExitStack() as stack:
        stack.callback(release_memory, cluster.device)  # for the caller's next run
        if cluster.is_main:
            stack.enter_context(temporary(output.lock.files))
        gpus = [cluster.device] if cluster.device.type == "cuda" else []
        with torch.random.fork_rng(gpus), torch.enable_grad(), without_cudnn_attention():
            hardware = with_safe_precision(hardware, task, config)
            outcome = _Run(task, cluster, hardware, job, output, identity, callback, part).train()
            release_memory(cluster.device)  # the task may now load a model of its own
            extra_metrics = cluster.on_main(lambda: task.final_metrics(output.model, outcome.metrics, cluster.device))
            outcome.metrics.update(extra_metrics)
        cluster.on_main(lambda: output.finish(outcome.metrics, report(config, outcome)))
    return outcome.metrics


@dataclass(frozen=True)
class _Run:
    """A run that has passed the checks of its folder."""

    task: Task
    cluster: Cluster
    hardware: Hardware
    job: JobContext
    output: OutputDir
    identity: RunIdentity
    callback: Callback | None
    part: str | None

    def train(self) -> Outcome:
        """Build the worker, resume, train, evaluate the best model and publish it. No tensor outlives this call."""
        task, config, cluster = self.task, self.output.config, self.cluster
        tracker_names = cluster.run_on_all_ranks(lambda: choose_trackers(config, self.job) if cluster.is_main else [])
        task.prepare_on_ranks(cluster, config.checkpoint_dir)
        reset_peak_memory(cluster.device)
        with _build_worker(task, config, cluster, self.hardware) as worker, ExitStack() as stack:
            cluster.on_main(lambda: self.output.acquire(self.identity))
            trackers = stack.enter_context(tracking(tracker_names, config, self.part))  # some write to the folder
            batches = GlobalBatches(len(worker.examples.sizes), self.identity["batch_size"], config.seed)
            checkpointer = Checkpointer(self.output, self.identity, worker, last_step=count_steps(config, batches))
            stack.enter_context(closing(checkpointer))

            state = checkpointer.resume()
            resumed_from_step = state.step
            compile_layers(worker, self.hardware)  # only now, since a checkpoint may lower the budget

            loop = Loop(config, batches, worker, checkpointer, trackers, state, self.callback)
            _log_settings(loop, self.hardware)
            loop.train()

            checkpointer.load_best(state)
            scores = {}
            if state.best_scores:
                scores["validation"] = state.best_scores | _describe_seen(loop, self.output.held_out, "validation")
            _calibrate(loop)
            return_freed_pages()  # or the copy that model/ is written from would set the run's peak of memory
            checkpointer.publish(state, scores)  # before the test, so that no failure there withholds the model

            evaluation = _evaluate_for_report(loop)
            if evaluation and evaluation.split == "test":
                scores["test"] = evaluation.scores | _describe_seen(loop, self.output.held_out, "test")
                trackers.log("test", evaluation.scores, state.step)
                checkpointer.update_card(scores)

            if self.job.is_sweep_trial and not self.part:
                send_objective = partial(log_objective, config, self.job, state.best_scores, state.step)
                cluster.with_heartbeat(lambda: send_objective() if cluster.is_main else None)
            metrics = {"train": _training_metrics(loop, resumed_from_step), **scores}
            return Outcome(metrics, state.losses, state.validations, state.best_step, evaluation)


def _check_folder(
    task: Task, config: TrainConfig, cluster: Cluster, job: JobContext, split_seed: int | None
) -> tuple[TrainConfig, RunIdentity]:
    """Refuse unless all ranks have the same run, and its folder is free or holds that run.

    Return the options and the identity to train with. A run that resumes keeps the defaults of its first start.
    """
    own = identify_run(config, task, cluster.world_size, split_seed)
    if any(other != own for other in cluster.gather(own)):
        raise InputError("The ranks have different data, models or options. Give every node the same ones.")
    if job.is_restartable and (shared := config.checkpoint_dir):
        config = replace(config, checkpoint_dir=cluster.on_main(lambda: job_checkpoint_folder(shared, own)))
    identity = cluster.on_main(lambda: OutputDir(config, restartable=job.is_restartable).check_resumable(own))
    if task.coupling and min(identity["batch_size"], len(task.splits["train"].sizes)) == 1:
        raise InputError(
            "This loss compares each example with the others of its batch, and here it would be alone. "
            "Use more examples and a larger --batch_size."
        )
    return replace(config, **{name: identity[name] for name in identity["derived"]}), identity


def inspect_hardware(config: TrainConfig, cluster: Cluster) -> Hardware:
    """Choose the precision and the sharding, alike on all ranks, and measure the free memory.

    This is quick, so it comes before the data is read.
    """
    device = cluster.device

    def inspect_this_rank() -> Hardware:
        """Check the hardware options on this rank, and return its precision, sharding and free memory."""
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
    by_rank = cluster.gather(cluster.run_on_all_ranks(inspect_this_rank))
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
def _build_worker(task: Task, config: TrainConfig, cluster: Cluster, hardware: Hardware) -> Iterator[Worker]:
    """Forecast the memory, load the model, shard it, and yield a worker that is ready to step."""
    if launcher_asks("FSDP_ACTIVATION_CHECKPOINTING"):
        config = replace(config, gradient_checkpointing=True)
    config = replace(config, torch_compile=should_compile(config, task, hardware))
    forecast, recompute = cluster.run_on_all_ranks(lambda: _forecast(task, config, hardware))
    model = cluster.local_main_first(lambda: build_trainable(task, config))
    tune_for_training(model, task, cluster.device.type, hardware.sharding)

    row_shape = choose_row_shape(config, task, cluster.device.type)
    if row_shape.packing and (fault := cluster.on_main(lambda: _find_packing_fault(task, model))):
        log.info(f"Rows are padded instead of packed for this model: {fault}.")
        padded = replace(config, packing=False)
        row_shape = choose_row_shape(padded, task, cluster.device.type)
        forecast, recompute = cluster.run_on_all_ranks(lambda: _forecast(task, padded, hardware))  # they are heavier
    if recompute:
        enable_gradient_checkpointing(model)

    breakdown = forecast.breakdown
    roomy = breakdown.total + breakdown.activations <= hardware.memory
    budget = TokenBudget(forecast.max_tokens, ROOMY_MARGIN if roomy else 1.0)
    with isolated_accelerator(cluster, hardware.precision, config.ddp_comm_hook) as accelerator:
        try:
            replica = replica_class(hardware.sharding)(model, config, cluster, accelerator)
        except Exception as error:
            if is_out_of_memory(error):
                raise TrainingError(f"Out of memory before the first step ({breakdown}). {MEMORY_ADVICE}") from error
            raise
        worker_class = WORKERS[replica.lockstep, task.coupling is not None]
        worker = worker_class(task, replica, row_shape, budget, str(breakdown))
        try:
            yield worker
        finally:
            worker.stop_compiling()
            replica.close()


def _forecast(task: Task, config: TrainConfig, hardware: Hardware) -> tuple[Forecast, bool]:
    """Forecast a rank's memory, and refuse a model that can never fit.

    Also return whether the run needs gradient checkpointing, though the options did not ask for it.
    """
    forecaster = Forecaster(task, config, hardware)
    if forecaster.min_bytes > hardware.memory:
        parts = replace(forecaster.with_runtime(), runtime=0)
        raise InputError(
            f"This model needs {gib(forecaster.min_bytes)} a process before it sees any data ({parts}), "
            f"and {gib(hardware.memory)} are free. {MEMORY_ADVICE}"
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


def _find_packing_fault(task: Task, model: PreTrainedModel) -> str | None:
    """Try the model on packed rows. Return why it cannot take them, or None."""
    if task.packing_fault:
        return task.packing_fault(model)
    longest = min(int(task.splits["train"].sizes.max()), task.max_length)
    return packing_fault(model, min(longest, SHORT_PROBE) if has_fused_layers(model) else longest)


def _log_settings(loop: Loop, hardware: Hardware) -> None:
    """Log the one line that says what is about to be trained, and how."""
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


def _describe_seen(loop: Loop, held_out: HeldOut, split: str) -> Scores:
    """Count a split's records that were trained on, and score the best model on the rest."""
    if not held_out.describe_seen:
        return {}
    predictions = _evaluate_best(loop, split).predictions if split in held_out.seen_splits else []
    return loop.cluster.on_main(partial(held_out.describe_seen, split, predictions))


def _calibrate(loop: Loop) -> None:
    """Give the task the best model's validation predictions to calibrate on, if it calibrates and there are any."""
    calibrate, splits = loop.task.calibrate, loop.task.splits
    if not (calibrate and "validation" in splits):
        return
    if "test" in splits and not (loop.latest and loop.latest.step == loop.state.best_step):
        predictions = loop.predict("validation")  # the report shows the test data, so these need no scores
    else:
        predictions = _evaluate_best(loop, "validation").predictions
    loop.checkpointer.wait()  # a model that is still being written reads the task
    loop.cluster.on_main(lambda: calibrate(predictions))


def _evaluate_for_report(loop: Loop) -> Evaluation | None:
    """Evaluate the best model on the test data, or else the validation data, or else a small training set."""
    task = loop.task
    split = next(split for split in ("test", "validation", "train") if split in task.splits)
    if split == "train":
        examples = examples_of(task, split)
        if len(examples.sizes) > MAX_TRAIN_EXAMPLES_TO_SCORE or (task.draw_epoch and examples is task.splits[split]):
            return None
    evaluation = _evaluate_best(loop, split)
    loop.cluster.on_main(lambda: task.warn_of_final_model(split, evaluation.predictions, evaluation.scores))
    if split == "train":  # a small corpus can leave a model that has learnt nothing
        score = format_score(evaluation.scores.get(task.monitor))
        log.info(f"Nothing was held out. On its own training data, the model's {task.monitor} is {score}.")
    return evaluation


def _evaluate_best(loop: Loop, split: str) -> Evaluation:
    """Evaluate a split with the best weights, which must be loaded, unless the loop's latest evaluation did so."""
    if not (loop.latest and (loop.latest.split, loop.latest.step) == (split, loop.state.best_step)):
        step = loop.state.step if loop.state.best_step is None else loop.state.best_step
        loop.latest = replace(loop.evaluate(split), step=step)
    return loop.latest


def _training_metrics(loop: Loop, resumed_from_step: int) -> Metrics:
    """Gather the "train" entry of metrics.json from all ranks, and log the peak memory of each."""
    cluster, state = loop.cluster, loop.state
    peaks, kind = cluster.gather(peak_memory(cluster.device)), peak_memory_kind(cluster.device)
    log.info(f"Peak {kind} memory by rank: {', '.join(map(gib, peaks))}")
    return {
        "steps": state.step,
        "world_size": cluster.world_size,
        "tokens_per_second": state.tokens_per_second,
        "waiting_share": loop.waiting.share,
        "peak_memory_bytes": max(peaks),
        "peak_memory_kind": kind,
        "oom_recoveries": loop.checkpointer.count_recoveries(state),
        "resumed_from_step": resumed_from_step,
        "kept_step": state.best_step,
    }
