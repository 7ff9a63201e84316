import csv
import gzip
import io
import random

import openpyxl
import pytest

from ner_trainer import InputError
from ner_trainer.data.records import ReadOptions
from ner_trainer.data.unlabelled import open_texts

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
        ("a.txt", JSONL, {}),
        (None, JSONL.encode("cp850"), {"encoding": "cp850"}),
        ("a.txt", JSONL.encode("cp850"), {"encoding": "cp850"}),
        (None, "\ufeff" + JSONL, {}),
        ("a.json", '[\n{"id": "1", "b": "Ada, é"},\n{"id": "2", "b": ""}]', {"text_column_name": "b"}),
    ],
)
def test_tables_and_json_keep_their_other_fields(read, name, content, options):
    assert read(name, content, **options) == TWO


def test_a_workbook_is_a_table(read):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for row in (["id", "text"], [1, "Ada, é"], [2]):
        book.active.append(row)
    book.save(saved)
    assert read("a.xlsx", saved.getvalue()) == TWO


def test_odd_columns_lose_nothing(read):
    assert read("a.csv", ",text,a,a\n0,x,1,2") == [("x", {"column_1": "0", "a": "1", "column_4": "2"})]
    assert read("a.csv", 'text\n"one\ntwo"\nthree') == [("one\ntwo", {}), ("three", {})]
    assert read("a.csv", "text\none, two; three") == [("one, two; three", {})]


def test_a_quoted_cell_may_start_with_a_newline(read):
    assert read("a.csv", 'id,text\n1,"\nAda left"\n2,Oslo\n') == [("\nAda left", {"id": "1"}), ("Oslo", {"id": "2"})]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("separator", ",;|")
def test_all_that_csv_writes_reads_back(read, separator, quoting):
    chance = random.Random(separator)

    def cell():
        pieces = chance.choices(["a", "b c", " ", '"', "\n", separator, "``` x", "#"], k=chance.randint(0, 5))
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
    ],
)
def test_quotes_as_people_type_them(read, rows, texts):
    assert [text for text, _ in read("a.csv", f"id,text,note\n{rows}\n")] == texts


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
        ("a.jsonl", '{"tokens": ["a"]}', {}, "--text_column_name"),
        ("a.jsonl", '{"text": "a"}\n{"text": 7}', {}, 'line 2: this record has no string under "text"'),
        (None, '{"text": "a"}\n{"text": ', {}, "standard input, line 2: invalid JSON"),
        (None, b"caf\xe9", {}, "not UTF-8"),
        (None, "a,b", {"text_column_name": "a"}, "--format csv"),
    ],
)
def test_faults_name_their_line_and_fix(read, name, content, options, message):
    with pytest.raises(InputError, match=message):
        read(name, content, **options)


def test_bad_records_can_be_skipped(read, caplog):
    content = '{"text": "a"}\n{"other": "b"}\n{"text\n{"text": "c"}'
    assert read("a.jsonl", content, on_bad_rows="skip") == [("a", {}), ("c", {})]
    assert caplog.text.count("left out") == 2
