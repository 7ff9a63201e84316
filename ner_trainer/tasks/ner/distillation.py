"""Distillation: a teacher scores unlabelled text, and a student learns from those scores and from any labelled data.

The scores are computed once, a shard on each rank, and saved shard by shard. A shard's bounds depend on the text alone.
Only rank 0 reads and writes the files, since the nodes may share no disk.
"""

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
from itertools import accumulate, chain, islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset
from numpy.typing import NDArray

from ner_trainer.config import REHEARSAL_VARIABLES, PathLike, TrainConfig, parse_label_map
from ner_trainer.console import counted, format_score, log
from ner_trainer.data.cache import SCORES_SUFFIX, cache_folder, lengths_of
from ner_trainer.data.corpus import column, store, texts_in
from ner_trainer.data.records import ReadOptions, Sentence, escape_surrogates, quoted, without_surrogates
from ner_trainer.data.segmentation import split_sentences
from ner_trainer.data.spans import Overlap, Span
from ner_trainer.data.splits import select_rows
from ner_trainer.data.tags import suggest_label_map
from ner_trainer.data.unlabelled import open_texts, require_file
from ner_trainer.engine.task import Scores, as_code
from ner_trainer.errors import InputError
from ner_trainer.migrations import pack_sentences
from ner_trainer.runtime.devices import release_memory
from ner_trainer.storage import MODEL_FILE, file_sha256, write_bytes, writing_to
from ner_trainer.tasks import is_exported, read_config, saved_settings
from ner_trainer.tasks.ner.examples import NerExamples, hash_in_context, hash_of_spacing
from ner_trainer.tasks.ner.metrics import rates, score_texts
from ner_trainer.tasks.ner.mixture import ROW, LikelySpans, MixtureSource, as_rows, row_positions
from ner_trainer.tasks.ner.onnx import GRAPH_FILE
from ner_trainer.tasks.ner.scoring import predict_texts
from ner_trainer.tasks.ner.splitting import SplittingRule
from ner_trainer.tasks.ner.tagger import Predictor, load_codec
from ner_trainer.tasks.ner.task import NerTask
from ner_trainer.tasks.streams import normalize_text, showing_progress

if TYPE_CHECKING:
    from ner_trainer.engine.distributed import Cluster

MIN_GOLD_SHARE = 0.2  # of an epoch's examples: the labelled ones are repeated until they have it
MAX_HELD_OUT = 500  # unlabelled sentences, to compare the two models on where no labelled ones are held out

# The reading options describe the labelled files, so the unlabelled one has these of its own.
UNLABELLED_OPTIONS = {
    "format": "unlabelled_format",
    "encoding": "unlabelled_encoding",
    "text_column_name": "unlabelled_column_name",
}
MAX_REHEARSAL_SENTENCES = 500  # where a rehearsal is cut short, so is the teacher's work
MIN_LETTERS = 24  # a shorter sentence may occur inside another by chance
_NO_LETTERS = re.compile(r"[\W_]+")

RAW_HASH = "raw-"  # starts the text's hash in a fingerprint, which tells it from the hash of an earlier release
CACHE_VERSION = 2  # part of the saved shards' names: raise it when the same inputs would give other scores
WORDS_PER_SHARD = 2**14  # the most work that a rank loses when it is killed
MIN_MARGIN_WORDS = 256  # around a shard, so that its bounds end no entity
DIGEST_BYTES = 32

MAX_TIMED_WORDS = 2**13  # few, since the other ranks wait meanwhile
WARM_UP_SENTENCES = 8


class Teacher:
    """What is known of a teacher without loading its weights: its types, its splitting rule and its hash."""

    def __init__(self, config: TrainConfig) -> None:
        """Read the teacher's config, and apply --label_map to its types."""
        self.name, self.precision = str(config.teacher), config.mixed_precision
        try:
            model_config = read_config(self.name)
            self.own_types = sorted(load_codec(self.name, model_config).types)
        except InputError as error:
            raise InputError(f"--teacher cannot be used. {error}") from None
        settings = saved_settings(model_config)
        # Skip the part of the map that the teacher was trained with: applied twice, a swap would be undone.
        new_types = dict(parse_label_map(config.label_map).items() - settings.get("label_map", {}).items())
        self.types = [new_types.get(name, name) for name in self.own_types]  # O for one that is dropped
        self.overlaps: list[Overlap] = settings.get("overlaps", [])
        rule = SplittingRule.from_settings(settings)
        multiline_types = {new_types.get(name, name) for name in rule.multiline_types} - {"O"}
        self.splitting = replace(rule, multiline_types=sorted(multiline_types))
        self.context: int = settings.get("context", 0)
        self.model_hash = _hash_model(self.name, getattr(model_config, "_commit_hash", None))
        self.content_hash = hashlib.sha256(json.dumps([self.model_hash, self.types]).encode()).hexdigest()

    @property
    def short_name(self) -> str:
        """Return the name for the model card: of a local folder only the last part, since its path is private."""
        return Path(self.name).resolve().name if Path(self.name).is_dir() else self.name

    def load(self, device: str) -> Predictor:
        """Load the teacher's weights for prediction."""
        if is_exported(self.name):  # it runs on the CPU, in its own precision
            return Predictor(self.name)
        return Predictor(self.name, device, mixed_precision=self.precision)

    def check_types(self, gold: Collection[str]) -> None:
        """Refuse gold types that the teacher does not find, and warn of its types that the gold data lacks.

        Where the two disagree on what is an entity, the teacher wins, since it labels far more sentences.
        """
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


