"""The teacher's scores for a corpus: computed once, a part on each rank, and saved part by part.

A part's bounds depend on the text alone. Rank 0 alone reads and writes the files, since the nodes may share no disk.
"""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from datasets import Dataset

from ner_trainer.config import PathLike
from ner_trainer.console import counted, log
from ner_trainer.data.io.cache import SCORES_SUFFIX, cache_folder
from ner_trainer.runtime.memory import release_memory
from ner_trainer.storage import write_bytes, writing_to
from ner_trainer.tasks.cache import lengths_of
from ner_trainer.tasks.ner.distilling.teacher import Teacher
from ner_trainer.tasks.ner.likely import ROW, LikelySpans, as_rows
from ner_trainer.tasks.ner.neighbours import find_neighbours, hash_in_context
from ner_trainer.tasks.ner.predictor import Predictor
from ner_trainer.tasks.streams import showing_progress

if TYPE_CHECKING:
    from ner_trainer.engine.distributed.cluster import Cluster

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
        self.cache = cluster.together(_cache)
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
                self.cluster.together(partial(append, scores))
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
        scores = cluster.gather(cluster.together(lambda: b"".join(reader.score(predictor, part.rows) for part in own)))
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
