"""MERGED."""

from __future__ import annotations

import hashlib
import json
import math
import os
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset
from numpy.typing import NDArray

from ner_trainer.config import REHEARSAL_VARIABLES, PathLike, TrainConfig, parse_label_map
from ner_trainer.console import counted, format_score, log
from ner_trainer.data.cache import SCORES_SUFFIX, cache_folder, lengths_of
from ner_trainer.data.corpus import column, store
from ner_trainer.data.records import ReadOptions, Sentence, storable
from ner_trainer.data.segmentation import SplittingRule, split_sentences
from ner_trainer.data.spans import Overlap, Span
from ner_trainer.data.splits import rows_of
from ner_trainer.data.tags import suggest_label_map
from ner_trainer.data.unlabelled import open_texts
from ner_trainer.engine.task import Scores, as_code
from ner_trainer.errors import InputError
from ner_trainer.runtime.devices import release_memory
from ner_trainer.storage import MODEL_FILE, file_sha256, write_bytes, writing_to
from ner_trainer.tasks import is_exported, read_config, saved_settings
from ner_trainer.tasks.ner.examples import (
    ROW,
    LikelySpans,
    NerExamples,
    Source,
    as_rows,
    find_neighbours,
    hash_in_context,
)
from ner_trainer.tasks.ner.metrics import rates, score_corpus
from ner_trainer.tasks.ner.onnx import GRAPH_FILE
from ner_trainer.tasks.ner.tagger import Predictor, codec_of
from ner_trainer.tasks.ner.task import NerTask
from ner_trainer.tasks.streams import as_in_training, showing_progress

if TYPE_CHECKING:
    from ner_trainer.engine.distributed import Cluster


# --- was tasks/ner/distilling/teacher.py
# What is known of a teacher without its weights: its types, its splitting rule and its identity.


class Teacher:
    def __init__(self, config: TrainConfig) -> None:
        self.name, self.precision = str(config.teacher), config.mixed_precision
        try:
            model_config = read_config(self.name)
            self.own_types = sorted(codec_of(self.name, model_config).types)
        except InputError as error:
            raise InputError(f"--teacher cannot be used. {error}") from None
        settings = saved_settings(model_config)
        # What its own training has applied would, a second time, swap types back.
        new_types = dict(parse_label_map(config.label_map).items() - settings.get("label_map", {}).items())
        self.types = [new_types.get(name, name) for name in self.own_types]  # O for one that is dropped
        self.overlaps: list[Overlap] = settings.get("overlaps", [])
        self.splitting = SplittingRule(**settings.get("splitting", {}))
        self.context: int = settings.get("context", 0)
        self.model_hash = _hash_of(self.name, getattr(model_config, "_commit_hash", None))
        self.content_hash = hashlib.sha256(json.dumps([self.model_hash, self.types]).encode()).hexdigest()

    @property
    def short_name(self) -> str:
        """A local path is nobody else's business."""
        return Path(self.name).resolve().name if Path(self.name).is_dir() else self.name

    def load(self, device: str) -> Predictor:
        if is_exported(self.name):  # it runs on the CPU, in its own precision
            return Predictor(self.name)
        return Predictor(self.name, device, mixed_precision=self.precision)

    def check_types(self, gold: Collection[str]) -> None:
        """Where the two disagree on what is an entity, the teacher has far more sentences."""
        taught = set(self.types) - {"O"}
        if renamed := [f"{old} as {new}" for old, new in zip(self.own_types, self.types, strict=True) if old != new]:
            log.info(f"By --label_map, the teacher's types are read anew: {', '.join(renamed)}.")
        if not taught:
            raise InputError(f"--label_map drops every type of the teacher: {', '.join(self.own_types)}. Keep one.")
        if lacking := sorted(set(gold) - taught):
            raise InputError(
                f"The training data has {', '.join(lacking)}, which the teacher does not find, and would teach to be "
                f"no entities. It finds {', '.join(sorted(taught))}. Train the teacher on this data first. "
                + suggest_label_map(lacking, taught)
            )
        if gold and (extra := sorted(taught - set(gold))):
            log.warning(
                f"The teacher finds {', '.join(extra)}, which the training data lacks, and the student will too. "
                f"To leave a type out, pass --label_map {extra[0]}=O."
            )


