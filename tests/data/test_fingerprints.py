import random

import datasets
import numpy as np
import pytest

from ner_trainer import InputError, TrainConfig
from ner_trainer.data.corpus import load_corpus
from ner_trainer.data.fingerprints import Fingerprints, Side
from ner_trainer.data.records import ReadOptions
from ner_trainer.data.splits import hold_out
from tests.support.sample import SAMPLE

FIRST, SECOND = "Dr. Ada Holt paid 1.5 million for the mill.", '"Nobody in Oslo had expected that," she said.'


def raw(*texts):
    return load_corpus(datasets.Dataset.from_dict({"text": texts, "label": [[]] * len(texts)}), ReadOptions())


def test_a_sentence_is_seen_in_any_case_spacing_and_paragraph():
    found = Fingerprints.of_run([raw(f"{FIRST} {SECOND}")], {})
    same = FIRST.upper(), FIRST.replace(" ", "\n  "), "`` Nobody in Oslo had expected that , '' she said ."
    other = (
        FIRST.replace("Holt", "Vale"),
        "Dr.",
        f"{SECOND} And then she left the town for good, by the night train to Bergen.",
    )
    assert found.seen_in(raw(*same, *other)).tolist() == [True] * 3 + [False] * 3
    assert Fingerprints.of_run([raw(FIRST, SECOND)], {}).seen_in(raw(f"{SECOND} {FIRST}")).all()


def test_a_template_with_another_name_is_not_seen():
    forms = [f"Name: {name}. Please find the invoice attached to this mail." for name in ("Ada Holt", "Jon Vale")]
    longer = [f"We have written to {name} about it. Please find the invoice attached." for name in ("Ada", "Jon")]
    found = Fingerprints.of_run([raw(forms[0], longer[0])], {})
    assert found.seen_in(raw(*forms, *longer)).tolist() == [True, False, True, False]


def decision(number):
    return [
        f"Order of the Court in case {number}",
        f"{number} May 2020",
        f"Applicant: Holt Mills {number}, of Oslo",
        f"1. The applicant paid {number} crowns for the mill (OJ L 3, p. 1). 2 It was sold on for {number} more.",
        f"Costs of case {number}",
    ]


@pytest.mark.parametrize("length", [1, 8], ids=["one row", "cut into sentences"])
def test_whole_documents_and_their_paragraphs_match_each_other(length):
    paragraphs = [line for number in range(length) for line in decision(number)]
    by_paragraph, whole = raw(*paragraphs), raw("\n".join(paragraphs))
    for trained, tested in (
        (whole, by_paragraph),
        (by_paragraph, whole),
        (by_paragraph, raw("\n".join(paragraphs).lower())),
    ):
        seen, letters = Fingerprints.of_run([trained], {}).seen_in(tested), np.array(list(map(len, tested["text"])))
        assert letters[seen].sum() > 0.95 * letters.sum()  # but for a row such as "1). "
    assert not Fingerprints.of_run([by_paragraph], {}).seen_in(raw("\n".join(decision(99)))).any()


def test_no_held_out_paragraph_is_trained_on_inside_a_copy_of_its_whole_document():
    documents = [decision(number) for number in range(40)]
    rows = [(text, number) for number, lines in enumerate(documents) for text in lines]
    rows += [("\n".join(lines), 100 + number) for number, lines in enumerate(documents)]
    columns = {"text": [text for text, _ in rows], "label": [[]] * len(rows), "doc_id": [n for _, n in rows]}
    splits = hold_out(load_corpus(datasets.Dataset.from_dict(columns), ReadOptions()), TrainConfig())
    trained_on = {line for text in splits["train"]["text"] for line in text.split("\n")}
    assert trained_on.isdisjoint(line for text in splits["test"]["text"] for line in text.split("\n"))


def test_a_held_out_row_keeps_its_side_though_a_training_row_has_its_sentence():
    short, long = raw(FIRST), raw(f"{FIRST} {SECOND}")
    both = datasets.concatenate_datasets([short, long])
    assert Fingerprints.of_run([long], {"test": short}).sides_of(both)[0].tolist() == [Side.TEST, Side.TRAIN]
    assert Fingerprints.of_run([short], {"test": long}).sides_of(both)[0].tolist() == [Side.TRAIN, Side.TEST]


def test_what_is_seen_is_unknown_where_a_parent_is():
    found = Fingerprints.of_run([raw(FIRST)], {}, [Fingerprints(is_complete=False)])
    assert found.seen_in(raw(FIRST, SECOND)) is None
    assert found.known_to_be_seen_in(raw(FIRST, SECOND)).tolist() == [True, False]


def test_the_file_takes_under_16_bytes_a_sentence_and_shows_nothing_of_the_text(tmp_path):
    corpus = load_corpus(SAMPLE / "train.csv", ReadOptions())
    parts = {"validation": corpus.select(range(40)), "test": corpus.select(range(40, 80))}
    rows = list(range(80, len(corpus)))
    content = Fingerprints.of_run([corpus.select(rows)], parts).to_bytes()
    assert len(content) < 16 * len(corpus)
    assert not any(word.lower().encode() in content.lower() for word in corpus[100]["tokens"] if len(word) > 4)
    assert Fingerprints.of_run([corpus.select(random.Random(0).sample(rows, 320))], parts).to_bytes() == content
    (path := tmp_path / "model.fingerprints").write_bytes(content)
    assert np.flatnonzero(Fingerprints.read(path).seen_in(corpus)).tolist() == rows
    path.write_bytes(content[:-1])
    with pytest.raises(InputError, match="is damaged"):
        Fingerprints.read(path)


def test_a_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr("ner_trainer.data.fingerprints.FORMAT_VERSION", 2)
        (path := tmp_path / "model.fingerprints").write_bytes(Fingerprints().to_bytes())
    with pytest.raises(InputError, match="Upgrade ner_trainer"):
        Fingerprints.read(path)
