"""The model that a run takes from the hub: at one commit, and multilingual where the default does not fit the text."""

import json
import shutil
from contextlib import contextmanager
from functools import partial

import pytest
import transformers
import yaml
from safetensors.torch import load_file, save_file

from ner_trainer import InputError, TrainConfig, crossval, plan
from ner_trainer.cli import main
from ner_trainer.config import DEFAULT_ENCODER, MULTILINGUAL_ENCODER
from ner_trainer.data.splits import load_splits
from ner_trainer.engine import checkpoint
from ner_trainer.engine.loop import Loop
from ner_trainer.launch import JOB_KIND
from ner_trainer.runtime.pretrained import load_config
from ner_trainer.tasks.pairs.model import Pipeline
from ner_trainer.tasks.tokenizer_fit import choose_model
from tests.support.commands import flags
from tests.support.fake_hub import Repo, fake_hub, point_at
from tests.support.languages import NOT_ENGLISH, write_tagged
from tests.support.models import SHAPE, WORDS, numbered
from tests.support.pairs import sample_pairs, write_pairs
from tests.support.ranks import own_rank, train_on, train_with
from tests.support.sample import SAMPLE, write_raw
from tests.support.weights import distance

BASE, DUTCH = "bo/base", NOT_ENGLISH["Dutch"]


@pytest.fixture(autouse=True)
def hub(tmp_path, tiny_model, caplog):
    caplog.set_level("INFO", "ner_trainer")
    with fake_hub(tmp_path / "hub") as running:
        for name in (BASE, DEFAULT_ENCODER):
            running.repos.setdefault(name, Repo()).push(tiny_model())
        yield running


@pytest.fixture
def options(options):
    return options | {"model_name_or_path": BASE, "max_train_steps": 3, "checkpointing_steps": 1}


@pytest.fixture
def move(hub, tmp_path):
    """A function that gives a repository's main branch other weights, and returns the new commit."""

    def push(name=BASE):
        (folder := tmp_path / "moved").mkdir(exist_ok=True)
        for path, content in hub.repos[name].files.items():
            (folder / path).write_bytes(content)
        weights = {key: weight + 0.1 for key, weight in load_file(folder / "model.safetensors").items()}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return hub.repos[name].push(folder)

    return push


@contextmanager
def at_step(step, action):
    train_step = Loop.train_step

    def patched(loop, *arguments):
        if loop.state.step == step:
            loop.checkpointer.close()
            action()
        return train_step(loop, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Loop, "train_step", patched)
        yield


def stop_at_step_2(options):
    def stop():
        raise ConnectionError("The node is gone.")

    with at_step(2, stop), pytest.raises(ConnectionError):
        train_with(options)


