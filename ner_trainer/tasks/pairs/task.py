"""Training on sentence pairs: the task, its examples, its two losses and its scores.

Pairs with gold scores are trained by cosine regression and scored by correlation. Pairs without are trained against
in-batch negatives and scored by retrieval. A score that is undefined is None.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow.compute as pc
import torch
from datasets import Dataset
from numpy.typing import NDArray
from scipy import sparse, stats
from torch import Tensor
from transformers import PreTrainedModel

from ner_trainer.config import TrainConfig
from ner_trainer.console import counted, log
from ner_trainer.data.cache import INT32_LIST, encode_cached, lengths_of
from ner_trainer.data.columns import as_score
from ner_trainer.data.corpus import column, content_hash
from ner_trainer.data.records import Place, quoted
from ner_trainer.engine.task import Card, Scores, Task, tolerance_for
from ner_trainer.errors import InputError
from ner_trainer.runtime.batching import MicroBatch
from ner_trainer.runtime.devices import to_device
from ner_trainer.runtime.packing import Inputs
from ner_trainer.runtime.pretrained import has_dropout, load_config, set_dropout
from ner_trainer.tasks import record_settings, saved_settings
from ner_trainer.tasks.pairs.model import (
    TUNED_ENCODER_RATE,
    Embeddings,
    TextEncoder,
    build_encoder,
    embed_pairs,
    has_pipeline,
)

ENCODING_VERSION = 2  # part of the cache key: raise it when the same inputs would give other subwords
ENCODED_COLUMNS = {
    "subwords": datasets.List(INT32_LIST),
    "text_ids": datasets.List(datasets.Value("int64")),
    "size": datasets.Value("int64"),
    "cut": datasets.Value("int32"),
}
ABSENT = 0  # in place of a text's id, where a pair has fewer negatives than another
SINGLE_TEXT_DROPOUT = 0.1  # for training on single texts, in a model that has no dropout
MAX_ANCHORS_AT_ONCE = 256  # so that the loss's matrix of cosines grows with the batch, and not with its square
MAX_COSINES_AT_ONCE = 2**22
MAX_PAIRS_RANKED_TOGETHER = 10_000  # the time grows with the square, and the other processes are waiting
COSINE_TOLERANCE = 1e-6
# The scales on which pairs are usually scored, narrowest first.
USUAL_SCALES = (
    (0, 1), (-1, 1), (0, 2), (1, 3), (0, 3), (1, 4), (0, 4), (1, 5), (0, 5), (1, 7), (1, 10), (0, 10), (0, 100),
)  # fmt: skip
CARD_METADATA = {"library_name": "sentence-transformers", "pipeline_tag": "sentence-similarity"}
CARD_USAGE = """
```python
from sentence_transformers import SentenceTransformer

SentenceTransformer("path/to/this/folder").encode(["A man is cooking.", "Someone makes dinner."])
```
"""


class PairExamples:
    """A corpus of pairs as the engine's examples: one for each pair, with its hard negatives."""

    def __init__(self, name: str, corpus: Dataset, encoder: TextEncoder) -> None:
        self.name, self.corpus, self.encoder = name, corpus, encoder
        self.content_hash = content_hash(corpus)
        self.encoded = _tokenize_corpus(corpus, self.content_hash, encoder)
        self.sizes = self.encoded.data.column("size").to_numpy()
        counts = lengths_of(self.encoded, "text_ids")
        self.is_single, self.negatives = "sentence2" not in corpus.column_names, int((counts - 2).sum())
        self.present = np.arange(counts.max()) < counts[:, None]  # pairs x texts
        self.text_ids = np.full(self.present.shape, ABSENT, np.int64)
        self.text_ids[self.present] = pc.list_flatten(self.encoded.data.column("text_ids")).to_numpy()
        self.gold = np.fromiter(column(corpus, "score"), np.float64) if "score" in corpus.column_names else None
        self.targets: NDArray[np.float32] | None = None  # the cosines to learn

    def collate(self, micro_batch: MicroBatch) -> Inputs:
        """Lay out a micro-batch's texts, with their places among the pairs and the cosines to learn, if any."""
        texts = list(chain.from_iterable(self.encoded[micro_batch.examples]["subwords"].to_pylist()))
        inputs = self.encoder.collate(texts, micro_batch.layout)
        if self.negatives:
            present = self.present[micro_batch.examples]
            numbers = np.where(present, present.cumsum().reshape(present.shape) - 1, len(texts))
            inputs["text_numbers"] = torch.from_numpy(numbers)
        if self.targets is not None:
            inputs["targets"] = torch.from_numpy(self.targets[micro_batch.examples])
        return inputs

    def score(self, predictions: Sequence[Embeddings]) -> Scores:
        """Score the embeddings: by correlation with the gold scores, or by retrieval where there are none."""
        return self.score_rows(predictions, np.ones(len(self.sizes), dtype=bool))

    def score_rows(self, predictions: Sequence[Embeddings], rows: NDArray[np.bool_]) -> Scores:
        """Score the pairs of a mask over the corpus's rows, as if there were no others. It must hold at least one."""
        embeddings = np.stack(list(compress(predictions, rows)))
        if self.gold is None:
            return retrieval_scores(self.name, embeddings, self.text_ids[rows])
        return correlation_scores(self.name, embeddings, self.gold[rows])

    def describe(self) -> str:
        """Say in words how many pairs or single texts, and hard negatives, there are."""
        count = counted(len(self.sizes), "single text" if self.is_single else "pair")
        return f"{count} with {counted(self.negatives, 'hard negative')}" if self.negatives else count

    def warn_of_cut_texts(self) -> None:
        """Warn of how many texts were truncated, and where the first is."""
        if (cut := self.encoded.data.column("cut").to_numpy()).any():
            first, copies = self.corpus[int(cut.astype(bool).argmax())], 1 + self.is_single
            log.warning(
                f"In the {self.name} data, {counted(int(cut.sum()) // copies, 'text')} of "
                f"{self.present.sum() // copies:,} had to be cut at {self.encoder.max_length} subwords "
                f"(see --max_length), the first at {first['file']}, line {first['line']}."
            )


