import tracemalloc
from itertools import combinations

import datasets
import pytest

from ner_trainer import TrainConfig, read_corpus
from ner_trainer.data.splits import hold_out, load_splits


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


def test_with_test_data_alone_nothing_is_held_out_and_it_says_so(caplog):
    splits = load_splits(TrainConfig(), {"train": corpus_of([f"w{n}" for n in range(50)]), "test": corpus_of(["x"])})
    assert {name: len(split) for name, split in splits.items()} == {"train": 50, "test": 1}
    assert "no validation data, so the last model is kept" in caplog.text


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


@pytest.mark.parametrize("row", ["d{0},w{0} left,B-X O\n", "a boat {0},a ship {0}\n"], ids=["ner", "pairs"])
def test_memory_grows_by_a_few_tens_of_bytes_a_row(tmp_path, monkeypatch, row):
    # Small buffers, or they would hide the growth at sizes that are quick to test.
    for name in ("io.text.CHUNK", "source.DOCUMENTS_REMEMBERED", "check._AT_ONCE"):
        monkeypatch.setattr(f"ner_trainer.data.{name}", 1000)
    for module in ("io.table.HEAD_ROWS", "corpus.ROWS_AT_ONCE"):
        monkeypatch.setattr(f"ner_trainer.data.{module}", 50)
    task, header = ("ner", "doc_id,text,labels\n") if "B-X" in row else ("pairs", "anchor,positive\n")

    def peak(count):
        (tmp_path / "a.csv").write_text(header + "".join(map(row.format, range(count))))
        tracemalloc.start()
        try:
            load_splits(TrainConfig(task=task, train_file=tmp_path / "a.csv"), {})
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(100)  # imports and caches
    assert peak(12_000) - peak(2000) < 70 * 10_000
