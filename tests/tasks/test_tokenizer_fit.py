"""The measure of a tokenizer's fit, and the choice that follows from it."""

import pytest
from datasets import Dataset

from ner_trainer import TrainConfig
from ner_trainer.config import DEFAULT_ENCODER, MULTILINGUAL_ENCODER
from ner_trainer.tasks.tokenizer_fit import MAX_CHARACTERS, MAX_ROWS, Fit, choose_model, measure_fit, sample_texts
from tests.support.languages import JARGON, NOT_ENGLISH
from tests.support.models import family_parts
from tests.support.sample import sample_rows

ENGLISH = [" ".join(words) for words, _ in sample_rows("train")]


def fit(texts, family="bert"):
    return measure_fit(family_parts(family)[0], texts)


def test_unknown_words_are_told_from_shattered_ones():
    assert fit(NOT_ENGLISH["Thai"]) == Fit(unknown=1, shattered=1)
    assert fit(NOT_ENGLISH["Thai"], "roberta") == Fit(unknown=0, shattered=1)
    assert fit(NOT_ENGLISH["Dutch"]).is_poor


@pytest.mark.parametrize(
    "texts",
    [
        ENGLISH,
        [text.upper() for text in ENGLISH],
        ["mutations in the adenomatous polyposis coli gene"] * 9,
        ["Zbigniew Kowalczyk , Quillon Street"] * 9,
        ["@qzxv #qzxv http://qz.xv/qzxv qz_xv qzxv7 12.5"] * 9,
        ["vi ses i morgen"],
        [],
    ],
    ids=["plain", "upper case", "terms", "names", "no prose", "too little", "nothing"],
)
def test_what_is_no_evidence_of_another_language(texts):
    assert not fit(texts).is_poor


def test_a_few_english_words_do_not_hide_a_long_text_in_another_language():
    assert fit([" ".join(["the and with", *NOT_ENGLISH["Dutch"] * 3])]).is_poor


def test_the_sample_is_bounded_and_reaches_the_end_of_the_corpus():
    texts = sample_texts(Dataset.from_dict({"tokens": [["a"]] * 5000 + [["b"] * 5000]}))
    assert (len(texts), texts[-1]) == (MAX_ROWS, "b " * (MAX_CHARACTERS // 2))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*NOT_ENGLISH, *JARGON, "English"])
def test_the_real_tokenizers_tell_other_languages_from_english(name):
    corpus = Dataset.from_dict({"sentence1": (NOT_ENGLISH | JARGON).get(name, ENGLISH)})
    expected = MULTILINGUAL_ENCODER if name in NOT_ENGLISH else DEFAULT_ENCODER
    assert choose_model(TrainConfig(task="pairs"), {"train": corpus}) == expected
