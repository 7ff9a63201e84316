"""CoNLL, CSV, TSV and workbooks, as people save them."""

import datetime
import io
import re

import openpyxl
import pytest

from ner_trainer import InputError

RIGHT = "[Ada Quill](PER) left [Oslo](LOC) / [NA](ORG) grew"
ROWS = "Ada Quill left Oslo,B-PER I-PER O B-LOC\nNA grew,B-ORG O\n"
WORDS = "Ada B-PER\nQuill I-PER\nleft O\nOslo B-LOC\n\nNA B-ORG\ngrew O\n"


def word_rows(pattern, between=""):
    """`pattern` takes s, the sentence's number; i, the word's in it; n, the word's in the file; word and tag."""
    blocks = [[line.split() for line in block.splitlines()] for block in WORDS.split("\n\n")]
    return between.join(
        "".join(pattern.format(s=s, i=i, n=4 * s + i, word=word, tag=tag) + "\n" for i, (word, tag) in enumerate(block))
        for s, block in enumerate(blocks)
    )


SAME = {
    "title rows": "Export, 2024\nby,Ada\n\n Text ,NER Tags\n" + ROWS,
    "a line for Excel": "sep=;\ntext;labels\n" + ROWS.replace(",", ";"),
    "unknown names": "Satz,Etiketten\n" + ROWS,
    "an unknown name for the tags": "text,gold\n" + ROWS,
    "a repeated header": "text,labels\n" + ROWS.replace("\nNA", "\ntext,labels\nNA"),
    "tags first": "B-PER I-PER O B-LOC|Ada Quill left Oslo\nB-ORG O|NA grew",
    "ids and no header": "s1,Ada Quill left Oslo,B-PER I-PER O B-LOC\ns2,NA grew,B-ORG O",
    "a class beside the tags": "text,label,tags\nAda Quill left Oslo,news,B-PER I-PER O B-LOC\nNA grew,ad,B-ORG O",
    "spaces around quotes": 'text,labels\n"Ada Quill left Oslo" , "B-PER I-PER O B-LOC"\n"NA grew" ,B-ORG O',
    "commas between tags": 'text,labels\nAda Quill left Oslo,"B-PER,I-PER,O,B-LOC"\nNA grew,"[B-ORG, O]"',
    "a line break in a cell": "text,labels\n" + ROWS.replace("Ada Quill left Oslo", '"Ada Quill\n\nleft Oslo"'),
    "no-break spaces between words": "text,labels\n" + ROWS.replace("Ada Q", "Ada\u00a0Q"),
    "NumPy's lists": "tokens,tags\n\"['Ada' 'Quill'\n 'left' 'Oslo']\",['B-PER' 'I-PER' 'O' 'B-LOC']\n"
    "['NA' 'grew'],['B-ORG' 'O']",
    "a code fence": f"```csv\ntext,labels\n{ROWS}```\n",
    "words with blank rows": "token,label\n" + word_rows("{word},{tag}", ",\n"),
    "words with no header": word_rows("{word},{tag}", "\n"),
    "words with an index and ids": ",sentence_id,words,labels\n" + word_rows("{n},{s},{word},{tag}", "\n"),
    "words with ids under another name": "tweet,word,tag\n" + word_rows("t{s},{word},{tag}"),
    "words with ids and no header": word_rows("{s}\t{word}\t{tag}"),
    "words that are counted": "id,word,tag\n" + word_rows("{i},{word},{tag}"),
    "words with ids that look like tags": "sentence_id,word,tag\n" + word_rows("s_{s},{word},{tag}"),
    "words with their ids last": "word,tag,tweet\n" + word_rows("{word},{tag},t{s}"),
    "CoNLL with remarks": word_rows("{word}\t{tag}\t-", "\n").replace("grew\tO\t-", "grew\tO\tB-OTH"),
    "CoNLL with a header": "word tag\n" + WORDS,
    "CoNLL with a title": "Exported sentences of the year\n\nword\ttag\n" + WORDS.replace(" ", "\t"),
    "CoNLL with the tag first": word_rows("{tag}\t{word}", "\n"),
    "CoNLL with chunks last": word_rows("{word} {tag} B-NP", "\n"),
    "CoNLL with an empty column": word_rows("{word}\t\t{tag}\tO", "\n"),
    "CoNLL aligned by spaces": word_rows("  {word:10}{tag}", "\n"),
    "CoNLL aligned by tabs": WORDS.replace(" ", "\t").replace("NA\t", "NA\t\t"),
    "CoNLL with tabs and spaces": WORDS.replace(" ", "\t", 2),
    "CoNLL with comments": "# Tags: O B-PER\n# one\n#id=1\n" + WORDS.replace("\nleft", "\n# a = b\nleft"),
    "CoNLL from csv.writer on Windows": WORDS.replace(" ", "\t").replace("\n", "\r\r\n"),
    "CoNLL joined to a file with a BOM": WORDS.replace("NA", "\ufeffNA"),
}