def texts_by_pair(rows: dict[str, list[Any]]) -> list[list[str]]:
    """List each row's first text, second text and negatives. A single text is its own second."""
    first = rows["sentence1"]
    columns = zip(first, rows.get("sentence2", first), rows.get("negatives", [()] * len(first)), strict=True)
    return [[one, other, *negatives] for one, other, negatives in columns]


def _tokenize_corpus(corpus: Dataset, corpus_hash: str, encoder: TextEncoder) -> Dataset:
    """Tokenize every text of a corpus of pairs, through the cache."""

    def tokenize_rows(rows: dict[str, list[Any]]) -> dict[str, list[Any]]:
        """Tokenize the texts of a batch of pairs, and return the columns to cache."""
        texts = texts_by_pair(rows)
        ids, cut = encoder(list(chain.from_iterable(texts)))
        all_subwords, all_cut = iter(ids), iter(cut)
        subwords = [list(islice(all_subwords, len(pair))) for pair in texts]
        return {
            "subwords": subwords,
            "text_ids": [list(map(_hash_subwords, pair)) for pair in subwords],
            "size": [sum(map(len, pair)) for pair in subwords],
            "cut": [sum(islice(all_cut, len(pair))) for pair in texts],
        }

    tokenizer = encoder.tokenizer.backend_tokenizer
    tokenizer.no_truncation()  # it remembers the last call's, which would change the key
    key = ["pairs", ENCODING_VERSION, corpus_hash, tokenizer.to_str(), encoder.max_length, encoder.pipeline.lower_case]
    return encode_cached(corpus, tokenize_rows, ENCODED_COLUMNS, [*key, corpus.column_names])


def _hash_subwords(subwords: list[int]) -> int:
    """Return a 64-bit id of a text, which is equal for texts that the model cannot tell apart."""
    digest = hashlib.blake2b(np.array(subwords, np.int32).tobytes(), digest_size=8).digest()
    return int.from_bytes(digest, "big", signed=True)


