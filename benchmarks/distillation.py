"""How much of the gap between a small model and its teacher `--teacher` closes.

The hard tags are the recipe by hand: the labelled sentences and the teacher's predictions as one training file, for as
many steps as the student takes.
"""

import argparse
import json
from pathlib import Path
from statistics import mean

from few_labels import SMALL, add_corpus_options, base_model, f1_of, prepare, read_rows, trained, write_rows

import ner_trainer
from ner_trainer.data.spans import to_iob2
from ner_trainer.tasks.ner.distillation import find_leaks, read_unlabelled
from ner_trainer.tasks.ner.splitting import Passage
from ner_trainer.tasks.ner.teacher import Teacher

SPLITS = ("validation", "test")


def teaching(work):
    return {"teacher": base_model(work, seed=1) / "model", "unlabelled_file": work / "raw.jsonl"}


def small_run(work, arm, model, seed, **settings):
    return trained(work, f"{arm}-{Path(model).name}-{seed}", model_name_or_path=model, seed=seed, **settings)


def alone(work, model, seed):
    return small_run(work, "small", model, seed)


def student(work, model, seed):
    return small_run(work, "student", model, seed, **teaching(work))


def hard_tags(work, model, seed):
    if not (tagged := work / "tagged.jsonl").exists():
        teacher = Teacher(config := ner_trainer.TrainConfig(**teaching(work)))
        text = read_unlabelled(config, teacher.splitting)
        is_held_out = find_leaks(text, [ner_trainer.read_corpus(work / f"{split}.jsonl") for split in SPLITS])
        sentences = [words for words, left_out in zip(text["tokens"], is_held_out, strict=True) if not left_out]
        readings = zip(sentences, teacher.load("cpu").read(map(Passage.of_words, sentences)), strict=True)
        rows = [{"tokens": words, "ner_tags": to_iob2(reading.entities, len(words))} for words, reading in readings]
        write_rows(tagged, read_rows(work / "labelled.jsonl") + rows)
    steps = json.loads((student(work, model, seed) / "metrics.json").read_text())["train"]["steps"]
    return small_run(work, "hard", model, seed, train_file=tagged, max_train_steps=steps)


def all_labels(work, model, seed):
    """What perfect answers for the raw text would be worth."""
    return small_run(work, "all", model, seed, train_file=work / "all.jsonl")


ARMS = {"alone": alone, "student": student, "hard_tags": hard_tags, "all_labels": all_labels}


def print_scores(work, model, seeds, arms):
    runs = {"teacher": [base_model(work, seed=1)]} | {
        arm: [ARMS[arm](work, model, seed) for seed in seeds] for arm in arms
    }
    print("| | Validation F1 | Gap closed | Test F1 | Gap closed |\n" + "|---" * 5 + "|")
    for name, its in runs.items():
        cells = []
        for split in SPLITS:
            means = {arm: mean(f1_of(run, split) for run in found) for arm, found in runs.items()}
            low = means.get("alone", 0)
            by_seed = ", ".join(f"{f1_of(run, split):.1f}" for run in its)
            cells += [f"{means[name]:.1f} ({by_seed})", f"{(means[name] - low) / (means['teacher'] - low):.0%}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add_corpus_options(parser)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], help="The teacher is one, of seed 1.")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--student", default=SMALL)
    options = parser.parse_args()
    prepare(options)
    print_scores(options.work, options.student, options.seeds, options.arms)


if __name__ == "__main__":
    main()
