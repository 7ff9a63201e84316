import csv
import datetime
import gzip
import json
import os
import random
import re
import unicodedata
from itertools import pairwise

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ner_trainer import InputError, Tagger, TrainConfig, predict, redact, sample, suggest, train
from ner_trainer.cli import main
from ner_trainer.tasks.ner.masking import Redactor
from tests.support.documents import HEADERS, LETTER, SUFFIXES, save_as, save_encrypted, save_torn
from tests.support.nested import nested_rows, write_spans
from tests.support.sample import SAMPLE, sample_rows

TEXT = "The report by Mateo Lomaxon runs to ninety pages ."
MASKED = "The report by [PER] runs to ninety pages ."
PLACE = "The river reaches the sea at Lorvaine ."


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def written(out):
    return {path.relative_to(out).as_posix(): path.read_bytes().decode() for path in out.rglob("*") if path.is_file()}


def test_a_folder_is_masked_file_by_file_and_no_name_is_printed(trained_model, folder, out, capfd):
    (folder / "old").mkdir()
    (folder / "old" / "notice.txt").write_bytes(f"{TEXT}\r\n\r\n{PLACE}\r\n".encode())
    (folder / "notes v. final").write_bytes(f"{TEXT}\nSo Müller of Köln wrote früh .".encode("cp1252"))
    (folder / "a.txt.gz").write_bytes(gzip.compress(TEXT.encode()))
    (folder / "empty.txt").touch()
    (folder / ".DS_Store").write_bytes(b"\0\1")
    save_as(TEXT, folder / "README.md"), save_as(TEXT, folder / "b.docx"), save_as(TEXT, folder / "B.pdf")
    assert main(["redact", str(trained_model), str(folder), "--out", str(out), "--json"]) == 0
    files, (printed, logged) = written(out), capfd.readouterr()
    assert files.pop("old/notice.txt") == f"{MASKED}\r\n\r\nThe river reaches the sea at [LOC] .\r\n"
    assert files.pop("notes v. final.txt").startswith(f"{MASKED}\n")
    assert files == {"empty.txt": ""} | dict.fromkeys(["a.txt", "README.txt", "b.docx.txt", "B.pdf.txt"], MASKED)
    counts = json.loads(printed)
    assert (counts["files"], counts["texts"], counts["unmasked_columns"]) == (7, 7, {})
    assert sum(counts["masked"].values()) == "".join(written(out).values()).count("[")
    assert not re.search("Mateo|Lorvaine|Müller|Köln|früh", printed + logged)
    assert "keep their names. To hide" in logged


def test_types_choose_among_entities_and_terms_and_numbers_start_anew_in_each_document(trained_model, folder, out):
    (terms := out.with_name("terms.csv")).write_text("name,type\nninety,NUMBER\nriver,WATER\n")
    (folder / "a.txt").write_text(f"Judges praised Mateo Elsworthy for a patient , careful study .\n{TEXT}\n{PLACE}")
    (folder / "b.txt").write_text(TEXT)
    counts = redact(trained_model, folder, out, types="PER, NUMBER", terms=terms, numbered=True)
    assert written(out)["a.txt"].endswith(f"by [PER_2] runs to [NUMBER_1] pages .\n{PLACE}")
    assert written(out)["b.txt"] == "The report by [PER_1] runs to [NUMBER_1] pages ."
    assert counts["masked"] == {"NUMBER": 2, "PER": 3}
    with pytest.raises(InputError, match=r"--types names PERSON\. Choose among LOC, NUMBER, ORG, PER, WATER"):
        redact(trained_model, folder, out / "other", types=["PERSON"], terms=terms)
    with pytest.raises(InputError, match="leaves out all the terms"):
        redact(trained_model, folder, out / "other", types=["PER"], terms=terms)


def test_numbered_files_hide_their_names_and_the_key_stays_outside(trained_model, folder, out, tmp_path, caplog):
    (folder / "Lomaxon").mkdir()
    (folder / "Lomaxon" / "Mateo.txt").write_text(TEXT), (folder / "Mateo.csv").write_text(f"text\n{TEXT}\n")
    with pytest.raises(InputError, match="must not lie in"):
        redact(trained_model, folder, out, number_files=True, key_file=out / "key.jsonl")
    redact(trained_model, folder, out, number_files=True, key_file=(key := tmp_path / "key.jsonl"))
    assert written(out) == {"1.txt": MASKED, "2.csv": f"text\n{MASKED}\n"}
    assert json.loads(key.read_text().splitlines()[1]) == {"masked": "2.csv", "file": str(folder / "Mateo.csv")}
    assert key.stat().st_mode & 0o077 == 0
    assert "--number_files" not in caplog.text


