"""A whole run: admit it to its folder, assemble, resume, train, and report."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import torch

from ner_trainer.config import TrainConfig
from ner_trainer.console import counted, format_score, gib, log
from ner_trainer.engine.compiling import compile_layers
from ner_trainer.engine.distributed.cluster import Cluster
from ner_trainer.engine.distributed.launch import JOB_KIND
from ner_trainer.engine.forecast import Hardware
from ner_trainer.engine.forecast.forecaster import suited_to_model
from ner_trainer.engine.loop import Loop
from ner_trainer.engine.progress import Callback
from ner_trainer.engine.saving.checkpointer import Checkpointer
from ner_trainer.engine.saving.identity import Identity, identify
from ner_trainer.engine.saving.job_checkpoints import checkpoint_folder
from ner_trainer.engine.saving.output_dir import HeldOut, OutputDir
from ner_trainer.engine.setup import build_worker
from ner_trainer.engine.state import Evaluation, Outcome
from ner_trainer.engine.task import Task, examples_of
from ner_trainer.engine.tracking import choose_trackers, log_objective, tracking
from ner_trainer.errors import InputError
from ner_trainer.runtime.batching import GlobalBatches
from ner_trainer.runtime.kernels.cuda import without_cudnn_attention
from ner_trainer.runtime.memory import peak_memory, peak_memory_kind, release_memory, reset_peak_memory
from ner_trainer.scratch import temporary

Metrics = dict[str, Any]
Report = Callable[[TrainConfig, Outcome], str]  # makes the HTML, on rank 0
SMALL_CORPUS = 2000  # examples


def run(
    task: Task,
    config: TrainConfig,
    cluster: Cluster,
    hardware: Hardware,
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
    if os.environ.get(JOB_KIND) and (shared := config.checkpoint_dir):
        config = replace(config, checkpoint_dir=cluster.on_main(lambda: checkpoint_folder(shared, own_identity)))
    identity = cluster.on_main(lambda: OutputDir(config).admit(own_identity))
    if task.coupling and min(identity["batch_size"], len(task.splits["train"].sizes)) == 1:
        raise InputError(
            "This loss compares each example with the others of its batch, and here it would be alone. "
            "Use more examples and a larger --batch_size."
        )
    config = replace(config, **{name: identity[name] for name in identity["derived"]})
    output = OutputDir(config, held_out, private=private)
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
            outcome = _train(task, output, identity, cluster, hardware, callback, part)
            if conclude := getattr(task, "final_metrics", None):
                release_memory(cluster.device)
                outcome.metrics.update(cluster.on_main(lambda: conclude(output.model, outcome.metrics, cluster.device)))
        cluster.on_main(lambda: output.finish(outcome.metrics, report(config, outcome)))
    return outcome.metrics


def _train(
    task: Task,
    output: OutputDir,
    identity: Identity,
    cluster: Cluster,
    hardware: Hardware,
    callback: Callback | None,
    part: str | None,
) -> Outcome:
    config = output.config
    tracker_names = cluster.together(lambda: choose_trackers(config) if cluster.is_main else [])
    # A task that does not subclass Task lacks the optional members.
    if prepare := getattr(task, "prepare_on_ranks", None):
        prepare(cluster, config.checkpoint_dir)
    reset_peak_memory(cluster.device)
    with build_worker(task, config, cluster, hardware) as worker, ExitStack() as stack:
        cluster.on_main(lambda: output.claim(identity))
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
        if (calibrate := getattr(task, "calibrate", None)) and "validation" in task.splits:
            predictions = _validation_predictions(loop)
            checkpointer.wait()  # a model that is still being written reads the task
            cluster.on_main(lambda: calibrate(predictions))
        evaluation = _evaluate_best(loop)
        if evaluation and evaluation.split == "test":
            scores["test"] = evaluation.scores
            trackers.log("test", evaluation.scores, state.step)
        checkpointer.publish(state, scores)
        if os.environ.get(JOB_KIND) == "sweep" and not part:
            cluster.patiently(lambda: log_objective(config, state.best_scores, state.step) if cluster.is_main else None)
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
        if len(examples.sizes) > SMALL_CORPUS or (getattr(task, "draw_epoch", None) and examples is task.splits[split]):
            return None
    evaluation = _evaluation_of_best(loop, split)
    if warn := getattr(task, "warn_of_final_model", None):
        loop.cluster.on_main(lambda: warn(split, evaluation.predictions, evaluation.scores))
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
