import os
from itertools import count

import pytest
import yaml

from ner_trainer.cli import main
from tests.support.commands import ROOT, flags

FOUR_T4S = "Standard_NC64as_T4_v3"


@pytest.fixture
def generate(tmp_path, options):
    """Run `azure job` on the short run of `options`, with changes. Returns the path of job.yml."""
    folders = (tmp_path / f"job {number}" for number in count(1))

    def run(*more, status=0, **changes):
        settings = {"vm_size": FOUR_T4S, "out": next(folders), "skip_checks": True, **options, "output_dir": None}
        settings |= changes
        assert main(["azure", "job", *flags(settings), *more]) == status
        return settings["out"] / "job.yml"

    return run


@pytest.fixture
def guarded():
    """A rehearsal inherits almost nothing, so the job itself must carry the network guard to its processes."""

    def add_guard(job_file):
        job = yaml.safe_load(job_file.read_text())
        for step in job.get("jobs", {"": job}).values():
            step.setdefault("environment_variables", {}).update(
                PYTHONPATH=str(ROOT / "tests" / "support" / "guard"),
                TESTS_CONNECTION_LOG=os.environ["TESTS_CONNECTION_LOG"],
                MLFLOW_DISABLE_TELEMETRY="true",
            )
        job_file.write_text(yaml.safe_dump(job, sort_keys=False))
        return job_file

    return add_guard
