"""Lists of terms are read as people save them, and matched on word edges."""

import datetime
import json
import pickle
import sys
import unicodedata

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ner_trainer import InputError
from ner_trainer.data import terms as terms_module
from ner_trainer.data.spans import Span, outermost
from ner_trainer.data.terms import Term, Terms

TEXT = "Zoë Müller left Besançon, Doubs."
EXPECTED = [("Zoë Müller", "PER"), ("Besançon, Doubs", "LOC")]


@pytest.fixture
def read(tmp_path):
    """A function from the contents of lists to their terms."""

    def read(*contents, label_map=None, encoding="utf-8"):
        paths = [tmp_path / f"list{number}.csv" for number in range(1, len(contents) + 1)]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content.encode(encoding))
        return Terms.read(list(map(str, paths)), label_map)

    return read


def names(*listed):
    return Terms(Term(name, "X", "list", 1) for name in listed)


def found(terms, text):
    return [(text[start:end], entity_type) for start, end, entity_type in terms.find(text)]


def json_lines(*patterns):
    return "".join(json.dumps({"label": label, "pattern": pattern}) + "\n" for label, pattern in patterns)


@pytest.mark.floors
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize(
    "content",
    [
        'name,type\nZoë Müller,PER\n"Besançon, Doubs",LOC\n',
        'Zoë Müller,PER\n"Besançon, Doubs",LOC',
        "Zoë Müller;PER\r\nBesançon, Doubs;LOC\r\n",
        "Zoë Müller\tPER\t1\nBesançon, Doubs\tLOC\t2\n",
        "Entity Type;id;Term;note\nPER;1;Zoë Müller\n;;;\n\nLOC;2;Besançon, Doubs;a town\nLOC;3;;\n",
        '\n entity , label \n Zoë  Müller , PER \n "Besançon, Doubs" , LOC ,,\n',
        "Our names\nwho;category\nZoë Müller;PER\nwho;category\nBesançon, Doubs;LOC\n",
        "regex\tlabel\nZo. M\\w+\tPER\n\\w+, Doubs\tLOC\n",
        "name;pattern;type\nZoë Müller;;PER\ntowns;\\w+, Doubs;LOC\n",
    ],
)
def test_a_table_is_read_however_it_was_saved(read, content, encoding):
    terms = read(content, encoding=encoding)
    assert (found(terms, TEXT), terms.types, len(terms)) == (EXPECTED, {"PER", "LOC"}, 2)


