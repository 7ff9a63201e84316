"""Score `Tagger` on paragraphs and on the documents that they make up, by a count of character spans.

python benchmarks/documents.py FOLDER MODEL [MODEL ...]

Each .jsonl file of FOLDER is a document, with a paragraph a line as {"text": ..., "label": [[start, end, type]]}.
"""

import argparse
import json
from itertools import accumulate
from pathlib import Path

from ner_trainer import Tagger


def as_document(paragraphs):
    """Join paragraphs with line breaks, and move their spans to match."""
    starts = accumulate((len(paragraph["text"]) + 1 for paragraph in paragraphs), initial=0)
    spans = [[at + a, at + b, name] for at, it in zip(starts, paragraphs, strict=False) for a, b, name in it["label"]]
    return {"text": "\n".join(paragraph["text"] for paragraph in paragraphs), "label": spans}


def trimmed(text, start, end):
    start += len(text[start:end]) - len(text[start:end].lstrip())
    return start, start + len(text[start:end].rstrip())


def describe_f1(tagger, records):
    """Return the F1 over all types, and that of PER."""
    gold = {(n, *trimmed(it["text"], a, b), name) for n, it in enumerate(records) for a, b, name in it["label"]}
    answers = enumerate(tagger([record["text"] for record in records]))
    found = {(n, entity["start"], entity["end"], entity["label"]) for n, entities in answers for entity in entities}
    people = [{span for span in spans if span[-1] == "PER"} for spans in (gold, found)]
    return "{:.1f} (PER {:.1f})".format(
        *(200 * len(a & b) / max(1, len(a) + len(b)) for a, b in ((gold, found), people))
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="+")
    arguments = parser.parse_args()
    files = [file.read_text(encoding="utf-8").split("\n") for file in sorted(arguments.folder.glob("*.jsonl"))]
    documents = [[json.loads(line) for line in lines if line.strip()] for lines in files]
    for model in arguments.models:
        tagger = Tagger.from_pretrained(model)
        by_paragraph = describe_f1(tagger, [paragraph for document in documents for paragraph in document])
        by_document = describe_f1(tagger, list(map(as_document, documents)))
        print(f"{model}: by paragraph {by_paragraph}, by document {by_document}", flush=True)


if __name__ == "__main__":
    main()
