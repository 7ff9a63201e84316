import sys
from argparse import Namespace
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ner_trainer.cli.parsing import Parser, config_from
from ner_trainer.cli.printing import print_json
from ner_trainer.data.textfile import read_lines
from ner_trainer.errors import InputError

TEXTS_AT_ONCE = 256


def add_arguments(parser: Parser) -> None:
    parser.add_argument("model", help="A trained model's folder, or its name on the hub.")
    parser.add_argument("file", nargs="?", help="A text a line. Default: standard input.")
    parser.add_argument("--text", help="One text, in place of a file.")
    parser.add_options(["max_length", "mixed_precision", "use_cpu"])


def run(arguments: Namespace) -> None:
    config, texts = config_from(arguments), _texts(arguments.file, arguments.text)
    from ner_trainer.inference.tagger import Tagger

    tagger = Tagger.from_pretrained(
        arguments.model,
        device="cpu" if config.use_cpu else None,
        max_length=config.max_length,
        mixed_precision=config.mixed_precision,
    )
    while batch := list(islice(texts, TEXTS_AT_ONCE)):
        for text, entities in zip(batch, tagger(batch), strict=True):
            print_json({"text": text, "entities": entities})


def _texts(file: str | None, text: str | None) -> Iterator[str]:
    if text is not None:
        if file:
            raise InputError("Both a file and --text are given. Pass one of them.")
        return iter([text])
    if file in (None, "-") and sys.stdin.isatty():
        raise InputError("There is no text to tag. Pass a file or --text, or pipe text in.")
    if file and file != "-" and not Path(file).is_file():
        raise InputError(f"There is no file {file}. Check the path, or pass a text with --text.")
    lines = read_lines(Path(file)) if file and file != "-" else sys.stdin
    return (line.rstrip("\r\n") for line in lines)
