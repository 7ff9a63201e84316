import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ner_trainer.data.segmentation import split_sentences


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Dr. O'Neil's boat left. It cost $3.50!", ["Dr. O'Neil 's boat left .", "It cost $ 3.50 !"]),
        ('"Go." She went to the U.S. today', ['" Go . "', "She went to the U.S. today"]),
        ("see https://a.example/b. #tag @me", ["see https://a.example/b .", "#tag @me"]),
        ("one\r\nline\r\n\r\ntwo", ["one line", "two"]),
        ("我在北京。好", ["我 在 北 京 。", "好"]),
        ("見https://a.example/b。电a@b.example", ["見 https://a.example/b 。", "电 a@b.example"]),
        ("مُحَمَّد दिल्ली गया। ที่นี่", ["مُحَمَّد दिल्ली गया ।", "ที่ นี่"]),
        ("Acme Inc., of ASP.NET, is No. 1 at Yahoo!, too", ["Acme Inc. , of ASP . NET , is No. 1 at Yahoo ! , too"]),
        (" \n", []),
    ],
)
def test_text_splits_into_sentences_of_words(text, expected):
    assert [" ".join(text[start:end] for start, end in words) for words in split_sentences(text)] == expected


@settings(derandomize=True, database=None)
@given(st.text())
def test_no_character_but_space_is_lost(text):
    words = [text[start:end] for sentence in split_sentences(text) for start, end in sentence]
    assert "".join(words) == "".join(text.split())
