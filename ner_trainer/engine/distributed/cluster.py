"""This process's place among the others, and the few ways in which they talk. Every method is a collective."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ner_trainer.errors import InputError, NerTrainerError, TrainingError, first_line

HEARTBEAT_SECONDS = 0.5  # below the shortest --ddp_timeout

T = TypeVar("T")
NamedTensors = Iterable[tuple[str, Tensor]]


@dataclass(frozen=True)
class Cluster:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, values: Sequence[float]) -> list[float]:
        if self.world_size == 1:
            return list(values)
        return self.add_up(torch.tensor(values, dtype=torch.float64, device=self.device)).tolist()

    def add_up(self, tensor: Tensor) -> Tensor:
        """In place. Under NCCL the host does not wait for it."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return values

    def gather_on_main(self, value: T) -> list[T]:
        """The other ranks get an empty list."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size if self.is_main else []
        dist.gather_object(value, values or None, dst=0)
        return values

    def broadcast(self, value: T | None, source: int = 0) -> T:
        values = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values, source)
        return cast(T, values[0])

    def stream(self, tensors: NamedTensors, source: int = 0) -> Iterator[tuple[str, Tensor]]:
        """Send `source`'s tensors to every rank, one at a time, so that none has to hold them all."""
        if self.world_size == 1:
            yield from tensors
        elif self.rank == source:
            for name, tensor in tensors:
                self.broadcast((name, tensor.shape, tensor.dtype), source)
                dist.broadcast(tensor.to(self.device).contiguous(), source)
                yield name, tensor
            self.broadcast(None, source)
        else:
            while header := cast(Any, self.broadcast(None, source)):
                name, shape, dtype = header
                tensor = torch.empty(shape, dtype=dtype, device=self.device)
                dist.broadcast(tensor, source)
                yield name, tensor

    def together(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank. If it fails on one it fails on all, so that none is left waiting."""
        failure = None
        try:
            result = action()
        except Exception as error:
            failure = error
        self.share_failure(failure)
        return result

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone, and give its result or its failure to all."""
        return self.broadcast(self.together(lambda: action() if self.is_main else None))

    def patiently(self, action: Callable[[], T]) -> T:
        """As `together`, however long it takes: it runs in a thread, while the ranks go on answering each other."""
        outcome: Future[T] = Future()

        def work() -> None:
            try:
                outcome.set_result(action())
            except BaseException as error:
                outcome.set_exception(error)

        if self.world_size == 1:
            return action()
        threading.Thread(target=work, daemon=True).start()  # a daemon, or Ctrl-C would wait for it
        while any(self.gather(not wait([outcome], HEARTBEAT_SECONDS).done)):
            pass
        return self.together(outcome.result)

    def local_main_first(self, action: Callable[[], T], *, patiently: bool = False) -> T:
        """One rank a node fills that node's caches, and then the others read them."""
        run = self.patiently if patiently else self.together
        first = run(lambda: action() if self.local_rank == 0 else None)
        return run(lambda: cast(T, first) if self.local_rank == 0 else action())

    def share_failure(self, failure: Exception | None) -> None:
        """Raise on every rank if any has a failure."""
        report = None
        if failure is not None:
            report = (isinstance(failure, InputError), first_line(failure))
        reports = [(rank, found) for rank, found in enumerate(self.gather(report)) if found]
        if not reports:
            return
        first_rank, (is_input, message) = reports[0]
        error = failure or (InputError if is_input else TrainingError)(f"On rank {first_rank}: {message}")
        if isinstance(error, NerTrainerError):
            error.is_echo = self.rank != first_rank
        raise error
