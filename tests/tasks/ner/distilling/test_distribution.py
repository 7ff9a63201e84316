"""With a teacher and augmentation too, training is alike on any number of ranks, and resumes exactly."""

import os
import signal
import time
from datetime import timedelta
from functools import partial
from weakref import ref

import datasets
import numpy as np
import pytest
import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

from ner_trainer import InputError
from ner_trainer.commands import train
from ner_trainer.data.spans import Span
from ner_trainer.engine.loop import Loop
from ner_trainer.runtime.batching import GlobalBatches
from ner_trainer.tasks.ner import distillation
from ner_trainer.tasks.ner import teacher as teacher_module
from ner_trainer.tasks.ner.predictor import Predictor
from ner_trainer.tasks.ner.splitting import Passage
from ner_trainer.tasks.ner.teacher import Teacher
from tests.support.faults import before_each_step, signal_at_step
from tests.support.ranks import outcomes_on, own_rank, train_on, train_with
from tests.support.sample import LABELS, read_csv, sample_rows, write_csv
from tests.support.weights import PLAIN_SGD, assert_same_training, distance

SMALL_SHARD = 60  # words


def soft_tags(prediction, count):
    tags = np.zeros((count, len(LABELS)))
    for span in (
        Span(start, end, name) for end in range(count + 1) for start in range(end) for name in ("LOC", "ORG", "PER")
    ):
        if (likely := prediction.probability(span)) > 1e-3:
            tags[span.start, LABELS.index(f"B-{span.type}")] += likely
            tags[span.start + 1 : span.end, LABELS.index(f"I-{span.type}")] += likely
    tags[:, LABELS.index("O")] = np.maximum(0, 1 - tags.sum(-1))
    return np.sqrt(tags) / np.sqrt(tags).sum(-1, keepdims=True)


