"""Spans that count words: what `convert` and `read_corpus` give, GLiNER's and SpERT's."""

import json
import random

import pytest

from ner_trainer import InputError, read_corpus
from ner_trainer.data.spans import Span, in_text_order
from tests.data.test_properties import AWKWARD, json_lines

WORDS = ["the", "University", "of", "Tarn", "shut"]
NESTED = {"tokens": WORDS, "spans": [[1, 4, "ORG"], [3, 4, "LOC"]]}


def test_what_convert_writes_reads_back_however_odd(read):
    for seed in range(300):
        chance, corpus = random.Random(seed), [(["Ada"], [Span(0, 1, "PER")])]  # or B-PER alone would be a tag
        types = chance.sample(["PER", "B-PER", "I-PER", "7", "0", "spare part", "E-MAIL"], 2)
        for _ in range(chance.randint(1, 3)):
            words = chance.choices([*AWKWARD, "New York", "B-PER", "-DOCSTART-"], k=chance.randint(1, 5))
            edges = [sorted(chance.sample(range(len(words) + 1), 2)) for _ in range(chance.randint(0, 3))]
            corpus.append((words, in_text_order({Span(*pair, chance.choice(types)) for pair in edges})))
        found = read(json_lines({"tokens": words, "spans": spans} for words, spans in corpus), on_overlap="keep")
        assert (found.entities, found.repairs) == (corpus, {})
        assert found.warnings.keys() <= {"types that look like tags"}


def test_the_first_entity_may_come_late(read):
    found = read(json_lines([*[{"tokens": WORDS, "spans": []}] * 1200, NESTED]), on_overlap="keep")
    assert found.entities[-1] == (WORDS, [(1, 4, "ORG"), (3, 4, "LOC")])


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        ({"tokenized_text": WORDS, "ner": [[1, 3, "ORG"]]}, {}),
        ({"tokens": WORDS, "entities": [{"type": "ORG", "start": 1, "end": 4}], "relations": []}, {}),
        ({"document": "d1", "tokens": WORDS, "spans": [[1, 4, "ORG"]]}, {}),
        ({"words": WORDS, "ner": [[1, 3, "ORG"]]}, {"format": "gliner"}),
        ({"words": WORDS, "ner": [[1, 4, "ORG"]]}, {"format": "spert"}),
    ],
)
def test_the_keys_or_the_format_say_where_a_span_ends(read, record, settings):
    assert str(read(json.dumps(record), **settings)) == "the [University of Tarn](ORG) shut"


def test_a_span_that_contradicts_its_keys_never_moves_the_others(read):
    content = json_lines([{"tokens": WORDS, "spans": [[3, 3, "LOC"]]}])
    assert str(read(content, format="gliner")) == "the University of [Tarn](LOC) shut"
    for others in (0, 20):
        with pytest.raises(InputError, match="--format spert"):
            read(json_lines([NESTED] * others) + content, on_overlap="keep")
    with pytest.raises(InputError, match=r"line 21: .* has no words 3 to 3"):
        read(json_lines([NESTED] * 20) + content, on_overlap="keep", format="spert")


@pytest.mark.parametrize(
    ("keys", "odd"), [(("tokens", "spans"), [0, 0, "X"]), (("tokenized_text", "ner"), [3, 5, "X"])]
)
def test_thin_evidence_against_the_keys_is_refused_as_ambiguous(read, keys, odd):
    content = json_lines(dict(zip(keys, (WORDS, [span]), strict=True)) for span in [*[[1, 3, "ORG"]] * 11, odd])
    with pytest.raises(InputError, match="--format gliner"):
        read(content)
    assert read(content, format="gliner", on_bad_rows="skip").entities[0][1] == [(1, 4, "ORG")]


def test_one_span_with_its_text_shows_where_all_spans_end(read):
    span = {"start": 1, "end": 3, "label": "ORG"}
    spans = [span | {"value": "University of Tarn"}, *[span] * 11]
    assert read(json_lines({"tokens": WORDS, "spans": [it]} for it in spans)).entities[-1][1] == [(1, 4, "ORG")]


@pytest.mark.parametrize("settings", [{}, {"format": "spert"}])
def test_the_file_decides_whether_types_are_tags(read, settings):
    tags = json_lines([{"tokens": WORDS, "spans": [[1, 2, "B-ORG"], [2, 4, "I-ORG"]]}])
    assert read(tags, **settings).entities[0][1] == [(1, 4, "ORG")]
    cells = json_lines({"tokens": WORDS, "spans": [[1, 2, name]]} for name in ("B-cell", "T-cell"))
    assert read(cells, **settings).entities[0][1] == [(1, 2, "B-cell")]