def test_masked_copies_of_private_files_are_private(trained_model, folder, out):
    (folder / "a.txt").write_text(TEXT), (folder / "a.txt").chmod(0o600)
    redact(trained_model, folder, out)
    assert (out / "a.txt").stat().st_mode & 0o077 == 0


def test_every_file_that_cannot_be_masked_is_named_and_nothing_is_written(trained_model, folder, out, monkeypatch):
    monkeypatch.setattr("ner_trainer.commands.redact.Predictor", None)
    (folder / "good.txt").write_text(TEXT)
    bad = {
        ".hidden.txt": TEXT.encode(),
        "photo.jpg": b"\xff\xd8\xff\xe0",
        "old.doc": b"\xd0\xcf\x11\xe0",
        "server.log": TEXT.encode(),
        "cipher.txt": random.Random(0).randbytes(3000),
        "mail": b"From: a@example.com\nContent-Transfer-Encoding: base64\n\nTWF0ZW8=\n",
        "letter.txt": rb"{\rtf1 Mat\'e9o}",
        "letter.eml.gz": gzip.compress(b"Subject: Mateo\n\nhello"),
        "no header.csv": b"1,Mateo Lomaxon\n2,Lomaxon\n",
        "two columns.csv": b"text,sentence\nMateo,Lomaxon\n",
        "ragged.csv": b"id,text\n1,Mateo\n2,Mateo,Lomaxon\n",
        "broken.jsonl": b'{"text": "Mateo"}\n{"text": "Lomaxon\n',
        "words.jsonl": b'{"tokens": ["Mateo"]}\n',
        "wrapped.json": b'{"data": [{"text": "Mateo"}], "archive": [{"text": "Lomaxon"}]}',
        "escaped.txt": rb'{"note": "Dear\nMateo"}',
        "mail.md": b"From: a@example.com\nContent-Transfer-Encoding: base64\nMIME-Version: 1.0\n\nTWF0ZW8=\n",
        "torn.parquet": b"PAR1\x15Mateo",
        "torn.xlsx": b"PK\x03\x04Mateo",
    }
    for name, content in bad.items():
        (folder / name).write_bytes(content)
    book = openpyxl.Workbook()
    book.active.append(["text"]), book.active.append([TEXT]), book.create_sheet().append(["Lomaxon"])
    book.save(folder / "sheets.xlsx")
    pq.write_table(pa.table({"text": [b"Mateo"]}), folder / "bytes.parquet")
    (folder / "link.txt").symlink_to(folder / "nowhere")
    save_torn(folder / "torn.pdf"), save_encrypted(folder / "locked.docx")
    with pytest.raises(InputError, match=f"since {len(bad) + 5} files cannot be masked") as refusal:
        redact(trained_model, folder, out)
    named = {path.name for path in folder.iterdir() if re.search(f"{re.escape(str(path))}[ ,:]", str(refusal.value))}
    assert named == {path.name for path in folder.iterdir()} - {"good.txt"}
    assert not re.search("Mateo|Lomaxon", str(refusal.value))
    assert not out.exists()


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError(28, "No space left on device")])
def test_a_failure_on_the_way_leaves_no_file(trained_model, folder, out, monkeypatch, error):
    monkeypatch.setattr("ner_trainer.tasks.MAX_BATCH_CHARACTERS", 400)
    (folder / "a.txt").write_text(TEXT), (folder / "b.csv").write_text("text\n" + f"{TEXT}\n" * 50)
    call, drafts = Redactor.__call__, []

    def failing(redactor, texts):
        drafts.extend(out.rglob("b.csv"))
        if drafts:
            raise error
        return call(redactor, texts)

    monkeypatch.setattr(Redactor, "__call__", failing)
    with pytest.raises((KeyboardInterrupt, InputError)):
        redact(trained_model, folder, out)
    assert drafts
    assert not out.exists()


