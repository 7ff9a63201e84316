"""A corpus as the engine's examples, the ceiling that its encoding puts on the scores, and a model's scores on it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, astuple
from functools import partial
from itertools import count, islice, tee
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset
from numpy.typing import NDArray

from ner_trainer.console import format_score, log
from ner_trainer.data.cache import ROWS_AT_ONCE, cached_file, lengths_of
from ner_trainer.data.corpus import (
    LabelledText,
    column,
    content_hash,
    count_entities,
    has_raw_text,
    texts_in,
)
from ner_trainer.data.fingerprints import RowMask
from ner_trainer.data.records import AS_WRITTEN, quoted
from ner_trainer.data.spans import Span
from ner_trainer.data.splits import SOURCE_ROW
from ner_trainer.data.tags import suggest_label_map
from ner_trainer.engine.task import Scores
from ner_trainer.runtime.batching import Arrays, MicroBatch, batches_of
from ner_trainer.runtime.packing import Inputs, as_tensors
from ner_trainer.tasks.ner.calibration import Reliability
from ner_trainer.tasks.ner.head import Codec, WindowScores, decode_passages
from ner_trainer.tasks.ner.metrics import TextScorer, file_and_line, rates, score_texts
from ner_trainer.tasks.ner.predictions import BEST_READING, OutOfReach, TextPrediction, WordIndex
from ner_trainer.tasks.ner.predictor import Predictor
from ner_trainer.tasks.ner.splitting import Passage, SplittingRule
from ner_trainer.tasks.ner.windows import Window, Windower, collate_windows

ENCODING_VERSION = 4  # part of the cache key: raise it when the same inputs would give other windows
SCHEMA = pa.schema(
    {name: pa.int32() if name == "first_word" else pa.list_(pa.int32()) for name in (*Window._fields, "targets")}
    # The numbers of a window's passage and of its text's first row.
    | {"passage": pa.int64(), "row": pa.int64()}
)
TRAINING_COLUMNS = ["input_ids", "first_word", "word_starts", "first_ends", "targets"]


class NerExamples:
    """One split as windows with their targets, tokenized once and cached."""

    def __init__(
        self,
        name: str,
        corpus: Dataset,
        rule: SplittingRule,
        windower: Windower,
        codec: Codec,
        casing: str | None = None,
    ) -> None:
        """Encode the corpus. `casing` names a method of str, which is applied to each word first."""
        self.name, self.corpus, self.rule, self.windower, self.codec = name, corpus, rule, windower, codec
        self.pad_id = windower.pad_id
        self.content_hash = hash_in_context(corpus, windower.context)
        settings = [asdict(rule), windower.max_length, windower.context, windower.for_spans, codec.labels, casing]
        tokenizer = windower.tokenizer.backend_tokenizer.to_str()
        key = [ENCODING_VERSION, self.content_hash, hash_of_spacing(corpus), tokenizer, *settings]
        file = cached_file(key, partial(self._write, casing))
        with pa.ipc.open_stream(pa.memory_map(str(file))) as reader:
            batches = list(reader.iter_batches_with_custom_metadata())
        self.out_of_reach = OutOfReach(*json.loads(batches[-1].custom_metadata[b"out_of_reach"]))
        self.windows = Dataset.from_file(str(file)).with_format("arrow")
        self._for_training = self.windows.select_columns(TRAINING_COLUMNS)
        self.sizes = lengths_of(self.windows, "input_ids")
        self.word_counts = lengths_of(self.windows, "word_starts")

    def recased(self, casing: str) -> NerExamples:
        """Return the same corpus, encoded with each word in this casing."""
        return NerExamples(self.name, self.corpus, self.rule, self.windower, self.codec, casing)

    def passage_bounds(self) -> NDArray[np.int64]:
        """Return the number of each passage's first window, and then the count of windows."""
        return np.flatnonzero(np.diff(self.windows.data.column("passage").to_numpy(), prepend=-1, append=-1))

    def windows_at(self, numbers: list[int]) -> list[tuple[Window, int]]:
        """Return these windows, each with the first row of its text."""
        columns = self.windows[numbers].to_pydict()
        return list(zip(_as_windows(columns), columns["row"], strict=True))

    def collate(self, micro_batch: MicroBatch) -> Inputs:
        """Lay a micro-batch's windows and their targets out as tensors."""
        return as_tensors(self.arrays(micro_batch))

    def arrays(self, micro_batch: MicroBatch) -> Arrays:
        """Collate a micro-batch's inputs and targets as NumPy arrays."""
        columns = self._for_training[micro_batch.examples].to_pydict()
        windows = _as_windows(columns)
        arrays = collate_windows(windows, micro_batch, self.pad_id)
        return arrays | self.codec.collate(windows, columns["targets"], arrays)

    def decode(self, scores: Sequence[WindowScores]) -> Iterator[tuple[LabelledText, TextPrediction]]:
        """Decode the scores of all windows, and yield each text with the prediction to score."""
        windows = (window for batch in self.windows.iter(ROWS_AT_ONCE) for window in _as_windows(batch.to_pydict()))
        bounds = self.passage_bounds()
        passages = (list(islice(windows, size)) for size in np.diff(bounds).tolist())
        decoded = decode_passages(self.codec, passages, scores)
        counts = np.bincount(self.windows.data.column("row").to_numpy()[bounds[:-1]], minlength=len(self.corpus))
        for text in texts_in(self.corpus):
            yield text, TextPrediction(list(islice(decoded, counts[text.first_row]))).for_scoring(text)

    def score(self, predictions: Sequence[WindowScores]) -> Scores:
        """Score against the corpus's own characters, so that no gold entity can be lost on the way to subwords."""
        return self.score_rows(predictions, None)

    def score_rows(self, predictions: Sequence[WindowScores], rows: RowMask | None) -> Scores:
        """Score only these rows of the corpus, or all of them for None."""
        predicted = ((text, found.with_unscored().entities) for text, found in self.decode(predictions))
        return score_texts(self.corpus, predicted, rows)

    def warn_of_ceiling(self) -> None:
        """Warn of this split's gold entities that the model cannot predict."""
        warn_of_ceiling(self.name, self.corpus, self.codec, self.out_of_reach)

    def _write(self, casing: str | None, path: Path) -> None:
        """Write the corpus's windows with their targets to an Arrow file, and at its end what is out of reach."""
        out_of_reach, passages = OutOfReach(), count()

        def rows() -> Iterator[tuple[Any, ...]]:
            """Yield the cells of each window."""
            for text, windows in encode_texts(self.corpus, self.rule, self.windower, casing):
                index = WordIndex(windows)
                out_of_reach.add(text, index, self.codec)
                targets = index.targets(text.entities, self.codec)
                for passage, number in zip(windows, passages, strict=False):
                    yield from ((*window, next(targets), number, text.first_row) for window in passage)

        with path.open("wb") as file, pa.ipc.new_stream(file, SCHEMA) as writer:
            for batch in batches_of(rows(), lambda _: 1, ROWS_AT_ONCE):
                writer.write_batch(pa.record_batch(list(zip(*batch, strict=True)), schema=SCHEMA))
            counts = {"out_of_reach": json.dumps(astuple(out_of_reach))}
            writer.write_batch(pa.RecordBatch.from_pylist([], SCHEMA), custom_metadata=counts)


