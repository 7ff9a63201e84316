"""On a real corpus: how often ranks overlap communication with backward, padding, compiled shapes, and a save's stall.

The counts use narrow models with random weights, since they depend on the sentences' lengths alone.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch
from harness import ratios, spread
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel, AutoTokenizer

from ner_trainer import TrainConfig, train
from ner_trainer.engine.checkpointer import THREAD_NAME
from ner_trainer.engine.ddp import Replica
from ner_trainer.engine.loop import Loop
from ner_trainer.runtime.platform import keep_freed_memory
from ner_trainer.tasks.ner.task import NerTask

MODELS = {
    "bert": "google-bert/bert-base-cased",
    "roberta": "FacebookAI/roberta-base",
    "modernbert": "answerdotai/ModernBERT-base",
}
NARROW = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 3}
PLAIN_SGD = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "dropout": 0, "mixed_precision": "no"}


def watch(owner, name, action):
    """Call `action` with the arguments of each call, before it."""
    real = getattr(owner, name)

    def watched(*arguments, **settings):
        action(*arguments)
        return real(*arguments, **settings)

    setattr(owner, name, staticmethod(watched) if isinstance(vars(owner)[name], staticmethod) else watched)


def count_on_this_rank(settings):
    found = {"flushed": [], "shapes": set(), "slots": 0, "subwords": 0, "step": None}

    def note_prediction(task, model, inputs):
        found["slots"] += inputs["attention_mask"].numel()
        found["subwords"] += int(inputs["attention_mask"].sum())

    def note_shape(task, model, inputs):
        if found["step"] is not None:  # what came before was the forecast
            found["shapes"].add(tuple(inputs["input_ids"].shape))

    watch(Loop, "train_step", lambda loop, _: found.update(step=loop.state.step))
    watch(Replica, "flush", lambda _: found["flushed"].append(found["step"]))
    watch(NerTask, "loss", note_shape)
    watch(NerTask, "predict", note_prediction)
    found |= train(TrainConfig(**settings)).metrics["train"]
    counters = torch._dynamo.utils.counters
    found |= {"breaks": sum(counters["graph_break"].values()), "graphs": counters["stats"]["unique_graphs"]}
    Path(settings["output_dir"] + f".{os.environ.get('RANK', 0)}").write_text(json.dumps(found, default=list))


def run(ranks, folder, **settings):
    """Each rank's counts, and the model's weights."""
    output = str(Path(tempfile.mkdtemp(dir=folder), "out"))
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        launcher = ["-m", "torch.distributed.run", "--nproc_per_node", ranks, "--master_addr", "127.0.0.1"]
        launcher += ["--master_port", listener.getsockname()[1]]
    settings |= {"output_dir": output, "num_train_epochs": 3, "batch_size": 32, "use_cpu": True}
    command = [sys.executable, *launcher * (ranks > 1), __file__, "rank", json.dumps(settings)]
    done = subprocess.run(
        list(map(str, command)), env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    counts = [json.loads(Path(f"{output}.{rank}").read_text()) for rank in range(ranks)]
    return counts, load_file(Path(output, "model", "model.safetensors"))


def narrow_model(family, folder):
    config = AutoConfig.from_pretrained(MODELS[family])
    config.update(NARROW | ({"layer_types": config.layer_types[:3]} if family == "modernbert" else {}))
    torch.manual_seed(0)
    AutoModel.from_config(config).save_pretrained(model := f"{folder}/{family}")
    AutoTokenizer.from_pretrained(MODELS[family]).save_pretrained(model)
    return model


def overlap(options, folder):
    model = narrow_model("bert", folder)
    data = {
        "train_file": options.train_file,
        "validation_file": options.validation_file,
        "test_file": options.test_file,
    }
    for ranks, max_tokens in ((1, 4096), (1, 32768), (4, 32768)):
        counts, _ = run(ranks, folder, model_name_or_path=model, max_tokens=max_tokens, **data)
        padding = sum(own["slots"] for own in counts) / sum(own["subwords"] for own in counts)
        print(f"{ranks} ranks, {max_tokens:,} tokens: prediction pads {padding:.3f} slots a subword", flush=True)
    flushed, steps = {step for own in counts for step in own["flushed"]}, counts[0]["steps"]
    print(f"All 4 ranks overlap in {1 - len(flushed) / steps:.1%} of {steps} steps")


def compiled(options, folder):
    for family in MODELS:
        model = narrow_model(family, folder)
        settings = {"model_name_or_path": model, "train_file": options.train_file, "holdout_fraction": 0, **PLAIN_SGD}
        _, eager = run(1, folder, **settings)
        start = load_file(f"{model}/model.safetensors")
        moved = max(
            (eager[name] - start[key]).abs().max() for name in eager if (key := name.partition(".")[2]) in start
        )
        for ranks in (1, 2):
            counts, weights = run(ranks, folder, torch_compile=True, **settings)
            shapes = {tuple(shape) for own in counts for shape in own["shapes"]}
            error = max((weights[name] - eager[name]).abs().max() for name in eager)
            print(
                f"{family}, {ranks} ranks: {len(shapes)} shapes, {counts[0]['graphs']} graphs, {counts[0]['breaks']} "
                f"breaks; within {error:.1e} of eager, whose weights moved by {moved:.2f}",
                flush=True,
            )


def stall(options, folder):
    """A new best bert-base, on one thread so that the other core can write, as a GPU's host can."""
    keep_freed_memory()
    torch.set_num_threads(1)
    found = []

    def measure(loop):
        def step_seconds(keep_going):
            times = []
            while not times or keep_going(times):
                started = time.perf_counter()
                loop.train_step(False)
                times.append(time.perf_counter() - started)
            return times

        loop.replica.model.train()
        for _ in range(options.rounds):
            seconds = {}
            for in_background in (False, True):
                usual = statistics.mean(step_seconds(lambda times: len(times) < 5)[1:])
                started = time.perf_counter()
                loop.checkpointer.save_best(loop.state)
                if not in_background:
                    loop.checkpointer.wait()
                seconds[in_background] = time.perf_counter() - started
            beside = step_seconds(lambda _: any(thread.name == THREAD_NAME for thread in threading.enumerate()))
            found.append((seconds[False], seconds[True], sum(beside) - usual * len(beside)))
        raise SystemExit

    Loop.train = measure
    settings = {"model_name_or_path": MODELS["bert"], "train_file": options.train_file, "batch_size": 2}
    with suppress(SystemExit):
        train(TrainConfig(output_dir=folder, pad_to_max_length=True, max_length=32, **settings))
    whole, stalled, slowed = zip(*found, strict=True)
    print(f"A save takes {spread(whole)} s.")
    print(f"It stops training for {spread(stalled)} s, or {ratios(stalled, whole)} of that.")
    print(f"The steps beside it take {spread(slowed)} s longer in all.")


def main():
    if sys.argv[1:2] == ["rank"]:
        count_on_this_rank(json.loads(sys.argv[2]))
        return
    parts = {part.__name__: part for part in (overlap, compiled, stall)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("train_file")
    parser.add_argument("validation_file", nargs="?")
    parser.add_argument("test_file", nargs="?")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts[options.part](options, folder)


if __name__ == "__main__":
    main()
