"""Leaks and the fit of recall, on predictions that are written out. test_calibrated_models.py has them in models."""

import random
from itertools import pairwise

import numpy as np
import pytest
from datasets import Dataset

from ner_trainer import InputError
from ner_trainer.data.corpus import LabelledText
from ner_trainer.data.spans import ANY_TYPE, Span, labels_for, overlapping_pairs
from ner_trainer.tasks.ner.calibration import RecallFit, check_filter
from ner_trainer.tasks.ner.leaks import CUTOFFS, LeakCurve, fit_recall, leaked_mentions
from ner_trainer.tasks.ner.metrics import score_texts
from ner_trainer.tasks.ner.predictions import TextPrediction
from ner_trainer.tasks.ner.span_decoding import SpanCodec
from ner_trainer.tasks.ner.tag_decoding import TagCodec
from ner_trainer.tasks.ner.windows import Window

LABELS = labels_for(["LOC", "PER"])


def spans_of(text, **names):
    return sorted(Span(text.index(it), text.index(it) + len(it), name) for name, its in names.items() for it in its)


def scores_of(texts, documents=None, rows=None, files=None):
    """Score texts, each given with its gold and its predicted names by type, and any stretches that are unlabelled."""
    corpus = Dataset.from_dict(
        {"document": documents or [0] * len(texts), "in_document": [bool(documents)] * len(texts)}
        | {"file": files or ["gold.jsonl"] * len(texts)}
    )
    labelled = (
        (LabelledText(text, spans_of(text, **gold), row, [0], unknown=unknown), spans_of(text, **predicted))
        for row, (text, gold, predicted, *unknown) in enumerate(texts)
    )
    return score_texts(corpus, labelled, rows)


TEXTS = [
    ("Ada Byron met Bo", {"PER": ["Ada Byron", "Bo"]}, {"PER": ["Ada", "Bo"]}),
    ("Al Lee saw Rome", {"PER": ["Al Lee"], "LOC": ["Rome"]}, {"LOC": ["Al", "Lee saw", "Rome"]}),
    ("It rained", {}, {}),
    ("To Oslo", {"LOC": ["Oslo"]}, {}),
]


def test_leaks_count_what_no_entity_of_any_type_covers_but_spaces():
    scores = scores_of(TEXTS)
    assert scores["leaks"] == {"characters": 9 / 23, "mentions": 2 / 5, "documents": 2 / 3}
    assert scores["masking"] == {
        "documents": 3,
        "other_text": 3 / 16,
        "leaks_by_type": {
            "LOC": {"characters": 4 / 8, "mentions": 1 / 2, "documents": 1 / 2},
            "PER": {"characters": 5 / 15, "mentions": 1 / 3, "documents": 1 / 2},
        },
    }


def test_a_document_leaks_once_and_only_the_chosen_rows_count():
    assert scores_of(TEXTS, documents=[0, 1, 1, 0])["leaks"]["documents"] == 1 / 2
    assert scores_of(TEXTS, files=["a", "a", "b", "b"])["leaks"]["documents"] == 1
    rest = scores_of(TEXTS, rows=np.array([False, True, True, True]))
    assert rest["leaks"] == {"characters": 4 / 13, "mentions": 1 / 3, "documents": 1 / 2}
    assert rest["masking"]["other_text"] == 3 / 13


def test_nested_mentions_share_their_characters():
    scores = scores_of([("Bank of Rome", {"ORG": ["Bank of Rome"], "LOC": ["Rome"]}, {"PER": ["Rome"]})])
    assert scores["leaks"] == {"characters": 6 / 10, "mentions": 1 / 2, "documents": 1}


def test_an_entity_that_the_labels_cannot_judge_still_hides_a_name_and_is_no_over_masking():
    of_unknown_type = ("Ford sold Acme", {"PER": ["Ford"]}, {"ORG": ["Ford", "Acme"]}, Span(0, 14, "ORG"))
    unlabelled = ("so Bo said", {}, {"PER": ["so", "Bo"]}, Span(3, 10, ANY_TYPE))
    scores = scores_of([of_unknown_type, unlabelled])
    assert (scores["leaks"]["mentions"], scores["masking"]["other_text"]) == (0, 2 / 10)


