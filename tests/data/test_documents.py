"""Documents give all of their text, or are refused by name."""

import io
import logging
import os
import random
import shutil
import subprocess
import sys
import zipfile
from email.message import EmailMessage
from pathlib import Path

import docx
import psutil
import pytest
from PIL import Image
from pypdf import PdfWriter
from pypdf.annotations import FreeText
from pypdf.generic import DictionaryObject, NameObject
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from ner_trainer.data.documents import DocumentReader, is_document, limits
from ner_trainer.data.documents.pdf import Line
from ner_trainer.errors import InputError
from tests.support.documents import (
    HEADERS,
    LETTER,
    SUFFIXES,
    save_as,
    save_encrypted,
    save_oversized,
    save_swollen,
    save_torn,
)

pytestmark = pytest.mark.floors
ROOT = Path(__file__).parents[2]
SAVED = ROOT / "tests" / "documents"


@pytest.fixture(scope="module")
def reader():
    with DocumentReader(None) as reader:
        yield reader


@pytest.fixture
def read(reader, tmp_path):
    """Return a function that saves bytes under a suffix, and reads them."""

    def read(suffix, data):
        (path := tmp_path / f"file{suffix}").write_bytes(data.encode() if isinstance(data, str) else bytes(data))
        return reader.read(path)

    return read


