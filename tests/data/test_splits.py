import json
import random
import tracemalloc
from dataclasses import replace
from itertools import combinations

import datasets
import pytest

from ner_trainer import InputError, TrainConfig, convert, read_corpus
from ner_trainer.data.corpus import NO_DOCUMENT, documents_of, load_corpus
from ner_trainer.data.fingerprints import Fingerprints
from ner_trainer.data.records import ReadOptions
from ner_trainer.data.splits import (
    complete_splits,
    hold_out,
    hold_out_as_released,
    load_splits,
    read_splits,
    select_splits,
    split_into_folds,
    write_split,
)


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
def test_the_rule_of_release_8d6dfc4_holds_out_what_it_did():
    splits = next(hold_out_as_released(corpus_of(numbered(30)), TrainConfig()))
    assert [list(splits[split]["source_row"]) for split in ("validation", "test")] == [[10], [2, 16, 21]]
    splits = next(hold_out_as_released(corpus_of(numbered(30), numbered(30)), TrainConfig()))
    assert [list(splits[split]["source_row"]) for split in ("validation", "test")] == [[2, 28], [1]]


def test_in_a_large_corpus_a_side_depends_on_the_text_alone_as_it_always_has():
    small, large = corpus_of(numbered(1500)), corpus_of(numbered(3000)[::-1])
    before, after = (members(hold_out(corpus, TrainConfig())) for corpus in (small, large))
    assert all(earlier < later for earlier, later in zip(before, after, strict=True))
    assert after == members(next(hold_out_as_released(large, TrainConfig())))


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


def write_layout(folder, layout, items, rng):
    folder.mkdir(parents=True)
    for name, text in LAYOUTS[layout](items, rng).items():
        (folder / name).write_text(text)
    return TrainConfig(task=layout if layout in ("pairs", "text2text") else "ner", train_file=folder)


def sides_of_items(splits):
    """Each item's side, which must be the same for all its rows."""
    sides = {}
    for split, corpus in splits.items():
        for row in corpus.select_columns(list({"tokens", "sentence1", "sentence2", "source"} & {*corpus.features})):
            item = int("".join(map("".join, row.values())).split("Item")[1].split("x")[0])
            assert sides.setdefault(item, split) == split
    return sides


each_layout = pytest.mark.parametrize(
    "layout", [name if name in QUICK_LAYOUTS else pytest.param(name, marks=pytest.mark.slow) for name in LAYOUTS]
)


@each_layout
def test_split_from_holds_still_under_additions_removals_moves_and_relabelling(tmp_path, layout):
    rng, sides, earlier = random.Random(layout), {}, []
    for version in range(5):
        items = rng.sample(range(60 + 25 * version), rng.randint(45, 60) + 15 * version)
        config = write_layout(tmp_path / str(version) / f"folder{version}", layout, items, rng)
        config = replace(config, split_seed=version, holdout_fraction=rng.choice([0.1, 0.15, 0.2]))
        splits = complete_splits(config, read_splits(config, {}), earlier)
        found = sides_of_items(splits)
        assert (set(found), len(splits)) == (set(items), 3)
        assert all(sides.setdefault(item, split) == split for item, split in found.items())
        earlier = [Fingerprints.of_run([splits["train"]], splits, split_from=earlier)]
    assert all(0.05 < list(sides.values()).count(split) / len(sides) < 0.3 for split in ("validation", "test"))


@each_layout
def test_reordering_moving_and_relabelling_change_no_split(tmp_path, layout):
    rng, items = random.Random(layout), list(range(80))
    if layout == "named documents":  # which draws the number of sentences too
        items = list(range(600))
    first = load_splits(write_layout(tmp_path / "a", layout, items, rng), {})
    write_layout(tmp_path / "b" / "moved", layout, shuffled(items, rng), rng)
    for number, file in enumerate((tmp_path / "b" / "moved").iterdir()):
        file.rename(file.with_stem(f"renamed{number}"))
    config = write_layout(tmp_path / "unused", layout, [0], rng)
    assert sides_of_items(load_splits(replace(config, train_file=tmp_path / "b"), {})) == sides_of_items(first)


def documents_sized(sizes, has_entities=lambda document: True):
    rows = [(document, sentence) for document, size in enumerate(sizes) for sentence in range(size)]
    columns = {
        "tokens": [[f"d{document:03}", f"s{sentence:03}"] for document, sentence in rows],
        "ner_tags": [["B-X" if has_entities(document) else "O", "O"] for document, _ in rows],
        "document": [document for document, _ in rows],
    }
    return load_corpus(datasets.Dataset.from_dict(columns), ReadOptions(missing_labels="absent"))


