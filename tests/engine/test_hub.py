"""--push_to_hub, against a hub of the tests' own on loopback."""

import logging
import re
import shutil
from datetime import timedelta
from functools import partial

import pytest
import torch.distributed as dist

from ner_trainer import InputError, Tagger
from ner_trainer.cli import main
from ner_trainer.commands import train
from ner_trainer.config import REHEARSING
from ner_trainer.errors import TrainingError
from tests.support.commands import flags
from tests.support.fake_hub import READER, Repo, fake_hub, point_at
from tests.support.ranks import outcomes_on, train_on, train_with


@pytest.fixture(autouse=True)
def hub(tmp_path):
    with fake_hub(tmp_path / "hub") as running:
        yield running


@pytest.fixture
def pushing(options):
    return {**options, "max_train_steps": 1, "push_to_hub": True}


def uploaded(hub, name="ada/out"):
    return {path: content for path, content in hub.repos[name].files.items() if path != ".gitattributes"}


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_model_loads_back_by_the_name_of_its_folder(hub, pushing, trained_model):
    model = train_with({**pushing, "model_name_or_path": trained_model, "learning_rate": 1e-4}).model_dir
    assert uploaded(hub) == contents(model)
    assert (hub.repos["ada/out"].commits, hub.repos["ada/out"].private, len(hub.objects)) == (1, True, 1)
    text = "Judges praised Mateo Elsworthy of Pinnacle Mills in Lorvaine."
    assert Tagger.from_pretrained("ada/out")(text) == Tagger.from_pretrained(model)(text) != []


def test_a_repository_is_public_only_on_request(hub, pushing):
    for _ in range(2):
        assert main(["train", *flags(pushing | {"hub_private_repo": "false"})]) == 0
    assert not hub.repos["ada/out"].private


def test_no_local_path_is_uploaded(hub, pushing, tmp_path):
    (tmp_path / "corpus").mkdir()
    shutil.copy(pushing["train_file"], tmp_path / "corpus")
    train_with({**pushing, "train_file": None, "dataset_name": tmp_path / "corpus"})
    everything = b"".join(uploaded(hub).values())
    assert b"corpus" not in uploaded(hub)["README.md"]
    for folder in (tmp_path, pushing["model_name_or_path"]):
        assert str(folder).encode() not in everything


def test_a_finished_run_is_only_uploaded_and_only_once(hub, pushing):
    out = pushing["output_dir"]
    train_with({**pushing, "push_to_hub": False})
    assert not hub.calls
    (out / "model" / "README.md").write_text("A card of my own.")
    model = contents(out / "model")
    (out / "model" / "customers.csv").write_text("Not for the hub.")
    before = contents(out)
    for _ in range(2):
        train_with({**pushing, "hub_model_id": "ada/tagger", "hub_private_repo": True})
    assert contents(out) == before
    assert uploaded(hub, "ada/tagger") == model
    assert (hub.repos["ada/tagger"].commits, hub.repos["ada/tagger"].private) == (1, True)


def test_a_repeat_from_saved_options_does_not_replace_the_published_model(hub, pushing, tmp_path, capsys):
    train_with({**pushing, "hub_model_id": "tagger"})
    hub.calls.clear()
    assert main(["train", *flags({"config": tmp_path / "out" / "config.yaml", "output_dir": tmp_path / "again"})]) == 0
    assert not hub.calls
    assert "Nothing is uploaded to tagger without --push_to_hub" in capsys.readouterr().err


def test_an_earlier_model_is_replaced_and_its_other_files_are_named(hub, pushing, caplog):
    others = {"LICENSE": b"MIT", "added_tokens.json": b"{}"}
    hub.repos["ada/out"] = Repo(private=True, files={"config.json": b"{}", **others})
    model = train_with(pushing).model_dir
    assert uploaded(hub) == contents(model) | others
    assert "may load with this one: added_tokens.json. Delete" in caplog.text


