"""Several columns of tags: layers of nested entities, or annotations that must agree."""

import json
import re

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


@pytest.mark.parametrize(
    "content",
    [
        GERMEVAL,
        GERMEVAL.replace("\t[2009-10-17]\t", " [2009-10-17]").replace("\n", "\r\n").encode("utf-16"),
        block(WORDS, OUTER, "_ _ _ B-LOC _ _"),
        block(NUMBERS, WORDS, OUTER, "- - - B-LOC - -"),
        "# global.columns = ID FORM NE:OUTER NE:INNER\n" + block(NUMBERS, WORDS, OUTER, "* * * B-LOC * *"),
        LITBANK,
        LITBANK.replace("\t", " "),
        "word\touter\tinner\n" + block(WORDS, OUTER, INNER.replace("O ", "_ ")),
        json.dumps({"tokens": WORDS, "nested_ner_tags": INNER.split(), "ner_tags": OUTER.split()}),
    ],
    ids=[
        "germeval",
        "germeval from windows",
        "underscores",
        "dashes",
        "conllu plus",
        "litbank",
        "litbank with spaces",
        "named",
        "json",
    ],
)
def test_layers_follow_the_policy_on_overlaps(read, content):
    assert read(content, "a.tsv", on_overlap="keep").entities == [(WORDS, BOTH)]
    assert str(read(content, "a.tsv", on_overlap="longest")) == "The [Bank of Tarn](ORG) hired [Ada](PER)"
    assert str(read(content, "a.tsv", label_map="ORG=O")) == "The Bank of [Tarn](LOC) hired [Ada](PER)"
    with pytest.raises(InputError, match=r'"Bank of Tarn" \(ORG\) and "Tarn" \(LOC\) overlap'):
        read(content, "a.tsv")


def test_a_layer_may_be_empty_throughout_the_first_rows(read):
    flat, deep = block(WORDS, OUTER, NOTHING, NOTHING), block(WORDS, OUTER, INNER, "O B-FAC O O O O")
    for first in (flat, block(WORDS, OUTER, INNER, NOTHING)):
        assert read(first * 400 + deep, on_overlap="keep").entities[-1][1] == [BOTH[0], (1, 2, "FAC"), *BOTH[1:]]
    with pytest.raises(InputError, match="line 2801: columns 2 and 3 and 4 hold different labels"):
        read(flat * 400 + block(WORDS, OUTER, OUTER, NOTHING), on_overlap="keep")


def test_a_padded_column_that_shows_its_tags_late_gets_a_warning(read):
    content = block(WORDS, OUTER, "_ _ _ _ _ _") * 400 + block(WORDS, OUTER, "_ _ _ B-LOC _ _")
    assert read(content).warnings == {"tags in a column that is not read": 1}
    assert read(content, label_column_name="2,3", on_overlap="keep").entities[-1][1] == BOTH


def test_one_option_reads_files_of_different_widths(read_path, tmp_path):
    for number, layers in enumerate([[OUTER], [OUTER, "O B-ORG O O O O"], [OUTER, NOTHING, INNER]]):
        (tmp_path / f"{number}.tsv").write_text(block(WORDS, *layers, end="\t"))
    with pytest.raises(InputError, match="--label_column_name 2-"):
        read_path(tmp_path, on_overlap="keep")
    found = read_path(tmp_path, on_overlap="keep", label_column_name="2-").entities
    assert [len(spans) for _, spans in found] == [2, 3, 3]


def test_the_first_rows_may_end_inside_an_entity(read):
    content = LITBANK + "Rain\tO\tO\tO\tO\n\n" * 995 + LITBANK
    assert read(content, on_overlap="keep").entities[-1] == (WORDS, BOTH)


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
        block(WORDS, OUTER, OUTER),
    ],
    ids=["chunks", "predictions", "a copy"],
)
def test_chunks_predictions_and_copies_are_not_layers(read, content):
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
        read(GERMEVAL + GERMEVAL.replace("B-LOC", "B-"), on_overlap="keep")
