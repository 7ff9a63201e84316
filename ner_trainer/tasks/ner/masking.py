"""Mask texts: replace a model's entities, the matches of terms and the repeats of both by placeholders."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple

import regex  # for its classes of scripts

from ner_trainer.data.segmentation import INVISIBLE, UNSPACED
from ner_trainer.data.spans import Span, in_text_order
from ner_trainer.data.terms import Terms, new_automaton, normalise
from ner_trainer.runtime.batching import batches_of
from ner_trainer.tasks.ner.predictions import BEST_READING, TextPrediction
from ner_trainer.tasks.ner.predictor import Predictor

MAX_STRAY_CHARACTERS = 3
PATH_CHARACTERS_AT_ONCE = 2**16
MIN_NUMBER_CHARACTERS = 4  # a shorter number turns up in a table's other columns by chance

_LETTER = rf"[^\P{{L}}{UNSPACED}\p{{Hangul}}]"  # of a script in which a name is followed by a space, not by a particle
# A run of letters, a run of digits, or any other one character with its accents. A repeat is made of whole pieces, so
# Ann is not found in Annual, but is found before a footnote's number and in Ann_CV.pdf.
_PIECE = regex.compile(rf"({_LETTER}(?:\xad?{_LETTER}|\p{{M}})*|\d+|[^\s\x1c-\x1f{INVISIBLE}]\p{{M}}*)")
# The marks of a quoted reply and of emphasis, which may stand between the words of a name.
_MARKUP = regex.compile(r"(?<![^\r\n])[ \t]*>[> \t]*|[_*]")
# A word, also one of MaraQuillon, or a number. Two letters need a capital, and five digits rule out a year.
_PATH_WORD = regex.compile(r"\p{Lu}\p{Ll}+|\p{Ll}{3,}|\p{Lu}{3,}(?!\p{Ll})|\p{Lo}{2,}|\d{5,}")
_WORD = regex.compile(r"[\p{L}\p{M}]+")
_CAPITALISED = regex.compile(r"\b\p{Lu}\p{L}+")
_PATH_SEPARATOR = regex.compile(r"[-_.+]")
_DIGITS_ON_A_WORD = regex.compile(r"(?<=\p{L}\p{M}*)\d+|(?<!\d)\d++(?=\p{L})")  # such as a footnote's number


class Masked(NamedTuple):
    """A masked text, and the places of the original that were replaced, each with the type of its placeholder."""

    text: str
    places: list[Span]
    names: dict[str, str]  # the text of each entity and term, with what stands between the brackets in its place


class Redactor:
    """Masks what a model and lists of terms find in texts."""

    def __init__(
        self,
        predictor: Predictor,
        cutoff: float,
        terms: Mapping[str, Terms],
        types: Collection[str] | None,
        *,
        numbered: bool,
    ) -> None:
        """Mask the model's entities, widened to `cutoff`, and the terms of each type. `types` may choose among them."""
        self._predictor, self._cutoff, self._types, self._numbered = predictor, cutoff, types, numbered
        self.terms = [listed for name, listed in terms.items() if types is None or name in types]

    def __call__(self, texts: Sequence[str]) -> list[Masked]:
        """Mask each text as a document of its own."""
        found = [find_terms(text, self.terms) for text in texts]
        guessed: list[list[Span]] = [[] for _ in texts]
        for number, prediction in self._predictor.read_texts(texts):
            widened = prediction.widened(self._cutoff, self._types).entities
            best = prediction.widened(BEST_READING, self._types).entities
            names = [span for span in best if not self._is_stray_word(texts[number], span, prediction)]
            found[number] += names
            guessed[number] += in_text_order(widened.keys() - set(names))
        return [mask(*each, numbered=self._numbered) for each in zip(texts, found, guessed, strict=True)]

    def mask_cell(self, names: Mapping[str, str], cell: Any) -> Any:
        """Mask the terms, and the repeats of a row's masked `names`, in the strings and numbers of another cell."""
        if isinstance(cell, list | tuple):
            return type(cell)(self.mask_cell(names, item) for item in cell)
        if isinstance(cell, dict):
            masked = {}
            for number, (key, item) in enumerate(cell.items(), start=1):
                new_key = self.mask_cell(names, key)
                masked[key if new_key == key else f"{new_key}-{number}"] = self.mask_cell(names, item)
            return masked
        # Such as an account's number. pandas makes floats of a column of integers that has a gap.
        if type(cell) is int or (type(cell) is float and cell.is_integer()):
            return cell if (digits := self.mask_cell(names, str(int(cell)))) == str(int(cell)) else digits
        if not isinstance(cell, str):
            return cell
        [repeats] = _find_repeats(_blank_out(_MARKUP, cell), names.items())
        spans = [*repeats, *find_terms(cell, self.terms)]
        return _with_placeholders(cell, spans) if spans else _mask_part_of_a_name(cell, names)

    def _is_stray_word(self, text: str, entity: Span, prediction: TextPrediction) -> bool:
        """Tell whether an entity is a word such as "the", which the model has cut off a name and itself doubts."""
        if entity.end - entity.start > MAX_STRAY_CHARACTERS or not text[entity.start : entity.end].islower():
            return False
        probability, calibration = prediction.probability(entity), self._predictor.calibration
        return (calibration.probability(probability) if calibration else probability) < 0.5


