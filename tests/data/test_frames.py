"""A pandas DataFrame reads as the file of its rows would."""

import datasets
import numpy as np
import pandas as pd
import pytest

from ner_trainer import InputError, TrainConfig, read_corpus
from ner_trainer.data.corpus import content_hash
from tests.support.sample import SAMPLE

pytestmark = pytest.mark.floors


def test_a_frame_hashes_as_its_file():
    expected, frame = read_corpus(SAMPLE / "test.csv"), pd.read_csv(SAMPLE / "test.csv")
    with_arrays = expected.to_pandas()[["tokens", "ner_tags"]]
    assert isinstance(with_arrays["tokens"][0], np.ndarray)
    frame.index, frame["mixed"], frame["day"] = frame.index[::-1], [1, "a"] * 35, pd.Timestamp("2026-01-01")
    assert content_hash(read_corpus(frame)) == content_hash(read_corpus(with_arrays)) == content_hash(expected)


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA])
def test_a_gap_is_a_fault_in_its_row(gap):
    frame = pd.DataFrame({"source": ["a", "b"], "target": ["c", gap]})
    with pytest.raises(InputError, match="row 2: a text is missing"):
        read_corpus(frame, task="text2text")
    assert len(read_corpus(frame, task="text2text", on_bad_rows="skip")) == 1


def test_what_cannot_be_read_as_a_frame_is_refused_with_its_cause():
    with pytest.raises(InputError, match="columns must be unique"):
        read_corpus(pd.DataFrame([["a", "O"]], columns=["text", "text"]))
    with pytest.raises(InputError, match="holds no sentences"):
        read_corpus(pd.DataFrame(columns=["text", "labels"]))
    with pytest.raises(InputError, match=r"\.to_pandas\(\)"):
        read_corpus(datasets.Dataset.from_dict({"a": [1]}).data.table)
    with pytest.raises(InputError, match=r"train\(config, train_dataset="):
        TrainConfig(train_file=pd.DataFrame())
