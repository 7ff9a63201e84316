import json
import shutil
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ner_trainer import InputError, TrainConfig, crossval, train
from ner_trainer.cli import main
from ner_trainer.commands.evaluate import LabelQuality, score_qualities
from ner_trainer.data.corpus import load_corpus
from ner_trainer.data.records import ReadOptions
from ner_trainer.data.spans import Span
from tests.serving.support import files_of
from tests.support.commands import flags
from tests.support.ranks import outcomes_on
from tests.support.sample import planted_records, write_json_lines

RECORDS, WRONG = planted_records()


def read_audit(config):
    return list(map(json.loads, Path(config.output_dir, "audit.jsonl").read_text().splitlines()))


@pytest.fixture(scope="module")
def converged(tiny_model, tmp_path_factory):
    """Three folds that are trained long enough to find the planted errors: their config and metrics."""
    folder = tmp_path_factory.mktemp("crossval")
    config = TrainConfig(
        output_dir=folder / "cv",
        train_file=write_json_lines(folder / "planted.jsonl", RECORDS),
        model_name_or_path=tiny_model(),
        num_train_epochs=8,
        learning_rate=1e-2,
        dropout=0,
        mixed_precision="no",
        use_cpu=True,
    )
    return config, crossval(config, folds=3)


@pytest.fixture(scope="module")
def finished(tiny_model, train_file, tmp_path_factory):
    """Two folds of a few steps each: their config and metrics."""
    config = TrainConfig(
        output_dir=tmp_path_factory.mktemp("crossval") / "cv",
        train_file=train_file,
        model_name_or_path=tiny_model(),
        holdout_fraction=0,
        batch_size=16,
        num_train_epochs=2,
        optim="sgd",
        learning_rate=0.5,
        dropout=0,
        mixed_precision="no",
        use_cpu=True,
    )
    return config, crossval(config, folds=2)


@pytest.fixture
def copied(finished, tmp_path):
    """The config of a copy of `finished`, which a test may change."""
    return replace(finished[0], output_dir=shutil.copytree(finished[0].output_dir, tmp_path / "cv"))


@pytest.mark.slow
def test_every_sentence_is_scored_once_out_of_fold(converged):
    config, metrics = converged
    assert metrics == json.loads(Path(config.output_dir, "metrics.json").read_text())
    by_fold = [fold["f1"] for fold in metrics["folds"]]
    assert (metrics["f1_mean"], metrics["f1_std"]) == (statistics.fmean(by_fold), statistics.stdev(by_fold))
    pooled, entities = metrics["pooled"], sum(tag[0] == "B" for record in RECORDS for tag in record["ner_tags"])
    assert pooled["support"] == entities == sum(fold["support"] for fold in metrics["folds"])
    assert pooled["recall"] * entities == pytest.approx(sum(f["recall"] * f["support"] for f in metrics["folds"]))
    assert 0.5 < pooled["f1_interval"][0] < pooled["f1"] < pooled["f1_interval"][1] < 1


