"""--on_overlap keep, through every reader of character spans."""

import json
import random

import pytest

from ner_trainer import InputError
from ner_trainer.data.spans import Span, in_text_order
from tests.data.test_properties import PLAIN, SPAN_FORMATS, TYPES, json_lines, label_studio, marked, saved

WORDS = ["Bank", "of", "Tarn", "shut"]
ORG, LOC = (0, 3, "ORG"), (2, 3, "LOC")


def predictions(corpus):
    return json_lines(
        {"text": " ".join(w), "entities": [it | {"score": 0.9} for it in marked(w, s)]} for w, s in corpus
    )


@pytest.mark.parametrize("name", [*SPAN_FORMATS, "predict"])
def test_every_kind_of_overlap_survives_and_merged_types_repeat_nothing(read_path, tmp_path, name):
    for seed in range(15):
        rng, corpus = random.Random(f"{name} {seed}"), [(WORDS, [ORG, LOC])]
        for _ in range(3):
            words = rng.choices(PLAIN, k=rng.randint(1, 5))
            edges = [sorted(rng.sample(range(len(words) + 1), 2)) for _ in range(rng.randint(0, 5))]
            corpus.append((words, in_text_order({Span(*pair, rng.choice(TYPES)) for pair in edges})))
        folder = saved(tmp_path / str(seed), SPAN_FORMATS.get(name, predictions)(corpus))
        assert read_path(folder, on_overlap="keep").entities == corpus
        merged = [
            (words, in_text_order({Span(start, end, kind.replace("LOC", "PER")) for start, end, kind in spans}))
            for words, spans in corpus
        ]
        assert read_path(folder, on_overlap="keep", label_map="LOC=PER").entities == merged


def test_a_long_document_is_never_cut_inside_any_entity(read):
    words = ["It", "rained", ".", "Bank", "shut", "."] * 90
    spans = [(0, 4, "A"), (3, 7, "B"), (4, 5, "C"), (537, 539, "D"), (537, 538, "E")]
    found = read(SPAN_FORMATS["doccano"]([(words, spans)]), on_overlap="keep").entities
    assert (found[0], found[-1]) == ((words[:9], spans[:3]), (words[-3:], [(0, 2, "D"), (0, 1, "E")]))


def test_labels_that_differ_only_inside_an_entity_differ(read):
    task = label_studio(WORDS, [ORG, LOC])
    task["annotations"] += label_studio(WORDS, [ORG])["annotations"]
    with pytest.raises(InputError, match="2 annotations disagree"):
        read(json.dumps([task]), on_overlap="keep")


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([{"start": 8, "end": 12, "labels": ["LOC", "ORG"]}], [LOC, (2, 3, "ORG")]),
        ([[0, 4, "B-ORG"], [5, 7, "I-ORG"], [8, 12, "B-LOC"], [8, 12, "I-ORG"]], [ORG, LOC]),
    ],
    ids=["several types", "tags as types"],
)
def test_other_ways_to_write_overlaps(read, spans, expected):
    content = json.dumps({"text": " ".join(WORDS), "label": spans})
    assert read(content, on_overlap="keep").entities == [(WORDS, expected)]
    with pytest.raises(InputError, match="overlap"):
        read(content)
