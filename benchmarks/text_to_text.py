"""Text to text against transformers' Seq2SeqTrainer: the same settings, each in its own process, in turn.

Each contender's first step is off the clock. Plain transformers generates from both saved models.
"""

import argparse
import json
import math
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from contenders import ON_GPU, Clock, time_our_steps
from harness import ratios, run_python, spread
from sacrebleu import corpus_bleu

from ner_trainer import read_corpus
from ner_trainer.cli import main as command_line
from ner_trainer.runtime.devices import native_precision

SETTINGS = {"learning_rate": 3e-4, "weight_decay": 0.01, "max_grad_norm": 1.0}
WARM_UP, LONGEST, GENERATED_AT_ONCE = 0.1, 128, 128
TITLES = {"trainer": "`Seq2SeqTrainer`", "grouped": "`Seq2SeqTrainer`, grouped by length", "ours": "ner_trainer"}


def read(path):
    return read_corpus(path, task="text2text", on_bad_rows="skip")


def trainer(options, clock, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    examples = [
        tokenizer(row["source"], text_target=row["target"], truncation=True, max_length=LONGEST)
        for row in read(options.train_file)
    ]
    steps = options.epochs * math.ceil(len(examples) / options.batch_size)

    class Timed(transformers.Seq2SeqTrainer):
        def training_step(self, model, inputs, *arguments):
            self.subwords = inputs["attention_mask"].sum() + (inputs["labels"] >= 0).sum()
            return super().training_step(model, inputs, *arguments)

    class Steps(transformers.TrainerCallback):
        def on_step_end(self, arguments, state, control, **_):
            clock.step(timed.subwords)
            if state.global_step == state.max_steps:
                clock.stop()

    arguments = transformers.Seq2SeqTrainingArguments(
        folder,
        num_train_epochs=options.epochs,
        per_device_train_batch_size=options.batch_size,
        train_sampling_strategy="group_by_length" if options.one == "grouped" else "random",
        warmup_steps=int(WARM_UP * steps),
        optim="adamw_torch_fused",
        bf16=options.mixed_precision == "bf16",
        use_cpu=not ON_GPU,
        seed=options.seeds[0],
        logging_nan_inf_filter=False,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **SETTINGS,
    )
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(options.model)
    collate = transformers.DataCollatorForSeq2Seq(tokenizer, model, pad_to_multiple_of=8 if ON_GPU else None)
    timed = Timed(model, arguments, collate, examples, processing_class=tokenizer, callbacks=[Steps])
    timed.train()
    timed.save_model(f"{folder}/model")


def ours(options, clock, folder):
    time_our_steps(clock)
    settings = {name: getattr(options, name) for name in ("train_file", "epochs", "batch_size", "mixed_precision")}
    settings |= SETTINGS | {"model_name_or_path": options.model, "warmup_ratio": WARM_UP, "seed": options.seeds[0]}
    settings |= {"task": "text2text", "max_source_length": LONGEST, "max_target_length": LONGEST, "output_dir": folder}
    settings |= {"holdout_fraction": 0, "on_bad_rows": "skip"}
    if command_line(["train", *(f"--{name}={value}" for name, value in settings.items())]):
        sys.exit("Training failed.")


def bleu(folder, test_file):
    device = "cuda" if ON_GPU else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).to(device)
    rows, written = sorted(read(test_file), key=lambda row: len(row["source"])), []
    for start in range(0, len(rows), GENERATED_AT_ONCE):
        sources = [row["source"] for row in rows[start : start + GENERATED_AT_ONCE]]
        inputs = tokenizer(sources, padding=True, truncation=True, max_length=LONGEST, return_tensors="pt").to(device)
        generated = model.generate(**inputs, max_new_tokens=LONGEST, num_beams=1)
        written += tokenizer.batch_decode(generated, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return corpus_bleu(written, [[row["target"] for row in rows]]).score


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train_file")
    parser.add_argument("test_file")
    parser.add_argument("--model", default="google-t5/t5-small")
    precision = native_precision(torch.device("cuda" if ON_GPU else "cpu"))
    parser.add_argument("--mixed_precision", choices=["no", "bf16"], default="bf16" if precision == "bf16" else "no")
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--baselines", nargs="+", choices=["trainer", "grouped"], default=["trainer", "grouped"])
    parser.add_argument("--one", choices=TITLES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        with tempfile.TemporaryDirectory() as folder:
            (ours if options.one == "ours" else trainer)(options, clock := Clock(), folder)
            print(json.dumps({"speed": clock.speed, "bleu": bleu(Path(folder, "model"), options.test_file)}))
        return
    found = {name: [] for name in (*options.baselines, "ours")}
    for seed in options.seeds:
        for name in found:
            found[name].append(run_python(*sys.argv, "--one", name, "--seeds", seed))
            print(f"seed {seed}, {name}: {found[name][-1]}", flush=True)
    test = read(options.test_file)
    print(f"\nCopying the source scores {corpus_bleu(list(test['source']), [list(test['target'])]).score:.2f}.\n")
    print("| | Test BLEU | Subwords/s | Ours is, times as fast |\n|---|---|---|---|")
    speeds = {name: [result["speed"] for result in results] for name, results in found.items()}
    for name, results in found.items():
        score, speed = spread(result["bleu"] for result in results), spread(speeds[name], ",.0f")
        print(f"| {TITLES[name]} | {score} | {speed} | {ratios(speeds['ours'], speeds[name])} |")


if __name__ == "__main__":
    main()
