import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ner_trainer import read_corpus
from ner_trainer.runtime.pretrained import load_tokenizer
from ner_trainer.tasks.ner.examples import NerExamples
from ner_trainer.tasks.ner.tag_decoding import TagCodec
from ner_trainer.tasks.ner.windows import Windower, place_windows
from tests.support.models import FAMILIES
from tests.support.sample import LABELS, SAMPLE

AWKWARD = ["Visit", "\u200b", "[SEP]", "</s>", "Quenby" * 15, "\u00ad", "the", "old", "mill", "."] * 3


@settings(derandomize=True, database=None, max_examples=300)
@given(st.integers(1, 600), st.integers(1, 100))
def test_each_subword_has_one_owner_that_shows_it_with_context(length, capacity):
    owned = []
    for begin, own_from, own_until in place_windows(length, capacity):
        assert 0 <= begin <= own_from <= own_until <= min(length, begin + capacity)
        assert own_from == 0 or own_from - begin >= capacity // 8
        owned += range(own_from, own_until)
    assert owned == list(range(length))


@pytest.mark.floors
@pytest.mark.parametrize("max_length", [8, 32, 512])
@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "gpt2", "t5"])
def test_each_word_is_read_once_at_its_first_subword(tiny_model, family, max_length):
    tokenizer = load_tokenizer(tiny_model(family))
    [windows] = Windower(tokenizer, max_length)([AWKWARD])
    in_text = [AWKWARD[0], *(f" {word}" for word in AWKWARD[1:])]
    alone = tokenizer(in_text, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    expected = [ids[0] if ids else tokenizer.unk_token_id for ids in alone]
    assert [window.input_ids[start] for window in windows for start in window.word_starts] == expected
    assert all(len(window.input_ids) <= max_length for window in windows)
    assert tokenizer.sep_token_id not in expected


@pytest.mark.floors
@pytest.mark.parametrize("family", FAMILIES)
def test_a_short_sentence_is_encoded_as_its_tokenizer_would(tiny_model, family):
    tokenizer = load_tokenizer(tiny_model(family))
    [[window]] = Windower(tokenizer, 64)([["Mara", "left", "Quenby"]])
    assert window.input_ids == tokenizer("Mara left Quenby")["input_ids"]


@pytest.mark.floors
def test_tokenization_is_cached_by_content_and_settings(tiny_model, monkeypatch):
    def encode(max_length):
        return NerExamples(
            "a", read_corpus(SAMPLE / "test.csv"), Windower(load_tokenizer(tiny_model()), max_length), TagCodec(LABELS)
        )

    long, short = encode(100), encode(10)
    assert len(short.sizes) > len(long.sizes)
    assert short.word_counts.sum() == long.word_counts.sum()
    monkeypatch.delattr(Windower, "__call__")
    assert encode(10).sizes.tolist() == short.sizes.tolist()
