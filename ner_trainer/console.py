"""Messages for people, on standard error: rich on a terminal, plain timestamped lines in a log."""

import logging
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from numbers import Integral, Real
from pathlib import Path
from typing import IO, Any, cast

from rich.console import Console
from rich.text import Text

SECONDS_BETWEEN_LINES = 30
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but the tab and the line feed


class _StandardError:
    """Writes to whatever `sys.stderr` is at the moment, and ignores errors, so that a closed pipe ends no run."""

    @property
    def stream(self) -> Any:
        """Return the real standard error, behind any proxy that a progress bar has put there."""
        return getattr(sys.stderr, "rich_proxied_file", sys.stderr)  # a progress bar puts a proxy there

    @property
    def encoding(self) -> str:
        return getattr(self.stream, "encoding", "utf-8")

    def isatty(self) -> bool:
        return self.stream is not None and not self.stream.closed and bool(self.stream.isatty())

    def write(self, text: str) -> None:
        """Write and flush, or discard the text if standard error is closed or broken."""
        with suppress(AttributeError, ValueError):  # it is None, or closed
            try:
                self.stream.write(text)
                self.stream.flush()
            except OSError:
                # Other libraries write there too, and Python flushes it at exit.
                os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())

    def flush(self) -> None:
        """Do nothing, since `write` has flushed."""


log = logging.getLogger("ner_trainer")
# In a notebook rich would make each line a block of HTML.
stderr = Console(file=cast(IO[str], _StandardError()), force_jupyter=False, highlight=False, markup=False, emoji=False)

# Pass as `extra=` for what happens on one rank alone; other messages come from rank 0 only.
EVERY_RANK = {"every_rank": True}


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Print a message: with the time in a log, and in colour on a terminal."""
        warning = record.levelno >= logging.WARNING
        message = ("WARNING: " if warning else "") + escape_controls(record.getMessage())
        if not stderr.is_terminal:
            message = f"{logging.Formatter().formatTime(record, '%Y-%m-%d %H:%M:%S')} {message}"
        stderr.print(Text(message, style="bold yellow" if warning else ""), soft_wrap=True)


@contextmanager
def showing_messages(*, even_if_configured: bool = False) -> Iterator[None]:
    """Show our messages for a while, unless the application has set up logging and so decides for itself."""
    if log.hasHandlers() and not even_if_configured:
        yield
        return
    handler, level, propagate = _Handler(), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(level or logging.INFO)
    log.propagate = False  # some libraries configure the root logger on import, which would repeat every line
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


@contextmanager
def logging_as_rank(rank: int) -> Iterator[None]:
    """Log as this rank: hide the messages of every rank but 0, unless they are marked `EVERY_RANK`."""

    def passes(record: logging.LogRecord) -> bool:
        """Tell whether this rank may print a log record."""
        return rank == 0 or hasattr(record, "every_rank")

    log.addFilter(passes)
    try:
        yield
    finally:
        log.removeFilter(passes)


@contextmanager
def silenced(name: str = log.name, below: int = logging.ERROR) -> Iterator[None]:
    """Hide a logger's messages below a level, for the length of the block."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(below)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def muted_stderr() -> Iterator[None]:
    """Discard all that is written to standard error, even by C++ code, which bypasses Python's logging."""
    with ExitStack() as stack:
        if sys.__stderr__:  # else the process was started without one
            stack.callback(os.close, kept := os.dup(2))
            stack.callback(os.dup2, kept, 2)
            os.dup2(stack.enter_context(Path(os.devnull).open("wb")).fileno(), 2)
        yield


def escape_controls(text: str) -> str:
    """Spell out control characters, so that a file's name or its text cannot drive the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def gib(size: float) -> str:
    """Format a number of bytes in GiB."""
    return f"{size / 2**30:.2f} GiB"


def file_size(size: int) -> str:
    """Format a number of bytes in the largest unit that fits."""
    power = min(3, max(0, size.bit_length() - 1) // 10)
    return f"{size / 1024**power:,.1f} {'KMG'[power - 1]}iB" if power else counted(size, "byte")


def counted(count: int, noun: str) -> str:
    """Format a count with its noun, as in "1 file" and "2,000 files"."""
    plural = noun[:-1] + "ies" if noun.endswith("y") else noun + ("es" if noun.endswith(("s", "ch")) else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def format_score(score: Any) -> str:
    """Format a score in one way for logs, tables, the model card and the report."""
    if not isinstance(score, Real) or not math.isfinite(score):
        return "undefined"
    if isinstance(score, Integral):
        return f"{score:,}"
    return f"{score:.4f}" if score == 0 or 1e-3 <= abs(float(score)) < 1e6 else f"{score:.3e}"
