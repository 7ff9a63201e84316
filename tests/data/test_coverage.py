import json
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import ner_trainer
from ner_trainer.cli import main
from ner_trainer.config import TrainConfig
from ner_trainer.data.chance import count_bursts
from ner_trainer.data.corpus import is_incomplete, load_corpus
from ner_trainer.data.records import ReadOptions
from ner_trainer.data.splits import load_splits, read_splits
from ner_trainer.errors import InputError

OLD, NEW = ("LOC", "ORG", "PER"), ("DATE",)
ALL = NEW + OLD


def sentences(count, seed=0, keep=ALL, rate=0.04):
    """Make sentences of 12 words. The seed decides the text and its entities, of which only the kept types show."""
    chance, made = random.Random(seed), []
    for _ in range(count):
        types = [chance.choice(ALL) if chance.random() < rate * len(ALL) else None for _ in range(11)]
        words = [f"Word{chance.randrange(10**6)}" for _ in types]
        made.append({"tokens": [*words, "."], "ner_tags": [f"B-{it}" if it in keep else "O" for it in [*types, None]]})
    return made


def cleared(records):
    return [record | {"ner_tags": ["O"] * len(record["tokens"])} for record in records]


def renamed(records, old, new):
    return [record | {"ner_tags": [tag.replace(old, new) for tag in record["ner_tags"]]} for record in records]


def joined(records):
    return {key: [cell for record in records for cell in record[key]] for key in ("tokens", "ner_tags")}


def write(path, records):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def unknown_types(corpus):
    """Return the unknown types of each file, by the first letter of its name."""
    rows = zip(corpus["file"], corpus["unlabelled_types"], strict=True)
    return {(file.replace("\\", "/").rpartition("/")[2][0], tuple(types or ())) for file, types in rows}


def unknown_words(corpus):
    return [sum(end - start for start, end in ranges or ()) for ranges in corpus["unlabelled"]]


@pytest.fixture
def batches(tmp_path):
    write(tmp_path / "data/old.jsonl", sentences(150, 1, OLD))
    return write(tmp_path / "data/new.jsonl", sentences(150, 2, NEW)).parent


def test_entities_that_come_together_count_as_one_burst():
    positions, owners = np.array([500, 501, 502, *range(1050, 2000, 100)]), np.array([0] * 3 + [1] * 10)
    assert count_bursts(positions, owners, np.array([1000, 1000, 1000])).round().tolist() == [1, 10, 0]


def test_a_type_that_a_file_lacks_is_unknown_there_and_the_run_says_so(batches, caplog):
    corpus = read_splits(TrainConfig(train_file=batches), {})["train"]
    assert unknown_types(corpus) == {("o", NEW), ("n", OLD)}
    assert f"LOC, ORG, PER in {batches / 'new.jsonl'}; DATE in {batches / 'old.jsonl'}" in caplog.text
    assert "--missing_types absent" in caplog.text


def test_nothing_is_inferred_where_the_user_or_the_command_says_so(batches):
    write(batches / "empty.jsonl", cleared(sentences(150, 3)))
    assert not is_incomplete(read_splits(TrainConfig(train_file=batches), {}, begun=True)["train"])
    for options in (ReadOptions(role="predicted"), ReadOptions(missing_types="absent", missing_labels="absent")):
        assert not is_incomplete(load_corpus(batches, options))


@pytest.mark.parametrize("folders", [("", ""), ("one", "other")])
@pytest.mark.parametrize("second", [NEW, ALL])
def test_small_files_are_marked_with_their_batch(tmp_path, folders, second):
    for number in range(40):
        name, keep = (f"{folders[0]}/a", OLD) if number % 2 else (f"{folders[1]}/b", second)
        records = sentences(100 if number < 10 else 8, number, keep, rate=0.1)
        write(tmp_path / f"./{name}{number}.jsonl", records)
    expected = {("a", NEW), ("b", OLD if second == NEW else ())}
    assert unknown_types(load_corpus(tmp_path, ReadOptions())) == expected


