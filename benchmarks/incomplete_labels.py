"""Train on labels that were made incomplete in several ways, and score each model on complete test data.

MULTILEG is a folder with train/ and test/, as in MultiLeg's data/en. NCBI has train.tsv, devel.tsv and test.tsv.
A finished run is not trained again, so trials can be run one by one.
"""

import argparse
import csv
import json
import random
from collections import Counter
from pathlib import Path

import ner_trainer
from ner_trainer.data.corpus import load_corpus, texts_in
from ner_trainer.data.records import ReadOptions
from ner_trainer.data.spans import Span, outermost, to_iob2, to_spans
from ner_trainer.data.terms import Terms
from ner_trainer.tasks.ner.metrics import score_texts

NAMES, DATES = {"PER", "ORG", "LOC"}, {"DATE"}
KEPT_SHARE = 0.3


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")


def copy_with_types(files, types, folder):
    """Copy MultiLeg's files with only these types."""
    for file in files:
        records = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines() if line.strip()]
        kept = (outermost(Span(*span) for span in record["label"] if span[2] in types) for record in records)
        write_lines(
            folder / file.name, ({"text": it["text"], "label": spans} for it, spans in zip(records, kept, strict=True))
        )


def write_text_and_names(source, stem, share):
    """Write a corpus as raw text, and names drawn at random from it until they make this share of its mentions."""
    texts = list(texts_in(load_corpus(source, ReadOptions())))
    write_lines(stem.with_suffix(".jsonl"), ({"text": text.text} for text in texts))
    counts = Counter((text.text[start:end], kind) for text in texts for start, end, kind in text.entities)
    names, mentions = {}, 0
    for name, kind in random.Random(0).sample(sorted(counts), len(counts)):
        if mentions < share * counts.total() and name.lower() not in names:
            names[name.lower()], mentions = (name, kind), mentions + counts[name, kind]
    with stem.with_suffix(".csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("name", "type"), *names.values()])


def prepare(multileg, ncbi, data, listed_share):
    files = sorted((multileg / "train").glob("*.jsonl"))
    copy_with_types(files, NAMES | DATES, data / "all")
    copy_with_types(sorted((multileg / "test").glob("*.jsonl")), NAMES | DATES, data / "gold")
    for half, types, name in ((files[::2], NAMES, "names"), (files[1::2], DATES, "dates")):
        copy_with_types(half, types, data / name)
        copy_with_types(half, types, data / "halves")
    copy_with_types(files[4::5], NAMES | DATES, data / "labelled")
    copy_with_types([file for file in files if file not in files[4::5]], NAMES | DATES, data / "rest")
    write_text_and_names(data / "rest", data / "multileg", listed_share)

    chance, sentences = random.Random(0), []
    for row in ner_trainer.read_corpus(ncbi / "train.tsv"):
        kept = [span for span in to_spans(row["ner_tags"]) if chance.random() < KEPT_SHARE]
        sentences.append({"tokens": row["tokens"], "ner_tags": to_iob2(kept, len(row["tokens"]))})
    write_lines(data / "ncbi-few.jsonl", sentences)
    write_text_and_names(ncbi / "train.tsv", data / "ncbi", listed_share)


def trials(ncbi, data, model_of):
    """By name: the options of each run, and its test data."""
    validated = {"validation_file": ncbi / "devel.tsv"}
    multileg = {
        "multileg-full": {"train_file": data / "all"},
        "multileg-halves": {"train_file": data / "halves"},
        "multileg-names": {"train_file": data / "names"},
        "multileg-keep": {
            "train_file": data / "dates",
            "model_name_or_path": model_of("multileg-names"),
            "keep_types": True,
        },
        "multileg-terms": {
            "unlabelled_file": data / "multileg.jsonl",
            "terms": data / "multileg.csv",
            "validation_file": data / "labelled",
        },
    }
    diseases = {
        "ncbi-full": {"train_file": ncbi / "train.tsv", **validated},
        "ncbi-partial": {"partial_file": data / "ncbi-few.jsonl", **validated},
        "ncbi-terms": {"unlabelled_file": data / "ncbi.jsonl", "terms": data / "ncbi.csv", **validated},
    }
    return {name: (options, data / "gold") for name, options in multileg.items()} | {
        name: (options, ncbi / "test.tsv") for name, options in diseases.items()
    }


def pooled_f1(scores, types):
    rows = [row for name, row in scores["per_type"].items() if name in types and row["precision"]]
    correct = sum(row["recall"] * row["support"] for row in rows)
    return 2 * correct / sum(row["support"] * (1 + row["recall"] / row["precision"]) for row in rows) if rows else 0


def describe(model, options, test):
    """Score a model on the test data, and any list of names on it too."""
    scores = ner_trainer.evaluate(model, test)
    figures = {"test": scores["f1"], "precision": scores["precision"], "recall": scores["recall"]}
    if "DATE" in scores["per_type"]:
        figures |= {"names": pooled_f1(scores, NAMES), "dates": pooled_f1(scores, DATES)}
    if "terms" in options:
        terms, corpus = Terms.read([str(options["terms"])]), load_corpus(test, ReadOptions())
        listed = score_texts(corpus, ((text, terms.find(text.text)) for text in texts_in(corpus)))
        figures |= {"list": listed["f1"], "list's recall": listed["recall"]}
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("multileg", "ncbi", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--head", default="tags")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--listed_share", type=float, default=1 / 3, help="Of the raw text's mentions.")
    parser.add_argument("--only", nargs="*", metavar="TRIAL")
    parser.add_argument("--no_test", action="store_true", help="Show only validation scores, to choose by.")
    given = parser.parse_args()
    if not (data := given.work / "data").exists():
        prepare(given.multileg, given.ncbi, data, given.listed_share)
    for seed in given.seeds:
        folder = given.work / f"{given.head}-{seed}"
        for name, (options, test) in trials(given.ncbi, data, lambda name, at=folder: at / name / "model").items():
            if given.only is None or name in given.only:
                common = {"model_name_or_path": given.model, "head": given.head, "seed": seed}
                result = ner_trainer.train(ner_trainer.TrainConfig(**common | options, output_dir=folder / name))
                figures = {"validation": result.metrics["validation"]["f1"]}
                figures |= {} if given.no_test else describe(result.model_dir, options, test)
                listing = ", ".join(f"{key} {100 * value:.1f}" for key, value in figures.items())
                print(f"{name}, {given.head}, seed {seed}: {listing}", flush=True)


if __name__ == "__main__":
    main()
