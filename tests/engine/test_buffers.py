"""I-BERT learns the range of its activations in buffers, as a batch norm learns its statistics."""

from functools import partial

import pytest
import torch
import transformers

from ner_trainer.engine.model import set_buffer
from tests.support.faults import signal_at_step
from tests.support.models import family_parts
from tests.support.ranks import outcomes_on, train_on, train_with
from tests.support.weights import distance, weights_of

RANGE = "ibert.embeddings.output_activation.x_max"


@pytest.fixture
def options(options, tmp_path):
    tokenizer, shape = family_parts("roberta")
    config = transformers.IBertConfig(vocab_size=len(tokenizer), quant_mode=True, **shape | {"num_hidden_layers": 1})
    for part in (tokenizer, transformers.IBertModel(config)):
        part.save_pretrained(tmp_path / "ibert")
    short = {"batch_size": 4, "max_train_steps": 4, "checkpointing_steps": 2}
    return options | short | {"model_name_or_path": tmp_path / "ibert", "packing": False}


@pytest.mark.parametrize(
    ("world_size", "sharding"),
    [
        (1, "none"),
        pytest.param(2, "none", marks=pytest.mark.distributed),
        pytest.param(2, "optimizer", marks=pytest.mark.exhaustive),
        pytest.param(2, "fsdp", marks=pytest.mark.distributed),
    ],
)
def test_buffers_are_resumed_and_published(options, tmp_path, world_size, sharding):
    options |= {"sharding": sharding}
    unbroken = train_on(world_size, options | {"output_dir": tmp_path / "unbroken"})
    assert weights_of(unbroken.model_dir)[RANGE] > 1
    outcomes_on(world_size, train_with, options, partial(signal_at_step, 3))
    assert distance(train_on(world_size, options).model_dir, unbroken.model_dir) == 0


def test_a_buffer_stays_in_its_place_unless_its_shape_changes():
    norm = torch.nn.BatchNorm1d(2)
    address = norm.running_mean.data_ptr()
    set_buffer(norm, "running_mean", torch.ones(2))
    assert (norm.running_mean.data_ptr(), norm.running_mean.tolist()) == (address, [1, 1])
    set_buffer(norm, "running_mean", torch.ones(3))
    assert norm.running_mean.tolist() == [1, 1, 1]
