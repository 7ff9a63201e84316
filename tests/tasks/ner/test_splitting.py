import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ner_trainer.data.corpus import LabelledText
from ner_trainer.data.spans import Span
from ner_trainer.runtime.pretrained import load_tokenizer
from ner_trainer.tasks.ner import splitting
from ner_trainer.tasks.ner.splitting import CUTS, EDGES, SUBWORDS, SplittingRule
from ner_trainer.tasks.ner.splitting_inference import rule_of_texts, rule_of_words
from ner_trainer.tasks.ner.windows import Windower

RAW = "@ann didn't see Bob's well-known 3.5 tons (Oslo), sadly."
PROSE = (
    "The committee met on the fourth of May with Karin Lindqvist, Olof Brandt and the Royal Institute of Marine "
    "Studies of Tarn Harbour, and heard that Tarn Mills Pvt. Ltd. had sold cloth to the Northern Weavers Association"
)


def split(rule, text):
    return [" ".join(passage.words) for passage in rule.split(text)]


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
    assert split(rule_of_words([example.split()] * 5), f"{RAW} Yes\n\n{RAW}") == [example, "Yes", example]


@pytest.mark.parametrize(
    ("example", "text"),
    [
        ("Qu' il voie l' Orrinie d’ ici", "Qu'il voie l'Orrinie d’ici"),
        ("l' Elba dell' Orrinia", "l'Elba dell'Orrinia"),
        ("한 지 우 가 2 0 1 9 년", "한지우가 2019년"),
        ("在 I B M 公 司 é", "在IBM公司e\u0301"),
    ],
)
def test_elisions_and_single_characters_are_cut_as_the_corpus_was(example, text):
    assert split(rule_of_words([example.split()] * 5), text) == [example]


def test_dashes_do_not_pass_for_hyphens_that_were_cut():
    assert split(rule_of_words([["a", "-", "b"]] * 20 + [["x-ray"]] * 10), "x-ray") == ["x-ray"]


def test_sentences_stay_together_where_the_examples_held_several():
    rule = rule_of_words([["Walking", ".", "Go", "on", "now", "."], ["Stop", "."]])
    assert split(rule, "Seventy. Eighty. Three four. Five.") == ["Seventy . Eighty .", "Three four . Five ."]
    assert split(rule, "Mira\nHolt") == ["Mira", "Holt"]


@pytest.mark.parametrize(("example", "count"), [("ada left .", 2), ("Ada left .", 1)])
def test_a_corpus_in_lower_case_lets_sentences_start_so(example, count):
    assert len(split(rule_of_words([example.split()]), "ada returned. bob came.")) == count


def test_joining_leaves_text_without_spaces_in_characters():
    assert split(SplittingRule(join=["punctuation"]), "我在Oslo, 北京。") == ["我 在 Oslo, 北 京 。"]


@pytest.mark.parametrize(
    "name",
    ["Warner Bros. Pictures", "Tarn Mills Pvt. Ltd.", "Av. Pinheiro 12", "Rs. 4,000", "Roe v. Wade", "Yahoo! Japan"],
)
def test_no_sentence_ends_at_what_may_be_an_abbreviation(name):
    first, second = SplittingRule().split(text := f"They spoke of {name} today. It rained.")
    assert (first.offsets[-1][1], second.words[0]) == (text.index(" It"), "It")


def test_a_currencys_code_does_not_cut_its_amount():
    assert split(SplittingRule(), "Pay EUR1,200.50 for B12") == ["Pay EUR 1,200.50 for B12"]


