"""`--augment casing`, and the soft targets of a mixture."""

import shutil

import numpy as np
import pytest
from transformers import BertTokenizer

from ner_trainer import TrainConfig, evaluate
from ner_trainer.data.spans import Span
from ner_trainer.data.splits import load_splits
from ner_trainer.runtime.batching import RowShape
from ner_trainer.tasks.ner.mixture import LikelySpans, Mixture, as_rows
from ner_trainer.tasks.ner.tag_decoding import TagCodec
from ner_trainer.tasks.ner.task import NerTask
from ner_trainer.tasks.ner.windows import Window
from tests.support.models import family_parts
from tests.support.nested import nested_rows, write_spans
from tests.support.ranks import train_on
from tests.support.sample import SAMPLE, sample_rows, write_csv


def task_of(options):
    return NerTask(config := TrainConfig(**options), load_splits(config, {}))


@pytest.mark.parametrize("head", ["tags", "spans"])
def test_certain_spans_give_the_targets_of_plain_training(options, tmp_path, head):
    file = write_spans(tmp_path / "nested.jsonl", nested_rows("train")[:40])
    task = task_of(options | {"train_file": file, "head": head, "on_overlap": "keep", "max_length": 10})
    plain, mixture = task.splits["train"], Mixture(task._sources(), {}, 0)
    mixture.set_epoch(0)
    [micro_batch] = RowShape(packing=True).cut(range(len(plain.sizes)), plain.sizes, 10**6)
    expected, found = plain.collate(micro_batch), mixture.collate(micro_batch)
    if head == "tags":
        assert found["labels"].max(-1).values.eq(1).all()
        found["labels"] = found["labels"].argmax(-1)
    assert {name: it.tolist() for name, it in found.items()} == {name: it.tolist() for name, it in expected.items()}


def test_a_word_has_the_softened_probabilities_of_the_spans_over_it():
    likely = {Span(0, 2, "X"): 0.64, Span(1, 2, "X"): 0.9, Span(2, 3, "X"): 0.1}  # the inner one gets what is left
    labels = TagCodec(["O", "B-X", "I-X"]).collate_soft_targets([Window([], 1, [0, 1], [])], [likely], {})["labels"]
    assert labels == pytest.approx(np.array([[0, 0.6 / 1.4, 0.8 / 1.4], [0.75, 0.25, 0]]), abs=1e-6)


@pytest.mark.parametrize("inner", [Span(0, 11, "A"), Span(2, 15, "A")])
def test_the_outer_of_two_spans_is_learnt_where_both_leave_the_window(inner):
    certain = dict.fromkeys([Span(0, 15, "B"), inner], 1.0)
    window = Window([], 3, [0, 1], [], char_starts=[6, 8], char_ends=[7, 9])
    likely = LikelySpans(as_rows([(0, certain, certain)], "AB"), "AB").likely_in(window, 0)
    codec = TagCodec(["O", "B-A", "I-A", "B-B", "I-B"])
    assert codec.collate_soft_targets([window], [likely], {})["labels"].tolist() == [[0, 0, 0, 0, 1]] * 2


def test_over_the_epochs_every_window_of_every_casing_is_shown(options):
    task = task_of(options | {"augment": "casing", "max_length": 16})
    mixture, shown = task.splits["train"], set()
    assert mixture.sizes.max() == 16
    for epoch in range(600):
        task.draw_epoch(epoch)
        shown.update(zip(mixture._variant.tolist(), mixture._window.tolist(), strict=True))
    counts = [len(version.examples.sizes) for version in mixture.variants]
    assert counts[1] > 2 * counts[2] == 2 * len(mixture.sizes), "upper case needs more windows"
    assert shown == {(version, window) for version, count in enumerate(counts) for window in range(count)}


@pytest.mark.slow
def test_a_model_learns_to_read_lower_case(options, trained_model, tmp_path, caplog):
    caplog.set_level("INFO")
    lower = write_csv(tmp_path / "lower.csv", [(map(str.lower, words), tags) for words, tags in sample_rows("train")])
    options |= {"train_file": SAMPLE / "train.csv", "augment": "casing", "num_train_epochs": 8}
    model = train_on(1, options).model_dir
    assert evaluate(model, lower)["f1"] > evaluate(trained_model, lower)["f1"] + 0.3
    assert (as_written := evaluate(model, SAMPLE / "train.csv", mixed_precision="no")["f1"]) > 0.9
    assert f"On its own training data, the model's f1 is {as_written:.4f}" in caplog.text


def test_casing_is_skipped_with_a_warning_for_an_uncased_model(options, tiny_model, tmp_path, caplog):
    model = shutil.copytree(tiny_model(), tmp_path / "uncased")
    BertTokenizer(vocab=family_parts("bert")[0].get_vocab(), do_lower_case=True).save_pretrained(model)
    assert task_of(options | {"augment": "casing", "model_name_or_path": model}).draw_epoch is None
    assert "--augment casing has no effect" in caplog.text
