"""Read a file's tags, in whatever scheme it writes them, and apply --label_map to their types."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise

from ner_trainer.console import counted
from ner_trainer.data.records import UNKNOWN, UNKNOWN_TAGS, BadRow, Findings, Place, ReadOptions, Sentence, quoted
from ner_trainer.data.segmentation import Offsets
from ner_trainer.data.source import Source
from ner_trainer.data.spans import UNTYPED, Span, parse_tag, split_prefix, to_iob2, to_spans
from ner_trainer.errors import InputError

UNUSED_TYPES = "types in --label_map that the data lacks"
_SYNONYMS = {"corporation": "org", "company": "org", "place": "loc", "gpe": "loc", "people": "per"}

_INTEGER = re.compile(r"-?[0-9]{1,9}(?:\.0)?")  # pandas makes floats of a column that has gaps
_SEVERAL_TAGS = re.compile(r"[ ,;|#+](?:O$|[BI]-)")
OUTSIDE_WORDS = ("other", "others", "none", "out", "outside", "nil")
_MAX_TAGS = 10_000
TAG_IT = "Tag it, with O if it is no entity, or with ? if nobody has labelled it"


class TagScheme:
    """A file's way of writing tags, inferred from its first rows, so that a typo is not taken for a new type."""

    def __init__(self, source: Source, sample: list[str], line: int) -> None:
        """Infer the scheme from `sample`, the tags of the first rows, which start at `line`."""
        self.source, self.line = source, line
        self.known: dict[str, str] = {}  # each tag as the file spells it, and normalised
        self.has_unknown = False  # so far
        self.dropped = {old for old, new in source.options.new_types.items() if new == "O"}
        self._infer(sample)

    def _infer(self, tags: list[str]) -> None:
        """Infer from some tags whether they are integers, what stands for O, and which prefixes they have."""
        source, line, sample = self.source, self.line, without_unknown(tags)
        self.is_undecided = bool(tags) and not sample
        self.numbered = sum(map(is_integer, sample)) > 0.9 * len(sample) and not any(map(is_explicit_tag, sample))
        if self.numbered and not source.label_names:
            raise InputError(
                f"{source.place(line)}: the tags are integers, and copies of one corpus number them differently. "
                "Give their names from 0 up, as in --label_names O,B-PER,I-PER."
            )
        names = source.label_names if self.numbered else sample
        outside = None if self.numbered else outside_tag(sample)
        self.outside = None if outside in source.options.new_types else outside
        self.bare = has_bare_types(tag for tag in names if tag != self.outside and tag not in self.dropped)
        prefixes = [(split_prefix(tag) or (tag,))[0] for tag in (names if self.numbered else tags)]
        self.marks_ends = not self.bare and ("E" in prefixes or "S" in prefixes)
        opened_by_i = 1 if self.numbered else [*pairwise(prefixes)].count(("O", "I"))  # names show no neighbours
        self.opens_with_i = opened_by_i > prefixes.count("B")  # as in IO and IOB1

    def sentence(
        self, words: list[str], tags: list[str], line: int, unlabelled: Sequence[Offsets] = ()
    ) -> list[Sentence]:
        """Make a sentence from words and their tags, with --label_map applied. See `Source.sentence`."""
        spans, unknown = self.spans(words, tags, line)
        if self.source.options.new_types:
            renamed = (span._replace(type=map_type(span.type, self.source, line)) for span in spans)
            spans = [span for span in renamed if span.type != "O"]
        return self.source.sentence(words, spans, line, unlabelled=[*unlabelled, *unknown])

    def spans(self, words: list[str], tags: list[str], line: int) -> tuple[list[Span], list[Offsets]]:
        """Convert a sentence's tags to entities under the file's own types, and unknown words. Or raise BadRow."""
        if len(words) != len(tags):
            cause = f"{counted(len(words), 'word')} but {counted(len(tags), 'tag')} ({quoted(' '.join(words))})"
            if not tags:
                raise BadRow("missing tags", cause, "Tag every word, with O for no entity and ? for unknown")
            raise BadRow("more or fewer tags than words", cause)
        known = self.known
        spelt = [known.get(tag) or self.learn(tag) for tag in tags]
        unknown: list[Offsets] = []
        if self.has_unknown and UNKNOWN in spelt:
            _refuse_subwords(words, tags)
            if self.source.options.keeps_unknown:
                spelt = self._without_cut_entities(words, spelt, line)
            unknown = [(at, at + 1) for at, tag in enumerate(spelt) if tag == UNKNOWN]
            tags = ["O" if ours == UNKNOWN else given for given, ours in zip(tags, spelt, strict=True)]
            spelt = ["O" if tag == UNKNOWN else tag for tag in spelt]
        spans = to_spans(spelt)
        iob2 = to_iob2(spans, len(tags))
        if iob2 != (spelt if self.numbered else tags):
            self._report_rewrite(tags, spelt, iob2, line)
        if self.dropped:
            for tag in self.dropped.intersection(tags):  # they were read as O
                map_type(tag, self.source, line)
        return spans, unknown

    def _without_cut_entities(self, words: list[str], spelt: list[str], line: int) -> list[str]:
        """Tag as unknown each entity whose prefixes show that it runs on into unknown words."""
        kept = spelt.copy()
        spans = to_spans(["O" if tag == UNKNOWN else tag for tag in spelt])
        for span, following in zip(spans, [*spans[1:], None], strict=False):
            start, end, name = span
            lacks_end = spelt[end : end + 1] == [UNKNOWN] and spelt[end - 1][0] in "BI"
            if lacks_end and not self.marks_ends:  # B-PER ? is whole, unless an I-PER is the next to be known
                goes_on = following and following.type == name and self._lacks_start(spelt, following.start)
                lacks_end = bool(following and goes_on and "O" not in spelt[end : following.start])
            if lacks_end or self._lacks_start(spelt, start):
                kept[start:end] = [UNKNOWN] * (end - start)
                kind = "entities read as unknown, since they start or end among unknown words"
                self.source.add_repair(line, kind, " ".join(words[start:end]))
        return kept

    def _lacks_start(self, spelt: list[str], at: int) -> bool:
        """Tell whether the tag at this position continues an entity from an unknown word."""
        return at > 0 and spelt[at - 1] == UNKNOWN and spelt[at][0] in "IE" and not (self.bare or self.opens_with_i)

    def has_only_names(self, sample: list[str]) -> bool:
        """Tell whether each of these tags could be that of a whole name: none is O, and none continues an entity."""
        if self.numbered or not {"0", self.outside, *self.dropped, *UNKNOWN_TAGS}.isdisjoint(sample):
            return False
        return all((split_prefix(tag) or (tag,))[0] not in ("O", "I", "E") for tag in sample)

    def learn(self, tag: str) -> str:
        """Normalise a tag that has not been seen yet, and remember it in `known`. Raise BadRow if it is invalid."""
        if tag.strip() in UNKNOWN_TAGS:
            self.known[tag], self.has_unknown = "O" if tag.strip() in self.dropped else UNKNOWN, True
            return self.known[tag]
        if self.is_undecided and tag.strip():
            self._infer([tag.strip()])
        normalised_tag = self._normalise(self._resolve_name(" ".join(tag.split())))
        if len(self.known) == _MAX_TAGS:
            raise InputError(
                f"{self.source.name} has over {_MAX_TAGS:,} different tags, so that column holds something else. "
                "Name the right one with --label_column_name."
            )
        self.known[tag] = normalised_tag
        return normalised_tag

    def _resolve_name(self, tag: str) -> str:
        """Replace an integer tag by its name, and any stand-in for O by O."""
        if not tag:
            raise BadRow("missing tags", "a word has no tag", TAG_IT)
        if not is_integer(tag):
            return "O" if tag == self.outside or tag in self.dropped else tag
        if self.numbered:
            return label_name(int(float(tag)), self.source)
        if tag == "0":
            return "O"
        raise BadRow("invalid tags", f"the tag {tag} is an integer, where the others are names", "Write its name")

    def _normalise(self, tag: str) -> str:
        """Spell a tag as O or PREFIX-TYPE. Raise BadRow if it is invalid, or unlike the file's other tags."""
        if _SEVERAL_TAGS.search(tag):
            raise BadRow("invalid tags", f"{quoted(tag)} is several tags for one word", "Keep one")
        try:
            prefix, entity_type = parse_tag(tag if tag.isprintable() else "")
        except ValueError:
            fix = "Fix the tag, or write ? if nobody has labelled the word"
            raise BadRow("invalid tags", f"{quoted(tag)} is not a tag such as O or B-PER", fix) from None
        if prefix == "O":
            return "O"
        bare = not split_prefix(tag) and entity_type != UNTYPED
        if self.bare is None:
            self.bare = bare
        if self.bare and not tag.upper().startswith(("B-", "I-")):
            return f"I-{tag}"  # all of it is the type, as in E-MAIL
        if bare or self.bare:
            cause = "has no prefix, though the other tags do" if bare else "has a prefix, though the other tags do not"
            raise BadRow("invalid tags", f"{quoted(tag)} {cause}", "Fix the tag")
        return f"{prefix}-{entity_type}"

    def _report_rewrite(self, tags: list[str], spelt: list[str], iob2: list[str], line: int) -> None:
        """Record as a repair why a sentence's IOB2 tags differ from those in the file."""
        if "0" in tags and not self.numbered:
            kind = "sentences with the digit 0 read as O"
        elif self.outside in tags:
            kind = f"sentences with {quoted(str(self.outside))} read as O"
        elif not self.bare and any(ours[0] == "B" and given[0] == "I" for given, ours in zip(spelt, iob2, strict=True)):
            kind = "sentences in which I- opens an entity, as in IOB1"
        else:
            kind = "sentences with tags rewritten in IOB2"
        self.source.add_repair(line, kind)


