import random
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from seqeval.metrics.sequence_labeling import get_entities

from ner_trainer.data.spans import labels_for, to_iob2, to_spans
from ner_trainer.report import scores_report
from ner_trainer.report.errors import find_mistakes

TAG = st.sampled_from(["O", *labels_for("XYZ")])
SENTENCES = st.lists(st.lists(st.tuples(TAG, TAG), min_size=1, max_size=8), min_size=1, max_size=6)


def valid(tags):
    return to_iob2(to_spans(tags), len(tags))


def split(*sentences):
    return [sentence.split() for sentence in sentences]


@pytest.mark.parametrize(
    ("gold", "predicted", "expected"),
    [
        ("B-X I-X O", "B-X I-X O", []),
        ("B-X I-X O", "O O B-X", [("missed", 0, 2), ("spurious", 2, 3)]),
        ("B-X I-X O", "B-Y I-Y O", [("wrong type", 0, 2)]),
        ("B-X I-X O", "O B-Y I-Y", [("wrong boundary", 0, 3)]),
        ("B-X I-X I-X", "B-X O B-X", [("wrong boundary", 0, 3)]),
        ("B-X B-Y B-Z", "B-X I-X B-Z", [("wrong boundary", 0, 2)]),
    ],
)
def test_each_mistake_gets_its_kind_and_its_words(gold, predicted, expected):
    found = find_mistakes(to_spans(gold.split()), to_spans(predicted.split()))
    assert [(mistake.kind, mistake.start, mistake.end) for mistake in found] == expected


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(SENTENCES)
def test_the_counts_on_the_page_add_up_to_seqevals(analysis_of, score_tags, rows_of, sentences):
    gold, predicted = ([valid([pair[side] for pair in sentence]) for sentence in sentences] for side in (0, 1))
    scores = score_tags(gold, predicted)
    page = scores_report("model", "file", scores, analysis_of(gold, predicted))
    in_gold, in_predicted = set(get_entities(gold)), set(get_entities(predicted))

    *kinds, correct, whole = [[int(cell or 0) for cell in row[1:]] for row in rows_of(page, "kinds")]
    errors, false_negatives, false_positives = np.sum(kinds, axis=0)
    assert (false_negatives, false_positives) == (len(in_gold - in_predicted), len(in_predicted - in_gold))
    assert correct[1:] == [len(in_gold & in_predicted)] * 2
    assert whole == [errors, scores["support"], len(in_predicted)]
    assert errors == (len(rows_of(page, "examples")) if in_gold != in_predicted else 0)

    matrix = [[int(cell or 0) for cell in row[1:]] for row in rows_of(page, "confusion")]
    for number, (name, expected) in enumerate(scores["per_type"].items()):
        assert sum(matrix[number]) == expected["support"]
        assert sum(row[number] for row in matrix) == sum(entity[0] == name for entity in in_predicted)
        assert matrix[number][number] == round(expected["recall"] * expected["support"])


def test_a_score_that_is_never_defined_has_no_interval(analysis_of):
    intervals = analysis_of(split("B-X", "O"), split("O", "B-Y")).intervals
    assert (set(intervals["X"]), set(intervals["Y"])) == ({"recall", "f1"}, {"precision", "f1"})


def test_a_name_is_seen_if_training_has_it_as_an_entity(analysis_of):
    training = split("ADA Quill Oslo", "Bo met Cy"), split("B-X I-X B-Y", "B-Y O O")
    words = split("Ada Quill and Bo", "Ada and Cy", "Oslo Bo")
    gold, predicted = split("B-X I-X O B-X", "B-X O B-X", "B-Y I-Y"), split("B-X I-X O O", "B-X O O", "O O")
    assert analysis_of(gold, predicted, words=words, training=training).familiarity == {
        ("X", True, True): 1,  # Ada Quill
        ("X", True, False): 1,  # Bo
        ("X", False, True): 1,  # Ada
        ("X", False, False): 1,  # Cy
        ("Y", False, False): 1,  # Oslo Bo
    }


