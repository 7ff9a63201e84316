"""--torch_compile: which shapes of a run to compile, and a trial of each before the first step."""

import os
import time
from collections import Counter

from ner_trainer.config import TrainConfig
from ner_trainer.console import EVERY_RANK, counted, log
from ner_trainer.engine.ddp import replica_class
from ner_trainer.engine.memory_estimate import Hardware, sample_shares
from ner_trainer.engine.step import Worker
from ner_trainer.engine.task import Task
from ner_trainer.errors import first_line
from ner_trainer.runtime.batching import MicroBatch
from ner_trainer.runtime.devices import is_out_of_memory, release_memory
from ner_trainer.runtime.packing import CompiledLayers, Shape
from ner_trainer.runtime.pretrained import checkpoints_activations, layers_of

MAX_SHAPES = 8
MIN_SHAPE_SHARE = 0.02  # of the micro-batches: a rarer one would not earn back the time that it takes to compile
STAYS_EAGER = "Training goes on without --torch_compile"


def should_compile(config: TrainConfig, task: Task, hardware: Hardware) -> bool:
    """Tell whether the options or the launcher ask for compilation, and the run allows it. Warn if it does not."""
    if not (_launcher_backend() if config.torch_compile is None else config.torch_compile):
        return False
    if replica_class(hardware.sharding).lockstep:
        log.warning(f"{STAYS_EAGER}, which does not work with --sharding {hardware.sharding}.")
        return False
    if not task.packs:
        log.warning(f"{STAYS_EAGER}, since this task's batches have no fixed shapes.")
    return task.packs


def compile_layers(worker: Worker, hardware: Hardware) -> None:
    """Compile the model's layers if asked to. No collective: a rank that cannot trains eagerly beside the rest."""
    if not worker.replica.config.torch_compile:
        return
    if obstacle := _find_obstacle(worker) or _try_to_compile(worker, hardware):
        worker.stop_compiling()
        release_memory(worker.cluster.device)
        log.warning(f"{STAYS_EAGER} on rank {worker.cluster.rank}: {obstacle}.", extra=EVERY_RANK)


def _find_obstacle(worker: Worker) -> str | None:
    """Return why this worker's layers cannot be compiled, or None."""
    if worker.too_large_compiled:
        return "it ran out of memory when compiled, and stays eager"
    if not (worker.row_shape.packing or worker.replica.config.pad_to_max_length):
        return "it needs rows that are packed, or else --pad_to_max_length"
    if not layers_of(worker.replica.model):
        return "this model has no stack of layers"
    return None


def _try_to_compile(worker: Worker, hardware: Hardware) -> str | None:
    """Compile the layers for the common shapes, and run each shape once. Return why that failed, or None."""
    started, replica = time.perf_counter(), worker.replica
    examples, coverage = _common_shapes(worker, hardware)
    if not examples:
        cause = "a share does not fit in one micro-batch" if worker.task.coupling else "its batches vary too much"
        return f"there is no common shape to compile, since {cause}"
    log.info(f"Compiling the layers for {counted(len(examples), 'shape')}, which {coverage:.0%} of the batches have.")
    buffers = replica.buffers()
    try:
        worker.compiled = CompiledLayers(replica.model, examples, *_backend_and_mode(worker))
        if worker.compiled.uses_cuda_graphs:
            replica.keep_gradients()
        replica.model.train()
        for micro_batch in examples.values():
            for _ in range(3 if worker.compiled.uses_cuda_graphs else 1):  # to warm up, to record and to replay
                worker.warm_up(micro_batch)
    except Exception as error:  # a missing compiler, a model that cannot be traced, or too little memory
        worker.too_large_compiled = is_out_of_memory(error)
        return f"compiling failed ({first_line(getattr(error, 'inner_exception', error)).rstrip('.')})"
    finally:
        for key, value in buffers:
            replica.load_tensor(key, value)
        replica.zero_grad()
    log.info(f"Compiling took {time.perf_counter() - started:.0f} s.")
    return None


def _common_shapes(worker: Worker, hardware: Hardware) -> tuple[dict[Shape, MicroBatch], float]:
    """Return a micro-batch of each common shape, and the share of all micro-batches that have one of those shapes.

    They are chosen ahead of training, so that a resume chooses the same.
    """
    task, config = worker.task, worker.replica.config
    shares = list(sample_shares(task, config, hardware, worker.row_shape, worker.budget.max_tokens))
    # Gradient caching runs eagerly.
    sample = [micro_batch for share in shares if len(share) == 1 or not task.coupling for micro_batch in share]
    shapes, total = [Shape.of(worker.examples.collate(micro_batch)) for micro_batch in sample], sum(map(len, shares))
    common = {
        shape: count for shape, count in Counter(shapes).most_common(MAX_SHAPES) if count >= MIN_SHAPE_SHARE * total
    }
    return {shape: sample[shapes.index(shape)] for shape in common}, sum(common.values()) / total


def _launcher_backend() -> str | None:
    """Return the dynamo backend that the launch config asks for, if any."""
    backend = os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower()
    return None if backend in ("", "no") else backend


def _backend_and_mode(worker: Worker) -> tuple[str, str | None]:
    """Choose torch.compile's backend and mode: the launcher's, or else Inductor with CUDA graphs where they help."""
    backend = _launcher_backend() or "inductor"
    if backend != "inductor":
        return backend, None
    # The launcher also exports "default" when it was told nothing.
    if (mode := os.environ.get("ACCELERATE_DYNAMO_MODE", "default")) == "default":
        mode = "reduce-overhead"
    # A CUDA graph keeps its activations in a pool of its own, which recomputing them would not shrink.
    if worker.cluster.device.type != "cuda" or checkpoints_activations(worker.replica.model):
        return backend, "max-autotune-no-cudagraphs" if mode.startswith("max-autotune") else None
    return backend, mode