def _refuse_subwords(words: list[str], tags: list[str]) -> None:
    """Raise BadRow for a tokenizer's output, where -100 marks the rest of a word. Entities would lose their ends."""
    for word, tag in zip(words, tags, strict=True):
        if tag.startswith("-100") and (word in ("[CLS]", "<s>") or (word.startswith("##") and word[2:].isalnum())):
            raise BadRow("subwords", f"{quoted(word)} is a tokenizer's, with the tag -100", "Give whole words")


def label_name(number: int, source: Source) -> str:
    """Return the name of an integer tag, or raise BadRow if it has none."""
    if not 0 <= number < len(source.label_names):
        cause = f"the integer tag {number} is not among {counted(len(source.label_names), 'name')}, counted from 0"
        raise BadRow("invalid tags", cause, "Give all the names with --label_names")
    return source.label_names[number]


def is_integer(tag: str) -> bool:
    """Tell whether a tag is an integer, such as 3 or 3.0."""
    return bool(_INTEGER.fullmatch(tag))


def without_unknown(tags: Iterable[str]) -> list[str]:
    """Leave out the tags of words that nobody labelled, which show nothing of a file's scheme."""
    return [tag for tag in tags if tag not in UNKNOWN_TAGS]


def is_tag_or_unknown(tag: str) -> bool:
    """Tell whether a text is clearly one tag, or marks an unknown word. A word may be "?" too."""
    return tag in UNKNOWN_TAGS or is_explicit_tag(tag)


