"""Read a PDF, and join its lines into paragraphs. The file does not say which were wrapped, so their places tell.

PDFium finds the characters and where they stand, but skips damage silently. pypdf looks for that, and reads the forms,
annotations and embedded files.
"""

from __future__ import annotations

import io
import math
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from ctypes import c_double
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import pypdfium2
from pypdf import PdfReader
from pypdf.filters import ASCII85Decode
from pypdf.generic import EmbeddedFile, IndirectObject, NameObject, StreamObject, create_string_object
from pypdfium2 import raw

from ner_trainer.data.documents import limits
from ner_trainer.data.documents.limits import DAMAGED, ENCRYPTED, ReadAttachment, Unreadable

Box = tuple[float, float, float, float]  # left, bottom, right and top

MAX_STAMP_CHARACTERS = 100  # a scanner or a fax adds about so many to a page that is otherwise a picture

_PACKED_BYTES_AT_ONCE = 4096  # which unpack to 4 MiB at most
_WORD = re.compile(r"[^\s\xad]+\xad?")
_UNKNOWN = "\ufffd"
# Control codes and private characters, which a font gives in place of letters that it cannot name.
_NO_LETTER = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f\ue000-\uf8ff\ufffe\uffff]")
# One that stands alone is a bullet or a symbol.
_GARBLED = re.compile(rf"{_UNKNOWN}(?: ?{_UNKNOWN}){{3}}|[^\W\d]{{2}}{_UNKNOWN}|[^\W\d]{_UNKNOWN}+[^\W\d]")


MIN_WRAPPED_CHARACTERS = 20
MIN_CELL_GAP = 1.3  # in font sizes
MAX_LINE_PITCH = 2.5  # in font sizes, which allows for double spacing
MAX_RUNNING_LINES = 6  # between two pages. More that repeat are the rows of a form or a table
MIN_TEXT_WIDTH = 0.75  # the share of a page's width before its right margin

_LIST_MARKER = re.compile(r"(?:[-–*•·◦▪\ufffd]|\(?(?:\d{1,2}|[a-z]|[ivx]+)[.)])(?: |$)")
_PLAIN_WORD = re.compile(r"[^\W\d]+[,.;]?")  # and no address of a site or a mailbox
_BREAK = "\x02"  # stands for a hyphen at the end of a line
_LAST_HYPHEN = re.compile(r"(?<=\w)[-\xad\u2010]$")
_BROKEN_WORD = re.compile(rf"(?<!\S)([^\s{_BREAK}]+){_BREAK}\s([^\s{_BREAK}]+)")
# TeX draws an accent and then its letter.
_ACCENTS = {"¨": "\u0308", "´": "\u0301", "ˆ": "\u0302", "˜": "\u0303", "ˇ": "\u030c", "˚": "\u030a", "¸": "\u0327"}
_LOOSE_ACCENT = re.compile(r"([¨ˆ˜ˇ˚¸]|´(?=[aeiouyıAEIOU]))([A-Za-zı])")


def read_pdf(data: bytes, read_attachment: ReadAttachment) -> str:
    """Return the text of a PDF's pages, and then of its form, its annotations and its embedded files."""
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        is_locked = error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY)
        raise Unreadable(ENCRYPTED if is_locked else DAMAGED) from None
    with closing(document):
        # A file that is cut inside a later revision would open as the one before.
        is_cut = re.search(rb"obj|xref", data.rpartition(b"%%EOF")[2])
        if is_cut or not raw.FPDF_DocumentHasValidCrossReferenceTable(document):
            raise Unreadable(DAMAGED)
        if document.get_formtype() == raw.FORMTYPE_XFA_FULL:
            raise Unreadable("is an XFA form, whose pages are not in the file. Print it to a new PDF")
        reader = PdfReader(io.BytesIO(data))
        if len(reader.pages) != len(document):
            raise Unreadable(DAMAGED)
        _check_pages(reader)
        text = join_lines(list(_read_pages(document)))
    return "\n\n".join([text, *_read_extras(reader, read_attachment)])


def _check_pages(reader: PdfReader) -> None:
    """Refuse the file if any content or font of a page is missing or corrupt."""
    reader.strict = True  # only from here on, since sound files often have harmless faults elsewhere
    waiting: list[Any] = [page.get(key) for page in reader.pages for key in ("/Contents", "/Resources")]
    seen, room = set(), limits.MAX_UNPACKED_BYTES
    while waiting:
        item = waiting.pop()
        if isinstance(item, IndirectObject) and item not in seen:
            seen.add(item)
            waiting.append(item.get_object())
        elif isinstance(item, list):
            waiting += item
        elif isinstance(item, dict) and item.get("/Subtype") != "/Image":
            waiting += [value for key, value in item.items() if key not in ("/Parent", "/PieceInfo", "/Metadata")]
            room -= _unpacked_size(item, room) if isinstance(item, StreamObject) else 0
    reader.strict = False