def _hash_of(name: str, revision: str | None) -> str:
    """A folder is known by its content, since a mount's path changes between attempts."""
    if not Path(name).is_dir():
        return f"{name}@{revision}"
    files = (
        path for path in sorted(Path(name).iterdir()) if MODEL_FILE.fullmatch(path.name) or GRAPH_FILE in path.name
    )
    return hashlib.sha256(b"".join(map(file_sha256, files))).hexdigest()


# --- was tasks/ner/distilling/text.py
# The unlabelled text as a corpus, and which of its sentences a student may see.

# The usual ones describe the labelled files.
OWN_OPTIONS = {
    "format": "unlabelled_format",
    "encoding": "unlabelled_encoding",
    "text_column_name": "unlabelled_column_name",
}
SENTENCES_REHEARSED = 500  # where a rehearsal is cut short, so is the teacher's work
MIN_LETTERS = 24  # a shorter sentence may stand inside another by chance
_NO_LETTERS = re.compile(r"[\W_]+")


def read_unlabelled(config: TrainConfig, rule: SplittingRule) -> Dataset:
    """Each text is a document, whose sentences and words are those that `predict` would see."""
    file = str(config.unlabelled_file)
    stated = {name: getattr(config, own) for name, own in OWN_OPTIONS.items()}
    most = SENTENCES_REHEARSED if os.environ.get(REHEARSAL_VARIABLES["max_train_steps"]) else None

    def sentences() -> Iterator[Sentence]:
        count = 0
        with open_texts(file, replace(ReadOptions.of(config), **stated)) as texts:
            for document, (text, _, line) in enumerate(texts.items):
                for offsets in rule.split(text):
                    words, count = [as_in_training(text[start:end]) for start, end in offsets], count + 1
                    yield Sentence(words, ["O"] * len(words), document, storable(file), line)
        if not count:
            raise InputError(f"{file} holds no text. Pass another --unlabelled_file.")

    log.info(f"Reading {file}.")
    try:
        return Dataset.from_file(str(store(islice(sentences(), most))))
    except InputError as error:
        message = str(error).replace(", or pass a text with --text", " of --unlabelled_file")
        for name, own in OWN_OPTIONS.items():
            message = message.replace(f"--{name}", f"--{own}")
        raise InputError(message) from None


def stands_in(text: Dataset, corpora: Iterable[Dataset]) -> NDArray[np.bool_]:
    """For each sentence, whether it is or holds one of those corpora's, by its letters alone and in any case."""
    whole = {letters for corpus in corpora for words in column(corpus, "tokens") for letters in _sentences_in(words)}
    by_start = defaultdict(list)
    for letters in whole:
        if len(letters) >= MIN_LETTERS:
            by_start[letters[:MIN_LETTERS]].append(letters)

    def is_known(words: Sequence[str]) -> bool:
        """Raw text has no mark where a headline ends, so a known sentence may start at any word."""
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


def _sentences_in(words: Sequence[str]) -> Iterator[str]:
    """An example may hold several, which the teacher's rule would part."""
    text = " ".join(words)
    yield _letters(text) or "".join(words)
    parts = (_letters(text[sentence[0][0] : sentence[-1][1]]) for sentence in split_sentences(text))
    yield from (letters for letters in parts if len(letters) >= MIN_LETTERS)


def _letters(text: str) -> str:
    return _NO_LETTERS.sub("", text.casefold())


# --- was tasks/ner/distilling/scores.py
# The teacher's scores for a corpus: computed once, a part on each rank, and saved part by part.
#
# A part's bounds depend on the text alone. Rank 0 alone reads and writes the files, since the nodes may share no disk.

VERSION = 1  # part of the files' names: raise it when the same inputs would give other scores
WORDS_A_PART = 2**14  # what a kill can cost a rank
DIGEST_BYTES = 32


