"""What is particular to each format."""

import json
import re
import sys

import pytest

from ner_trainer import InputError
from tests.data.test_properties import json_lines

TEXT = "Bank of Tarn shut"
NESTED = [(TEXT.split(), [(0, 3, "ORG"), (2, 3, "LOC")])]
NAMED_ENTITY = "#T_SP=de.tudarmstadt.ukp.dkpro.core.api.ner.type.NamedEntity|identifier|value"
POS = "#T_SP=de.tudarmstadt.ukp.dkpro.core.api.lexmorph.type.pos.POS|PosValue"


def tabbed(*rows):
    return "".join((row if row.startswith("#") else row.replace(" ", "\t")) + "\n" for row in rows)


def webanno(*rows, layers=(NAMED_ENTITY,)):
    return tabbed("#FORMAT=WebAnno TSV 3.3", *layers, "", "", "#Text=...", *rows)


def conllu(*rows):
    """Each row is an id, a word and MISC."""
    return tabbed(*(row if row[:1] in "#" else "{} {} _ X _ _ 0 dep _ {}".format(*row.split()) for row in rows))


def job(*spans):
    entities = [{"startOffset": start, "endOffset": end, "label": name} for start, end, name in spans]
    return {"annotations": {"entities": entities, "labels": []}}


def point(first, last, *types):
    return {"label": types, "points": [{"start": first, "end": last, "text": TEXT[first : last + 1]}]}


PUBTATOR = "7|t|Bank of\n7|a|Tarn shut\n7\t0\t12\tBank of Tarn\tORG\tD1|D2\ta|b\n7\t8\t12\tTarn\tLOC\n7\tCID\tD1\tD2\n"