@pytest.mark.slow
def test_the_audit_has_every_record_and_planted_errors_near_its_top(converged):
    findings = read_audit(converged[0])
    assert sorted((f["line"], f["id"]) for f in findings) == [(n, r["id"]) for n, r in enumerate(RECORDS, 1)]
    assert len(WRONG & {finding["id"] for finding in findings[: len(findings) // 10]}) >= len(WRONG) / 2


def test_finished_folds_are_skipped(finished, copied):
    config, metrics = finished
    written = (weights := Path(copied.output_dir, "fold-1/model/model.safetensors")).stat().st_mtime_ns
    shutil.rmtree(Path(copied.output_dir, "fold-2"))
    assert (crossval(copied, folds=2), read_audit(copied)) == (metrics, read_audit(config))
    assert weights.stat().st_mtime_ns == written


def _two_folds(config):
    return crossval(config, folds=2)


@pytest.mark.distributed
def test_two_ranks_give_what_one_does(finished, tmp_path):
    config, metrics = finished
    shared = replace(config, output_dir=tmp_path / "two", checkpoint_dir=tmp_path / "mount")
    assert outcomes_on(2, _two_folds, shared) == [metrics, metrics]
    assert json.loads((tmp_path / "two" / "fold-2" / "metrics.json").read_text())["train"]["world_size"] == 2
    assert not list(tmp_path.glob("two/*/splits"))
    assert sorted(path.name for path in (tmp_path / "mount").iterdir()) == ["fold-1", "fold-2"]
    doubts = [json.loads(line)["doubt"] for line in (tmp_path / "two" / "audit.jsonl").read_text().splitlines()]
    assert doubts == pytest.approx([finding["doubt"] for finding in read_audit(config)], abs=1e-4)


@pytest.mark.slow
def test_the_command_shows_the_folds_and_takes_a_span_head(options, capfd):
    assert main(["crossval", *flags(options), "--folds", "2", "--head", "spans"]) == 0
    rows = [line.split()[0] for line in capfd.readouterr().out.splitlines() if line.strip()]
    assert {"1", "2", "mean", "std", "pooled", "all"} <= set(rows)
    assert len((options["output_dir"] / "audit.jsonl").read_text().splitlines()) == 33


@pytest.mark.slow
def test_pairs_in_a_frame_get_the_mean_of_their_own_scores(options):
    texts = [" ".join(record["tokens"]) for record in RECORDS[:31]]
    frame = pd.DataFrame({"sentence1": texts[:-1], "sentence2": texts[1:], "score": [n % 6 for n in range(30)]})
    config = TrainConfig(**options | {"task": "pairs", "train_file": None, "optim": "sgd", "learning_rate": 0.5})
    metrics = crossval(config, folds=2, train_dataset=frame)
    assert metrics["spearman_mean"] == statistics.fmean(fold["spearman"] for fold in metrics["folds"])
    assert not Path(config.output_dir, "audit.jsonl").exists()


def test_what_a_folder_holds_is_not_replaced_unasked(copied):
    with pytest.raises(InputError, match="2 folds, not 3"):
        crossval(copied, folds=3)
    with pytest.raises(InputError, match="its --seed is 42, not 1"):
        crossval(replace(copied, seed=1), folds=2)
    with pytest.raises(InputError, match="cross-validation"):
        train(copied)
    with pytest.raises(InputError, match="holds a run of `train`"):
        crossval(replace(copied, output_dir=Path(copied.output_dir, "fold-1"), overwrite_output_dir=True), folds=2)


@pytest.mark.slow
def test_overwriting_replaces_the_folds_but_not_an_edited_audit(copied):
    assert len(crossval(replace(copied, overwrite_output_dir=True), folds=3)["folds"]) == 3
    Path(copied.output_dir, "audit.jsonl").write_text("my notes\n")
    with pytest.raises(InputError, match=r"audit\.jsonl is not from this cross-validation, or has changed"):
        crossval(replace(copied, overwrite_output_dir=True), folds=3)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--folds", "1"], "--folds cannot be 1"),
        (["--folds", "40"], "Pass fewer --folds"),
        (["--test_file", "test.csv"], "Drop --test_file"),
        (["--push_to_hub"], "Drop --push_to_hub"),
    ],
)
def test_options_that_cannot_work_are_refused_before_anything_is_written(options, more, message, capfd):
    assert main(["crossval", *flags(options), *more]) == 2
    assert message in capfd.readouterr().err
    assert not options["output_dir"].exists()


@pytest.mark.parametrize("obstacle", ["an edited file", "its model", "its audit"])
def test_overwriting_refuses_before_it_deletes_anything(copied, obstacle):
    folder = Path(copied.output_dir)
    if obstacle == "an edited file":
        (folder / "fold-2/metrics.json").write_text("mine")
    changes = {
        "an edited file": {},
        "its model": {"model_name_or_path": folder / "fold-2/model"},
        "its audit": {"train_file": folder / "audit.jsonl"},
    }[obstacle]
    before = files_of(folder)
    with pytest.raises(InputError, match=r"would delete|have changed since"):
        crossval(replace(copied, overwrite_output_dir=True, **changes), folds=2)
    assert files_of(folder) == before


def test_a_pooled_entity_overlaps_one_in_the_next_sentence_of_its_text(tmp_path):
    record = {"text": "We left. Ada came.\n" + "It rained. " * 50, "label": [[9, 12, "PER"]]}
    corpus = load_corpus(write_json_lines(tmp_path / "long.jsonl", [record]), ReadOptions())
    first = LabelQuality(0, {Span(3, 12, "PER"): ("left. Ada", 1, 1)})
    scores = score_qualities(corpus, [first] + [LabelQuality(0, {})] * 51, np.ones(52, bool))
    assert (len(corpus), scores["f1"], scores["overlap"]["f1"]) == (52, 0, 1)