def test_a_folder_that_holds_anything_is_left_alone(trained_model, folder):
    (folder / "a.txt").write_text(TEXT)
    with pytest.raises(InputError, match="not an empty folder"):
        redact(trained_model, folder, folder)
    assert written(folder) == {"a.txt": TEXT}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,Text,,id\r\n007,"{}\n""so"", then",=A1,x\r\n8,,,\r\n'),
        ("a.csv", "\ufeffid;text\n1;{}\n"),
        ("a.tsv", 'id\ttext\n1\t" {}\n'),
        ("a.csv", "id,text\n"),
        ("a.jsonl", '{{"id": 1.5, "text": "{}", "meta": {{"é": [1]}}}}\n{{"text": null, "id": 2}}\n'),
        ("a.json", '[\n{{"text": "{}"}},\n{{"text": ""}}\n]\n'),
    ],
)
def test_a_table_stays_as_it_is_but_for_its_texts(trained_model, folder, out, tmp_path, name, content):
    (terms := tmp_path / "terms.csv").write_text("name,type\nMateo Lomaxon,NAME\n")
    (folder / name).write_bytes(content.format(TEXT).encode())
    redact(trained_model, folder / name, out, terms=terms, types="NAME")
    assert written(out) == {name: content.format(MASKED.replace("PER", "NAME"))}


def test_workbooks_and_parquet_keep_their_values_and_lose_the_lists_of_words(trained_model, folder, out):
    day, book = datetime.datetime(2020, 1, 2), openpyxl.Workbook()
    for row in (["On Mateo Lomaxon"], ["id", "text", "day", "note", "tokens"], [7, TEXT, day, "x", "['Mateo']"]):
        book.active.append(row)
    book.active["D3"].value, book.active["D3"].data_type = "=1+1", "s"
    book.save(folder / "a.xlsx")
    table = pa.table({"id": [7, 8], "text": [TEXT, None], "day": [day, day], "tokens": [["Mateo"], []]})
    pq.write_table(table, folder / "b.parquet")
    redact(trained_model, folder, out)
    sheet = openpyxl.load_workbook(out / "a.xlsx").active
    assert list(sheet.values) == [("id", "text", "day", "note", "tokens"), (7, MASKED, day, "=1+1", None)]
    assert sheet["D2"].data_type == "s"
    masked = pq.read_table(out / "b.parquet")
    assert masked.schema == pq.read_schema(folder / "b.parquet")
    assert masked.to_pydict() == table.to_pydict() | {"text": [MASKED, None], "tokens": [None, None]}


def test_a_name_from_a_rows_text_is_masked_in_its_other_cells_in_every_format(trained_model, folder, out):
    rows = [{"id": "7", "by": "Dr Mateo  Lomaxon", "text": TEXT}, {"id": "8", "by": "nobody", "text": PLACE}]
    frame = pd.DataFrame(rows)
    frame.to_csv(folder / "a.csv", index=False), frame.to_excel(folder / "b.xlsx", index=False)
    nested = frame.assign(meta=[{"cc": ["Mateo Lomaxon"]}, {"cc": []}])
    nested.to_parquet(folder / "c.parquet"), nested.to_json(folder / "d.jsonl", orient="records", lines=True)
    redact(trained_model, folder, out, numbered=True)
    tables = [pd.read_csv(out / "a.csv"), pd.read_excel(out / "b.xlsx")]
    tables += [pd.read_parquet(out / "c.parquet"), pd.read_json(out / "d.jsonl", lines=True)]
    assert [(list(it["id"].astype(int)), list(it["by"])) for it in tables] == [([7, 8], ["Dr [PER_1]", "nobody"])] * 4
    assert [list(table["meta"][0]["cc"]) for table in tables[2:]] == [["[PER_1]"]] * 2


def test_a_number_that_a_term_matches_is_masked_in_other_cells_too(trained_model, folder, out, tmp_path):
    (terms := tmp_path / "terms.csv").write_text("pattern,type\n\\d{8},ACCOUNT\n")
    frame = pd.DataFrame({"account": [12345678, 5], "text": [TEXT, PLACE]})
    frame.to_excel(folder / "a.xlsx", index=False), frame.to_parquet(folder / "b.parquet")
    frame.to_json(folder / "c.jsonl", orient="records", lines=True)
    assert redact(trained_model, folder, out, terms=terms)["unmasked_columns"] == {"account": 3}
    assert list(pd.read_excel(out / "a.xlsx")["account"]) == ["[ACCOUNT]", 5]
    assert pq.read_table(out / "b.parquet")["account"].to_pylist() == [None, 5]
    assert [json.loads(line)["account"] for line in (out / "c.jsonl").read_text().splitlines()] == ["[ACCOUNT]", 5]


