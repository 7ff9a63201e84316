"""Tell whether chance explains that a text has no entity, or none of some type.

A surprise is the negative logarithm of a chance. Every estimate leans towards chance, since a false alarm is a fault.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[Any]
Mask = NDArray[np.bool_]

CLEAR = -math.log(1e-5)  # the surprise that chance does not explain
LIKELY = -math.log(0.05)  # enough for a source that is already known to label other types
MIN_BURSTS = 10  # fewer say too little about other texts
MAX_REACH = 4  # a text counts as at most this many times the words that a type's rate comes from
# Texts differ more than the estimates allow, so these multiples of the expected number may lack a type, or any label.
TYPE_MARGIN, LABEL_MARGIN = 5, 2
MIN_BATCH_SHARE = 0.1  # of the long texts. If as many lack a type, the short ones that lack it are of their batch
LONG_END, UNUSUAL_END = 0.45, 0.2  # the shares of a document that count as evidence, and that are marked given that
MIN_COPIES_OF_A_FORM = 3  # an end that as many texts have word for word is fixed text, which may well hold no entity
MIN_SHARE_OF_DOCUMENTS = 0.25  # that must have such an end


def count_bursts(positions: Numbers, owners: Numbers, words: Numbers) -> Numbers:
    """Count each text's entities, so that those which come close together count as one.

    This is how many entities, strewn at random, would leave gaps as long. `positions` are sorted, `owners` has the
    text of each, and `words` the length of each text.
    """
    size, is_inner = len(words), owners[1:] == owners[:-1]
    gaps, gap_owners = np.diff(positions)[is_inner].astype(float), owners[1:][is_inner]
    inner = np.bincount(gap_owners, gaps, size)
    outer = np.maximum(words - inner, 0.0)  # the two ends count as one gap
    squares = np.bincount(gap_owners, gaps**2, size) + outer**2
    return np.asarray((2 * (inner + outer) ** 2 / squares.clip(1) - 1).clip(0, np.bincount(owners, minlength=size)))


def surprise_of_none(words: Any, bursts: Any, seen_in: Any) -> Numbers:
    """Return the surprise of no entity in `words`, given `bursts` in `seen_in` other words.

    The rate varies from text to text, the more so the fewer the bursts, which makes the count negative binomial.
    """
    shape = np.sqrt(np.maximum(bursts, 1))
    return np.asarray(shape * np.log1p(words * bursts / np.maximum(seen_in, 1) / shape))


class Rate(NamedTuple):
    """How many bursts of entities were seen, in how many words."""

    bursts: Any
    words: Any

    @classmethod
    def of_those_with_any(cls, bursts: Numbers, words: Numbers) -> "Rate":
        """Pool the texts that have entities. The first of each is why it was chosen, and so does not count."""
        return cls((bursts - 1).clip(0).sum(), words.sum(where=bursts > 0))

    def surprise(self, words: Numbers) -> Numbers:
        """Return the surprise of no entity in other texts of these lengths."""
        surprise = surprise_of_none(np.minimum(words, MAX_REACH * self.words), self.bursts, self.words)
        return np.where(self.bursts >= MIN_BURSTS, surprise, 0)


def find_batch(surprises: Numbers, lacks: Mask, margin: float = LABEL_MARGIN) -> tuple[float, Mask]:
    """Find the texts that lack something beyond chance. Return how surprising they are together, and which they are.

    Each run of the texts that are least likely to lack it is tested for more such texts than their chances add up to.
    """
    order = np.argsort(-surprises, kind="stable")
    found, expected = lacks[order].cumsum(), margin * np.exp(-surprises[order].clip(max=500)).cumsum()
    # This is Chernoff's bound on the tail of a Poisson count.
    together = np.where(found > expected, found * (np.log(found.clip(1) / expected) - 1) + expected, 0)
    if together.max(initial=0) < CLEAR:
        return 0, np.zeros_like(lacks)
    last = together.argmax()
    is_batch = found[last] >= max(2, MIN_BATCH_SHARE * (last + 1))
    return together[last], lacks if is_batch else lacks & (surprises >= min(surprises[order[last]], CLEAR))


def find_cut_short(shares: Numbers, bursts: Numbers) -> Mask:
    """Find the documents whose labels stop early, given the share of each that follows them, and their bursts."""
    is_long = shares >= LONG_END
    is_common = is_long.sum() >= max(2, MIN_SHARE_OF_DOCUMENTS * len(shares))
    return (shares >= UNUSUAL_END) & bool(is_common and find_batch(-bursts * math.log(1 - LONG_END), is_long)[0])


def find_missing_types(bursts: Numbers, words: Numbers, folders: Numbers) -> Mask:
    """Tell for each file and type whether the file lacks it beyond chance.

    `bursts` and `words` are by file and type. The clearest source is taken first, and tested for the other types as
    a whole, so that a file of another source which lacks one of those by chance is not taken for one of its own.
    """
    missing, has_entities = np.zeros(bursts.shape, np.bool_), bursts.sum(1) > 0
    lacks = (bursts == 0) & (words > 0)
    while True:
        known = words * (has_entities[:, None] & ~missing)
        types = np.flatnonzero((lacks & (known > 0)).any(0))
        found = [(*_find_folders(bursts[:, it], known[:, it], folders), it) for it in types]
        if not any(surprise for surprise, *_ in found):
            found = [(*_find_files(bursts[:, it], known[:, it]), it) for it in types]
        surprise, source, name = max(found, key=lambda it: it[0], default=(0, has_entities, 0))
        if not surprise:
            break
        missing[source, name] = True
        for files in (source, bursts[:, name] > 0):  # those that have the type are a source as well
            inside, outside = known[files].sum(0), known[~files].sum(0)
            is_unlikely = surprise_of_none(inside, bursts[~files].sum(0), outside) >= LIKELY
            missing[files] |= is_unlikely & ~bursts[files].any(0)
    for name in np.flatnonzero(missing.any(0)):  # a file without entities goes with the rest of its folder
        agreeing = np.bincount(folders, has_entities & missing[:, name])
        missing[:, name] |= ((agreeing > 0) & (agreeing == np.bincount(folders, has_entities)))[folders]
    return np.asarray(missing & lacks)


def _find_folders(bursts: Numbers, words: Numbers, folders: Numbers) -> tuple[float, Mask]:
    """Find the folder of several files that lacks a type most clearly. Return the surprise, and its files."""
    sizes = np.bincount(folders, words)
    lacks = (np.bincount(folders, bursts) == 0) & (np.bincount(folders, words > 0) > 1)
    surprises = lacks * Rate(bursts.sum(), words.sum() - sizes).surprise(sizes) - math.log(len(sizes))
    return surprises.max() if surprises.max() >= CLEAR else 0, folders == surprises.argmax()


def _find_files(bursts: Numbers, words: Numbers) -> tuple[float, Mask]:
    """Find the files that lack a type beyond chance. Return the surprise, and the files."""
    return find_batch(Rate.of_those_with_any(bursts, words).surprise(words), (bursts == 0) & (words > 0), TYPE_MARGIN)