def stop_as_released(options):
    """Earlier releases recorded no commits, and never replaced the default."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint, "pinned_commit", lambda name: None)
        stop_at_step_2({"model_name_or_path": DEFAULT_ENCODER} | options)


def identity_of(folder):
    return json.loads((folder / "run.json").read_text())["identity"]


def model_of(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())["model_name_or_path"]


@pytest.mark.parametrize("cache", ["lost", "refreshed and offline"])
def test_a_lora_run_resumes_on_the_commit_that_it_began_with(hub, options, move, tmp_path, monkeypatch, cache):
    options |= {"lora_rank": 2}
    unbroken, commit = train_with(options | {"output_dir": tmp_path / "unbroken"}), hub.repos[BASE].sha
    stop_at_step_2(options)
    move()
    if cache == "lost":
        shutil.rmtree(tmp_path / "hub" / "cache")
    else:
        load_config(BASE)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    resumed = train_with(options)
    assert resumed.metrics["train"]["resumed_from_step"] == 2
    assert distance(resumed.model_dir, unbroken.model_dir) == 0
    assert identity_of(options["output_dir"])["commits"] == {BASE: commit}
    assert commit in (resumed.model_dir / "README.md").read_text()


def test_adapters_are_merged_into_the_weights_that_they_trained_on(options, move, tmp_path):
    undisturbed = train_with(options | {"lora_rank": 2, "output_dir": tmp_path / "undisturbed"})
    with at_step(1, move):
        assert distance(train_with(options | {"lora_rank": 2}).model_dir, undisturbed.model_dir) == 0


def test_a_commit_that_is_gone_is_refused_and_a_new_start_takes_the_latest(hub, options, move, tmp_path):
    stop_at_step_2(options)
    old, new = hub.repos[BASE].sha, move()
    hub.repos[BASE].history.clear()
    shutil.rmtree(tmp_path / "hub" / "cache")
    with pytest.raises(InputError, match=f"{BASE} at commit {old}.* start again"):
        train_with(options)
    train_with(options | {"overwrite_output_dir": True})
    assert identity_of(options["output_dir"])["commits"] == {BASE: new}


def test_a_teacher_is_pinned_and_its_saved_scores_serve_that_commit_alone(
    hub, options, move, trained_model, tmp_path, caplog
):
    commit = hub.repos.setdefault("bo/teacher", Repo()).push(trained_model)
    options |= {"teacher": "bo/teacher", "unlabelled_file": write_raw(tmp_path / "raw.txt", 9)}
    stop_at_step_2(options)
    move("bo/teacher")
    caplog.clear()
    train_with(options)
    assert identity_of(options["output_dir"])["commits"]["bo/teacher"] == commit
    assert "had been saved already" in caplog.text
    caplog.clear()
    train_with(options | {"output_dir": tmp_path / "new"})
    assert "had been saved already" not in caplog.text


def test_the_pooling_of_a_sentence_encoder_is_pinned_too(hub, options, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(head=False), tmp_path / "encoder")
    options |= {"task": "pairs", "train_file": write_pairs(tmp_path / "pairs.csv", sample_pairs(9, True))}
    Pipeline("first").save(folder, 32)
    hub.repos[BASE].push(folder)
    stop_at_step_2(options)
    Pipeline("mean").save(folder, 32)
    hub.repos[BASE].push(folder)
    pooling = json.loads((train_with(options).model_dir / "1_Pooling" / "config.json").read_text())
    assert pooling["pooling_mode_cls_token"]


def test_a_job_restarts_on_its_commit_and_takes_the_latest_for_new_data(hub, options, move, tmp_path, monkeypatch):
    monkeypatch.setenv(JOB_KIND, "command")
    options |= {"checkpoint_dir": tmp_path / "shared"}
    stop_at_step_2(options)
    old, new = hub.repos[BASE].sha, move()
    stop_at_step_2(grown := options | {"train_file": SAMPLE / "test.csv", "output_dir": tmp_path / "grown"})
    move()
    for submission, commit in ((options, old), (grown, new)):
        assert train_with(submission | {"output_dir": tmp_path / commit}).metrics["train"]["resumed_from_step"] == 2
        assert identity_of(tmp_path / commit)["commits"] == {BASE: commit}


def test_a_lora_run_without_commits_resumes_from_the_cache_or_is_refused(options, move, tmp_path):
    options |= {"lora_rank": 2, "validation_file": SAMPLE / "validation.csv", "eval_steps": 1}
    stop_as_released(options)
    copy = shutil.copytree(options["output_dir"], tmp_path / "copy")
    move()
    assert train_with(options).metrics["train"]["resumed_from_step"] == 2
    load_config(BASE)
    with pytest.raises(InputError, match=f"{BASE} has other weights than when this run began"):
        train_with(options | {"output_dir": copy})


def test_a_lora_run_with_nothing_to_compare_its_base_with_says_so(options, caplog):
    stop_as_released(options := options | {"lora_rank": 2})
    assert train_with(options).metrics["train"]["resumed_from_step"] == 2
    assert f"no record of the weights of {BASE}" in caplog.text


@pytest.fixture
def multilingual(hub, tmp_path):
    """A model that knows the Dutch words, in the place of the multilingual default."""
    words = [word.strip(".,") for text in DUTCH for word in text.split()]
    vocabulary = numbered(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *words])
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(folder := tmp_path / "multi")
    transformers.BertModel(transformers.BertConfig(vocab_size=len(vocabulary), **SHAPE)).save_pretrained(folder)
    hub.repos.setdefault(MULTILINGUAL_ENCODER, Repo()).push(folder)


@pytest.fixture
def dutch(options, tmp_path):
    """The options of a run on Dutch text, with the model left at its default."""
    texts = [f"{text} {number}" for text in DUTCH for number in range(3)]
    options = options | {"train_file": write_tagged(tmp_path / "dutch.csv", texts)}
    return {name: value for name, value in options.items() if name != "model_name_or_path"}


@pytest.mark.parametrize("source", ["ner", "pairs", "teacher"])
def test_text_that_is_not_english_gets_the_multilingual_model(
    multilingual, dutch, trained_model, tmp_path, caplog, source
):
    if source == "pairs":
        (file := tmp_path / "pairs.jsonl").write_text(
            "\n".join(json.dumps({"sentence1": text, "sentence2": f"{text} 1"}) for text in DUTCH)
        )
        dutch |= {"task": "pairs", "train_file": file}
    elif source == "teacher":
        (file := tmp_path / "raw.txt").write_text("\n".join(DUTCH))
        dutch |= {"train_file": None, "teacher": trained_model, "unlabelled_file": file}
    assert main(["train", *flags(dutch)]) == 0
    assert model_of(dutch["output_dir"]) == MULTILINGUAL_ENCODER


def test_english_keeps_the_default_and_needs_no_other_tokenizer(dutch, train_file, caplog):
    train_with(dutch | {"train_file": train_file})
    assert model_of(dutch["output_dir"]) == DEFAULT_ENCODER
    assert "tokenizer" not in caplog.text


def test_a_multilingual_model_that_cannot_be_loaded_is_an_error_with_the_fix(dutch):
    with pytest.raises(InputError, match=f"hf download {MULTILINGUAL_ENCODER}`, or name a model"):
        train_with(dutch)


def test_the_default_stays_if_the_multilingual_model_fits_no_better(hub, dutch, tiny_model, caplog):
    hub.repos.setdefault(MULTILINGUAL_ENCODER, Repo()).push(tiny_model())
    assert plan(TrainConfig(**dutch), vm_size="Standard_NC4as_T4_v3")["model"] == DEFAULT_ENCODER
    assert "fits no better" in caplog.text


def test_a_stated_model_is_kept_with_advice_and_its_failure_is_not_blamed_on_the_epochs(dutch, tmp_path, caplog):
    thai = [f"{text} {number} {' '.join(text[:40])}" for text in NOT_ENGLISH["Thai"] for number in range(3)]
    dutch |= {"train_file": write_tagged(tmp_path / "thai.csv", thai), "learning_rate": 0.1}
    train_with(dutch | {"model_name_or_path": DEFAULT_ENCODER})
    assert model_of(dutch["output_dir"]) == DEFAULT_ENCODER
    before, after = [record.message for record in caplog.records if "as unknown" in record.message]
    assert before.endswith(f"such as {MULTILINGUAL_ENCODER}.")
    assert "PREDICTS NO ENTITIES" in after
    assert "--num_train_epochs" not in caplog.text


def test_text_to_text_gets_advice_alone(hub, tiny_model, tmp_path, caplog):
    (file := tmp_path / "texts.jsonl").write_text("\n".join(json.dumps({"source": t, "target": t}) for t in DUTCH))
    config = TrainConfig(task="text2text", train_file=file, holdout_fraction=0)
    hub.repos.setdefault(config.model_name_or_path, Repo()).push(tiny_model("t5"))
    assert choose_model(config, load_splits(config, {})) == "google/flan-t5-base"
    assert "such as google/mt5-base" in caplog.text


@pytest.mark.parametrize("is_job", [False, True], ids=["folder", "job"])
def test_a_resume_never_changes_the_model(multilingual, dutch, tmp_path, monkeypatch, is_job):
    runs = {model: dutch | {"output_dir": tmp_path / model} for model in (DEFAULT_ENCODER, MULTILINGUAL_ENCODER)}
    runs[MULTILINGUAL_ENCODER]["train_file"] = write_tagged(tmp_path / "other.csv", DUTCH)
    if is_job:
        monkeypatch.setenv(JOB_KIND, "command")
        runs = {model: run | {"checkpoint_dir": tmp_path / "shared"} for model, run in runs.items()}
    stop_as_released(runs[DEFAULT_ENCODER])
    stop_at_step_2(runs[MULTILINGUAL_ENCODER])
    monkeypatch.setattr("ner_trainer.tasks.tokenizer_fit.MAX_SHATTERED", 1 if is_job else 0.25)  # a later release's
    for model, run in runs.items():
        if is_job:
            shutil.rmtree(run["output_dir"])
        assert train_with(run).metrics["train"]["resumed_from_step"] == 2
        assert model_of(run["output_dir"]) == model


def test_all_folds_have_one_model_and_one_commit(multilingual, dutch, move, caplog):
    with at_step(1, partial(move, MULTILINGUAL_ENCODER)):
        crossval(TrainConfig(**dutch), folds=2)
    first, second = (identity_of(dutch["output_dir"] / f"fold-{number}")["commits"] for number in (1, 2))
    assert first == second == {MULTILINGUAL_ENCODER: f"{1:040x}"}
    assert caplog.text.count("so the text is not English") == 1


def test_a_plan_is_of_the_model_that_would_train(multilingual, dutch, capsys):
    assert main(["plan", *flags(dutch | {"vm_size": "Standard_NC4as_T4_v3"})]) == 0
    assert MULTILINGUAL_ENCODER in capsys.readouterr().out


def use_own_cache(url, home):
    point_at(url, home / str(own_rank()))


@pytest.mark.distributed
def test_all_ranks_take_the_model_that_rank_0_chose(hub, multilingual, dutch, tmp_path):
    train_on(2, dutch, partial(use_own_cache, hub.url, tmp_path))
    assert identity_of(dutch["output_dir"])["commits"] == {MULTILINGUAL_ENCODER: hub.repos[MULTILINGUAL_ENCODER].sha}


def test_a_job_states_the_default_model_only_if_its_user_did(dutch, tmp_path):
    job = dutch | {"vm_size": "Standard_NC4as_T4_v3", "skip_checks": True, "output_dir": None}
    for name, more in {"default": {}, "stated": {"model_name_or_path": DEFAULT_ENCODER}}.items():
        assert main(["azure", "job", *flags(job | more | {"out": tmp_path / name})]) == 0
        assert ("--model_name_or_path" in (tmp_path / name / "job.yml").read_text()) == bool(more)
