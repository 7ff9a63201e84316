"""A cased model's test F1 on text as written, in lower case and in upper case, with and without --augment casing."""

import argparse
import json
from statistics import mean

from few_labels import add_corpus_options, base_model, prepare, read_rows, write_rows

import ner_trainer

CASINGS = {"as written": str, "lower case": str.lower, "upper case": str.upper}


def scores_of(run, work):
    if not (saved := work / f"{run.name}-casings.json").exists():
        scores = {}
        for name, recase in CASINGS.items():
            rows = [row | {"tokens": list(map(recase, row["tokens"]))} for row in read_rows(work / "test.jsonl")]
            write_rows(file := work / f"{run.name}-recased.jsonl", rows)
            scores[name] = 100 * ner_trainer.evaluate(run / "model", file)["f1"]
        saved.write_text(json.dumps(scores))
    return json.loads(saved.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add_corpus_options(parser)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    options = parser.parse_args()
    prepare(options)
    print(f"| | {' | '.join(CASINGS)} |\n" + "|---" * 4 + "|")
    for name, settings in {"plain": {}, "--augment casing": {"augment": "casing"}}.items():
        runs = [scores_of(base_model(options.work, seed, **settings), options.work) for seed in options.seeds]
        by_casing = ([run[casing] for run in runs] for casing in CASINGS)
        cells = (f"{mean(scores):.1f} ({', '.join(f'{score:.1f}' for score in scores)})" for scores in by_casing)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
