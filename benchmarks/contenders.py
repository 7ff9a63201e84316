"""One epoch of one contender of speed.py. Prints its real tokens a second and its peak memory, as JSON."""

import argparse
import itertools
import json
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import get_length_grouped_indices

from ner_trainer import TrainConfig, read_corpus, train
from ner_trainer.cli import main as command_line
from ner_trainer.runtime.memory import peak_memory

ON_GPU = torch.cuda.is_available()
PADDED_STEPS = 20 if ON_GPU else 1
PADDED_ROWS_AT_ONCE = 8  # 32 rows of 512 need 20 GiB


def prepare(options):
    """The model, and the sentences tokenized ahead of the clock."""
    corpus = read_corpus(options.train_file)
    labels = sorted({tag for tags in corpus["ner_tags"] for tag in tags})
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, add_prefix_space=True)

    def encode(sentence):
        encoded = tokenizer(sentence["tokens"], is_split_into_words=True, truncation=True)
        targets = [
            -100 if word in (None, before) else labels.index(sentence["ner_tags"][word])
            for before, word in itertools.pairwise([None, *encoded.word_ids()])
        ]
        return {**encoded, "labels": targets}

    model = transformers.AutoModelForTokenClassification.from_pretrained(options.model, num_labels=len(labels))
    return model.train(), tokenizer, list(map(encode, corpus))


def plain_loop(options, padded=False):
    """Random batches and default AdamW, as in run_ner_no_trainer.py. A first batch warms up, off the clock."""
    model, tokenizer, examples = prepare(options)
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

    int(step({name: part[:2] for name, part in next(iter(loader)).items()}))  # int() waits for the device
    started = time.perf_counter()
    tokens = int(sum(map(step, itertools.islice(loader, PADDED_STEPS if padded else None))))
    return tokens / (time.perf_counter() - started)


def tuned_trainer(options):
    """Length grouping, fused AdamW and mixed precision. Its first step is off the clock."""
    model, tokenizer, examples = prepare(options)
    lengths = [len(example["input_ids"]) for example in examples]
    # On a sample it would sort within smaller groups than on the whole corpus, and so pad more.
    order = get_length_grouped_indices(lengths, options.batch_size, mega_batch_mult=options.batches_grouped)
    times = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, arguments, state, control, **_):
            if state.global_step in (1, state.max_steps):
                if ON_GPU:
                    torch.cuda.synchronize()
                times.append(time.perf_counter())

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
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        collate = transformers.DataCollatorForTokenClassification(tokenizer, pad_to_multiple_of=8 if ON_GPU else None)
        grouped = [examples[index] for index in order]
        transformers.Trainer(model, arguments, collate, grouped, callbacks=[Clock]).train()
    return sum(lengths[index] for index in order[options.batch_size :]) / (times[1] - times[0])


def ner_trainer(options, as_command):
    """Every step is on the clock."""
    with tempfile.TemporaryDirectory() as output:
        settings = {name: getattr(options, name) for name in ("train_file", "batch_size", "mixed_precision", "seed")}
        settings |= {"model_name_or_path": options.model, "num_train_epochs": 1, "output_dir": output}
        settings["validation_file"] = Path(options.train_file).with_name("few.jsonl")
        if as_command:
            command_line([f"--{name}={value}" for name, value in settings.items()])
        else:
            train(TrainConfig(**settings))
        return json.loads(Path(output, "metrics.json").read_text())["train"]["tokens_per_second"]


CONTENDERS = {
    "padded": partial(plain_loop, padded=True),
    "plain": plain_loop,
    "trainer": tuned_trainer,
    "library": partial(ner_trainer, as_command=False),
    "command": partial(ner_trainer, as_command=True),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("settings", type=lambda text: argparse.Namespace(**json.loads(text)))
    arguments = parser.parse_args()
    options = arguments.settings
    torch.manual_seed(options.seed)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) if options.traced else nullcontext() as trace:
        speed = CONTENDERS[arguments.contender](options)
    peak = peak_memory(torch.device("cuda" if ON_GPU else "cpu"))
    if trace:  # a CPU keeps no count of its tensors, so add up what the allocator reported
        events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
        peak = max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))
    print(json.dumps({"speed": speed, "peak": peak}))


if __name__ == "__main__":
    main()
