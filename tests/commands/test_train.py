"""`train` as a library."""

import json
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import datasets
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from transformers import AutoModel, AutoTokenizer, pipeline

import ner_trainer
from ner_trainer import InputError, Tagger, TrainConfig, read_corpus, train
from ner_trainer.cli import COMMANDS
from ner_trainer.data.splits import load_splits
from ner_trainer.engine.model import build_trainable
from ner_trainer.tasks.ner.task import NerTask
from tests.support.models import FAMILIES
from tests.support.ranks import train_on
from tests.support.sample import LABELS, read_csv, write_csv
from tests.support.weights import TOLERANCE, distance, weights_of


def test_the_public_names_exist_and_importing_loads_no_torch():
    assert ner_trainer.__all__ == [
        "Embedder",
        "InputError",
        "NerTrainerError",
        "PresidioRecognizer",
        "Tagger",
        "TrainConfig",
        "TrainProgress",
        "TrainResult",
        "audit",
        "azure_endpoint",
        "azure_follow",
        "azure_job",
        "azure_rehearse",
        "azure_submit",
        "check",
        "compare",
        "convert",
        "crossval",
        "doctor",
        "encode",
        "evaluate",
        "export",
        "plan",
        "predict",
        "read_corpus",
        "redact",
        "review",
        "sample",
        "score",
        "suggest",
        "train",
    ]
    assert all(getattr(ner_trainer, name).__name__ == name for name in ner_trainer.__all__)
    assert set(COMMANDS) - set(ner_trainer.__all__) == {"azure"}  # whose commands are azure_job and so on
    script = "import sys; from ner_trainer import TrainConfig, read_corpus; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=pytest.mark.floors if name == "bert" else pytest.mark.slow) for name in FAMILIES],
)
def test_every_family_learns_and_loads_in_a_plain_pipeline(options, tiny_model, family, tmp_path):
    rows = [
        (f"{who} went to {where}".split(), ["B-PER", "O", "O", "B-LOC"])
        for who, where in [("Mara", "Quenby"), ("Noor", "Tavrida")]
    ]
    data = write_csv(tmp_path / "tiny.csv", rows * 4)
    options |= {"model_name_or_path": tiny_model(family, head=False), "train_file": data, "test_file": data}
    result = train_on(1, options | {"max_train_steps": 40, "batch_size": 8, "dropout": None})
    assert result.metrics["test"]["f1"] == 1
    found = pipeline("token-classification", str(result.model_dir), aggregation_strategy="first")("Mara went to Quenby")
    assert [(entity["entity_group"], entity["word"].strip()) for entity in found] == [
        ("PER", "Mara"),
        ("LOC", "Quenby"),
    ]
    assert [entity["text"] for entity in Tagger.from_pretrained(result.model_dir)("Mara went to Quenby")] == [
        "Mara",
        "Quenby",
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_dropout_0_reaches_every_rate(options, tiny_model, family):
    config = TrainConfig(**options | {"model_name_or_path": tiny_model(family)})
    model = build_trainable(NerTask(config, load_splits(config, {})), config).train()
    first, second = (model(input_ids=torch.arange(5, 45).view(2, 20)).logits for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=pytest.mark.slow if name in ("bert", "t5") else pytest.mark.exhaustive)
        for name in FAMILIES
    ],
)
def test_without_dropout_small_padded_micro_batches_give_the_same_weights(options, tiny_model, family, tmp_path):
    options |= {"model_name_or_path": tiny_model(family), "optim": "sgd", "learning_rate": 0.1, "max_train_steps": 2}
    whole = train_on(1, options)
    cut = train_on(1, options | {"max_tokens": 100, "packing": False, "output_dir": tmp_path / "cut"})
    assert distance(whole.model_dir, cut.model_dir) < TOLERANCE / 100


@pytest.mark.slow
def test_a_dataset_in_memory_trains_like_its_file(options, tmp_path):
    words, tags = zip(*read_csv(options["train_file"]), strict=True)
    dataset = datasets.Dataset.from_dict({"tokens": words, "ner_tags": tags})
    from_file = train(TrainConfig(**options))
    options |= {"train_file": None, "output_dir": tmp_path / "memory"}
    assert distance(train(TrainConfig(**options), train_dataset=dataset).model_dir, from_file.model_dir) == 0
    assert list(json.loads((from_file.model_dir / "config.json").read_text())["id2label"].values()) == LABELS


@pytest.mark.slow
def test_half_precision_weights_train_in_float32(options, tmp_path, tiny_model):
    AutoModel.from_pretrained(tiny_model(), dtype=torch.bfloat16).save_pretrained(tmp_path / "half")
    AutoTokenizer.from_pretrained(tiny_model()).save_pretrained(tmp_path / "half")
    result = train_on(1, options | {"model_name_or_path": tmp_path / "half"})
    assert {tensor.dtype for tensor in weights_of(result.model_dir).values()} == {torch.float32}


@pytest.mark.slow
def test_train_leaves_the_environment_signals_loggers_and_random_state_as_they_were(options, tmp_path):
    def surroundings():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        loggers = [(logger.level, list(logger.handlers)) for logger in (logging.root, logging.getLogger("ner_trainer"))]
        return dict(os.environ), handlers, loggers, torch.get_num_threads(), torch.get_rng_state().tolist()

    own = Accelerator(cpu=True, mixed_precision="bf16")
    try:
        before = surroundings()
        train_on(1, options)
        train_on(1, options | {"mixed_precision": "fp16", "output_dir": tmp_path / "again"})
        assert surroundings() == before
        assert own.mixed_precision == "bf16"
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.slow
def test_train_runs_off_the_main_thread(options):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(train_on, 1, options).result().metrics["train"]["steps"] == 6


def test_data_without_entities_is_refused(options, tmp_path):
    with pytest.raises(InputError, match="no entities"):
        train_on(1, options | {"train_file": write_csv(tmp_path / "o.csv", [(["It", "rained"], ["O", "O"])])})


def test_data_given_twice_is_refused(options):
    with pytest.raises(InputError, match="given twice"):
        train(TrainConfig(**options), train_dataset=read_corpus(options["train_file"]))
