"""Sentence pairs against sentence-transformers' own trainer: the same settings, each in its own process, in turn."""

import argparse
import json
import math
import statistics
import sys
import tempfile
import time

import torch
from harness import ratios, run_python, spread

from ner_trainer import read_corpus
from ner_trainer.runtime.devices import native_precision

SETTINGS = {"learning_rate": 5e-5, "weight_decay": 0.01, "max_grad_norm": 1.0}
WARM_UP = 0.1


def theirs(options, seed):
    """Its first step is off the clock, and it tokenizes inside the step, as it always does."""
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss
    from transformers import TrainerCallback

    pairs = read_corpus(options.train_file, task="pairs").select_columns(["sentence1", "sentence2", "score"])
    pairs = pairs.map(lambda pair: {"score": pair["score"] / options.highest_score})
    model, times = st.SentenceTransformer(options.model), []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            times.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as output:
        arguments = st.SentenceTransformerTrainingArguments(
            output,
            num_train_epochs=options.epochs,
            per_device_train_batch_size=options.batch_size,
            warmup_steps=int(WARM_UP * options.epochs * math.ceil(len(pairs) / options.batch_size)),
            optim="adamw_torch_fused",
            bf16=options.mixed_precision == "bf16",
            fp16=options.mixed_precision == "fp16",
            use_cpu=not torch.cuda.is_available(),
            seed=seed,
            save_strategy="no",
            report_to="none",
            **SETTINGS,
        )
        st.SentenceTransformerTrainer(
            model, arguments, pairs, loss=CosineSimilarityLoss(model), callbacks=[Clock]
        ).train()
    speed = (options.epochs * len(pairs) - options.batch_size) / (times[-1] - times[0])
    return {"speed": speed, "spearman": spearman(model, options.test_file)}


def ours(options, seed):
    """The saved model is scored by sentence-transformers too, so that only the training differs."""
    from sentence_transformers import SentenceTransformer

    pairs = read_corpus(options.train_file, task="pairs")
    with tempfile.TemporaryDirectory() as output:
        settings = {name: getattr(options, name) for name in ("train_file", "epochs", "batch_size", "mixed_precision")}
        settings |= SETTINGS | {"model_name_or_path": options.model, "warmup_ratio": WARM_UP, "seed": seed}
        settings |= {"task": "pairs", "holdout_fraction": 0, "output_dir": output}
        metrics = run_python("-m", "ner_trainer", "--json", *(f"--{name}={value}" for name, value in settings.items()))
        model = SentenceTransformer(f"{output}/model")
    texts = [*pairs["sentence1"], *pairs["sentence2"]]
    tokens = sum(map(len, model.tokenizer(texts, truncation=True, max_length=model.max_seq_length)["input_ids"]))
    speed = metrics["train"]["tokens_per_second"] * len(pairs) / tokens
    return {"speed": speed, "spearman": spearman(model, options.test_file)}


def spearman(model, test_file):
    from scipy.stats import spearmanr

    test = read_corpus(test_file, task="pairs")
    first, second = (model.encode(list(test[side]), normalize_embeddings=True) for side in ("sentence1", "sentence2"))
    return 100 * float(spearmanr((first * second).sum(1), list(test["score"])).statistic)


def main():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train_file")
    parser.add_argument("test_file")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--mixed_precision", default=native_precision(device))
    parser.add_argument("--highest_score", type=float, default=5)
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--one", choices=["theirs", "ours"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps((ours if options.one == "ours" else theirs)(options, options.seeds[0])))
        return
    found = {"theirs": [], "ours": []}
    for seed in options.seeds:
        for name, results in found.items():
            results.append(run_python(*sys.argv, "--one", name, "--seeds", seed))
            print(f"seed {seed}, {name}: {results[-1]}", flush=True)
    speeds = {name: [result["speed"] for result in results] for name, results in found.items()}
    for name, results in found.items():
        score = statistics.mean(result["spearman"] for result in results)
        print(f"{name}: mean test Spearman {score:.2f}, {spread(speeds[name], '.1f')} pairs/s")
    print(f"speed ratio: {ratios(speeds['ours'], speeds['theirs'])}")


if __name__ == "__main__":
    main()
