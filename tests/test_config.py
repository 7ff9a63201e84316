import copy
import pickle
import re
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import yaml

from ner_trainer import InputError, TrainConfig
from ner_trainer.config import global_batch_size


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"batch_size": 0}, "--batch_size cannot be 0. It must be at least 1."),
        ({"batch_size": 1.5}, "--batch_size cannot be 1.5. It takes a whole number."),
        ({"batch_size": True}, "--batch_size cannot be True"),
        ({"learning_rate": 0}, "must be above 0"),
        ({"learning_rate": float("nan")}, "--learning_rate cannot be nan"),
        ({"weight_decay": None}, "--weight_decay cannot be None"),
        ({"dropout": 1}, "must be below 1"),
        ({"optim": "adam"}, "It takes adamw or sgd."),
        ({"max_tokens": "many"}, "It takes a whole number or auto."),
        ({"output_dir": ""}, "--output_dir is empty"),
        ({"train_file": "a", "dataset_name": "b"}, "Pass one of them"),
        ({"batch_size": 8, "gradient_accumulation_steps": 2}, "or drop --batch_size"),
        ({"push_to_hub": True, "hub_model_id": "a/b/c"}, "cannot be named 'a/b/c'. Pass --hub_model_id"),
        ({"push_to_hub": True, "output_dir": "runs/my run"}, "cannot be named 'my run', after --output_dir"),
    ],
)
def test_bad_values_are_refused_by_name(given, message):
    with pytest.raises(InputError, match=re.escape(message)):
        TrainConfig(**given)


def test_paths_and_numpy_numbers_become_plain_values():
    config = TrainConfig(train_file=Path("a.csv"), seed=np.int64(3), learning_rate=np.float32(0.5))
    assert [(value, type(value)) for value in (config.train_file, config.seed, config.learning_rate)] == [
        ("a.csv", str),
        (3, int),
        (0.5, float),
    ]


def test_only_per_device_options_multiply_with_the_world_size():
    assert global_batch_size(TrainConfig(), 4) == 32
    assert global_batch_size(TrainConfig(batch_size=10), 4) == 10
    assert global_batch_size(TrainConfig(per_device_train_batch_size=3, gradient_accumulation_steps=2), 4) == 24


def test_only_a_pickle_takes_the_active_mlflow_run_along(monkeypatch):
    monkeypatch.setattr("ner_trainer.config.active_mlflow_run", lambda: "parent")
    config = TrainConfig()
    assert pickle.loads(pickle.dumps(config)).mlflow_run_id == "parent"
    assert copy.copy(config).mlflow_run_id is copy.deepcopy(config).mlflow_run_id is None


def test_the_default_model_stays_distinct_from_the_same_name_stated():
    default = TrainConfig()
    for config in (default, TrainConfig(model_name_or_path="FacebookAI/roberta-base")):
        copies = [config, replace(config, seed=1), pickle.loads(pickle.dumps(config)), copy.deepcopy(config)]
        assert [found.states_model for found in copies] == [config is not default] * 4
    assert replace(default, task="text2text").model_name_or_path == "google/flan-t5-base"
    assert "model_name_or_path: FacebookAI/roberta-base\n" in yaml.safe_dump(asdict(default))