@pytest.mark.parametrize(
    "sizes",
    [[100, 90, 80, 70, 60, 60, 50, 50, 50, 40, 40] + [5] * 19, [69] * 7 + [2] * 8, [400, 30, 30], [150] * 3, [30] * 21],
    ids=["court decisions", "each nearly too large", "one giant", "three books", "equal"],
)
def test_each_side_has_about_its_share_whatever_the_sizes_of_the_documents(sizes):
    corpus = documents_sized(sizes)
    for seed in range(10):
        splits = hold_out(corpus, TrainConfig(split_seed=seed))
        assert all(0.07 <= len(splits[split]) / len(corpus) <= 0.14 for split in ("validation", "test"))
        assert are_apart(splits, "document") == (max(sizes) <= 0.14 * sum(sizes)) or max(sizes) == 400


def test_each_side_has_entities_though_most_documents_have_none():
    corpus = documents_sized([10] * 40, has_entities=lambda document: document % 5 == 0)
    for seed in range(10):
        splits = hold_out(corpus, TrainConfig(split_seed=seed))
        assert all(["B-X", "O"] in splits[split]["ner_tags"] for split in ("validation", "test"))


@pytest.mark.parametrize("count", [5, 7, 19])
def test_most_of_the_test_set_outlasts_one_more_document(count):
    fewer, more = documents_sized([40] * count), documents_sized([40] * (count + 1))
    tests = [[members(hold_out(it, TrainConfig(split_seed=seed)))[2] for it in (fewer, more)] for seed in range(8)]
    assert sum(len(before & after) for before, after in tests) > 0.5 * sum(len(before) for before, _ in tests)


def test_a_long_record_stays_with_the_file_that_is_its_document(tmp_path):
    rng = random.Random(0)
    for item in range(20):
        records = [raw_text(5 * item + 1, rng), raw_text(5 * item + 2, rng), raw_text(5 * item + 3, rng)]
        (tmp_path / f"{item}.jsonl").write_text(as_lines(shuffled(records, rng))["a.jsonl"])
    splits = load_splits(TrainConfig(train_file=tmp_path), {})
    assert len(splits) == 3
    assert are_apart(splits, "file")


def test_a_text_with_two_labellings_is_never_held_out():
    words = numbered(200) + numbered(60)
    columns = {"tokens": [[word] for word in words], "ner_tags": [["O"]] * 200 + [["B-X"]] * 60}
    corpus = load_corpus(datasets.Dataset.from_dict(columns), ReadOptions(missing_labels="absent"))
    conflicts = members({"all": corpus_of(numbered(60))})[0]
    train, *held_out = members(hold_out(corpus, TrainConfig()))
    assert conflicts <= train
    assert all(held_out)
    for masks in split_into_folds(corpus, TrainConfig(), 3)[1]:
        assert not conflicts & set.union(*members(select_splits(corpus, masks))[1:])
    # One that was held out before it got its second labelling is not trained on either.
    first = hold_out(corpus_of(numbered(200)), TrainConfig())
    later = hold_out(corpus, TrainConfig(), [Fingerprints.of_run([first["train"]], first)])
    assert members(first)[2] & conflicts - set.union(*members(later)) == members(first)[2] & conflicts != set()


