"""`azure submit` while the network or the service fails. The clock is the only thing here that is not real."""

import time
from types import SimpleNamespace

import pytest

from ner_trainer.cli import main
from tests.azure.fake_azure import HANG_UP, LOSE_THE_ANSWER, NAMES
from tests.azure.test_submission import KINDS, MODEL_FILES, fetched, submit
from tests.support.commands import flags

MOMENTS = {
    "checking": lambda request: "/data/corpus" in request.path,
    "uploading": lambda request: request.method == "PUT" and "/storage/" in request.path,
    "creating": lambda request: request.method == "PUT" and "/jobs/" in request.path,
    "waiting": lambda request: request.path.endswith("/details"),
    "downloading": lambda request: request.query.get("comp") == ["list"],
    "registering": lambda request: "/models/ner" in request.path,
}


@pytest.fixture
def outage(azure, monkeypatch):
    """Fail every request for so many seconds, from the first one that `starts` it. Sleeping moves the clock on."""
    clock = SimpleNamespace(now=time.monotonic(), ends=None)
    monkeypatch.setattr(time, "sleep", lambda seconds: setattr(clock, "now", clock.now + seconds))
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)

    # As under the command line. Without its progress bar, the SDK drops an upload's error and waits for ever.
    settings = azure.client_settings() | {"show_progress": True}
    monkeypatch.setattr(azure, "client_settings", lambda: settings)

    def begin(starts, trouble, seconds=300):
        def trouble_for(request):
            if clock.ends is None and starts(request):
                clock.ends = clock.now + seconds
            return trouble if clock.ends and clock.now < clock.ends else None

        azure.outage = trouble_for
        return clock

    return begin


@pytest.mark.parametrize(
    ("moment", "trouble"),
    [
        *((moment, HANG_UP) for moment in MOMENTS),
        *(("waiting", status) for status in (408, 503)),
        ("creating", 429),
        pytest.param("waiting", 429, marks=pytest.mark.exhaustive),
    ],
)
def test_submit_outlasts_an_outage_of_five_minutes(azure, small_job, outage, tmp_path, capsys, moment, trouble):
    azure.model_files, job_file = MODEL_FILES, small_job(**KINDS["sweep"], register="ner")
    clock = outage(MOMENTS[moment], trouble)
    assert submit(job_file, "--download", "fetched") == 0
    assert clock.now >= clock.ends
    assert fetched(tmp_path / "fetched") == MODEL_FILES
    assert (len(azure.created("jobs")), len(azure.created("models"))) == (1, 1)
    assert capsys.readouterr().err.count("Azure does not answer") == 1


def test_a_job_whose_creation_was_not_confirmed_is_not_created_twice(azure, small_job, outage):
    job_file = small_job()
    outage(MOMENTS["creating"], LOSE_THE_ANSWER)
    assert submit(job_file) == 0
    assert len(azure.created("jobs")) == 1


def test_after_an_endless_outage_submit_says_how_to_follow_the_job(small_job, outage, capsys):
    job_file = small_job()
    outage(MOMENTS["waiting"], 503, seconds=10**6)
    assert submit(job_file) == 1
    assert "The job goes on. Follow it with" in capsys.readouterr().err


def test_endless_throttling_exits_with_1_and_asks_for_no_fix(small_job, outage, capsys):
    job_file = small_job()
    outage(lambda request: True, 429, seconds=10**6)
    assert submit(job_file) == 1
    assert "Nothing needs fixing" in capsys.readouterr().err


def test_with_no_network_at_all_submit_says_so_at_once(small_job, outage, capsys):
    job_file = small_job()
    clock = outage(lambda request: True, HANG_UP)
    assert submit(job_file) == 1
    assert clock.now < clock.ends
    assert "Cannot reach Azure" in capsys.readouterr().err


@pytest.mark.parametrize("part", ["/operations/onlineEndpoints/tagger", "/operations/onlineEndpoints/tagger/deploy"])
def test_a_deployment_outlasts_an_outage_and_gets_its_traffic(azure, outage, part):
    assert main(["azure", "endpoint", "azureml:ner:1", "--out", "out", "--name", "tagger"]) == 0
    clock = outage(lambda request: part in request.path, HANG_UP)
    assert main(["azure", "submit", "out/deployment.yml", *flags(NAMES)]) == 0
    assert clock.now >= clock.ends
    assert azure.resources["/onlineEndpoints/tagger"]["properties"]["traffic"] == {"blue": 100}