def _unpacked_size(stream: StreamObject, room: int) -> int:
    """Count a stream's bytes with zlib itself, since both libraries ignore a wrong checksum or a missing end."""
    named: Any = stream["/Filter"] if "/Filter" in stream else []  # noqa: SIM401 (`get` follows no reference)
    filters = [named] if isinstance(named, str) else list(named)
    packed = StreamObject.get_data(stream)  # as stored, but decrypted
    if filters[:1] == ["/ASCII85Decode"]:
        packed, filters = ASCII85Decode.decode(packed), filters[1:]
    if filters[:1] != ["/FlateDecode"] or not packed:
        return len(packed)
    unpacker, size = zlib.decompressobj(), 0
    for start in range(0, len(packed), _PACKED_BYTES_AT_ONCE):
        if (size := size + len(unpacker.decompress(packed[start : start + _PACKED_BYTES_AT_ONCE]))) > room:
            raise Unreadable(limits.UNPACKS_TOO_FAR)
    if not unpacker.eof:
        raise Unreadable(DAMAGED)
    return size


def _read_pages(document: Any) -> Iterator[Line]:
    """Yield the lines of every page, and refuse a page whose text cannot be had."""
    characters = 0
    for number, page in enumerate(document, start=1):
        with closing(page):
            text_page = page.get_textpage()
            if (characters := characters + text_page.count_chars()) > limits.MAX_CHARACTERS:
                raise Unreadable(limits.TOO_LONG)
            lines = list(_read_lines(text_page, number))
            text = " ".join(line.text for line in lines)
            if _GARBLED.search(text):
                raise Unreadable(f"has a font on page {number} that does not say which letters it shows. Run OCR on it")
            if _is_scan(page, text):
                raise Unreadable(f"has a picture in place of text on page {number}. Run OCR on it, or remove the page")
        yield from lines


def _is_scan(page: Any, text: str) -> bool:
    """Tell whether a page shows something but has no text, or is mostly a picture with a stamp on it."""
    if len(text) > MAX_STAMP_CHARACTERS:
        return False
    if not text:  # letters may also be drawn as outlines
        picture = page.render(scale=500 / max(page.get_size()), grayscale=True, draw_annots=False)
        pixels = bytes(picture.buffer)
        return (
            len({value for row in range(0, len(pixels), picture.stride) for value in pixels[row : row + picture.width]})
            > 1
        )
    area = 0.0
    for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
        matrix, form = image.get_matrix(), image.container
        while form:
            matrix, form = matrix.multiply(form.get_matrix()), form.container
        area += abs(matrix.a * matrix.d - matrix.b * matrix.c)
    return bool(area > page.get_width() * page.get_height() / 2)


def _read_lines(text_page: Any, page: int) -> Iterator[Line]:
    """Yield a page's lines in the order of its content. A wide gap, as between the cells of a table, ends a line."""
    text = "".join(_character(text_page.raw, index) for index in range(text_page.count_chars()))
    page_box, line, after = text_page.page.get_bbox(), None, 0
    for match in _WORD.finditer(text):
        word = _place_word(text_page, match, page, page_box)
        if line and line.is_beside(word, has_space=not raw.FPDFText_IsGenerated(text_page, after)):
            line.extend(word, touches=match.start() == after)
        else:
            yield from filter(None, [line])
            line = word
        after = match.end()
    yield from filter(None, [line])


def _place_word(text_page: Any, word: re.Match[str], page: int, page_box: Box) -> Line:
    """Measure a word along its own direction of writing, since a page may be turned."""
    matrix, x, y = raw.FS_MATRIX(), c_double(), c_double()
    raw.FPDFText_GetMatrix(text_page, word.start(), matrix)
    raw.FPDFText_GetCharOrigin(text_page, word.start(), x, y)
    size = abs(raw.FPDFText_GetFontSize(text_page, word.start())) * math.hypot(matrix.c, matrix.d)
    angle = math.atan2(matrix.b, matrix.a)
    cos, sin = math.cos(angle), math.sin(angle)

    def extent(*boxes: Box) -> tuple[float, float]:
        ends = [box[across] * cos + box[up] * sin for box in boxes for across in (0, 2) for up in (1, 3)]
        return min(ends), max(ends)

    left, right = extent(*(text_page.get_charbox(index, loose=True) for index in (word.start(), word.end() - 1)))
    edge, far_edge = extent(page_box)
    text = word[0].encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # PDFium may give surrogate pairs
    baseline = y.value * cos - x.value * sin
    return Line(text, page, far_edge - edge, left - edge, right - edge, baseline, size or 1, right - left)