@pytest.mark.parametrize(
    "content",
    [
        webanno(
            "1-1 0-4 Bank *[1] ORG[1]",
            "1-2 5-7 of *[1] ORG[1]",
            "1-3 8-12 Tarn *[1]|*[2] ORG[1]|LOC[2]",
            "1-4 13-17 shut _ _",
        ),
        PUBTATOR,
        json.dumps({"text": TEXT, "label": {"LOC": {"Tarn": [[8, 11]]}, "ORG": {"Bank of Tarn": [[0, 11]]}}}),
        json.dumps({"content": TEXT, "annotation": [point(8, 11, "LOC"), point(0, 11, "ORG")]}),
        json.dumps({"source": TEXT, "job": job((0, 12, "ORG"), (8, 12, "LOC")), "job-metadata": {"entities": [{}]}}),
        json.dumps({"doc_key": "a", "sentences": [TEXT.split()], "ner": [[[0, 2, "ORG"], [2, 2, "LOC"]]]}),
        repr([(TEXT, {"entities": [(0, 12, "ORG"), (8, 12, "LOC")]})]),
        conllu("1 Bank NE=B-ORG", "2 of NE=I-ORG", "3 Tarn NE=I-ORG|nested_ne=B-LOC", "4 shut _"),
    ],
    ids=["webanno", "pubtator", "cluener", "dataturks", "sagemaker", "dygie", "tuples", "conllu"],
)
def test_nested_entities_are_kept_or_refused(read, content):
    assert read(content, on_overlap="keep").entities == NESTED
    assert str(read(content, on_overlap="longest")) == "[Bank of Tarn](ORG) shut"
    with pytest.raises(InputError, match=r"line \d+: .* overlap"):
        read(content)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (webanno(r"1-1 0-3 a\_b * X\_Y\|Z", r"1-2 4-5 \[ _ _", r"1-3 6-8 \-> _ _"), "[a_b](X_Y|Z) [ ->"),
        (
            webanno("1-1 0-8 😀Tarner _ _", "1-1.1 2-6 Tarn * LOC", "1-2 9-13 Bank _ _"),
            "😀 [Tarn](LOC) er Bank",
        ),
        (
            webanno("1-1 0-7 ex-Port _ _", "1-1.1 3-7 Port *[1] LOC[1]", "1-2 8-11 Elm *[1] LOC[1]"),
            "ex- [Port Elm](LOC)",
        ),
        (
            webanno("1-1 0-3 St. *[1] LOC[1]", "", "#Text=", "2-1 4-7 Elm *[1] LOC[1]", "", "3-1 8-9 a _ _"),
            "[St. Elm](LOC) / a",
        ),
        (webanno("1-1 0-3 Ada NNP * PER", "1-2 4-6 Bo NNP * PER", layers=[POS, NAMED_ENTITY]), "[Ada](PER) [Bo](PER)"),
        (webanno("1-1 0-3 Ada *", "1-2 4-8 left _", layers=["#T_SP=webanno.custom.Person|"]), "[Ada](Person) left"),
        (webanno("1-1 0-3 Ada", "", "1-2 4-8 left", layers=[]), "Ada left"),
        (
            conllu("# newdoc", "1-2 zum _", "1 zu _", "2 dem _", "2.1 geht NE=B-X", "3 # _", "4 Tarn a=b|NE=S-LOC"),
            "zu dem # [Tarn](LOC)",
        ),
        (conllu("1 in ner=O", "2-3 Dos ner=S-LOC", "2 De _", "3 os _", "4 e ner=O"), "in [De os](LOC) e"),
        (conllu("1 Ada NER=PERSON", "2 left NER=O"), "[Ada](PERSON) left"),
        (tabbed("# global.columns = ID FORM X:NP X:NE", "1 Ada B-NP B-PER", "2 left B-VP *"), "[Ada](PER) left"),
        (
            PUBTATOR.replace("7\t8\t12\tTarn\tLOC\n", "") + '8|t|a "b"\n8|a|\n8\t0\t4\ta  b\tX\n',
            '[Bank of Tarn](ORG) shut / [a " b](X) "',
        ),
        (
            json_lines(
                [
                    {"content": "Bo", "annotation": None},
                    {"content": TEXT, "annotation": [point(0, 3), point(8, 11, "LOC")]},
                ]
            ),
            "Bank of [Tarn](LOC) shut",
        ),
        (
            json_lines(
                [{"source": "Bo", "j-metadata": {"type": "groundtruth/text-span"}}, {"source": "Ada", "j": job()}]
            ),
            "Ada",
        ),
        (
            'import spacy\n# ours :)\nTRAIN_DATA = [\n  ("Ada (" \n "left", {"entities": [(0, 3, "PER")]}),  # one\n'
            "  ('''it's\nBo''', {'entities': []}),\n]\n",
            "[Ada](PER) ( left / it 's Bo",
        ),
        ("('Ada', {'entities': [(0, 3, 'PER')]})\n('Bo', {'entities': []})\n", "[Ada](PER) / Bo"),
        ('"""Ours."""\nKIND = "a"\ndata = [("Ada left", [(0, 3, "PER")]), ("Bo", [])]', "[Ada](PER) left / Bo"),
        (webanno("1-1 0-3 Ada * PER", "1-2 4-8 left _ _").replace("\n", "\r\r\n"), "[Ada](PER) left"),
        (webanno("1-1 0-4 CD19 * B-cell"), "[CD19](B-cell)"),
        ("7|t|CD19\n7|a|\n7\t0\t4\tCD19\tB-cell\n", "[CD19](B-cell)"),
        ('{"sentences": [["CD19"]], "ners": [[[0, 0, "B-cell"]]]}', "[CD19](B-cell)"),
        (
            json_lines(
                {"annotation_id": 1, "text": "CD", "label": [{"start": 0, "end": 2, "labels": [name]}]}
                for name in ("B-cell", "T-cell")
            ),
            "[CD](B-cell) / [CD](T-cell)",
        ),
        ('{"tokens": ["Ada", "points"], "ner_tags": ["B-PER", "O"], "annotation": null}', "[Ada](PER) points"),
        ('{"tokens": ["Ada"], "sentences": [["Ada"]], "ner": ["B-PER"]}', "[Ada](PER)"),
        ('// ours\n[["Ada", "B-PER"], ["]", "O"]]\n[["#", "O"]]\n', "[Ada](PER) ] / #"),
        ('[\n ["Ada", "B-PER"],\n ["left", "O"]\n]', "[Ada](PER) left"),
        ("sentences = [[('Ada', 'NNP', 'B-PER'), ('left', 'VBD', 'O')], []]", "[Ada](PER) left"),
    ],
)
def test_the_variants_of_each_format_are_read(read, content, expected):
    assert str(read(content)) == expected