def test_a_short_file_without_entities_goes_with_its_folder(tmp_path):
    for number in range(4):
        write(tmp_path / f"old/a{number}.jsonl", sentences(100, number, OLD))
        write(tmp_path / f"new/b{number}.jsonl", sentences(100, 10 + number, NEW) if number else sentences(1, keep=()))
    assert unknown_types(load_corpus(tmp_path, ReadOptions())) == {("a", NEW), ("b", OLD)}


@pytest.mark.parametrize("seed", range(5))
def test_complete_files_of_any_size_and_density_get_no_mark(tmp_path, seed):
    chance = random.Random(seed)
    for number in range(30):
        size, rate = chance.choice([1, 3, 10, 100]), chance.uniform(0.005, 0.03)
        write(tmp_path / f"{number}.jsonl", sentences(size, seed * 100 + number, rate=rate))
    assert not is_incomplete(load_corpus(tmp_path, ReadOptions()))


def test_a_type_that_comes_in_one_burst_may_be_absent_unless_the_user_says_otherwise(tmp_path):
    write(tmp_path / "a.jsonl", sentences(150, 1, OLD))
    write(tmp_path / "b.jsonl", sentences(70, 2, OLD) + sentences(10, 3, rate=0.25) + sentences(70, 4, OLD))
    assert not is_incomplete(load_corpus(tmp_path, ReadOptions()))
    assert unknown_types(load_corpus(tmp_path, ReadOptions(missing_types="unknown"))) == {("a", NEW), ("b", ())}


@pytest.mark.parametrize(
    ("trained", "held_out", "unknown"),
    [
        (sentences(150, 1), sentences(150, 2, OLD), NEW),
        (sentences(150, 1, OLD), sentences(150, 2), ()),
        (sentences(150, 1), renamed(sentences(150, 2), "PER", "PERSON"), ()),
    ],
)
def test_held_out_data_may_lack_a_type_but_what_only_it_has_counts_as_missed(tmp_path, trained, held_out, unknown):
    config = TrainConfig(
        train_file=write(tmp_path / "a.jsonl", trained), test_file=write(tmp_path / "b.jsonl", held_out)
    )
    splits = read_splits(config, {})
    assert unknown_types(splits["train"]) | unknown_types(splits["test"]) == {("a", ()), ("b", unknown)}


def test_check_shows_which_source_labels_what(batches, capsys):
    write(batches / "older.jsonl", sentences(150, 3, OLD))
    assert ner_trainer.check(batches)["corpora"][0]["sources"] == [
        {"files": [str(batches / "new.jsonl")], "types": [*NEW], "unlabelled_types": [*OLD]},
        {
            "files": [str(batches / f"{it}.jsonl") for it in ("old", "older")],
            "types": [*OLD],
            "unlabelled_types": [*NEW],
        },
    ]
    assert main(["check", str(batches)]) == 0
    assert "old.jsonl and 1 other file: LOC, ORG, PER; unknown: DATE" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "size"), [("PERSON", 10), ("people", 150)])
def test_two_names_for_one_type_are_refused_until_an_option_settles_it(tmp_path, name, size):
    write(tmp_path / "a.jsonl", sentences(3 * size, 1))
    write(tmp_path / "b.jsonl", renamed(sentences(size, 2), "PER", name))
    with pytest.raises(InputError, match=f"--label_map LOC=PLACE,{name}=PER\\."):
        read_splits(TrainConfig(train_file=tmp_path, label_map="LOC=PLACE", on_bad_rows="skip"), {})
    assert not ner_trainer.check(tmp_path)["ok"]
    for option in ({"label_map": f"{name}=PER"}, {"missing_types": "unknown"}, {"missing_types": "absent"}):
        assert ner_trainer.check(tmp_path, **option)["ok"]


