"""Whose files an output folder holds, and which run may use it. Most rules are tested on a copy of one finished run."""

import json
import shutil
from functools import partial

import pytest
from safetensors.torch import load_file, save_file

from ner_trainer import InputError, TrainConfig, read_corpus, train
from ner_trainer.data.corpus import content_hash
from ner_trainer.engine.run_dir import OutputDir, RunRecord
from ner_trainer.errors import TrainingError
from ner_trainer.provisional import parse_options
from ner_trainer.storage import UNKNOWN_HASH, sha256_of
from tests.support.faults import before_each_step
from tests.support.ranks import train_on
from tests.support.sample import SAMPLE
from tests.support.weights import PLAIN_SGD, distance


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def plant(path, content="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    return tmp_path_factory.mktemp("finished") / "out"


@pytest.fixture
def finished(options, first_run):
    """The output folder of `options`, with that run finished in it. It is trained once, and then copied."""
    if not first_run.exists():
        train_on(1, options | {"output_dir": first_run})
    return shutil.copytree(first_run, options["output_dir"])


def saved(path):
    return json.loads(path.read_text())


def output_dir(options, **changes):
    return OutputDir(TrainConfig(**options | changes))


def check(output, identity):
    """Make the checks with which a run begins."""
    output.check_resumable(identity)
    output.check_writable()


def as_version_1(folder, *, with_files):
    record = saved(folder / "run.json") | {"format_version": 1}
    if not with_files:
        del record["files"]
    plant(folder / "run.json", json.dumps(record))


def test_a_record_is_written_as_version_2_with_the_hash_of_each_file(tmp_path):
    record = RunRecord(tmp_path)
    assert not record.exists
    record.begin({"folds": 2})
    record.write({"metrics.json": b"{}"})
    files = {"metrics.json": sha256_of(b"{}")}
    assert saved(tmp_path / "run.json") == {"format_version": 2, "identity": {"folds": 2}, "files": files}
    record = RunRecord(tmp_path)
    assert (record.exists, record.identity, record.files) == (True, {"folds": 2}, files)
    assert not record.model_is_unlisted


def test_a_record_of_version_1_with_files_keeps_their_hashes(finished):
    written = saved(finished / "run.json")
    as_version_1(finished, with_files=True)
    plant(finished / "model/README.md", (finished / "model/README.md").read_text() + "An edit.")
    record = RunRecord(finished)
    assert (record.identity, record.files, record.model_is_unlisted) == (
        written["identity"],
        written["files"],
        False,
    )
    assert record.untracked(record.files) == ["model/README.md"]
    assert saved(finished / "run.json")["format_version"] == 1  # reading changes nothing
    record.write({})
    assert saved(finished / "run.json") == written


def test_a_record_of_version_1_without_files_recognises_them_by_name_and_signature(finished):
    written = saved(finished / "run.json")
    as_version_1(finished, with_files=False)
    for name in ("report.html", "model/net.py"):
        plant(finished / name)
    expected = dict.fromkeys(written["files"].keys() - {"report.html"}, UNKNOWN_HASH)
    record = RunRecord(finished)
    assert (record.identity, record.files, record.model_is_unlisted) == (written["identity"], expected, True)
    assert record.untracked([*written["files"], "model/net.py"]) == ["report.html", "model/net.py"]
    record.write({})
    assert saved(finished / "run.json") == written | {"files": expected, "model_is_unlisted": True}


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_record_of_a_newer_version_is_refused_and_left_alone(options, finished, overwrite):
    written = saved(finished / "run.json")
    plant(finished / "run.json", json.dumps(written | {"format_version": 3}))
    before = snapshot(finished)
    for read in (partial(RunRecord, finished), partial(train_on, 1, options | {"overwrite_output_dir": overwrite})):
        with pytest.raises(InputError, match=r"run\.json has format version 3.*Upgrade"):
            read()
    assert snapshot(finished) == before


def test_a_finished_run_is_reported_and_left_alone(options, finished, tmp_path):
    before = snapshot(finished)
    moved = {
        "train_file": shutil.copy(options["train_file"], tmp_path / "moved.csv"),
        "model_name_or_path": shutil.copytree(options["model_name_or_path"], tmp_path / "moved"),
    }
    again = train_on(1, options | moved | {"max_tokens": 64, "mixed_precision": "bf16"})
    assert (again.model_dir, again.metrics) == (finished / "model", saved(finished / "metrics.json"))
    assert snapshot(finished) == before


def test_another_run_is_refused_by_name_until_overwriting_is_asked_for(options, finished, tiny_model, tmp_path):
    first = shutil.copytree(finished / "model", tmp_path / "first")
    before = snapshot(options["output_dir"])
    for change, cause in [
        ({"learning_rate": 0.5}, "its --learning_rate is 0.01, not 0.5"),
        ({"train_file": SAMPLE / "test.csv"}, "its train data differs"),
        ({"test_file": SAMPLE / "test.csv"}, "its test data differs"),
        ({"model_name_or_path": tiny_model("roberta")}, "its --model_name_or_path"),
        ({"model_name_or_path": tmp_path / "absent", "overwrite_output_dir": True}, "does not exist"),
        ({"model_name_or_path": options["output_dir"] / "model", "overwrite_output_dir": True}, "would delete"),
    ]:
        with pytest.raises(InputError, match=cause):
            train_on(1, options | change)
    assert snapshot(options["output_dir"]) == before
    (options["output_dir"] / "notes.txt").write_text("mine")
    second = train_on(1, options | {"seed": 1, "overwrite_output_dir": True})
    assert second.metrics["train"]["resumed_from_step"] == 0
    assert distance(first, second.model_dir) > 0
    assert (options["output_dir"] / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("record", [None, "[1, 2]", "not JSON", '{"identity": "mine"}', ""])
@pytest.mark.parametrize("name", ["config.yaml", "metrics.json", "report.html", "model/config.json", "model"])
def test_files_that_no_run_wrote_are_refused_and_left_alone(options, name, record, overwrite):
    plant(options["output_dir"] / name)
    if record is not None:
        plant(options["output_dir"] / "run.json", record)
    before = snapshot(options["output_dir"])
    with pytest.raises(InputError, match="not from a run of ner_trainer"):
        check(output_dir(options, overwrite_output_dir=overwrite), {})
    assert snapshot(options["output_dir"]) == before


def test_overwriting_and_pruning_delete_only_what_a_run_wrote(options):
    out = options["output_dir"]
    others = [out / "checkpoints" / name / "state.json" for name in ("step-00001000", "step-00000006")]
    for path in others:
        plant(path)
    train_on(1, options)
    others += [out / "model/net.py", out / "checkpoints/step-000000006/notes.txt"]
    for path in others[2:]:
        plant(path)
    data = shutil.copy(options["train_file"], out / "model/sentences.csv")
    result = train_on(1, options | {"train_file": out / "mod*/*.csv", "overwrite_output_dir": True, "seed": 1})
    assert result.metrics["train"]["resumed_from_step"] == 0
    assert [path.read_text() for path in others] == ["mine"] * 4
    assert data.read_bytes() == options["train_file"].read_bytes()


def test_a_record_cannot_name_a_file_outside_its_folder(options, finished, tmp_path):
    plant(tmp_path / "thesis.txt")
    record = saved(finished / "run.json")
    record["files"] |= {"../thesis.txt": "", str(tmp_path / "thesis.txt"): ""}
    plant(finished / "run.json", json.dumps(record))
    output_dir(options, overwrite_output_dir=True).acquire(record["identity"])
    assert not (finished / "model").exists()
    assert (tmp_path / "thesis.txt").read_text() == "mine"


@pytest.mark.parametrize("checkpoints", ["kept", "deleted"])
def test_an_empty_record_does_not_pass_old_scores_off_as_another_runs(options, finished, checkpoints):
    (options["output_dir"] / "run.json").write_text("")
    if checkpoints == "deleted":
        shutil.rmtree(options["output_dir"] / "checkpoints")
    new_data = options | {"train_file": SAMPLE / "test.csv"}
    with pytest.raises(InputError, match="its train data differs" if checkpoints == "kept" else "run.json is damaged"):
        train_on(1, new_data)
    assert train_on(1, new_data | {"overwrite_output_dir": True}).metrics["train"]["steps"] == 10


def lose(path, bytes_left):
    path.write_bytes(path.read_bytes()[:bytes_left]) if bytes_left else path.unlink()


@pytest.mark.parametrize("bytes_left", [0, 100])
@pytest.mark.parametrize("with_files", [True, False])
@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_run_whose_model_has_lost_a_file_is_unfinished_and_may_resume(
    options, finished, name, with_files, bytes_left
):
    as_version_1(finished, with_files=with_files)
    assert output_dir(options).finished_metrics() == saved(finished / "metrics.json")
    lose(finished / "model" / name, bytes_left)
    assert output_dir(options).finished_metrics() is None
    check(output_dir(options), saved(finished / "run.json")["identity"])


@pytest.mark.parametrize(
    ("name", "version", "bytes_left"),
    [("model.safetensors", 2, 100), ("tokenizer.json", 1, 100), ("tokenizer.json", 2, 0)],
)
def test_a_lost_file_is_made_again_without_training(options, finished, name, version, bytes_left):
    content = (path := finished / "model" / name).read_bytes()
    if version == 1:
        as_version_1(finished, with_files=False)
    lose(path, bytes_left)
    assert train_on(1, options).metrics["train"]["resumed_from_step"] == 6
    assert path.read_bytes() == content


@pytest.mark.parametrize("name", ["model/model.safetensors", "model/added_tokens.json", "metrics.json"])
def test_an_edited_file_is_left_alone_and_gets_no_old_scores(options, finished, name):
    plant(finished / "model/README.md")
    assert output_dir(options).finished_metrics() == saved(finished / "metrics.json")
    shutil.copy(options["model_name_or_path"] + "/model.safetensors", finished / name)
    before = snapshot(finished)
    for overwrite in (False, True):
        with pytest.raises(InputError, match="or have changed since") as refusal:
            train_on(1, options | {"overwrite_output_dir": overwrite})
        assert all(str(finished / changed) in str(refusal.value) for changed in (name, "model/README.md"))
    assert snapshot(finished) == before
    for changed in (name, "model/README.md"):
        (finished / changed).unlink()
    assert distance(train_on(1, options).model_dir, options["model_name_or_path"]) > 0


def swap_weights(base):
    weights = {name: tensor + 1 for name, tensor in load_file(base / "model.safetensors").items()}

    def swap(loop):
        (base / "model.safetensors").unlink()
        save_file(weights, base / "model.safetensors", {"format": "pt"})

    before_each_step(swap)


def test_adapters_are_never_merged_into_another_base(options, tmp_path):
    base = shutil.copytree(options["model_name_or_path"], tmp_path / "base")
    with pytest.raises(TrainingError, match="has changed during this run"):
        train_on(1, options | {"model_name_or_path": base, "lora_rank": 4}, partial(swap_weights, base))


def test_a_base_model_is_known_by_all_its_bytes(options, tiny_model, tmp_path):
    base = shutil.copytree(tiny_model(intermediate_size=4096), tmp_path / "base")
    options |= {"model_name_or_path": base, "max_train_steps": 1}
    train_on(1, options)
    weights = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
    weights["bert.embeddings.LayerNorm.bias"] += 1  # two MiB from the end
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match="its --model_name_or_path held other files"):
        train_on(1, options)


def test_a_run_from_before_an_option_ran_as_its_default(options, finished):
    metrics = saved(finished / "metrics.json")
    for path in (options["output_dir"] / "run.json", *options["output_dir"].glob("checkpoints/*/state.json")):
        record = json.loads(path.read_text())
        del record["identity"]["head_lr_multiplier"]
        path.write_text(json.dumps(record))
    assert train_on(1, options).metrics == metrics
    with pytest.raises(InputError, match=r"its --head_lr_multiplier is 1\.0, not 5\.0"):
        train_on(1, options | {"head_lr_multiplier": 5})


def test_a_run_that_saved_nothing_does_not_block_its_folder(options):
    with pytest.raises(TrainingError):
        train_on(1, options | PLAIN_SGD | {"learning_rate": 1e30})
    assert train_on(1, options).metrics["train"]["steps"] == 6


def test_a_folder_that_cannot_be_made_is_refused(options):
    with pytest.raises(InputError, match="another --output_dir"):
        train_on(1, options | {"output_dir": options["train_file"] / "out"})
    options["output_dir"].symlink_to("purged")
    with pytest.raises(InputError, match="another --output_dir"):
        train_on(1, options)


def test_the_saved_options_repeat_the_run_from_any_folder(options, tmp_path, monkeypatch):
    monkeypatch.chdir(options["train_file"].parent)
    first = train_on(1, options | {"train_file": "trai*.csv", "checkpoint_dir": tmp_path / "mount"})
    monkeypatch.chdir(tmp_path)
    again = train(parse_options(["--config", "out/config.yaml", "--output_dir", "again"]))
    assert again.metrics["train"]["resumed_from_step"] == 0
    assert distance(first.model_dir, again.model_dir) == 0


def test_the_card_has_the_data_the_labels_the_settings_and_the_scores(options):
    result = train_on(1, options | {"test_file": SAMPLE / "test.csv"})
    card = (result.model_dir / "README.md").read_text()
    assert f"| train | 33 | {content_hash(read_corpus(options['train_file']))} |" in card
    assert all(part in card for part in ("`B-PER`", "| learning_rate | `0.01` |", "Tagger.from_pretrained"))
    assert f"{result.metrics['test']['f1']:.4f} | {result.metrics['test']['support']} |" in card
    assert str(options["train_file"].parent) not in card


def test_a_users_folder_named_model_is_written_to_only_under_overwrite(options):
    plant(options["output_dir"] / "model" / "notes.txt")
    with pytest.raises(InputError, match=r"notes\.txt is not from a run of ner_trainer"):
        output_dir(options).check_writable()
    output_dir(options, overwrite_output_dir=True).check_writable()