def _character(text_page: Any, index: int) -> str:
    """Return one character. PDFium's text of a whole page leaves some out, so its indexes would not fit the boxes."""
    character = chr(raw.FPDFText_GetUnicode(text_page, index))
    if character == "\x02" and raw.FPDFText_IsHyphen(text_page, index):  # with no line break after it
        return "\xad"
    is_unknown = _NO_LETTER.match(character) or raw.FPDFText_HasUnicodeMapError(text_page, index)
    return _UNKNOWN if is_unknown else character


def _read_extras(reader: PdfReader, read_attachment: ReadAttachment) -> Iterator[str]:
    """Yield the text of each filled field, annotation and embedded file."""
    notes = [annotation.get_object() for page in reader.pages for annotation in page.annotations or ()]
    if None in notes:  # one is missing
        raise Unreadable(DAMAGED)
    notes = [note for note in notes if isinstance(note, dict)]
    # Joining PDFs often loses the form, and leaves its fields on the pages.
    widgets = [it for note in notes if note.get("/Subtype") == "/Widget" for it in (note, note.get("/Parent")) if it]
    fields = [field.get_object() for field in (*(reader.get_fields() or {}).values(), *widgets)]
    values = dict.fromkeys((_as_text(field.get("/T")), _as_text(field.get("/V"))) for field in fields)
    yield from (f"{name}: {value}" for name, value in values if value)
    yield from (_as_text(note.get("/Contents")) for note in notes if note.get("/Subtype") not in ("/Link", "/Popup"))
    files = [*reader.attachment_list, *(EmbeddedFile("", note["/FS"]) for note in notes if "/FS" in note)]
    for file in files:
        yield read_attachment(file.alternative_name or file.name, file.content, "", None)


def _as_text(value: Any) -> str:
    """Return the text of a string or a stream, or of the choices in a list. A signature or a tick has none."""
    value = value.get_object() if isinstance(value, IndirectObject) else value
    if isinstance(value, list):
        return ", ".join(map(_as_text, value))
    if isinstance(value, StreamObject):
        value = create_string_object(value.get_data())
    if isinstance(value, bytes):
        value = value.decode()
    return value if isinstance(value, str) and not isinstance(value, NameObject) else ""


@dataclass
class Line:
    """A line of a page, or of a table's cell. Its measures are in points, from the page's bottom left."""

    text: str
    page: int
    page_width: float
    left: float
    right: float
    baseline: float
    size: float  # of its font
    first_word_width: float
    reversed_from: int | None = None  # where in `text` a run of right-to-left words starts, if the line ends in one

    def is_beside(self, word: Line, *, has_space: bool) -> bool:
        """Tell whether a word continues this line. A space that the file has written may be stretched to justify it."""
        gap = max(word.left - self.right, self.left - word.right) / self.size
        is_near = gap < MIN_CELL_GAP * (2 if has_space else 1) or bool(_LIST_MARKER.fullmatch(self.text))
        return is_near and abs(word.baseline - self.baseline) < 0.7 * max(word.size, self.size)

    def extend(self, word: Line, *, touches: bool) -> None:
        """Add a word to the line."""
        if word.size > self.size and " " not in self.text:  # the line began with a bullet or a note's number
            self.size, self.baseline = word.size, word.baseline
        if not _is_right_to_left(word.text) or word.left < self.left:
            self.reversed_from = None
        elif self.reversed_from is None and not touches:
            last = self.text.rpartition(" ")[2]
            self.reversed_from = len(self.text) - len(last) if _is_right_to_left(last) else None
        if self.reversed_from is None or touches:
            self.text += word.text if touches else f" {word.text}"
        else:  # in a left-to-right line, the words of an Arabic or Hebrew name come as they stand, the last first
            self.text = f"{self.text[: self.reversed_from]}{word.text} {self.text[self.reversed_from :]}"
        self.left, self.right = min(self.left, word.left), max(self.right, word.right)


def _is_right_to_left(word: str) -> bool:
    return not word.isascii() and any(unicodedata.bidirectional(letter) in ("R", "AL") for letter in word)