def test_every_sheet_of_a_workbook_is_read_and_named_in_errors(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Type", "Name"], ["PER", "Zoë Müller"], [], ["CODE", 1999]):
        book.active.append(row)
    book.create_sheet("Empty")
    book.create_sheet("Places").append(["Besançon, Doubs", "LOC"])
    book.save(path := tmp_path / "list.xlsx")
    assert found(Terms.read([str(path)]), f"{TEXT} 1999") == [*EXPECTED, ("1999", "CODE")]
    book["Places"].append(["Paris"])
    book.save(path)
    with pytest.raises(InputError, match=r"list.xlsx, sheet Places, line 2: .Paris. has no type"):
        Terms.read([str(path)])


def test_a_name_that_excel_made_a_date_of_is_refused(tmp_path):
    book = openpyxl.Workbook()
    book.active.append([datetime.date(2020, 9, 2), "GENE"])
    book.save(path := tmp_path / "genes.xlsx")
    with pytest.raises(InputError, match=r"line 1: the workbook holds .* as a date"):
        Terms.read([str(path)])


@pytest.mark.parametrize("first", ["Algebra,CLASS", "Word,PRODUCT"])
def test_a_first_term_that_resembles_a_header_is_kept(read, first):
    assert len(read(f"{first}\nParis,LOC\n")) == 2


def test_spacy_patterns_keep_their_rules_of_case(read):
    terms = read(
        json_lines(
            ("ORG", "C++ Inc."),
            ("GPE", [{"LOWER": "san"}, {"lower": "francisco"}]),
            ("CMD", [{"ORTH": "git"}, {"TEXT": "-"}, {"LOWER": "log"}]),
        )
    )
    assert found(terms, "C++ Inc. of SAN Francisco ran Git-log and git-LOG") == [
        ("C++ Inc.", "ORG"),
        ("SAN Francisco", "GPE"),
        ("git-LOG", "CMD"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "lists no terms"),
        ("name,type\n\n", "lists no terms"),
        ("Ada\nParis\nSmith, John\n", "line 1: the list has one column.*Add a column of types"),
        ("Ada,PER\nParis,\n", "line 2: .Paris. has no type"),
        ("Ada,PER\nSmith, John,PER\n", "line 2: 3 cells under 2 columns.*Put quotes"),
        ("pattern,type,note\n\\d{1,3},NUM\n", "line 2: .3}. is not a type"),
        ("Ada,B-PER\n", "line 1: .B-PER. is not a type"),
        ("Ada,1\nParis,2\n", "line 1: .1. is not a type"),
        ("Ada,PER\nBo,PER\nEve,Per\n", "line 3: the type .Per. is spelt .PER. in .*line 1"),
        ("Ada,PER\n-,PER\n", "line 2: .-. has no letter"),
        ("PER,Ada\nPER,Eve\nLOC,Paris\n", "line 1: the second column does not seem to hold types"),
        ("Smith, John,PER\nDoe, Jane,PER\n", "line 1: the second column does not seem to hold types"),
        ("".join(f"name {n},D{n}\n" for n in range(30)), "line 1: the second column does not seem to hold types"),
        ("Begriff,Art\nAda,PER\n", "line 1: .* may be a header or a term"),
        ("name,description\nAda,a writer\n", "line 1: .* may be a header or a term"),
        ("Ada,PER\nrs\\d+,SNP\n", "line 2: .* may be a name or a regular expression"),
        ("pattern,type\na+,A\n(rs,SNP\n", r"line 3: .\(rs. is not a valid regular expression \(missing \)"),
        ("pattern,type\n\\d*,NUM\n", "line 2: .* matches the empty string"),
        ("pattern,type\n\\b,NUM\n", "line 2: .* matches the empty string"),
        ("Ada,PER\nAda,LOC\n", "leaves nothing to match"),
        (json_lines(("A", "a"), ("B", [{"IS_DIGIT": True}])), "line 2: the token .*IS_DIGIT.* needs spaCy's matcher"),
        (json_lines(("A", [{"LOWER": "a", "OP": "+"}])), "line 1: the token"),
        (json_lines(("A", [{"TEXT": {"REGEX": "a"}}])), "line 1: the token"),
        (json_lines((None, "a")), "line 1: .a. has no type"),
        (json_lines(("A", [])), "line 1: there is no pattern"),
        ("PER,ORG\nAda,Acme Ltd.\nEve,Marlin\n", "line 1: .* seems to head a column for each type"),
        (json_lines(("A", "a")) + '{"label": \n', "line 2: invalid JSON"),
    ],
)
def test_a_faulty_list_is_refused_with_its_place(read, content, message):
    with pytest.raises(InputError, match=f"list1.csv,? {message}"):
        read(content)


def test_a_path_that_is_no_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="is a folder"):
        Terms.read([str(tmp_path)])
    with pytest.raises(InputError, match=r"absent\.csv is no file"):
        Terms.read([str(tmp_path / "absent.csv")])


def test_a_missing_package_is_named(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "ahocorasick", None)
    with pytest.raises(InputError, match="pip install pyahocorasick"):
        read("Ada,PER")


@pytest.mark.floors
@pytest.mark.parametrize(
    ("name", "text", "matches"),
    [
        ("Ada", "Ada Ada, Adam Nevada Ada_1 Ada2 (Ada)", ["Ada"] * 3),
        ("Ada", "Ada's and Ada’s Ada-like", ["Ada"] * 3),
        ("Don", "Don't", []),
        ("Brien", "O'Brien", []),
        ("Europe", "l'Europe", ["Europe"]),
        ("C++", "C++, C and ObjC++", ["C++"]),
        ("C", "C++ C# C&A C.", ["C"]),
        ("U.S.", "the U.S. and U. S. in U.S.S", ["U.S.", "U. S.", "U.S."]),
        ("type 2", "type 2.5, type 2.", ["type 2"]),
        ("New York", "New\r\n  York, New\xa0York, NewYork", ["New\r\n  York", "New\xa0York"]),
        ("Ehlers-Danlos", "Ehlers - Danlos, Ehlers–Danlos", ["Ehlers - Danlos", "Ehlers–Danlos"]),
        ("Crohn ' s disease", "Crohn’s disease", ["Crohn’s disease"]),
        ("Hamburg", "Ham\xadburg Hamburg\xader \u200eHamburg\u200e", ["Ham\xadburg", "Hamburg"]),
        ("東京", "私は東京に住む", ["東京"]),
        ("iPhone", "新iPhone手机", ["iPhone"]),
        ("กรุงเทพ", "ไปกรุงเทพวันนี้", ["กรุงเทพ"]),
        ("राम", "रामायण राम", ["राम"]),
        ("Zoe", "Zoe\u0308", []),
        ("US", "us Us US", ["US"]),
        ("Bill", "bill Bill", ["Bill"]),
        ("aspirin", "Aspirin, ASPIRIN", ["Aspirin", "ASPIRIN"]),
        ("Wilson disease", "Wilson Disease, wilson disease", ["Wilson Disease"]),
        ("izmir", "ßß İzmir \ud800😀 izmir", ["İzmir", "izmir"]),
        ("Ada", "", []),
    ],
)
def test_a_name_matches_whole_words(name, text, matches):
    assert [match for match, _ in found(names(name), text)] == matches