class Part:
    """It has a copy in each folder. That starts with the hash of the rest, since a mount cannot rename."""

    def __init__(self, rows: range, stem: str, folders: list[Path]) -> None:
        self.rows = rows
        self.files = [folder / f"{stem}-{rows.start}-{rows.stop}{SCORES_SUFFIX}" for folder in folders]

    def read(self) -> bytes | None:
        for file in filter(os.path.isfile, self.files):
            with suppress(OSError):  # so that the cache keeps it
                os.utime(file)
            with suppress(OSError), file.open("rb") as content:
                if content.read(DIGEST_BYTES) == hashlib.sha256(scores := content.read()).digest():
                    return scores
        return None

    def write(self, scores: bytes) -> None:
        for file in self.files:
            with writing_to(file.parent):
                file.parent.mkdir(parents=True, exist_ok=True)
                write_bytes(file, hashlib.sha256(scores).digest() + scores)


class Scoring:
    """Every method is a collective. The teacher is loaded only if a part is missing, and until `close`."""

    def __init__(self, teacher: Teacher, cluster: Cluster, checkpoint_dir: PathLike | None) -> None:
        self.teacher, self.cluster = teacher, cluster
        self.predictor: Predictor | None = None
        self.cache = cluster.run_on_all_ranks(_cache)
        # A job's cache goes with its node, and its checkpoints stay.
        self.folders = [self.cache, Path(checkpoint_dir, "teacher")] if checkpoint_dir else [self.cache]

    def scores_for(self, corpus: Dataset, name: str) -> LikelySpans:
        # A file that each rank maps and nobody names: it takes no memory, and goes with the process.
        with tempfile.TemporaryFile(dir=self.cache) as spool:

            def append(scores: bytes) -> None:
                with writing_to(self.cache):
                    spool.write(scores)
                    spool.flush()

            for scores in self._rounds(corpus, name):
                self.cluster.run_on_all_ranks(partial(append, scores))
            return LikelySpans(np.memmap(spool, ROW, "r") if spool.tell() else np.empty(0, ROW), self.teacher.types)

    def close(self) -> None:
        self.predictor = None
        release_memory(self.cluster.device)

    def _rounds(self, corpus: Dataset, name: str) -> Iterator[bytes]:
        cluster, reader, reused = self.cluster, _Reader(corpus, self.teacher), 0
        key = [VERSION, self.teacher.model_hash, self.teacher.precision, hash_in_context(corpus, self.teacher.context)]
        stem = f"teacher-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}"
        parts = [Part(rows, stem, self.folders) for rows in reader.parts()]
        log.info(f"The teacher scores the {name} data: {counted(len(corpus), 'sentence')}.")
        with showing_progress(len(corpus)) if cluster.is_main else nullcontext() as advance:
            for start in range(0, len(parts), cluster.world_size):
                together = parts[start : start + cluster.world_size]
                scores = cluster.on_main(lambda: [part.read() for part in together])  # noqa: B023
                reused += sum(len(part.rows) for part, saved in zip(together, scores, strict=True) if saved is not None)
                missing = [part for part, saved in zip(together, scores, strict=True) if saved is None]
                fresh = iter(self._compute(missing, reader) if missing else ())
                yield b"".join(next(fresh) if saved is None else saved for saved in scores)
                if advance:
                    advance(sum(len(part.rows) for part in together), together[-1].rows.stop)
        if reused:
            log.info(f"The scores of {reused:,} of them had been saved already.")

    def _compute(self, parts: list[Part], reader: _Reader) -> list[bytes]:
        """At most one part a rank."""
        cluster, own = self.cluster, parts[self.cluster.rank : self.cluster.rank + 1]
        predictor = self.predictor or cluster.local_main_first(lambda: self.teacher.load(str(cluster.device)))
        self.predictor = predictor
        scores = cluster.gather(
            cluster.run_on_all_ranks(lambda: b"".join(reader.score(predictor, part.rows) for part in own))
        )
        cluster.on_main(lambda: list(map(Part.write, parts, scores)))
        return scores


