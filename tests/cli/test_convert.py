import json
import shutil
from pathlib import Path

import pytest

from ner_trainer.cli import main
from tests.support.commands import ROOT
from tests.support.ranks import train_on


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("Zoë S-PER\nleft O\n\n-DOCSTART- O\n\nOslo S-LOC\n", encoding="utf-8")


def test_convert_writes_iob2_and_reports_its_repairs(capsys):
    assert main(["convert", "in.txt", "new/out.jsonl"]) == main(["convert", "in.txt", "out.conll"]) == 0
    assert Path("new/out.jsonl").read_text(encoding="utf-8").splitlines() == [
        '{"tokens": ["Zoë", "left"], "ner_tags": ["B-PER", "O"]}',
        '{"tokens": ["Oslo"], "ner_tags": ["B-LOC"]}',
    ]
    assert Path("out.conll").read_text(encoding="utf-8") == "Zoë\tB-PER\nleft\tO\n\n-DOCSTART-\tO\n\nOslo\tB-LOC\n\n"
    out, err = capsys.readouterr()
    assert out == ""
    assert "rewritten in IOB2: 2" in err


def test_a_fault_leaves_the_target_as_it_was(capsys):
    Path("in.txt").write_text("Ada B-PER\nleft O\n\nOslo\n")
    Path("out.jsonl").write_text("earlier")
    assert main(["convert", "in.txt", "out.jsonl"]) == 2
    assert sorted(path.name for path in Path().iterdir()) == ["in.txt", "out.jsonl"]
    assert Path("out.jsonl").read_text() == "earlier"
    capsys.readouterr()
    assert main(["convert", "in.txt", "out.jsonl", "--on_bad_rows", "skip"]) == 0
    assert json.loads(Path("out.jsonl").read_text())["tokens"] == ["Ada", "left"]
    assert "in.txt, line 4" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("in.txt", "out.csv", "End its name in .jsonl or .conll"),
        ("in.txt", "in.txt/out.jsonl", "Cannot write"),
        ("tab.jsonl", "./tab.jsonl", "is also an input"),
        ("tab.jsonl", "out.conll", "tab.jsonl, line 1: CoNLL cannot hold"),
    ],
)
def test_what_cannot_be_written_is_refused(capsys, source, target, message):
    Path("tab.jsonl").write_text(json.dumps({"tokens": ["a\tb"], "ner_tags": ["B-X"]}))
    assert main(["convert", source, target]) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["in.txt", "tab.jsonl"]


def test_pairs_keep_their_raw_scores_or_have_none(capsys):
    Path("in.csv").write_text("sentA;sentB;score\nA boat.;A ship.;4,5\n")
    arguments = ["convert", "in.csv", "out.jsonl", "--task", "pairs"]
    assert main(arguments) == 0
    assert json.loads(Path("out.jsonl").read_text()) == {"sentence1": "A boat.", "sentence2": "A ship.", "score": 4.5}
    assert main([*arguments, "--label_column_name", "none"]) == 0
    assert json.loads(Path("out.jsonl").read_text()) == {"sentence1": "A boat.", "sentence2": "A ship."}
    assert main(["convert", "in.csv", "out.conll", "--task", "pairs"]) == 2
    assert "CoNLL cannot hold pairs" in capsys.readouterr().err


def test_overlaps_are_written_as_spans_and_refused_by_conll(capsys):
    flat, nested = [[0, 4, "LOC"]], [[0, 12, "ORG"], [8, 12, "LOC"]]
    records = [{"text": "Tarn", "label": flat}, {"text": "Bank of Tarn", "label": nested}]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert main(["convert", "in.jsonl", "out.conll", "--on_overlap", "keep"]) == 2
    assert 'in.jsonl, line 2: "Bank of Tarn" (ORG) and "Tarn" (LOC) overlap' in (err := capsys.readouterr().err)
    assert "write a .jsonl file" in err
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "in.txt"]
    assert main(["convert", "in.jsonl", "out.jsonl", "--on_overlap", "keep"]) == 0
    assert Path("out.jsonl").read_text().splitlines() == [
        '{"tokens": ["Tarn"], "spans": [[0, 1, "LOC"]], "text": "Tarn", "word_offsets": [[0, 4]], "text_start": 0}',
        '{"tokens": ["Bank", "of", "Tarn"], "spans": [[0, 3, "ORG"], [2, 3, "LOC"]], "text": "Bank of Tarn", '
        '"word_offsets": [[0, 4], [5, 7], [8, 12]], "text_start": 0}',
    ]


def test_neither_the_label_names_nor_a_runs_split_is_replaced(options, tmp_path, capsys):
    (names := tmp_path / "names.conll").write_text("O\nB-PER\n")
    (data := tmp_path / "data.jsonl").write_text('{"tokens": ["Ada"], "ner_tags": [1]}\n')
    train_on(1, options | {"holdout_fraction": 0.1, "max_train_steps": 1})
    earlier_job = shutil.copytree(ROOT / "tests/formats/folders-1/job", tmp_path / "job")
    ours = [options["output_dir"] / "splits/test.jsonl", Path(shutil.copy(data, earlier_job / "inputs"))]
    for target, cause in [(names, "also an input"), *((file, "ner_trainer wrote") for file in ours)]:
        before = target.read_bytes()
        assert main(["convert", str(data), str(target), "--label_names", str(names)]) == 2
        assert cause in capsys.readouterr().err
        assert target.read_bytes() == before
