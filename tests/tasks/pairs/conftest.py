import pytest

from ner_trainer import TrainConfig, read_corpus
from ner_trainer.tasks.pairs.task import PairsTask
from tests.support.pairs import sample_pairs, write_pairs


@pytest.fixture
def scored():
    return False


@pytest.fixture
def pairs(scored):
    """33, so that batches of 16 end each epoch with a single one."""
    return sample_pairs(33, scored)


@pytest.fixture
def options(options, tiny_model, pairs, tmp_path):
    train_file = write_pairs(tmp_path / "pairs.csv", pairs)
    return options | {"task": "pairs", "train_file": train_file, "model_name_or_path": tiny_model(head=False)}


@pytest.fixture
def build_task():
    """A function from a run's options to its task, for the rules that need no training."""

    def build(options, **reading):
        return PairsTask(TrainConfig(**options), {"train": read_corpus(options["train_file"], task="pairs", **reading)})

    return build
