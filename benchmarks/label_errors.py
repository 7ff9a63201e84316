"""How many planted label errors `crossval` ranks near the top of its audit. Every other option goes to it."""

import argparse
import json
import random
from collections import Counter
from pathlib import Path

from harness import run_python

from ner_trainer import read_corpus
from ner_trainer.data.corpus import entities_in
from ner_trainer.data.spans import to_iob2

KINDS = ("type", "boundary", "missing")


def wrong_versions(span, kind, spans, words, types):
    """Each is what may stand in the entity's place."""
    if kind == "missing":
        return [[]]
    if kind == "type":
        return [[span._replace(type=name)] for name in types if name != span.type]
    taken = {word for other in spans if other != span for word in range(other.start, other.end)}
    moved = [span._replace(**{end: getattr(span, end) + by}) for end in ("start", "end") for by in (-1, 1)]
    return [[new] for new in moved if 0 <= new.start < new.end <= words and taken.isdisjoint(range(*new[:2]))]


def plant(corpus, share, seed):
    """Every sentence's entities, and the kind of error in each sentence that got one."""
    draw, entities, kinds = random.Random(seed), list(entities_in(corpus)), {}
    types = sorted({span.type for spans in entities for span in spans})
    labelled = [number for number, spans in enumerate(entities) if spans]
    for number in draw.sample(labelled, len(labelled)):
        kind, spans = KINDS[len(kinds) % len(KINDS)], entities[number]
        span = draw.choice(spans)
        if versions := wrong_versions(span, kind, spans, len(corpus[number]["tokens"]), types):
            entities[number] = sorted([other for other in spans if other != span] + draw.choice(versions))
            kinds[number] = kind
        if len(kinds) >= round(share * len(corpus)):
            break
    return entities, kinds


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("file")
    parser.add_argument("--out", type=Path, default=Path("outputs/label_errors"))
    parser.add_argument("--share", type=float, default=0.05)
    parser.add_argument("--planting_seed", type=int, default=0)
    options, shared = parser.parse_known_args()
    corpus = read_corpus(options.file)
    entities, kinds = plant(corpus, options.share, options.planting_seed)
    options.out.mkdir(parents=True, exist_ok=True)
    with (planted := options.out / "planted.jsonl").open("w") as file:
        for row, spans in zip(corpus, entities, strict=True):
            tags = to_iob2(spans, len(row["tokens"]))
            print(json.dumps({"tokens": row["tokens"], "ner_tags": tags, "document_id": row["document"]}), file=file)

    run = ["--train_file", planted, "--output_dir", options.out / "run", "--json"]
    metrics = run_python("-m", "ner_trainer", "crossval", *shared, *run)
    ranked = [json.loads(row)["line"] - 1 for row in (options.out / "run" / "audit.jsonl").read_bytes().splitlines()]
    print(f"Pooled F1 {metrics['pooled']['f1']:.3f}; {len(kinds)} errors in {len(ranked):,} sentences\n")
    print(f"| Top | Found | {' | '.join(KINDS)} |\n|---|---|---|---|---|")
    totals = Counter(kinds.values())
    for share in (0.05, 0.1, 0.2):
        found = Counter(kinds[number] for number in ranked[: int(share * len(ranked))] if number in kinds)
        by_kind = " | ".join(f"{found[kind]} of {totals[kind]}" for kind in KINDS)
        print(f"| {share:.0%} | {found.total()} ({found.total() / len(kinds):.0%}) | {by_kind} |")


if __name__ == "__main__":
    main()