def _take_out_running_lines(lines: list[Line]) -> tuple[list[Line], list[Line]]:
    """Return the lines without the running headers and footers that interrupt a sentence, and those."""
    pages = [list(page) for _, page in groupby(lines, key=lambda line: line.page)]
    places = {id(line): (re.sub(r"\d+", "0", line.text), round(line.baseline)) for line in lines}
    counts = Counter(places.values())
    bodies = [[line for line in page if counts[places[id(line)]] < max(2, len(pages) // 3)] for page in pages]
    running: list[Line] = []
    for (page, body), (next_page, next_body) in pairwise(zip(pages, bodies, strict=True)):
        if body and next_body and len(body[-1].text) >= MIN_WRAPPED_CHARACTERS and body[-1].text[-1] not in ".!?:":
            bottom, top = min(line.baseline for line in body), max(line.baseline for line in next_body)
            between = [it for it in page if it.baseline < bottom] + [it for it in next_page if it.baseline > top]
            running += between if len(between) <= MAX_RUNNING_LINES else []
    taken = set(map(id, running))
    return [line for line in lines if id(line) not in taken], running


def join_lines(lines: list[Line]) -> str:
    """Return the text with a line for each paragraph, list item and line of an address."""
    lines, running = _take_out_running_lines(lines)
    margins: dict[int, float] = {}
    for line in lines:
        line.text = _LAST_HYPHEN.sub(_BREAK, line.text)
        margins[line.page] = max(line.right, margins.get(line.page, MIN_TEXT_WIDTH * line.page_width))
    pieces = []
    for block, following in pairwise([*_blocks(lines), []]):
        # Only prose shows where its own column ends. The longest line of an address would pass for a full one.
        is_prose = any(_runs_on(*pair) for pair in pairwise(block))
        margin = max(line.right for line in block) if is_prose else margins[block[0].page]
        for line, below in pairwise(block):
            is_wide = is_prose or line.right - line.left > line.page_width / 2
            pieces += [line.text, " " if is_wide and _is_full(line, below, margin) else "\n"]
        # A sentence may go on at the top of the next column or page.
        last = block[-1]
        goes_on = following and following[0].baseline > last.baseline + last.size and last.text[-1] not in ".!?:"
        pieces += [last.text, " " if goes_on and is_prose and _is_full(last, following[0], margin) else "\n\n"]
    return _mend_words("".join([*pieces, *(f"{line.text}\n" for line in running)]))


def _blocks(lines: list[Line]) -> Iterator[list[Line]]:
    """Yield each run of lines that stand evenly below one another."""
    block = lines[:1]
    for line, below in pairwise(lines):
        pitch = line.baseline - below.baseline
        usual = block[-2].baseline - line.baseline if len(block) > 1 else pitch
        is_below = 0 < pitch < MAX_LINE_PITCH * line.size and below.left < line.right and line.left < below.right
        if not is_below or pitch > usual + line.size / 4:
            yield block
            block = []
        elif pitch < usual - line.size / 4:  # the wider gap above was between paragraphs
            yield block[:-1]
            block = [line]
        block.append(below)
    yield from filter(None, [block])


def _runs_on(line: Line, below: Line) -> bool:
    """Tell whether a long line ends inside a sentence: on a word such as "of", or before one in lower case."""
    if len(line.text) < MIN_WRAPPED_CHARACTERS or _LIST_MARKER.match(below.text):
        return False
    last, first = line.text.split()[-1], below.text.split()[0]
    return (len(last) <= 3 and last.isalpha() and last.islower()) or (
        first.islower() and bool(_PLAIN_WORD.fullmatch(first))
    )


def _is_full(line: Line, following: Line, margin: float) -> bool:
    """Tell whether a line ends only because the next word would not have fitted."""
    is_alike = abs(line.size - following.size) < line.size / 8 and not _LIST_MARKER.match(following.text)
    return is_alike and line.right + 0.6 * line.size + following.first_word_width > margin  # with the widest space


def _mend_words(text: str) -> str:
    """Put loose accents on their letters, and join the words that a hyphen at the end of a line has broken."""
    text = _LOOSE_ACCENT.sub(lambda it: unicodedata.normalize("NFC", it[2].replace("ı", "i") + _ACCENTS[it[1]]), text)
    words = set(re.findall(r"\w+(?:-\w+)*", text.lower())) if _BREAK in text else set()

    def join(broken: re.Match[str]) -> str:
        """Spell a word as it is elsewhere, or else keep the hyphen unless plain lower-case letters follow it."""
        head, tail = (part.strip(".,;:!?()[]'\"‘’“”").removesuffix("’s") for part in broken.groups())
        is_syllable = (head + tail).isalpha() and tail.islower() and f"{head}-{tail}".lower() not in words
        return ("" if is_syllable or (head + tail).lower() in words else "-").join(broken.groups())

    return _BROKEN_WORD.sub(join, text).replace(f"{_BREAK} ", "-").replace(_BREAK, "-")