TWO_LAYERS = webanno(
    "1-1 0-3 Ada * PER glad _ _", layers=[NAMED_ENTITY, "#T_SP=webanno.custom.Mood|kind|ROLE_a:b_c|webanno.custom.Lu"]
)
TWO_JOBS = json.dumps({"source": "Ada", "first": job((0, 3, "PER")), "second": job((0, 3, "glad"))})
TWO_KEYS = conllu("1 Ada ann=B-PER|bob=B-glad", "2 left ann=O|bob=O")


@pytest.mark.parametrize(
    ("content", "names"),
    [(TWO_LAYERS, ["NamedEntity", "Mood.kind"]), (TWO_JOBS, ["first", "second"]), (TWO_KEYS, ["ann", "bob"])],
)
def test_of_two_sets_of_labels_one_or_both_must_be_chosen(read, content, names):
    with pytest.raises(InputError, match=f"{names[0]}.* and .*{names[1]}.*Choose one with --label_column_name"):
        read(content, on_overlap="keep")
    assert read(content, label_column_name=names[1]).entities[0][1] == [(0, 1, "glad")]
    both = read(content, label_column_name=",".join(names), on_overlap="keep")
    assert both.entities[0][1] == [(0, 1, "PER"), (0, 1, "glad")]
    with pytest.raises(InputError, match='"nonesuch"'):
        read(content, label_column_name="nonesuch")


def test_spans_beside_entities_in_tuples_must_be_chosen(read):
    content = repr([(TEXT, {"entities": [(0, 12, "ORG")], "spans": {"sc": [(8, 12, "LOC")]}})])
    with pytest.raises(InputError, match="--label_column_name entities,sc"):
        read(content)
    assert str(read(content, label_column_name="entities")) == "[Bank of Tarn](ORG) shut"
    assert read(content, label_column_name="entities,sc", on_overlap="keep").entities == NESTED


def test_a_key_of_misc_may_come_late(read):
    flat = conllu(f"# {'long ' * 30_000}", "1 Ada NE=B-PER", "") * 8
    last = conllu("1 Bank NE=B-ORG", "2 of NE=I-ORG", "3 Tarn NE=I-ORG|NE_nested=B-LOC", "4 shut _")
    assert read(flat + last, on_overlap="keep").entities[-1:] == NESTED


def test_files_may_be_joined_with_their_byte_order_marks(read):
    for content in (PUBTATOR, webanno("1-1 0-3 Ada * PER"), conllu("# a", "1 Ada NE=B-PER"), "[('Ada', 'B-PER')]"):
        assert (
            read(f"\ufeff{content}\n" * 2, on_overlap="keep").entities == read(content, on_overlap="keep").entities * 2
        )


def test_the_copies_in_an_inception_project_are_not_joined(read_path, tmp_path):
    for name in ("annotation/a.txt/INITIAL_CAS", "annotation/a.txt/anna", "curation/a.txt/CURATION_USER"):
        (path := tmp_path / f"{name}.tsv").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(webanno("1-1 0-3 Ada _ _" if "INITIAL" in name else "1-1 0-3 Ada * PER"))
    with pytest.raises(InputError, match=r"label the same document.*/curation"):
        read_path(tmp_path)
    assert str(read_path(tmp_path / "curation")) == str(read_path(tmp_path / "annotation")) == "[Ada](PER)"


