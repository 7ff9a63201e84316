"""The peak of tensor memory in real training, as the CPU allocator itself reports it."""

from itertools import accumulate

import pytest
from torch.profiler import ProfilerActivity, profile

from ner_trainer.engine.loop import Loop
from tests.support.ranks import train_with


class Measured(Exception):
    """Carries the measurement out of `train`, and ends the run."""


def measured_peak(options):
    """Train, and return the most bytes that tensors held at once. It needs a process of its own."""
    return sum(measured_memory(options))


def measured_memory(options):
    """Train, and return the bytes held between steps and the peak above them. It needs a process of its own."""

    def profiled(loop):
        replica = loop.replica
        replica.model.train()
        held = [*replica.model.parameters(), *(p.grad for p in replica.parameters.values() if p.grad is not None)]
        held += [moment for state in replica.optimizer.state.values() for moment in state.values()]
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
            while not loop.finished():
                loop.train_step(False)
        events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
        changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        raise Measured(sum(tensor.nbytes for tensor in held), max(accumulate(changes)))

    Loop.train = profiled
    with pytest.raises(Measured) as caught:
        train_with(options)
    return caught.value.args
