from itertools import combinations

from ner_trainer.data.spans import to_spans
from tests.support.sample import sample_rows


def test_the_splits_share_no_name():
    def names(split):
        return {" ".join(words[start:end]) for words, tags in sample_rows(split) for start, end, _ in to_spans(tags)}

    for first, second in combinations(map(names, ("train", "validation", "test")), 2):
        assert first
        assert not first & second
