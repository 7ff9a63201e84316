"""A held-out split, written and read back."""

import json

import pandas as pd
import pytest

from ner_trainer import InputError, read_corpus
from ner_trainer.data.corpus import content_hash, ids_in, load_corpus
from ner_trainer.data.records import ReadOptions
from ner_trainer.data.splits import write_split
from ner_trainer.tasks.ner.examples import find_neighbours

pytestmark = pytest.mark.floors

FLAT, NESTED = [[0, 4, "Vitamin B-12"], [8, 12, "LOC"]], [[0, 12, "B-cell"], [8, 12, "B-cell"]]
TEXTS = {"sentence1": "Ein Böot", "sentence2": "1"}


@pytest.fixture
def split_of(tmp_path):
    def held_out(records, label_map=None, **options):
        """Return a corpus of every record but the third, and the split file that it is written to."""
        (tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, records)))
        corpus = load_corpus(tmp_path / "own.jsonl", ReadOptions(label_map=label_map, **options))
        corpus = corpus.add_column("source_row", list(range(len(corpus))))
        corpus = corpus.select([row for row in range(len(corpus)) if row != 2]).flatten_indices()
        write_split(corpus, tmp_path / "test.jsonl", label_map)
        return corpus, tmp_path / "test.jsonl"

    return held_out


def sentences(spans):
    """Make records that end in many without entities, as a split may by chance."""
    labelled = [{"id": n, "doc_id": f"d{n // 5}", "text": "Bank of Tärn", "label": spans} for n in range(10)]
    return [*labelled, *({"id": f"x{n}", "doc_id": "e", "text": "It rained", "label": []} for n in range(12))]


@pytest.mark.parametrize(
    ("records", "options"),
    [
        (sentences(FLAT), {}),
        (sentences([*NESTED, [0, 4, "T-cell"]]), {"on_overlap": "keep"}),
        ([TEXTS | {"id": n, "score": n % 3} for n in range(5)], {"task": "pairs"}),
        ([TEXTS | {"negatives": ["[1]"] * (n % 2)} for n in range(5)], {"task": "pairs"}),
        ([TEXTS] * 5, {"task": "pairs"}),
        ([TEXTS | {"id": "a"}] * 5, {"task": "text2text", "text_column_name": "sentence2,sentence1"}),
    ],
)
def test_a_split_reads_back_whole_with_its_origin_and_logs_nothing(split_of, caplog, records, options):
    corpus, path = split_of(records, **options)
    caplog.clear()
    with caplog.at_level("INFO", "ner_trainer"):
        back = load_corpus(path, ReadOptions(task=options.get("task", "ner")))
    assert not caplog.records
    assert back.to_list() == corpus.to_list()
    assert content_hash(back) == content_hash(corpus)
    for number, record_id in zip(back["line"], ids_in(back), strict=True):
        assert records[number - 1].get("id") == record_id
    if "task" not in options:
        assert find_neighbours(back)[:5].tolist() == [False, True, False, True, False]


def test_the_reading_options_of_the_runs_own_data_do_not_change_a_split(split_of, caplog):
    options = {"text_column_name": "w", "label_column_name": "t", "label_names": "O,B-A,B-B", "label_map": "A=B,B=A"}
    corpus, path = split_of([{"w": ["Zoë", "Oslo"], "t": [1, 2]}] * 4, **options)
    caplog.clear()
    assert load_corpus(path, ReadOptions(**options, format="csv", encoding="cp1252")).to_list() == corpus.to_list()
    assert not caplog.records
    assert read_corpus(path, label_map="A=C")[0]["ner_tags"] == ["B-B", "B-C"]


def test_a_fault_is_reported_at_the_splits_own_line(split_of):
    _, path = split_of(sentences(FLAT))
    rows = list(map(json.loads, path.read_text().splitlines()))
    rows[2]["entities"][0]["end"] += 99
    path.write_text("\n".join(map(json.dumps, [*rows, {"tokens": ["Oslo"], "ner_tags": ["B-LOC"]}])))
    with pytest.raises(InputError, match=r"test\.jsonl, line 3: the span 0 to 103 ends beyond"):
        read_corpus(path)
    added = read_corpus(path, on_bad_rows="skip")[-1]
    assert (added["file"], added["line"]) == (str(path), len(rows) + 1)


@pytest.mark.parametrize("change", [lambda rows: rows.drop(columns="source_row"), lambda rows: rows.assign(note="x")])
def test_a_file_that_only_resembles_a_split_is_its_own_origin(split_of, change):
    _, path = split_of(sentences([[0, 4, "ORG"]]))
    change(pd.read_json(path, lines=True)).to_json(path, orient="records", lines=True)
    assert set(read_corpus(path)["file"]) == {str(path)}


@pytest.mark.parametrize("asked", ["", "**/*.jsonl"])
def test_a_data_folder_may_hold_runs_and_cross_validations(split_of, tmp_path, asked):
    _, path = split_of(sentences(FLAT))
    for run in ("out", "cv/fold-1"):
        (tmp_path / run / "splits").mkdir(parents=True)
        (tmp_path / run / "run.json").write_text("{}")
        (tmp_path / run / "splits" / "test.jsonl").write_bytes(path.read_bytes())
    (tmp_path / "cv/metrics.json").write_text("{}")
    (tmp_path / "cv/audit.jsonl").write_text('{"text": "a", "gold": [], "predicted": []}')
    (tmp_path / "fold-2").mkdir()
    (tmp_path / "fold-2/audit.jsonl").write_text('{"tokens": ["Oslo"], "ner_tags": ["B-LOC"]}')
    path.unlink()
    files = read_corpus(tmp_path / asked)["file"]
    assert set(files) == {str(tmp_path / "own.jsonl"), str(tmp_path / "fold-2/audit.jsonl")}
    assert len(files) == 23
    assert len(read_corpus(tmp_path / "out/splits/test.jsonl")) == len(read_corpus(tmp_path / "out/splits")) == 21
