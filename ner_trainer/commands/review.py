"""`review`: write one self-contained page on which a person labels texts, or corrects their labels.

The page is in review_page/. It saves JSON Lines that are both labelled data and a file for --corrections.
"""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined

from ner_trainer.config import PathLike
from ner_trainer.console import counted, log, showing_messages
from ner_trainer.data.char_spans import as_object, parse_spans, trim_spaces, why_invalid
from ner_trainer.data.columns import DOCUMENT_NAMES, ID_NAMES, columns_named
from ner_trainer.data.corrections import REVIEWED_TYPES, letters_of
from ner_trainer.data.files import JsonValue, StandardInput, as_json
from ner_trainer.data.model_labels import parse_types, read_unlabelled
from ner_trainer.data.records import (
    BY_MODEL,
    RECORD_VERSION,
    VERSION_KEY,
    BadRow,
    Findings,
    ReadOptions,
    printable,
    quoted,
    require_known_record,
)
from ner_trainer.data.segmentation import Offsets
from ner_trainer.data.source import Source
from ner_trainer.data.spans import Span, in_text_order, overlap_of
from ner_trainer.errors import InputError
from ner_trainer.storage import (
    csp_hash,
    first_bytes,
    is_world_readable,
    json_line,
    refusing_unwritable,
    sha256_of,
    whole_or_absent,
)

# Beyond these the page gets slow, or the browser runs out of room to keep the work.
MAX_TEXTS, MAX_CHARACTERS, MAX_CHARACTERS_OF_A_TEXT, MAX_ENTITIES = 10_000, 10_000_000, 100_000, 100_000
REVIEW_PAGE = re.compile(rb'(?s)\s*<!doctype html>.{0,200}<meta name="generator" content="ner_trainer review">')

_NO_TYPE = re.compile(r"^[Oo]$|^[BI]-[A-Z]|;")
_PLACE = {"file": "", "line": "line ", "id": "id "}  # the keys that say where a text is from, and their words
_WHAT_IT_TAKES = "`review` takes the JSON Lines of sample, suggest, predict or audit"


class Item(NamedTuple):
    """One text on the page. Its offsets count the code points of `text`."""

    text: str
    entities: list[Span]
    model: list[Span] | None  # in an audit, what the model would have in their place
    unlabelled: list[Offsets]
    unlabelled_types: list[str]
    reviewed_types: list[str] | None  # only in a file that the page has saved
    place: str
    fields: str  # a JSON object of further keys for the saved line. As text, since JavaScript would round a long id
    other_copies: int = 0  # in an audit, the copies of this text that have other labels


def review(
    data: PathLike | Iterable[Mapping[str, Any]], out: PathLike, *, types: str | Sequence[str] | None = None
) -> dict[str, Any]:
    """Write an offline page on which to label or correct what `sample`, `suggest`, `predict` or `audit` gave.

    `data` is their file, or the list that they return. `types` are offered before any others that the data has.
    Returns the page's path as `output`, the number of `texts` on it, and its `types` in the order of their keys.
    """
    if isinstance(data, Mapping | bytes) or not isinstance(data, os.PathLike | Iterable) or hasattr(data, "columns"):
        raise InputError(f"review() cannot read a {type(data).__name__}. Pass a path, or a list of dicts.")
    if not isinstance(out, str | os.PathLike):
        raise InputError(f"review() writes to a path, not to a {type(out).__name__}. Pass one such as review.html.")
    with showing_messages():
        return write_page(data, out, types)


def write_page(data: Any, out: PathLike, types: str | Sequence[str] | None) -> dict[str, Any]:
    """Write the page, whole or not at all, and describe it. With no `data`, read standard input."""
    target, asked = Path(os.path.expanduser(out)), _parse_types_option(types)  # noqa: PTH111 (pathlib raises for ~user)
    _check_target(target)
    source, records = _open_records(data)
    items, found = _read_items(records, source)
    if not (offered := list(dict.fromkeys([*asked, *sorted(found)]))):
        raise InputError(f"{source.name} has no entities to show which types there are. Name them: --types PER,LOC.")
    spellings = {name.casefold(): name for name in found.difference(asked)}
    for name in asked:
        if name not in found and (other := spellings.get(name.casefold())):
            raise InputError(f"--types has {quoted(name)}, and {source.name} has {quoted(other)}. Spell them alike.")
    page = _render(items, offered, target)
    is_private = not (isinstance(data, str | os.PathLike) and is_world_readable([source.file.path]))
    with whole_or_absent(target, private=is_private) as draft:
        draft.write_bytes(page.encode(errors="replace"))
    log.info(
        f"Wrote {counted(len(items), 'text')} to {target}, for {printable(', '.join(offered))}. Open it in a browser."
    )
    return {"output": str(target), "texts": len(items), "types": offered}