class PairsTask(Task):
    """Sentence pairs as the engine sees them."""

    packs = saves_in_background = starts_trained = True
    splits: dict[str, PairExamples]
    card = Card("embed texts, so that similar ones have a high cosine", CARD_USAGE, CARD_METADATA)

    def __init__(self, config: TrainConfig, corpora: Mapping[str, Dataset]) -> None:
        self.config, self.base_model = config, str(config.model_name_or_path)
        self.model_config = load_config(self.base_model)
        saved_settings(self.model_config)  # refuses a newer format
        self.encoder = TextEncoder(
            self.base_model, self.model_config, config.max_length, config.pooling, config.normalize
        )
        self.max_length = self.encoder.max_length
        if has_pipeline(self.base_model):
            self.max_learning_rate = TUNED_ENCODER_RATE
        record_settings(self.model_config, task="pairs", max_length=self.max_length)
        if config.dropout is not None:
            set_dropout(self.model_config, config.dropout)
        elif "sentence2" not in corpora["train"].column_names and not has_dropout(self.model_config):
            dropout = SINGLE_TEXT_DROPOUT
            log.info(f"Single texts need dropout and this model has none, so it gets {dropout}. See --dropout.")
            set_dropout(self.model_config, dropout)

        self.splits = {}
        for split, corpus in corpora.items():
            examples = self.splits[split] = PairExamples(split, corpus, self.encoder)
            subwords = counted(int(examples.sizes.sum()), "subword")
            log.info(f"{split.capitalize()} data: {examples.describe()}, {subwords}")
            examples.warn_of_cut_texts()
        self.monitor = "mrr" if self.splits.get("validation", self.splits["train"]).gold is None else "spearman"
        if "validation" in corpora:  # it suits Spearman's too, which one pair at the wrong end lowers by about 6/n
            self.tolerance = tolerance_for(len(corpora["validation"]))
        self._choose_loss(self.splits["train"])

    def build_model(self, *, pretrained: bool = True) -> PreTrainedModel:
        return build_encoder(self.base_model, self.model_config, pretrained=pretrained)

    def begin_step(self, batch: Sequence[int]) -> float:
        """Return the number of pairs in the batch, by which its summed loss is divided."""
        return len(batch)

    def loss(self, model: PreTrainedModel, inputs: Inputs) -> Tensor:
        """Sum the squared errors of the pairs' cosines. For pairs without scores, `coupling` takes its place."""
        first, second = embed_pairs(model, inputs).unbind(1)
        return ((first * second).sum(-1) - inputs["targets"]).square().sum()

    def predict(self, model: PreTrainedModel, inputs: Inputs) -> list[Embeddings]:
        """Return the embeddings of each pair's texts."""
        return list(embed_pairs(model, inputs).cpu().numpy())

    def save_model(self, model: PreTrainedModel, folder: Path) -> None:
        model.save_pretrained(folder)
        self.encoder.tokenizer.backend_tokenizer.no_truncation()
        self.encoder.tokenizer.save_pretrained(folder)
        self.encoder.pipeline.save(folder, model.config.hidden_size)

    def _choose_loss(self, training: PairExamples) -> None:
        """Set up cosine regression if the training pairs have scores, or else in-batch negatives. Log the choice."""
        pooling = f"with {self.encoder.pipeline.pooling} pooling"
        if training.gold is not None:
            low, high = score_range(training.corpus, self.config.score_range)
            are_cosines = (low, high) in ((0, 1), (-1, 1))
            cosines = training.gold if are_cosines else (training.gold - low) / (high - low)
            training.targets = cosines.astype(np.float32)
            treatment = "are taken as cosines" if are_cosines else "are rescaled to cosines from 0 to 1"
            log.info(f"Loss: cosine regression, {pooling}. Scores from {low:g} to {high:g} {treatment}.")
            return
        if self.config.score_range:
            raise InputError(
                "--score_range is given, but the training data has no scores. Check it, or drop the option."
            )
        self.coupling = InBatchNegatives(training.text_ids, self.config.temperature)
        if training.is_single and self.config.dropout == 0:
            log.warning("Single texts are paired with themselves, so with --dropout 0 there is no noise to learn from.")
        why = "Each text is paired with itself under other dropout" if training.is_single else "The data has no scores"
        own = ", with the hard negatives of all its pairs" if training.negatives else ""
        log.info(f"Loss: contrastive, {pooling}. {why}, so the rest of a batch gives the negatives{own}.")


