"""Sources and targets made from the sample's sentences, a tiny encoder-decoder, and a textbook loop to compare with."""

import csv

import torch
import transformers

from ner_trainer.runtime.batching import GlobalBatches
from tests.support.models import family_parts
from tests.support.sample import sample_rows
from tests.support.weights import weights_of


def sample_texts(count, split="train"):
    """Pair each sentence, as a source, with its first one to four words."""
    rows = enumerate(sample_rows(split)[:count])
    return [(" ".join(words), " ".join(words[: 1 + number % 4])) for number, (words, _) in rows]


def write_texts(path, rows, header=("source", "target")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def save_tiny_seq2seq(folder, family="t5"):
    tokenizer, shape = family_parts("t5" if family == "t5" else "roberta")
    if family == "bart":
        sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
        shape = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()}
        shape |= {"d_model": 32, "max_position_embeddings": 256}
    start = tokenizer.pad_token_id if family == "t5" else tokenizer.eos_token_id
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), decoder_start_token_id=start, **shape)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def reference_text_weights(options, rows):
    """Train with unclipped SGD on padded batches and the model's own loss, and return the weights."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(options["model_name_or_path"])
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(options["model_name_or_path"]).eval()
    optimizer = torch.optim.SGD(model.parameters(), options["learning_rate"])
    collate = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    batches = GlobalBatches(len(rows), options["batch_size"], 42)
    for step in range(options["num_train_epochs"] * batches.steps_per_epoch):
        chosen = (rows[index] for index in batches[step])
        model(**collate([tokenizer(source, text_target=target) for source, target in chosen])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    saved = weights_of(options["model_name_or_path"])  # tied weights have one name there
    return {name: weight for name, weight in model.state_dict().items() if name in saved}
