"""Tag schemes: any of them to entities, and entities to IOB2."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Span(NamedTuple):
    """An entity, as the words `start` up to but not including `end`."""

    start: int
    end: int
    type: str


def parse_tag(tag: str) -> tuple[str, str]:
    """Split a tag into its prefix (O, B, I, E or S) and its type, which may hold hyphens of its own."""
    if tag == "O":
        return "O", ""
    prefix, _, entity_type = tag.partition("-")
    if prefix not in ("B", "I", "E", "S") or not entity_type:
        raise ValueError(f'"{tag}" is not a tag such as O, B-PER or I-PER')
    return prefix, entity_type


def to_spans(tags: Sequence[str]) -> list[Span]:
    """Read IOB1, IOB2 or BIOES by conlleval's rules: an I- that continues nothing opens an entity."""
    spans: list[Span] = []
    open_type = None
    for position, tag in enumerate(tags):
        prefix, entity_type = parse_tag(tag)
        if prefix in ("I", "E") and entity_type == open_type:
            spans[-1] = spans[-1]._replace(end=position + 1)
        elif prefix != "O":
            spans.append(Span(position, position + 1, entity_type))
        open_type = entity_type if prefix in ("B", "I") else None
    return spans


def to_iob2(spans: Iterable[Span], length: int) -> list[str]:
    tags = ["O"] * length
    for start, end, entity_type in spans:
        tags[start:end] = [f"B-{entity_type}"] + [f"I-{entity_type}"] * (end - start - 1)
    return tags


def labels_for(types: Iterable[str]) -> list[str]:
    """Sorted, so that every process and every run numbers them alike."""
    return sorted(["O", *(f"{prefix}-{entity_type}" for entity_type in types for prefix in "BI")])
