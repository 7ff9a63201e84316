"""Whether labelling what `suggest` picks beats labelling random sentences. The corpus's own labels play the annotator.

Each seed draws the first sentences, and trains on them, on them and random ones, and on them and suggested ones. All
three start from the pretrained model, take the same steps, and keep their last weights. Finished runs are skipped.
"""

import argparse
import json
import logging
import random
from pathlib import Path
from statistics import mean

import ner_trainer
from ner_trainer.runtime.platform import keep_freed_memory

ARMS = ("base", "random", "suggested")
SPLITS = ("validation", "test")


def sentences_of(arm, corpus, seed, folder, options):
    order = random.Random(seed).sample(range(len(corpus)), len(corpus))
    first, pool = order[: options.first], order[options.first :]
    if arm == "suggested":
        from datasets import Dataset

        texts = Dataset.from_list([{"text": " ".join(corpus[row]["tokens"]), "row": row} for row in pool])
        model = folder / "base" / "model"
        chosen = ner_trainer.suggest(model, texts, count=options.count, exclude=folder / "base.jsonl")
        added = [text["row"] for text in chosen]
    else:
        added = pool[: options.count] if arm == "random" else []
    return [corpus[row] for row in first + added]


def result_of(arm, corpus, seed, options):
    folder = options.work / f"{options.first}-{options.count}-{options.steps}-seed-{seed}"
    folder.mkdir(parents=True, exist_ok=True)
    data, metrics = folder / f"{arm}.jsonl", folder / arm / "metrics.json"
    if not data.exists():
        data.write_text("".join(json.dumps(row) + "\n" for row in sentences_of(arm, corpus, seed, folder, options)))
    if not metrics.exists():
        config = ner_trainer.TrainConfig(
            train_file=data,
            validation_file=options.validation_file,
            test_file=options.test_file,
            model_name_or_path=options.model,
            max_train_steps=options.steps,
            eval_steps=options.steps,
            seed=seed,
            output_dir=folder / arm,
        )
        ner_trainer.train(config)
    rows, scores = list(map(json.loads, data.read_text().splitlines())), json.loads(metrics.read_text())
    return {
        "words": sum(len(row["tokens"]) for row in rows),
        "entities": sum(tag.startswith("B-") for row in rows for tag in row["ner_tags"]),
        **{split: 100 * scores[split]["f1"] for split in SPLITS},
    }


def report(results):
    print("| Training data | Words | Entities | Validation F1 | Test F1 | Test F1 gained per 1,000 words |")
    print("|---|---|---|---|---|---|")
    means = {arm: {key: mean(run[key] for run in runs) for key in runs[0]} for arm, runs in results.items()}
    for arm, runs in results.items():
        own, base = means[arm], means["base"]
        scores = (f"{own[split]:.1f} ({', '.join(f'{run[split]:.1f}' for run in runs)})" for split in SPLITS)
        gain = "" if arm == "base" else f"{1000 * (own['test'] - base['test']) / (own['words'] - base['words']):.2f}"
        print(f"| {arm} | {own['words']:,.0f} | {own['entities']:,.0f} | {' | '.join(scores)} | {gain} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    for split in ("train", *SPLITS):
        parser.add_argument(f"--{split}_file", required=True)
    parser.add_argument("--work", type=Path, required=True, help="For the runs. Take another for other data or models.")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--first", type=int, default=200, help="Sentences that are labelled at the start.")
    parser.add_argument("--count", type=int, default=300, help="Sentences that are added.")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--arms", nargs="+", choices=ARMS[1:], default=ARMS[1:])
    options = parser.parse_args()
    logging.basicConfig(level=logging.WARNING)
    keep_freed_memory()
    corpus = ner_trainer.read_corpus(options.train_file).select_columns(["tokens", "ner_tags"])
    report({arm: [result_of(arm, corpus, seed, options) for seed in options.seeds] for arm in ("base", *options.arms)})


if __name__ == "__main__":
    main()