def picture():
    Image.frombytes("L", (40, 40), random.Random(0).randbytes(1600)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


# Every format


def test_documents_are_told_by_their_suffix_in_any_case(tmp_path):
    names = ["a.PDF", "a.Markdown", "a.htm", "a.txt", "a.doc", "pdf"]
    assert [name for name in names if is_document(tmp_path / name)] == names[:3]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_letter_is_the_same_in_each_format(reader, tmp_path, suffix):
    assert reader.read(save_as(LETTER, tmp_path / f"letter{suffix}")).removeprefix(HEADERS) == LETTER


@pytest.mark.parametrize("name", ["libreoffice.docx", "libreoffice.html", "libreoffice.pdf", "chromium.pdf"])
def test_the_letter_is_the_same_from_real_programs(reader, name):
    assert reader.read(SAVED / name) == LETTER


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (save_torn, "cut short|damaged"),
        (save_encrypted, "encrypted"),
        (save_oversized, "larger than 50 MiB"),
        (save_swollen, "unpacks to more than|more than 5,000,000 characters"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_the_next_is_read(reader, tmp_path, suffix, save, cause):
    path = save(tmp_path / f"bad{suffix}")
    with pytest.raises(InputError, match=cause) as refusal:
        reader.read(path)
    assert str(refusal.value).startswith(str(path))
    assert "Marlin" not in str(refusal.value)
    assert reader.read(SAVED / "chromium.pdf") == LETTER


@pytest.mark.parametrize("suffix", [".html", ".docx", ".pdf"])
def test_no_damage_gives_a_part_of_the_letter(read, suffix):
    data = (SAVED / f"libreoffice{suffix}").read_bytes()
    for at in range(200, len(data), len(data) // 40):
        for damaged in (data[:at], data[:at] + bytes(64) + data[at + 64 :]):
            try:
                text = read(suffix, damaged)
            except InputError:
                continue
            assert text.split() == LETTER.split(), at


def test_a_missing_file_is_refused(reader, tmp_path):
    with pytest.raises(InputError, match=r"gone\.pdf cannot be read"):
        reader.read(tmp_path / "gone.pdf")


@pytest.mark.parametrize("suffix", [".md", ".html"])
def test_a_guessed_encoding_is_reported_without_the_text(read, caplog, suffix):
    text = "Chère Madame Müller, voilà la lettre que René a écrite à Zoë cet été."
    with caplog.at_level(logging.WARNING, "ner_trainer"):
        assert read(suffix, text.encode("cp1252")) == text
    assert "was read as cp1252" in caplog.text
    assert "Chère" not in caplog.text


@pytest.mark.parametrize("suffix", [".md", ".html"])
def test_a_stated_encoding_is_used(tmp_path, suffix):
    (path := tmp_path / f"file{suffix}").write_bytes("Иван".encode("cp866"))
    with DocumentReader("cp866") as reader:
        assert reader.read(path) == "Иван"


# The worker


def workers():
    return {child for child in psutil.Process().children() if "documents.worker" in " ".join(child.cmdline())}


def test_one_worker_starts_when_needed_and_ends_with_the_reader(tmp_path):
    others = workers()
    with DocumentReader(None) as reader:
        reader.read(save_as(LETTER, tmp_path / "letter.md"))
        assert workers() == others
        reader.read(SAVED / "chromium.pdf")
        [worker] = workers() - others
        reader.read(SAVED / "libreoffice.docx")
        assert workers() - others == {worker}
    assert not worker.is_running()


@pytest.mark.parametrize(("limit", "cause"), [("MAX_SECONDS", "takes over"), ("MAX_MEMORY", "needs over")])
def test_a_file_past_a_limit_costs_only_its_worker(tmp_path, monkeypatch, limit, cause):
    (path := tmp_path / "slow.html").write_text("<b></b>" * 2_000_000)
    others = workers()
    with DocumentReader(None) as reader:
        reader.read(SAVED / "chromium.pdf")
        with monkeypatch.context() as patch:
            patch.setattr(limits, limit, 0)
            with pytest.raises(InputError, match=rf"slow\.html {cause}"):
                reader.read(path)
        assert workers() == others
        assert reader.read(SAVED / "chromium.pdf") == LETTER


def test_a_worker_that_dies_is_reported_and_replaced():
    others = workers()
    with DocumentReader(None) as reader:
        reader.read(SAVED / "chromium.pdf")
        (workers() - others).pop().kill()
        with pytest.raises(InputError, match=r"chromium\.pdf was not read"):
            reader.read(SAVED / "chromium.pdf")
        assert reader.read(SAVED / "chromium.pdf") == LETTER


@pytest.mark.skipif(sys.platform == "win32", reason="needs a named pipe")
def test_a_busy_worker_ends_when_its_parent_is_killed(tmp_path):
    os.mkfifo(path := tmp_path / "endless.html")
    script = (
        "import sys, pathlib, ner_trainer.data.documents as d; d.DocumentReader(None).read(pathlib.Path(sys.argv[1]))"
    )
    with subprocess.Popen([sys.executable, "-c", script, path], cwd=ROOT) as parent, path.open("wb"):
        [worker] = psutil.Process(parent.pid).children()  # it has opened the pipe, and waits for its end
        parent.kill()
        for _ in range(300):
            if not psutil.wait_procs([worker], 0.1)[1] or worker.status() == psutil.STATUS_ZOMBIE:
                return
        pytest.fail("The worker outlived its parent.")


def test_a_bare_copy_without_the_extra_reads_mail_and_names_the_extra(tmp_path):
    shutil.copytree(ROOT / "ner_trainer", tmp_path / "code" / "ner_trainer", ignore=shutil.ignore_patterns("*.pyc"))
    errors = tmp_path / "code" / "ner_trainer" / "errors.py"  # only the copy's worker will miss the library
    errors.write_text(errors.read_text() + "\nimport sys\nsys.modules['pypdfium2'] = None\n")
    script = """
import sys, pathlib
sys.path.insert(0, "code")
from ner_trainer.data.documents import DocumentReader
assert not {"pypdf", "docx", "lxml", "torch"} & set(sys.modules)
with DocumentReader(None) as reader:
    print(reader.read(pathlib.Path("letter.eml"))[-12:])
    reader.read(pathlib.Path("letter.pdf"))
"""
    for suffix in (".eml", ".pdf"):
        save_as(LETTER, tmp_path / f"letter{suffix}")
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "Ada Lovelace\n"
    assert "letter.pdf is a .pdf file. Reading it needs pypdfium2" in result.stderr
    assert 'pip install ".[documents]"' in result.stderr


# HTML


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("<b>A</b>da <i> Love&shy;lace</i>\n and&nbsp;Gri&#xfb03;th &amp; Co", "Ada Lovelace and Griffith & Co"),
        ("<table><tr><td>Ada</td><td>Lovelace<tr><th>Porto</table>", "Ada\nLovelace\nPorto"),
        ("<title>Ada</title><style>p {}</style><script>a<b</script><!-- no --><p>Porto", "Ada\n\nPorto"),
        ("<div>Ada<br>Porto</div><div><br></div><div>Faro</div>", "Ada\nPorto\n\nFaro"),
        ('<span style="display: block"><span>Ada</span> Lee</span>director', "Ada Lee\ndirector"),
        ("<label>Name</label><a>Ada</a><a>Bo</a><span>r</span><span>is</span>", "Name Ada Boris"),
        ("<pre>Ada\nPorto</pre>", "Ada\nPorto"),
        ('Name<input value="Ada">Town<input type=hidden value=x>', "Name\nAda\nTown"),
        ("<html><body>Ada</body></html>Porto", "Ada\nPorto"),
        ("<div>" * 5000 + "Ada", "Ada"),
        ('<meta charset="koi8-r">Иван'.encode("koi8-r"), "Иван"),
        ('<meta charset="iso-8859-1">Šárka'.encode("cp1252"), "Šárka"),
        ('<meta charset="iso-8859-1">Müller'.encode(), "Müller"),
        ("<p>Müller".encode("utf-16"), "Müller"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_html_gives_the_text_that_it_shows(read, markup, text):
    assert read(".html", markup) == text


@pytest.mark.parametrize(
    ("markup", "cause"),
    [
        ("Ada <a href='x", "cut short"),
        ("Ada <!-- Porto", "cut short"),
        ("Ada <script>let", "cut short"),
        ("<title>Scan</title><img src=scan.png>", "pictures and no text"),
    ],
)
def test_html_that_lacks_its_text_is_refused(read, markup, cause):
    with pytest.raises(InputError, match=cause):
        read(".html", markup)


# Mail


def mail(text="Hello"):
    message = EmailMessage()
    message["From"] = "ada@example.com"
    message.set_content(text)
    return message


def test_headers_are_decoded_and_keep_every_name(read):
    headers = (
        "Received: by mail.example.com\r\n"
        "From: =?iso-8859-1?q?Zo=EB_M=FCller?= <zoe@example.com>\r\n"
        'To: ada@example.com (Ada Lovelace),\r\n "=?utf-8?b?UmVuw6k=?=" <rene@example.com>\r\n'
        "Bcc: Šárka <s@example.com>\r\n"
        "Subject: =?utf-8?q?Ren=C3?=\r\n =?utf-8?q?=A9e?= and =?gb2312?b?wazNqA==?=\r\n"
    )
    assert read(".eml", headers + "\r\nHello").splitlines() == [
        "From: Zoë Müller <zoe@example.com>",
        'To: ada@example.com (Ada Lovelace), "René" <rene@example.com>',
        "Bcc: Šárka <s@example.com>",
        "Subject: Renée and 连通",
        "",
        "Hello",
    ]


@pytest.mark.parametrize(
    ("part", "text"),
    [
        (b"Content-Type: text/plain; charset=koi8-r\nContent-Transfer-Encoding: Base64 \n\n6dfBzg==", "Иван"),
        (b"Content-Type: text/plain; charset=iso-2022-jp\n\n" + "山田".encode("iso-2022-jp"), "山田"),
        (b"Content-Type: text/html; charset=cp1252\n\n<html><meta charset=koi8-r>M\xfcller", "Müller"),
        (
            b"Content-Type: text/plain; format=flowed\n\nAda \nHolt\n> Mira \n> Holt\n-- \nA",
            "Ada Holt\n> Mira Holt\n--\nA",
        ),
        (b"Content-Type: text/plain; format=flowed; delsp=yes\n\nLove \r\nlace", "Lovelace"),
        (b"Content-Type: text/calendar\n\nSUMMARY:Love\r\n lace\\nAda\\, Porto", "SUMMARY:Lovelace\nAda, Porto"),
    ],
)
def test_a_body_is_decoded(read, part, text):
    assert read(".eml", b"To: a\n" + part) == f"To: a\n\n{text}"


@pytest.mark.parametrize(
    ("plain", "markup"),
    [(LETTER, f"<pre>{LETTER}</pre>"), ("See the HTML.", f"<pre>{LETTER}</pre>"), (LETTER, "<p>Hi")],
)
def test_one_full_alternative_is_read(read, plain, markup):
    (message := mail(plain)).add_alternative(markup, subtype="html")
    assert read(".eml", message) == f"From: ada@example.com\n\n{LETTER}"


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".txt"])
def test_an_attachment_of_a_forwarded_mail_is_read(read, tmp_path, suffix):
    data = save_as(LETTER, tmp_path / f"letter{suffix}").read_bytes()
    (inner := mail("Inner")).add_attachment(data, "application", "octet-stream", filename=f"Zoë{suffix}")
    (outer := mail("Outer")).add_attachment(inner)
    text = read(".eml", outer).replace(HEADERS, "")
    assert text.endswith(f"Outer\n\nFrom: ada@example.com\n\nInner\n\nAttachment: Zoë{suffix}\n\n{LETTER}")


def test_logos_and_signatures_are_skipped(read):
    (message := mail()).add_related(picture(), "image", "png", cid="<logo>")
    message.add_attachment(b"\x30\x82", "application", "pkcs7-signature", filename="smime.p7s")
    assert read(".eml", message) == "From: ada@example.com\n\nHello"


@pytest.mark.parametrize(
    ("name", "data", "options", "cause"),
    [
        ("pay.xlsx", b"PK", {}, "is of a kind that is not read"),
        ("scan.png", b"x", {}, "is of a kind that is not read"),
        ("screenshot.png", bytes(limits.MAX_LOGO_BYTES + 1), {"cid": "<a>", "disposition": "inline"}, "is of a kind"),
        ("passport.png", b"x", {"cid": "<a>"}, "is of a kind that is not read"),
        ("torn.pdf", b"%PDF-1.4", {}, "is cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unread_attachment_is_refused_by_name(read, name, data, options, cause):
    (message := mail()).add_attachment(data, "image", "png", filename=name, **options)
    with pytest.raises(InputError, match=rf'file\.eml has the attachment "{name}", which {cause}'):
        read(".eml", message)


def test_attachments_nest_only_so_deep(read):
    message = mail()
    for _ in range(limits.MAX_DEPTH + 1):
        inner, message = message, mail()
        message.add_attachment(bytes(inner), "application", "octet-stream", filename="inner.eml")
    assert read(".eml", inner).count("Hello") == limits.MAX_DEPTH + 1
    with pytest.raises(InputError, match="attachments deep"):
        read(".eml", message)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("To: a\nSubject: cut he", "cut short"),
        ("Dear Ada,\n\nthis is no mail.", "not what its name says"),
        ("To: a\nContent-Transfer-Encoding: base64\n\nQWRhIExvdm", "cut short"),
        ("To: a\nContent-Transfer-Encoding: x-unknown\n\nQWRh", "unknown transfer encoding"),
        ("To: a\n\nHello\n-----BEGIN PGP MESSAGE-----\n\nhQEM\n", "encrypted"),
        ("To: a\nContent-Type: multipart/encrypted; boundary=b\n\n--b\n\nVersion: 1\n--b--\n", "encrypted"),
        ("To: a\nContent-Type: image/png\nContent-ID: <a>\n\nx", "pictures and no text"),
    ],
)
def test_a_mail_that_lacks_its_text_is_refused(read, data, cause):
    with pytest.raises(InputError, match=cause):
        read(".eml", data)


# Word

OFFICE = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
NAMESPACES = (
    'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" '
    'xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006"'
)


def run(text):
    return f"<w:r><w:t>{text}</w:t></w:r>"


def paragraph(text):
    return f"<w:p>{run(text)}</w:p>"


def word_file(body, parts=(), prolog=""):
    """Return a Word file with this XML as its body. Each other part is a relationship, a name and its content."""

    def relationships(targets):
        items = (f'<Relationship Id="{name}" Type="{OFFICE}/{role}" Target="{name}"/>' for role, name, *_ in targets)
        namespace = "http://schemas.openxmlformats.org/package/2006/relationships"
        return f'<Relationships xmlns="{namespace}">{"".join(items)}</Relationships>'

    types = "".join(f'<Default Extension="{it}" ContentType="application/word"/>' for it in ("xml", "bin", "html"))
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        namespace = "http://schemas.openxmlformats.org/package/2006/content-types"
        archive.writestr("[Content_Types].xml", f'<Types xmlns="{namespace}">{types}</Types>')
        archive.writestr("_rels/.rels", relationships([("officeDocument", "main.xml")]))
        archive.writestr("_rels/main.xml.rels", relationships(parts))
        archive.writestr("main.xml", f"{prolog}<w:document {NAMESPACES}><w:body>{body}</w:body></w:document>")
        for _, name, content in parts:
            archive.writestr(name, f"<w:part {NAMESPACES}>{content}</w:part>" if name.endswith("xml") else content)
    return file.getvalue()


BOX = f"<w:txbxContent>{paragraph('Porto')}</w:txbxContent>"
BOXES = f"<mc:AlternateContent><mc:Choice>{BOX}</mc:Choice><mc:Fallback>{BOX}</mc:Fallback></mc:AlternateContent>"


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (f"{run('A')}<w:proofErr/>{run('da')}<w:r><w:softHyphen/><w:noBreakHyphen/></w:r>{run('Mae')}", "Ada-Mae"),
        (
            f"<w:sdt><w:sdtContent>{run('Ada ')}</w:sdtContent></w:sdt><w:hyperlink>{run('Holt')}</w:hyperlink>",
            "Ada Holt",
        ),
        (f"<w:del><w:r><w:delText>Mira</w:delText><w:br/></w:r></w:del><w:ins>{run('Ada')}</w:ins>", "Ada"),
        (
            f"{run('A')}<w:pPr><w:tabs><w:tab/></w:tabs></w:pPr><w:r><w:tab/><w:t>B</w:t><w:br/></w:r>{run('C')}",
            "A\tB\nC",
        ),
        (f"{run('Love')}<w:r>{BOXES}</w:r>{run('lace')}", "Lovelace\nPorto"),
    ],
    ids=["runs", "controls", "tracked changes", "tabs", "text box"],
)
def test_a_paragraph_gives_its_text(read, content, text):
    assert read(".docx", word_file(f"<w:p>{content}</w:p>")) == text


def test_tables_headers_and_comments_are_read(read):
    document = docx.Document()
    first, second = document.add_table(1, 2).rows[0].cells
    first.text, second.add_table(1, 1).cell(0, 0).text = "Ada", "Lovelace"
    document.add_comment(document.add_paragraph("Porto").runs, "Comment")
    section = document.sections[0]
    section.header.paragraphs[0].text, section.footer.paragraphs[0].text = "Header", "Footer"
    document.save(file := io.BytesIO())
    assert read(".docx", file.getvalue()).split() == ["Header", "Ada", "Lovelace", "Porto", "Comment", "Footer"]


def test_notes_and_embedded_documents_are_read(read):
    parts = [("endnotes", "e.xml", paragraph("End")), ("footnotes", "f.xml", paragraph("Foot"))]
    data = word_file(paragraph("Body"), [*parts, ("aFChunk", "chunk.html", "<p>Ada")])
    assert read(".docx", data).split("\n\n") == ["Body", "Foot", "End", "Attachment: chunk.html", "Ada"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (word_file(paragraph("Ada"), [("oleObject", "object.bin", "x")]), 'attachment "object.bin"'),
        (
            word_file("<w:p/>", [("image", "scan.bin", "x"), ("footer", "f.xml", paragraph("1"))]),
            "pictures and no text",
        ),
        (word_file(paragraph("&a;"), prolog='<!DOCTYPE d [<!ENTITY b "Ada"><!ENTITY a "&b;&b;">]>'), "XML entities"),
    ],
    ids=["object", "scan", "entities"],
)
def test_a_word_file_that_lacks_its_text_is_refused(read, data, cause):
    with pytest.raises(InputError, match=cause):
        read(".docx", data)


