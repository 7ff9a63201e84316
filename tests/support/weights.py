"""Compare saved models, and train one independently to compare with."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForTokenClassification, AutoTokenizer

from ner_trainer.runtime.batching import GlobalBatches
from tests.support.sample import LABELS, read_csv

TOLERANCE = 1e-4

# AdamW and clipping both hide a wrongly scaled gradient.
PLAIN_SGD = {
    "optim": "sgd",
    "learning_rate": 0.3,
    "max_grad_norm": 0,
    "weight_decay": 0,
    "warmup_ratio": 0,
    "lr_scheduler_type": "constant",
}


def weights_of(model):
    if isinstance(model, dict):
        return model
    return {name: weight for file in Path(model).glob("*.safetensors") for name, weight in load_file(file).items()}


def distance(first, second):
    first, second = weights_of(first), weights_of(second)
    assert first.keys() == second.keys()
    return float(torch.stack([(first[name] - second[name]).abs().max() for name in first]).max())


def assert_same_training(found, expected, start):
    assert distance(expected, start) > 100 * TOLERANCE, "the weights hardly moved, so the comparison shows nothing"
    assert distance(found, expected) < TOLERANCE


def depth_of(name):
    """In a tiny BERT, which has two layers."""
    return 2 if ".embeddings." in name else int(".layer.0." in name)


def reference_weights(options, skipped_steps=()):
    """A textbook loop on whole padded batches. It shares nothing with ner_trainer but the order of the examples."""
    assert options["optim"] == "sgd"
    rows = read_csv(options["train_file"])
    tokenizer = AutoTokenizer.from_pretrained(options["model_name_or_path"])
    model = AutoModelForTokenClassification.from_pretrained(options["model_name_or_path"]).eval()
    rate, decay = options["learning_rate"], options.get("layer_lr_decay") or 1
    groups = [{"params": [it], "lr": rate * decay ** depth_of(name)} for name, it in model.named_parameters()]
    optimizer = torch.optim.SGD(groups, rate)
    batches = GlobalBatches(len(rows), options["batch_size"], options.get("seed", 42))
    for step in range(options["num_train_epochs"] * batches.steps_per_epoch):
        words, tags = zip(*(rows[index] for index in batches[step]), strict=True)
        inputs = tokenizer(list(words), is_split_into_words=True, padding=True, return_tensors="pt")
        labels = torch.full_like(inputs["input_ids"], -100)
        for row, sentence in enumerate(tags):
            for word, tag in enumerate(sentence):
                labels[row, inputs.word_to_tokens(row, word).start] = LABELS.index(tag)
        model(**inputs, labels=labels).loss.backward()
        if options["max_grad_norm"]:
            torch.nn.utils.clip_grad_norm_(model.parameters(), options["max_grad_norm"])
        if step not in skipped_steps:
            optimizer.step()
        optimizer.zero_grad()
    return {name: parameter.detach() for name, parameter in model.named_parameters()}