def _parse_types_option(types: str | Sequence[str] | None) -> list[str]:
    """Parse --types, and refuse what no reader would take for a type."""
    listed = types.split(",") if isinstance(types, str) else types or ()
    names = [" ".join(str(name).split()) for name in listed if str(name).strip()]
    for name in names:
        if _NO_TYPE.search(name) or not name.isprintable():
            raise InputError(f"--types cannot hold {quoted(name)}. It takes types, not tags, between commas: PER,LOC.")
    return names


def _check_target(target: Path) -> None:
    """Refuse a name that a browser would not open as a page, and a file that `review` did not write."""
    if target.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"A browser would not open {target} as a page. End its name in .html.")
    with refusing_unwritable(target, "Pass another --out"):
        if target.is_dir() or ((start := first_bytes(target)) and not REVIEW_PAGE.match(start)):
            raise InputError(f"--out would replace {target}, which `review` did not write. Pass another --out.")


def _open_records(data: Any) -> tuple[Source, Iterator[JsonValue]]:
    """Open a file, standard input or a list as a stream of numbered records."""
    options, findings = ReadOptions(), Findings()
    if data is None:
        source = Source("standard input", options, findings)
        source.file = StandardInput(None, keep_cr=False)
    elif isinstance(data, str | os.PathLike):
        if not os.path.isfile(name := os.path.expanduser(data)):  # noqa: PTH111, PTH113 (pathlib raises for odd names)
            raise InputError(f"There is no file {quoted(name, 200)}. {_WHAT_IT_TAKES}.")
        source = Source(name, options, findings)
    else:
        source = Source("the list", options, findings)
        source.unit = "item"
        return source, enumerate(map(as_json, data), start=1)
    if source.file.start.lstrip()[:1] not in "{[":
        raise InputError(f"{source.name} is not JSON Lines. {_WHAT_IT_TAKES}. For raw text, run `ner-trainer sample`.")
    return source, source.records()


def _read_items(records: Iterator[JsonValue], source: Source) -> tuple[list[Item], set[str]]:
    """Read the texts that need a review, and all the types in the data. Refuse a fault, or more than a page holds."""
    items: dict[str, Item] = {}  # by letters, since a correction holds for every copy of its text
    labellings: defaultdict[int, Counter[int]] = defaultdict(Counter)  # of each text in an audit, both by hash
    types: set[str] = set()
    count = characters = entities = undisputed = 0
    for item in source.read_each(records, lambda record, line: _parse(record, source, line)):
        if source.findings.count("fault"):
            break
        types.update(span.type for span in (*item.entities, *(item.model or ())))
        types.update(item.reviewed_types or ())
        letters = letters_of(item.text)
        if item.model is not None:
            labellings[hash(letters)][_hash_labels(item)] += 1
        if item.model == item.entities:
            undisputed += 1
            continue
        count, characters, entities = count + 1, characters + len(item.text), entities + len(item.entities)
        if count > MAX_TEXTS or characters > MAX_CHARACTERS or entities > MAX_ENTITIES:
            raise InputError(
                f"{source.name} has more than a page holds: {MAX_TEXTS:,} texts, {MAX_CHARACTERS:,} characters or "
                f"{MAX_ENTITIES:,} entities. Review a part of it, such as what `head -n {count - 1}` gives."
            )
        if letters not in items or item.reviewed_types is not None:  # as in corrections, the last verdict holds
            items[letters] = item
    if faults := source.findings.of("fault"):
        raise InputError(f"{faults[0].examples[0]}. {faults[0].examples[0].fix}.")
    if not items:
        cause = "the model agrees with every label in it" if undisputed else "it has no text"
        raise InputError(f"{source.name} leaves nothing to review: {cause}.")
    if undisputed:
        log.info(f"Left out, since the model agrees with their labels: {counted(undisputed, 'sentence')}.")
    if count > len(items):
        log.info(f"Left out, since the page has the same text: {counted(count - len(items), 'text')}.")
    for letters, item in items.items():
        if copies := labellings.get(hash(letters)):
            items[letters] = item._replace(other_copies=copies.total() - copies[_hash_labels(item)])
    return list(items.values()), types


def _hash_labels(item: Item) -> int:
    return hash(tuple((letters_of(item.text[start:end]), name) for start, end, name in item.entities))