def encode_texts(
    corpus: Dataset, rule: SplittingRule, windower: Windower, casing: str | None = None
) -> Iterator[tuple[LabelledText, list[list[Window]]]]:
    """Yield each text of a corpus with the windows of each of its passages. The labels play no part."""
    follows = find_neighbours(corpus)

    def split(text: LabelledText) -> list[Passage]:
        """Cut raw text as `Tagger` does. Data that came as words keeps them."""
        if text.words is None or text.word_offsets is None:
            passages = list(rule.split(text.text, follows[text.first_row]))
        else:
            passages = [Passage(text.words, text.word_offsets, follows[text.first_row])]
        return [it._replace(words=list(map(getattr(str, casing), it.words))) for it in passages] if casing else passages

    texts, ahead = tee((text, split(text)) for text in texts_in(corpus))
    windows = windower(passage for _, passages in ahead for passage in passages)
    return ((text, list(islice(windows, len(passages)))) for text, passages in texts)


def _as_windows(columns: dict[str, list[Any]]) -> list[Window]:
    """Turn a batch of the cached columns into windows."""
    return list(map(Window, *(columns[name] for name in Window._fields if name in columns)))


def find_neighbours(corpus: Dataset) -> NDArray[np.bool_]:
    """Tell for each row whether it directly follows the one before it in one document.

    Raw texts do so only where the data marks a document, since `predict` reads each text on its own.
    """
    follows = np.append(False, np.diff(corpus.data.column("document").to_numpy()) == 0)
    if SOURCE_ROW in corpus.column_names:
        follows[1:] &= np.diff(corpus.data.column(SOURCE_ROW).to_numpy()) == 1
    if has_raw_text(corpus):
        follows &= corpus.data.column("in_document").to_numpy() | corpus.data.column("text_start").is_null().to_numpy()
    return follows


def hash_in_context(corpus: Dataset, context: int) -> str:
    """Hash the corpus. With context the bounds of documents count too, since they change what the model sees."""
    content = content_hash(corpus)
    return hashlib.sha256(content.encode() + find_neighbours(corpus).tobytes()).hexdigest() if context else content


