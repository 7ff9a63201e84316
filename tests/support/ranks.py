"""Run a function on N real processes, which find each other over gloo on loopback."""

import faulthandler
import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from pathlib import Path

from ner_trainer import TrainConfig, train

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preload"])


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def torch_variables(rank, world_size, port):
    if world_size == 1:
        return {}
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size}
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, **ranks}


def _rank_main(environment, folder, rank, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    with (folder / f"{rank}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.dump_traceback_later(300)  # shows where a rank hangs
    try:
        outcome = function(*arguments)
    except Exception as error:
        traceback.print_exc()
        outcome = error
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(outcome))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


class Ranks:
    """Processes that have been started. Leaving the `with` block kills what remains of them."""

    def __init__(self, world_size, function, *arguments, variables=torch_variables):
        self.scratch = tempfile.TemporaryDirectory()
        self.folder, port = Path(self.scratch.name), free_port()
        self.processes = []
        for rank in range(world_size):
            environment = {**os.environ, **{name: str(v) for name, v in variables(rank, world_size, port).items()}}
            process = CONTEXT.Process(target=_rank_main, args=(environment, self.folder, rank, function, arguments))
            process.start()
            self.processes.append(process)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        print(*(f"--- rank {rank}\n{self.log(rank)}" for rank in range(len(self.processes))), sep="\n")
        self.scratch.cleanup()

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    def log(self, rank=0):
        path = self.folder / f"{rank}.log"
        return path.read_text() if path.exists() else ""

    def wait_until(self, condition, seconds=120, while_running=True):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "timed out"
            assert self.processes[0].is_alive() or not while_running or condition(), "rank 0 has ended"
            time.sleep(0.001)

    def outcomes(self, seconds=400):
        """What each rank returned or raised; None for one that was killed."""
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
            assert not process.is_alive(), "a rank hangs"
        paths = (self.folder / f"{rank}.pickle" for rank in range(len(self.processes)))
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]


def outcomes_on(world_size, function, *arguments, **settings):
    with Ranks(world_size, function, *arguments, **settings) as ranks:
        return ranks.outcomes()


def train_with(options, prepare=None):
    if prepare:
        prepare()
    return train(TrainConfig(**options))


def train_on(world_size, options, prepare=None, **settings):
    """Rank 0's result. `prepare` runs first on each rank, to inject a fault."""
    if world_size == 1 and not prepare and not settings:
        return train_with(options)
    results = outcomes_on(world_size, train_with, options, prepare, **settings)
    for result in results:
        if isinstance(result, Exception):
            raise result
        assert result.metrics["train"]["world_size"] == world_size
    return results[0]


def own_rank():
    return int(os.environ.get("RANK", 0))
