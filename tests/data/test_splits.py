import json
import random
import tracemalloc
from itertools import combinations

import datasets
import pytest

from ner_trainer import InputError, TrainConfig, convert, read_corpus
from ner_trainer.data.corpus import NO_DOCUMENT, documents_of, load_corpus
from ner_trainer.data.records import ReadOptions
from ner_trainer.data.splits import hold_out, load_splits, split_into_folds, write_split


def corpus_of(words, documents=None):
    columns = {"tokens": [[word] for word in words], "ner_tags": [["O"]] * len(words)}
    return load_corpus(
        datasets.Dataset.from_dict(columns | ({"document": documents} if documents else {})), ReadOptions()
    )


def numbered(count):
    return [f"w{number}" for number in range(count)]


def members(splits, name="tokens"):
    return [{str(value).lower() for value in split[name]} for split in splits.values()]


def are_apart(splits, name="tokens"):
    return not any(first & second for first, second in combinations(members(splits, name), 2))


def test_the_hold_out_is_80_10_10_by_the_split_seed_alone_and_is_logged(caplog):
    caplog.set_level("INFO", "ner_trainer")
    corpus = corpus_of(numbered(4000))
    splits = hold_out(corpus, TrainConfig(split_seed=1))
    assert list(map(len, splits.values())) == pytest.approx([3200, 400, 400], abs=60)
    assert members(splits) == members(hold_out(corpus, TrainConfig(split_seed=1, seed=2)))
    assert members(splits) != members(hold_out(corpus, TrainConfig(split_seed=2)))
    assert "by sentence with --split_seed 1" in caplog.text


@pytest.mark.floors
def test_every_release_holds_out_the_same():
    splits = hold_out(corpus_of(numbered(30)), TrainConfig())
    assert [list(splits[split]["source_row"]) for split in ("validation", "test")] == [[10], [2, 16, 21]]
    splits = hold_out(corpus_of(numbered(30), numbered(30)), TrainConfig())
    assert [list(splits[split]["source_row"]) for split in ("validation", "test")] == [[2, 28], [1]]


def words_of(item, sentence, count=4):
    return [f"Item{item}x", f"in{sentence}", *["word"] * count, "."]


def tagged(item, sentence, rng):
    words = words_of(item, sentence)
    return {"tokens": words, "ner_tags": [rng.choice(["O", "B-X"]) for _ in words]}


def raw_text(item, rng):
    """Labels cut words, join sentences, and take a text of 128 words over the length at which it is cut."""
    sentences = {0: 16, 1: 20}.get(item % 5, 1)
    text = "\n".join(" ".join(words_of(item, sentence, 5)) for sentence in range(sentences))
    start = rng.choice([0, 2, text.index(".") - 5])
    return {"text": text, "label": [[start, start + 4 if start < 3 or sentences == 1 else start + 11, "X"]]}


def as_lines(records):
    return {"a.jsonl": "".join(json.dumps(record) + "\n" for record in records)}


def as_conll(item, rng):
    rows = (tagged(item, sentence, rng).values() for sentence in range(3))
    return "".join("".join(map("{} {}\n".format, *row)) + "\n" for row in rows)


def pair(item, rng):
    texts = rng.sample([f"Item{item}x is here", "and so is another text"], 2)
    return {"sentence1": texts[0], "sentence2": texts[1], "score": rng.random()}


def shuffled(values, rng):
    return rng.sample(values, len(values))


# Each writes the numbered items, with random labels, as files by name.
LAYOUTS = {
    "sentences": lambda items, rng: as_lines(tagged(item, 0, rng) for item in items),
    "batches": lambda items, rng: {
        f"{n}.jsonl": as_lines(tagged(item, 0, rng) for item in items[n::7])["a.jsonl"] for n in range(7)
    },
    "raw text": lambda items, rng: as_lines(raw_text(item, rng) for item in items),
    "raw text on one line": lambda items, rng: {"a.json": json.dumps([raw_text(item, rng) for item in items])},
    "named documents": lambda items, rng: as_lines(
        shuffled([{"doc_id": f"d{i}"} | tagged(i, n, rng) for i in items for n in range(rng.randint(1, 3))], rng)
    ),
    "marked documents": lambda items, rng: {"a.conll": "-DOCSTART- O\n\n".join(as_conll(item, rng) for item in items)},
    "files": lambda items, rng: {f"{item}.conll": as_conll(item, rng) for item in items},
    "pairs": lambda items, rng: as_lines(pair(item, rng) for item in items),
    "text2text": lambda items, rng: as_lines(
        {"source": f"Item{item}x is here", "target": f"answer {rng.random()}"} for item in items
    ),
}
QUICK_LAYOUTS = ("sentences", "named documents", "marked documents", "pairs")