def is_explicit_tag(tag: str) -> bool:
    """Tell whether a text is clearly one tag, such as O or B-PER: not a bare type, and not several tags."""
    return bool(split_prefix(tag)) and not _SEVERAL_TAGS.search(tag)


def has_bare_types(tags: Iterable[str]) -> bool | None:
    """Tell whether most of the tags other than O are types without a prefix. Return None if all are O."""
    votes = [not split_prefix(tag) and len(tag) > 1 for tag in tags if tag not in ("O", "o", "0", "", *UNKNOWN_TAGS)]
    return sum(votes) > len(votes) / 2 if votes else None


def outside_tag(tags: Sequence[str]) -> str | None:
    """Return the tag that stands for O among tags that have no O, or None.

    That is the commonest tag, if it is a word such as OTHER or nearly all the rest have prefixes.
    """
    counts = Counter(filter(None, without_unknown(tags)))
    if not counts or counts.keys() & {"O", "o", "0"}:
        return None
    [(commonest, count)] = counts.most_common(1)
    evident, rest = sum(map(is_explicit_tag, tags)), counts.total() - count
    among_tags = not is_explicit_tag(commonest) and not is_integer(commonest) and count > rest and evident > 0.9 * rest
    return commonest if among_tags or (commonest.casefold() in OUTSIDE_WORDS and rest) else None


def map_type(name: str, source: Source, line: int) -> str:
    """Return a type's name under --label_map, which is O if it is dropped. A change is recorded as a repair."""
    if (new := source.options.new_types.get(name)) is None:
        return name
    source.add_repair(line, _mapping_kind(name, new))
    return new


def _mapping_kind(old: str, new: str) -> str:
    """Return the kind of finding under which one renaming by --label_map is counted."""
    return f"{quoted(old)} read as {quoted(new)}, by --label_map"


def warn_of_unused_mappings(options: ReadOptions, findings: Findings, place: Place) -> None:
    """Warn once of types in --label_map that the data lacks.

    Predictions get no warning, since a map is usually there to give the gold data their types.
    """
    unused = [old for old, new in options.new_types.items() if not findings.get(_mapping_kind(old, new))]
    if unused and options.role != "predicted" and not findings.get(UNUSED_TYPES):
        findings.add(
            "warning", UNUSED_TYPES, place, f"{', '.join(map(quoted, unused))}. Write each as `check` lists it"
        )


def suggest_label_map(unknown: Collection[str], known: Collection[str]) -> str:
    """Return a sentence that advises --label_map, with the map itself if `unknown` types resemble `known` ones."""
    matches = {name: [other for other in sorted(known) if are_alike(name, other)] for name in sorted(unknown)}
    if pairs := [f"{name}={found[0]}" for name, found in matches.items() if len(found) == 1]:
        return f"If only the names differ, pass --label_map {shlex.quote(','.join(pairs))}"
    return "To rename or drop them, pass --label_map OLD=NEW,OTHER=O"


def are_alike(*names: str) -> bool:
    """Tell whether two names probably mean the same entity type, as PER and Person do."""
    letters = ("".join(filter(str.isalnum, name.casefold())) for name in names)
    short, long = sorted((_SYNONYMS.get(name, name).replace("z", "s") for name in letters), key=len)
    return short == long or (len(short) >= 3 and long.startswith(short))