def test_documents_are_those_of_the_format(read):
    dygie = json.dumps({"sentences": [["a"], ["b"]], "ner": [[], [[1, 1, "X"]]]}) + "\n"
    for content in (
        dygie,
        conllu("# newdoc id = 1", "1 a NE=O", "", "1 b NE=B-X", ""),
        webanno("1-1 0-1 a _ _", "", "2-1 2-3 b * X", ""),
    ):
        assert [sentence.document for sentence in read(content * 2).sentences] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    "gold",
    [
        {"label": {"LOC": {"Tarn": [[8, 11]]}}},
        {"annotation": [point(8, 11, "LOC")]},
        {"job": job((8, 12, "LOC"))},
    ],
    ids=["cluener", "dataturks", "sagemaker"],
)
def test_the_labels_that_predict_passes_on_are_not_its_predictions(read, gold):
    content = json.dumps({**gold, "text": TEXT, "entities": [{"start": 0, "end": 4, "label": "ORG", "score": 0.5}]})
    assert str(read(content, role="predicted")) == "[Bank](ORG) of Tarn shut"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (webanno("1-1 0-3 Ada * *"), 'line 6: the entity at "Ada" has no type'),
        (webanno("1-1 0-3 Ada _ _", "1-2 4-8 left"), 'line 7: "1-2\\t4-8\\tleft" is not like'),
        (PUBTATOR.replace("8\t12", "7\t11"), 'line 4: the span 7 to 11 covers " Tar" but claims "Tarn"'),
        (PUBTATOR.replace("7\t8", "9\t8"), 'line 4: "9\\t8\\t12\\tTarn\\tLOC" is no title'),
        (conllu("1 Ada NE=B-PER", "2 Bo NE=B-"), 'line 2: "B-" is not a tag'),
        (conllu("1 Ada NE=B-PER") + "2\tBo\n", "line 2: 2 cells under 10 columns"),
        (conllu("1 a NE=B-ORG", "2 b NE=I-ORG|B-LOC"), 'line 2: "I-ORG|B-LOC" is several tags'),
        (conllu("1 a NE=B-ORG", "2 b NE=I-ORG|X=y|NE=S-LOC"), 'line 2: "I-ORG|S-LOC" is several tags'),
        (conllu("1 a NE=ORG_1", "2 b NE=ORG_1-LOC_2"), "CoNLL-U with numbered entities"),
        (tabbed("# global.columns = ID FORM PARSEME:NE", "1 a 1:ORG", "2 b 1;2:LOC"), "CoNLL-U with numbered entities"),
        (tabbed("1 Ada a X _ _ 0 dep B-PER c", "2 b b X _ _ 0 dep _ c", "3 c c X _ _ 0 dep O c"), 'line 2: "_" is not'),
        (webanno("1-1 0-3 Ada * PER", layers=[]), "line 5: 5 cells, of which the header declares 3"),
        (conllu("1 Ada _", "2 left _"), "CoNLL-U with no column of entity tags"),
        ('{"text": "Ada", "label": {"PER": {"Ada": [[0]]}}}', "line 1: [0] is not [first, last]"),
        ('{"sentences": [["a"], ["b"]], "ner": [[], [[0, 0, "X"]]]}', 'is no span of "b", words 1 to 1'),
        ('{"sentences": [["a"], ["b"]], "ner": [[]]}', 'the 2 sentences have 1 lists under "ner"'),
        (
            json.dumps({"source-ref": "s3://b/a.txt", "job": job()}),
            'line 1: the text is not here, but in "s3://b/a.txt"',
        ),
        ("[('a', {'entities': []}),\n('b', {'entities': []}", "line 2: a bracket is never closed"),
        ("A = [('a', {'entities': []})]\nB = [('b', {'entities': []})]", 'line 2: "B = [('),
        ("[[('a', 'O')],\n[('b', 'O'), ('c',)]]", "line 2: ('c',) is not [word, tag]"),
    ],
)
def test_faults_name_their_line_and_cause(read, content, message):
    with pytest.raises(InputError, match=re.escape(message)) as refusal:
        read(content)
    assert "--task pairs" not in str(refusal.value)


def test_python_is_never_run(read, tmp_path):
    content = f"[('a', {{'entities': []}}),\n('b', {{'entities': open({str(tmp_path / 'ran')!r}, 'w')}})]"
    with pytest.raises(InputError, match=r"line 2: .* code is never run"):
        read(content)
    assert not (tmp_path / "ran").exists()


def test_a_python_file_is_data_only_in_a_folder_with_no_other(read_path, tmp_path):
    (tmp_path / "data.py").write_text("DATA = [('Ada', {'entities': [(0, 3, 'PER')]})]\n")
    (tmp_path / "run.py").write_text("print('hello')\n")
    assert str(read_path(tmp_path)) == "[Ada](PER)"
    (tmp_path / "data.conll").write_text("Bo B-PER\nleft O\n")
    assert str(read_path(tmp_path)) == "[Bo](PER) left"


def test_the_splits_of_ncbis_corpus_are_not_joined(read_path, tmp_path):
    for split in ("train", "develop"):
        (tmp_path / f"NCBI{split}set_corpus.txt").write_text(PUBTATOR)
    with pytest.raises(InputError, match="different splits"):
        read_path(tmp_path, on_overlap="keep")


def test_without_spacy_its_files_are_refused_with_the_fix(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "spacy.tokens", None)
    with pytest.raises(InputError, match="pip install spacy"):
        read(b"x\x9c", "train.spacy")
