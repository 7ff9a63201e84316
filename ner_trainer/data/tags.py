"""MERGED."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from ner_trainer.console import counted
from ner_trainer.data.records import BadRow, Findings, Place, ReadOptions, Sentence, quoted
from ner_trainer.data.source import Source
from ner_trainer.data.spans import UNTYPED, Span, parse_tag, split_prefix, to_iob2, to_spans
from ner_trainer.errors import InputError

# --- was data/labels/mapping.py
# `--label_map`: renaming, merging and dropping types, and suggesting that where two sides name them differently.

UNUSED = "types in --label_map that the data lacks"
_SYNONYMS = {"corporation": "org", "company": "org", "place": "loc", "gpe": "loc", "people": "per"}


def mapped(name: str, source: Source, line: int) -> str:
    """The type's new name, which is O if it is dropped."""
    if (new := source.options.new_types.get(name)) is None:
        return name
    source.repair(line, _repair(name, new))
    return new


def warn_of_unused(options: ReadOptions, findings: Findings, place: Place) -> None:
    """Once, and not of predictions, whose types a map is usually there to match."""
    unused = [old for old, new in options.new_types.items() if not findings.get(_repair(old, new))]
    if unused and options.role != "predicted" and not findings.get(UNUSED):
        findings.add("warning", UNUSED, place, f"{', '.join(map(quoted, unused))}. Write each as `check` lists it")


def suggest_label_map(unknown: Collection[str], known: Collection[str]) -> str:
    """A sentence for a warning, where types that only the data has seem to be other names for `known` ones."""
    matches = {name: [other for other in sorted(known) if _are_alike(name, other)] for name in sorted(unknown)}
    if pairs := [f"{name}={found[0]}" for name, found in matches.items() if len(found) == 1]:
        return f"If only the names differ, pass --label_map {shlex.quote(','.join(pairs))}"
    return "To rename or drop them, pass --label_map OLD=NEW,OTHER=O"


def _are_alike(*names: str) -> bool:
    letters = ("".join(filter(str.isalnum, name.casefold())) for name in names)
    short, long = sorted((_SYNONYMS.get(name, name).replace("z", "s") for name in letters), key=len)
    return short == long or (len(short) >= 3 and long.startswith(short))


def _repair(old: str, new: str) -> str:
    return f"{quoted(old)} read as {quoted(new)}, by --label_map"


# --- was data/labels/scheme.py
# A file's own way of writing tags, learnt from its first rows, so that a typo is not taken for a new type.

_INTEGER = re.compile(r"-?[0-9]{1,9}(?:\.0)?")  # pandas makes floats of a column that has gaps
_SEVERAL = re.compile(r"[ ,;|#+](?:O$|[BI]-)")
_OUTSIDE_WORDS = ("other", "others", "none", "out", "outside", "nil")
_MAX_TAGS = 10_000


def is_integer(tag: str) -> bool:
    return bool(_INTEGER.fullmatch(tag))


def is_evident(tag: str) -> bool:
    """Whether this could hardly be anything but one tag."""
    return bool(split_prefix(tag)) and not _SEVERAL.search(tag)


def has_bare_types(tags: Iterable[str]) -> bool | None:
    """By the majority of these tags. None if they are all O."""
    votes = [not split_prefix(tag) and len(tag) > 1 for tag in tags if tag not in ("O", "o", "0", "")]
    return sum(votes) > len(votes) / 2 if votes else None


def outside_tag(tags: Sequence[str]) -> str | None:
    """What stands for O where there is none: the commonest tag, if it is a word such as OTHER or the rest are tags."""
    counts = Counter(filter(None, tags))
    if not counts or counts.keys() & {"O", "o", "0"}:
        return None
    [(commonest, count)] = counts.most_common(1)
    evident, rest = sum(map(is_evident, tags)), counts.total() - count
    among_tags = not is_evident(commonest) and not is_integer(commonest) and count > rest and evident > 0.9 * rest
    return commonest if among_tags or (commonest.casefold() in _OUTSIDE_WORDS and rest) else None