CHINESE = ["我", "在", "北京", "大学", "认识", "了", "王小明", "。"]


@pytest.mark.parametrize(
    ("words", "joint", "spans"), [(WORDS, " ", [(0, 1, "X")]), (CHINESE, "", [(2, 4, "ORG"), (6, 7, "PER")])]
)
def test_spans_that_may_count_a_text_or_its_words_are_refused_until_one_is_named(read, words, joint, spans):
    text = {"text": joint.join(words)}
    for record in (
        {"tokens": words, "spans": spans},
        {"tokens": words, "entities": [{"start": start, "end": end, "type": name} for start, end, name in spans]},
    ):
        with pytest.raises(InputError, match="--text_column_name"):
            read(json.dumps(record | text))
        assert read(json.dumps(record | text), text_column_name="tokens").entities == [(words, spans)]
    gliner = {"tokenized_text": words, "ner": [(start, end - 1, name) for start, end, name in spans]}
    assert read(json.dumps(gliner | text | {"ner_labels": ["X"]})).entities == [(words, spans)]


def test_spans_beside_words_may_count_characters(read):
    record = {"text": " ".join(WORDS), "tokens": WORDS}
    first = "[the](X) University of Tarn shut"
    assert str(read(json.dumps(record | {"spans": [[0, 3, "X"]]}), text_column_name="text")) == first
    assert str(read(json.dumps(record | {"spans": [{"start": 0, "end": 3, "label": "X", "text": "the"}]}))) == first
    assert str(read(json.dumps(record | {"spans": [[18, 22, "X"]]}))) == "the University of [Tarn](X) shut"
    assert str(read(json.dumps({"text": "在北京", "tokens": [*"在北京"], "spans": [[1, 3, "X"]]}))) == "在 [北 京](X)"
    with pytest.raises(InputError):  # Prodigy's start and end count characters, and here there is no text
        read(json.dumps({"tokens": WORDS, "spans": [{"start": 0, "end": 3, "token_start": 0, "label": "X"}]}))


def test_a_printed_list_of_words_is_no_text(read):
    assert read(f'tokens,spans\n"{WORDS}","{NESTED["spans"][:1]}"\n', "a.csv").entities == [(WORDS, [(1, 4, "ORG")])]
    with pytest.raises(InputError, match="character spans need a text"):
        read(f'tokens,spans\n"{WORDS}","{[[4, 14, "ORG"]]}"\n', "a.csv")


def test_offsets_may_be_strings_as_arrow_makes_them(read):
    assert read(json.dumps({"tokenized_text": WORDS, "ner": [["1", "3", "ORG"]]})).entities[0][1] == [(1, 4, "ORG")]


def test_a_blank_word_leaves_offsets_as_integers(read):
    found = read(json.dumps({"tokens": ["Ada", " ", "left"], "spans": [[0, 1, "PER"]]}), on_overlap="keep")
    assert json.dumps(found.entities[0][1]) == '[[0, 1, "PER"]]'


@pytest.fixture
def corpus(tmp_path):
    rows = [NESTED | {"doc_id": "a"}, {"tokens": ["Rain"], "spans": [], "doc_id": "b"}]
    (tmp_path / "nested.jsonl").write_text(json_lines(rows))
    return read_corpus(tmp_path / "nested.jsonl", on_overlap="keep")


@pytest.mark.floors
@pytest.mark.parametrize("way", ["itself", "to_pandas", "to_parquet", "to_json", "to_csv", "save_to_disk"])
def test_a_corpus_with_its_overlaps_reads_back_whole(corpus, tmp_path, way):
    given = corpus if way == "itself" else corpus.to_pandas() if way == "to_pandas" else tmp_path / "saved"
    if way not in ("itself", "to_pandas"):
        getattr(corpus, way)(str(given))
    columns = ["tokens", "ner_tags", "spans", "document"]
    assert read_corpus(given, on_overlap="keep").select_columns(columns)[:] == corpus.select_columns(columns)[:]
    assert read_corpus(given, label_map="ORG=O")[0]["ner_tags"] == ["O", "O", "O", "B-LOC", "O"]
    with pytest.raises(InputError, match="overlap"):
        read_corpus(given)


def test_tags_that_were_changed_beside_the_spans_are_refused(corpus):
    changed = corpus.map(lambda row: {"ner_tags": ["O"] * len(row["tokens"])}, keep_in_memory=True)
    with pytest.raises(InputError, match='"ner_tags" and "spans" hold labels'):
        read_corpus(changed, on_overlap="keep")
    assert read_corpus(changed, on_overlap="keep", label_column_name="spans")[0]["spans"] == corpus[0]["spans"]
