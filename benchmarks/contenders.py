"""One epoch of one contender of speed.py. Prints its real tokens a second and its peak memory, as JSON.

Every contender's first step is off the clock, and so is whatever it compiles before that. Each imports only what it
needs, since speed.py also times the whole process.
"""

import argparse
import itertools
import json
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from functools import partial


class Clock:
    """Is told of each step as it ends. It waits for the device only at the first and at the last."""

    def __init__(self):
        self.tokens, self.started = 0, None

    def step(self, tokens):
        if self.started:
            self.tokens += tokens
        else:
            self.started = now()

    def stop(self):
        self.speed = int(self.tokens) / (now() - self.started)


def now():
    if (cuda := sys.modules["torch"].cuda).is_available():
        cuda.synchronize()
    return time.perf_counter()


def baseline(name, options, clock, **settings):
    import baselines
    import torch

    torch.manual_seed(options.seed)
    getattr(baselines, name)(options, clock, **settings)


def time_our_steps(clock):
    from ner_trainer.engine.loop import Loop

    train_step = Loop.train_step

    def timed_step(loop, *arguments):
        if loop.config.torch_compile and not loop.worker.compiled:
            raise SystemExit("It was to be timed compiled, and runs eagerly.")
        step = train_step(loop, *arguments)
        clock.step(int(loop.worker.examples.sizes[loop.batches[loop.state.step - 1]].sum()))
        if loop.state.step == loop.total_steps:
            clock.stop()
        return step

    Loop.train_step = timed_step


@contextmanager
def our_settings(options):
    with tempfile.TemporaryDirectory() as output:
        names = ("train_file", "validation_file", "batch_size", "mixed_precision", "seed")
        settings = {name: getattr(options, name) for name in names} | {"torch_compile": options.compiled}
        yield settings | {"model_name_or_path": options.model, "num_train_epochs": 1, "output_dir": output}


def library(options, clock):
    from ner_trainer import TrainConfig, train

    time_our_steps(clock)
    with our_settings(options) as settings:
        train(TrainConfig(**settings))


def command(options, clock):
    from ner_trainer import cli
    from ner_trainer.cli import commands

    def import_and_time(module, load=commands.import_for_good):
        """Attach the clock only when the command has loaded torch in its own way."""
        load(module)
        time_our_steps(clock)

    commands.import_for_good = import_and_time
    with our_settings(options) as settings:
        if status := cli.main([f"--{name}={value}" for name, value in settings.items()]):
            sys.exit(status)


CONTENDERS = {
    "padded": partial(baseline, "plain_loop", padded=True),
    "plain": partial(baseline, "plain_loop"),
    "trainer": partial(baseline, "tuned_trainer"),
    "library": library,
    "command": command,
}


def tracing_tensors():
    from torch.profiler import ProfilerActivity, profile

    return profile(activities=[ProfilerActivity.CPU], profile_memory=True)


def peak_bytes(trace):
    """Return the peak of tensor memory if it was traced, else that of the GPU, else the resident one."""
    if trace:  # a CPU keeps no count of its tensors, so add up what the allocator reported
        events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
        return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))
    import torch

    from ner_trainer.runtime.devices import peak_memory

    return peak_memory(torch.device("cuda" if torch.cuda.is_available() else "cpu"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("settings", type=lambda text: argparse.Namespace(**json.loads(text)))
    arguments = parser.parse_args()
    with tracing_tensors() if arguments.settings.traced else nullcontext() as trace:
        CONTENDERS[arguments.contender](arguments.settings, clock := Clock())
    print(json.dumps({"speed": clock.speed, "peak": peak_bytes(trace)}))


if __name__ == "__main__":
    main()