def textbook_student(options, repeats):
    """On whole padded batches. It shares with ner_trainer the order, the dice and the teacher's own probabilities."""
    gold = [
        (words, np.eye(len(LABELS))[list(map(LABELS.index, tags))]) for words, tags in read_csv(options["train_file"])
    ]
    raw = list(map(str.split, options["unlabelled_file"].read_text().splitlines()))
    predictions = Predictor(str(options["teacher"]), mixed_precision="no").read(map(Passage.of_words, raw))
    rows = gold * repeats + [(words, soft_tags(its, len(words))) for words, its in zip(raw, predictions, strict=True)]
    tokenizer = AutoTokenizer.from_pretrained(options["model_name_or_path"])
    model = AutoModelForTokenClassification.from_pretrained(options["model_name_or_path"]).eval()
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.3), GlobalBatches(len(rows), options["batch_size"], 42)
    for step in range(options["num_train_epochs"] * batches.steps_per_epoch):
        dice = np.random.RandomState([42, step // batches.steps_per_epoch, 1]).random_sample((len(rows), 2))[:, 0]
        recase = [str.lower if die < 0.2 else str.upper if die < 0.3 else str for die in dice]
        words = [list(map(recase[index], rows[index][0])) for index in batches[step]]
        inputs = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
        logits = model(**inputs).logits
        firsts = [
            logits[row, inputs.word_to_tokens(row, n).start] for row, its in enumerate(words) for n in range(len(its))
        ]
        targets = torch.tensor(np.concatenate([rows[index][1] for index in batches[step]]), dtype=torch.float32)
        torch.nn.functional.cross_entropy(torch.stack(firsts), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def use_small_shards():
    teacher_module.WORDS_PER_SHARD = SMALL_SHARD


@pytest.mark.parametrize("world_size", [1, pytest.param(2, marks=pytest.mark.distributed)])
def test_a_student_with_casing_learns_as_in_a_textbook_loop(distil_options, tmp_path, monkeypatch, world_size):
    monkeypatch.setattr(teacher_module, "WORDS_PER_SHARD", SMALL_SHARD)
    distil_options |= PLAIN_SGD | {
        "augment": "casing",
        "train_file": write_csv(tmp_path / "few.csv", sample_rows("train")[:4]),
    }
    prepare = use_small_shards if world_size > 1 else None  # one rank trains in this process
    found = train_on(world_size, distil_options | {"max_tokens": 64 * world_size}, prepare).model_dir
    assert_same_training(found, textbook_student(distil_options, repeats=3), distil_options["model_name_or_path"])


@pytest.mark.distributed
def test_a_span_head_in_short_windows_learns_alike_on_two_ranks(distil_options, tmp_path):
    distil_options |= PLAIN_SGD | {"augment": "casing", "head": "spans", "max_length": 12}
    start, alone, together = (
        train_on(ranks, distil_options | {"learning_rate": rate, "output_dir": tmp_path / f"{ranks}-{rate}"}).model_dir
        for ranks, rate in ((1, 1e-9), (1, 0.05), (2, 0.05))
    )
    assert_same_training(together, alone, start)


def record_scored_shards(notes, last=None):
    """Make each rank record the shards that it scores, and kill rank 0 in the one after its `last`."""
    use_small_shards()
    datasets.config.HF_DATASETS_CACHE = f"{notes}-cache-{own_rank()}"  # as on fresh nodes
    score, file = teacher_module._ShardedCorpus.score, notes / f"rank-{own_rank()}"

    def noted(reader, predictor, rows):
        if own_rank() == 0 and file.exists() and len(file.read_text().split()) == last:
            os.kill(os.getpid(), signal.SIGKILL)
        with file.open("a") as lines:
            print(rows.start, file=lines)
        return score(reader, predictor, rows)

    notes.mkdir(exist_ok=True)
    teacher_module._ShardedCorpus.score = noted


@pytest.mark.distributed
def test_a_run_killed_while_the_teacher_scores_reuses_the_saved_shards_on_more_ranks(distil_options, tmp_path):
    def noted(name):
        return [sorted(map(int, file.read_text().split())) for file in sorted((tmp_path / name).iterdir())]

    distil_options |= PLAIN_SGD | {"checkpoint_dir": tmp_path / "checkpoints"}
    assert outcomes_on(1, train_with, distil_options, partial(record_scored_shards, tmp_path / "first", 3)) == [None]
    torn = max((distil_options["checkpoint_dir"] / "teacher").iterdir(), key=lambda file: int(file.name.split("-")[2]))
    torn.write_bytes(torn.read_bytes()[:-5])
    resumed = train_on(2, distil_options, partial(record_scored_shards, tmp_path / "second"))
    [first], (of_one, of_other) = noted("first"), noted("second")
    assert min(of_one + of_other) == first[-1], "all but the torn shard are kept"
    assert of_one and of_other and not set(of_one) & set(of_other)  # noqa: PT018
    unbroken = train_on(1, distil_options | {"output_dir": tmp_path / "unbroken", "checkpoint_dir": None})
    assert_same_training(resumed.model_dir, unbroken.model_dir, distil_options["model_name_or_path"])


def read_the_text_slowly():
    read = distillation.read_unlabelled

    def slowly(*arguments, **options):
        time.sleep(3 * (own_rank() == 0))
        return read(*arguments, **options)

    join = train.inspect_hardware

    def then_cut_the_timeout(*arguments):
        hardware = join(*arguments)
        torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
        return hardware

    def stop(*_, **__):
        raise InputError("the text was read")

    distillation.read_unlabelled, train.inspect_hardware, train.run = slowly, then_cut_the_timeout, stop


@pytest.mark.distributed
def test_the_ranks_wait_for_the_text_however_long_it_takes(distil_options):
    assert list(map(str, outcomes_on(2, train_with, distil_options, read_the_text_slowly))) == ["the text was read"] * 2


@pytest.mark.slow
def test_a_resume_in_a_later_epoch_draws_the_same_casings(distil_options, tmp_path):
    distil_options |= {"augment": "casing", "checkpointing_steps": 1}
    outcomes_on(1, train_with, distil_options, partial(signal_at_step, 7))
    resumed, unbroken = (
        train_on(1, distil_options),
        train_on(1, distil_options | {"output_dir": tmp_path / "2", "checkpoint_dir": None}),
    )
    assert resumed.metrics["train"]["resumed_from_step"] == 7
    assert distance(resumed.model_dir, unbroken.model_dir) == 0


def test_the_teacher_is_freed_before_the_student_trains(distil_options, monkeypatch):
    distil_options["unlabelled_file"].write_text("No other test has this text scored.")
    models, alive, load = [], [], Teacher.load

    def watched(teacher, device):
        models.append(ref((predictor := load(teacher, device)).runtime.model))
        return predictor

    monkeypatch.setattr(Teacher, "load", watched)
    monkeypatch.setattr(Loop, "train_step", Loop.train_step)  # so that it is put back
    before_each_step(lambda loop: alive.append([model() is not None for model in models]))
    train_on(1, distil_options | {"max_train_steps": 1})
    assert alive == [[False]]
