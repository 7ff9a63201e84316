"""Small files as people save them. Each folder of tests/cases has one, its model-labelled result and the reason."""

import json
from pathlib import Path

import pytest

from ner_trainer import InputError, read_corpus
from ner_trainer.data.spans import to_spans

pytestmark = pytest.mark.floors

INPUTS = sorted((Path(__file__).parents[1] / "cases").glob("*/input.*"))


def read_case(path):
    if path.parent.name.startswith("pairs-"):
        return [[row["sentence1"], row["sentence2"], row["score"]] for row in read_corpus(path, task="pairs")]
    return [
        {"tokens": row["tokens"], "entities": [list(span) for span in to_spans(row["ner_tags"])]}
        for row in read_corpus(path)
    ]


@pytest.mark.parametrize("path", INPUTS, ids=lambda path: path.parent.name + path.suffix)
def test_a_case_reads_as_expected_or_is_refused_with_the_reason(path):
    expected = json.loads(path.with_name("expected.json").read_text(encoding="utf-8"))
    mentions = expected.get("error_mentions") or expected.get("or_error_mentions")
    try:
        found = read_case(path)
    except InputError as refusal:
        found = str(refusal).replace(str(path.parent), "CASE")  # the folder's name must not pass for a mention
    if isinstance(found, str):
        assert mentions, found
        assert all(mention in found for mention in ("CASE", *mentions)), found
        assert "--task pairs" not in found
    else:
        assert found == expected.get("pairs", expected.get("sentences"))
