from itertools import combinations

import datasets

from ner_trainer import read_corpus
from ner_trainer.data.splits import hold_out


def corpus_of(words, documents=None):
    columns = {"tokens": [[word] for word in words], "ner_tags": [["O"]] * len(words)}
    return read_corpus(datasets.Dataset.from_dict(columns | ({"document": documents} if documents else {})))


def members(splits, name="tokens"):
    return [{str(value).lower() for value in split[name]} for split in splits.values()]


def test_it_splits_80_10_10_by_the_seed_and_says_so(caplog):
    caplog.set_level("INFO", "ner_trainer")
    corpus = corpus_of([f"w{number}" for number in range(200)])
    splits = hold_out(corpus, 0.1, seed=1)
    assert {name: len(split) for name, split in splits.items()} == {"train": 160, "validation": 20, "test": 20}
    assert members(splits) == members(hold_out(corpus, 0.1, seed=1)) != members(hold_out(corpus, 0.1, seed=2))
    assert "by sentence with seed 1" in caplog.text


def test_duplicates_stay_on_one_side():
    splits = hold_out(corpus_of([f"{letter}{number}" for letter in "wW" for number in range(100)]), 0.1, seed=1)
    assert sum(map(len, splits.values())) == 200
    assert not any(first & second for first, second in combinations(members(splits), 2))


def test_documents_stay_whole_where_there_are_enough():
    words = [f"w{number}" for number in range(200)]
    many = hold_out(corpus_of(words, [number // 5 for number in range(200)]), 0.1, seed=1)
    assert not any(first & second for first, second in combinations(members(many, "document"), 2))
    few = hold_out(corpus_of(words, [number // 100 for number in range(200)]), 0.1, seed=1)
    assert [len(split) for split in few.values()] == [160, 20, 20]


def test_a_stock_phrase_in_every_document_does_not_prevent_a_split():
    words = ["stock" if number % 5 == 0 else f"w{number}" for number in range(200)]
    splits = hold_out(corpus_of(words, [number // 5 for number in range(200)]), 0.1, seed=1)
    assert [len(split) for split in splits.values()] == [160, 20, 20]
    assert not any(first & second for first, second in combinations(members(splits), 2))


def test_too_few_sentences_all_go_to_training(caplog):
    assert list(hold_out(corpus_of(["a", "b", "c"]), 0.1, seed=1)) == ["train"]
    assert "too few" in caplog.text
