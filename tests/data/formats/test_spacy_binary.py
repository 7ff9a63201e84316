import pytest

from ner_trainer import InputError

pytestmark = pytest.mark.slow

WORDS = ["😀", "Bank", "of", "Tarn-on-Sea", " ", "shut"]
READ = [word for word in WORDS if word != " "]
ORG, LOC = (1, 4, "ORG"), (3, 4, "LOC")


@pytest.fixture
def docbin():
    from spacy.tokens import Doc, DocBin, Span
    from spacy.vocab import Vocab

    def of(*documents):
        """Each is its spans, by group."""
        saved = DocBin()
        for groups in documents:
            document = Doc(Vocab(), WORDS)
            for group, spans in groups.items():
                spans = [Span(document, *span) for span in spans]
                if group == "ents":
                    document.ents = spans
                else:
                    document.spans[group] = spans
            saved.add(document)
        return saved.to_bytes()

    return of


def test_ents_are_read_with_spacys_words_and_unlabelled_documents_left_out(read, docbin):
    found = read(docbin({"ents": [ORG]}, {}, {"ents": []}), "train.spacy")
    assert found.entities == [(READ, [ORG]), (READ, [])]
    assert found.repairs == {"documents that nobody has labelled left out": 1}


@pytest.mark.parametrize("ents", [{}, {"ents": [ORG]}])
def test_a_group_that_has_every_entity_is_read(read, read_path, docbin, tmp_path, ents):
    with pytest.raises(InputError, match=r"document 1: .* overlap"):
        read(docbin({"sc": [ORG, LOC], **ents}), "train.spacy")
    assert read_path(tmp_path, on_overlap="keep").entities == [(READ, [ORG, LOC])]


def test_documents_without_the_group_are_left_out(read, docbin):
    assert read(docbin({"sc": [ORG]}, {}, {"sc": []}), "a.spacy").entities == [(READ, [ORG]), (READ, [])]


def test_groups_that_differ_must_be_chosen(read, docbin):
    content = docbin({"ents": [ORG], "sc": [LOC]})
    with pytest.raises(InputError, match="--label_column_name ents,sc"):
        read(content, "a.spacy", on_overlap="keep")
    assert read(content, "a.spacy", label_column_name="sc").entities == [(READ, [LOC])]
    assert read(content, "a.spacy", label_column_name="ents,sc", on_overlap="keep").entities == [(READ, [ORG, LOC])]
    with pytest.raises(InputError, match='no spans under "cs"'):
        read(content, "a.spacy", label_column_name="cs")


def test_a_damaged_file_is_refused(read, docbin):
    with pytest.raises(InputError, match="no whole DocBin"):
        read(docbin({"ents": [ORG]})[:-9], "a.spacy")


def test_words_that_are_marked_as_missing_are_unknown(read):
    from spacy.tokens import Doc, DocBin, Span
    from spacy.vocab import Vocab

    document = Doc(Vocab(), WORDS)
    document.set_ents([Span(document, *ORG)], outside=[document[:1]], default="missing")
    found = read(DocBin(docs=[document]).to_bytes(), "a.spacy")
    assert (found.entities, found.sentences[0].unlabelled) == ([(READ, [ORG])], [(4, 5)])