def hash_of_spacing(corpus: Dataset) -> str:
    """Hash a corpus's texts as written. Cached offsets depend on them, even where training reads only the words."""
    digest = hashlib.sha256()
    for text in column(corpus, "text") if "text" in corpus.column_names else ():
        digest.update(json.dumps(text).encode())
    return digest.hexdigest()


def as_words(corpus: Dataset) -> Dataset:
    """Drop a corpus's raw text, which leaves the words that releases up to 8d6dfc4 trained on and hashed."""
    return corpus.remove_columns([name for name in AS_WRITTEN if name in corpus.column_names])


def ceiling_of(entities: int, out_of_reach: OutOfReach) -> Scores:
    """Return the numbers of entities and of those out of reach, with the best recall and F1 that this leaves."""
    lost = out_of_reach.total
    best = rates(entities - lost, entities, entities - lost) if entities else {"recall": 1.0, "f1": 1.0}
    return {"entities": entities, "out_of_reach": lost, "recall": best["recall"], "f1": best["f1"]}


def warn_of_ceiling(split: str, corpus: Dataset, codec: Codec, out_of_reach: OutOfReach) -> None:
    """Warn of the gold entities that the model cannot predict, by their cause."""
    if not out_of_reach.total:
        return
    counts = count_entities(corpus)
    ceiling = ceiling_of(counts.total(), out_of_reach)
    if unknown := sorted(counts.keys() - codec.types):
        listing = ", ".join(f"{name} ({counts[name]:,})" for name in unknown)
        log.warning(
            f"The {split} data has types that are not in the model's training data: {listing}. "
            f"They count as missed. {suggest_label_map(unknown, codec.types)}"
        )
    outcome = "are not learnt" if split == "train" else "count as missed"
    off_words = (
        "start or end inside a word, or cross the end of a line or a sentence, as few or none do in training. "
        f"The first is {quoted(out_of_reach.example)}, in {file_and_line(corpus, out_of_reach.example_row)}"
    )
    for lost, cause in ((out_of_reach.off_words, off_words), (out_of_reach.beyond_head, codec.out_of_reach)):
        if lost:
            log.warning(f"Of the {split} data's {counts.total():,} entities, {lost:,} {outcome}, since they {cause}.")
    log.info(f"That puts a ceiling of {format_score(ceiling['f1'])} on the {split} F1.")


class ProbabilityScorer(TextScorer):
    """A scorer that also measures the calibration of the entities' probabilities, and scores the `unseen` rows."""

    def __init__(self, corpus: Dataset, unseen: RowMask | None = None) -> None:
        super().__init__(corpus)
        self.reliability = Reliability()
        self.unseen = TextScorer(corpus, unseen) if unseen is not None and unseen.any() else None

    def add_entities(self, text: LabelledText, predicted: Mapping[Span, float]) -> dict[Span, float]:
        """Count the next text, whose predicted entities come with their probabilities. Return the scored ones."""
        scored, right = {span: predicted[span] for span in self.add_text(text, predicted)}, set(text.entities)
        if self.unseen:
            self.unseen.add_text(text, predicted)
        for span, probability in scored.items():
            self.reliability.add(probability, span in right)
        return scored

    def scores(self) -> Scores:
        """Return the entity scores, with the calibration error."""
        return {**super().scores(), "calibration_error": self.reliability.error}


def predict_texts(predictor: Predictor, corpus: Dataset) -> Iterator[tuple[LabelledText, TextPrediction]]:
    """Yield each text of a corpus with the model's prediction, which is the one that `Tagger` makes of that text."""
    texts, ahead = tee(encode_texts(corpus, predictor.splitting, predictor.windower))
    decoded = predictor.decode(windows for _, passages in ahead for windows in passages)
    return ((text, TextPrediction(list(islice(decoded, len(passages))))) for text, passages in texts)


def predict_corpus(
    predictor: Predictor, corpus: Dataset, cutoff: float = BEST_READING, types: Collection[str] | None = None
) -> Iterator[tuple[LabelledText, TextPrediction]]:
    """Yield each text with the prediction to score, and then warn of the gold entities that were out of reach.

    The predictions are widened to `cutoff`. With `types`, both they and the texts have no other entities.
    """
    lost = OutOfReach()
    for text, prediction in predict_texts(predictor, corpus):
        lost.add(text, prediction.index, predictor.codec)
        if types is not None:
            text = text._replace(entities=[span for span in text.entities if span.type in types])
        yield text, prediction.widened(cutoff, types).for_scoring(text)
    warn_of_ceiling("evaluation", corpus, predictor.codec, lost)
