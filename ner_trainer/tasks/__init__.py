"""What a model can learn, which of those tasks a saved model does, and raw texts on their way through one.

Each task in `config.TASKS` is a package here, with the functions of `TaskPackage`. A saved model names its task among
the settings that ner_trainer adds to its config.json.
"""

from __future__ import annotations

import json
import sys
import time
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, cast

from rich import progress

from ner_trainer.config import DEFAULT_TASK, TASKS, TrainConfig
from ner_trainer.console import SECONDS_BETWEEN_LINES, counted, log, stderr
from ner_trainer.data.columns import TEXT_NAMES, columns_named
from ner_trainer.data.records import BY_MODEL, VERSION_KEY, ReadOptions, Record, without_surrogates
from ner_trainer.data.unlabelled import Text, TextColumn, Texts, Unlabelled, open_texts
from ner_trainer.engine.task import Examples, Scores, Task
from ner_trainer.errors import InputError
from ner_trainer.runtime.batching import ModelConfig, batches_of
from ner_trainer.storage import check_format_version

if TYPE_CHECKING:  # an exported model runs without it
    from datasets import Dataset

    from ner_trainer.data.fingerprints import Fingerprints, RowMask

SETTINGS_KEY = "ner_trainer"
FORMAT_VERSION = 3
EXPORTED_AS = "onnx"  # the key in an exported model's settings; its value is "fp32" or "int8"

Identities = Sequence[Mapping[str, Any]]


MAX_BATCH_CHARACTERS = 2**18
RECORD_OVERHEAD = 32  # in characters, so that a batch of empty texts ends too
TRUNCATED = "truncated_texts"  # the key of an answer that lists those of its texts that were cut

T = TypeVar("T")
Output = dict[str, Any]  # one line of JSON
Partners = Sequence[str | None] | None  # for each text, the second text of its pair, if it has one


class SavedModel(Protocol):
    """A saved model, loaded to be scored on labelled data."""

    @abstractmethod
    def predict(self, corpus: Dataset) -> tuple[Examples, list[Any]]:
        """Encode a corpus, and return its examples with a prediction for each."""


class ScoredByRow(Examples, Protocol):
    """The examples of a task in this package, which can score a part of their corpus."""

    @abstractmethod
    def score_rows(self, predictions: Sequence[Any], rows: RowMask) -> Scores:
        """Score only these rows of the corpus, given the predictions for all examples."""


class TaskPackage(Protocol):
    """The functions in a task's `__init__.py`, through which the commands and the servers reach it."""

    def build(
        self,
        config: TrainConfig,
        corpora: Mapping[str, Dataset],
        earlier: Identities = (),
        split_from: Sequence[Fingerprints] = (),
    ) -> Task:
        """Build the `Task` that `train` and `plan` give to the engine.

        If it resumes one of the `earlier` runs, which an older release began, it reads the data as that release did.
        Partial labels are not trained on where a run of `split_from` held their text out.
        """

    def dummy_records(self, config: TrainConfig, words: list[str]) -> list[Record]:
        """Make a few training records whose texts are these words, for `plan` without data."""

    def recognises(self, model: str, config: ModelConfig) -> bool:
        """Tell whether a model that does not name its task does this one."""

    def load(self, model: str, config: TrainConfig) -> SavedModel:
        """Load a saved model for `evaluate`."""

    def load_answering_model(self, model: str, config: TrainConfig) -> AnsweringModel:
        """Load a saved model to run on raw texts, for `predict` and for every server."""

    def predict(self, request: Request) -> Iterator[list[Output]]:
        """Read the request's texts, and yield that model's answers a batch at a time."""


def package_of(task: str) -> TaskPackage:
    """Import the package of the task with this name."""
    return cast(TaskPackage, import_module(f"{__name__}.{task}"))


def task_of(model: Model, config: TrainConfig | None = None) -> str:
    """Return the name of the task that the options ask for, or else of the one that the model does."""
    if config and config.task != DEFAULT_TASK:
        return config.task
    model_config = read_config(model)
    if (saved := saved_settings(model_config).get("task")) is None:
        # NER is asked first, so a tagger never imports the other tasks, which need torch, datasets and scipy.
        return next((task for task in TASKS if package_of(task).recognises(str(model), model_config)), DEFAULT_TASK)
    if saved not in TASKS:
        raise InputError(f"{model} was trained for --task {saved}, which this ner_trainer lacks. Upgrade it.")
    return str(saved)