def test_invisible_characters_stay_inside_their_words_and_are_not_read():
    text = "\ufeffAms\xadter\xaddam and \u200eOs\u200blo\u200b"
    [passage] = SplittingRule().split(text)
    assert passage.words == ["Amsterdam", "and", "Oslo"]
    assert [text[start:end] for start, end in passage.offsets] == ["Ams\xadter\xaddam", "and", "Os\u200blo"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r\r\n", "\r", "\u2028", " \n  "])
@pytest.mark.parametrize(
    "lines",
    [
        ["Karin Lindqvist", "Olof Brandt", "They came."],
        ["Royal Institute of Marine Studies", "Northern Weavers Association Limited", "Tarn Harbour Port Authority"],
        ["karin lindqvist of the tarn mills", "olof brandt of the harbour office"],
        ["Peter Olsen, head of design, Bergen", "Maria Gomez, head of legal, Acme Inc."],
        ["Deputy director of sales: Peter Olsen", "Maria Gomez is the director of legal."],
        ["The following were present at the meeting:", "Karin Lindqvist"],
        ["1. Karin Lindqvist, who is from Tarn Harbour", "2. Olof Brandt, who came with her."],
    ],
)
def test_the_lines_of_a_list_are_read_apart(lines, line_end):
    rule = SplittingRule(passage_words=100)
    assert split(rule, line_end.join(lines)) == [passage for line in lines for passage in split(rule, line)]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("width", range(40, 125, 7))
def test_hard_wrapped_prose_is_read_as_if_it_were_not_wrapped(width, line_end):
    paragraphs, rule = (
        [f"{PROSE}.", f"{PROSE} again."],
        SplittingRule(verbatim=True, line_breaks=True, passage_words=99),
    )
    wrapped = "\n".join(textwrap.fill(paragraph, width) for paragraph in paragraphs).replace("\n", line_end)
    assert [(it.words, it.gaps) for it in rule.split(wrapped)] == [
        (it.words, it.gaps) for it in rule.split("\n".join(paragraphs))
    ]


def test_a_long_footer_does_not_change_how_the_paragraphs_above_it_are_read():
    body, rule = "On Monday we will meet the new director, Karin\nLindqvist, who has just moved here.", SplittingRule()
    assert split(rule, f"{body}\n\n{PROSE}")[0] == split(rule, body.replace("\n", " "))[0]


def test_short_lines_stay_together_for_a_model_that_sees_line_breaks_and_paragraphs_do_not():
    rule = SplittingRule(passage_words=128, verbatim=True, line_breaks=True, margins=True)
    form, paragraph = rule.split(f"Name:\r\n\r\n\r\nMira  Holt\n{PROSE}.\n{PROSE}.")
    assert list(zip(form.gaps[1:5], form.words[1:5], strict=True)) == [
        ("", ":"),
        ("\n\n", "Mira"),
        (" ", "Holt"),
        ("\n", "The"),
    ]
    assert paragraph.words == next(rule.split(f"{PROSE}.")).words


def test_a_very_long_line_is_cut_between_sentences(monkeypatch):
    monkeypatch.setattr(splitting, "MAX_PASSAGE_WORDS", 10)
    passages = list(SplittingRule(margins=True).split("It rained today. " * 5))
    assert [(len(passage.words), passage.cuts) for passage in passages] == [(8, [4]), (8, [4]), (4, [])]


RULES = st.builds(
    SplittingRule,
    cut=st.lists(st.sampled_from(sorted(CUTS))),
    join=st.sampled_from([(), ("clitics",), ("clitics", "punctuation")]),
    passage_words=st.sampled_from([0, 4]),
    edges=st.lists(st.sampled_from([*EDGES, SUBWORDS, "-", "_", "]"])),
    **dict.fromkeys(("verbatim", "line_breaks", "margins"), st.booleans()),
)


@settings(derandomize=True, database=None, max_examples=300)
@given(st.text("an't’s-_.,3@# \r\n京한😀N\u0301"), RULES)
def test_no_rule_loses_a_character_or_makes_an_empty_word(text, rule):
    words = [text[start:end] for passage in rule.split(text) for start, end in passage.offsets]
    assert all(words)
    assert "".join(words) == "".join(text.split())


@pytest.fixture
def infer(tiny_model):
    def rule_of(*marked):
        """Infer the rule of texts whose one entity, if any, stands in brackets."""
        spans = ([Span(text.index("["), text.index("]") - 1, "X")] if "[" in text else [] for text in marked)
        texts = [
            LabelledText(text.replace("[", "").replace("]", ""), it, 0, [0])
            for text, it in zip(marked, spans, strict=True)
        ]
        return rule_of_texts(texts, Windower(load_tokenizer(tiny_model()), 64))

    return rule_of


@pytest.mark.parametrize(
    ("text", "edges"),
    [
        ("We saw ([Tarn]), today.", []),
        ("A [Tarn]-owned mill", ["-"]),
        ("See cv_[Mira]_2.pdf", ["_"]),
        ("Mail [mira]@tarn.org", ["@"]),
        ("See draft[Mira]", ["case"]),
        ("Take [5]mg", ["digits"]),
        ("[한지우]가 갔다", ["syllables"]),
        ("[Tarn]s havn", [SUBWORDS]),
    ],
)
def test_words_are_cut_only_where_training_has_an_entitys_edge(infer, text, edges):
    assert infer(text).edges == edges


def test_one_stray_offset_does_not_make_every_subword_a_word(infer):
    assert infer("[Lovelac]e left", *["[Ada] left"] * 300).edges == []


def test_only_line_breaks_that_are_common_or_inside_an_entity_are_learnt(infer):
    sentences = ["[Ada] left."] * 20
    assert not infer("Guest:\n[Ada]", *sentences).line_breaks
    assert infer(*["Guest:\n[Ada]"] * 5, *sentences).line_breaks
    rule = infer("At [12 Mill Lane\nTarn]", *sentences)
    assert (rule.line_breaks, rule.multiline_types, rule.joins_paragraphs) == (True, ["X"], False)
    assert infer(f"{PROSE} [again.\nAnd] so on").joins_paragraphs
    assert not infer("They spoke for an hour with [Karin\nLindqvist] about the mill.").multiline_types


def test_an_entity_across_two_sentences_keeps_them_in_one_passage(infer):
    sentences = ["[Ada] left."] * 100
    assert not infer(*sentences).margins
    assert infer("Read [Nothing happened. Nobody came] now.", *sentences).margins


def test_text_that_was_tokenized_before_it_was_labelled_is_read_as_words(infer):
    assert not infer(*["[Ada] , however , left ."] * 5).verbatim
    assert infer(*["[Ada], however, left."] * 5).verbatim