# PDF


def pdf(*pages):
    """Return a PDF. Each page is a function that draws it, or its lines."""
    canvas = Canvas(file := io.BytesIO())
    for page in pages:
        if callable(page):
            page(canvas)
        else:
            for number, line in enumerate(page):
                canvas.drawString(72, 700 - 14 * number, line)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def saved(writer):
    writer.write(file := io.BytesIO())
    return file.getvalue()


def scan(canvas):
    canvas.drawImage(ImageReader(io.BytesIO(picture())), 0, 0, 595, 842)


def stamped_scan(canvas):
    scan(canvas)
    canvas.drawString(72, 20, "Scanned on Monday")


def outlines(canvas):
    canvas.circle(100, 700, 4)


def test_columns_cells_lists_and_other_scripts_keep_their_names_whole(reader):
    lines = reader.read(SAVED / "columns.pdf").splitlines()
    paragraph = LETTER.splitlines()[6]
    assert lines[:3] == ["Marlin Engines International Limited", "14 Harbour Road, Lower Thornwick", "United Kingdom"]
    assert {"Ada", "Lovelace", "1. One Name", "שלום דוד כהן מתל אביב", "Иван Петров 😀 𝐀da", paragraph} <= set(lines)
    assert "The office of Griffith Fielding in the north of Sheffield was closed by Sofia Lindqvist" in lines
    assert f"{paragraph} {paragraph.replace('colleagues', 'colleagues1')}" in lines  # justified, over two columns