def read_config(name: Model) -> ModelConfig:
    """Read any model's config.json. An ONNX export's is read without transformers, which is slow and large."""
    if not isinstance(name, str):
        return name.config
    if config := _read_exported_config(name):
        return config
    if missing := [module for module in ("torch", "transformers") if not find_spec(module)]:
        raise InputError(
            f"{name} is not a folder with an exported model's config.json, and any other model needs "
            f"{' and '.join(missing)}. Check the path, or in your clone of ner_trainer, run: pip install ."
        )
    from ner_trainer.runtime.pretrained import load_config

    return load_config(name)


def is_exported(name: str) -> bool:
    """Tell whether a model is a folder that `export` wrote as ONNX."""
    return _read_exported_config(name) is not None


def _read_exported_config(name: str) -> ModelConfig | None:
    """Read the config.json of an ONNX export. Return None for any other model."""
    try:
        saved = json.loads(Path(name, "config.json").read_bytes())
        if EXPORTED_AS not in saved[SETTINGS_KEY]:
            return None
    except (OSError, ValueError, KeyError, TypeError):  # transformers knows the hub, and says what is wrong
        return None
    # GPT-2's family saves the limit under a name of its own.
    defaults = {"architectures": None, "id2label": None, "max_position_embeddings": saved.get("n_positions")}
    return SimpleNamespace(**defaults | {"model_type": ""} | saved | {"name_or_path": name})


def saved_settings(config: ModelConfig) -> dict[str, Any]:
    """Return ner_trainer's settings in a model's config, empty for a model from elsewhere. Refuse a newer format."""
    settings: dict[str, Any] = getattr(config, SETTINGS_KEY, {})
    check_format_version(settings, str(config.name_or_path), FORMAT_VERSION)
    return settings


def record_settings(config: ModelConfig, **settings: Any) -> None:
    """Replace ner_trainer's settings in a model's config, so that they are saved with the model."""
    setattr(config, SETTINGS_KEY, {**settings, "format_version": FORMAT_VERSION})


def saved_column_options(model: Model) -> dict[str, str]:
    """Return the options that named the columns in a model's training. Only text to text records them."""
    return dict(saved_settings(read_config(model)).get("columns", {}))


class LoadedModel(Protocol):
    """A `Tagger`, as code that knows no task sees it. `str` gives its name for messages."""

    @property
    def config(self) -> ModelConfig: ...


Model = str | LoadedModel  # a string is a folder, or a name on the hub


class AnsweringModel(ABC):
    """A task's one way from texts to output objects. `predict`, the MLflow model and the endpoint all use it."""

    takes_pairs = False  # whether `answer` reads its `partners`

    @abstractmethod
    def answer(self, texts: Sequence[str], partners: Partners = None) -> list[Output]:
        """Run the model on texts, and return an output object for each. `mark_cut_texts` names any that were cut."""

    def warn_of_cut_texts(self) -> None:
        """Warn of the texts that were truncated since the last call. By default none ever are."""
        return


class Request(NamedTuple):
    """What `predict` is asked to do."""

    model: Model
    data: Unlabelled | None  # with neither this nor a text, standard input
    text: str | None
    config: TrainConfig
    threshold: float = 0
    min_precision: float | None = None
    min_recall: float | None = None
    pretty: bool = False

    @property
    def limits(self) -> dict[str, Any]:
        """Return the options that decide which entities a tagger gives."""
        return {"threshold": self.threshold, "min_precision": self.min_precision, "min_recall": self.min_recall}

    def require_input(self) -> None:
        """Refuse a request with no file and no text when nothing is piped in either."""
        if self.data is None and self.text is None and sys.stdin.isatty():
            raise InputError("There is no text to read. Pass a file or --text, or pipe text in.")

    def refuse_entity_options(self, purpose: str) -> None:
        """Refuse the options that only a tagger takes. `purpose` says what this model does instead."""
        if self.pretty or any(self.limits.values()) or self.config.terms:
            raise InputError(
                f"{self.model} {purpose} and finds no entities. "
                "Drop --pretty, --threshold, --min_precision, --min_recall and --terms."
            )

    def open_texts(self, column: TextColumn | None = None) -> AbstractContextManager[Texts]:
        """Open the one text, the data or standard input as a stream of texts."""
        self.require_input()
        if self.text is not None:
            return nullcontext(Texts(iter([Text(self.text, {}, 1)])))
        return open_texts(self.data, ReadOptions.of(self.config), column)


def answer_texts(texts: Texts, model: AnsweringModel) -> Iterator[list[Output]]:
    """Yield the model's answers a batch at a time, each followed by its record's other fields. Show the progress."""
    with showing_progress(texts.lines) as advance:
        for batch in in_batches(texts.items, lambda item: len(item.text) + size_of_fields(item.fields)):
            answers = model.answer([item.text for item in batch])
            yield [add_input_fields(output, item.fields) for output, item in zip(answers, batch, strict=True)]
            advance(len(batch), batch[-1].line)
    model.warn_of_cut_texts()