@pytest.mark.parametrize(
    "layout", [name if name in QUICK_LAYOUTS else pytest.param(name, marks=pytest.mark.slow) for name in LAYOUTS]
)
def test_adding_removing_reordering_and_relabelling_move_no_record_to_another_split(tmp_path, layout):
    rng, sides = random.Random(layout), {}
    for version in range(4):
        items = rng.sample(range(110), rng.randint(60, 100))
        (folder := tmp_path / str(version)).mkdir()
        for name, text in LAYOUTS[layout](items, rng).items():
            (folder / name).write_text(text)
        task = layout if layout in ("pairs", "text2text") else "ner"
        config = TrainConfig(task=task, train_file=folder, holdout_fraction=0.2, seed=version)
        splits, found = load_splits(config, {}), set()
        for split, corpus in splits.items():
            for row in corpus.select_columns(list({"tokens", "sentence1", "sentence2", "source"} & {*corpus.features})):
                item = int("".join(map("".join, row.values())).split("Item")[1].split("x")[0])
                assert sides.setdefault(item, split) == split
                found.add(item)
        assert found == set(items)
        assert len(splits) == 3


def test_with_test_data_alone_nothing_is_held_out_and_it_says_so(caplog):
    splits = load_splits(TrainConfig(), {"train": corpus_of(numbered(50)), "test": corpus_of(["x"])})
    assert {name: len(split) for name, split in splits.items()} == {"train": 50, "test": 1}
    assert "no validation data, so the last model is kept" in caplog.text


def test_duplicates_stay_on_one_side():
    splits = hold_out(corpus_of([f"{letter}{number}" for letter in "wW" for number in range(100)]), TrainConfig())
    assert sum(map(len, splits.values())) == 200
    assert are_apart(splits)


