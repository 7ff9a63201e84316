"""Texts without labels, as `predict` and `suggest` read them."""

import csv
import gzip
import io
import random
import sys
from decimal import Decimal

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ner_trainer import InputError, read_corpus
from ner_trainer.cli import main
from ner_trainer.data.records import ReadOptions
from ner_trainer.data.unlabelled import open_texts, read_text_pairs
from tests.data.test_tables import workbook

TWO = [("Ada, é", {"id": "1"}), ("", {"id": "2"})]
JSONL = '{"id": "1", "Text": "Ada, é"}\n{"id": "2", "Text": null}\n'


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read_content(name, content, **options):
        data = content if isinstance(content, bytes) else content.encode()
        if name:
            (tmp_path / name).write_bytes(data)
        else:
            monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data), "ascii"))
        with open_texts(name and str(tmp_path / name), ReadOptions(**options)) as texts:
            return [(item.text, item.fields) for item in texts.items]

    return read_content


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", 'id,text\r\n1,"Ada, é"\r\n\r\n2,\r\n', {}),
        ("a.CSV", "Exported in May\nid;Sentence\n1;Ada, é\n2;\n".encode("utf-16"), {}),
        ("a.tsv.gz", gzip.compress("review\tid\nAda, é\t1\n\t2".encode()), {"text_column_name": "review"}),
        (None, "\ufefftext\tid\nAda, é\t1\n\t2", {"format": "tsv"}),
        ("a.txt", "id\ttext\n1\tAda, é\n2\t\n", {}),
        ("a.dat", 'id,body\n1,"Ada, é"\n2,\n', {"text_column_name": "body"}),
        ("a.csv", 'id,text\n1,"Ada, é"\nid,text\n2,\n', {}),
        ("a.txt", JSONL, {}),
        (None, JSONL.encode("cp850"), {"encoding": "cp850"}),
        ("a.txt", JSONL.encode("cp850"), {"encoding": "cp850"}),
        (None, "\ufeff" + JSONL, {}),
        ("a.json", '[\n{"id": "1", "b": "Ada, é"},\n{"id": "2", "b": ""}]', {"text_column_name": "b"}),
    ],
)
def test_tables_and_json_keep_their_other_fields(read, name, content, options):
    assert read(name, content, **options) == TWO


@pytest.mark.floors
def test_a_workbook_is_read_from_its_one_sheet_of_texts(read):
    rows, notes = [["id", "text"], [1, "Ada, é"], [2]], [["Ask Ada"]]
    assert read("a.xlsx", workbook(notes=notes, data=rows)) == TWO
    assert read("download", workbook(data=rows)) == TWO
    with pytest.raises(InputError, match='texts on the sheets "May" and "June"'):
        read("a.xlsx", workbook(May=rows, June=rows))
    with pytest.raises(InputError, match='found no column "text" among "Ask Ada"'):
        read("a.xlsx", workbook(notes=notes))


def test_unnamed_repeated_and_single_columns_keep_every_cell(read):
    assert read("a.csv", ",text,a,a\n0,x,1,2") == [("x", {"column_1": "0", "a": "1", "column_4": "2"})]
    assert read("a.csv", 'text\n"one\ntwo"\nthree') == [("one\ntwo", {}), ("three", {})]
    assert read("a.csv", "text\none, two; three") == [("one, two; three", {})]
    texts = ["Dear Ada,", "see below;", 'She said, "go"']
    assert read("a.csv", "\n".join(["text", *texts])) == [(text, {}) for text in texts]
    assert read("a.csv", 'text,,\n"one, two; three",,\n') == [("one, two; three", {})]


def test_a_quoted_cell_may_start_with_a_newline(read):
    assert read("a.csv", 'id,text\n1,"\nAda left"\n2,Oslo\n') == [("\nAda left", {"id": "1"}), ("Oslo", {"id": "2"})]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("separator", ",;|")
def test_all_that_csv_writes_reads_back(read, separator, quoting):
    chance = random.Random(separator)

    def cell():
        pieces = chance.choices(
            ["a", "b c", " ", '"', "\n", "\r\n", "\r", separator, "``` x", "#"], k=chance.randint(0, 5)
        )
        return "".join([*pieces, "z", *pieces[: chance.randint(0, 2)]])

    for header in (["text"], ["id", "text"], ["text", "id"], ["a", "text", "b"]):
        rows, file = [{name: cell() for name in header} for _ in range(300)], io.StringIO()
        csv.writer(file, delimiter=separator, quoting=quoting).writerows([header, *(row.values() for row in rows)])
        assert read("a.csv", file.getvalue()) == [(row.pop("text"), row) for row in rows]


