"""MERGED."""

import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text as Styled

from ner_trainer.console import format_score
from ner_trainer.data.spans import Span, in_text_order, overlapping_pairs
from ner_trainer.storage import json_line
from ner_trainer.tasks.streams import Output

# --- was cli/printing.py
# Results, on standard output.


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """DeepSpeed and gloo log to standard output, from Python and from C++, where only results belong."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def print_json(value: Any) -> None:
    print(json_line(value), flush=True)


def print_table(table: Table) -> None:
    Console(markup=False, emoji=False, highlight=False).print(table)  # users' text is never markup


def print_scores(scores: dict[str, Any], title: str) -> None:
    if "per_type" not in scores:
        print_table(_by_name(scores, title))
        return
    print_table(_by_type(scores, title))
    if "f1_interval" in scores:  # a run that an earlier release finished has none
        print("  95% interval of F1: {} to {}".format(*map(format_score, scores["f1_interval"])))
        print("  By overlap: precision {}, recall {}, F1 {}".format(*map(format_score, scores["overlap"].values())))
    if "calibration_error" in scores:
        print(f"  Calibration error: {format_score(scores['calibration_error'])}")


def print_comparison(found: dict[str, Any]) -> None:
    numbers = (Column(name, justify="right") for name in ("F1 of A", "F1 of B", "B - A", "interval", "p"))
    table = Table(Column("type", overflow="fold"), *numbers, box=box.SIMPLE_HEAD)
    for name, row in [*found["per_type"].items(), ("all", found)]:
        difference = f"{row['difference']:+.4f}", "{:+.4f} to {:+.4f}".format(*row["interval"]), f"{row['p_value']:.4f}"
        table.add_row(name, f"{row['a']:.4f}", f"{row['b']:.4f}", *difference, style="bold" if row is found else None)
    print_table(table)
    Console(markup=False, emoji=False, highlight=False).print(found["verdict"], soft_wrap=True)


def print_distillation(found: dict[str, Any]) -> None:
    numbers = (Column(name, justify="right") for name in ("F1", "parameters", "MB", "sentences/s"))
    table = Table(found["split"], *numbers, box=box.SIMPLE_HEAD)
    for role in ("teacher", "student"):
        model = found[role]
        cells = model["f1"], model["parameters"], round(model["bytes"] / 1e6), round(model["sentences_per_second"])
        table.add_row(role, *("" if cell is None else format_score(cell) for cell in cells))
    print_table(table)
    print(f"  The student's F1 against the teacher: {format_score(found['agreement'])}")


def _by_name(scores: dict[str, Any], title: str) -> Table:
    table = Table(title, Column(justify="right"), box=box.SIMPLE_HEAD)
    for name, value in scores.items():
        table.add_row(name, format_score(value))
    return table


def _by_type(scores: dict[str, Any], title: str) -> Table:
    numbers = (Column(name, justify="right") for name in ("precision", "recall", "F1", "support"))
    table = Table(Column(title, overflow="fold"), *numbers, box=box.SIMPLE_HEAD)
    for name, row in [*scores["per_type"].items(), ("all", scores)]:
        cells = (format_score(row[key]) for key in ("precision", "recall", "f1", "support"))
        table.add_row(name, *cells, style="bold" if row is scores else None)
    return table


# --- was cli/predictions.py
# What `predict` prints: JSON Lines, or text with its entities highlighted.

COLOURS = ("cyan", "green", "yellow", "magenta", "blue", "red", "bright_cyan", "bright_green", "bright_magenta")
# A text must not steer the terminal, and half an emoji cannot be printed.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


def print_json_lines(outputs: list[Output]) -> None:
    for output in outputs:
        # JSON is UTF-8 in any locale. A lone surrogate becomes the escape that JSON has for it.
        sys.stdout.buffer.write(json_line(output).encode(errors="backslashreplace") + b"\n")
    sys.stdout.buffer.flush()


def print_highlighted(outputs: list[Output]) -> None:
    """The brackets say as much where there is no colour."""
    console = Console(soft_wrap=True)
    for output in outputs:
        scores = {Span(found["start"], found["end"], found["label"]): found["score"] for found in output["entities"]}
        console.print(_highlighted(_UNPRINTABLE.sub("\ufffd", output["text"]), scores))


def _highlighted(text: str, scores: dict[Span, float]) -> Styled:
    """Brackets that cross would read as nested, so theirs are numbered."""
    spans = in_text_order(scores)
    crossing = {span for one, other, kind in overlapping_pairs(spans) if kind == "crossing" for span in (one, other)}
    numbers = {span: f"#{number} " for number, span in enumerate(in_text_order(crossing), 1)}
    # At one place, what ends comes before what starts, and the inner ends first.
    edges = [(span.end, False, span) for span in reversed(spans)] + [(span.start, True, span) for span in spans]
    shown, done, opened_at = Styled(), 0, {}
    for place, opens, span in sorted(edges, key=lambda edge: edge[0]):
        shown.append(text[done:place])
        done, number = place, numbers.get(span, "")
        if opens:
            opened_at[span] = len(shown)
            shown.append(f"[{number}")
        else:
            colour = COLOURS[zlib.crc32(span.type.encode()) % len(COLOURS)]
            shown.append("]").stylize_before(f"bold {colour}", opened_at[span])
            shown.append(f"({number}{span.type} {scores[span]:.2f})", f"not bold {colour}")
    return shown.append(text[done:])
