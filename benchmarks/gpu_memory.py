"""The forecast of activations on a GPU, against the allocator's peak. With no GPU, against fake CUDA tensors.

Each family has two layers of a base model's width, and runs forward and backward on 16 rows of 512 subwords.
"""

import argparse
import json
import tempfile
from contextlib import nullcontext

import torch
from datasets import Dataset
from fake_cuda import pretend_to_have_a_gpu
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import AutoConfig

from ner_trainer import TrainConfig, read_corpus
from ner_trainer.commands.plan import ensure_tokenizer
from ner_trainer.engine.fake_tensors import LiveBytes, give_fake_tensors
from ner_trainer.engine.memory_estimate import DryRun, Hardware
from ner_trainer.engine.model import build_trainable, tune_for_training
from ner_trainer.runtime.batching import MicroBatch
from ner_trainer.runtime.devices import autocast, tensor_peak, without_cudnn_attention
from ner_trainer.tasks.ner.task import NerTask

BASE = {"num_hidden_layers": 2, "hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
FAMILIES = {
    "roberta": {**BASE, "max_position_embeddings": 514},
    "modernbert": {"num_hidden_layers": 2},
    "t5": {"num_layers": 2, "d_model": 768, "d_ff": 3072, "num_heads": 12},
    "deberta-v2": {**BASE, "relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 256},
    "gpt_neo": {"num_layers": 2, "hidden_size": 768, "num_heads": 12, "attention_types": [[["global", "local"], 1]]},
    "gpt2": {"n_layer": 2},
    "albert": BASE,
}
# Of 512 subwords and a little fewer, so that there is padding, and with it a mask. Four types make nine labels.
SENTENCES = [{"tokens": ["a"] * (256 - row), "ner_tags": [f"B-T{row % 4}"] * (256 - row)} for row in range(16)]
MICRO_BATCH = MicroBatch([[row] for row in range(len(SENTENCES))], 512)
GPU, ON_GPU = torch.device("cuda", 0), torch.cuda.is_available()


def reference_peak(task, config):
    inputs = task.splits["train"].collate(MICRO_BATCH)
    with torch.device(GPU if ON_GPU else "meta"):
        model = build_trainable(task, config, pretrained=False).train()
    tune_for_training(model, task, "cuda", "none")

    @without_cudnn_attention()  # during backward too, where checkpointed layers run again
    def step():
        with autocast(GPU, config.mixed_precision):
            loss = task.loss(model, inputs)
        loss.backward()

    with nullcontext() if ON_GPU else FakeTensorMode(allow_non_fake_inputs=True):
        inputs = {name: tensor.to(GPU) for name, tensor in inputs.items()}
        if ON_GPU:
            step()  # the gradients, and cuBLAS's workspace
            return tensor_peak(step, GPU)[1]
        with LiveBytes(give_fake_tensors(model, GPU), on_gpu=True) as live:
            step()
        return live.peak


def compare(family, precision, **options):
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(family, **FAMILIES[family]).save_pretrained(folder)
        config = TrainConfig(model_name_or_path=folder, max_length=512, mixed_precision=precision, **options)
        with ensure_tokenizer(config) as loadable:
            task = NerTask(loadable, {"train": read_corpus(Dataset.from_list(SENTENCES))})
    forecast = DryRun(task, config, Hardware("cuda", 0, precision)).activation_bytes(MICRO_BATCH)
    return {"forecast": forecast, "reference": reference_peak(task, config)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precisions", nargs="+", default=["fp16", "bf16", "no"])
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not ON_GPU:
        pretend_to_have_a_gpu()
    rows = {family: [compare(family, precision) for precision in options.precisions] for family in FAMILIES}
    rows["roberta, checkpointed"] = [compare("roberta", p, gradient_checkpointing=True) for p in options.precisions]
    if options.json:
        print(json.dumps(rows))
        return
    print(f"MiB as forecast, and on {torch.cuda.get_device_name(GPU) if ON_GPU else 'fake CUDA tensors'}\n")
    print("| | " + " | ".join(options.precisions) + " |\n" + "|---" * (1 + len(options.precisions)) + "|")
    for name, row in rows.items():
        pairs = ((cell["forecast"], cell["reference"]) for cell in row)
        print(f"| {name} | " + " | ".join(f"{a >> 20:,} / {b >> 20:,} ({a / b - 1:+.0%})" for a, b in pairs) + " |")


if __name__ == "__main__":
    main()
