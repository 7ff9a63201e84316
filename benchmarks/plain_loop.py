"""The baseline: a plain Accelerate loop with random batches, dynamic padding and default AdamW. Prints tokens/s."""

import argparse
import itertools
import time

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import AutoModelForTokenClassification, AutoTokenizer, DataCollatorForTokenClassification

from ner_trainer import read_corpus

WARM_UP_STEPS = 1  # not timed, which favours the baseline: ner_trainer times every step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train_file", "model_name_or_path", "mixed_precision"):
        parser.add_argument(f"--{name}", required=True)
    for name in ("batch_size", "max_train_steps", "seed"):
        parser.add_argument(f"--{name}", type=int, required=True)
    options = parser.parse_args()
    torch.manual_seed(options.seed)

    corpus = read_corpus(options.train_file)
    labels = sorted({tag for tags in corpus["ner_tags"] for tag in tags})
    tokenizer = AutoTokenizer.from_pretrained(options.model_name_or_path, add_prefix_space=True)

    def encode(sentence: dict[str, list[str]]) -> dict[str, list[int]]:
        encoded = tokenizer(sentence["tokens"], is_split_into_words=True, truncation=True)
        targets = [
            -100 if word in (None, before) else labels.index(sentence["ner_tags"][word])
            for before, word in itertools.pairwise([None, *encoded.word_ids()])
        ]
        return {**encoded, "labels": targets}

    examples = [encode(sentence) for sentence in corpus]
    collate = DataCollatorForTokenClassification(tokenizer)
    loader = DataLoader(examples, options.batch_size, shuffle=True, collate_fn=collate)
    model = AutoModelForTokenClassification.from_pretrained(options.model_name_or_path, num_labels=len(labels))
    accelerator = Accelerator(mixed_precision=options.mixed_precision)
    model, optimizer, loader = accelerator.prepare(model.train(), torch.optim.AdamW(model.parameters(), 5e-5), loader)

    batches = itertools.chain.from_iterable(itertools.repeat(loader))

    def run(steps: int) -> float:
        started, tokens = time.perf_counter(), 0
        for batch in itertools.islice(batches, steps):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
            tokens += batch["attention_mask"].sum()
        return int(tokens) / (time.perf_counter() - started)  # int() waits for the device

    run(WARM_UP_STEPS)
    print(run(options.max_train_steps))


if __name__ == "__main__":
    main()
