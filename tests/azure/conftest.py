import os
from itertools import count, product

import pytest
import requests
import yaml

from ner_trainer.cli import main
from tests.support.commands import ROOT, flags

FOUR_T4S = "Standard_NC64as_T4_v3"
HUB_MODEL = "google-bert/bert-base-cased"


def diagonal_of(*axes):
    """Return every combination of the axes as parameters. A few that hold every value run; the rest are exhaustive."""
    axes = [list(axis) for axis in axes]
    diagonal = [tuple(axis[index % len(axis)] for axis in axes) for index in range(max(map(len, axes)))]
    return [pytest.param(*case, marks=() if case in diagonal else pytest.mark.exhaustive) for case in product(*axes)]


@pytest.fixture
def azure(monkeypatch, tmp_path):
    """Point every MLClient at the fake, with a stub for a credential."""
    from azure.ai.ml import MLClient
    from azure.ai.ml.constants._common import STORAGE_ACCOUNT_URLS
    from azure.ai.ml.constants._common import LROConfigurations as Polling
    from azure.core.pipeline.policies._retry import RetryPolicyBase

    from ner_trainer.azure import follow, submission
    from tests.azure.fake_azure import FakeAzure, StubCredential

    build, send = MLClient.__init__, requests.adapters.HTTPAdapter.send

    def send_without_tls(adapter, request, **settings):
        """The SDK sends tokens to https addresses only."""
        assert f"://{fake.host}/" in request.url
        request.url = request.url.replace("https://", "http://", 1)
        return send(adapter, request, **settings | {"proxies": {}})

    with FakeAzure() as fake:
        monkeypatch.setattr(os, "environ", dict(os.environ))  # the SDK notes its cloud there, and would look it up
        monkeypatch.setattr(
            MLClient, "__init__", lambda *given, **named: build(*given, **named | fake.client_settings())
        )
        monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", send_without_tls)
        monkeypatch.setattr(submission, "DefaultAzureCredential", StubCredential)
        monkeypatch.setitem(STORAGE_ACCOUNT_URLS, "AzureBlob", f"https://{fake.host}/{{}}")
        monkeypatch.setattr(follow, "POLL_SECONDS", 0)
        monkeypatch.setattr(RetryPolicyBase, "get_backoff_time", lambda *_: 0)  # the SDK still retries three times
        monkeypatch.setattr(Polling, "POLL_INTERVAL", 0)
        monkeypatch.chdir(tmp_path)
        yield fake
        fake.shutdown()


@pytest.fixture
def small_job(generate):
    """Write a job with next to nothing to upload, and return the path of job.yml."""

    def write(*more, **changes):
        job_file = generate(*more, **{"train_file": "azureml:corpus:1", "model_name_or_path": HUB_MODEL} | changes)
        (job_file.parent / "code" / ".amlignore").write_text("ner_trainer/\n")
        return job_file

    return write


@pytest.fixture
def generate(tmp_path, options):
    """Run `azure job` on the short run of `options`, with changes. Return the path of job.yml."""
    folders = (tmp_path / f"job {number}" for number in count(1))

    def run(*more, status=0, **changes):
        settings = {"vm_size": FOUR_T4S, "out": next(folders), "skip_checks": True, **options, "output_dir": None}
        settings |= changes
        assert main(["azure", "job", *flags(settings), *more]) == status
        return settings["out"] / "job.yml"

    return run


@pytest.fixture
def guarded():
    """Add the network guard to a job's variables, since a rehearsed process inherits almost nothing."""

    def add_guard(job_file):
        job = yaml.safe_load(job_file.read_text())
        for step in job.get("jobs", {"": job.get("trial", job)}).values():
            step.setdefault("environment_variables", {}).update(
                PYTHONPATH=os.pathsep.join(p for p in os.environ["PYTHONPATH"].split(os.pathsep) if p != str(ROOT)),
                TESTS_CONNECTION_LOG=os.environ["TESTS_CONNECTION_LOG"],
                MLFLOW_DISABLE_TELEMETRY="true",
            )
        job_file.write_text(yaml.safe_dump(job, sort_keys=False))
        return job_file

    return add_guard
