import json
import shutil
from functools import partial

import pytest
from safetensors.torch import load_file, save_file

from ner_trainer import InputError, read_corpus, train
from ner_trainer.data.corpus import content_hash
from ner_trainer.errors import TrainingError
from ner_trainer.provisional import parse_options
from tests.support.faults import before_each_step
from tests.support.ranks import train_on
from tests.support.sample import SAMPLE
from tests.support.weights import PLAIN_SGD, distance


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def test_a_finished_run_is_reported_and_left_alone(options, tmp_path):
    first = train_on(1, options)
    before = snapshot(options["output_dir"])
    moved = {
        "train_file": shutil.copy(options["train_file"], tmp_path / "moved.csv"),
        "model_name_or_path": shutil.copytree(options["model_name_or_path"], tmp_path / "moved"),
    }
    assert train_on(1, options | moved | {"max_tokens": 64, "mixed_precision": "bf16"}) == first
    assert snapshot(options["output_dir"]) == before


def test_another_run_is_refused_by_name_until_overwriting_is_asked_for(options, tiny_model, tmp_path):
    first = shutil.copytree(train_on(1, options).model_dir, tmp_path / "first")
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


def plant(path, content="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("record", [None, "[1, 2]", "not JSON", '{"identity": "mine"}', ""])
@pytest.mark.parametrize("name", ["config.yaml", "metrics.json", "report.html", "model/config.json", "model"])
def test_somebody_elses_files_are_not_overwritten(options, name, record, overwrite):
    plant(options["output_dir"] / name)
    if record is not None:
        plant(options["output_dir"] / "run.json", record)
    before = snapshot(options["output_dir"])
    with pytest.raises(InputError, match="not from a run of ner_trainer"):
        train_on(1, options | {"overwrite_output_dir": overwrite})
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


def test_a_record_cannot_name_a_file_outside_its_folder(options, tmp_path):
    train_on(1, options)
    plant(tmp_path / "thesis.txt")
    record = json.loads((path := options["output_dir"] / "run.json").read_text())
    record["files"] |= {"../thesis.txt": "", str(tmp_path / "thesis.txt"): ""}
    path.write_text(json.dumps(record))
    train_on(1, options | {"overwrite_output_dir": True})
    assert (tmp_path / "thesis.txt").read_text() == "mine"


@pytest.mark.parametrize("checkpoints", ["kept", "deleted"])
def test_an_empty_record_vouches_for_no_scores(options, checkpoints):
    train_on(1, options)
    (options["output_dir"] / "run.json").write_text("")
    if checkpoints == "deleted":
        shutil.rmtree(options["output_dir"] / "checkpoints")
    new_data = options | {"train_file": SAMPLE / "test.csv"}
    with pytest.raises(InputError, match="its train data differs" if checkpoints == "kept" else "run.json is damaged"):
        train_on(1, new_data)
    assert train_on(1, new_data | {"overwrite_output_dir": True}).metrics["train"]["steps"] == 10


@pytest.mark.parametrize("left", [0, 100])
@pytest.mark.parametrize("listed", [True, False], ids=["listed", "as the first release"])
@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_finished_model_that_has_lost_a_file_is_made_again(options, name, listed, left):
    path = train_on(1, options).model_dir / name
    content = path.read_bytes()
    path.write_bytes(content[:left]) if left else path.unlink()
    if not listed:
        record = json.loads((options["output_dir"] / "run.json").read_text())
        del record["files"]
        plant(options["output_dir"] / "run.json", json.dumps(record))
    assert train_on(1, options).metrics["train"]["resumed_from_step"] == 6
    assert path.read_bytes() == content


@pytest.mark.parametrize("name", ["model/model.safetensors", "model/added_tokens.json", "metrics.json"])
def test_what_somebody_has_changed_is_theirs_and_gets_no_old_scores(options, name):
    first, out = train_on(1, options), options["output_dir"]
    plant(first.model_dir / "README.md")
    assert train_on(1, options) == first
    shutil.copy(options["model_name_or_path"] + "/model.safetensors", out / name)
    before = snapshot(out)
    for overwrite in (False, True):
        with pytest.raises(InputError, match="or have changed since") as refusal:
            train_on(1, options | {"overwrite_output_dir": overwrite})
        assert all(str(out / changed) in str(refusal.value) for changed in (name, "model/README.md"))
    assert snapshot(out) == before
    for changed in (name, "model/README.md"):
        (out / changed).unlink()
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


def test_a_run_from_before_an_option_ran_as_its_default(options):
    first = train_on(1, options)
    for path in (options["output_dir"] / "run.json", *options["output_dir"].glob("checkpoints/*/state.json")):
        record = json.loads(path.read_text())
        del record["identity"]["head_lr_multiplier"]
        path.write_text(json.dumps(record))
    assert train_on(1, options) == first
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
