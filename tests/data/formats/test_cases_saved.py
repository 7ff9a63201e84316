"""The cases of formats that have a reader of their own, as people save them."""

import gzip
import shutil
from pathlib import Path

import pytest

from ner_trainer import InputError
from ner_trainer.data.formats import FORMATS
from ner_trainer.data.records import ReadOptions
from ner_trainer.data.unlabelled import open_texts

CASES = Path(__file__).parents[2] / "cases"
NAMES = {
    "cluener": "cluener",
    "conllu-misc": "conllu",
    "conllup-columns": "conllu",
    "dataturks": "dataturks",
    "dygie": "dygie",
    "pubtator": "pubtator",
    "python-tuples": "spacy_tuples",
    "sagemaker-manifest": "sagemaker",
    "token-spans-exclusive": "spert",
    "token-spans-inclusive": "gliner",
    "webanno-tsv": "webanno",
    "word-tag-pairs": "word_tags",
}
SAVED = {
    "with a BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "in UTF-16": lambda text: text.encode("utf-16"),
    "with trailing blanks": lambda text: text.replace("\n", " \t\n"),
    "between blank lines": lambda text: f"\n\n{text}\n\n",
    "without the last line break": str.rstrip,
    "in gzip": lambda text: gzip.compress(text.encode()),
}


def case(name):
    return next((CASES / name).glob("input.*"))


@pytest.mark.parametrize("name", NAMES)
def test_the_way_of_saving_the_name_and_the_option_change_nothing(read, read_path, tmp_path, name):
    expected = read_path(case(name)).entities
    (tmp_path / "folder").mkdir()
    shutil.copy(case(name), tmp_path / "folder")
    assert read_path(tmp_path / "folder").entities == read_path(case(name), format=NAMES[name]).entities == expected
    for way, save in SAVED.items():
        assert read(save(case(name).read_text(encoding="utf-8")), "export").entities == expected, way


@pytest.mark.parametrize("name", ["cluener", "dataturks", "sagemaker-manifest"])
def test_predict_finds_the_texts_of_json_objects(read_path, name):
    with open_texts(str(case(name)), ReadOptions()) as texts:
        found = [item.text.replace(" ", "") for item in texts.items]
    assert found == ["".join(words) for words, _ in read_path(case(name)).entities]


@pytest.mark.parametrize("name", [known.names[0] for known in FORMATS if "docbin" not in known.names])
def test_a_wrong_format_is_refused_or_reads_the_same(read_path, name):
    for path in map(case, NAMES):
        try:
            found = read_path(path, format=name).entities
        except InputError:
            continue
        assert found == read_path(path).entities, path
