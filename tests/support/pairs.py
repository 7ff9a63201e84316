"""Pairs made from the sample's sentences, and a textbook loop to compare with."""

import csv
import random

import torch
from torch.nn.functional import cosine_similarity, cross_entropy
from transformers import AutoModel, AutoTokenizer

from ner_trainer.runtime.batching import GlobalBatches
from tests.support.sample import sample_rows


def sample_pairs(count, scored, split="train"):
    """Pair each sentence with some of its words. The score, from 0 to 5, says how many. No text occurs twice."""
    chance, pairs = random.Random(0), []
    for number, (words, _) in enumerate((sample_rows(split) * 4)[:count]):
        part = chance.sample(words, chance.randint(2, len(words)))
        texts = [f"{' '.join(words)} {number}", f"{number} {' '.join(part)}"]
        pairs.append([*texts, round(5 * len(part) / len(words), 2)] if scored else texts)
    return pairs


def write_pairs(path, pairs):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["sentence1", "sentence2", "score"][: len(pairs[0])], *pairs])
    return path


def textbook_loss(first, second, scores):
    if scores:
        return (cosine_similarity(first, second) - torch.tensor(scores) / 5).square().mean()
    return cross_entropy(20 * cosine_similarity(first[:, None], second[None], dim=-1), torch.arange(len(first)))


def reference_pair_weights(options, pairs):
    """Train with unclipped SGD and two padded forward passes a batch, and return the weights."""
    tokenizer = AutoTokenizer.from_pretrained(options["model_name_or_path"])
    model = AutoModel.from_pretrained(options["model_name_or_path"]).eval()
    optimizer = torch.optim.SGD(model.parameters(), options["learning_rate"])

    def embed(texts):
        inputs = tokenizer(list(texts), padding=True, return_tensors="pt")
        mask = inputs["attention_mask"][..., None]
        return (model(**inputs)[0] * mask).sum(1) / mask.sum(1)

    batches = GlobalBatches(len(pairs), options["batch_size"], 42)
    for step in range(options["num_train_epochs"] * batches.steps_per_epoch):
        first, second, *scores = zip(*(pairs[index] for index in batches[step]), strict=True)
        if scores and isinstance(scores[0][0], list):  # hard negatives, which every first text sees
            second, scores = [*second, *(text for texts in scores[0] for text in texts)], None
        textbook_loss(embed(first), embed(second), scores and scores[0]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: parameter.detach() for name, parameter in model.named_parameters()}