class _Reader:
    def __init__(self, corpus: Dataset, teacher: Teacher) -> None:
        self.words, self.teacher, self.follows = corpus.select_columns("tokens"), teacher, find_neighbours(corpus)
        self.words_before = np.append(0, lengths_of(corpus, "tokens").cumsum())

    def parts(self) -> list[range]:
        starts = np.searchsorted(self.words_before, np.arange(0, self.words_before[-1], WORDS_A_PART))
        return [range(*bounds) for bounds in pairwise(sorted({*starts.tolist(), len(self.words)}))]

    def score(self, predictor: Predictor, rows: range) -> bytes:
        # A word has at least one subword, so this many more of them hold all the context.
        before, context = self.words_before, self.teacher.context
        first = max(0, int(np.searchsorted(before, before[rows.start] - context, side="right")) - 1)
        margin = slice(first, int(np.searchsorted(before, before[rows.stop] + context)))
        readings = predictor.read(self.words[margin]["tokens"], self.follows[margin])
        wanted = islice(readings, rows.start - first, rows.stop - first)
        sentences = ((reading.likely_spans(), reading.entities) for reading in wanted)
        return as_rows(sentences, self.teacher.own_types, rows.start).tobytes()


def _cache() -> Path:
    with cache_folder() as folder:
        return folder


# --- was tasks/ner/distilling/side_by_side.py
# A teacher and its student on the same sentences and the same device: their size, speed and agreement.

WORDS_TIMED = 2**13  # the other ranks wait meanwhile
WARM_UP_SENTENCES = 8


class Trial(NamedTuple):
    figures: dict[str, Any]
    entities: set[tuple[int, Span]]  # with the numbers of their sentences


def try_model(load: Callable[[], Predictor], corpus: Dataset, device: torch.device) -> Trial:
    """On the start of the corpus. The model is out of memory again afterwards."""
    count = int(np.searchsorted(lengths_of(corpus, "tokens").cumsum(), WORDS_TIMED)) + 1
    sentences, follows, predictor = corpus[:count]["tokens"], find_neighbours(corpus), load()
    list(predictor.read(sentences[:WARM_UP_SENTENCES]))
    started = time.perf_counter()
    readings = enumerate(predictor.read(sentences, follows))
    entities = {(number, span) for number, reading in readings for span in reading.entities}
    speed = len(sentences) / (time.perf_counter() - started)
    figures = {**predictor.runtime.size()._asdict(), "sentences_per_second": speed}
    del predictor, readings
    release_memory(device)
    return Trial(figures, entities)


def agreement(teacher: Trial, student: Trial, new_types: dict[str, str]) -> float:
    """The student's F1 if the teacher were always right."""
    renamed = ((number, span._replace(type=new_types[span.type])) for number, span in teacher.entities)
    taught = {(number, span) for number, span in renamed if span.type != "O"}
    return rates(len(taught & student.entities), len(taught), len(student.entities))["f1"]


# --- was tasks/ner/distilling/task.py
# NER with a teacher, as the engine sees it.

GOLD_SHARE = 0.2  # of an epoch's examples, at least: the labelled ones are repeated until they have it
MAX_HELD_BACK = 500  # unlabelled sentences, to compare the two models on where no labelled ones are held out


