"""The package as users get it: built, installed outside the checkout, and run from another folder."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.commands import ROOT, flags

pytestmark = pytest.mark.slow

SCRIPT = """
import sys
from pathlib import Path
import ner_trainer
from ner_trainer import Tagger, TrainConfig, train
home = Path(ner_trainer.__file__).parent
assert home.is_relative_to(sys.prefix), home
result = train(TrainConfig(train_file=home / "sample" / "test.csv", model_name_or_path=sys.argv[1], use_cpu=True))
assert isinstance(Tagger.from_pretrained(result.model_dir)("Ada lived in London."), list)
ner_trainer.review(ner_trainer.sample(["Ada lived in London."], count=1), "page.html", types="PER")
"""


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_it_trains_from_the_command_line_and_from_python(options, tmp_path, source):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests" / "support" / "guard")}

    def run(*command, cwd=tmp_path):
        done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    clone = tmp_path / "clone"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "outputs"))
    # A new environment that borrows this one's dependencies, so that nothing is downloaded.
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    packages = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", clone)
        [target] = (tmp_path / "dist").glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "all"]):
            run(*git, *arguments, cwd=clone)
        target = f"git+{clone.as_uri()}"
    run(python, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", target)
    shutil.rmtree(clone)

    assert json.loads(run(python.with_name("ner-trainer"), *flags(options), "--json"))["train"]["steps"] == 6
    run(python, "-c", SCRIPT, options["model_name_or_path"])
    assert (tmp_path / "outputs" / "model" / "model.safetensors").exists()