@pytest.mark.parametrize(
    ("head", "tail", "word"),
    [
        ("Love-", "lace", "Lovelace"),
        ("Smith-", "Jones", "Smith-Jones"),
        ("Ki-", "moon", "Ki-moon"),
        ("mary-", "ann@example.com", "mary-ann@example.com"),
        ("M¨ul-", "ler", "Müller"),
    ],
)
def test_a_word_that_is_broken_at_the_end_of_a_line_is_mended(read, head, tail, word):
    start = "Ban Ki-moon has written a long letter to"
    assert read(".pdf", pdf([f"{start} {head}", f"{tail} today."])).replace("\n", " ") == f"{start} {word} today."


def test_a_sentence_goes_on_over_a_page(read):
    lines = ["We have written a long letter about the", "lease, and have sent it by post to Ada"]
    assert read(".pdf", pdf(lines, lambda canvas: canvas.drawString(72, 780, "Lovelace."))) == " ".join(
        [*lines, "Lovelace."]
    )


def test_running_headers_and_footers_do_not_part_a_name(read):
    lines = ["We have written a long letter about the", "lease, and have sent it by post to Ada"]

    def page(number, *body):
        def draw(canvas):
            canvas.drawString(72, 800, "Confidential")
            for row, line in enumerate(body):
                canvas.drawString(72, 760 - 14 * row, line)
            canvas.drawString(72, 30, f"Page {number}")

        return draw

    text = read(".pdf", pdf(page(1, *lines), page(2, "Lovelace.")))
    assert list(filter(None, text.split("\n"))) == [
        *("Confidential", " ".join([*lines, "Lovelace."])),
        *("Page 2", "Page 1", "Confidential"),
    ]


