"""What the tasks share in `predict`: its request, the size of a batch, and its progress."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

from rich import progress

from ner_trainer.config import TrainConfig
from ner_trainer.console import SECONDS_BETWEEN_LINES, counted, log, stderr
from ner_trainer.runtime.batching import batches_of

CHARACTERS_AT_ONCE = 2**18
RECORD_OVERHEAD = 32  # in characters, so that a batch of empty texts ends too

T = TypeVar("T")
Output = dict[str, Any]  # one line of JSON


class Request(NamedTuple):
    model: str
    file: str | None  # with neither this nor a text, standard input
    text: str | None
    threshold: float
    pretty: bool
    config: TrainConfig


def in_batches(texts: Iterable[T], characters_of: Callable[[T], int]) -> Iterator[list[T]]:
    return batches_of(texts, lambda text: characters_of(text) + RECORD_OVERHEAD, CHARACTERS_AT_ONCE)


@contextmanager
def showing_progress(total_lines: int | None) -> Iterator[Callable[[int, int], None]]:
    """Gives a function that is told how many more texts are done, and the line that they reach."""
    # Results that scroll on the same terminal would tear the bar, and show the progress themselves.
    visible = stderr.is_terminal and not sys.stdout.isatty()
    bar = progress.Progress(console=stderr, transient=True, redirect_stdout=False)
    task, done, last_line = bar.add_task("starting", total=total_lines), 0, time.monotonic()

    def advance(texts: int, line: int) -> None:
        nonlocal done, last_line
        done += texts
        bar.update(task, completed=line, description=counted(done, "text"))
        if not stderr.is_terminal and time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            log.info(f"Done with {counted(done, 'text')}" + (f" ({line / total_lines:.0%})" if total_lines else ""))
            last_line = time.monotonic()

    with bar if visible else nullcontext():
        yield advance