def test_a_masked_name_is_masked_in_the_paths_of_all_files(trained_model, folder, out):
    (folder / "Lomaxon").mkdir()
    (folder / "Lomaxon" / "river.txt").write_text(PLACE)
    for name in ("mateo_lomaxon.txt", "MateoLomaxon cv.txt", "LOMAXON.txt", "mateolomaxon.txt", "report.txt"):
        (folder / name).write_text(TEXT)
    redact(trained_model, folder, out)
    names = [
        "[PER]_[PER].txt",
        "[PER][PER] cv.txt",
        "[PER].txt",
        "[PER]-2.txt",
        "report.txt",
        "[PER]",
        "[PER]/river.txt",
    ]
    assert sorted(path.relative_to(out).as_posix() for path in out.rglob("*")) == sorted(names)


def test_a_name_that_is_only_in_a_path_is_masked_there_and_two_peoples_folders_stay_apart(trained_model, folder, out):
    (names := out.with_name("names.csv")).write_text("name,type\nQuill Harbin,CLIENT\nLi Wu,CLIENT\n")
    (patterns := out.with_name("patterns.csv")).write_text("pattern,type\n\\d{3}-\\d{2},ID\n")
    for name in ("li_wu/a.txt", "quill_harbin/b.txt", "123-45.txt", "The report by Mateo Lomaxon.txt", "river.txt"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(PLACE)
    redact(trained_model, folder, out, terms=[names, patterns])
    masked = {"[CLIENT]/a.txt", "[CLIENT]-2/b.txt", "[ID].txt", "The report by [PER].txt", "river.txt"}
    assert set(written(out)) == masked


def test_parts_of_a_name_keys_and_whole_floats_are_masked_in_other_cells(trained_model, folder, out):
    (terms := out.with_name("terms.csv")).write_text("pattern,type\n\\d{8},ID\n")
    cells = {"first": "Mateo", "sorted": "LOMAXON, Mateo", "by": {"Mateo Lomaxon": 1}, "toks": ["by", "Lomaxon"]}
    (folder / "a.jsonl").write_text(json.dumps({"text": TEXT, **cells, "account": 12345678.0, "rate": 0.5}))
    redact(trained_model, folder, out, terms=terms)
    cells = {"first": "[PER]", "sorted": "[PER]", "by": {"[PER]-1": 1}, "toks": ["by", "[PER]"]}
    assert json.loads(written(out)["a.jsonl"]) == {"text": MASKED, **cells, "account": "[ID]", "rate": 0.5}


def test_parquet_loses_unused_categories_and_free_metadata(trained_model, folder, out):
    frame = pd.DataFrame({"text": [PLACE, PLACE, TEXT], "who": pd.Categorical(["b", None, "Mateo Lomaxon"])}).iloc[:2]
    frame.attrs["owner"] = "Mateo Lomaxon"
    frame.to_parquet(folder / "a.parquet")
    redact(trained_model, folder, out)
    masked = pd.read_parquet(out / "a.parquet")
    assert (list(masked["who"].cat.categories), list(masked["who"].isna()), masked.attrs) == (["b"], [False, True], {})


def test_a_tagger_whose_list_has_changed_is_refused(trained_model, folder, out):
    (folder / "a.txt").write_text(TEXT)
    (terms := out.with_name("terms.csv")).write_text("name,type\nninety,NUMBER\n")
    os.utime(terms, (0, 0))
    tagger = Tagger.from_pretrained(trained_model, terms=terms)
    terms.write_text("name,type\nriver,WATER\n")
    with pytest.raises(InputError, match="has changed since"):
        redact(tagger, folder, out)


def test_other_columns_are_named_and_the_entities_of_predict_are_not_copied(trained_model, folder, out, caplog):
    [record] = predict(trained_model, [{"text": TEXT, "author": "Dr Mateo Lomaxon"}])
    (folder / "a.jsonl").write_text(json.dumps(record))
    (folder / "b.json").write_text(json.dumps([{"data": {"text": TEXT}, "annotations": [{"text": "Mateo"}]}]))
    assert redact(trained_model, folder / "a.jsonl", out)["unmasked_columns"] == {"ner_trainer_record": 0, "author": 1}
    assert json.loads(written(out)["a.jsonl"]) == record | {"text": MASKED, "entities": None, "author": "Dr [PER]"}
    assert "author (changed in 1 row)" in caplog.text
    assert "lists under entities are emptied" in caplog.text
    (folder / "c.csv").write_text(f"note,text,note,entities\nMateo Lomaxon,{TEXT},,{{'PER': 'Mateo'}}\n")
    assert redact(trained_model, folder / "c.csv", out / "c")["unmasked_columns"] == {"note": 1}
    assert written(out / "c")["c.csv"].endswith(f"{MASKED},,\n")
    redact(trained_model, folder / "b.json", out / "b", text_column_name="data.text")
    assert json.loads(written(out / "b")["b.json"]) == [{"data": {"text": MASKED}, "annotations": None}]


@pytest.mark.parametrize(
    "rows", ["Lomaxon\nMateo\n", "name,type\nLomaxon,\n", "name,type\nLomaxon,PER\nLomaxon,O\n", "Lomaxön,PER\n"]
)
def test_no_message_about_the_terms_quotes_one(trained_model, folder, out, tmp_path, capfd, rows):
    (terms := tmp_path / "terms.csv").write_text(rows, encoding="cp1252")
    (folder / "a.txt").write_text(TEXT)
    main(["redact", str(trained_model), str(folder), "--out", str(out), "--terms", str(terms)])
    logged = capfd.readouterr().err
    assert "terms.csv" in logged
    assert "Lomax" not in logged


def test_the_first_row_is_masked_too_where_the_column_is_given_by_its_number(trained_model, folder, out):
    (folder / "a.csv").write_text(f"Lomaxon,{TEXT}\n2,{TEXT}\n")
    (book := openpyxl.Workbook()).active.append([1, TEXT])
    book.save(folder / "b.xlsx")
    assert redact(trained_model, folder, out, text_column_name="2")["unmasked_columns"] == {"column_1": 1}
    assert (out / "a.csv").read_text() == f"[PER],{MASKED}\n2,{MASKED}\n"
    assert list(openpyxl.load_workbook(out / "b.xlsx").active.values) == [(1, MASKED)]


def test_text_that_starts_like_a_table_is_masked_whole(trained_model, folder, out, tmp_path):
    (terms := tmp_path / "terms.csv").write_text("name,type\nLomaxon,NAME\n")
    with (folder / "a.txt").open("w", newline="") as file:
        csv.writer(file).writerows([("author", "text"), ("Lomaxon", "hello")])
    redact(trained_model, folder, out, terms=terms, types="NAME")
    assert written(out) == {"a.txt": "author,text\r\n[NAME],hello\r\n"}


@pytest.fixture(scope="module")
def nested_model(trained_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nested")
    data = write_spans(folder / "train.jsonl", nested_rows("train")[:80])
    options = {"head": "spans", "num_train_epochs": 20, "learning_rate": 1e-2, "batch_size": 16, "dropout": 0}
    files = {"train_file": data, "holdout_fraction": 0, "output_dir": folder / "out"}
    return train(TrainConfig(**files, **options, model_name_or_path=trained_model, mixed_precision="no")).model_dir


ODD_WORDS = ["Zoë", "Zoe\u0308", "Ōta", "Ωμέγα", "😀", "שלום", "王", "42", "(", "–"]
TERMS = [("Zoë",), ("王", "42"), ("42", "Ōta"), ("Mateo",), ("the", "report")]


def random_document(rng, sentences):
    """Return a text, and the start and the end of each of its words."""
    words = [word for _ in range(rng.randint(1, 4)) for word in rng.choice(sentences)]
    for _ in range(rng.randrange(8)):
        at = rng.randint(0, len(words))
        words[at:at] = rng.choice([[rng.choice(ODD_WORDS)], rng.choice(TERMS), ["王", "42", "Ōta"]])
    text, places = rng.choice(["", " ", "\r\n"]), []
    for word in words:
        places.append((len(text), len(text) + len(word)))
        text += word + rng.choice([" "] * 12 + ["\r\n", "\n\n", "\t", "\xa0", "  ", "\r"])
    return text, places


def expected_output(text, places, entities):
    """Mask the entities, and each run of words that equals a term or an entity, with one # for each stretch."""
    words = [unicodedata.normalize("NFC", text[start:end]) for start, end in places]
    hidden, names = set(), set(TERMS)
    for entity in entities:
        hidden.update(range(entity["start"], entity["end"]))
        if any(map(str.isalnum, entity["text"])):
            names.add(tuple(unicodedata.normalize("NFC", entity["text"]).split()))
    for name in names:
        for at in range(len(words)):
            run = tuple(words[at : at + len(name)])
            if run == name or (name == TERMS[-1] and tuple(map(str.lower, run)) == name):
                hidden.update(range(places[at][0], places[at + len(name) - 1][1]))
    return re.sub("#+", "#", "".join("#" if at in hidden else letter for at, letter in enumerate(text)))


@pytest.mark.parametrize("name", ["trained_model", "nested_model"])
def test_no_character_of_an_entity_or_a_term_is_left_and_all_else_is(request, name, folder, out, tmp_path):
    model, rng = request.getfixturevalue(name), random.Random(0)
    sentences = [words for words, _ in sample_rows("train")[:80] if all(it.isalpha() or len(it) == 1 for it in words)]
    documents = [random_document(rng, sentences) for _ in range(150)]
    for number, (text, _) in enumerate(documents):
        (folder / f"{number}.txt").write_bytes(text.encode())
    (terms := tmp_path / "terms.csv").write_text("name,type\n" + "".join(f"{' '.join(it)},TERM\n" for it in TERMS))
    redact(model, folder, out, terms=terms, numbered=True, mixed_precision="no")
    found = Tagger.from_pretrained(model, mixed_precision="no")([text for text, _ in documents])
    files = written(out)
    for number, (document, entities) in enumerate(zip(documents, found, strict=True)):
        assert re.sub(r"(?:\[[A-Z]+_\d+\])+", "#", files[f"{number}.txt"]) == expected_output(*document, entities)
    overlaps = sum(one["end"] > other["start"] for its in found for one, other in pairwise(its))
    assert sum(map(len, found)) > 300
    assert (overlaps > 20) == (name == "nested_model")


def test_one_letter_gives_the_same_entities_in_each_format(trained_model, folder):
    for suffix in SUFFIXES:
        save_as(LETTER, folder / f"letter{suffix}")
    tagger = Tagger.from_pretrained(trained_model)
    expected = [(entity["text"], entity["label"]) for entity in tagger(LETTER)]
    answers = predict(trained_model, folder)
    assert len(answers) == len(SUFFIXES)
    assert expected
    for answer in answers:
        body = answer["text"].index("Marlin")
        assert answer["text"][:body] in ("", HEADERS)
        assert [(it["text"], it["label"]) for it in answer["entities"] if it["start"] >= body] == expected
        assert predict(trained_model, answer["file"])[0]["text"] == answer["text"]


def test_predict_refuses_a_document_that_it_cannot_read_unless_told_to_skip_it(trained_model, folder, caplog):
    save_as(f"{TEXT}\n{PLACE}", folder / "good.docx")
    for bad in (save_torn(folder / "torn.pdf"), save_as(TEXT, folder / "old.rtf")):
        with pytest.raises(InputError, match=r"(torn\.pdf|old\.rtf) .*--on_bad_rows skip"):
            predict(trained_model, folder)
        with pytest.raises(InputError, match=bad.name):
            predict(trained_model, bad)
    assert [it["text"] for it in predict(trained_model, folder, on_bad_rows="skip")] == [f"{TEXT}\n{PLACE}"]
    assert caplog.text.count("It is left out") == 2
    assert [it["text"] for it in predict(trained_model, folder / "good.docx", format="lines")] == [TEXT, PLACE]


def test_sample_suggest_and_exclude_read_documents(trained_model, folder, tmp_path):
    (seen := tmp_path / "seen").mkdir()
    save_as(TEXT, folder / "a.docx"), save_as(PLACE, folder / "b.html"), save_as(TEXT, seen / "a.pdf")
    assert {pick["text"] for pick in sample(folder, count=2)} == {TEXT, PLACE}
    assert [pick["text"] for pick in suggest(trained_model, folder, count=2, exclude=seen)] == [PLACE]


def test_unlabelled_file_may_be_a_folder_of_documents(options, folder, tmp_path, caplog):
    caplog.set_level("INFO", "ner_trainer")
    (terms := tmp_path / "terms.csv").write_text("name,type\nSofia Lindqvist,PER\nLisbon,TOWN\n")
    save_as(LETTER, folder / "a.pdf"), save_as(LETTER.replace("Monday", "Friday"), folder / "b.eml")
    (validation := tmp_path / "validation.csv").write_text(
        (SAMPLE / "validation.csv").read_text().replace("-LOC", "-TOWN")
    )
    further = {"unlabelled_file": folder, "terms": terms, "validation_file": validation, "num_train_epochs": 1}
    assert "TOWN" in Tagger.from_pretrained(train(TrainConfig(**options | further)).model_dir).types
