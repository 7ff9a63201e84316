import tracemalloc
from itertools import product

import numpy as np
import pytest

from ner_trainer.data.spans import labels_for, to_iob2, to_spans
from ner_trainer.tasks.ner.tag_decoding import Decoder


def in_bioes(spans, length):
    tags = to_iob2(spans, length)
    for start, end, name in spans:
        tags[end - 1] = f"{'S' if end - start == 1 else 'E'}-{name}"
    return tags


@pytest.mark.parametrize(
    ("labels", "write"), [(["B-A", "B-B", "I-A", "I-B", "O"], to_iob2), (["O", "B-A", "I-A", "E-A", "S-A"], in_bioes)]
)
def test_viterbi_finds_what_trying_every_valid_sequence_finds(labels, write):
    def is_valid(path):
        tags = [labels[label] for label in path]
        return write(to_spans(tags), len(tags)) == tags

    valid = {
        words: [list(path) for path in product(range(len(labels)), repeat=words) if is_valid(path)]
        for words in range(1, 5)
    }
    chance = np.random.RandomState(0)
    passages = [chance.randn(words, len(labels)).astype(np.float32) for words in chance.randint(1, 5, 200)]
    for scores, found in zip(passages, Decoder(labels).paths(passages), strict=True):
        assert found == max(valid[len(scores)], key=lambda path: scores[range(len(scores)), path].sum())


def test_thousands_of_types_need_no_table_of_transitions():
    labels = labels_for(f"T{number}" for number in range(2000))
    scores = np.full((3, len(labels)), -9, np.float32)
    for word, label in enumerate(["I-T7", "I-T7", "O"]):
        scores[word, labels.index(label)] = -1
    scores[0, labels.index("B-T7")] = -2
    tracemalloc.start()
    try:
        assert [labels[label] for label in Decoder(labels).paths([scores])[0]] == ["B-T7", "I-T7", "O"]
        assert tracemalloc.get_traced_memory()[1] < len(labels) ** 2 / 2
    finally:
        tracemalloc.stop()
