"""The usual ways to train, for contenders.py: a plain Accelerate loop, and a tuned `Trainer`."""

import itertools
import json
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator
from seqeval.metrics import f1_score
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import get_length_grouped_indices

ON_GPU = torch.cuda.is_available()
PADDED_STEPS = 20 if ON_GPU else 1
PADDED_ROWS_AT_ONCE = 8  # 32 rows of 512 need 20 GiB


def prepare(options):
    """The model, and the training and validation sentences, tokenized ahead of the clock."""
    files = map(Path, (options.train_file, options.validation_file))
    corpora = [list(map(json.loads, file.read_text().splitlines())) for file in files]
    labels = sorted({tag for corpus in corpora for sentence in corpus for tag in sentence["ner_tags"]})
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, add_prefix_space=True)

    def encode(sentence):
        encoded = tokenizer(sentence["tokens"], is_split_into_words=True, truncation=True)
        targets = [
            -100 if word in (None, before) else labels.index(sentence["ner_tags"][word])
            for before, word in itertools.pairwise([None, *encoded.word_ids()])
        ]
        return {**encoded, "labels": targets}

    names = dict(enumerate(labels))
    model = transformers.AutoModelForTokenClassification.from_pretrained(options.model, id2label=names)
    return model.train(), tokenizer, *(list(map(encode, corpus)) for corpus in corpora)


def entity_f1(names, evaluation):
    rows = list(zip(evaluation.label_ids, evaluation.predictions.argmax(-1), strict=True))
    gold = [[names[label] for label in labels[labels >= 0]] for labels, _ in rows]
    predicted = [[names[label] for label in found[labels >= 0]] for labels, found in rows]
    return {"f1": f1_score(gold, predicted, zero_division=0)}


def plain_loop(options, clock, padded=False):
    """Random batches and default AdamW, as in run_ner_no_trainer.py. It neither validates nor saves."""
    model, tokenizer, examples, _ = prepare(options)
    padding = {"padding": "max_length", "max_length": 512} if padded else {"pad_to_multiple_of": 8 if ON_GPU else None}
    collate = transformers.DataCollatorForTokenClassification(tokenizer, **padding)
    loader = DataLoader(examples, options.batch_size, shuffle=True, collate_fn=collate, pin_memory=ON_GPU)
    accelerator = Accelerator(mixed_precision=options.mixed_precision)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 5e-5), loader)

    def step(batch):
        rows = PADDED_ROWS_AT_ONCE if padded else options.batch_size
        for start in range(0, len(batch["labels"]), rows):
            accelerator.backward(model(**{name: part[start : start + rows] for name, part in batch.items()}).loss)
        optimizer.step()
        optimizer.zero_grad()
        return batch["attention_mask"].sum()

    for number, batch in enumerate(itertools.islice(loader, 1 + PADDED_STEPS if padded else None)):
        clock.step(step({name: part[:2] for name, part in batch.items()} if padded and not number else batch))
    clock.stop()


def tuned_trainer(options, clock):
    """Length grouping, fused AdamW and mixed precision. Then it validates, and saves a checkpoint and the model."""
    model, tokenizer, examples, held_out = prepare(options)
    lengths = [len(example["input_ids"]) for example in examples]
    # On a sample it would sort within smaller groups than on the whole corpus, and so pad more.
    order = get_length_grouped_indices(lengths, options.batch_size, mega_batch_mult=options.batches_grouped)

    class Steps(transformers.TrainerCallback):
        def on_step_end(self, arguments, state, control, **_):
            end = state.global_step * options.batch_size
            clock.step(sum(lengths[index] for index in order[end - options.batch_size : end]))
            if state.global_step == state.max_steps:
                clock.stop()

    with tempfile.TemporaryDirectory() as output:
        arguments = transformers.TrainingArguments(
            output,
            num_train_epochs=1,
            per_device_train_batch_size=options.batch_size,
            train_sampling_strategy="sequential",
            optim="adamw_torch_fused",
            bf16=options.mixed_precision == "bf16",
            fp16=options.mixed_precision == "fp16",
            use_cpu=not ON_GPU,
            dataloader_pin_memory=ON_GPU,
            logging_nan_inf_filter=False,
            logging_strategy="no",
            eval_strategy="epoch",
            save_strategy="epoch",
            per_device_eval_batch_size=options.batch_size,
            torch_compile=options.compiled,
            report_to="none",
            disable_tqdm=True,
        )
        collate = transformers.DataCollatorForTokenClassification(tokenizer, pad_to_multiple_of=8 if ON_GPU else None)
        grouped = [examples[index] for index in order]
        held_out.sort(key=lambda example: len(example["input_ids"]))
        score = partial(entity_f1, model.config.id2label)
        trainer = transformers.Trainer(
            model, arguments, collate, grouped, held_out, tokenizer, compute_metrics=score, callbacks=[Steps]
        )
        if options.compiled:
            compile_ahead(
                trainer,
                [grouped[start : start + options.batch_size] for start in range(0, len(grouped), options.batch_size)],
            )
        trainer.train()
        trainer.save_model()


def compile_ahead(trainer, batches):
    """Trainer compiles as it meets new shapes: first for one, then for any length. Meet them off the clock."""
    step = trainer.training_step

    def first_step(model, inputs, *more):
        trainer.training_step = step
        for batch in (batches[0], batches[len(batches) // 2], batches[-1]):
            step(model, trainer.data_collator(batch), *more)
        model.zero_grad()
        return step(model, inputs, *more)

    trainer.training_step = first_step
