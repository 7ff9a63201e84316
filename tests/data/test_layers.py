"""Several columns of tags: layers of nested entities, or annotations to choose from."""

import json
import re
from functools import partial

import pytest
from datasets import ClassLabel, Dataset, Features, List, Value

from ner_trainer import InputError, read_corpus

WORDS = ["The", "Bank", "of", "Tarn", "hired", "Ada"]
OUTER, INNER, NOTHING = "O B-ORG I-ORG I-ORG O B-PER", "O O O B-LOC O O", "O O O O O O"
BOTH = [(1, 4, "ORG"), (3, 4, "LOC"), (5, 6, "PER")]
NUMBERS = "1 2 3 4 5 6"


def block(*columns, end=""):
    rows = zip(*(column.split() if isinstance(column, str) else column for column in columns), strict=True)
    return "".join("\t".join(row) + end + "\n" for row in rows) + "\n"


GERMEVAL = "#\thttp://example.org/Tarn\t[2009-10-17]\t\n" + block(NUMBERS, WORDS, OUTER, INNER)
LITBANK = block(WORDS, "O O O B-LOC O B-PER", "O B-ORG I-ORG I-ORG O O", NOTHING, NOTHING, end="\t")


UNNAMED = {
    "germeval": (GERMEVAL, "3-"),
    "germeval from windows": (
        GERMEVAL.replace("\t[2009-10-17]\t", " [2009-10-17]").replace("\n", "\r\n").encode("utf-16"),
        "3-",
    ),
    "underscores": (block(WORDS, OUTER, "_ _ _ B-LOC _ _"), "2-"),
    "dashes": (block(NUMBERS, WORDS, OUTER, "- - - B-LOC - -"), "3-"),
    "litbank": (LITBANK, "2-"),
    "litbank with spaces": (LITBANK.replace("\t", " "), "2-"),
}
NAMED = {
    "conllu plus": "# global.columns = ID FORM NE:OUTER NE:INNER\n" + block(NUMBERS, WORDS, OUTER, "* * * B-LOC * *"),
    "a header": "word\touter\tinner\n" + block(WORDS, OUTER, INNER.replace("O ", "_ ")),
    "json": json.dumps({"tokens": WORDS, "nested_ner_tags": INNER.split(), "ner_tags": OUTER.split()}),
}


@pytest.mark.parametrize("name", [*UNNAMED, *NAMED])
def test_layers_follow_the_policy_on_overlaps(read, name):
    content, columns = UNNAMED.get(name) or (NAMED[name], None)
    layers = partial(read, content, "a.tsv", label_column_name=columns)
    assert layers(on_overlap="keep").entities == [(WORDS, BOTH)]
    assert str(layers(on_overlap="longest")) == "The [Bank of Tarn](ORG) hired [Ada](PER)"
    assert str(layers(label_map="ORG=O")) == "The Bank of [Tarn](LOC) hired [Ada](PER)"
    with pytest.raises(InputError, match=r'"Bank of Tarn" \(ORG\) and "Tarn" \(LOC\) overlap'):
        layers()


@pytest.mark.parametrize("name", UNNAMED)
def test_columns_without_names_are_refused_with_the_option_that_reads_them_as_layers(read, name):
    content, columns = UNNAMED[name]
    with pytest.raises(InputError, match=rf"layers of nested entities, pass --label_column_name {columns}\.$"):
        read(content, "a.tsv", on_overlap="keep")


@pytest.mark.parametrize("unused", [NOTHING, "_ _ _ _ _ _"])
def test_a_column_that_shows_its_first_entity_late_is_refused_there(read, unused):
    content = block(WORDS, OUTER, unused) * 400 + block(WORDS, OUTER, "B-LOC" + unused[1:])
    with pytest.raises(InputError, match="line 2801: columns 2 and 3 hold labels"):
        read(content, on_overlap="keep")
    assert read(content, label_column_name="2-").entities[-1][1] == [(0, 1, "LOC"), BOTH[0], BOTH[2]]


def test_one_option_reads_files_of_different_widths(read_path, tmp_path):
    for number, layers in enumerate([[OUTER], [OUTER, "O B-ORG O O O O"], [OUTER, NOTHING, INNER]]):
        (tmp_path / f"{number}.tsv").write_text(block(WORDS, *layers, end="\t"))
    with pytest.raises(InputError, match="--label_column_name 2-"):
        read_path(tmp_path, on_overlap="keep")
    found = read_path(tmp_path, on_overlap="keep", label_column_name="2-").entities
    assert [len(spans) for _, spans in found] == [2, 3, 3]


@pytest.mark.parametrize(
    "other",
    ["O O O B-LOC O B-PER", "O B-ORG O O O O", "O B-BANK I-BANK I-BANK O B-CLERK", "B-MISC O O O O O"],
    ids=["a repeat", "one other edge", "finer types", "apart"],
)
def test_columns_that_may_be_a_second_annotation_are_layers_only_when_listed(read, other):
    with pytest.raises(InputError, match=r"Choose one with --label_column_name, .* --label_column_name 2-\.$"):
        read(block(WORDS, OUTER, other), on_overlap="keep")
    each = [read(block(WORDS, OUTER, other), label_column_name=column).entities[0][1] for column in "23"]
    [(_, both)] = read(block(WORDS, OUTER, other), on_overlap="keep", label_column_name="2, 3").entities
    assert sorted(both) == sorted({*each[0], *each[1]})


@pytest.mark.parametrize(
    "content",
    [
        block(WORDS, "B-NP I-NP B-PP B-NP B-VP B-NP", OUTER),
        "word\tgold\tpred\n" + block(WORDS, OUTER, INNER),
        block(WORDS, OUTER, NOTHING),
    ],
    ids=["chunks", "predictions", "all O"],
)
def test_chunks_predictions_and_unused_columns_are_not_layers(read, content):
    assert read(content, on_overlap="keep").entities == [(WORDS, [BOTH[0], BOTH[2]])]


def test_named_columns_are_listed_by_name(read):
    table = "word\tann\tbob\n" + block(WORDS, OUTER, INNER)
    with pytest.raises(InputError, match="--label_column_name ann,bob"):
        read(table, on_overlap="keep")
    spans = json.dumps({"text": " ".join(WORDS), "ann": [[4, 16, "ORG"], [23, 26, "PER"]], "bob": [[12, 16, "LOC"]]})
    for content in (table, spans):
        assert read(content, on_overlap="keep", label_column_name="ann,bob").entities == [(WORDS, BOTH)]
        with pytest.raises(InputError, match='"ann,rob"'):
            read(content, label_column_name="ann,rob")


@pytest.mark.floors
def test_numbered_layers_have_their_own_names():
    tags = List(ClassLabel(names=["O", "B-ORG", "I-ORG", "B-LOC"]))
    features = Features({"tokens": List(Value("string")), "ner_tags": tags, "nested_ner_tags": tags})
    rows = {"tokens": [["FC", "Tarn"]], "ner_tags": [[1, 2]], "nested_ner_tags": [[0, 3]]}
    [spans] = read_corpus(Dataset.from_dict(rows, features), on_overlap="keep")["spans"]
    assert [span["type"] for span in spans] == ["ORG", "LOC"]


def test_a_fault_in_a_layer_names_its_line(read):
    with pytest.raises(InputError, match=re.escape('line 13: "B-" is not a tag')):
        read(GERMEVAL + GERMEVAL.replace("B-LOC", "B-"), on_overlap="keep", label_column_name="3-")