def in_batches(texts: Iterable[T], characters_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Cut a stream of texts into batches of a bounded number of characters."""
    return batches_of(texts, lambda text: characters_of(text) + RECORD_OVERHEAD, MAX_BATCH_CHARACTERS)


def size_of_fields(fields: Mapping[str, Any]) -> int:
    """Estimate the memory of a record's other fields, in characters of text. A text in the model takes far more."""
    return len(str(fields)) // 16


def mark_cut_texts(output: Output, **is_cut: bool) -> Output:
    """Return an answer with the keys of its texts that were cut, if any. A server's caller never sees the log."""
    keys = [key for key, cut in is_cut.items() if cut]
    return output | {TRUNCATED: keys} if keys else output


def add_input_fields(output: Output, fields: Mapping[str, Any]) -> Output:
    """Add an input record's fields to an output in place, with `input_` before any name that is taken."""
    for name, value in fields.items():
        if name == VERSION_KEY:  # it describes the record that it stood in
            continue
        if name == BY_MODEL and str(value).lower() in ("false", "0", "0.0"):  # it would vouch for the new labels too
            continue
        while name in output or name == TRUNCATED:
            name = f"input_{name}"
        output[name] = value
    return output


@contextmanager
def showing_progress(total_lines: int | None) -> Iterator[Callable[[int, int], None]]:
    """Show a bar, or log a line now and then. Yield a function to call with a batch's size and its last line."""
    # Results that scroll on the same terminal would tear the bar, and show the progress themselves.
    visible = stderr.is_terminal and not sys.stdout.isatty()
    bar = progress.Progress(console=stderr, transient=True, redirect_stdout=False)
    task, done, logged_at = bar.add_task("starting", total=total_lines), 0, time.monotonic()

    def advance(texts: int, line: int) -> None:
        """Count `texts` more as done, up to this line of the input."""
        nonlocal done, logged_at
        done += texts
        bar.update(task, completed=line, description=counted(done, "text"))
        if not stderr.is_terminal and time.monotonic() - logged_at > SECONDS_BETWEEN_LINES:
            log.info(f"Done with {counted(done, 'text')}" + (f" ({line / total_lines:.0%})" if total_lines else ""))
            logged_at = time.monotonic()

    with bar if visible else nullcontext():
        yield advance


def require_strings(given: Any, function_name: str, advice_for_lists: str = "") -> list[str]:
    """Convert a caller's iterable, or a DataFrame's one column of texts, to a list of strings. Refuse anything else."""
    pandas = sys.modules.get("pandas")  # whoever has a DataFrame has imported it
    if pandas and isinstance(given, pandas.DataFrame):
        names = list(given.columns)
        if len(columns := [0] if len(names) == 1 else columns_named(names, TEXT_NAMES)) == 1:
            given = given.iloc[:, columns[0]]
    if isinstance(given, Mapping) or hasattr(given, "columns"):  # iterating would give the names of its columns
        kind = type(given).__name__
        raise InputError(f'{function_name} takes strings, not a whole {kind}. Pass one column, as in data["text"].')
    texts = list(given) if isinstance(given, Iterable) else [given]
    if wrong := [type(item).__name__ for item in texts if not isinstance(item, str)]:
        advice = advice_for_lists if wrong[0] in ("list", "tuple", "ndarray") else ""
        raise InputError(f"{function_name} takes a string or a list of strings, not {wrong[0]}. {advice}".strip())
    return texts


def require_sentences(given: Any, function_name: str) -> tuple[list[list[str]], bool]:
    """Convert a caller's list of words, or several, to a list of sentences. Also return whether it was just one."""

    def require_list(value: Any) -> list[Any]:
        """Convert an iterable to a list, and refuse a string or a table."""
        is_table = isinstance(value, Mapping) or hasattr(value, "columns") or hasattr(value, "column_names")
        if is_table or isinstance(value, str | bytes) or not isinstance(value, Iterable):
            raise InputError(
                f"{function_name} takes a list of words or a list of such lists, and found {type(value).__name__} in "
                'place of a list. Pass ["Ada", "left", "."], or one column, as in data["tokens"].'
            )
        return list(value)

    items = require_list(given)
    is_single = not items or isinstance(items[0], str)
    sentences = [items] if is_single else list(map(require_list, items))
    if wrong := [type(word).__name__ for words in sentences for word in words if not isinstance(word, str)]:
        raise InputError(f"{function_name} takes words that are strings, not {wrong[0]}.")
    return sentences, is_single


def normalize_text(text: str) -> str:
    """Normalise a text to NFC, as training data is, and replace lone surrogates, which would stop a tokenizer."""
    return text if text.isascii() else unicodedata.normalize("NFC", without_surrogates(text))
