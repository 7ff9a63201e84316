import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ner_trainer.data.segmentation import SplittingRule

RAW = "@ann didn't see Bob's well-known 3.5 tons (Oslo), sadly."


def split(rule, text):
    return [" ".join(text[start:end] for start, end in words) for words in rule.split(text)]


@pytest.mark.parametrize(
    "example",
    [
        "@ann didn't see Bob 's well-known 3.5 tons ( Oslo ) , sadly .",
        "@ann did n't see Bob 's well-known 3.5 tons ( Oslo ) , sadly .",
        "@ann didn't see Bob's well-known 3.5 tons ( Oslo ) , sadly .",
        "@ ann didn ' t see Bob ' s well - known 3 . 5 tons ( Oslo ) , sadly .",
        RAW,
    ],
)
def test_raw_text_is_cut_as_the_corpus_was(example):
    assert split(SplittingRule.of([example.split()] * 5), f"{RAW} Yes\n\n{RAW}") == [example, "Yes", example]


def test_dashes_do_not_pass_for_hyphens_that_were_cut():
    assert split(SplittingRule.of([["a", "-", "b"]] * 20 + [["x-ray"]] * 10), "x-ray") == ["x-ray"]


def test_sentences_stay_together_where_the_examples_held_several():
    rule = SplittingRule.of([["Go", ".", "Go", "on", "now", "."], ["Stop", "."]])
    assert split(rule, "One. Two. Three four. Five.") == ["One . Two .", "Three four . Five ."]


@pytest.mark.parametrize(("example", "count"), [("ada left .", 2), ("Ada left .", 1)])
def test_a_corpus_in_lower_case_lets_sentences_start_so(example, count):
    assert len(split(SplittingRule.of([example.split()]), "ada left. bob came.")) == count


def test_joining_leaves_text_without_spaces_in_characters():
    assert split(SplittingRule(join=["punctuation"]), "我在Oslo, 北京。") == ["我 在 Oslo, 北 京 。"]


@settings(derandomize=True, database=None)
@given(st.text("an't’s-.,3@# \r\n京😀N"), st.sampled_from([(), ("clitics",), ("clitics", "punctuation")]))
def test_no_rule_loses_a_character_or_makes_an_empty_word(text, join):
    rule = SplittingRule(("hyphens", "numbers", "handles", "apostrophes", "negations"), join, 4)
    words = [text[start:end] for example in rule.split(text) for start, end in example]
    assert all(words)
    assert "".join(words) == "".join(text.split())
