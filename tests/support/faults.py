"""Faults to inject. Each patches the process that calls it, so use them as `prepare` on ranks of their own."""

import os
import signal
from datetime import timedelta
from functools import partial

import torch

from ner_trainer.engine.loop import Loop
from ner_trainer.tasks.ner.task import NerTask
from tests.support.ranks import own_rank

current = {"step": None}


def before_each_step(action, *, after_saves=True):
    """With `after_saves`, what has been saved is on the disk by then, and belongs to the step before."""
    train_step = Loop.train_step

    def patched(loop, *arguments):
        if after_saves:
            loop.checkpointer.close()
        current["step"] = loop.state.step
        action(loop)
        return train_step(loop, *arguments)

    Loop.train_step = patched


def around_loss(wrapper, rank=None):
    """Call `wrapper(step, loss_function, model, inputs)` in place of the loss during training."""
    loss = NerTask.loss
    before_each_step(lambda loop: None)

    def patched(task, model, inputs):
        if current["step"] is None or rank not in (None, own_rank()):
            return loss(task, model, inputs)
        return wrapper(current["step"], partial(loss, task), model, inputs)

    NerTask.loss = patched


def out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory (injected)")


def failing_mid_backward(loss, model, inputs):
    """The last layer's gradients are in place when the error comes."""

    def arm(module, arguments, output):
        output.register_hook(out_of_memory)

    with model.bert.encoder.layer[0].output.register_forward_hook(arm):
        return loss(model, inputs)


def signal_at_step(step, number=signal.SIGKILL, rank=None):
    def send(loop):
        if loop.state.step == step and rank in (None, own_rank()):
            os.kill(os.getpid(), number)

    before_each_step(send)


def freeze_at_step(step):
    """Rank 1 stops, and the group's timeout is cut only then: from the start, a slow import would pass it.

    NCCL and torch 2.7's gloo ignore the cut, and wait out --ddp_timeout.
    """

    def freeze(loop):
        if loop.state.step == step:
            torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=2))
            if own_rank() == 1:
                os.kill(os.getpid(), signal.SIGSTOP)

    before_each_step(freeze)