class DistillationTask(NerTask):
    def __init__(self, config: TrainConfig, corpora: Mapping[str, Dataset]) -> None:
        self.config, self.teacher = config, Teacher(config)
        self.text = read_unlabelled(config, self.teacher.splitting)
        held_out = {split: corpora[split] for split in ("test", "validation") if split in corpora}
        self.is_learnt = ~stands_in(self.text, held_out.values())
        self.left_out = int((~self.is_learnt).sum())
        if not self.is_learnt.any():
            raise InputError(
                f"All the text of {config.unlabelled_file} also stands in the validation or test data, and must not "
                "be trained on. Pass another --unlabelled_file."
            )
        self.compared_on, self.compared = next(iter(held_out.items()), None) or ("unlabelled", self._hold_back())
        self.teacher_f1: float | None = None
        super().__init__(config, corpora)
        text_hash = hash_in_context(self.taught.examples.corpus, config.context or self.teacher.context)
        self.other_inputs = {"unlabelled": text_hash, "teacher": self.teacher.content_hash}
        taught_by = f"{as_code(self.teacher.short_name)} on {counted(len(self.taught.rows), 'unlabelled sentence')}"
        self.card = self.card._replace(purpose=f"{self.card.purpose}, taught by {taught_by}")

    def prepare_on_ranks(self, cluster: Cluster, checkpoint_dir: PathLike | None) -> None:
        with closing(Scoring(self.teacher, cluster, checkpoint_dir)) as scoring:
            if (split := self.compared_on) in self.splits:  # first, since a poor teacher is worth knowing of early
                found = map(scoring.scores_for(self.compared, split).found_in, range(len(self.compared)))
                self.teacher_f1 = cluster.on_main(lambda: score_corpus(self.compared, found)["f1"])
                log.info(f"The teacher's {split} f1 is {format_score(self.teacher_f1)}.")
            # Of all the text, so that they also serve a run with other held-out data.
            self.taught.targets = scoring.scores_for(self.text, "unlabelled")
        if not self.taught.targets.rows["found"].any():
            log.warning("The teacher finds no entities in the unlabelled text. Check --teacher and --unlabelled_file.")

    def final_metrics(self, model: Path, scores: Mapping[str, Scores], device: torch.device) -> dict[str, Any]:
        load_student = partial(Predictor, str(model), str(device), mixed_precision=self.config.mixed_precision)
        teacher = try_model(partial(self.teacher.load, str(device)), self.compared, device)
        student = try_model(load_student, self.compared, device)
        new_types = dict(zip(self.teacher.own_types, self.teacher.types, strict=True))
        figures = {
            "split": self.compared_on,
            "teacher": {"f1": self.teacher_f1, **teacher.figures},
            "student": {"f1": scores.get(self.compared_on, {}).get("f1"), **student.figures},
            "agreement": agreement(teacher, student, new_types),
            "unlabelled_sentences": len(self.taught.rows),
            "left_out": self.left_out,
        }
        return {"distillation": figures}

    def _entities_to_learn(self, gold: Dataset | None) -> tuple[set[str], set[Overlap]]:
        types, overlaps = super()._entities_to_learn(gold)
        self.teacher.check_types(types)
        if self.teacher.overlaps and self.config.head != "spans":
            log.warning("The teacher's entities may overlap, and tags learn the outermost. For all, pass --head spans.")
        return set(self.teacher.types) - {"O"}, overlaps | set(self.teacher.overlaps)

    def _splitting_rule(self, gold: Dataset | None) -> SplittingRule:
        return super()._splitting_rule(gold) if gold else self.teacher.splitting

    def _sources(self) -> list[Source]:
        examples = NerExamples("unlabelled", rows_of(self.text, self.is_learnt), self.windower, self.codec)
        unscored = LikelySpans.certain([], [])  # enough for a plan, and for a run to be admitted to its folder
        self.taught = Source(examples, unscored, np.flatnonzero(self.is_learnt))
        log.info(
            f"Unlabelled data: {counted(len(examples.corpus), 'sentence')}, "
            f"{counted(int(examples.sizes.sum()), 'subword')}. "
            f"Left out, since the validation or test data has them too: {self.left_out:,}."
        )
        if "train" not in self.labelled:
            return [self.taught]
        [gold] = super()._sources()
        gold.repeats = math.ceil(GOLD_SHARE / (1 - GOLD_SHARE) * len(examples.sizes) / len(gold.examples.sizes))
        log.info(f"An epoch has each labelled sentence {counted(gold.repeats, 'time')}.")
        return [gold, self.taught]

    def _hold_back(self) -> Dataset:
        count = min(MAX_HELD_BACK, int(self.config.holdout_fraction * len(self.text)))
        is_held = np.zeros(len(self.text), dtype=bool)
        is_held[np.linspace(0, len(self.text) - 1, count, dtype=np.int64)] = True
        if not count or (is_copy := stands_in(self.text, [held := rows_of(self.text, is_held)])).all():
            return self.text
        self.is_learnt = ~is_copy
        return held
