"""Entities that overlap in any way, ids, documents and raw text, through `convert` and back."""

import json
import unicodedata
from contextlib import nullcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ner_trainer import InputError
from ner_trainer.commands.check import write_converted
from ner_trainer.data.read import KINDS
from ner_trainer.data.records import ReadOptions
from ner_trainer.data.spans import Span, in_text_order, overlapping_pairs

WORDS = ["Ada", "a", "O", "B-X", "0", "007", "null", "#", '"', "'s", ",", "|", "[", "\\", "Málaga", "北", "😀", "5 000"]
TYPES = ["PER", "per", "creative-work", "Ort_Ü", "two words", "地", "a/b", "I"]


@st.composite
def sentences(draw):
    words = draw(st.lists(st.sampled_from(WORDS), min_size=1, max_size=6))
    edges = st.sets(st.integers(0, len(words)), min_size=2, max_size=2).map(sorted)
    spans = st.builds(lambda ends, name: Span(*ends, name), edges, st.sampled_from(TYPES))
    return words, in_text_order(draw(st.sets(spans, max_size=4)))


@pytest.mark.parametrize("suffix", KINDS["sentence"].converts_to)
@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(corpus=st.lists(sentences(), min_size=1, max_size=3))
def test_every_entity_comes_back_or_the_format_is_refused(read_path, tmp_path_factory, suffix, corpus):
    corpus = [(["Acme", "Works", "grew"], [Span(0, 2, "ORG")]), *corpus]  # so that CoNLL's columns can be told apart
    folder = tmp_path_factory.mktemp("round_trip")
    source, target = folder / "in.jsonl", folder / f"out{suffix}"
    records = [{"tokens": words, "spans": list(map(list, spans))} for words, spans in corpus]
    source.write_text("\n".join(map(json.dumps, records)))
    loses = suffix == ".conll" and any(pair for _, spans in corpus for pair in overlapping_pairs(spans))
    with pytest.raises(InputError, match="CoNLL has one tag a word") if loses else nullcontext():
        write_converted(str(source), target, ReadOptions(on_overlap="keep"))
    if loses:
        assert list(folder.iterdir()) == [source]
    else:
        assert read_path(target, on_overlap="keep").entities == corpus
    if suffix == ".jsonl":
        assert list(map(json.loads, target.read_bytes().splitlines())) == records


IDS = st.sampled_from([None, 0, -7, 2**70, "7", "007", "B-X", "a b", "北", "\n\x1b"])
PIECES = [*WORDS, "Ma\u0301laga", "left.", "It's", "\r\n", "\n\n", "\u2028", "  "]


@st.composite
def raw_records(draw):
    """Some are long enough to be cut into sentences. Their spans may overlap, and cut words."""
    text = "Acme " + " ".join(draw(st.lists(st.sampled_from(PIECES), max_size=8)))
    edges = st.sets(st.integers(0, len(text)), min_size=2, max_size=2).map(sorted)
    spans = [edge for edge in draw(st.lists(edges, max_size=3)) if text[slice(*edge)].strip()]
    entities = [{"start": a, "end": b, "label": draw(st.sampled_from(TYPES)), "text": text[a:b]} for a, b in spans]
    text += "\nIt rained. " * draw(st.sampled_from([0, 0, 50]))
    return {"id": draw(IDS), "doc_id": draw(st.sampled_from([None, "a", "b", 3])), "text": text, "entities": entities}


@pytest.mark.parametrize("on_overlap", ["keep", "longest"])
@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(records=st.lists(raw_records(), min_size=1, max_size=4))
def test_ids_documents_and_raw_text_come_back(read_path, tmp_path_factory, on_overlap, records):
    folder = tmp_path_factory.mktemp("round_trip")
    source, target, again = folder / "in.jsonl", folder / "out.jsonl", folder / "again.jsonl"
    source.write_text("\n".join(map(json.dumps, records)))
    write_converted(source, target, ReadOptions(on_overlap=on_overlap))
    before, after = (read_path(path, on_overlap=on_overlap) for path in (source, target))
    assert [it._replace(file="", line=0) for it in after.sentences] == [
        it._replace(file="", line=0) for it in before.sentences
    ]
    assert not {*after.warnings, *after.repairs}

    lines = list(map(json.loads, target.read_bytes().splitlines()))
    assert len({frozenset(line) for line in lines}) == 1
    for number, record in enumerate(records, start=1):
        its = [line for line, sentence in zip(lines, before.sentences, strict=True) if sentence.line == number]
        assert "".join(line["text"] for line in its) == record["text"]
        assert {line.get("id") for line in its} == {record["id"]}
    for line in lines:
        assert [unicodedata.normalize("NFC", line["text"][a:b]) for a, b in line["word_offsets"]] == line["tokens"]
    write_converted(target, again, ReadOptions(on_overlap=on_overlap))
    assert list(map(json.loads, again.read_bytes().splitlines())) == lines