def test_a_right_to_left_name_in_a_left_to_right_line_keeps_its_order():
    as_they_stand = ["Mr", "לוי", "בן", "דוד", "wrote"]
    line, *words = (Line(word, 1, 595, 40 * at, 40 * at + 35, 700, 10, 35) for at, word in enumerate(as_they_stand))
    for word in words:
        line.extend(word, touches=False)
    assert line.text.split() == ["Mr", "דוד", "בן", "לוי", "wrote"]


def test_a_turned_page_is_read_along_its_lines(read):
    lines = ["We have written a long letter about the", "lease to Ada Lovelace."]

    def turned(canvas):
        canvas.rotate(90)
        for number, line in enumerate(lines):
            canvas.drawString(72, -100 - 14 * number, line)

    assert read(".pdf", pdf(turned)) == " ".join(lines)


@pytest.mark.parametrize("page", [scan, stamped_scan, outlines])
def test_a_page_that_is_a_picture_is_refused_and_a_blank_one_is_not(read, page):
    assert read(".pdf", pdf(["Ada"], [])) == "Ada"
    with pytest.raises(InputError, match="picture in place of text on page 3"):
        read(".pdf", pdf(["Ada"], [], page))


def test_a_font_without_unicode_is_refused(read):
    writer = PdfWriter(clone_from=SAVED / "chromium.pdf")
    for font in writer.pages[0]["/Resources"]["/Font"].values():
        del font.get_object()["/ToUnicode"]
    with pytest.raises(InputError, match="font on page 1"):
        read(".pdf", saved(writer))