def _parse(record: Any, source: Source, line: int) -> list[Item]:
    """Convert a record to an item, or to none if its text is blank. Raise BadRow for one of another kind."""
    match record:
        case {"text": str(text), "gold": list(given), "predicted": list(predicted), "text_start": int(start)}:
            model: list[Span] | None = _audit_proposal(given, predicted, text, start, source)
        case {"text": str(text), "entities": list(given)} if "Comments" not in record:  # doccano edits only `label`
            model, start = None, 0
        case _:
            raise BadRow("invalid records", 'this record has no "text" with its "entities"', _WHAT_IT_TAKES)
    require_known_record(record)
    if not letters_of(text):
        return []
    if len(text) > MAX_CHARACTERS_OF_A_TEXT:
        cause = f"a text of {len(text):,} characters is more than the {MAX_CHARACTERS_OF_A_TEXT:,} that a page shows"
        raise BadRow("long texts", cause, "Draw passages of it with `ner-trainer sample`")
    # Beside a model's entities, these keys come from its input, and are about other labels.
    has_own_labels = model is not None or record.get(BY_MODEL) is False or "source_row" in record
    gaps = read_unlabelled(record if has_own_labels else {}, source, line)
    names, reviewed = list(record), record.get(REVIEWED_TYPES) if record.get(BY_MODEL) is False else None
    kept = {*(names[at] for at in columns_named(names, (*ID_NAMES, *DOCUMENT_NAMES))), "in_document", "document_name"}
    fields = {name: record[name] for name in names if name in kept} | {BY_MODEL: False, VERSION_KEY: RECORD_VERSION}
    item = Item(
        text=text,
        entities=_parse_entities(given, text, start, source),
        model=model,
        unlabelled=[(max(first - start, 0), min(end - start, len(text))) for first, end in gaps],
        unlabelled_types=source.unlabelled_types or [],
        reviewed_types=None if reviewed is None else parse_types(reviewed, source, line, REVIEWED_TYPES),
        place=", ".join(f"{word}{record[key]}" for key, word in _PLACE.items() if record.get(key) not in (None, "")),
        fields=json_line(fields),
    )
    return [item]


def _parse_entities(entities: list[Any], text: str, start: int, source: Source) -> list[Span]:
    """Convert a record's entities to spans of its text, which starts at the offset `start`. Or raise BadRow."""
    spans = set()
    for given in parse_spans(entities, source):
        span = given._replace(start=given.start - start, end=given.end - start)
        if reason := "starts before its text" if span.start < 0 else why_invalid(text, span):
            raise BadRow("invalid spans", f"the span {given.start} to {given.end} {reason}", "Fix its offsets")
        spans.add(Span(*trim_spaces(text, span)[:3]))
    return in_text_order(spans)


def _audit_proposal(gold: list[Any], predicted: list[Any], text: str, start: int, source: Source) -> list[Span]:
    """Return a sentence's labels if the model is right: its entities, and the gold ones that it could not judge."""
    # An entity that runs on into the next sentence is shown as far as this one goes.
    ends = (span._replace(end=min(span.end, start + len(text)), text=None) for span in parse_spans(predicted, source))
    found = _parse_entities(list(ends), text, start, source)
    unjudged = _parse_entities([it for it in gold if as_object(it).get("judged") is False], text, start, source)
    judged = set(_parse_entities(gold, text, start, source)) - set(unjudged)
    # Where the data has a type that the model lacks, the model can only guess another.
    foreign = [span for span in unjudged if not any(overlap_of(span, other) for other in judged)]
    return in_text_order({*unjudged, *(it for it in found if not any(overlap_of(it, other) for other in foreign))})


def _render(items: list[Item], types: list[str], target: Path) -> str:
    """Fill the page's template. Users' text is only ever JSON in it, and its policy allows just its own script."""
    template, style, *scripts = (
        (files(__package__) / "review_page" / name).read_text(encoding="utf-8")
        for name in ("page.html", "page.css", "work.js", "view.js", "editing.js")
    )
    # The browser keeps the work by the page's place and each text's content. So it survives writing the page again,
    # with more texts or more types.
    content = {
        "id": _short_hash(str(target.resolve())),
        "types": types,
        "typesId": _short_hash(sorted(types)),
        "saveAs": f"{target.stem}.reviewed.jsonl",
        "items": [
            {name: value for name, value in item._asdict().items() if value or name == "model"}
            | {"key": _short_hash([item.text, item.entities])}
            for item in items
        ],
    }
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    environment.filters["digest"] = csp_hash
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string(template).render(
        name=target.stem, content=content, style=style, script="".join(scripts)
    )


def _short_hash(value: Any) -> str:
    return sha256_of(json.dumps(value).encode())[:12]
