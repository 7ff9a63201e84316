"""I-BERT learns the range of its activations in buffers, as a batch norm learns its statistics."""

from functools import partial

import pytest
import transformers

from tests.support.faults import signal_at_step
from tests.support.models import family_parts
from tests.support.ranks import outcomes_on, train_on, train_with
from tests.support.weights import distance, weights_of

RANGE = "ibert.embeddings.output_activation.x_max"


@pytest.fixture
def options(options, tmp_path):
    tokenizer, shape = family_parts("roberta")
    config = transformers.IBertConfig(vocab_size=len(tokenizer), quant_mode=True, **shape)
    for part in (tokenizer, transformers.IBertModel(config)):
        part.save_pretrained(tmp_path / "ibert")
    return options | {"model_name_or_path": tmp_path / "ibert", "checkpointing_steps": 2, "packing": False}


@pytest.mark.parametrize(("world_size", "sharding"), [(1, "none"), (2, "none"), (2, "optimizer"), (2, "fsdp")])
def test_buffers_are_resumed_and_published(options, tmp_path, world_size, sharding):
    options |= {"sharding": sharding}
    unbroken = train_on(world_size, options | {"output_dir": tmp_path / "unbroken"})
    assert weights_of(unbroken.model_dir)[RANGE] > 1
    outcomes_on(world_size, train_with, options, partial(signal_at_step, 3))
    assert distance(train_on(world_size, options).model_dir, unbroken.model_dir) == 0
