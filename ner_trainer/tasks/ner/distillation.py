"""Learning from raw text: --unlabelled_file as a corpus, less what is held out, and a student's task on it."""

from __future__ import annotations

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset
from numpy.typing import NDArray

from ner_trainer.config import REHEARSAL_VARIABLES, PathLike, TrainConfig
from ner_trainer.console import counted, format_score, log
from ner_trainer.data.cache import lengths_of
from ner_trainer.data.char_spans import DECLARED
from ner_trainer.data.corpus import column, store, texts_in
from ner_trainer.data.offsets import read_spans
from ner_trainer.data.records import Findings, ReadOptions, Sentence, escape_surrogates, without_surrogates
from ner_trainer.data.segmentation import split_sentences
from ner_trainer.data.source import Source
from ner_trainer.data.spans import Overlap, Span
from ner_trainer.data.splits import select_rows
from ner_trainer.data.terms import Terms
from ner_trainer.data.unlabelled import open_texts, require_file
from ner_trainer.engine.task import Scores, as_code
from ner_trainer.errors import InputError
from ner_trainer.migrations import pack_sentences
from ner_trainer.runtime.devices import release_memory
from ner_trainer.tasks import normalize_text
from ner_trainer.tasks.ner.examples import NerExamples, hash_in_context, predict_texts
from ner_trainer.tasks.ner.metrics import rates, score_texts
from ner_trainer.tasks.ner.mixture import ROW, LikelySpans, MixtureSource, row_positions
from ner_trainer.tasks.ner.predictor import Predictor
from ner_trainer.tasks.ner.splitting import SplittingRule
from ner_trainer.tasks.ner.task import NerTask
from ner_trainer.tasks.ner.teacher import Teacher, TeacherScorer

if TYPE_CHECKING:
    from ner_trainer.engine.distributed import Cluster

# The reading options describe the labelled files, so the unlabelled one has these of its own.
UNLABELLED_OPTIONS = {
    "format": "unlabelled_format",
    "encoding": "unlabelled_encoding",
    "text_column_name": "unlabelled_column_name",
}
MAX_REHEARSAL_SENTENCES = 500  # where a rehearsal is cut short, so is the teacher's work
MIN_LETTERS = 24  # a shorter sentence may occur inside another by chance
_NO_LETTERS = re.compile(r"[\W_]+")


MAX_HELD_OUT = 500  # unlabelled sentences, to compare the two models on where no labelled ones are held out

RAW_HASH = "raw-"  # starts the text's hash in an identity, which tells it from the hash of an earlier release

MAX_TIMED_WORDS = 2**13  # few, since the other ranks wait meanwhile
WARM_UP_SENTENCES = 8


def read_unlabelled(config: TrainConfig, rule: SplittingRule, *, as_words: bool = False) -> Dataset:
    """Read --unlabelled_file for a teacher. Each text is a document, with a row for each example under the rule."""
    file = escape_surrogates(str(config.unlabelled_file))

    def cut(text: str, document: int, line: int) -> Iterator[Sentence]:
        for words, raw in _cut_into_words(text, rule) if as_words else _cut_into_rows(text, rule):
            yield Sentence(words, ["O"] * len(words), document, file, line, **raw)

    is_rehearsal = os.environ.get(REHEARSAL_VARIABLES["max_train_steps"])
    return _read_texts(config, cut, MAX_REHEARSAL_SENTENCES if is_rehearsal else None)


def label_by_terms(config: TrainConfig, terms: Terms) -> Dataset:
    """Read --unlabelled_file as labelled text is read, with the matches of the terms as its entities."""
    source = Source(str(config.unlabelled_file), ReadOptions(), Findings())

    def label(text: str, _: int, line: int) -> list[Sentence]:
        text = without_surrogates(text)
        return read_spans(text, terms.find(text), source, line, style=DECLARED._replace(types_are_final=True))

    return _read_texts(config, label)


def _read_texts(
    config: TrainConfig, to_sentences: Callable[[str, int, int], Iterable[Sentence]], limit: int | None = None
) -> Dataset:
    """Store --unlabelled_file as a corpus. `to_sentences` takes a text, its number and its line."""
    file = str(config.unlabelled_file)
    stated = {name: getattr(config, own) for name, own in UNLABELLED_OPTIONS.items()}

    def sentences() -> Iterator[Sentence]:
        """Yield the sentences of all the file's texts, and refuse a file without any."""
        sentence = None
        with open_texts(file, replace(ReadOptions.of(config), **stated)) as texts:
            for number, (text, _, line) in enumerate(texts.items):
                for sentence in to_sentences(text, number, line):
                    yield sentence
        if sentence is None:
            raise InputError(f"{file} holds no text. Pass another --unlabelled_file.")

    log.info(f"Reading {file}.")
    require_file(file, "Check the path of --unlabelled_file")
    try:
        return Dataset.from_file(str(store(islice(sentences(), limit))))
    except InputError as error:  # it names the reading options, which have other names for this file
        message = str(error)
        for name, own in UNLABELLED_OPTIONS.items():
            message = message.replace(f"--{name}", f"--{own}")
        raise InputError(message) from None