class InBatchNegatives:
    """Each first text must pick its own second text out of the global batch's second texts and hard negatives."""

    embed = staticmethod(embed_pairs)

    def __init__(self, text_ids: NDArray[np.int64], temperature: float) -> None:
        self.text_ids, self.temperature = text_ids, temperature

    def losses(self, batch: Sequence[int], embeddings: Tensor) -> Iterator[Tensor]:
        """Yield the batch's summed contrastive loss in parts, each for a bounded number of first texts."""
        hashes = self.text_ids[list(batch)]
        # Second texts come first, so that a pair's number is also its answer's.
        sides, pairs = np.nonzero(hashes[:, 1:].T != ABSENT)
        ids = np.unique(hashes, return_inverse=True)[1].reshape(hashes.shape)
        pair_codes = np.unique(ids[:, 0] * ids.size + ids[:, 1])  # one number for each pair of ids
        first, candidates, candidate_slots, positives = (
            to_device(torch.from_numpy(np.ascontiguousarray(array)), embeddings.device)
            for array in (ids[:, 0], ids[pairs, sides + 1], pairs * hashes.shape[1] + sides + 1, pair_codes)
        )
        for anchors in torch.arange(len(batch), device=embeddings.device).split(MAX_ANCHORS_AT_ONCE):
            # A copy of the first text, or of any partner that it has in this batch, is masked: it is no negative.
            codes = first[anchors, None] * ids.size + candidates
            related = positives[torch.searchsorted(positives[:-1], codes)] == codes  # `isin` would wait for a GPU
            related |= candidates == first[anchors, None]
            related.scatter_(1, anchors[:, None], False)
            logits = embeddings[anchors, 0] @ embeddings.flatten(0, 1)[candidate_slots].T / self.temperature
            yield torch.nn.functional.cross_entropy(logits.masked_fill(related, -torch.inf), anchors, reduction="sum")


def score_range(corpus: Dataset, stated: str | None) -> tuple[float, float]:
    """Return the lowest and the highest possible score: as `--score_range` states them, or as the scores show."""
    scores = np.fromiter(column(corpus, "score"), np.float64, len(corpus))
    scale = parse_range(stated) if stated is not None else None
    if scale and len(outside := np.flatnonzero((scores < scale[0]) | (scores > scale[1]))):
        raise InputError(
            f"{_file_and_line(corpus, outside[0])}: the score {scores[outside[0]]:g} is outside --score_range "
            f"{stated} ({counted(len(outside), 'score')} in all). Fix the scores, or the range."
        )
    low, high = float(scores.min()), float(scores.max())
    if low == high:
        raise InputError(
            f"{corpus[0]['file']}: every training score is {low:g}, so they teach nothing. If every pair belongs "
            "together, pass --label_column_name none to train without scores. Otherwise add pairs with other scores."
        )
    if scale:
        return scale
    # Most scores must fill the scale, so that one 50 for 5.0 does not pass for a scale of 100.
    spread = np.ptp(np.percentile(scores, [0.5, 99.5], method="nearest"))
    for lowest, highest in USUAL_SCALES:
        if lowest <= low and high <= highest and (highest == 1 or spread >= (highest - lowest) / 2):
            return float(lowest), float(highest)
    log.warning(
        f"The scores run from {low:g} ({_file_and_line(corpus, scores.argmin())}) to {high:g} "
        f"({_file_and_line(corpus, scores.argmax())}), which is no usual scale, so those are taken for its ends. "
        "If they are not, fix them or pass --score_range LOWEST,HIGHEST."
    )
    return low, high


