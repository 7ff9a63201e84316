"""The scale on which pairs are scored."""

import numpy as np
from datasets import Dataset

from ner_trainer.console import counted, log
from ner_trainer.data.corpus import column
from ner_trainer.data.findings import Place, quoted
from ner_trainer.data.tabular.cells import as_score
from ner_trainer.errors import InputError

# Narrowest first.
USUAL_SCALES = (
    (0, 1), (-1, 1), (0, 2), (1, 3), (0, 3), (1, 4), (0, 4), (1, 5), (0, 5), (1, 7), (1, 10), (0, 10), (0, 100),
)  # fmt: skip


def score_range(corpus: Dataset, stated: str | None) -> tuple[float, float]:
    """The lowest and the highest possible score: as `--score_range` states them, or else as the scores show."""
    scores = np.fromiter(column(corpus, "score"), np.float64, len(corpus))
    scale = parse_range(stated) if stated is not None else None
    if scale and len(outside := np.flatnonzero((scores < scale[0]) | (scores > scale[1]))):
        raise InputError(
            f"{_place(corpus, outside[0])}: the score {scores[outside[0]]:g} is outside --score_range {stated} "
            f"({counted(len(outside), 'score')} in all). Fix the scores, or the range."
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
        f"The scores run from {low:g} ({_place(corpus, scores.argmin())}) to {high:g} "
        f"({_place(corpus, scores.argmax())}), which is no usual scale, so those are taken for its ends. "
        "If they are not, fix them or pass --score_range LOWEST,HIGHEST."
    )
    return low, high


def parse_range(stated: str) -> tuple[float, float]:
    match [as_score(end) for end in stated.strip("[]() ").split(",")]:
        case [float(low), float(high)] if low < high:
            return low, high
    raise InputError(f"--score_range cannot be {quoted(stated)}. Give the lowest and the highest score, as in 0,5.")


def _place(corpus: Dataset, index: np.integer) -> Place:
    row = corpus[int(index)]
    return Place(row["file"], row["line"])
