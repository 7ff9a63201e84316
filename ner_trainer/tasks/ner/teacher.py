"""A teacher and its scores for a corpus; and --keep_types, under which the starting model is the teacher.

The scores are computed once, a shard on each rank, and saved shard by shard. A shard's bounds depend on the text alone.
Only rank 0 reads and writes the files, since the nodes may share no disk.
"""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from datasets import Dataset

from ner_trainer.config import PathLike, TrainConfig, parse_label_map
from ner_trainer.console import counted, log
from ner_trainer.data.cache import SCORES_SUFFIX, cache_folder, lengths_of
from ner_trainer.data.spans import Overlap
from ner_trainer.data.tags import are_alike, suggest_label_map
from ner_trainer.errors import InputError
from ner_trainer.runtime.devices import release_memory
from ner_trainer.runtime.pretrained import pinned_commit
from ner_trainer.storage import MODEL_FILE, file_sha256, write_bytes, writing_to
from ner_trainer.tasks import is_exported, read_config, saved_settings, showing_progress
from ner_trainer.tasks.ner.examples import hash_in_context, hash_of_spacing, predict_texts
from ner_trainer.tasks.ner.head import head_of
from ner_trainer.tasks.ner.incomplete import ENTITY_RATES, Rates, lacking_types
from ner_trainer.tasks.ner.mixture import ROW, LikelySpans, MixtureSource, as_rows, row_positions
from ner_trainer.tasks.ner.onnx import GRAPH_FILE
from ner_trainer.tasks.ner.predictor import Predictor, load_codec
from ner_trainer.tasks.ner.splitting import SplittingRule

if TYPE_CHECKING:
    from ner_trainer.engine.distributed import Cluster

CACHE_VERSION = 2  # part of the saved shards' names: raise it when the same inputs would give other scores
WORDS_PER_SHARD = 2**14  # the most work that a rank loses when it is killed
MIN_MARGIN_WORDS = 256  # around a shard, so that its bounds end no entity
DIGEST_BYTES = 32


class Teacher:
    """What is known of a teacher without loading its weights: its types, its splitting rule and its hash."""

    def __init__(self, config: TrainConfig) -> None:
        """Read the config of --teacher, or else of the starting model, and apply --label_map to its types."""
        self.name, self.precision = str(config.teacher or config.model_name_or_path), config.mixed_precision
        self.role = "teacher" if config.teacher else "starting model"
        try:
            model_config = read_config(self.name)
            self.own_types = sorted(load_codec(self.name, model_config).types)
        except InputError as error:
            raise InputError(f"--{'teacher' if config.teacher else 'keep_types'} cannot be used. {error}") from None
        settings = saved_settings(model_config)
        new_types = label_map_for(settings, config)
        self.types = [new_types.get(name, name) for name in self.own_types]  # O for one that is dropped
        self.overlaps: list[Overlap] = settings.get("overlaps", [])
        rule = SplittingRule.from_settings(settings)
        multiline_types = {new_types.get(name, name) for name in rule.multiline_types} - {"O"}
        self.splitting = replace(rule, multiline_types=sorted(multiline_types))
        self.context: int = settings.get("context", 0)
        model_hash = _hash_model(self.name, getattr(model_config, "_commit_hash", None))
        self.content_hash = hashlib.sha256(json.dumps([model_hash, self.types]).encode()).hexdigest()
        # Later releases of transformers give no `_commit_hash`. A run's identity has the commit, beside that hash.
        self.model_hash = _hash_model(self.name, commit) if (commit := pinned_commit(self.name)) else model_hash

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


def label_map_for(settings: Mapping[str, Any], config: TrainConfig) -> dict[str, str]:
    """Return --label_map less what a model was trained with. Applied twice, a swap would be undone."""
    return dict(parse_label_map(config.label_map).items() - settings.get("label_map", {}).items())


def _hash_model(name: str, revision: str | None) -> str:
    """Identify a hub model by name and revision, and a folder by content, since mounts move between attempts."""
    if not Path(name).is_dir():
        return f"{name}@{revision}"
    files = (
        path for path in sorted(Path(name).iterdir()) if MODEL_FILE.fullmatch(path.name) or GRAPH_FILE in path.name
    )
    return hashlib.sha256(b"".join(map(file_sha256, files))).hexdigest()