def _hash_model(name: str, revision: str | None) -> str:
    """Identify a hub model by name and revision, and a folder by content, since mounts move between attempts."""
    if not Path(name).is_dir():
        return f"{name}@{revision}"
    files = (
        path for path in sorted(Path(name).iterdir()) if MODEL_FILE.fullmatch(path.name) or GRAPH_FILE in path.name
    )
    return hashlib.sha256(b"".join(map(file_sha256, files))).hexdigest()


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
        with closing(_TeacherScorer(self.teacher, cluster, checkpoint_dir)) as scorer:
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
        return set(self.teacher.types) - {"O"}, overlaps | set(self.teacher.overlaps)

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
        if "train" not in self.labelled:
            return [self.unlabelled]
        [gold] = super()._sources()
        gold.repeats = math.ceil(MIN_GOLD_SHARE / (1 - MIN_GOLD_SHARE) * len(examples.sizes) / len(gold.examples.sizes))
        log.info(f"An epoch has each labelled sentence {counted(gold.repeats, 'time')}.")
        return [gold, self.unlabelled]

    def _hold_out_text(self) -> Dataset:
        """Hold out unlabelled sentences to compare the models on. Return them, or all the text if it is too short."""
        count = min(MAX_HELD_OUT, int(self.config.holdout_fraction * len(self.text)))
        is_held = np.zeros(len(self.text), dtype=bool)
        is_held[np.linspace(0, len(self.text) - 1, count, dtype=np.int64)] = True
        if not count or (is_copy := find_leaks(self.text, [held := select_rows(self.text, is_held)])).all():
            return self.text
        self.is_trained_on = ~is_copy
        return held


def read_unlabelled(config: TrainConfig, rule: SplittingRule, *, as_words: bool = False) -> Dataset:
    """Read --unlabelled_file as a corpus. Each text is a document, with a row for each example under the rule."""
    file = str(config.unlabelled_file)
    stated = {name: getattr(config, own) for name, own in UNLABELLED_OPTIONS.items()}
    limit = MAX_REHEARSAL_SENTENCES if os.environ.get(REHEARSAL_VARIABLES["max_train_steps"]) else None

    def sentences() -> Iterator[Sentence]:
        """Yield the file's texts as sentences without entities, cut by the splitting rule."""
        count = 0
        with open_texts(file, replace(ReadOptions.of(config), **stated)) as texts:
            for document, (text, _, line) in enumerate(texts.items):
                for words, raw in _cut_into_words(text, rule) if as_words else _cut_into_rows(text, rule):
                    count += 1
                    yield Sentence(words, ["O"] * len(words), document, escape_surrogates(file), line, **raw)
        if not count:
            raise InputError(f"{file} holds no text. Pass another --unlabelled_file.")

    log.info(f"Reading {file}.")
    _require_unlabelled_file(file)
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


def _require_unlabelled_file(file: str) -> None:
    """Refuse a path that matches nothing. The reader's own refusal would suggest --text, which `train` lacks."""
    try:
        require_file(file)
    except InputError:
        if os.path.exists(os.path.expanduser(file)):  # noqa: PTH110, PTH111 (pathlib raises on a long name)
            raise  # a pipe or a device
        raise InputError(f"There is no file {quoted(file, 200)}. Check the path of --unlabelled_file.") from None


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


