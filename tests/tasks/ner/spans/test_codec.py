from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ner_trainer import TrainConfig, read_corpus
from ner_trainer.data.spans import Span
from ner_trainer.runtime.batching import RowShape
from ner_trainer.runtime.pretrained import load_tokenizer
from ner_trainer.tasks.ner.model import word_outputs
from ner_trainer.tasks.ner.span_decoding import (
    MAX_CANDIDATES_PER_WORD,
    PER_TYPE,
    ROPE_INV_FREQ,
    WIDTH,
    SpanCodec,
    SpanPrediction,
    span_logits,
    split_outputs,
)
from ner_trainer.tasks.ner.splitting import Passage
from ner_trainer.tasks.ner.task import NerTask
from ner_trainer.tasks.ner.windows import Window, Windower


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return load_tokenizer(tiny_model())


@settings(derandomize=True, database=None, max_examples=60, deadline=None)
@given(st.lists(st.sampled_from([1, 1, 1, 2, 3, 20]), min_size=1, max_size=40), st.integers(8, 24))
def test_a_span_that_any_window_holds_has_exactly_one_owner(tokenizer, subwords, max_length):
    [windows] = Windower(tokenizer, max_length, for_spans=True)([Passage.of_words(["z" * n for n in subwords])])
    assert [window.first_word == 0 for window in windows] == [True] + [False] * (len(windows) - 1)
    for start, end in combinations(range(len(subwords) + 1), 2):
        held = any(start in window.words and end - 1 in window.words for window in windows)
        assert sum(window.owns(Span(start, end, "A")) for window in windows) == held
        assert held or end - start > 1


@pytest.mark.floors
def test_the_loss_is_that_of_the_spans_that_prediction_reads(options):
    corpus = read_corpus(options["train_file"], on_overlap="keep")
    task = NerTask(TrainConfig(**options, max_length=12, context=2), {"train": corpus})
    examples, model = task.splits["train"], task.build_model().eval()
    assert len(examples.sizes) > 2 * len(corpus)
    [whole] = RowShape(packing=True).cut(range(len(examples.sizes)), examples.sizes, 10_000)
    inputs, columns, expected = examples.collate(whole), examples.windows[whole.examples].to_pylist(), 0
    with torch.no_grad():
        for row, outputs in zip(columns, word_outputs(model, inputs), strict=True):
            window = Window(*(row[name] for name in Window._fields))
            logits = span_logits(*split_outputs(outputs), np.arange(len(outputs))[:, None] * ROPE_INV_FREQ, np)
            for start, end in combinations(range(len(outputs) + 1), 2):
                owned = window.owns(Span(start, end, "").shifted(window.first_word))
                expected += owned * np.logaddexp(0, logits[start, :, end - 1]).sum()
            expected -= sum(logits[a, label, b] for a, b, label in np.reshape(row["targets"], (-1, 3)))
        assert float(task.loss(model, inputs)) == pytest.approx(expected, rel=1e-5)


OUTER, INNER, CROSSING, TWIN, APART = (
    Span(0, 3, "A"),
    Span(0, 1, "A"),
    Span(2, 4, "B"),
    Span(0, 3, "B"),
    Span(4, 5, "B"),
)
CANDIDATES = {INNER: 0.8, OUTER: 0.9, CROSSING: 0.7, TWIN: 0.75, APART: 0.6, Span(5, 6, "A"): 0.1}


@pytest.mark.parametrize(
    ("overlaps", "found"),
    [
        ([], [OUTER, APART]),
        (["nested"], [OUTER, INNER, APART]),
        (["crossing"], [OUTER, CROSSING, APART]),
        (["coincident"], [OUTER, TWIN, APART]),
        (["nested", "crossing", "coincident"], [OUTER, TWIN, INNER, CROSSING, APART]),
    ],
)
def test_entities_overlap_only_as_they_did_in_training(overlaps, found):
    assert list(SpanPrediction(CANDIDATES, SpanCodec("AB", overlaps), []).entities.items()) == [
        (span, CANDIDATES[span]) for span in found
    ]


def test_an_overlap_is_seen_however_long_the_spans():
    candidates = {Span(10, 300, "A"): 0.9, Span(150, 151, "A"): 0.8, Span(299, 400, "A"): 0.7, Span(300, 301, "A"): 0.6}
    assert list(SpanPrediction(candidates, SpanCodec("AB", []), []).entities) == [
        Span(10, 300, "A"),
        Span(300, 301, "A"),
    ]


def test_each_span_has_its_own_doubt_though_spans_overlap():
    prediction = SpanPrediction(CANDIDATES, SpanCodec("AB", []), [Window([0] * 9, 0, list(range(9)), list(range(9)))])
    doubt = prediction.doubt([OUTER, Span(5, 6, "A")])
    assert [doubt.by_span[span] for span in (OUTER, INNER)] == pytest.approx([0.1, 0.8])
    assert doubt.by_span[Span(5, 6, "A")] == pytest.approx(9**0.4 / (1 + 9**0.4))
    assert max(doubt.by_span.values()) == pytest.approx(0.8)


def test_a_model_that_finds_everything_gives_few_candidates_and_the_likeliest():
    outputs = np.zeros((30, WIDTH + 11 * PER_TYPE), np.float32)
    split_outputs(outputs)[1][7, 9, WIDTH] = 3  # the tenth type starts at the eighth word
    [rows] = SpanCodec([f"T{number}" for number in range(11)], []).summarise(outputs, [30])
    assert len(rows) == 30 * MAX_CANDIDATES_PER_WORD
    assert rows[:23, :3].tolist() == [[7, 9, last] for last in range(7, 30)]


def test_doubt_is_that_of_the_least_likely_label_or_the_likeliest_span_without_one():
    found, other, window = Span(0, 2, "A"), Span(0, 1, "B"), Window([0] * 3, 0, [0, 1, 2], [0, 1, 2])
    prediction = SpanPrediction({found: 0.9, other: 0.3}, SpanCodec("AB", []), [window])
    assert prediction.log_probability() == pytest.approx(np.log(0.9 * 0.7))
    assert [max(prediction.doubt(gold).by_span.values()) for gold in ([found], [found, other], [])] == pytest.approx(
        [0.3, 1 / (1 + (3 / 7) ** 0.4), 0.9]
    )
    assert max(prediction.doubt([found, Span(2, 3, "A")]).by_span.values()) == pytest.approx(1 / (1 + np.exp(-5 * 0.4)))
    assert max(prediction.doubt([found, Span(2, 3, "unknown"), Span(1, 9, "A")]).by_span.values()) == pytest.approx(0.3)