@pytest.mark.parametrize(
    ("rows", "texts"),
    [
        ('1, """Hi"" she said", x', ['"Hi" she said']),
        ('1,"a, b","Hi" she said', ["a, b"]),
        ('1,"a ""x"" , b" ,x', ['a "x" , b']),
        ('1,"a\nb" ,x\n2, "c\nd", "x, y"', ["a\nb", "c\nd"]),
        ('"1" , "a\nb" , "x"', ["a\nb"]),
        ('1,"Go home\n2,It rained\n3,"a, b"', ['"Go home', "It rained", "a, b"]),
    ],
)
def test_stray_quotes_and_spaces_around_quotes_are_read(read, rows, texts):
    assert [text for text, _ in read("a.csv", f"id,text,note\n{rows}\n")] == texts


def test_a_stray_quote_in_one_column_stays_text(read):
    assert read("a.csv", 'text\n"Go home\nIt rained\n') == [('"Go home', {}), ("It rained", {})]


@pytest.mark.parametrize("header", ["text", "text,", "text,,"])
def test_no_comma_is_added_after_a_stray_quote(read, header):
    texts = ['"Hi" she said', '"Go" home, Ada', '"Stay']
    assert read("a.csv", "\n".join([header, *texts])) == [(text, {}) for text in texts]


def test_a_cell_keeps_the_crs_that_offsets_count(read):
    [(text, _)] = read("a.csv", 'id,text\r\n1,"Hello\r\n\r\nKarin Lindqvist is in Oslo."\r\n')
    assert (text[9:24], text[31:35]) == ("Karin Lindqvist", "Oslo")


def test_prose_with_commas_is_no_table_and_a_format_overrules(read):
    assert read("a.txt", "Data, data everywhere\nYes, it is") == [("Data, data everywhere", {}), ("Yes, it is", {})]
    assert read("a.txt", "id,text\n1,Ada", format="lines") == [("id,text", {}), ("1,Ada", {})]


def test_a_quote_that_is_not_closed_within_the_limit_stays_text(read, monkeypatch):
    monkeypatch.setattr("ner_trainer.data.sheets.MAX_LINES_IN_A_CELL", 1)
    assert [text for text, _ in read("a.csv", 'text\n"a\nb\nc"\n')] == ['"a', "b", 'c"']


def test_standard_input_is_read_beyond_its_first_chunk_and_within_the_limit(read, monkeypatch):
    monkeypatch.setattr("ner_trainer.data.files.CHUNK_SIZE", 12)
    monkeypatch.setattr("ner_trainer.data.files.MAX_LINE_LENGTH", 30)
    assert [text for text, _ in read(None, "Ada left\nZoë came\nOslo")] == ["Ada left", "Zoë came", "Oslo"]
    assert read(None, "Ada left\r\nZoë came", format="document") == [("Ada left\r\nZoë came", {})]
    with pytest.raises(InputError, match="line 2: over 30 characters"):
        read(None, "Ada\n" + "x" * 31)


def test_an_empty_text_in_one_column_keeps_its_row(read):
    assert read("a.csv", 'text\n""\nnext\n') == [("", {}), ("next", {})]


def test_a_cell_may_hold_a_whole_document(read):
    assert read("a.csv", f'id,text\n1,"{"word, " * 50_000}"') == [("word, " * 50_000, {"id": "1"})]


@pytest.mark.parametrize("name", ["a.txt", None])
def test_plain_text_is_a_text_a_line_or_one_document(read, name):
    assert read(name, "é,b\r\n\r\nc\u2028d\n") == [("é,b", {}), ("", {}), ("c\u2028d", {})]
    assert read(name, "é\r\nb\n", format="document") == [("é\r\nb\n", {})]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", "review,kind\nfine,text\n", {}, 'line 1: found no column "text" among "review", "kind"'),
        ("a.csv", "id,text\n1,a\n2,b,c\n", {}, "line 3: 3 cells under 2 columns"),
        ("a.jsonl", '{"parts": ["a"]}', {}, "--text_column_name"),
        ("a.jsonl", '{"text": "a"}\n{"text": 7}', {}, 'line 2: this record has no string under "text"'),
        (None, '{"text": "a"}\n{"text": ', {}, "standard input, line 2: invalid JSON"),
        (None, b"caf\xe9", {}, "not UTF-8"),
        (None, "a,b", {"text_column_name": "a"}, "--format csv"),
        (None, "id,text\n1,Ada", {}, "starts as a table does. Pass --format csv, or else --format lines"),
    ],
)
def test_faults_name_their_line_and_fix(read, name, content, options, message):
    with pytest.raises(InputError, match=message):
        read(name, content, **options)