def test_a_new_sentence_of_a_frozen_document_follows_it_and_a_quotation_does_not_bind_a_new_one():
    documents = [number // 10 for number in range(200)]
    first = hold_out(corpus_of(numbered(200), documents), TrainConfig())
    earlier = [Fingerprints.of_run([first["train"]], first)]
    grown = corpus_of(numbered(200) + [f"new{number}" for number in range(20)], documents + list(range(20)))
    assert members(hold_out(grown, TrainConfig(split_seed=1), earlier), "document") == members(first, "document")
    [quoted] = first["train"][0]["tokens"]
    words = [f"other{number}" if number % 10 else quoted for number in range(200)]
    splits = hold_out(corpus_of(words, documents), TrainConfig(), earlier)
    assert [str([quoted]) in side for side in members(splits)] == [True, False, False]
    assert are_apart(splits, "document")


def test_after_a_run_that_held_nothing_out_only_new_text_is_held_out(caplog):
    earlier = [Fingerprints.of_run([corpus_of(numbered(900))], {})]
    splits = hold_out(corpus_of(numbered(1000)), TrainConfig(), earlier)
    assert all(7 <= len(splits[split]) <= 14 and min(splits[split]["source_row"]) >= 900 for split in list(splits)[1:])
    assert list(hold_out(corpus_of(numbered(900)), TrainConfig(), earlier)) == ["train"]
    assert "That run trained on 900 of these 900 sentences" in caplog.text


def test_split_from_withholds_its_text_beside_a_given_test_set_and_under_a_fraction_of_0():
    first = hold_out(corpus_of(numbered(100)), TrainConfig())
    earlier, grown = [Fingerprints.of_run([first["train"]], first)], corpus_of(numbered(200))
    frozen = complete_splits(TrainConfig(split_from="run", holdout_fraction=0), {"train": grown}, earlier)
    assert members(frozen)[1:] == members(first)[1:]
    given = complete_splits(TrainConfig(split_from="run"), {"train": grown, "test": corpus_of(["x"])}, earlier)
    assert members(given) == [*members(frozen)[:2], {"['x']"}]


def test_with_test_data_alone_nothing_is_held_out_and_it_says_so(caplog):
    splits = load_splits(TrainConfig(), {"train": corpus_of(numbered(50)), "test": corpus_of(["x"])})
    assert {name: len(split) for name, split in splits.items()} == {"train": 50, "test": 1}
    assert "no validation data, so the last model is kept" in caplog.text


def test_duplicates_stay_on_one_side():
    splits = hold_out(corpus_of([f"{letter}{number}" for letter in "wW" for number in range(100)]), TrainConfig())
    assert sum(map(len, splits.values())) == 200
    assert are_apart(splits)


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


@pytest.mark.parametrize("count", [6, 8])
def test_a_few_sentences_give_each_side_one(count):
    for seed in range(6):
        splits = hold_out(corpus_of(numbered(count)), TrainConfig(split_seed=seed))
        assert list(map(len, splits.values())) == [count - 2, 1, 1]


def test_too_few_sentences_all_go_to_training(caplog):
    assert list(hold_out(corpus_of(["a", "b", "c"]), TrainConfig())) == ["train"]
    assert "too few" in caplog.text


@pytest.mark.parametrize("fraction", [0, 0.2])
def test_every_record_is_tested_in_one_fold_with_its_document(fraction):
    words = ["stock" if number % 7 == 0 else f"w{number}" for number in range(300)]
    corpus, config = corpus_of(words, [number // 5 for number in range(300)]), TrainConfig(holdout_fraction=fraction)
    folds = [select_splits(corpus, masks) for masks in split_into_folds(corpus, config, 3)[1]]
    assert sorted(row for fold in folds for row in fold["test"]["source_row"]) == list(range(300))
    for fold in folds:
        assert list(fold) == ["train", *["validation"] * bool(fraction), "test"]
        assert are_apart(fold)
        assert are_apart(fold, "document")
        assert list(fold["train"]["tokens"]) == [[words[row]] for row in fold["train"]["source_row"]]


def test_folds_are_of_about_one_size():
    corpus = documents_sized([100, 90, 80, 70, 60, 60, 50, 50, 50, 40, 40] + [5] * 19)
    for seed in range(5):
        folds, _ = split_into_folds(corpus, TrainConfig(split_seed=seed), 5)
        assert all(0.1 < rows.mean() < 0.3 for rows in folds)


def test_an_empty_fold_is_refused_before_any_fold_is_used():
    with pytest.raises(
        InputError, match=r"4 distinct sentences leave fold \d of 5 with no \w+ data. Pass fewer --folds"
    ):
        split_into_folds(corpus_of(numbered(4) * 9), TrainConfig(), 5)


@pytest.mark.slow  # tracing every allocation takes seconds
@pytest.mark.parametrize("row", ["d{0},w{0} left,B-X O\n", "a boat {0},a ship {0}\n"], ids=["ner", "pairs"])
def test_memory_grows_by_a_few_numbers_a_row(tmp_path, monkeypatch, row):
    # Small buffers, or they would hide the growth at sizes that are quick to test.
    monkeypatch.setattr("ner_trainer.data.files.CHUNK_SIZE", 1000)
    monkeypatch.setattr("ner_trainer.data.source.MAX_DOCUMENTS_REMEMBERED", 1000)
    monkeypatch.setattr("ner_trainer.data.check._HASHES_AT_ONCE", 1000)
    monkeypatch.setattr("ner_trainer.data.files.HEAD_ROWS", 50)
    monkeypatch.setattr("ner_trainer.data.corpus.ROWS_AT_ONCE", 50)
    monkeypatch.setattr("ner_trainer.data.splits.ROWS_AT_ONCE", 50)
    monkeypatch.setattr("ner_trainer.data.fingerprints.ROWS_AT_ONCE", 50)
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
    # Here each sentence is also a document and has an entity, and the search for missing labels counts all three.
    assert peak(12_000) - peak(2000) < (160 if task == "ner" else 70) * 10_000
