"""How far `predict` has come: a bar on a terminal, a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich import progress

from ner_trainer.console import counted, log, stderr
from ner_trainer.engine.progress import SECONDS_BETWEEN_LINES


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