def window_of(count, line_starts=()):
    """Make a window of words of one letter each, with a space between them."""
    places = list(range(count))
    return Window([0] * count, 0, places, places, range(0, 2 * count, 2), range(1, 2 * count, 2), line_starts)


def tagged(*words, line_starts=()):
    """Make a prediction from the probabilities of each word's tags. The rest goes to O."""
    rows = [[word.get(label, 1 - sum(word.values()) if label == "O" else 1e-9) for label in LABELS] for word in words]
    windows = [window_of(len(words), line_starts)]
    return TextPrediction([(windows, *TagCodec(LABELS).read([(windows, [np.log(rows, dtype=np.float32)])]))])


def in_words(prediction):
    return [(start // 2, (end + 1) // 2, name) for start, end, name in prediction.entities]


SURE, FAINT, FAINT_PLACE = {"B-PER": 0.9}, {"I-PER": 0.02}, {"B-LOC": 0.012, "B-PER": 0.008}


@pytest.mark.parametrize(
    ("words", "line_starts", "expected"),
    [
        ([{}, FAINT, FAINT, {}], (), [(1, 3, "PER")]),
        ([SURE, FAINT], (), [(0, 2, "PER")]),
        ([FAINT, SURE, FAINT], (), [(0, 3, "PER")]),
        ([SURE, FAINT, SURE], (), [(0, 2, "PER"), (2, 3, "PER")]),
        ([SURE, FAINT_PLACE], (), [(0, 1, "PER"), (1, 2, "LOC")]),
        ([FAINT, SURE, FAINT, FAINT], (1, 2, 3), [(at, at + 1, "PER") for at in range(4)]),
    ],
    ids=["new", "extended", "on both sides", "a list stays apart", "another type", "line breaks"],
)
def test_likely_words_extend_an_entity_of_their_type_or_make_one(words, line_starts, expected):
    prediction = tagged(*words, line_starts=line_starts)
    best = dict(prediction.entities)
    assert in_words(prediction.widened(0.015)) == expected
    assert prediction.widened(0.03).entities == best == prediction.entities


def test_chosen_types_count_alone_also_inside_an_entity_of_another():
    prediction = tagged({"B-LOC": 0.8, "B-PER": 0.1}, {}, FAINT_PLACE)
    assert in_words(prediction.widened(1.0, ["PER"])) == []
    assert in_words(prediction.widened(0.01, ["PER"])) == [(0, 1, "PER")]


def test_a_span_head_adds_spans_that_are_too_unlikely_to_be_candidates():
    windows, rows = [window_of(5)], np.array([[0, 1, 0, 0.9], [2, 0, 3, 0.001], [3, 0, 3, 0.001]], dtype=np.float32)
    prediction = TextPrediction([(windows, *SpanCodec(["LOC", "PER"], []).read([(windows, [rows])]))])
    assert list(prediction.likely_spans()) == [Span(0, 1, "PER")]
    assert in_words(prediction.widened(0.0015)) == [(0, 1, "PER"), (3, 4, "LOC")]
    assert in_words(prediction.widened(0.0005)) == [(0, 1, "PER"), (2, 4, "LOC")]


def simulated(count, seed):
    """Texts of ten words with two names each, and the predictions of a model that often doubts a name."""
    rng = np.random.default_rng(seed)
    for row in range(count):
        gold = {2: "B-PER", 3: "I-PER", 7: "B-LOC"}
        logits = [rng.normal(3, 3) if word in gold else rng.normal(-7, 2.5) for word in range(10)]
        chances = np.clip(1 / (1 + np.exp(-np.array(logits))), 1e-8, 0.999)
        tags = [gold.get(word) if word in gold and rng.random() < 0.9 else rng.choice(LABELS[1:]) for word in range(10)]
        words = [{"B-PER": 1e-4 * it, "B-LOC": 1e-4 * it} | {tag: it} for tag, it in zip(tags, chances, strict=True)]
        yield LabelledText("w " * 10, [Span(4, 7, "PER"), Span(14, 15, "LOC")], row, [0]), tagged(*words)


@pytest.mark.parametrize("types", [None, ["PER"]])
def test_the_curve_counts_what_the_widened_entities_really_cover(types):
    texts, curve = list(simulated(40, seed=0)), LeakCurve(types)
    for text, prediction in texts:
        curve.add(text, prediction)
    for at in random.Random(0).sample(range(len(CUTOFFS)), 12):
        leaked = 0
        for text, prediction in texts:
            entities = prediction.widened(CUTOFFS[at], types).entities
            assert not any(overlapping_pairs(entities))
            leaked += sum(not types or span.type in types for span in leaked_mentions(text, entities))
        assert curve.mentions - curve.found[at] == leaked
    assert curve.found[0] < curve.found[-1]
    assert all(a.mentions > b.mentions and a.other_text <= b.other_text for a, b in pairwise(curve.points()))


def test_a_fit_on_little_data_errs_towards_masking_more():
    new = LeakCurve()
    for text, prediction in simulated(1000, seed=100):
        new.add(text, prediction)
    cutoffs = [fit_recall(simulated(40, seed), 40).operating_point(0.9, None, "m").cutoff for seed in range(12)]
    recalls = [new.found[CUTOFFS.index(cutoff)] / new.mentions for cutoff in cutoffs]
    assert new.found[0] / new.mentions < 0.85
    assert sum(recall >= 0.9 for recall in recalls) >= 11


def fit_of(*found, mentions):
    steps = len(found)
    return RecallFit(
        CUTOFFS[:steps], [0.5] * steps, [0.1] * steps, list(found), {"PER": list(found)}, {"PER": mentions}
    )


def test_the_highest_cutoff_is_chosen_whose_lower_bound_is_enough():
    fit = fit_of(900, 955, 962, 990, mentions=1000)
    assert [fit.operating_point(recall, None, "m").found for recall in (0.8, 0.9, 0.95)] == [900, 955, 962]
    assert fit.max_recall() == 0.98


@pytest.mark.parametrize(
    ("fit", "types", "message"),
    [
        (fit_of(50, mentions=50), None, r"only 50 mentions, and it takes 133 .* Ask for 0\.94 or less"),
        (fit_of(197, mentions=200), None, "197 of its 200 mentions were covered, which may be chance"),
        (fit_of(150, mentions=200), None, r"Ask for 0\.69 or less, or train a better model"),
        (fit_of(500, mentions=500), ["LOC"], r"0\.98 for LOC: it has only 0 mentions.* Drop --min_recall"),
    ],
)
def test_a_recall_that_the_data_does_not_bear_out_is_refused_with_the_cause(fit, types, message):
    with pytest.raises(InputError, match=message):
        fit.operating_point(0.98, types, "m")


@pytest.mark.parametrize(
    "damage", [{"found": [5]}, {"found": [5, 99]}, {"cutoffs": [1, "x"]}, {"found_by_type": {}}, {"other": 1}]
)
def test_a_damaged_fit_is_refused(damage):
    saved = fit_of(5, 6, mentions=9).to_settings()
    assert RecallFit.from_settings({"recall_fit": saved}, "m") == fit_of(5, 6, mentions=9)
    with pytest.raises(InputError, match="not in the form that training writes"):
        RecallFit.from_settings({"recall_fit": saved | damage}, "m")


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        *(((0, None, wrong), "above 0 and below 1") for wrong in (0, 1, 98, "0.9", float("nan"))),
        ((0.5, None, 0.9), "--threshold would leave them out"),
        ((0, 0.9, 0.9), "--min_precision would leave them out"),
    ],
)
def test_a_recall_out_of_range_or_beside_a_threshold_is_refused(limits, message):
    with pytest.raises(InputError, match=message):
        check_filter(*limits)