@pytest.mark.parametrize(
    ("token", "change", "message"),
    [
        ("", {}, "needs a token, and there is none. Set HF_TOKEN"),
        ("hf_made_up_and_revoked", {}, "(401: Invalid credentials in Authorization header). Set HF_TOKEN"),
        (READER, {}, "cannot write to out (403: You don't have the rights to create"),
        (READER, {"hub_model_id": "ada/public"}, "(403: You have read access but"),
        (None, {"hub_model_id": "bob/public"}, "(403: You have read access but"),
        (None, {"hub_model_id": "bob/new"}, "or pass another --hub_model_id"),
        (None, {"hub_model_id": "public", "hub_private_repo": True}, "ada/public exists and is public"),
        (None, {"hub_model_id": "public"}, "To publish the model, pass --hub_private_repo false"),
        (None, {"train_file": "missing.csv"}, "missing.csv"),
    ],
)
def test_what_would_stop_the_upload_stops_the_run_before_it_trains(hub, pushing, monkeypatch, token, change, message):
    hub.repos.update(existing := {"ada/public": Repo(), "bob/public": Repo()})
    if token is not None:
        monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(InputError, match=re.escape(message)):
        train_with(pushing | change)
    assert not pushing["output_dir"].exists()
    assert hub.repos.keys() == existing.keys()


def test_a_hub_that_is_down_or_switched_off_is_not_blamed_on_the_token(hub, pushing, monkeypatch):
    hub.faults["create"] = 503
    with pytest.raises(TrainingError, match=r"\(503: Internal Error\). Try again later"):
        train_with(pushing)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"HF_HUB_OFFLINE.*or drop the option"):
        train_with(pushing)


@pytest.mark.parametrize(("call", "status"), [("store", 403), ("commit", 500)])
def test_the_same_command_tries_a_failed_upload_again(hub, pushing, capsys, call, status):
    hub.faults[call], out = status, pushing["output_dir"]
    assert main(["train", *flags(pushing)]) == 1
    said = capsys.readouterr().err
    assert f"failed ({status}: " in said
    assert f"The model is safe in {out / 'model'}. The same command tries the upload again" in said
    assert not uploaded(hub)
    assert main(["train", *flags(pushing)]) == 0
    assert "holds this run, finished" in capsys.readouterr().err
    assert uploaded(hub) == contents(out / "model")


def test_the_advice_after_a_failure_does_not_delete_the_model(hub, pushing):
    hub.faults["commit"] = 500
    with pytest.raises(TrainingError, match="The same command, without --overwrite_output_dir, tries"):
        train_with({**pushing, "overwrite_output_dir": True})


def test_a_rehearsal_and_a_plan_leave_the_hub_alone(hub, pushing, monkeypatch, caplog):
    assert main(["plan", *flags(pushing), "--gpu_memory", "16"]) == 0
    monkeypatch.setenv(REHEARSING, "1")
    with caplog.at_level(logging.INFO, "ner_trainer"):
        assert train_with(pushing).model_dir.is_dir()
    assert "skips the upload" in caplog.text
    assert not hub.calls


def cut_the_timeout_for_the_upload(url, home):
    """The timeout is short only from the upload on, so that a busy machine can still train."""

    def push_model(*arguments, push=train.push_model):
        dist.barrier()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
        push(*arguments)

    point_at(url, home)
    train.push_model = push_model


@pytest.mark.distributed
def test_one_rank_uploads_and_the_other_waits_past_its_timeout(hub, pushing, tmp_path):
    hub.seconds_to_commit = 4
    model = train_on(2, pushing, partial(cut_the_timeout_for_the_upload, hub.url, tmp_path)).model_dir
    assert uploaded(hub) == contents(model)
    assert [hub.calls.count(call) for call in ("create", "store", "commit")] == [1, 1, 1]


@pytest.mark.distributed
@pytest.mark.parametrize(("call", "status", "kind"), [("create", 401, InputError), ("commit", 500, TrainingError)])
def test_a_failure_of_the_hub_is_raised_on_all_ranks(hub, pushing, tmp_path, call, status, kind):
    hub.faults[call] = status
    first, second = outcomes_on(2, train_with, pushing, partial(point_at, hub.url, tmp_path))
    assert type(first) is type(second) is kind
    assert str(second) == f"On rank 0: {first}"