def _cut_into_rows(text: str, rule: SplittingRule) -> Iterator[tuple[list[str], dict[str, Any]]]:
    """Yield each example's words, and the fields of its raw text. Together those are the whole text."""
    examples = replace(rule, margins=False, edges=()).split(text)
    start = 0
    for example, following in pairwise(chain(examples, [None])):
        end = following.offsets[0][0] if following else len(text)
        assert example
        raw = {"text": without_surrogates(text[start:end]), "text_start": start, "char_spans": [], "in_document": True}
        yield list(example.words), raw
        start = end


def _cut_into_words(text: str, rule: SplittingRule) -> Iterator[tuple[list[str], dict[str, Any]]]:
    """Yield each example's words as releases up to 8d6dfc4 cut them, without the raw text."""
    sentences = (rule.recut(text, words) for words in split_sentences(text, cased=rule.cased))
    for offsets in pack_sentences(sentences, rule.passage_words):
        yield [normalize_text(text[start:end]) for start, end in offsets], {}


def find_leaks(text: Dataset, corpora: Iterable[Dataset]) -> NDArray[np.bool_]:
    """Tell for each sentence whether it is or contains a sentence of those corpora, by its letters in any case."""
    whole = {letters for corpus in corpora for words in column(corpus, "tokens") for letters in _sentence_keys(words)}
    by_start = defaultdict(list)
    for letters in whole:
        if len(letters) >= MIN_LETTERS:
            by_start[letters[:MIN_LETTERS]].append(letters)

    def is_known(words: Sequence[str]) -> bool:
        """Look for a known sentence at every word, since raw text does not mark where a headline ends."""
        parts = list(map(_letters, words))
        letters = "".join(parts)
        return (letters or "".join(words)) in whole or any(
            letters.startswith(known, start)
            for start in accumulate(map(len, parts), initial=0)
            for known in by_start.get(letters[start : start + MIN_LETTERS], ())
        )

    if not whole:
        return np.zeros(len(text), dtype=bool)
    return np.fromiter(map(is_known, column(text, "tokens")), dtype=bool)


def _sentence_keys(words: Sequence[str]) -> Iterator[str]:
    """Yield the letters of an example, and of each long sentence in it, which raw text would have on its own."""
    text = " ".join(words)
    yield _letters(text) or "".join(words)
    parts = (_letters(text[sentence[0][0] : sentence[-1][1]]) for sentence in split_sentences(text))
    yield from (letters for letters in parts if len(letters) >= MIN_LETTERS)


def _letters(text: str) -> str:
    """Return the text's letters and digits, case-folded."""
    return _NO_LETTERS.sub("", text.casefold())


