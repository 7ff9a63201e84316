"""A plain PyTorch loop under Accelerate. ner_trainer only encodes the data and scores the model.

accelerate launch examples/plain_loop.py --train_file train.conll --validation_file dev.conll --output_dir out
"""

import argparse
import math
import os

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import set_seed
from transformers import AutoModelForTokenClassification, AutoTokenizer, DataCollatorForTokenClassification
from transformers.optimization import get_linear_schedule_with_warmup

from ner_trainer import Tagger, encode, evaluate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--train_file", action="append", required=True)
parser.add_argument("--output_dir", required=True)
for name in ("validation_file", "test_file", "checkpoint_dir"):  # a job passes the last, but this loop does not resume
    parser.add_argument(f"--{name}")
parser.add_argument("--model_name_or_path", default="sentence-transformers/all-MiniLM-L6-v2")
defaults = {"learning_rate": 2e-4, "num_train_epochs": 3.0, "batch_size": 32, "accumulation_steps": 2, "seed": 42}
for name, default in defaults.items():
    parser.add_argument(f"--{name}", type=type(default), default=default)
options = parser.parse_args()

# The precision comes from the launch config, or from `accelerate launch --mixed_precision bf16`.
accelerator = Accelerator(
    cpu=not torch.cuda.is_available(),  # without it, processes that have no GPU may each train alone
    gradient_accumulation_steps=options.accumulation_steps,
    kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
)
print(f"Rank {accelerator.process_index} of {accelerator.num_processes}: {accelerator.device}")  # for `azure rehearse`
set_seed(options.seed)

tokenizer = AutoTokenizer.from_pretrained(options.model_name_or_path)
windows = encode(options.train_file, tokenizer)
labels = dict(enumerate(windows.features["labels"].feature.names))
model = AutoModelForTokenClassification.from_pretrained(options.model_name_or_path, id2label=labels, dtype="float32")
model.config.ner_trainer = {"tag_scheme": "iob2"}  # so that Tagger decodes only valid sequences

# --batch_size counts the windows of one optimizer step, over all processes.
size = max(1, options.batch_size // (accelerator.num_processes * options.accumulation_steps))
loader = torch.utils.data.DataLoader(windows, size, True, collate_fn=DataCollatorForTokenClassification(tokenizer))
optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
steps = math.ceil(options.num_train_epochs * math.ceil(len(loader) / options.accumulation_steps))
steps = min(steps, int(os.environ.get("NER_TRAINER_MAX_TRAIN_STEPS", steps)))  # `azure rehearse` sets it
schedule = get_linear_schedule_with_warmup(optimizer, num_warmup_steps=steps // 10, num_training_steps=steps)

tagger = Tagger.from_model(model, tokenizer)  # it shares the model's weights, so it follows the training
model.train()
while schedule.last_epoch < steps:
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
        if schedule.last_epoch == steps:
            break
    if options.validation_file:  # on every process, since a sharded model needs them all for a forward pass
        f1 = evaluate(tagger, options.validation_file)["f1"]
        accelerator.print(f"Step {schedule.last_epoch} of {steps}: validation F1 {f1:.4f}")

if options.test_file:
    accelerator.print(f"Test F1 {evaluate(tagger, options.test_file)['f1']:.4f}")
weights = accelerator.get_state_dict(model)
if accelerator.is_main_process:
    accelerator.unwrap_model(model).save_pretrained(f"{options.output_dir}/model", state_dict=weights)
    tokenizer.save_pretrained(f"{options.output_dir}/model")
accelerator.end_training()
