"""What the fork server imports once, so that a rank starts in a moment."""

import contextlib

import torch._dynamo
import torch.distributed.fsdp
import torch.distributed.optim  # noqa: F401
import transformers.models.bert.modeling_bert  # noqa: F401

import ner_trainer.training  # noqa: F401

with contextlib.suppress(ImportError):  # Accelerate imports it, where it is installed, whenever a model is saved
    import deepspeed  # noqa: F401
