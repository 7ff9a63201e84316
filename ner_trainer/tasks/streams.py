"""MERGED."""

import re
import sys
import time
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

from rich import progress

from ner_trainer.config import TrainConfig
from ner_trainer.console import SECONDS_BETWEEN_LINES, counted, log, stderr
from ner_trainer.data.columns import TEXT_NAMES, named
from ner_trainer.data.records import ReadOptions
from ner_trainer.data.unlabelled import Text, TextColumn, Texts, Unlabelled, open_texts
from ner_trainer.errors import InputError
from ner_trainer.runtime.batching import batches_of

# --- was tasks/streams.py
# What the tasks share in `predict`: its request, its texts in batches, and its progress.

CHARACTERS_AT_ONCE = 2**18
RECORD_OVERHEAD = 32  # in characters, so that a batch of empty texts ends too

T = TypeVar("T")
Output = dict[str, Any]  # one line of JSON


class Request(NamedTuple):
    model: str
    data: Unlabelled | None  # with neither this nor a text, standard input
    text: str | None
    config: TrainConfig
    threshold: float = 0
    min_precision: float | None = None
    pretty: bool = False

    def require_input(self) -> None:
        if self.data is None and self.text is None and sys.stdin.isatty():
            raise InputError("There is no text to read. Pass a file or --text, or pipe text in.")

    def refuse_entity_options(self, purpose: str) -> None:
        if self.pretty or self.threshold or self.min_precision:
            raise InputError(
                f"{self.model} {purpose} and finds no entities. Drop --pretty, --threshold and --min_precision."
            )

    def open_texts(self, column: TextColumn | None = None) -> AbstractContextManager[Texts]:
        self.require_input()
        if self.text is not None:
            return nullcontext(Texts(iter([Text(self.text, {}, 1)])))
        return open_texts(self.data, ReadOptions.of(self.config), column)


def answer_texts(texts: Texts, answer: Callable[[list[str]], Iterable[Output]]) -> Iterator[list[Output]]:
    """Each answer is followed by its text's other fields."""
    with showing_progress(texts.lines) as advance:
        for batch in in_batches(texts.items, lambda item: len(item.text) + weight_of(item.fields)):
            answers = answer([item.text for item in batch])
            yield [with_fields(output, item.fields) for output, item in zip(answers, batch, strict=True)]
            advance(len(batch), batch[-1].line)


def weight_of(fields: Mapping[str, Any]) -> int:
    """In characters of text. Other fields wait in memory too, but take far less of it than a text in the model."""
    return len(str(fields)) // 16


def with_fields(output: Output, fields: Mapping[str, Any]) -> Output:
    for name, value in fields.items():
        while name in output:
            name = f"input_{name}"
        output[name] = value
    return output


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


# --- was tasks/texts.py
# Texts as a caller hands them to a trained model.

_SURROGATE = re.compile(r"[\ud800-\udfff]")


def strings_in(given: Any, taker: str, advice_for_lists: str = "") -> list[str]:
    """The items of any iterable, or a DataFrame's one column of texts."""
    pandas = sys.modules.get("pandas")  # whoever has a DataFrame has imported it
    if pandas and isinstance(given, pandas.DataFrame):
        names = list(given.columns)
        if len(columns := [0] if len(names) == 1 else named(names, TEXT_NAMES)) == 1:
            given = given.iloc[:, columns[0]]
    if isinstance(given, Mapping) or hasattr(given, "columns"):  # it would give the names of its columns
        kind = type(given).__name__
        raise InputError(f'{taker} takes strings, not a whole {kind}. Pass one column, as in data["text"].')
    texts = list(given) if isinstance(given, Iterable) else [given]
    if wrong := [type(item).__name__ for item in texts if not isinstance(item, str)]:
        advice = advice_for_lists if wrong[0] in ("list", "tuple", "ndarray") else ""
        raise InputError(f"{taker} takes a string or a list of strings, not {wrong[0]}. {advice}".strip())
    return texts


def sentences_in(given: Any, taker: str) -> tuple[list[list[str]], bool]:
    """One list of words, or several such, as several. With whether it was one."""

    def items_of(value: Any) -> list[Any]:
        is_table = isinstance(value, Mapping) or hasattr(value, "columns") or hasattr(value, "column_names")
        if is_table or isinstance(value, str | bytes) or not isinstance(value, Iterable):
            raise InputError(
                f"{taker} takes a list of words or a list of such lists, and found {type(value).__name__} in place of "
                'a list. Pass ["Ada", "left", "."], or one column, as in data["tokens"].'
            )
        return list(value)

    items = items_of(given)
    is_single = not items or isinstance(items[0], str)
    sentences = [items] if is_single else list(map(items_of, items))
    if wrong := [type(word).__name__ for words in sentences for word in words if not isinstance(word, str)]:
        raise InputError(f"{taker} takes words that are strings, not {wrong[0]}.")
    return sentences, is_single


def as_in_training(text: str) -> str:
    """Reading joins accents to their letters. Half an emoji, left where a text was cut, would stop a tokenizer."""
    return text if text.isascii() else unicodedata.normalize("NFC", _SURROGATE.sub("\ufffd", text))
