"""What `predict` prints: JSON Lines, or text with its entities highlighted."""

import re
import sys
import zlib

from rich.console import Console
from rich.text import Text as Styled

from ner_trainer.data.text.overlaps import in_text_order, overlapping_pairs
from ner_trainer.data.text.tags import Span
from ner_trainer.storage import json_line
from ner_trainer.tasks.streams import Output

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