def test_an_empty_password_opens_a_pdf(read):
    writer = PdfWriter(clone_from=SAVED / "chromium.pdf")
    writer.encrypt("", "owner", algorithm="AES-256")
    assert read(".pdf", saved(writer)) == LETTER


def test_a_pdf_that_is_cut_inside_its_last_revision_is_refused(read):
    writer = PdfWriter(SAVED / "chromium.pdf", incremental=True)
    writer.add_annotation(0, FreeText(text="Ask Mira", rect=(0, 0, 99, 99)))
    assert read(".pdf", saved(writer)) == f"{LETTER}\n\nAsk Mira"
    with pytest.raises(InputError, match="cut short"):
        read(".pdf", saved(writer)[:-100])


def test_fields_and_embedded_files_are_read(read):
    writer = PdfWriter(clone_from=io.BytesIO(pdf(lambda canvas: canvas.acroForm.textfield(name="Name", value="Zoë"))))
    writer.add_attachment("note.txt", b"Ada")
    assert read(".pdf", saved(writer)) == "Name: Zoë\n\nAttachment: note.txt\n\nAda"
    del writer.root_object["/AcroForm"]
    assert read(".pdf", saved(writer)).startswith("Name: Zoë\n")


@pytest.mark.parametrize("as_annotation", [False, True])
def test_an_unread_embedded_file_is_refused(read, as_annotation):
    writer = PdfWriter(clone_from=SAVED / "chromium.pdf")
    file = writer.add_attachment("pay.xlsx", b"PK").pdf_object
    if as_annotation:
        del writer.root_object["/Names"]
        note = {NameObject("/Subtype"): NameObject("/FileAttachment"), NameObject("/FS"): file}
        writer.add_annotation(0, DictionaryObject(note))
    with pytest.raises(InputError, match=r'attachment "pay\.xlsx"'):
        read(".pdf", saved(writer))
