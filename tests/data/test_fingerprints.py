import random

import datasets
import numpy as np
import pytest

from ner_trainer import InputError
from ner_trainer.data.corpus import load_corpus
from ner_trainer.data.fingerprints import Fingerprints, Side
from ner_trainer.data.records import ReadOptions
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


def test_a_held_out_row_keeps_its_side_though_a_training_row_has_its_sentence():
    short, long = raw(FIRST), raw(f"{FIRST} {SECOND}")
    both = datasets.concatenate_datasets([short, long])
    assert Fingerprints.of_run([long], {"test": short}).sides_of(both)[0].tolist() == [Side.TEST, Side.TRAIN]
    assert Fingerprints.of_run([short], {"test": long}).sides_of(both)[0].tolist() == [Side.TRAIN, Side.TEST]


def test_what_is_seen_is_unknown_where_a_parent_is():
    found = Fingerprints.of_run([raw(FIRST)], {}, [Fingerprints(is_complete=False)])
    assert found.seen_in(raw(SECOND)) is None
    assert found.seen_in(raw(FIRST, SECOND)).tolist() == [True, False]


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
