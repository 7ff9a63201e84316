"""Small files as people save them. Each folder of tests/cases has one, its model-labelled result and the reason."""

import json
from pathlib import Path

import pytest

from ner_trainer import InputError, read_corpus
from ner_trainer.data.text.tags import to_spans

INPUTS = sorted((Path(__file__).parents[1] / "cases").glob("*/input.*"))


@pytest.mark.parametrize("path", INPUTS, ids=lambda path: path.parent.name + path.suffix)
def test_case(path):
    expected = json.loads(path.with_name("expected.json").read_text(encoding="utf-8"))
    task = "pairs" if path.parent.name.startswith("pairs-") else "ner"
    if "error_mentions" in expected:
        with pytest.raises(InputError) as refusal:
            read_corpus(path, task=task)
        message = str(refusal.value).replace(str(path), "FILE")  # the folder's name must not pass for a mention
        assert "FILE" in message
        assert all(mention in message for mention in expected["error_mentions"]), message
    elif task == "pairs":
        found = [[row["sentence1"], row["sentence2"], row["score"]] for row in read_corpus(path, task=task)]
        assert found == expected["pairs"]
    else:
        found = [
            {"tokens": row["tokens"], "entities": [list(span) for span in to_spans(row["ner_tags"])]}
            for row in read_corpus(path)
        ]
        assert found == expected["sentences"]