@pytest.mark.parametrize("listed", ["NFC", "NFD"])
@pytest.mark.parametrize("written", ["NFC", "NFD"])
@pytest.mark.parametrize("name", ["Zoë Ångström", "서울", "ガンダム"])
def test_accents_match_in_either_normal_form(name, listed, written):
    text = unicodedata.normalize(written, f"é {name}!")
    assert found(names(unicodedata.normalize(listed, name)), text) == [(unicodedata.normalize(written, name), "X")]


@given(st.sets(st.text("abc", min_size=1, max_size=4), min_size=1), st.text("abc", max_size=30))
def test_the_longest_matches_are_those_of_a_plain_search(listed, letters):
    starts = range(len(letters))
    every = [
        Span(2 * at, 2 * (at + len(name)) - 1, "X") for name in listed for at in starts if letters.startswith(name, at)
    ]
    assert names(*map(" ".join, listed)).find(" ".join(letters)) == outermost(every)


@given(st.text(min_size=1), st.text())
def test_any_name_is_found_in_itself_whatever_comes_before(name, before):
    name, before = f"x {name} x", before.replace("x", "").replace("X", "")
    assert names(name).find(f"{before} {name}") == [Span(len(before) + 1, len(before) + 1 + len(name), "X")]


def test_a_name_under_two_types_is_not_matched_and_hides_those_inside_it(read, caplog):
    terms = read("New York,LOC\nYork,LOC\nYork,LOC\n", "New  York,ORG\nNew York,LOC\n")
    assert (found(terms, "New York or York"), terms.types, len(terms)) == ([("York", "LOC")], {"LOC"}, 1)
    assert "1 name with more than one type" in caplog.text
    assert "list2.csv, line 1" in caplog.text


def test_the_name_with_the_right_case_wins(read):
    assert found(read("apple,FRUIT\nApple,ORG\n"), "Apple apple") == [("Apple", "ORG"), ("apple", "FRUIT")]


def test_types_are_mapped_before_they_are_compared(read):
    terms = read("Ada,PERSON\nAda,PER\nAda Prize,MISC\nAda Street,O\n", label_map="PERSON=PER,MISC=O")
    assert (terms.find("Ada, Ada Prize, Ada Street"), terms.types, len(terms)) == ([Span(0, 3, "PER")], {"PER"}, 1)


@pytest.mark.parametrize(
    ("pattern", "text", "matches"),
    [
        (r"\d{3}", "123 1234 a123 1.123 第123号", ["123", "123"]),
        ("mg|mg/kg|mgs", "mgs MG", ["mgs"]),
        (r"(?i)rs\d+", "RS12 rs3", ["RS12", "rs3"]),
        (r"(?x) rs \d+  # a variant", "rs3", ["rs3"]),
        (r"\s\d+\s", "a 12 b", ["12"]),
        (r"(\w)\1", "aa ab", ["aa"]),
        (r"^\d+", "1 2\n3", ["1", "3"]),
    ],
)
def test_a_pattern_matches_whole_words(read, pattern, text, matches):
    assert [match for match, _ in found(read(f"pattern\ttype\n{pattern}\tX\n"), text)] == matches


def test_words_that_patterns_of_two_types_match_are_left_out_unless_a_name_settles_it(read, caplog):
    terms = read("pattern,type\n\\d+,NUM\n\\d{4},YEAR\n", "1984,BOOK\n")
    assert found(terms, "12 1999 2000 1984") == [("12", "NUM"), ("1984", "BOOK")]
    assert caplog.text.count("line 3: the pattern") == 1


@pytest.mark.floors
def test_a_slow_pattern_is_stopped_and_named(read, monkeypatch):
    terms = read("pattern,type\nrs\\d+,SNP\n(a|aa)+b,SLOW\n")
    monkeypatch.setattr(terms_module, "PATTERN_SECONDS", 0.2)
    with pytest.raises(InputError, match=r"list1.csv, line 3: the pattern .\(a\|aa\)\+b. is too slow"):
        terms.find("a" * 200 + " b")


@pytest.mark.floors
def test_terms_go_to_another_process_whole(read):
    terms = pickle.loads(pickle.dumps(read("Ada,PER\n", "pattern,type\n\\d+,NUM\n")))
    assert found(terms, "Ada 12") == [("Ada", "PER"), ("12", "NUM")]
