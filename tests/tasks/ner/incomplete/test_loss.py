"""The loss sums over the labels that are allowed, alike on any number of ranks and any budget, and resumes exactly."""

from functools import partial
from itertools import combinations_with_replacement

import pytest
import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer

from ner_trainer import TrainConfig
from ner_trainer.commands.plan import planned_task
from ner_trainer.runtime.batching import GlobalBatches, RowShape
from ner_trainer.tasks.ner.model import read_words
from ner_trainer.tasks.ner.span_decoding import ROPE_INV_FREQ, span_logits, split_outputs
from tests.support.faults import signal_at_step
from tests.support.incomplete import partial_options, terms_options, with_types
from tests.support.ranks import outcomes_on, train_on, train_with
from tests.support.sample import LABELS, sample_rows, write_csv, write_json_lines
from tests.support.weights import PLAIN_SGD, assert_same_training, distance

RANKS_AND_BUDGETS = [
    (1, 64),
    pytest.param(2, 4096, marks=pytest.mark.distributed),
    pytest.param(3, 64, marks=pytest.mark.distributed),
    pytest.param(2, 64, marks=pytest.mark.exhaustive),
    pytest.param(3, 4096, marks=pytest.mark.exhaustive),
]


def incomplete_records():
    """A third of the sentences leave PER unlabelled, and a third some words that are no entity."""
    records = []
    for number, (words, tags) in enumerate(sample_rows("train")[:33]):
        if number % 3 == 0:
            [(_, tags)] = with_types([(words, tags)], "LOC", "ORG")
        elif number % 3 == 1:
            tags = ["?" if tag == "O" and at % 2 else tag for at, tag in enumerate(tags)]
        records.append({"tokens": words, "ner_tags": tags, "unlabelled_types": None if number % 3 else ["PER"]})
    return records


