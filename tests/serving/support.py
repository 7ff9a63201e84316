"""What the tests of serving share."""

import json
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from ner_trainer.cli import main
from ner_trainer.migrations import without_file_names
from tests.support.commands import ROOT

GUARD = ROOT / "tests" / "support" / "guard"
EMBEDDER, TAGGER = (ROOT / "tests" / "formats" / "1" / name for name in ("embedder", "tagger"))
TEXTS = ["Note: Mara Quillon flew to Eldermouth for the talks.", "", 'Zoë said "😀"\nto Mara Quillon.']


def predicted(model, records, folder, capfd):
    """What `predict` prints for them, without the line that it adds for pairs."""
    (file := folder / "texts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    capfd.readouterr()
    assert main(["predict", str(model), str(file)]) == 0
    answers = map(json.loads, capfd.readouterr().out.splitlines())
    return [{key: value for key, value in answer.items() if key != "line"} for answer in answers]


def roughly(value):
    """In bf16, a score's last digits vary with the batch."""
    if isinstance(value, dict):
        return {key: roughly(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(roughly, value))
    return pytest.approx(value, abs=0.02) if isinstance(value, float) else value


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def shared_files_of(model):
    """A saved model's files as they leave it: these were saved with the names of their data files in the card."""
    files = files_of(model)
    return files | {"README.md": without_file_names(files["README.md"])}


def python_without_ner_trainer(folder):
    """It borrows this environment's packages, but not the hook through which an editable install is found."""
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    Path(sysconfig.get_path("purelib", vars={"base": folder}), "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert subprocess.run([python, "-I", "-c", "import ner_trainer"], capture_output=True).returncode
    return python