class TeacherScorer:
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
        log.info(f"The {teacher.role} scores the {name} data: {counted(len(corpus), 'sentence')}.")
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


class EarlierTypes:
    """The starting model's types. Under --keep_types the model is their teacher, and else it adds nothing to a run."""

    def __init__(self, config: TrainConfig, types: Set[str], gold: Dataset | None, elsewhere: Set[str]) -> None:
        """Find the types that the new data lacks. It has these `types`, in `gold` or `elsewhere`."""
        self.config, self.types = config, set(types)
        self.model = Teacher(config) if config.keep_types else None
        own = _own_rates(config)
        self.lacking = (lacking_types(gold, own) if gold else set(own)) - elsewhere
        self.kept = {name: own[name] for name in self.lacking} if self.model else {}
        self.overlaps = set(self.model.overlaps if self.model else ())
        self.identity = {"keep_types": ", ".join(sorted(own))} if self.model else {}
        if not self.kept:
            return
        if (advice := self._advise_renaming()) and config.missing_types == "auto":
            raise InputError(
                f"The starting model finds {', '.join(sorted(self.kept))}, and the training data has a like type under "
                f"another name.{advice} If they are different types, pass --missing_types unknown."
            )
        log.info(f"The starting model fills in {', '.join(sorted(self.kept))}, which the training data lacks.")

    def refuse_loss(self) -> None:
        """Refuse a run that would lose types of a model that ner_trainer trained, unless --keep_types is stated."""
        if self.lacking and self.config.keep_types is None:
            keep = "Use a teacher that finds them" if self.config.teacher else "Pass --keep_types true to keep them"
            raise InputError(
                f"{self.config.model_name_or_path} finds {', '.join(sorted(self.lacking))}, of which the training data "
                f"has none or hardly any, so the new model would not. {keep}, or --keep_types false to let them go."
                + self._advise_renaming()
            )

    def _advise_renaming(self) -> str:
        """Advise --label_map if a new type is named like one that the data lacks. Else return an empty string."""
        gone = self.lacking - self.types
        renamed = [new for new in self.types if any(are_alike(old, new) for old in gone)]
        return f" {suggest_label_map(renamed, gone)}." if renamed else ""

    def loosen(self, rule: SplittingRule) -> SplittingRule:
        """Return a splitting rule under which the kept types stay within reach too."""
        if not (self.model and self.kept):
            return rule
        earlier = self.model.splitting
        base = earlier if earlier.multiline_types and not rule.multiline_types else rule
        edges, multiline_types = {*rule.edges, *earlier.edges}, {*rule.multiline_types, *earlier.multiline_types}
        verbatim = base.verbatim or (bool(edges) and (rule.verbatim or earlier.verbatim))
        return replace(base, edges=sorted(edges), multiline_types=sorted(multiline_types), verbatim=verbatim)

    def fill_in(self, sources: Sequence[MixtureSource], cluster: Cluster, checkpoint_dir: PathLike | None) -> None:
        """Have the model score each source that leaves something unknown. This is a collective."""
        if not self.model:
            return
        with closing(TeacherScorer(self.model, cluster, checkpoint_dir)) as scorer:
            for source in filter(lambda source: source.is_incomplete, sources):
                source.filled_in = scorer.score(source.examples.corpus, source.examples.name)


def _own_rates(config: TrainConfig) -> Rates:
    """Return the starting model's types under --label_map. Unasked, only a model that ner_trainer trained has any."""
    name = str(config.model_name_or_path)
    settings = saved_settings(model_config := read_config(name))
    if not (config.keep_types or (settings and head_of(model_config))):
        return {}
    new_names, rates = label_map_for(settings, config), settings.get(ENTITY_RATES, {})
    own = {new_names.get(old, old): rates.get(old, 0) for old in sorted(load_codec(name, model_config).types)}
    return {name: rate for name, rate in own.items() if name != "O"}