@pytest.mark.parametrize(("size", "has_both"), [(3, False), (150, True)])
def test_types_with_like_names_may_be_two(tmp_path, size, has_both):
    places, states = sentences(size, 1, rate=0.1), renamed(sentences(size, 2, rate=0.1), "LOC", "GPE")
    write(tmp_path / "a.jsonl", places)
    write(tmp_path / "b.jsonl", states + sentences(size * has_both, 3))
    report = ner_trainer.check(tmp_path)
    assert report["ok"]
    assert {"LOC", "GPE"} <= report["corpora"][0]["types"].keys()


@pytest.mark.parametrize("files", [1, 12])
def test_text_that_was_labelled_once_for_each_type_is_held_out_with_its_copies(tmp_path, caplog, files):
    for number in range(files):
        for name, keep in (("a", OLD), ("b", NEW)):
            write(tmp_path / name / f"{number}.jsonl", sentences(240 // files, number, keep))
    splits = load_splits(TrainConfig(train_file=tmp_path), {})
    assert len(splits) == 3
    assert sum(map(len, splits.values())) == 480
    assert all(set(Counter(map(tuple, split["tokens"])).values()) == {2} for split in splits.values())
    assert "two ways" not in caplog.text


def test_two_passes_still_conflict_on_a_type_that_both_label(tmp_path):
    write(tmp_path / "a.jsonl", sentences(150, 1, OLD))
    write(tmp_path / "b.jsonl", renamed(sentences(150, 1, ("DATE", "PER", "ORG")), "ORG", "PER"))
    with pytest.raises(InputError, match="Two sources label the same"):
        read_splits(TrainConfig(train_file=tmp_path), {})


@pytest.mark.parametrize("is_marked", [False, True])
def test_copies_that_differ_only_in_unlabelled_words_agree(tmp_path, is_marked):
    whole = sentences(150)
    unknown = [record | {"ner_tags": record["ner_tags"][:6] + ["?"] * 6} for record in whole[60:]]
    write(tmp_path / "a.jsonl", whole)
    write(tmp_path / "b.jsonl", whole[:60] + (unknown if is_marked else cleared(whole[60:])))
    report = ner_trainer.check(tmp_path, missing_labels="unknown")
    assert report["ok"]
    assert "sentences labelled in two ways" not in [warning["kind"] for warning in report["warnings"]]


def test_unlabelled_sentences_fill_no_held_out_side(tmp_path):
    path = write(tmp_path / "a.jsonl", sentences(100) + cleared(sentences(900, 1)))
    splits = load_splits(TrainConfig(train_file=path, missing_labels="unknown"), {})
    for side in ("validation", "test"):
        assert 7 <= len(splits[side]) <= 14
        assert not is_incomplete(splits[side])


@pytest.mark.parametrize("is_newest_first", [False, True])
def test_an_export_with_an_unlabelled_end_needs_the_users_word(tmp_path, is_newest_first):
    step = -1 if is_newest_first else 1
    path = write(tmp_path / "a.jsonl", (sentences(100, rate=0.2) + cleared(sentences(50, 1)))[::step])
    lines = "line 1 to line 50" if is_newest_first else "line 101 to line 150"
    with pytest.raises(InputError, match=f"600 of 1,800 words .* {lines}.*labels unknown.*--missing_labels absent"):
        load_corpus(path, ReadOptions(on_bad_rows="skip"))
    assert unknown_words(load_corpus(path, ReadOptions(missing_labels="unknown")))[::step] == [0] * 100 + [12] * 50
    assert not is_incomplete(load_corpus(path, ReadOptions(missing_labels="absent")))


@pytest.mark.parametrize("mark", [{"by_model": True}, {"unlabelled_types": ["DATE"]}, {"ner_tags": ["?"] * 12}])
def test_an_end_that_the_data_explains_is_no_evidence(tmp_path, mark):
    records = sentences(100, keep=OLD) + [record | mark for record in cleared(sentences(100, 1))]
    path = write(tmp_path / "a.jsonl", [{"by_model": None, "unlabelled_types": None} | it for it in records])
    assert ner_trainer.check(path)["ok"]


@pytest.mark.parametrize("form", ["records", "files", "docstart"])
def test_short_documents_show_together_that_only_their_starts_are_labelled(tmp_path, form):
    def read(labelled, **options):
        documents = [sentences(10, seed, rate=0.08) for seed in range(30)]
        documents = [document[:labelled] + cleared(document[labelled:]) for document in documents]
        if form == "records":
            write(tmp_path / "a.jsonl", map(joined, documents))
        for number, document in enumerate(documents if form == "files" else ()):
            write(tmp_path / f"{number}.jsonl", document)
        if form == "docstart":
            blocks = [[zip(*record.values(), strict=True) for record in document] for document in documents]
            texts = ["\n\n".join("\n".join(map(" ".join, block)) for block in document) for document in blocks]
            (tmp_path / "a.conll").write_text("".join(f"-DOCSTART- O\n\n{text}\n\n" for text in texts))
        return load_corpus(tmp_path, ReadOptions(**options))

    assert not is_incomplete(read(10))
    with pytest.raises(InputError, match="in 30 stretches"):
        read(4)
    assert 30 * 72 <= sum(unknown_words(read(4, missing_labels="unknown"))) <= 30 * 72 + 24


def test_documents_may_all_end_in_the_same_clauses(tmp_path):
    for number in range(30):
        write(tmp_path / f"{number}.jsonl", sentences(4, number, rate=0.15) + cleared(sentences(6, 99)))
    assert not is_incomplete(load_corpus(tmp_path, ReadOptions()))


def test_many_empty_brat_files_are_unlabelled(tmp_path):
    for number in range(30):
        text = " ".join(f"Ada met guest {number} on day {day}." for day in range(10, 20))
        starts = [at for at in range(len(text)) if text.startswith("Ada", at)] if number % 3 else []
        (tmp_path / f"{number}.txt").write_text(text)
        (tmp_path / f"{number}.ann").write_text("".join(f"T{at}\tPER {at} {at + 3}\tAda\n" for at in starts))
    with pytest.raises(InputError, match="800 of 2,400 words have no label"):
        load_corpus(tmp_path, ReadOptions())
    assert sum(unknown_words(load_corpus(tmp_path, ReadOptions(missing_labels="unknown")))) == 800


def test_a_file_of_negatives_needs_the_users_word_and_then_lacks_no_type(tmp_path):
    write(tmp_path / "a.jsonl", sentences(150))
    write(tmp_path / "negatives" / "b.jsonl", cleared(sentences(100, 1)))
    config = TrainConfig(train_file=tmp_path)
    with pytest.raises(InputError, match=r"b\.jsonl, line 1 to line 100"):
        read_splits(config, {})
    assert not is_incomplete(read_splits(replace(config, missing_labels="absent"), {})["train"])


def test_convert_writes_what_was_inferred_and_refuses_as_train_does(batches, tmp_path):
    write(batches / "old.jsonl", sentences(150, 1, OLD) + cleared(sentences(100, 3)))
    with pytest.raises(InputError, match="--missing_labels unknown"):
        ner_trainer.convert(batches, output := tmp_path / "all.jsonl")
    assert not output.exists()
    ner_trainer.convert(batches, output, missing_labels="unknown")
    before, after = load_corpus(batches, ReadOptions(missing_labels="unknown")), load_corpus(output, ReadOptions())
    for name in ("unlabelled", "unlabelled_types"):
        assert any(before[name])
        assert list(after[name]) == list(before[name])
    with pytest.raises(InputError, match="CoNLL"):
        ner_trainer.convert(batches, tmp_path / "all.conll", missing_labels="unknown")