@pytest.mark.parametrize("name", SAME)
def test_every_way_of_saving_gives_the_same_sentences(read, name):
    assert str(read(SAME[name])) == RIGHT


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("New York B-LOC\nis O\nbig O\n", "[New_York](LOC) is big"),
        ("text,labels\nPay 5\u00a0000 now,O B-SUM O\n", "Pay [5\u00a0000](SUM) now"),
        ("Oslo ; then,B-LOC O O\n", "[Oslo](LOC) ; then"),
        ('"Oslo , then"|B-LOC O O\n"It grew"|O O\n', "[Oslo](LOC) , then / It grew"),
        ("text,labels\nOslo , then,B-LOC O O\nIt grew,O O\n", "[Oslo](LOC) , then / It grew"),
        ('word,tag\n",O\nSalt,B-WORK\n",O\n,,O\n', '" [Salt](WORK) " ,'),
        ('tag,word\nO,"\nB-WORK,Salt\nO,"\n', '" [Salt](WORK) "'),
        ('labels,text\nB-PER O,"\nAda left"\nO O,It rained\n', "[Ada](PER) left / It rained"),
        ('text,labels\n"Go home,O B-LOC\nIt rained,O O\n', '"Go [home](LOC) / It rained'),
        ("text,labels\n我在北京,O O B-LOC I-LOC\n", "我 在 [北 京](LOC)"),
        ("北 B-LOC\n\u3000 I-LOC\n京 I-LOC\n O\n好 O\n", "[北 京](LOC) 好"),
        ("text,labels\nOslo,B-LOC\n\nAcme,B-ORG\n", "[Oslo](LOC) / [Acme](ORG)"),
        ("sentence_id,text,labels\n1,Oslo,LOC\n2,Acme,ORG\n", "[Oslo](LOC) / [Acme](ORG)"),
        ("Ada B-PER\nist AUTRE\nhier AUTRE\n", "[Ada](PER) ist hier"),
        ("p53 B\ngene I\nis O\nlost O\n", "[p53 gene](ENTITY) is lost"),
        ("Mail O\na@b.c E-MAIL\nAda NAME\nQuill NAME\nnow O\n", "Mail [a@b.c](E-MAIL) [Ada Quill](NAME) now"),
        ("Ma\u0301laga B-LOC\nis O\n", "[Málaga](LOC) is"),
    ],
)
def test_awkward_words_stay_words(read, content, expected):
    assert str(read(content)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (WORDS.replace("B-LOC", "BLOC"), 'line 4: "BLOC" has no prefix'),
        (WORDS.replace("B-LOC", "B-"), 'line 4: "B-" is not a tag'),
        (WORDS.replace("B-LOC", "B-LOC,B-ORG"), 'line 4: "B-LOC,B-ORG" is several tags'),
        (WORDS.replace("B-LOC", "5"), "line 4: the tag 5 is an integer"),
        (WORDS.replace("\nOslo", " Oslo"), "line 3: 4 cells under 2 columns"),
        (WORDS.replace("B-LOC", "B-LOC # check"), "line 4: 4 cells under 2 columns"),
        (WORDS.replace("NA B-ORG", "#acme"), 'line 6: "#acme" has no tag'),
        (WORDS.replace("Oslo B-LOC", "Oslo \x1b[2J"), r'"\x1b[2J" is not a tag'),
        ("word,tag\nAda,B-PER\n,B-LOC\nleft,O\nnow,O\n", "an entity has no word"),
        ("Acme grew,\n" + ROWS + ROWS, "line 1: 2 words but 0 tags"),
        ("Ada B-PER B-ORG\nleft O O\n", "columns 2 and 3 hold labels. Choose one with --label_column_name"),
        ("Ada NNP\nleft VBD\n", "line 1: found no columns of words and tags"),
        ("It was a dark night.\nThe rain fell.\n", "looks like raw text"),
        ('{"id": 1, "text": "It was a dark night."}\n{"id": 2, "text": "The rain fell."}', "looks like raw text"),
        ("1 Ada ada NNP\n2 left leave VBD\n", "line 1: found no columns of words and tags"),
        ("B-PER O O\nO B-LOC\n", "has only tags"),
        ("name,label\nAda Quill,PER\nJon Vale,PER\nOslo,LOC\n", "a table with a name or a mention a row"),
        ("word,label\nAda Quill,PER\nJon Vale,PER\n", "a table with a name or a mention a row"),
        ("name,label\nAda Quill,B-PER\nOslo,B-LOC\n", "a table with a name or a mention a row"),
        ("sentence,word,label\nAda has left,Ada,PER\nOslo grew,Oslo,LOC\n", "a table with a name or a mention a row"),
        (WORDS.replace(" ", "\t").replace("left\tO", "left\tO\tcheck"), "line 3: 3 cells under 2 columns"),
        ("text\tlabels\nAda left\tB-PER O\nOslo\tB-LOC\tgrew\n", "line 3: 3 cells under 2 columns"),
        ("1 To x O\n2-3 del x B-LOC\n2 de x O\n3 el x O\n", "line 2: the range 2-3 has a tag that its words lack"),
        ("pos,tag\nNNP,B-PER\nVBD,O\n", "line 1: found no columns of words and tags"),
        ("Ada 1\nleft 0\n", "the tags are integers"),
        ("text,labels\n", "holds no sentences"),
    ],
)
def test_faults_name_their_line_and_cause(read, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(content)


@pytest.mark.parametrize("copies", [1, 33, 34, 1000])
def test_single_words_under_text_are_refused_until_something_divides_sentences(read, copies):
    rows = "Oslo,B-LOC\nand,O\nAcme,B-ORG\n"
    with pytest.raises(InputError, match="line 2: each row has one tag, and nothing divides sentences"):
        read("text,label\n" + rows * copies)
    assert len(read("text,label\n" + f"{rows}\n" * (copies + 1)).sentences) == copies + 1


def test_a_bare_tag_for_o_is_named_by_the_option_that_the_refusal_gives(read):
    content = "word,tag\nAda,PER\nest,AUTRE\n"
    with pytest.raises(InputError, match="pass --label_map TAG=O"):
        read(content)
    assert str(read(content, label_map="AUTRE=O")) == "[Ada](PER) est"


@pytest.mark.parametrize("separator", " \t")
@pytest.mark.parametrize("tag", ["_", "O", "B-LOC"])
def test_a_range_row_is_no_word_whatever_its_tag(read, separator, tag):
    content = f"1 Vamos x O\n2-3 del _ {tag}\n2 de x B-LOC\n3 el x I-LOC\n3.1 va x O\n4 hoy x O\n"
    assert str(read(content.replace(" ", separator))) == "Vamos [de el](LOC) hoy"


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_offsets_count_a_cell_as_csv_reads_it(read, end):
    text = f"a{end}b{end}c d e"
    [sentence] = read(f'text,label{end}"{text}","[[{text.index("d")}, {text.index("d") + 1}, ""X""]]"{end}').sentences
    assert (sentence.text, sentence.ner_tags) == (text, ["O", "O", "O", "B-X", "O"])


def test_options_overrule_what_is_found(read):
    assert str(read("Ada ada B-PER B-ORG\nleft leave O O\n", text_column_name="2", label_column_name="4")) == (
        "[ada](ORG) leave"
    )
    table = "text,Mine,labels,theirs\nAda left,Zoë went,B-PER O,O B-ACT\n"
    assert str(read(table, text_column_name="mine", label_column_name="theirs")) == "Zoë [went](ACT)"
    assert str(read("1,000 B-SUM\n2,000 B-SUM\nor O\n", format="conll")) == "[1,000](SUM) [2,000](SUM) or"
    with pytest.raises(InputError, match='for "gold" among'):
        read(table, "a.csv", label_column_name="gold")
    with pytest.raises(InputError, match=r"--format cannot be 'xml'\. It takes one of parquet"):
        read(table, format="xml")


def test_integer_tags_take_the_names_given(read, tmp_path):
    (tmp_path / "names").write_text("O\nB-PER\nI-PER\n")
    for content in (
        "Ada 1\nQuill 2\nleft 0\n",
        "text,tags\nAda Quill left,[1 2 0]",
        "word,tag\nAda,1.0\nQuill,2\nleft,0",
    ):
        for names in ("O,B-PER,I-PER", "['O', 'B-PER', 'I-PER']", str(tmp_path / "names")):
            assert str(read(content, label_names=names)) == "[Ada Quill](PER) left"
    with pytest.raises(InputError, match="line 2: the integer tag 2 is not among 2 names"):
        read("Ada 1\nQuill 2\nleft 0\n", label_names="O,B-PER")


@pytest.mark.parametrize(
    "content",
    [
        "-DOCSTART- O\n\na B-X\n\nb O\n-DOCSTART- O\nc O\n",
        "# newdoc id = 1\na\tB-X\n\nb\tO\n\n# newdoc\nc\tO\n",
        "doc_id,sentence_id,word,tag\nx,1,a,B-X\n,2,b,O\ny,2,c,O\n",
        "document,text,labels\nx,a a,B-X O\nx,b b,O O\ny,c c,O O\n",
    ],
)
def test_the_bounds_of_documents_are_kept(read, content):
    assert [sentence.document for sentence in read(content).sentences] == [0, 0, 1]


def test_what_lies_beyond_the_first_rows_is_read_alike(read):
    found = read("word\tO\n\n" * 3000 + '"\tO\nOslo\tB-LOC\n"\tO\nNew\tBLOC\n\n"\tO\n', on_bad_rows="skip")
    assert (len(found.sentences), found.sentences[-1].tokens) == (3001, ['"'])
    assert found.findings.of("fault")[0].examples[0].place.line == 6004


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


@pytest.mark.floors
def test_a_workbook_is_read_from_its_one_labelled_sheet(read):
    rows = [["Our data"], [], ["Word", "Tag"], ["Oslo", "B-LOC", "check"], [1999, "O"], [2.5, "O"], [], [True, "O"]]
    assert str(read(workbook(notes=[["Ask Ada"]], data=rows))) == "[Oslo](LOC) 1999 2.5 / TRUE"
    with pytest.raises(InputError, match='row 9: "Acme" has no tag'):
        read(workbook(data=[*rows, ["Acme"]]))
    with pytest.raises(InputError, match='sheets "train" and "test"'):
        read(workbook(train=rows, test=rows))


@pytest.mark.floors
@pytest.mark.parametrize(("value", "shown_as"), [(0.5, "0%"), (7, "000"), (datetime.date(2031, 3, 5), "d-mmm")])
def test_a_word_that_excel_shows_otherwise_is_refused_but_no_other_cell(read, value, shown_as):
    def saved(header):
        book, file = openpyxl.Workbook(), io.BytesIO()
        for row in ([*header, "tag"], ["Oslo", "Oslo", "B-LOC"], [value, "then", "O"]):
            book.active.append(row)
        book.active["A3"].number_format = shown_as
        book.save(file)
        return file.getvalue()

    with pytest.raises(InputError, match=r"row 3: Excel has stored a word as the value .* Save the sheet as CSV"):
        read(saved(["word", "note"]))
    assert str(read(saved(["note", "word"]))) == "[Oslo](LOC) then"
