"""A teacher and augmentation change nothing about what hardware may change: nothing."""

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
from ner_trainer.tasks.ner.distillation import Teacher
from ner_trainer.tasks.ner.tagger import Predictor
from tests.support.faults import before_each_step, signal_at_step
from tests.support.ranks import outcomes_on, own_rank, train_on, train_with
from tests.support.sample import LABELS, read_csv, sample_rows, write_csv
from tests.support.weights import PLAIN_SGD, assert_same_training, distance


def soft_tags(reading, count):
    tags = np.zeros((count, len(LABELS)))
    for span in (
        Span(start, end, name) for end in range(count + 1) for start in range(end) for name in ("LOC", "ORG", "PER")
    ):
        if (likely := reading.probability(span)) > 1e-3:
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
    readings = Predictor(str(options["teacher"]), mixed_precision="no").read(raw)
    rows = gold * repeats + [(words, soft_tags(its, len(words))) for words, its in zip(raw, readings, strict=True)]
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


def small_parts():
    distillation.WORDS_A_PART = 60


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_student_with_casing_learns_as_in_a_textbook_loop(taught, tmp_path, world_size):
    taught |= PLAIN_SGD | {"augment": "casing", "train_file": write_csv(tmp_path / "few.csv", sample_rows("train")[:4])}
    found = train_on(world_size, taught | {"max_tokens": 64 * world_size}, small_parts).model_dir
    assert_same_training(found, textbook_student(taught, repeats=3), taught["model_name_or_path"])


def test_a_span_head_in_short_windows_learns_alike_on_two_ranks(taught, tmp_path):
    taught |= PLAIN_SGD | {"augment": "casing", "head": "spans", "max_length": 12}
    start, alone, together = (
        train_on(ranks, taught | {"learning_rate": rate, "output_dir": tmp_path / f"{ranks}-{rate}"}).model_dir
        for ranks, rate in ((1, 1e-9), (1, 0.05), (2, 0.05))
    )
    assert_same_training(together, alone, start)


def noting_parts(notes, last=None):
    """Each rank notes the parts that it scores, and rank 0 is killed in the one after its `last`."""
    small_parts()
    datasets.config.HF_DATASETS_CACHE = f"{notes}-cache-{own_rank()}"  # as on fresh nodes
    score, file = distillation._Reader.score, notes / f"rank-{own_rank()}"

    def noted(reader, predictor, rows):
        if own_rank() == 0 and file.exists() and len(file.read_text().split()) == last:
            os.kill(os.getpid(), signal.SIGKILL)
        with file.open("a") as lines:
            print(rows.start, file=lines)
        return score(reader, predictor, rows)

    notes.mkdir(exist_ok=True)
    distillation._Reader.score = noted


def test_a_run_killed_while_the_teacher_scores_goes_on_from_there_on_more_ranks(taught, tmp_path):
    def noted(name):
        return [sorted(map(int, file.read_text().split())) for file in sorted((tmp_path / name).iterdir())]

    taught |= PLAIN_SGD | {"checkpoint_dir": tmp_path / "checkpoints"}
    assert outcomes_on(1, train_with, taught, partial(noting_parts, tmp_path / "first", 3)) == [None]
    torn = max((taught["checkpoint_dir"] / "teacher").iterdir(), key=lambda file: int(file.name.split("-")[2]))
    torn.write_bytes(torn.read_bytes()[:-5])
    resumed = train_on(2, taught, partial(noting_parts, tmp_path / "second"))
    [first], (of_one, of_other) = noted("first"), noted("second")
    assert min(of_one + of_other) == first[-1], "all but the torn part are kept"
    assert of_one and of_other and not set(of_one) & set(of_other)  # noqa: PT018
    unbroken = train_on(1, taught | {"output_dir": tmp_path / "unbroken", "checkpoint_dir": None})
    assert_same_training(resumed.model_dir, unbroken.model_dir, taught["model_name_or_path"])


def reading_slowly():
    read = distillation.read_unlabelled

    def slowly(*arguments):
        time.sleep(3 * (own_rank() == 0))
        return read(*arguments)

    join = train.inspect_hardware

    def then_cut_the_timeout(*arguments):
        hardware = join(*arguments)
        torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
        return hardware

    def stop(*_, **__):
        raise InputError("the text was read")

    distillation.read_unlabelled, train.inspect_hardware, train.run = slowly, then_cut_the_timeout, stop


def test_the_ranks_wait_for_the_text_however_long_it_takes(taught):
    assert list(map(str, outcomes_on(2, train_with, taught, reading_slowly))) == ["the text was read"] * 2


def test_a_resume_in_a_later_epoch_draws_the_same_casings(taught, tmp_path):
    taught |= {"augment": "casing", "checkpointing_steps": 1}
    outcomes_on(1, train_with, taught, partial(signal_at_step, 7))
    resumed, unbroken = (
        train_on(1, taught),
        train_on(1, taught | {"output_dir": tmp_path / "2", "checkpoint_dir": None}),
    )
    assert resumed.metrics["train"]["resumed_from_step"] == 7
    assert distance(resumed.model_dir, unbroken.model_dir) == 0


def test_the_teacher_is_out_of_memory_while_the_student_trains(taught, monkeypatch):
    taught["unlabelled_file"].write_text("No other test has this text scored.")
    models, alive, load = [], [], Teacher.load

    def watched(teacher, device):
        models.append(ref((predictor := load(teacher, device)).runtime.model))
        return predictor

    monkeypatch.setattr(Teacher, "load", watched)
    monkeypatch.setattr(Loop, "train_step", Loop.train_step)  # so that it is put back
    before_each_step(lambda loop: alive.append([model() is not None for model in models]))
    train_on(1, taught | {"max_train_steps": 1})
    assert alive == [[False]]
