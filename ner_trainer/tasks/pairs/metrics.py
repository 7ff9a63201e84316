"""Correlation with the gold scores, or retrieval where there are none. A score that is undefined is None."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, stats

from ner_trainer.console import log
from ner_trainer.engine.task import Scores
from ner_trainer.tasks.pairs.model import Embeddings

COSINES_AT_ONCE = 2**22
ROUNDING = 1e-6


def correlations(name: str, embeddings: Embeddings, gold: NDArray[np.float64]) -> Scores:
    cosines = (embeddings[:, 0] * embeddings[:, 1]).sum(-1, dtype=np.float64)
    if np.ptp(gold) == 0:
        cause = "all its pairs have one score. Use pairs that differ"
    elif not np.ptp(cosines) > ROUNDING:
        cause = "the model gives all its pairs one cosine, or NaN. If that lasts, lower --learning_rate"
    else:
        spearman, pearson = stats.spearmanr(cosines, gold), stats.pearsonr(cosines, gold)
        return {"spearman": float(spearman.statistic), "pearson": float(pearson.statistic), "support": len(gold)}
    log.warning(f"Correlations are undefined on the {name} data, since {cause}.")
    return {"spearman": None, "pearson": None, "support": len(gold)}


def retrieval(name: str, embeddings: Embeddings, text_ids: NDArray[np.int64]) -> Scores:
    """Each first text ranks the distinct second texts. Any of its partners is right, and a tie counts against it."""
    count = len(text_ids)
    candidate_ids, first_copies, candidate_of = np.unique(text_ids[:, 1], return_index=True, return_inverse=True)
    if len(candidate_ids) < 2 or not np.isfinite(embeddings).all():
        cause = (
            "it has one second text, so there is nothing to rank" if len(candidate_ids) < 2 else "the model gives NaN"
        )
        log.warning(f"Recall and MRR are undefined on the {name} data, since {cause}.")
        return {"recall_at_1": None, "mrr": None, "support": count}
    query_of = np.unique(text_ids[:, 0], return_inverse=True)[1]
    partners = sparse.csr_array((np.ones(count, dtype=bool), (query_of, candidate_of)))
    candidates, ranks = embeddings[first_copies, 1], []
    for rows in np.array_split(np.arange(count), 1 + count * len(candidates) // COSINES_AT_ONCE):
        cosines, right = embeddings[rows, 0] @ candidates.T, partners[query_of[rows]].toarray()
        best = np.where(right, cosines, -np.inf).max(1, keepdims=True)
        wrong = ~right & (candidate_ids != text_ids[rows, :1])  # a text does not compete with its own partners
        ranks.append(1 + (wrong & (cosines >= best - ROUNDING)).sum(1))
    rank = np.concatenate(ranks)
    return {"recall_at_1": float((rank == 1).mean()), "mrr": float((1 / rank).mean()), "support": count}