@pytest.mark.parametrize(
    ("documents", "letters", "whole"), [(20, 400, True), (19, 400, False), (19, 4, True), (6, 4, True), (5, 4, False)]
)
def test_documents_stay_whole_where_there_are_enough(caplog, documents, letters, whole):
    caplog.set_level("INFO", "ner_trainer")
    words = [word.ljust(letters, "a") for word in numbered(10 * documents)]
    splits = hold_out(corpus_of(words, [number // 10 for number in range(len(words))]), TrainConfig())
    assert len(splits) == 3
    assert are_apart(splits, "document") == whole
    assert ("the split then changes" in caplog.text) != whole


def test_a_batch_of_short_records_moves_nothing_of_a_few_long_documents(tmp_path):
    rng = random.Random(0)
    documents = ("".join(as_conll(100 * number + item, rng) for item in range(60)) for number in range(7))
    (tmp_path / "first.conll").write_text("".join(f"-DOCSTART- O\n\n{document}" for document in documents))
    before = members(load_splits(TrainConfig(train_file=tmp_path), {}))
    (tmp_path / "more.jsonl").write_text(as_lines(tagged(item, 9, rng) for item in range(30))["a.jsonl"])
    after = members(load_splits(TrainConfig(train_file=tmp_path), {}))
    assert all(earlier <= later for earlier, later in zip(before, after, strict=True))


@pytest.mark.parametrize("layout", ["batches", "raw text", "named documents", "files"])
def test_the_same_sentences_belong_together_after_convert_and_read_corpus(tmp_path, layout):
    (folder := tmp_path / "data").mkdir()
    for name, text in LAYOUTS[layout](list(range(2, 60)), random.Random(0)).items():
        (folder / name).write_text(text)
    convert(folder, tmp_path / "converted.jsonl")
    write_split(load_corpus(folder, ReadOptions()), tmp_path / "split.jsonl")
    forms = folder, tmp_path / "converted.jsonl", tmp_path / "split.jsonl", read_corpus(folder)
    first, *others = (documents_of(load_corpus(form, ReadOptions())).tolist() for form in forms)
    assert (NO_DOCUMENT in first) == (layout in ("batches", "raw text"))
    for other in others:
        assert [other.index(n) if n != NO_DOCUMENT else n for n in other] == [
            first.index(n) if n != NO_DOCUMENT else n for n in first
        ]


def test_a_stock_phrase_in_every_document_is_kept_in_test_alone(caplog):
    caplog.set_level("INFO", "ner_trainer")
    documents = [number // 5 for number in range(200)]
    plain = hold_out(corpus_of(numbered(200), documents), TrainConfig())
    words = ["stock" if number % 5 == 0 else f"w{number}" for number in range(200)]
    splits = hold_out(corpus_of(words, documents), TrainConfig())
    assert members(splits, "document") == members(plain, "document")
    assert len(splits["test"]) == len(plain["test"])
    assert are_apart(splits)
    assert f"{40 - len(plain['test']) // 5} sentences left out" in caplog.text


def test_training_keeps_its_copies_where_documents_are_mostly_boilerplate(caplog):
    documents = [number // 5 for number in range(200)]
    words = [f"stock{number % 5}" if number % 5 else f"w{number}" for number in range(200)]
    splits, plain = (hold_out(corpus_of(its, documents), TrainConfig()) for its in (words, numbered(200)))
    assert [len(splits[name]) for name in ("train", "test")] == [len(plain[name]) for name in ("train", "test")]
    assert f"has {len(plain['test']) * 4 // 5} of {len(plain['test'])} test sentences" in caplog.text


def test_equal_documents_under_other_names_do_not_leak():
    splits = hold_out(corpus_of(numbered(200) * 2, [number // 2 for number in range(400)]), TrainConfig())
    assert are_apart(splits)
    assert set.union(*members(splits)) == members({"all": corpus_of(numbered(200))})[0]


def test_an_empty_side_borrows_one_record_and_nothing_else_moves(caplog):
    caplog.set_level("INFO", "ner_trainer")
    small, large = corpus_of(numbered(8)), corpus_of(numbered(100))
    for seed in range(6):
        caplog.clear()
        before = hold_out(small, TrainConfig(split_seed=seed))
        borrowed = caplog.text.count("borrows")
        after = members(hold_out(large, TrainConfig(split_seed=seed)))
        assert sum(len(side - later) for side, later in zip(members(before), after, strict=True)) <= borrowed
        assert len(before) == 3


def test_too_few_sentences_all_go_to_training(caplog):
    assert list(hold_out(corpus_of(["a", "b", "c"]), TrainConfig())) == ["train"]
    assert "too few" in caplog.text


@pytest.mark.parametrize("fraction", [0, 0.2])
def test_every_record_is_tested_in_one_fold_with_its_document(fraction):
    words = ["stock" if number % 7 == 0 else f"w{number}" for number in range(300)]
    corpus, config = corpus_of(words, [number // 5 for number in range(300)]), TrainConfig(holdout_fraction=fraction)
    folds = list(split_into_folds(corpus, config, 3))
    assert sorted(row for fold in folds for row in fold["test"]["source_row"]) == list(range(300))
    for fold in folds:
        assert list(fold) == ["train", *["validation"] * bool(fraction), "test"]
        assert are_apart(fold)
        assert are_apart(fold, "document")
        assert list(fold["train"]["tokens"]) == [[words[row]] for row in fold["train"]["source_row"]]
    fewer = split_into_folds(corpus.select(range(200)), config, 3)
    assert all(members(less)[-1] < members(more)[-1] for less, more in zip(fewer, folds, strict=True))


def test_an_empty_fold_is_refused_before_any_fold_is_used():
    with pytest.raises(
        InputError, match=r"4 distinct sentences leave fold \d of 5 with no \w+ data. Pass fewer --folds"
    ):
        split_into_folds(corpus_of(numbered(4) * 9), TrainConfig(), 5)


@pytest.mark.slow  # tracing every allocation takes seconds
@pytest.mark.parametrize("row", ["d{0},w{0} left,B-X O\n", "a boat {0},a ship {0}\n"], ids=["ner", "pairs"])
def test_memory_grows_by_a_few_tens_of_bytes_a_row(tmp_path, monkeypatch, row):
    # Small buffers, or they would hide the growth at sizes that are quick to test.
    monkeypatch.setattr("ner_trainer.data.files.CHUNK_SIZE", 1000)
    monkeypatch.setattr("ner_trainer.data.source.MAX_DOCUMENTS_REMEMBERED", 1000)
    monkeypatch.setattr("ner_trainer.data.check._HASHES_AT_ONCE", 1000)
    monkeypatch.setattr("ner_trainer.data.files.HEAD_ROWS", 50)
    monkeypatch.setattr("ner_trainer.data.corpus.ROWS_AT_ONCE", 50)
    monkeypatch.setattr("ner_trainer.data.splits.ROWS_AT_ONCE", 50)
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
