"""A corpus as most users have one: a few hundred labelled sentences, and the rest of the training set as raw text."""

import json
import logging
import random
from pathlib import Path

import ner_trainer
from ner_trainer.data.splits import load_splits
from ner_trainer.runtime.platform import keep_freed_memory

SMALL, BASE = "sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base"
BASE_STEPS = 150  # 15 epochs of 300 sentences
HELD_OUT = 0.15  # for validation, and again for test, of a corpus that comes as one file


def add_corpus_options(parser):
    parser.add_argument("--train_file", required=True)
    parser.add_argument("--validation_file")
    parser.add_argument("--test_file")
    parser.add_argument("--labelled", type=int, default=300, help="Training sentences that keep their labels.")
    parser.add_argument("--work", type=Path, required=True, help="For one corpus's runs. Finished ones are skipped.")


def prepare(options):
    """Write all.jsonl, its parts labelled.jsonl and raw.jsonl, validation.jsonl and test.jsonl."""
    logging.basicConfig(level=logging.WARNING)
    keep_freed_memory()
    if (options.work / "all.jsonl").exists():
        return
    files = {name: getattr(options, name) for name in ("train_file", "validation_file", "test_file")}
    splits = load_splits(ner_trainer.TrainConfig(**files, holdout_fraction=HELD_OUT), {})
    rows = {split: list(corpus.select_columns(["tokens", "ner_tags"])) for split, corpus in splits.items()}
    random.Random(0).shuffle(rows["train"])
    options.work.mkdir(parents=True, exist_ok=True)
    write_rows(options.work / "labelled.jsonl", rows["train"][: options.labelled])
    write_rows(options.work / "raw.jsonl", [{"tokens": row["tokens"]} for row in rows["train"][options.labelled :]])
    for split in ("validation", "test"):
        write_rows(options.work / f"{split}.jsonl", rows[split])
    write_rows(options.work / "all.jsonl", rows["train"])


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_rows(file):
    return list(map(json.loads, file.read_text().splitlines()))


def trained(work, name, **settings):
    """The folder of a run on the labelled sentences. It validates once, so it keeps its last weights."""
    files = {
        "train_file": work / "labelled.jsonl",
        **{f"{s}_file": work / f"{s}.jsonl" for s in ("validation", "test")},
    }
    if not (work / name / "metrics.json").exists():
        ner_trainer.train(ner_trainer.TrainConfig(**files | settings, eval_steps=10**6, output_dir=work / name))
    return work / name


def base_model(work, seed, **settings):
    name = "-".join(["base", *map(str, settings.values()), str(seed)])
    return trained(work, name, model_name_or_path=BASE, max_train_steps=BASE_STEPS, seed=seed, **settings)


def f1_of(run, split):
    return 100 * json.loads((run / "metrics.json").read_text())[split]["f1"]
