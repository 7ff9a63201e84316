"""How much of the gap between a small model and its teacher `--teacher` closes, and how much faster the student is.

The hard tags are the recipe by hand: the labelled sentences and the teacher's predictions as one training file, for as
many steps as the student takes.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import mean

from few_labels import SMALL, add_corpus_options, base_model, f1_of, prepare, read_rows, trained, write_rows
from harness import ratios, spread

import ner_trainer
from ner_trainer.data.spans import to_iob2
from ner_trainer.tasks.ner.raw_text import find_leaks, read_unlabelled
from ner_trainer.tasks.ner.splitting import Passage
from ner_trainer.tasks.ner.teacher import Teacher

SPLITS = ("validation", "test")


def teaching(work):
    return {"teacher": base_model(work, seed=1) / "model", "unlabelled_file": work / "raw.jsonl"}


def alone(work, seed):
    return trained(work, f"small-{seed}", model_name_or_path=SMALL, seed=seed)


def student(work, seed):
    return trained(work, f"student-{seed}", model_name_or_path=SMALL, seed=seed, **teaching(work))


def hard_tags(work, seed):
    if not (tagged := work / "tagged.jsonl").exists():
        teacher = Teacher(config := ner_trainer.TrainConfig(**teaching(work)))
        text = read_unlabelled(config, teacher.splitting)
        is_held_out = find_leaks(text, [ner_trainer.read_corpus(work / f"{split}.jsonl") for split in SPLITS])
        sentences = [words for words, left_out in zip(text["tokens"], is_held_out, strict=True) if not left_out]
        readings = zip(sentences, teacher.load("cpu").read(map(Passage.of_words, sentences)), strict=True)
        rows = [{"tokens": words, "ner_tags": to_iob2(reading.entities, len(words))} for words, reading in readings]
        write_rows(tagged, read_rows(work / "labelled.jsonl") + rows)
    steps = json.loads((student(work, seed) / "metrics.json").read_text())["train"]["steps"]
    return trained(work, f"hard-{seed}", model_name_or_path=SMALL, seed=seed, train_file=tagged, max_train_steps=steps)


def all_labels(work, seed):
    """What perfect answers for the raw text would be worth."""
    return trained(work, f"all-{seed}", model_name_or_path=SMALL, seed=seed, train_file=work / "all.jsonl")


ARMS = {"alone": alone, "student": student, "hard_tags": hard_tags, "all_labels": all_labels}


def print_scores(work, seeds, arms):
    runs = {"teacher": [base_model(work, seed=1)]} | {arm: [ARMS[arm](work, seed) for seed in seeds] for arm in arms}
    print("| | Validation F1 | Gap closed | Test F1 | Gap closed |\n" + "|---" * 5 + "|")
    for name, its in runs.items():
        cells = []
        for split in SPLITS:
            means = {arm: mean(f1_of(run, split) for run in found) for arm, found in runs.items()}
            low = means.get("alone", 0)
            by_seed = ", ".join(f"{f1_of(run, split):.1f}" for run in its)
            cells += [f"{means[name]:.1f} ({by_seed})", f"{(means[name] - low) / (means['teacher'] - low):.0%}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def print_speeds(work, seed, rounds):
    """From raw text to entities, as a user's Tagger goes."""
    texts = [" ".join(row["tokens"]) for row in read_rows(work / "test.jsonl")]
    with tempfile.TemporaryDirectory() as folder:
        ner_trainer.export(student(work, seed) / "model", exported := Path(folder, "int8"), int8=True)
        print(f"Test F1 of the student in int8: {100 * ner_trainer.evaluate(exported, work / 'test.jsonl')['f1']:.1f}")
        models = {"teacher, fp32 PyTorch": teaching(work)["teacher"], "student, int8 ONNX": exported}
        taggers = {name: ner_trainer.Tagger.from_pretrained(it, mixed_precision="no") for name, it in models.items()}
    speeds = {name: [] for name in taggers}
    for _ in range(rounds):
        for name, tagger in taggers.items():
            started = time.perf_counter()
            tagger(texts)
            speeds[name].append(len(texts) / (time.perf_counter() - started))
    for name, own in speeds.items():
        print(f"{name}: {spread(own, '.0f')} sentences/s, {ratios(own, speeds['teacher, fp32 PyTorch'])} times")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add_corpus_options(parser)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="The teacher is one, of seed 1.")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--rounds", type=int, default=3, help="Of timing; 0 for none.")
    options = parser.parse_args()
    prepare(options)
    print_scores(options.work, options.seeds, options.arms)
    if options.rounds:
        print_speeds(options.work, options.seeds[0], options.rounds)


if __name__ == "__main__":
    main()
