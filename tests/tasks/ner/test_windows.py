import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ner_trainer import read_corpus
from ner_trainer.data.spans import Span
from ner_trainer.runtime.pretrained import load_tokenizer
from ner_trainer.tasks.ner.examples import NerExamples
from ner_trainer.tasks.ner.predictions import WordIndex
from ner_trainer.tasks.ner.splitting import Passage, SplittingRule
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
    [windows] = Windower(tokenizer, max_length)([Passage.of_words(AWKWARD)])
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
    [[window]] = Windower(tokenizer, 64)([Passage.of_words(["Mara", "left", "Quenby"])])
    assert window.input_ids == tokenizer("Mara left Quenby")["input_ids"]


@pytest.mark.floors
def test_tokenization_is_cached_by_content_and_settings(tiny_model, monkeypatch):
    def encode(max_length):
        return NerExamples(
            "a",
            read_corpus(SAMPLE / "test.csv"),
            SplittingRule(),
            Windower(load_tokenizer(tiny_model()), max_length),
            TagCodec(LABELS),
        )

    long, short = encode(100), encode(10)
    assert len(short.sizes) > len(long.sizes)
    assert short.word_counts.sum() == long.word_counts.sum()
    monkeypatch.delattr(Windower, "__call__")
    assert encode(10).sizes.tolist() == short.sizes.tolist()


@pytest.mark.floors
@pytest.mark.parametrize("family", FAMILIES)
def test_raw_text_is_encoded_as_its_tokenizer_would(tiny_model, family):
    tokenizer, text = load_tokenizer(tiny_model(family)), "Mara's well-known (Quenby), at 3.5%."
    [[window]] = Windower(tokenizer, 64)(SplittingRule(verbatim=True, edges=["-"]).split(text))
    assert window.input_ids == tokenizer(text)["input_ids"]
    words = [text[start:end] for start, end in zip(window.char_starts, window.char_ends, strict=True)]
    assert words == ["Mara", "'s", "well", "-", "known", "(", "Quenby", ")", ",", "at", "3.5", "%", "."]
    firsts = [tokenizer.decode(window.input_ids[start]).strip("# ") for start in window.word_starts]
    assert all(word.startswith(first) for word, first in zip(words, firsts, strict=True))


@pytest.mark.floors
@pytest.mark.parametrize("family", FAMILIES)
def test_a_space_a_line_break_and_a_blank_line_look_different(tiny_model, family):
    windower = Windower(load_tokenizer(tiny_model(family)), 64)
    rule = SplittingRule(verbatim=True, line_breaks=True, passage_words=9)
    space, line, crlf, blank = (next(windower(rule.split(f"Mara{gap}left")))[0] for gap in (" ", "\n", "\r\n", "\n\n"))
    assert space.input_ids != line.input_ids == crlf.input_ids != blank.input_ids != space.input_ids
    assert [window.line_starts for window in (space, line, blank)] == [[], [1], [1]]
    assert line.input_ids[line.word_starts[1]] == blank.input_ids[blank.word_starts[1]]


@pytest.mark.floors
@pytest.mark.parametrize("family", ["roberta", "xlm-roberta", "t5"])
def test_a_subword_is_cut_at_an_edge_without_a_space_and_else_joins_its_words(tiny_model, family):
    tokenizer = load_tokenizer(tiny_model(family))
    tokenizer.add_tokens(["),"])
    text, name = "at (Tarn), now", Span(3, 9, "X")
    whole, cut = (
        list(Windower(tokenizer, 64)(SplittingRule(verbatim=True, edges=edges).split(text))) for edges in ([], [")"])
    )
    assert not WordIndex(whole).locate(name)
    assert WordIndex(whole).locate(name._replace(end=10))
    assert WordIndex(cut).locate(name)
    assert "Tarn)," in tokenizer.decode(cut[0][0].input_ids)


@settings(derandomize=True, database=None, max_examples=60, deadline=None)
@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.integers(10, 60), st.sampled_from([0, 5]))
def test_the_examples_of_a_passage_give_each_word_and_short_span_one_owner(tiny_model, sizes, max_length, context):
    tokenizer, text = load_tokenizer(tiny_model()), " ".join("7 " * size + "?" for size in sizes)
    [passage] = SplittingRule(verbatim=True, margins=True).split(text)
    assert len(passage.cuts) == len(sizes) - 1
    [for_tags], [for_spans] = (
        Windower(tokenizer, max_length, context, for_spans=it)([passage]) for it in (False, True)
    )
    assert [word for window in for_tags for word in window.words] == list(range(len(passage.words)))
    assert max(len(window.input_ids) for window in for_tags + for_spans) <= max_length
    for start in range(len(passage.words) - 1):
        assert sum(window.owns(Span(start, start + 2, "X")) for window in for_spans) == 1


@pytest.mark.parametrize("edges", [[], ["subwords"]])
@pytest.mark.parametrize("text", ["Mara✅ left", "📍Mara left", "Mara🇩🇪", "Maraです"])
def test_an_unknown_character_does_not_hide_the_word_that_it_touches(tiny_model, text, edges):
    tokenizer = load_tokenizer(tiny_model())
    passages = list(Windower(tokenizer, 64)(SplittingRule(verbatim=True, edges=edges).split(text)))
    assert WordIndex(passages).locate(Span(text.index("Mara"), text.index("Mara") + 4, "X"))
    assert tokenizer.convert_tokens_to_ids("Mara") in passages[0][0].input_ids