def parse_range(stated: str) -> tuple[float, float]:
    """Parse the value of `--score_range`, such as `0,5`, into its two ends."""
    match [as_score(end) for end in stated.strip("[]() ").split(",")]:
        case [float(low), float(high)] if low < high:
            return low, high
    raise InputError(f"--score_range cannot be {quoted(stated)}. Give the lowest and the highest score, as in 0,5.")


def _file_and_line(corpus: Dataset, index: np.integer) -> Place:
    """Return the place in the data of a corpus's row."""
    row = corpus[int(index)]
    return Place(row["file"], row["line"])


def correlation_scores(name: str, embeddings: Embeddings, gold: NDArray[np.float64]) -> Scores:
    """Correlate the pairs' cosines with their gold scores. Warn, and give None, where that is undefined."""
    cosines = (embeddings[:, 0] * embeddings[:, 1]).sum(-1, dtype=np.float64)
    if np.ptp(gold) == 0:
        cause = "all its pairs have one score. Use pairs that differ"
    elif not np.ptp(cosines) > COSINE_TOLERANCE:
        cause = "the model gives all its pairs one cosine, or NaN. If that lasts, lower --learning_rate"
    else:
        spearman, pearson = stats.spearmanr(cosines, gold), stats.pearsonr(cosines, gold)
        return {"spearman": float(spearman.statistic), "pearson": float(pearson.statistic), "support": len(gold)}
    log.warning(f"Correlations are undefined on the {name} data, since {cause}.")
    return {"spearman": None, "pearson": None, "support": len(gold)}


def retrieval_scores(name: str, embeddings: Embeddings, text_ids: NDArray[np.int64]) -> Scores:
    """Compute recall at 1 and MRR for finding each first text's partner. Warn, and give None, if undefined."""
    count = len(text_ids)
    if np.array_equal(text_ids[:, 0], text_ids[:, 1]) and text_ids.shape[1] == 2:
        cause = "each text has only itself to find. Score on pairs"
    elif len(np.setdiff1d(text_ids[:, 1:], [ABSENT])) < 2:
        cause = "it has one second text, so there is nothing to rank"
    elif not np.isfinite(embeddings).all():
        cause = "the model gives NaN"
    else:
        groups = np.array_split(np.arange(count), math.ceil(count / MAX_PAIRS_RANKED_TOGETHER))
        ranks = np.concatenate([part for rows in groups for part in _rank_partners(embeddings[rows], text_ids[rows])])
        return {"recall_at_1": float((ranks == 1).mean()), "mrr": float((1 / ranks).mean()), "support": count}
    log.warning(f"Recall and MRR are undefined on the {name} data, since {cause}.")
    return {"recall_at_1": None, "mrr": None, "support": count}


def _rank_partners(embeddings: Embeddings, text_ids: NDArray[np.int64]) -> Iterator[NDArray[np.int64]]:
    """Yield, in parts, the rank of each first text's best partner among the other texts. A tie counts against it."""
    count = len(text_ids)
    pairs, sides = np.nonzero(text_ids[:, 1:] != ABSENT)
    other_ids = text_ids[pairs, sides + 1]
    candidate_ids, first_copies, candidate_of = np.unique(other_ids, return_index=True, return_inverse=True)
    query_of = np.unique(text_ids[:, 0], return_inverse=True)[1]
    shape = (query_of.max() + 1, len(candidate_ids))
    partners = sparse.csr_array((np.ones(count, dtype=bool), (query_of, candidate_of[sides == 0])), shape)
    candidates = embeddings[pairs[first_copies], sides[first_copies] + 1]
    for rows in np.array_split(np.arange(count), 1 + count * len(candidates) // MAX_COSINES_AT_ONCE):
        cosines, right = embeddings[rows, 0] @ candidates.T, partners[query_of[rows]].toarray()
        best = np.where(right, cosines, -np.inf).max(1, keepdims=True)
        wrong = ~right & (candidate_ids != text_ids[rows, :1])  # a text does not compete with its own partners
        yield 1 + (wrong & (cosines >= best - COSINE_TOLERANCE)).sum(1)
