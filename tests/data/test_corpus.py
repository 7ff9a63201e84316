import json
import re

import datasets
import pytest

from ner_trainer import InputError, TrainConfig, read_corpus
from ner_trainer.data.splits import load_splits

pytestmark = pytest.mark.floors

TOKENS = [["Ada", "Quill", "left", "Oslo"], ["NA", "grew"]]
TAGS = [["B-PER", "I-PER", "O", "B-LOC"], ["B-ORG", "O"]]
FILES = {
    "a.csv": "text,labels\nAda Quill left Oslo,B-PER I-PER O B-LOC\nNA grew,B-ORG O\n",
    "a.conll": "-DOCSTART- -X- O\n\nAda N I-PER\nQuill N I-PER\nleft V O\nOslo N I-LOC\n\nNA N I-ORG\ngrew V O",
    "a.tsv": "Ada\tB-PER\nQuill\tE-PER\nleft\tO\nOslo\tS-LOC\n\t\nNA\tS-ORG\ngrew\tO\n",
    "a.jsonl": "\n".join(json.dumps({"tokens": w, "ner_tags": t}) for w, t in zip(TOKENS, TAGS, strict=True)),
}


def with_integer_tags():
    names = ["O", "B-PER", "I-PER", "B-LOC", "B-ORG"]
    features = datasets.Features(
        {"tokens": datasets.List(datasets.Value("string")), "ner_tags": datasets.List(datasets.ClassLabel(names=names))}
    )
    numbers = [[names.index(tag) for tag in tags] for tags in TAGS]
    return datasets.Dataset.from_dict({"tokens": TOKENS, "ner_tags": numbers}, features)


def assert_is_the_corpus(corpus):
    assert (list(corpus["tokens"]), list(corpus["ner_tags"])) == (TOKENS, TAGS)


@pytest.mark.parametrize("name", FILES)
def test_text_formats_read_alike(tmp_path, name):
    (tmp_path / name).write_text(FILES[name])
    assert_is_the_corpus(read_corpus(tmp_path / name))


def test_integer_tags_take_their_names_from_a_dataset_or_its_parquet_file(tmp_path):
    with_integer_tags().to_parquet(tmp_path / "a.parquet")
    assert_is_the_corpus(read_corpus(with_integer_tags()))
    assert_is_the_corpus(read_corpus(tmp_path / "a.parquet"))
    with_integer_tags().save_to_disk(tmp_path / "saved")
    assert_is_the_corpus(read_corpus(tmp_path / "saved"))
    assert_is_the_corpus(read_corpus(with_integer_tags().select([1, 0]).select([1, 0]).with_format("numpy")))
    renamed = read_corpus(with_integer_tags(), label_names=["O", "B-A", "I-A", "B-B", "B-C"])
    assert renamed[0]["ner_tags"] == ["B-A", "I-A", "O", "B-B"]


def test_a_data_set_in_the_hubs_layout_brings_its_splits(tmp_path):
    for split in ("train", "validation", "test"):
        with_integer_tags().to_parquet(tmp_path / "data" / f"{split}-00000-of-00001.parquet")
    splits = load_splits(TrainConfig(dataset_name=str(tmp_path)), {})
    assert list(splits) == ["train", "validation", "test"]
    assert_is_the_corpus(splits["test"])
    with pytest.raises(InputError, match="--dataset_name"):
        load_splits(TrainConfig(dataset_name="nobody/nothing"), {})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,labels\nAcme grew,B-ORG O\nShips left Oslo.,O O B-LOC O\n", "line 3: 3 words but 4 tags"),
        ("a.conll", "Acme B-ORG\ngrew O\n\nShips O\nOslo\n", "line 5"),
        ("a.jsonl", '{"tokens": ["Acme"], "ner_tags": [3]}', "integer"),
        ("a.conll", "\n\n", "no sentences"),
    ],
)
def test_faults_are_located(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=re.escape(message)):
        read_corpus(tmp_path / name)


def test_read_corpus_refuses_an_unknown_option_and_names_the_nearest():
    with pytest.raises(InputError, match=r"read_corpus\(\) has no option label_name\. Did you mean label_names\?"):
        read_corpus(with_integer_tags(), label_name="O,B-PER")