def textbook_weights(options, records):
    """A sentence and a word at a time. It shares nothing with ner_trainer but the order of the examples."""
    tokenizer = AutoTokenizer.from_pretrained(options["model_name_or_path"])
    model = AutoModelForTokenClassification.from_pretrained(options["model_name_or_path"]).eval()
    optimizer = torch.optim.SGD(model.parameters(), options["learning_rate"])
    batches = GlobalBatches(len(records), options["batch_size"], 42)
    for step in range(options["num_train_epochs"] * batches.steps_per_epoch):
        batch, loss = [records[index] for index in batches[step]], 0
        for record in batch:
            inputs = tokenizer(record["tokens"], is_split_into_words=True, return_tensors="pt")
            probabilities = model(**inputs).logits[0].softmax(-1)
            outside = ["O", "B-PER", "I-PER"] if record["unlabelled_types"] else ["O"]
            for word, tag in enumerate(record["ner_tags"]):
                allowed = [LABELS.index(it) for it in {"?": LABELS, "O": outside}.get(tag, [tag])]
                loss -= probabilities[inputs.word_to_tokens(word).start, allowed].sum().log()
        (loss / sum(len(record["tokens"]) for record in batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: weight.detach() for name, weight in model.named_parameters()}


@pytest.mark.parametrize(("world_size", "max_tokens"), RANKS_AND_BUDGETS)
def test_unknown_words_and_types_match_an_independent_loop(options, tmp_path, world_size, max_tokens):
    records = incomplete_records()
    options |= PLAIN_SGD | {"train_file": write_json_lines(tmp_path / "a.jsonl", records), "max_tokens": max_tokens}
    expected = textbook_weights(options, records)
    assert_same_training(train_on(world_size, options).model_dir, expected, options["model_name_or_path"])


@pytest.mark.parametrize("head", ["tags", "spans"])
@pytest.mark.parametrize(("world_size", "max_tokens"), RANKS_AND_BUDGETS)
def test_partial_labels_and_terms_train_alike_everywhere(options, tiny_model, tmp_path, head, world_size, max_tokens):
    options |= PLAIN_SGD | terms_options(tmp_path, 20) | partial_options(tmp_path)
    options |= {"model_name_or_path": tiny_model(head=False), "head": head, "learning_rate": 0.1}
    start = train_on(1, options | {"max_train_steps": 1, "learning_rate": 1e-9, "output_dir": tmp_path / "start"})
    expected = train_on(1, options | {"max_tokens": 4096, "output_dir": tmp_path / "one"})
    found = train_on(world_size, options | {"max_tokens": max_tokens})
    assert_same_training(found.model_dir, expected.model_dir, start.model_dir)


@pytest.mark.distributed
@pytest.mark.parametrize("head", ["tags", "spans"])
def test_a_killed_run_on_every_kind_of_label_resumes_bit_for_bit(options, trained_model, tmp_path, head):
    people = write_csv(tmp_path / "people.csv", with_types(sample_rows("train")[33:60], "PER"))
    options |= terms_options(tmp_path, 20) | partial_options(tmp_path) | {"train_file": people, "head": head}
    options |= {"model_name_or_path": trained_model, "keep_types": True, "dropout": 0.1}
    options |= {"eval_steps": 3, "checkpointing_steps": 2, "learning_rate": 1e-3}
    assert outcomes_on(2, train_with, options, partial(signal_at_step, 5)) == [None, None]
    resumed, unbroken = train_on(2, options), train_on(2, options | {"output_dir": tmp_path / "unbroken"})
    assert resumed.metrics["train"]["resumed_from_step"] == 4
    assert resumed.metrics["validation"] == unbroken.metrics["validation"]
    assert distance(resumed.model_dir, unbroken.model_dir) == 0


def loss_and_outputs(options):
    """Return the loss of the first training example, its inputs, and the model's outputs for its words."""
    with planned_task(TrainConfig(**options), 1) as build:
        task = build(None)
    model, examples = task.build_model().eval(), task.splits["train"]
    task.draw_epoch(0)
    inputs = examples.collate(RowShape().cut([0], examples.sizes, 4096)[0])
    return task.loss(model, inputs).item(), inputs, read_words(model, inputs).detach()


def test_a_span_counts_as_wrong_only_if_one_of_its_words_is_known_to_be_outside(options, tmp_path):
    words, tags = ["Mara", "flew", "to", "Eldermouth", "today"], ["B-PER", "O", "?", "?", "O"]
    records = [{"tokens": words, "ner_tags": tags, "unlabelled_types": ["ORG"]}]
    records += [{"tokens": ["In", "a", "Quillon", "of", "Eldermouth"], "ner_tags": ["O", "O", "B-ORG", "O", "B-LOC"]}]
    options |= {"train_file": write_json_lines(tmp_path / "a.jsonl", records), "head": "spans"}
    loss, _, outputs = loss_and_outputs(options)
    angles = torch.arange(5.0)[:, None] * torch.from_numpy(ROPE_INV_FREQ)
    likely, expected = span_logits(*split_outputs(outputs), angles, torch).double().sigmoid(), 0
    for first, last in combinations_with_replacement(range(5), 2):
        for number, name in enumerate(["LOC", "ORG", "PER"]):
            if (first, last, name) == (0, 0, "PER"):
                expected -= likely[first, number, last].log()
            elif not ((first >= 2 and last <= 3) or (name == "ORG" and first >= 1)):
                expected -= (1 - likely[first, number, last]).log()
    assert loss == pytest.approx(expected.item(), rel=1e-5)


def test_a_word_of_partial_data_may_be_an_entity_as_far_as_labels_are_missing(options, tmp_path):
    words = ["Mara", "met", "Quillon", "today"]
    partial = write_csv(tmp_path / "partial.csv", [(words, ["B-PER", "O", "O", "O"])])
    complete = write_csv(tmp_path / "valid.csv", [(["Ada", "saw", "Eve", "leave"], ["B-PER", "O", "B-PER", "O"])])
    loss, _, outputs = loss_and_outputs(
        options | {"train_file": None, "partial_file": partial, "validation_file": complete}
    )
    opens, _, outside = outputs.softmax(-1).T
    # Half of the entities have a label, and the loss takes half of that share. The entity's neighbour is outside it.
    expected = opens[0].log() + outside[1].log() + (outside + 0.75 * (1 - outside))[2:].log().sum()
    assert loss == pytest.approx(-expected.item(), rel=1e-5)


def test_a_terms_match_may_be_the_end_of_a_longer_entity(options, tmp_path):
    options |= terms_options(tmp_path)
    options["unlabelled_file"].write_text("Mara Quillon left\n")
    options["terms"].write_text("name,type\nQuillon,PER\n")
    _, inputs, _ = loss_and_outputs(options)
    assert inputs["allowed"][1].tolist() == [1, 1, 0]  # B-PER, I-PER and O
    assert inputs["allowed_share"].tolist() == [1, 1, 1]
    assert not inputs["labels"].any()
