"""What `predict` prints: JSON Lines that read back as training data, or highlighted text."""

import json
import re
import sys
import zlib

from rich.console import Console
from rich.text import Text as Styled

from ner_trainer.tasks.streams import Tagged

COLOURS = ("cyan", "green", "yellow", "magenta", "blue", "red", "bright_cyan", "bright_green", "bright_magenta")
# A text must not steer the terminal, and half an emoji cannot be printed.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


def print_records(tagged: Tagged) -> None:
    for (text, fields, _), entities in tagged:
        record = {"text": text, "entities": entities}
        for name, value in fields.items():
            while name in record:
                name = f"input_{name}"
            record[name] = value
        # JSON is UTF-8 in any locale. A lone surrogate becomes the escape that JSON has for it.
        sys.stdout.buffer.write(json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
    sys.stdout.buffer.flush()


def print_highlighted(tagged: Tagged) -> None:
    """The brackets say as much where there is no colour."""
    console = Console(soft_wrap=True)
    for item, entities in tagged:
        text, shown, done = _UNPRINTABLE.sub("\ufffd", item.text), Styled(), 0
        for entity in entities:
            colour = COLOURS[zlib.crc32(entity["label"].encode()) % len(COLOURS)]
            shown.append(text[done : entity["start"]])
            shown.append(f"[{text[entity['start'] : entity['end']]}]", f"bold {colour}")
            shown.append(f"({entity['label']} {entity['score']:.2f})", colour)
            done = entity["end"]
        console.print(shown.append(text[done:]))
