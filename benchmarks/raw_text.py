"""`predict` on a corpus's documents as running text: its F1 beside `evaluate`'s, and its memory on long inputs."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from itertools import cycle, groupby
from pathlib import Path

from harness import run_python

from ner_trainer import read_corpus

SPACES_THAT_PROSE_LACKS = re.compile(r""" (?=[.,;:!?%)\]]( |$)|(?:['’](?:s|re|ve|ll|d|m)?|n't)( |$))|(?<=[(\[$]) """)


def running_text(sentences):
    """Ordinary punctuation, and nothing but a space between sentences."""
    quoted = (re.sub(r'" (.*?) "', r'"\1"', " ".join(sentence["tokens"])) for sentence in sentences)
    return SPACES_THAT_PROSE_LACKS.sub("", " ".join(quoted))


def predict(model, texts, folder):
    """The file of predictions, and the command's peak memory in MiB."""
    (source := folder / "texts.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    with (found := folder / "found.jsonl").open("w") as output:
        process = subprocess.Popen([sys.executable, "-m", "ner_trainer", "predict", model, source], stdout=output)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(1)
    return found, usage.ru_maxrss / 1024


def repeated(texts, megabytes):
    size = 0
    for text in cycle(texts):
        yield text
        if (size := size + len(text.encode())) >= megabytes * 10**6:
            return


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="A tokenized corpus that marks its documents.")
    parser.add_argument("--model", default="dslim/bert-base-NER")
    parser.add_argument("--tiny_model", help="A trained one, for the long inputs.")
    options = parser.parse_args()
    documents = [running_text(rows) for _, rows in groupby(read_corpus(options.file), lambda row: row["document"])]
    with tempfile.TemporaryDirectory() as scratch:
        tokenized = run_python("-m", "ner_trainer", "evaluate", options.model, options.file, "--json")
        found, _ = predict(options.model, documents, Path(scratch))
        raw = run_python("-m", "ner_trainer", "score", options.file, found, "--json")
        for name, scores in (("evaluate", tokenized), (f"predict on {len(documents)} documents", raw)):
            print(f"{name}: F1 {100 * scores['f1']:.2f} on {scores['support']:,} entities", flush=True)
        if not options.tiny_model:
            return
        for megabytes in (0, 2, 20):
            _, peak = predict(options.tiny_model, repeated(documents, megabytes), Path(scratch))
            print(f"{f'{megabytes} MB' if megabytes else 'one document'}: peak {peak:.0f} MiB", flush=True)
        text = " 😀\r\n".join(repeated(documents, 1))
        entities = json.loads(predict(options.tiny_model, [text], Path(scratch))[0].read_bytes())["entities"]
        exact = sum(text[entity["start"] : entity["end"]] == entity["text"] for entity in entities)
        print(f"one text of {len(text):,} characters: {exact:,} of {len(entities):,} entities have exact offsets")


if __name__ == "__main__":
    main()
