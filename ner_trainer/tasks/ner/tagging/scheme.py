"""Whether a model from elsewhere was trained on IOB1 or IOB2. Their labels are the same, so its answers must tell."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from ner_trainer.data.text.tags import parse_tag
from ner_trainer.tasks.ner.tagging.viterbi import WordScores

TAG_SCHEME = "tag_scheme"  # the key in a model's settings with which its owner can say
SCHEMES = ("iob1", "iob2")
LEAST_ENTITIES = 3

# Fixed, so that a text's entities do not depend on the other texts.
PROBES = [
    "On 3 May 2019 , Maria Jensen of Siemens flew from Berlin to New York and met David Miller of Microsoft .",
    "Patients with breast cancer or diabetes took aspirin and metformin , and some had a mutation in BRCA1 .",
    "Pedro García vive en Madrid , Anna Schmidt wohnt in München et Jean Dupont travaille à Paris .",
    " ".join("王明在北京的清华大学见到了来自上海的李华。"),
]


def is_iob2(labels: Sequence[str], answers: Iterable[WordScores]) -> bool:
    """From the model's scores for PROBES. After an O, IOB2 opens an entity with B-, and IOB1 never does."""
    prefixes = (["O", *(parse_tag(labels[label])[0] for label in scores.argmax(-1))] for scores in answers)
    openings = [after for its in prefixes for before, after in pairwise(its) if before == "O" != after]
    return len(openings) >= LEAST_ENTITIES and openings.count("B") >= 0.75 * len(openings)