def test_bad_records_can_be_skipped(read, caplog):
    content = '{"text": "a"}\n{"other": "b"}\n{"text\n{"text": "c"}'
    assert read("a.jsonl", content, on_bad_rows="skip") == [("a", {}), ("c", {})]
    assert caplog.text.count("left out") == 2


def texts_in(data, **options):
    with open_texts(data, ReadOptions(**options)) as texts:
        return [(item.text, item.fields) for item in texts.items]


@pytest.mark.floors
def test_parquet_keeps_its_other_columns_as_json_holds_them(tmp_path, read):
    columns = {
        "text": ["Ada", None],
        "at": pa.array([10**18 + 1, None], pa.timestamp("ns")),
        "price": [Decimal("1.50"), None],
        "more": [{"raw": b"\xff", "scores": [float("nan"), 0.5]}, None],
    }
    pq.write_table(pa.table(columns), path := tmp_path / "part-0", row_group_size=1)
    filled = {"at": "2001-09-09T01:46:40", "price": "1.50", "more": {"raw": "/w==", "scores": [None, 0.5]}}
    expected = [("Ada", filled), ("", dict.fromkeys(filled))]
    assert texts_in(path) == read(None, path.read_bytes(), format="parquet") == expected
    with open_texts(path, ReadOptions()) as texts:
        assert texts.lines == 2
    with pytest.raises(InputError, match="not whole Parquet"):
        read("cut.parquet", path.read_bytes()[:-9])