class _TeacherScorer:
    """Scores corpora on all ranks: every method is a collective. The teacher is loaded only if a shard is missing."""

    def __init__(self, teacher: Teacher, cluster: Cluster, checkpoint_dir: PathLike | None) -> None:
        self.teacher, self.cluster = teacher, cluster
        self.predictor: Predictor | None = None
        self.cache = cluster.run_on_all_ranks(_make_cache_folder)
        # A job's cache is lost with its node, but its checkpoint folder is not.
        self.folders = [self.cache, Path(checkpoint_dir, "teacher")] if checkpoint_dir else [self.cache]

    def score(self, corpus: Dataset, name: str) -> LikelySpans:
        """Return the teacher's likely spans for the whole corpus, on every rank."""
        # Each rank maps an unnamed file of its own, which takes no memory and is deleted when the process ends.
        with tempfile.TemporaryFile(dir=self.cache) as spool:

            def append(scores: bytes) -> None:
                """Append a part's scores to the temporary file that gathers them all."""
                with writing_to(self.cache):
                    spool.write(scores)
                    spool.flush()

            for scores in self._score_in_rounds(corpus, name):
                self.cluster.run_on_all_ranks(partial(append, scores))
            return LikelySpans(np.memmap(spool, ROW, "r") if spool.tell() else np.empty(0, ROW), self.teacher.types)

    def close(self) -> None:
        """Free the teacher's memory."""
        self.predictor = None
        release_memory(self.cluster.device)

    def _score_in_rounds(self, corpus: Dataset, name: str) -> Iterator[bytes]:
        """Yield the corpus's scores in order, a shard for each rank at a time, computing those that are not saved."""
        cluster, teacher = self.cluster, self.teacher
        sharded, reused = _ShardedCorpus(corpus, teacher), 0
        hashes = [hash_in_context(corpus, teacher.context), hash_of_spacing(corpus)]
        key = [CACHE_VERSION, teacher.model_hash, teacher.precision, *hashes]
        stem = f"teacher-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}"
        shards = [_Shard(rows, stem, self.folders) for rows in sharded.shards()]
        log.info(f"The teacher scores the {name} data: {counted(len(corpus), 'sentence')}.")
        with showing_progress(len(corpus)) if cluster.is_main else nullcontext() as advance:
            for start in range(0, len(shards), cluster.world_size):
                group = shards[start : start + cluster.world_size]
                scores = cluster.on_main(lambda: [shard.read() for shard in group])  # noqa: B023
                reused += sum(len(shard.rows) for shard, saved in zip(group, scores, strict=True) if saved is not None)
                missing = [shard for shard, saved in zip(group, scores, strict=True) if saved is None]
                fresh = iter(self._compute_shards(missing, sharded) if missing else ())
                yield b"".join(next(fresh) if saved is None else saved for saved in scores)
                if advance:
                    advance(sum(len(shard.rows) for shard in group), group[-1].rows.stop)
        if reused:
            log.info(f"The scores of {reused:,} of them had been saved already.")

    def _compute_shards(self, shards: list[_Shard], sharded: _ShardedCorpus) -> list[bytes]:
        """Score these shards, at most one on each rank. Save them, and return their scores on every rank."""
        cluster, own = self.cluster, shards[self.cluster.rank : self.cluster.rank + 1]
        predictor = self.predictor or cluster.local_main_first(lambda: self.teacher.load(str(cluster.device)))
        self.predictor = predictor
        scores = cluster.gather(
            cluster.run_on_all_ranks(lambda: b"".join(sharded.score(predictor, shard.rows) for shard in own))
        )
        cluster.on_main(lambda: list(map(_Shard.write, shards, scores)))
        return scores


def _make_cache_folder() -> Path:
    with cache_folder() as folder:
        return folder


class _Shard:
    """The saved scores of a range of sentences, with a copy in each folder.

    A file starts with the hash of the rest, which shows a torn write, since a mount cannot rename atomically.
    """

    def __init__(self, rows: range, stem: str, folders: list[Path]) -> None:
        self.rows = rows
        self.files = [folder / f"{stem}-{rows.start}-{rows.stop}{SCORES_SUFFIX}" for folder in folders]

    def read(self) -> bytes | None:
        """Return the scores from the first copy that is whole, or None."""
        for file in filter(os.path.isfile, self.files):
            with suppress(OSError):  # so that the cache keeps it
                os.utime(file)
            with suppress(OSError), file.open("rb") as content:
                if content.read(DIGEST_BYTES) == hashlib.sha256(scores := content.read()).digest():
                    return scores
        return None

    def write(self, scores: bytes) -> None:
        """Save the scores in every folder."""
        for file in self.files:
            with writing_to(file.parent):
                file.parent.mkdir(parents=True, exist_ok=True)
                write_bytes(file, hashlib.sha256(scores).digest() + scores)


class _ShardedCorpus:
    """A corpus that is cut into shards, each of which the teacher can score on its own."""

    def __init__(self, corpus: Dataset, teacher: Teacher) -> None:
        self.corpus, self.teacher, self.positions = corpus, teacher, row_positions(corpus)
        self.words_before = np.append(0, lengths_of(corpus, "tokens").cumsum())

    def shards(self) -> list[range]:
        """Return the ranges of sentences that make shards of about `WORDS_PER_SHARD` words."""
        starts = np.searchsorted(self.words_before, np.arange(0, self.words_before[-1], WORDS_PER_SHARD))
        return [range(*bounds) for bounds in pairwise(sorted({*starts.tolist(), len(self.corpus)}))]

    def score(self, predictor: Predictor, rows: range) -> bytes:
        """Predict the sentences at `rows` in their context, and return their likely spans as bytes."""
        # A word has at least one subword, so this many more of them hold all the context.
        before, context = self.words_before, max(self.teacher.context, MIN_MARGIN_WORDS)
        first = max(0, int(np.searchsorted(before, before[rows.start] - context, side="right")) - 1)
        last = min(len(self.corpus), int(np.searchsorted(before, before[rows.stop] + context)))
        texts = (
            (self.positions[first + text.first_row], prediction.likely_spans(), prediction.entities)
            for text, prediction in predict_texts(predictor, self.corpus.select(range(first, last)))
        )
        spans, (start, end) = as_rows(texts, self.teacher.own_types), self.positions[[rows.start, rows.stop]]
        return bytes(spans[(start <= spans["start"]) & (spans["start"] < end)].tobytes())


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