def test_disputes_are_the_surest_errors_of_each_kind_in_any_scheme(analysis_of, monkeypatch):
    monkeypatch.setattr("ner_trainer.report.errors.MAX_DISPUTES_PER_KIND", 2)
    gold, predicted = split("B-X", "B-X", "B-X", "O", "B-NEW", "B-X"), split("O", "O", "O", "S-X", "O", "S-X")
    sure, labels = [0.7, 0.9, 0.8, 0.6, 0.99, 0.99], ["O", "B-X", "I-X", "E-X", "S-X"]
    disputes = analysis_of(gold, predicted, sure=sure, labels=labels).disputes
    # The odds are against a gold tag of probability 1e-3, and count less where the model sees no entity.
    odds = [0.6 / 1e-3, (0.9 / 1e-3) ** 0.4, (0.8 / 1e-3) ** 0.4]
    assert [found.doubt for found in disputes] == pytest.approx([its / (1 + its) for its in odds], abs=0.02)
    assert [(found.kind, found.place) for found in disputes] == [
        ("spurious", "gold.csv:4"),
        ("missed", "gold.csv:2"),
        ("missed", "gold.csv:3"),
    ]


def test_many_errors_are_sampled_and_a_rare_one_stays(analysis_of, score_tags, rows_of):
    gold, predicted = [["B-X"] * 100] * 50 + [["B-X"]], [["O"] * 100] * 50 + [["B-Y"]]
    words = [["long" * 200] * len(tags) for tags in gold]
    page = scores_report("model", "file", score_tags(gold, predicted), analysis_of(gold, predicted, words=words))
    assert "A sample of 1,000 of the 5,001 errors" in page
    assert [row[0] for row in rows_of(page, "examples")] == ["missed"] * 999 + ["wrong type"]
    assert "The first 1,000 of the 5,000 leaked mentions" in " ".join(page.split())
    assert len(page) < 1.2e6


def test_the_matrix_keeps_the_most_frequent_types(analysis_of, score_tags, rows_of):
    gold = [[f"B-T{number:02}"] * (number + 1) for number in range(40)]
    page = scores_report("model", "file", score_tags(gold, gold), analysis_of(gold, gold))
    assert "the 30 most frequent of 40 types" in page
    assert [row[0] for row in rows_of(page, "confusion")[:-2]] == [f"T{number}" for number in range(10, 40)]


def test_dropping_cases_on_the_way_changes_nothing_that_is_shown(analysis_of, monkeypatch):
    chance, tags = random.Random(0), ["O", "O", "B-X", "B-X", "B-Y"]
    gold, predicted = ([chance.choices(tags, k=5) for _ in range(200)] for _ in range(2))
    sure = [chance.uniform(0.5, 1) for _ in gold]
    monkeypatch.setattr("ner_trainer.report.errors.MAX_EXAMPLES", 12)  # two of each of the six sorts
    whole = analysis_of(gold, predicted, sure=sure)
    monkeypatch.setattr("ner_trainer.report.errors.MAX_CASES", 70)
    pruned = analysis_of(gold, predicted, sure=sure)
    assert whole.mistakes.total() > 500
    assert (pruned.examples, pruned.disputes) == (whole.examples, whole.disputes)


def test_what_a_threshold_leaves_out_is_missed_but_not_disputed(analysis_of):
    analysis = analysis_of(split("B-X", "B-X"), split("B-X", "O"), sure=[0.6, 0.9], threshold=0.7)
    assert (analysis.mistakes, [found.place for found in analysis.disputes]) == ({"missed": 2}, ["gold.csv:2"])


def test_the_plots_show_how_often_each_probability_is_right(analysis_of, score_tags, rows_of):
    gold, predicted = split("B-X", "B-X", "O", "B-X", "B-X"), split("B-X", "B-X", "B-X", "B-X", "O")
    analysis = analysis_of(gold, predicted, sure=[0.9505, 0.9505, 0.6505, 0.6505, 0.9])
    page = scores_report("model", "file", score_tags(gold, predicted), analysis)
    assert [(row[0], row[1], row[3]) for row in rows_of(page, "bins")] == [
        ("0.9 to 1.0", "2", "1.000"),
        ("0.6 to 0.7", "2", "0.500"),
    ]
    assert re.findall("<title>probability from (.*?)<", page) == [
        "0.950: precision 1.000, recall 0.500",
        "0.650: precision 0.750, recall 0.750",
    ]
    assert "has no calibration" in page
    assert "--min_precision" not in page
    assert page.index('id="disputes"') < page.index("ner-trainer audit") < page.index('id="examples"')