class Scheme:
    def __init__(self, source: Source, sample: list[str], line: int) -> None:
        """`sample` holds the tags of the first rows, which start at `line`."""
        self.source = source
        self.numbered = sum(map(is_integer, sample)) > 0.9 * len(sample) and not any(map(is_evident, sample))
        if self.numbered and not source.label_names:
            raise InputError(
                f"{source.place(line)}: the tags are integers, and copies of one corpus number them differently. "
                "Give their names from 0 up, as in --label_names O,B-PER,I-PER."
            )
        names = source.label_names if self.numbered else sample
        outside = None if self.numbered else outside_tag(sample)
        self.outside = None if outside in source.options.new_types else outside
        self.dropped = {old for old, new in source.options.new_types.items() if new == "O"}
        self.bare = has_bare_types(tag for tag in names if tag != self.outside and tag not in self.dropped)
        self.known: dict[str, str] = {}  # from the file's spelling to ours

    def sentence(self, words: list[str], tags: list[str], line: int) -> list[Sentence]:
        spans = self.spans(words, tags, line)
        if self.source.options.new_types:
            renamed = (span._replace(type=mapped(span.type, self.source, line)) for span in spans)
            spans = [span for span in renamed if span.type != "O"]
        return self.source.sentence(words, spans, line)

    def spans(self, words: list[str], tags: list[str], line: int) -> list[Span]:
        """Under the file's own types."""
        if len(words) != len(tags):
            cause = f"{counted(len(words), 'word')} but {counted(len(tags), 'tag')} ({quoted(' '.join(words))})"
            if not tags:
                raise BadRow("missing tags", cause, "Tag every word, with O where there is no entity")
            raise BadRow("more or fewer tags than words", cause)
        known = self.known
        spelt = [known.get(tag) or self.learn(tag) for tag in tags]
        spans = to_spans(spelt)
        iob2 = to_iob2(spans, len(tags))
        if iob2 != (spelt if self.numbered else tags):
            self._count_rewrite(tags, spelt, iob2, line)
        if self.dropped:
            for tag in self.dropped.intersection(tags):  # they were read as O
                mapped(tag, self.source, line)
        return spans

    def learn(self, tag: str) -> str:
        """Our spelling of a tag, or BadRow."""
        spelling = self._spelling(self._name(" ".join(tag.split())))
        if len(self.known) == _MAX_TAGS:
            raise InputError(
                f"{self.source.name} has over {_MAX_TAGS:,} different tags, so that column holds something else. "
                "Name the right one with --label_column_name."
            )
        self.known[tag] = spelling
        return spelling

    def _name(self, tag: str) -> str:
        if not tag:
            raise BadRow("missing tags", "a word has no tag", "Tag it, with O if it is no entity")
        if not is_integer(tag):
            return "O" if tag == self.outside or tag in self.dropped else tag
        if self.numbered:
            return name_of(int(float(tag)), self.source)
        if tag == "0":
            return "O"
        raise BadRow("invalid tags", f"the tag {tag} is an integer, where the others are names", "Write its name")

    def _spelling(self, tag: str) -> str:
        if _SEVERAL.search(tag):
            raise BadRow("invalid tags", f"{quoted(tag)} is several tags for one word", "Keep one")
        try:
            prefix, entity_type = parse_tag(tag if tag.isprintable() else "")
        except ValueError:
            raise BadRow("invalid tags", f"{quoted(tag)} is not a tag such as O or B-PER", "Fix the tag") from None
        if prefix == "O":
            return "O"
        bare = not split_prefix(tag) and entity_type != UNTYPED
        if self.bare is None:
            self.bare = bare
        if self.bare and not tag.upper().startswith(("B-", "I-")):
            return f"I-{tag}"  # whole, as in E-MAIL
        if bare or self.bare:
            cause = "has no prefix, though the other tags do" if bare else "has a prefix, though the other tags do not"
            raise BadRow("invalid tags", f"{quoted(tag)} {cause}", "Fix the tag")
        return f"{prefix}-{entity_type}"

    def _count_rewrite(self, tags: list[str], spelt: list[str], iob2: list[str], line: int) -> None:
        if "0" in tags and not self.numbered:
            kind = "sentences with the digit 0 read as O"
        elif self.outside in tags:
            kind = f"sentences with {quoted(str(self.outside))} read as O"
        elif not self.bare and any(ours[0] == "B" and its[0] == "I" for its, ours in zip(spelt, iob2, strict=True)):
            kind = "sentences in which I- opens an entity, as in IOB1"
        else:
            kind = "sentences with tags rewritten in IOB2"
        self.source.repair(line, kind)


def name_of(number: int, source: Source) -> str:
    if not 0 <= number < len(source.label_names):
        cause = f"the integer tag {number} is not among {counted(len(source.label_names), 'name')}, counted from 0"
        raise BadRow("invalid tags", cause, "Give all the names with --label_names")
    return source.label_names[number]
