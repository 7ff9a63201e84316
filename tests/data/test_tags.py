import pytest

from ner_trainer.data.spans import labels_for, parse_tag, to_iob2, to_spans

ENTITIES = [(1, 2, "LOC"), (2, 4, "LOC"), (5, 8, "creative-work")]
IOB2 = "O B-LOC B-LOC I-LOC O B-creative-work I-creative-work I-creative-work"


@pytest.mark.parametrize(
    "tags",
    [
        IOB2,
        "O I-LOC B-LOC I-LOC O I-creative-work I-creative-work I-creative-work",
        "O S-LOC B-LOC E-LOC O B-creative-work I-creative-work E-creative-work",
    ],
)
def test_every_scheme_reads_to_the_same_entities(tags):
    assert to_spans(tags.split()) == ENTITIES
    assert to_iob2(to_spans(tags.split()), 8) == IOB2.split()


@pytest.mark.parametrize("tag", ["LABEL_0", "3", "", "B-", "_", "nan"])
def test_a_placeholder_is_not_a_bare_type(tag):
    with pytest.raises(ValueError, match="not a tag"):
        parse_tag(tag)


def test_labels_are_sorted_and_complete():
    assert labels_for(["PER", "LOC"]) == ["B-LOC", "B-PER", "I-LOC", "I-PER", "O"]