def find_terms(text: str, lists: Collection[Terms]) -> list[Span]:
    """Return every match of the lists, also of a name that has markup in it or a number on it."""
    if not lists:
        return []
    versions = dict.fromkeys([text, _blank_out(_DIGITS_ON_A_WORD, _blank_out(_MARKUP, text))])
    return [span for version in versions for terms in lists for span in terms.find_all(version)]


def _with_placeholders(text: str, spans: Iterable[Span]) -> str:
    """Replace these spans by their types in brackets. Those that overlap share the longest one's."""
    parts, done = list[str](), 0
    for start, end, main in _join_overlapping(sorted(spans, key=lambda span: span.start - span.end)):
        parts += text[done:start], f"[{main.type}]"
        done = end
    return "".join([*parts, text[done:]])


def _mask_part_of_a_name(cell: str, names: Mapping[str, str]) -> str:
    """Mask a cell that has only words of one name, as a first name or "LOVELACE, Ada" has. Leave any other."""
    if not cell.islower() and max(map(len, words := set(_WORD.findall(cell.casefold()))), default=0) > 1:
        for name, label in names.items():
            if words.issubset(_WORD.findall(name.casefold())):
                return f"[{label}]"
    return cell


def _blank_out(pattern: regex.Pattern[str], text: str) -> str:
    """Replace the matches of a pattern by as many spaces, so that all offsets still hold."""
    return pattern.sub(lambda found: " " * len(found[0]), text)


def mask(text: str, found: Sequence[Span], guessed: Sequence[Span] = (), *, numbered: bool = False) -> Masked:
    """Replace these spans, and the other occurrences of their texts, by placeholders. Leave all else as it is.

    Spans that overlap share one placeholder. It stands for the longest that was `found`, and only where there is none
    for one that was `guessed`, as by --min_recall, since those have ragged edges.
    """
    # A guess is often a word such as "the", which must not be masked throughout.
    likely_names = [span for span in guessed if not text[span.start : span.end].islower()]
    plain = _blank_out(_MARKUP, text)
    groups = [[(plain[start:end], name) for start, end, name in spans] for spans in (found, likely_names)]
    repeats_of_found, repeats_of_guessed = _find_repeats(plain, *groups)
    ranked = chain.from_iterable(
        sorted([*spans, *repeats], key=lambda span: span.start - span.end)
        for spans, repeats in ((found, repeats_of_found), (guessed, repeats_of_guessed))
    )
    parts, places, done = list[str](), list[Span](), 0
    numbers, counts = dict[str, tuple[str, int]](), Counter[str]()
    for start, end, main in _join_overlapping(list(ranked)):
        name = label = main.type
        if numbered:
            if (key := _as_key(plain[main.start : main.end]).casefold()) not in numbers:
                counts[name] += 1
                numbers[key] = name, counts[name]
            name, number = numbers[key]  # the model may give one name two types
            label = f"{name}_{number}"
        parts += text[done:start], f"[{label}]"
        places.append(Span(start, end, name))
        done = end
    names = {}
    for spelling, name in reversed([*groups[0], *groups[1]]):
        if len(spelling) >= MIN_NUMBER_CHARACTERS or any(map(str.isalpha, spelling)):
            names[spelling] = "_".join(map(str, numbers.get(_as_key(spelling).casefold(), [name])))
    return Masked("".join([*parts, text[done:]]), places, names)