def test_parquet_names_the_package_that_it_needs(tmp_path, monkeypatch):
    pq.write_table(pa.table({"text": ["Ada"]}), tmp_path / "a.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match="pip install pyarrow"):
        texts_in(tmp_path / "a.parquet")


@pytest.fixture
def folder(tmp_path):
    files = {
        "b.txt": b"Ada\r\nleft",
        "a/notice-1.txt": "Zoë".encode("utf-16"),
        "c.csv": b"text,file\nOslo,own\n",
        "d.md": b"# Tarn",
        **dict.fromkeys(("README.md", "b.ann", ".hidden.txt", ".git/HEAD"), b"no"),
        "sound.wav": bytes(range(256)) * 4,
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    return tmp_path


def test_in_a_folder_a_file_of_plain_text_is_one_text(folder, caplog):
    with caplog.at_level("INFO", "ner_trainer"):
        assert texts_in(folder) == [
            ("Zoë", {"file": str(folder / "a/notice-1.txt")}),
            ("Ada\r\nleft", {"file": str(folder / "b.txt")}),
            ("Oslo", {"file": str(folder / "c.csv"), "input_file": "own"}),
            ("# Tarn", {"file": str(folder / "d.md")}),
        ]
    assert all(name in caplog.text for name in ("README.md", "b.ann", ".hidden.txt", ".git", "sound.wav"))
    assert [text for text, _ in texts_in(folder / "**/*.txt", format="lines")] == ["Zoë", "Ada", "left"]
    assert [text for text, _ in texts_in(folder / "*.md")] == ["# Tarn"]


def test_the_file_that_takes_the_output_is_not_read(folder, monkeypatch):
    with (folder / "b.txt").open("a") as output:
        monkeypatch.setattr("sys.stdout", output)
        assert [text for text, _ in texts_in(folder)] == ["Zoë", "Oslo", "# Tarn"]


def test_a_wrong_file_in_a_folder_is_refused_at_once(folder):
    (folder / "z.csv").write_text("a,b\n1,2\n")
    for path, message in (("", r"z\.csv, line 1: found no column"), ("*.ann", "holds no texts"), ("*.x", "no file")):
        with pytest.raises(InputError, match=message), open_texts(folder / path, ReadOptions()):
            pass


@pytest.mark.floors
def test_texts_are_read_from_frames_data_sets_and_lists():
    frame = pd.DataFrame({"text": ["Ada", None], "at": [pd.Timestamp("2026-01-02"), pd.NaT], "p": [1 / 3, None]})
    expected = [("Ada", {"at": "2026-01-02T00:00:00", "p": 1 / 3}), ("", {"at": None, "p": None})]
    assert texts_in(frame) == texts_in(datasets.Dataset.from_pandas(frame).with_format("numpy")) == expected
    for alone in (["Ada", ""], iter(["Ada", ""]), frame["text"], pd.DataFrame(["Ada", ""])):
        assert texts_in(alone) == [("Ada", {}), ("", {})]
    for wrong, message in ((["Ada", 7], "row 2: 7 is not a string"), ({"text": []}, "type dict"), (7, "type int")):
        with pytest.raises(InputError, match=message):
            texts_in(wrong)


@pytest.mark.floors
def test_pairs_come_from_memory_and_folders_too(tmp_path):
    def pairs_in(data, **options):
        return [(*pair[:2], fields) for pair, fields in read_text_pairs(data, ReadOptions(task="pairs", **options))]

    frame = pd.DataFrame({"query": ["A boat"], "passage": ["A ship"], "at": [pd.Timestamp("2026-01-02")]})
    frame.to_parquet(path := tmp_path / "a.parquet")
    at = {"at": "2026-01-02T00:00:00"}
    assert pairs_in(frame) == [("A boat", "A ship", at)]
    assert pairs_in(tmp_path) == [("A boat", "A ship", at | {"file": str(path)})]
    assert pairs_in([("A boat", "A ship")]) == [("A boat", "A ship", {})]
    assert pairs_in(["A boat, a ship"]) == [("A boat, a ship", None, {})]
    (tmp_path / "b.txt").write_text("text\nA cat\n")
    assert pairs_in(tmp_path / "b.txt", format="document") == [("text\nA cat", None, {})]
    with pytest.raises(InputError, match="one has pairs and one single texts"):
        pairs_in(tmp_path)


def only_texts(path, **options):
    return [text for text, _ in texts_in(path, **options)]


def test_conll_is_refused_as_text_with_advice_that_works(read, tmp_path):
    assert len(read("a.txt", "Vitamin B-12\nBlood group O\nAda left.")) == 3
    conll, converted = "# id 1\nAda\tB-PER\nleft\tO\n", tmp_path / "sentences.jsonl"
    for name in ("a.conll", "a.tsv"):
        with pytest.raises(InputError, match="ner-trainer convert"):
            read(name, conll)
    assert read("a.conll", conll, format="lines")[-1] == ("left\tO", {})
    assert main(["convert", str(tmp_path / "a.conll"), str(converted)]) == 0
    assert only_texts(converted) == ["Ada left"]


def test_skipping_every_record_is_refused(read, tmp_path):
    with pytest.raises(InputError, match="no text is left"):
        read("a.jsonl", '{"text": 1}', on_bad_rows="skip")
    assert read("b.jsonl", '{"text": "Ada"}') == [("Ada", {})]
    assert only_texts(tmp_path, on_bad_rows="skip") == ["Ada"]
    with pytest.raises(InputError, match="no text is left"):
        list(read_text_pairs([{"sentence1": "Ada", "sentence2": ""}], ReadOptions(task="pairs", on_bad_rows="skip")))


def test_sparks_markers_are_neither_texts_nor_labelled_data(tmp_path):
    pd.DataFrame({"text": ["Ada left"], "labels": ["B-PER O"]}).to_parquet(tmp_path / "part-0.parquet")
    for name, content in {"_SUCCESS": "", "_started_1": "", "_committed_1": '{"added": ["part-0.parquet"]}'}.items():
        (tmp_path / name).write_text(content)
    assert only_texts(tmp_path) == ["Ada left"]
    assert len(read_corpus(tmp_path)) == 1


def test_other_json_among_texts_is_passed_over_or_gets_a_glob_that_works(tmp_path):
    (tmp_path / "a.txt").write_text("Ada left")
    (tmp_path / "b.json").write_text('{"projectFileVersion": "1", "assets": {"documents": []}}')
    assert only_texts(tmp_path) == only_texts(tmp_path, format="lines") == ["Ada left"]
    (tmp_path / "b.json").write_text('{"version": 1}')
    with pytest.raises(InputError, match="a glob such as") as refusal:
        only_texts(tmp_path)
    assert "--format" not in str(refusal.value)
    assert only_texts(str(refusal.value).split("'")[-2]) == ["Ada left"]


def test_a_numbered_column_is_counted_at_the_separator_of_the_header(read):
    found = read("a.csv", "id,body,note\n1,Ada left; Bob came,\n2,Al ran; Jo sat,ok", text_column_name="2")
    assert [text for text, _ in found] == ["Ada left; Bob came", "Al ran; Jo sat"]


def test_a_comma_after_a_quoted_cell_is_not_part_of_a_single_column(read):
    assert read("a.csv", 'text\n"Ada, of London",\nBob') == [("Ada, of London", {}), ("Bob", {})]


def test_a_sheet_with_only_a_header_is_not_a_second_sheet_of_texts(read):
    assert read("a.xlsx", workbook(data=[["text"], ["Ada"]], template=[["text"]])) == [("Ada", {})]
