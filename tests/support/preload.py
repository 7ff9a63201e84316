"""What the fork server does once, so that a rank starts in a moment: the imports, and a run that fills the caches."""

import contextlib
import gc
import sys
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed.fsdp
import torch.distributed.optim

import ner_trainer.tasks.pairs  # noqa: F401
from ner_trainer import TrainConfig, train
from ner_trainer.commands.plan import planned_task
from ner_trainer.console import silenced
from ner_trainer.engine.memory_estimate import Forecaster, Hardware
from ner_trainer.runtime.pretrained import quiet_transformers
from tests.support.models import save_tiny_model
from tests.support.sample import sample_rows, write_csv

with contextlib.suppress(ImportError):  # Accelerate imports it, where it is installed, whenever a model is saved
    import deepspeed  # noqa: F401

if not torch.cuda.device_count():  # CUDA does not survive a fork
    with tempfile.TemporaryDirectory() as folder, silenced(), quiet_transformers():
        data, model = write_csv(Path(folder, "train.csv"), sample_rows("train")[:33]), save_tiny_model("bert", folder)
        usual = {"train_file": data, "model_name_or_path": model, "holdout_fraction": 0, "batch_size": 16, "dropout": 0}
        config = TrainConfig(**usual, num_train_epochs=2, output_dir=f"{folder}/out", mixed_precision="no")
        train(config)
        # torch remembers its fake operations by shape, which halves the dry run of the `options` fixture's runs.
        with planned_task(config, 1) as task_for:
            for ranks, max_tokens in product((1, 2, 3), (64, 256, "auto")):
                hardware = Hardware("cpu", 2**40, "no", ranks)
                Forecaster(task_for(None), replace(config, max_tokens=max_tokens), hardware).best()
    del sys.modules["ner_trainer.engine.fake_tensors"]  # a test needs to see it imported

gc.freeze()  # or each collection in a rank would walk, and so copy, all of this