def _join_overlapping(ranked: Sequence[Span]) -> Iterator[tuple[int, int, Span]]:
    """Yield the start and the end of each run of overlapping spans, in text order, with its first in the ranking."""
    start = end = best = 0
    for rank in sorted(range(len(ranked)), key=lambda rank: ranked[rank].start):
        span = ranked[rank]
        if span.start >= end:
            if end:
                yield start, end, ranked[best]
            start, best = span.start, rank
        end, best = max(end, span.end), min(best, rank)
    if end:
        yield start, end, ranked[best]


def _as_key(name: str) -> str:
    """Return a name's pieces between spaces, so that neither its spacing nor its Unicode form matters."""
    return f" {normalise(' '.join(_PIECE.findall(name)))} "


def _find_repeats(text: str, *groups: Iterable[tuple[str, str]]) -> list[list[Span]]:
    """Find each group of names, which come with their types, in one pass. Punctuation alone is never found."""
    names, repeats = new_automaton("redact"), [list[Span]() for _ in groups]
    for own_repeats, group in zip(repeats, groups, strict=True):
        for spelling, label in group:
            if any(map(str.isalnum, key := _as_key(spelling))) and key not in names:
                names.add_word(key, (own_repeats, key.count(" ") - 1, label))
    if not len(names):
        return repeats
    names.make_automaton()
    parts = _PIECE.split(text)  # a gap, a piece, a gap, and so on
    edges, spaced = list(accumulate(map(len, parts))), f" {normalise(' '.join(parts[1::2]))} "
    del parts
    stop = position = 0  # the count of pieces up to this position in `spaced`
    for last, (own_repeats, length, name) in names.iter(spaced):
        stop, position = stop + spaced.count(" ", position, last), last
        own_repeats.append(Span(edges[2 * (stop - length)], edges[2 * stop - 1], name))
    return repeats


class PathMasker:
    """Masks the names of files and folders: what is found in them, and the words of any document's masked names."""

    def __init__(self, paths: Iterable[Path]) -> None:
        names = (_composed(name) for path in paths for name in (*path.parent.parts, path.stem))
        self._found: dict[str, list[Span]] = {name: [] for name in names}
        self._words = {word.casefold() for name in self._found for word in _PATH_WORD.findall(name)}
        self._types: dict[str, str] = {}  # of those among the words that are to be masked

    def note(self, text: str, places: Iterable[Span]) -> None:
        """Note the words of a text's masked places. One in lower case, such as "of", counts only where all are."""
        for start, end, name in places:
            spelling = _composed(text[start:end])
            for word in [*_PATH_WORD.findall(spelling), "".join(spelling.split())]:
                if word.casefold() in self._words and (spelling.islower() or not word.islower()):
                    self._types.setdefault(word.casefold(), name)

    def note_own_names(self, redactor: Redactor) -> None:
        """Find the terms and the entities that stand in the paths themselves, which no document need repeat."""
        for names in batches_of(self._found, len, PATH_CHARACTERS_AT_ONCE):
            spaced = {name: _blank_out(_PATH_SEPARATOR, name) for name in names}
            for name, text in spaced.items():
                for version in dict.fromkeys([name, text, text.title()]):  # ada_lovelace has the term Ada Lovelace
                    if len(version) == len(name):  # the capital of ß is two letters
                        self._found[name] += find_terms(version, redactor.terms)
            # A model takes almost any stray word for a name, so it reads only what has two words with a capital.
            phrases = {name: text for name, text in spaced.items() if len(_CAPITALISED.findall(text)) > 1}
            for name, masked in zip(phrases, redactor(list(phrases.values())), strict=True):
                self._found[name] += (span for span in masked.places if not name[span.start : span.end].islower())
        for name, spans in self._found.items():
            self.note(name, spans)

    def __call__(self, name: str) -> str:
        """Return a folder's name, or a file's without its suffix, with placeholders."""
        words = _PATH_WORD.finditer(composed := _composed(name))
        spans = [Span(*it.span(), self._types[it[0].casefold()]) for it in words if it[0].casefold() in self._types]
        spans = [span._replace(type=regex.sub(r"[^\w-]", "_", span.type)) for span in (*spans, *self._found[composed])]
        return _with_placeholders(composed, spans) if spans else name


def _composed(text: str) -> str:
    """Return a text with composed accents. macOS stores them apart in paths."""
    return unicodedata.normalize("NFC", text)
