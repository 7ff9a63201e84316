"""`suggest`: the unlabelled texts that are most worth labelling."""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import TYPE_CHECKING, Any

from ner_trainer.config import PathLike, TrainConfig, inference_options
from ner_trainer.console import counted, log, showing_messages
from ner_trainer.data.findings import quoted
from ner_trainer.data.unlabelled import Texts
from ner_trainer.errors import InputError
from ner_trainer.keywords import RUNNING_OPTIONS, config_of, model_name
from ner_trainer.storage import json_line
from ner_trainer.suggesting.excluded import Excluded
from ner_trainer.suggesting.outputs import FROM_NAME, TO_NAME, as_line, as_task
from ner_trainer.suggesting.shortlist import Shortlist
from ner_trainer.suggesting.uncertainty import Candidate, candidates_among
from ner_trainer.tasks.ner.tagger import Tagger
from ner_trainer.tasks.streams import Output, Request, in_batches, showing_progress, weight_of

if TYPE_CHECKING:  # an exported model runs without datasets and pandas
    from ner_trainer.data.corpus import InMemory

OPTIONS = ("format", "text_column_name", "encoding", "on_bad_rows", *RUNNING_OPTIONS)


def suggest(
    model: PathLike,
    data: PathLike | InMemory | Iterable[str],
    *,
    count: int,
    exclude: PathLike | InMemory | Iterable[Any] | None = None,
    label_studio: bool = False,
    from_name: str = FROM_NAME,
    to_name: str = TO_NAME,
    **options: Any,
) -> list[Output]:
    """The `count` texts that the model is least sure of, with no near-copies, the most useful first.

    `data` is as for `predict`. `exclude` is one or several paths or tables, labelled or not, whose texts are not to be
    chosen. It also takes earlier suggestions, a Series, and texts in a list of their own: `exclude=[texts]`.
    With `label_studio` they come as its tasks, for the labelling tag `from_name` on the text tag `to_name`.
    """
    if data is None:
        raise InputError("suggest() has no text to read. Pass a path, a table or a list of texts.")
    data = os.fspath(data) if isinstance(data, os.PathLike) else data
    config = config_of("suggest", options, OPTIONS)
    with showing_messages():
        chosen = choose(model_name(model), data, config, count, exclude, label_studio, from_name, to_name)
    return [json.loads(json_line(output)) for output in chosen]  # so a date is a string here too


def choose(
    model: str,
    data: Any,
    config: TrainConfig,
    count: int,
    exclude: Any,
    label_studio: bool,
    from_name: str,
    to_name: str,
) -> list[Output]:
    """With no `data`, from standard input."""
    if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
        raise InputError(f"--count cannot be {count!r}. It takes a whole number from 1.")
    if not label_studio and (from_name, to_name) != (FROM_NAME, TO_NAME):
        raise InputError("--from_name and --to_name name tags of Label Studio. Add --label_studio, or drop them.")
    if isinstance(data, str) and not (glob.has_magic(data) or os.path.exists(os.path.expanduser(data))):  # noqa: PTH110, PTH111
        raise InputError(f"There is no file {quoted(data, 200)}. Check the path.")  # `predict` would advise --text
    shortlist = Shortlist[Candidate](count)
    with Request(model, data, None, config).open_texts() as texts:
        excluded = Excluded(exclude, config)
        for candidate in _candidates(texts, Tagger.from_pretrained(model, **inference_options(config))):
            if shortlist.has_room_for(candidate.uncertainty) and not excluded.holds(candidate.source.text):
                shortlist.offer(candidate, candidate.source.text, candidate.uncertainty)
    lines = list(map(as_line, shortlist.best_first()))
    if len(lines) < count:
        log.warning(
            f"Found only {counted(len(lines), 'text')}, apart from any that are blank, near-copies or excluded."
        )
    return [as_task(line, from_name, to_name) for line in lines] if label_studio else lines


def _candidates(texts: Texts, tagger: Tagger) -> Iterator[Candidate]:
    with showing_progress(texts.lines) as advance:
        for batch in in_batches(texts.items, lambda item: len(item.text) + weight_of(item.fields)):
            yield from candidates_among(batch, tagger)
            advance(len(batch), batch[-1].line)
