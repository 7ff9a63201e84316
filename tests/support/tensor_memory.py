"""The peak of tensor memory in real training, as the CPU allocator itself reports it."""

from itertools import accumulate

from torch.profiler import ProfilerActivity, profile

from ner_trainer.engine.loop import Loop
from tests.support.ranks import train_with


def measured_peak(options):
    """Call this in a process of its own."""
    train, peaks = Loop.train, []

    def profiled(loop):
        replica = loop.replica
        held = [*replica.model.parameters(), *(p.grad for p in replica.parameters.values())]
        held += [moment for state in replica.optimizer.state.values() for moment in state.values()]
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
            while not loop.finished():
                loop.train_step(False)
        events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
        changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        peaks.append(sum(tensor.nbytes for tensor in held) + max(accumulate(changes)))
        train(loop)

    Loop.train = profiled
    train_with(options)
    return peaks[0]
