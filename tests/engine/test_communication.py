"""When the ranks exchange gradients, how much they send, and how long they wait."""

import time
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from ner_trainer import InputError
from ner_trainer.engine import run, step
from ner_trainer.engine.ddp import Replica
from ner_trainer.engine.step import GUARDED_STEPS
from ner_trainer.runtime import devices
from ner_trainer.runtime.batching import GlobalBatches
from ner_trainer.tasks.pairs.task import InBatchNegatives
from tests.support.faults import around_loss, before_each_step
from tests.support.pairs import reference_pair_weights, sample_pairs, write_pairs
from tests.support.ranks import Ranks, outcomes_on, own_rank, train_on, train_with
from tests.support.sample import SAMPLE
from tests.support.texts import write_texts
from tests.support.weights import PLAIN_SGD, assert_same_training, distance, reference_weights

pytestmark = pytest.mark.distributed


def count_flushes(options):
    flushes, flush = [], Replica.flush
    Replica.flush = lambda replica: flushes.append(flush(replica))
    train_with(options)
    return len(flushes)


def test_ranks_may_mix_the_usual_and_the_guarded_path(options):
    options |= PLAIN_SGD | {"num_train_epochs": 4, "max_tokens": 128}
    first, second = outcomes_on(2, count_flushes, options)
    assert GUARDED_STEPS <= first < second < 12  # rank 1 also has the empty shares
    assert_same_training(options["output_dir"] / "model", reference_weights(options), options["model_name_or_path"])


@pytest.mark.parametrize("change", [{}, {"pad_to_max_length": True, "max_length": 64}], ids=["packed", "constant"])
def test_nearly_every_step_overlaps(options, change):
    options |= change | {"train_file": SAMPLE / "train.csv", "num_train_epochs": None, "max_train_steps": 20}
    assert all(GUARDED_STEPS <= flushes <= GUARDED_STEPS + 1 for flushes in outcomes_on(2, count_flushes, options))


def test_nearly_every_contrastive_step_overlaps(options, tiny_model, tmp_path):
    pairs = sample_pairs(32, scored=False)
    options |= PLAIN_SGD | {"task": "pairs", "learning_rate": 0.005, "num_train_epochs": 4}
    options |= {"train_file": write_pairs(tmp_path / "pairs.csv", pairs), "model_name_or_path": tiny_model(head=False)}
    assert max(outcomes_on(2, count_flushes, options)) <= GUARDED_STEPS + 1
    expected = reference_pair_weights(options, pairs)
    assert_same_training(options["output_dir"] / "model", expected, options["model_name_or_path"])


def flushes_by_step(options):
    flushes, starts, flush = [], [], Replica.flush
    before_each_step(lambda loop: starts.append(len(flushes)))
    Replica.flush = lambda replica: flushes.append(flush(replica))
    train_with(options)
    return [end - start for start, end in pairwise([*starts, len(flushes)])]


@pytest.mark.parametrize("scored", [True, False])
def test_pairs_are_judged_by_the_rows_that_they_are_laid_out_in(options, tiny_model, tmp_path, scored):
    """All have 40 words, but those of the last step need rows nearly twice as long."""
    lopsided = GlobalBatches(16, 4, seed=42)[3]
    lengths = ((39, 1) if number in lopsided else (20, 20) for number in range(16))
    pairs = [("the " * one, "in " * other, *[one / 40] * scored) for one, other in lengths]
    options |= {"task": "pairs", "batch_size": 4, "num_train_epochs": 1, "packing": False, "seed": 42}
    file = write_texts(tmp_path / "pairs.csv", pairs, ("sentence1", "sentence2", "score")[: 2 + scored])
    options |= {"train_file": file, "model_name_or_path": tiny_model(head=False)}
    assert outcomes_on(2, flushes_by_step, options) == [[1, 1, 0, 1]] * 2


def test_compression_only_rounds_the_gradients(options):
    options |= PLAIN_SGD
    result = train_on(2, options | {"ddp_comm_hook": "fp16"})
    assert 1e-5 < distance(result.model_dir, reference_weights(options)) < 2e-3


@pytest.mark.parametrize(
    ("change", "advice"),
    [({"ddp_comm_hook": "bf16"}, "--ddp_comm_hook fp16"), ({"ddp_comm_hook": "fp16", "sharding": "fsdp"}, "Drop one")],
)
def test_compression_is_refused_where_it_would_not_work(options, change, advice):
    for error in outcomes_on(2, train_with, options | change):
        assert isinstance(error, InputError)
        assert advice in str(error)


def hold_up_rank_1():
    around_loss(lambda _, loss, model, inputs: time.sleep(0.15) or loss(model, inputs), rank=1)


def test_a_run_that_mostly_waits_says_so_once(options):
    """One of two ranks waits for nearly all of each step, however fast the machine is."""
    options |= {"train_file": SAMPLE / "train.csv", "num_train_epochs": None, "max_train_steps": 24}
    with Ranks(2, train_with, options | {"eval_steps": 2}, hold_up_rank_1) as ranks:
        result, _ = ranks.outcomes()
        assert ranks.log().count("A --batch_size above 16 would pay") == 1
    assert 0.3 < result.metrics["train"]["waiting_share"] < 0.7


def hold_up_the_embeddings_of_rank_1():
    embed = InBatchNegatives.embed
    InBatchNegatives.embed = staticmethod(lambda *given: time.sleep(0.1 * own_rank()) or embed(*given))


def test_a_contrastive_step_counts_the_wait_for_embeddings(options, tiny_model, tmp_path):
    options |= {"task": "pairs", "num_train_epochs": 6, "model_name_or_path": tiny_model(head=False)}
    options |= {"train_file": write_pairs(tmp_path / "pairs.csv", sample_pairs(32, scored=False))}
    assert train_on(2, options, hold_up_the_embeddings_of_rank_1).metrics["train"]["waiting_share"] > 0.25
    assert train_on(1, options | {"output_dir": tmp_path / "alone"}).metrics["train"]["waiting_share"] == 0


def order_of_gathering_and_measuring(options):
    events, gather, measure = [], torch.distributed.gather_object, run.free_memory
    torch.distributed.gather_object = lambda *given, **named: events.append("gather") or gather(*given, **named)
    run.free_memory = lambda *given: events.append("measure") or measure(*given)
    train_with(options)
    return events


def test_the_ranks_gather_once_before_free_memory_is_measured(options):
    """NCCL takes memory for each peer at the first gather."""
    assert outcomes_on(2, order_of_gathering_and_measuring, options) == [["gather", "measure", "gather"]] * 2


def overlapped_backwards(options, peak_share):
    """The CPU stands in for a GPU of which this share has been used."""
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(total_memory=100)
    torch.cuda.max_memory_allocated = lambda device: 100 * peak_share
    step.has_headroom = lambda device: devices.has_headroom(torch.device("cuda"))
    overlapped, reducing = [], Replica.reducing
    Replica.reducing = lambda replica, reduces: overlapped.append(reduces) or reducing(replica, reduces)
    train_with(options)
    return any(overlapped)


@pytest.mark.parametrize(("peak_share", "overlaps"), [(0.5, True), (0.95, False)])
def test_backward_overlaps_communication_only_with_headroom(options, peak_share, overlaps):
    assert outcomes_on(2, overlapped_backwards, options, peak_share) == [overlaps] * 2
