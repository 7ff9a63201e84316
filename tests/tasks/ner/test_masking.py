"""Placeholders and repeats, on spans that are given. tests/commands/test_redact.py has them with a model."""

import random
import re
from types import SimpleNamespace

import numpy as np
import pytest

from ner_trainer.data.spans import Span
from ner_trainer.data.terms import Terms
from ner_trainer.tasks.ner.masking import Redactor, find_terms, mask
from ner_trainer.tasks.ner.predictions import TextPrediction
from ner_trainer.tasks.ner.tag_decoding import TagCodec
from ner_trainer.tasks.ner.windows import Window


def first(text, name, kind="PER"):
    return Span(text.index(name), text.index(name) + len(name), kind)


@pytest.mark.parametrize(
    ("text", "name", "expected"),
    [
        ("Ann, Ann's Annual, JoAnn and ann", "Ann", "[PER], [PER]'s Annual, JoAnn and ann"),
        ("Ann wrote Ann_CV.pdf, said Ann2", "Ann", "[PER] wrote [PER]_CV.pdf, said [PER]2"),
        ("Ann Lee and Ann\r\nLee or Ann\xa0Lee\r\n", "Ann Lee", "[PER] and [PER] or [PER]\r\n"),
        ("Ann Lee\n> > to Ann\n> > Lee, Ann **Lee**", "Ann Lee", "[PER]\n> > to [PER], [PER]**"),
        ("José, Jose\u0301 and Jo\xadsé, not Jose", "José", "[PER], [PER] and [PER], not Jose"),
        ("O'Neil and O’Neil", "O'Neil", "[PER] and [PER]"),
        ("王明说王明来了", "王明", "[PER]说[PER]来了"),
        ("김철수 씨와 김철수는", "김철수", "[PER] 씨와 [PER]는"),
        ("12 of 12, not 312", "12", "[PER] of [PER], not 312"),
        ("a. b. c.", ".", "a[PER] b. c."),
    ],
)
def test_a_name_is_masked_wherever_it_stands_whole(text, name, expected):
    assert mask(text, [first(text, name)]).text == expected


def test_overlapping_spans_share_the_placeholder_of_the_longest_and_touching_ones_do_not():
    text = "New York Times Rome"
    spans = [first(text, "New York", "LOC"), first(text, "York Times", "ORG"), Span(15, 17, "A"), Span(17, 19, "B")]
    assert mask(text, spans)[:2] == ("[ORG] [A][B]", [Span(0, 14, "ORG"), *spans[2:]])


def test_a_name_keeps_its_number_whatever_its_case_its_type_or_its_ragged_edge():
    text = "Bo met Ada in Rome. ADA left Bo, the Bo."
    found = [first(text, "Bo"), first(text, "Ada"), first(text, "Rome", "LOC"), first(text, "ADA", "ORG")]
    masked = mask(text, found, [first(text, "the Bo")], numbered=True)
    assert masked.text == "[PER_1] met [PER_2] in [LOC_1]. [PER_2] left [PER_1], [PER_1]."


def test_a_guess_is_repeated_only_if_it_is_not_in_lower_case():
    text = "the Kowal and the Kowal"
    assert mask(text, [], [first(text, "the"), first(text, "Kowal")]).text == "[PER] [PER] and the [PER]"


@pytest.mark.parametrize(
    ("word", "probability", "is_repeated"),
    [("the", 0.4, False), ("bob", 0.6, True), ("anna", 0.4, True), ("Bo", 0.4, True)],
)
def test_only_a_short_lower_case_entity_that_the_model_doubts_is_not_repeated(word, probability, is_repeated):
    windows = [Window([0, 0], 0, [0, 1], [0, 1], [0, len(word) + 1], [len(word), 2 * len(word) + 1])]
    rest = (1 - probability) / 2
    scores = np.log([[rest, probability, rest], [0.98, 0.01, 0.01]], dtype=np.float32)
    prediction = TextPrediction([(windows, *TagCodec(["O", "B-PER", "B-LOC"]).read([(windows, [scores])]))])
    predictor = SimpleNamespace(read_texts=lambda _: [(0, prediction)], calibration=None)
    redactor = Redactor(predictor, 1.0, {}, None, numbered=False)
    assert redactor([f"{word} {word}"])[0].text == f"[PER] {'[PER]' if is_repeated else word}"


def test_any_spans_vanish_and_all_else_stays():
    rng, letters = random.Random(0), [chr(code) for code in range(0x4E00, 0x4F00)]  # each once, so that none repeats
    for _ in range(300):
        text = "".join(letter + rng.choice(["", "", " ", "\r\n", "\u0301", "😀"]) for letter in rng.sample(letters, 20))
        starts = [rng.choice([at for at, it in enumerate(text) if it in letters]) for _ in range(rng.randrange(6))]
        spans = [Span(start, min(len(text), start + rng.randint(1, 9)), rng.choice("AB")) for start in starts]
        spans = [it._replace(end=it.end + text.startswith("\u0301", it.end)) for it in spans]
        hidden, cut = {at for span in spans for at in range(span.start, span.end)}, rng.randint(0, len(spans))
        expected = re.sub("#+", "#", "".join("#" if at in hidden else it for at, it in enumerate(text)))
        masked = mask(text, spans[:cut], spans[cut:], numbered=rng.random() < 0.5)
        assert re.sub(r"(?:\[[AB](?:_\d+)?\])+", "#", masked.text) == expected


def test_every_term_is_found_also_where_they_cross_or_have_two_types(tmp_path):
    rows = "name,type\nNew York,LOC\nYork Times,ORG\nAnn Arbor Road,LOC\nArbor Road West,LOC\nWashington,PER\n"
    (path := tmp_path / "terms.csv").write_text(f"{rows}Washington,LOC\nWashington Post,O\n")
    text, terms = "New York Times, Ann Arbor Road West, Washington", Terms.read_by_type([str(path)]).values()
    assert mask(text, find_terms(text, terms)).text == "[ORG], [LOC], [LOC]"
    assert not find_terms("the Washington Post", terms)


def test_a_term_is_found_beside_a_number_or_markup_and_across_a_quoted_line(tmp_path):
    (path := tmp_path / "terms.csv").write_text("name,type\nAnn Lee,PER\nBo,PER\nR2_D2,PER\n")
    terms = Terms.read_by_type([str(path)]).values()
    for text, expected in {
        "Ann Lee12 said": "[PER]12 said",
        "3Bo, not Bob": "3[PER], not Bob",
        "Bo_CV.pdf": "[PER]_CV.pdf",
        "_Ann Lee_": "_[PER]_",
        "> to Ann\r\n> Lee": "> to [PER]",
        "R2_D2": "[PER]",
    }.items():
        assert mask(text, find_terms(text, terms)).text == expected
