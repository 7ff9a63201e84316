"""`predict`, `suggest` and `Tagger` add the matches of a list of terms to a model's entities."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ner_trainer import InputError, Tagger, predict, suggest
from ner_trainer.cli import main
from ner_trainer.data.spans import Span, in_text_order, outermost, overlapping_pairs
from ner_trainer.data.terms import Terms
from ner_trainer.tasks.ner import tagger as tagger_module
from ner_trainer.tasks.ner.span_decoding import SpanCodec
from ner_trainer.tasks.ner.tagger import _merge
from tests.serving.support import EMBEDDER
from tests.tasks.ner.test_onnx_runtime import RELEASED, run_without_heavy_packages

TEXT = "Mara Quillon flew to Eldermouth for the talks."
TALKS = {"start": 40, "end": 45, "text": "talks", "label": "EVENT", "score": 1.0, "probability": 1.0}


@pytest.fixture
def terms(tmp_path):
    (path := tmp_path / "terms.csv").write_text("name,type\ntalks,EVENT\nQuillon,LOC\n")
    return path


def labelled(entities):
    return [(entity["text"], entity["label"]) for entity in entities]


def test_matches_join_the_entities_and_leave_a_longer_one_whole(trained_model, terms):
    alone = Tagger.from_pretrained(trained_model)(TEXT)
    assert labelled(alone) == [("Mara Quillon", "PER"), ("Eldermouth", "LOC")]
    assert Tagger.from_pretrained(trained_model, terms=terms)([TEXT, " "]) == [[*alone, TALKS], []]


def test_a_threshold_spares_the_matches_even_inside_an_entity_that_it_drops(trained_model, terms):
    found = Tagger.from_pretrained(trained_model, terms=[terms], threshold=1)(TEXT)
    assert labelled(found) == [("Quillon", "LOC"), ("talks", "EVENT")]


def test_a_match_may_cross_the_end_of_a_sentence(trained_model, terms):
    terms.write_text("talks. Mara Quillon,ODD\n")
    found = Tagger.from_pretrained(trained_model, terms=terms)(f"{TEXT} {TEXT}")
    assert [entity["label"] for entity in found] == ["PER", "LOC", "ODD", "LOC"]


def test_a_match_in_a_list_of_words_counts_whole_words(trained_model, terms):
    terms.write_text("New York,LOC\nEhlers-Danlos,DISEASE\n")
    tagger = Tagger.from_pretrained(trained_model, terms=terms, threshold=1)
    words = ["", "New", "York-based", "New York ", "Ehlers", "-", "Danlos"]
    found, empty = tagger.tag_words([words, []])
    assert [(entity["start"], entity["end"], entity["text"]) for entity in found] == [
        (3, 4, "New York "),
        (4, 7, "Ehlers - Danlos"),
    ]
    assert empty == []


@pytest.mark.parametrize(("overlaps", "labels"), [([], ["PER"]), (["nested"], ["PER", "LOC"])])
def test_a_span_head_keeps_a_match_inside_an_entity_if_it_learnt_to_nest(terms, overlaps, labels):
    predictor = SimpleNamespace(
        codec=SpanCodec(["PER"], overlaps), make_filter=lambda *_: None, cutoff_for=lambda _: 1.0
    )
    entity = {"start": 0, "end": 12, "text": "Mara Quillon", "label": "PER", "score": 0.9, "probability": 0.8}
    found = Tagger(predictor, terms=Terms.read([str(terms)]))._add_terms("Mara Quillon", [entity])
    assert [entity["label"] for entity in found] == labels


@pytest.mark.parametrize(
    ("predicted", "listed", "kept"),
    [
        ([(2, 4)], [(2, 4)], [(2, 4, "listed")]),
        ([(2, 4)], [(1, 4)], [(1, 4, "listed")]),
        ([(2, 4)], [(3, 6)], [(3, 6, "listed")]),
        ([(2, 4)], [(3, 4), (4, 5)], [(2, 4, "model"), (4, 5, "listed")]),
        ([(0, 4)], [(0, 1), (3, 6)], [(0, 1, "listed"), (3, 6, "listed")]),
    ],
)
def test_a_match_replaces_what_it_overlaps_unless_it_lies_inside(predicted, listed, kept):
    assert _merge([Span(*at, "model") for at in predicted], [Span(*at, "listed") for at in listed], ()) == kept


FLAT_SPANS = st.lists(
    st.builds(
        lambda at, length, name: Span(at, at + length, name),
        st.integers(0, 12),
        st.integers(1, 5),
        st.sampled_from("AB"),
    )
).map(outermost)


@given(FLAT_SPANS, FLAT_SPANS)
def test_flat_entities_stay_flat_and_cover_every_match(predicted, listed):
    kept = _merge(predicted, listed, ())
    assert kept == in_text_order(kept)
    assert not list(overlapping_pairs(kept))
    assert all(any(span.start <= match.start and match.end <= span.end for span in kept) for match in listed)


def test_the_commands_take_several_lists_and_agree_with_their_functions(trained_model, terms, tmp_path, capfd):
    (patterns := tmp_path / "patterns.csv").write_text("pattern,type\nfl[ey]w?,VERB\n")
    (texts := tmp_path / "texts.txt").write_text(f"{TEXT}\nZork Blag met Xu in Qqq.\n")

    def printed(command, *more):
        capfd.readouterr()
        assert main([command, str(trained_model), str(texts), f"--terms={terms}", f"--terms={patterns}", *more]) == 0
        return list(map(json.loads, capfd.readouterr().out.splitlines()))

    answers = printed("predict")
    assert answers == predict(trained_model, texts, terms=[terms, patterns])
    assert [entity["label"] for entity in answers[0]["entities"]] == ["PER", "VERB", "LOC", "EVENT"]

    chosen = printed("suggest", "--count=2")
    assert chosen == suggest(trained_model, texts, count=2, terms=[terms, patterns])
    assert [it["uncertainty"] for it in chosen] == [it["uncertainty"] for it in suggest(trained_model, texts, count=2)]
    [line] = [it for it in chosen if it["text"] == TEXT]
    assert (line["entities"], line["label"][-1]) == (answers[0]["entities"], [40, 45, "EVENT"])


@pytest.mark.parametrize("command", [["predict"], ["suggest", "--count=1"]])
def test_a_faulty_list_is_refused_before_the_model_loads(trained_model, terms, command, monkeypatch, capfd):
    terms.write_text("pattern,type\n(rs,SNP\n")
    (texts := terms.with_name("texts.txt")).write_text(TEXT)
    monkeypatch.setattr(tagger_module, "Predictor", lambda *_: pytest.fail("The model was loaded."))
    assert main([*command, str(trained_model), str(texts), "--terms", str(terms)]) == 2
    assert "terms.csv, line 2" in capfd.readouterr().err


def test_another_task_refuses_terms(terms):
    with pytest.raises(InputError, match=r"finds no entities\. Drop .*--terms"):
        predict(EMBEDDER, [TEXT], terms=terms)


def test_terms_that_are_not_paths_are_refused(trained_model):
    with pytest.raises(InputError, match="--terms cannot be"):
        Tagger.from_pretrained(trained_model, terms={"Ada": "PER"})


@pytest.mark.slow
def test_an_exported_model_adds_terms_where_torch_is_absent(terms):
    done = run_without_heavy_packages("predict", RELEASED, "--text", TEXT, "--terms", terms, "--threshold", 1)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["entities"][-1] == TALKS