class DistillationTask(NerTask):
    """Trains on a teacher's scores for unlabelled text, mixed with any labelled data."""

    def __init__(self, config: TrainConfig, corpora: Mapping[str, Dataset], *, as_words: bool = False) -> None:
        """Read the unlabelled text, and leave out what is also held out. The teacher's weights are not loaded yet.

        `as_words` resumes a run of a release that kept the text's words alone.
        """
        self.config, self.teacher = config, Teacher(config)
        self.text = read_unlabelled(config, self.teacher.splitting, as_words=as_words)
        held_out = {split: corpora[split] for split in ("test", "validation") if split in corpora}
        self.is_trained_on = ~find_leaks(self.text, held_out.values())
        self.left_out = int((~self.is_trained_on).sum())
        if not self.is_trained_on.any():
            raise InputError(
                f"All the text of {config.unlabelled_file} also stands in the validation or test data, and must not "
                "be trained on. Pass another --unlabelled_file."
            )
        self.compared_on, self.compared = next(iter(held_out.items()), None) or ("unlabelled", self._hold_out_text())
        self.teacher_f1: float | None = None
        self.further_types = frozenset(self.teacher.types) - {"O"}
        super().__init__(config, corpora)
        text_hash = hash_in_context(self.unlabelled.examples.corpus, config.context or self.teacher.context)
        self.other_inputs = {
            "unlabelled": text_hash if as_words else RAW_HASH + text_hash,
            "teacher": self.teacher.content_hash,
        }
        taught_by = (
            f"{as_code(self.teacher.short_name)} on {counted(len(self.unlabelled.positions), 'unlabelled sentence')}"
        )
        self.card = self.card._replace(purpose=f"{self.card.purpose}, taught by {taught_by}")

    def prepare_on_ranks(self, cluster: Cluster, checkpoint_dir: PathLike | None) -> None:
        """Have the teacher score the held-out data and the unlabelled text."""
        with closing(TeacherScorer(self.teacher, cluster, checkpoint_dir)) as scorer:
            if (split := self.compared_on) in self.splits:  # first, since a poor teacher is worth knowing of early
                likely, positions = scorer.score(self.compared, split), row_positions(self.compared).tolist()
                found = ((text, likely.found_in(text, positions[text.first_row])) for text in texts_in(self.compared))
                self.teacher_f1 = cluster.on_main(lambda: score_texts(self.compared, found)["f1"])
                log.info(f"The teacher's {split} f1 is {format_score(self.teacher_f1)}.")
            # Score all the text, so that the saved scores also serve a run with other held-out data.
            self.unlabelled.targets = scorer.score(self.text, "unlabelled")
        if not self.unlabelled.targets.rows["found"].any():
            log.warning("The teacher finds no entities in the unlabelled text. Check --teacher and --unlabelled_file.")

    def final_metrics(self, model: Path, scores: Mapping[str, Scores], device: torch.device) -> dict[str, Any]:
        """Compare the teacher's and the student's F1, size and speed, on the same sentences and device."""
        load_student = partial(Predictor, str(model), str(device), mixed_precision=self.config.mixed_precision)
        teacher = _measure_model(partial(self.teacher.load, str(device)), self.compared, device)
        student = _measure_model(load_student, self.compared, device)
        new_types = dict(zip(self.teacher.own_types, self.teacher.types, strict=True))
        figures = {
            "split": self.compared_on,
            "teacher": {"f1": self.teacher_f1, **teacher.figures},
            "student": {"f1": scores.get(self.compared_on, {}).get("f1"), **student.figures},
            "agreement": _agreement_f1(teacher, student, new_types),
            "unlabelled_sentences": len(self.unlabelled.positions),
            "left_out": self.left_out,
        }
        return super().final_metrics(model, scores, device) | {"distillation": figures}

    def _entities_to_learn(self, gold: Dataset | None) -> tuple[set[str], set[Overlap]]:
        """Return the teacher's types, and the overlaps of both the teacher and the training data."""
        types, overlaps = super()._entities_to_learn(gold)
        self.teacher.check_types(types)
        if self.teacher.overlaps and self.config.head != "spans":
            log.warning("The teacher's entities may overlap, and tags learn the outermost. For all, pass --head spans.")
        return set(self.further_types), overlaps | set(self.teacher.overlaps)

    def _splitting_rule(self, gold: Dataset | None) -> SplittingRule:
        """Return the rule that cuts raw text: the labelled data's, or else the teacher's."""
        return super()._splitting_rule(gold) if gold else self.teacher.splitting

    def _sources(self) -> list[MixtureSource]:
        """Return the labelled data, repeated until it has its share of an epoch, and the unlabelled text."""
        corpus = select_rows(self.text, self.is_trained_on)
        examples = NerExamples("unlabelled", corpus, self.rule, self.windower, self.codec)
        unscored = LikelySpans(np.empty(0, ROW), [])  # until `prepare_on_ranks`; a plan needs no more
        self.unlabelled = MixtureSource(examples, unscored, row_positions(self.text)[:-1][self.is_trained_on])
        log.info(
            f"Unlabelled data: {counted(len(examples.corpus), 'sentence')}, "
            f"{counted(int(examples.sizes.sum()), 'subword')}. "
            f"Left out, since the validation or test data has them too: {self.left_out:,}."
        )
        return self._with_labelled_data([self.unlabelled])

    def _hold_out_text(self) -> Dataset:
        """Hold out unlabelled sentences to compare the models on. Return them, or all the text if it is too short."""
        count = min(MAX_HELD_OUT, int(self.config.holdout_fraction * len(self.text)))
        is_held = np.zeros(len(self.text), dtype=bool)
        is_held[np.linspace(0, len(self.text) - 1, count, dtype=np.int64)] = True
        if not count or (is_copy := find_leaks(self.text, [held := select_rows(self.text, is_held)])).all():
            return self.text
        self.is_trained_on = ~is_copy
        return held


class _Measurement(NamedTuple):
    """One model's size and speed, and the entities that it found while it was timed."""

    figures: dict[str, Any]
    entities: set[tuple[int, Span]]  # with the first rows of their texts


def _measure_model(load: Callable[[], Predictor], corpus: Dataset, device: torch.device) -> _Measurement:
    """Load a model, measure it on the start of the corpus, and free its memory again."""
    count = int(np.searchsorted(lengths_of(corpus, "tokens").cumsum(), MAX_TIMED_WORDS)) + 1
    sample, predictor = corpus.select(range(min(count, len(corpus)))), load()
    list(predict_texts(predictor, corpus.select(range(min(WARM_UP_SENTENCES, len(corpus))))))
    started = time.perf_counter()
    predictions = predict_texts(predictor, sample)
    entities = {(text.first_row, span) for text, prediction in predictions for span in prediction.entities}
    speed = len(sample) / (time.perf_counter() - started)
    figures = {**predictor.runtime.size()._asdict(), "sentences_per_second": speed}
    del predictor, predictions
    release_memory(device)
    return _Measurement(figures, entities)


def _agreement_f1(teacher: _Measurement, student: _Measurement, new_types: dict[str, str]) -> float:
    """Return the student's F1 with the teacher's entities as gold."""
    renamed = ((number, span._replace(type=new_types[span.type])) for number, span in teacher.entities)
    taught = {(number, span) for number, span in renamed if span.type != "O"}
    return rates(len(taught & student.entities), len(taught), len(student.entities))["f1"]
