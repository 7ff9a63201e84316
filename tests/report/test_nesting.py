"""The report where entities overlap."""

import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

from ner_trainer.data.corpus import texts_in
from ner_trainer.data.spans import Span, in_text_order, overlapping_pairs
from ner_trainer.report import scores_report
from ner_trainer.report.errors import analyse, find_mistakes
from ner_trainer.tasks.ner.examples import ProbabilityScorer
from ner_trainer.tasks.ner.predictions import TextPrediction
from ner_trainer.tasks.ner.span_decoding import SpanCodec, SpanPrediction
from tests.support.scoring import score_spans, whole_window

WORDS = ["the", "<b>Bank</b>", "of", "Tarn", "and", "Oslo"]
SPAN = st.builds(
    lambda at, size, name: Span(at, at + size, name), st.integers(0, 6), st.integers(1, 4), st.sampled_from("XY")
)


def spans(listing):
    """As in "04X 34Y": a first word, an end and a type."""
    return in_text_order(Span(int(start), int(end), name) for start, end, name in listing.split())


def corpus_of(entities):
    row = {
        "tokens": WORDS,
        "spans": [span._asdict() for span in entities],
        "file": "gold.jsonl",
        "line": 1,
        "document": 0,
    }
    return Dataset.from_list([row])


def page_of(gold, predicted, training=None):
    corpus, training = corpus_of(gold), training and corpus_of(training)
    [text] = texts_in(corpus)
    windows, codec = [whole_window(text)], SpanCodec(["X", "Y"], ["nested", "crossing", "coincident"])
    reading = text, TextPrediction([(windows, SpanPrediction(dict.fromkeys(predicted, 0.9), codec, windows))])
    analysis = analyse(corpus, [reading], {"X", "Y"}, training, lambda it: it.entities, ProbabilityScorer(corpus))
    return scores_report("model", "file", score_spans([gold], [predicted]), analysis)


@pytest.mark.parametrize(
    ("gold", "predicted", "expected"),
    [
        ("04X 34Y", "04X", [("missed", "34Y", "")]),
        ("04X 34Y", "", [("missed", "04X", ""), ("missed", "34Y", "")]),
        ("04X 34Y", "14X", [("wrong boundary", "04X", "14X"), ("missed", "34Y", "")]),
        ("04X 34Y", "34X", [("missed", "04X", ""), ("wrong type", "34Y", "34X")]),
        ("04X 34Y", "14X 24Y", [("wrong boundary", "04X", "14X"), ("wrong boundary", "34Y", "24Y")]),
        ("04X 34Y", "04Y 34X", [("wrong type", "04X", "04Y"), ("wrong type", "34Y", "34X")]),
        ("04X", "04Y 34Y", [("wrong type", "04X", "04Y"), ("spurious", "", "34Y")]),
        ("06X 56Y", "02X 35X", [("wrong boundary", "06X", "02X 35X"), ("missed", "56Y", "")]),
        ("02X 02Y", "02Z", [("wrong type", "02X", "02Z"), ("missed", "02Y", "")]),
        ("03X 25Y", "14Y", [("missed", "03X", ""), ("wrong boundary", "25Y", "14Y")]),
    ],
)
def test_each_layer_has_its_own_mistakes(gold, predicted, expected):
    found = [(it.kind, list(it.gold), list(it.predicted)) for it in find_mistakes(spans(gold), spans(predicted))]
    assert found == [(kind, spans(its_gold), spans(its_predicted)) for kind, its_gold, its_predicted in expected]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.sets(SPAN, max_size=6), st.sets(SPAN, max_size=6))
def test_every_wrong_entity_is_in_one_mistake(gold, predicted):
    mistakes = find_mistakes(list(gold), list(predicted))
    assert sorted(span for mistake in mistakes for span in mistake.gold) == sorted(gold - predicted)
    assert sorted(span for mistake in mistakes for span in mistake.predicted) == sorted(predicted - gold)
    for mistake in mistakes:
        assert not [*overlapping_pairs(mistake.gold), *overlapping_pairs(mistake.predicted)]
        assert mistake.kind != "wrong type" or len(mistake.gold) == len(mistake.predicted) == 1


def test_recall_is_split_by_seen_names_and_by_layer(rows_of):
    page = page_of(spans("04X 12X 34Y 56Y"), spans("04X 34Y 56Y"), training=spans("26X 34X"))
    assert {row[0]: " ".join(row[9:]) for row in rows_of(page, "types")} == {  # seen, unseen, outermost, inner
        "X": "\u2013 of 0 0.500 of 2 1.000 of 1 0.000 of 1",
        "Y": "1.000 of 1 1.000 of 1 1.000 of 1 1.000 of 1",
        "All": "1.000 of 1 0.667 of 3 1.000 of 2 0.500 of 2",
    }
    assert "Recall, inner" in page
    assert [row[:3] for row in rows_of(page, "examples")] == [["missed", " ".join(WORDS), "<b>Bank</b> X"]]


def test_flat_gold_has_no_layers():
    assert "outermost" not in page_of(spans("04X"), spans("04X 34Y"))


@pytest.mark.parametrize(("predicted", "disputed"), [("04X", ["Oslo Y"]), ("04X 34Y", ["<b>Bank</b> X", "Oslo Y"])])
def test_a_flat_model_disputes_no_entity_that_it_had_to_miss(rows_of, predicted, disputed):
    page = page_of(spans("04X 12X 34Y 56Y"), spans(predicted))
    assert [row[2] for row in rows_of(page, "disputes")] == disputed
