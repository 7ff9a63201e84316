"""Read plain text, HTML and mail, with the standard library."""

import codecs
import io
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email import errors, message_from_bytes
from email.header import decode_header
from email.message import Message
from html.parser import HTMLParser
from pathlib import Path
from typing import IO, cast

from ner_trainer.data.documents.limits import (
    DAMAGED,
    ENCRYPTED,
    MAX_LOGO_BYTES,
    NOT_TEXT,
    ONLY_PICTURES,
    ReadAttachment,
    Unreadable,
)
from ner_trainer.data.files import TextFile

# Mail programs and web pages name the first, and write the second.
_SUPERSETS = {"iso8859-1": "cp1252", "gb2312": "gb18030", "gbk": "gb18030", "euc_kr": "cp949", "shift_jis": "cp932"}
_MARKS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
_ARMOURED = re.compile(r"^-----BEGIN (?:PGP MESSAGE|AGE ENCRYPTED FILE)-----\s*$", re.MULTILINE)
_TYPOGRAPHY = str.maketrans(
    {
        **{ligature: unicodedata.normalize("NFKC", ligature) for ligature in "ﬀﬁﬂﬃﬄﬅﬆ"},
        **dict.fromkeys("\xa0\u2007\u202f", " "),
        **dict.fromkeys("\u2010\u2011", "-"),
        "\xad": "",
    }
)

_DECLARED_CHARSET = re.compile(rb"""<(?:meta[^<>]+charset|\?xml[^<>]+encoding)\s*=\s*["']?([\w-]+)""", re.IGNORECASE)
_NOT_SHOWN = ("script", "style", "xml")  # Word keeps its settings in the last
_LINE_BREAKS = {  # how many stand on either side of an element
    **dict.fromkeys(("p", "h1", "h2", "h3", "h4", "h5", "h6", "blockquote", "pre", "table", "title", "hr"), 2),
    **dict.fromkeys(("div", "ul", "ol", "li", "dl", "dt", "dd", "tr", "td", "th", "caption", "address", "center"), 1),
    **dict.fromkeys(("article", "aside", "footer", "header", "main", "nav", "section", "figure", "figcaption"), 1),
    **dict.fromkeys(("form", "fieldset", "legend", "input", "button", "option", "textarea", "details", "summary"), 1),
    **dict.fromkeys(("body", "dialog", "noscript", "template", "text"), 1),
}
_STYLED_AS_BLOCK = re.compile(r"display\s*:\s*(?:block|flex|grid|table|list-item)", re.IGNORECASE)
_BOXES = ("a", "label", "span")  # style sheets often set these apart
_UNTYPED_INPUTS = ("hidden", "password", "checkbox", "radio", "submit", "reset", "button", "image")


_HEADER = re.compile(r"(?:resent-)?(?:from|sender|to|cc|bcc|reply-to|date|subject)|organization", re.IGNORECASE)
_BODIES = ("text/plain", "text/html")
_SIGNATURES = ("application/pkcs7-signature", "application/x-pkcs7-signature", "application/pgp-signature")
_TRANSFER_ENCODINGS = ("", "7bit", "8bit", "binary", "base64", "quoted-printable")


def check_is_text(text: str) -> None:
    """Refuse decoded bytes that are binary, or that hold an encrypted message."""
    # One random byte in twelve is a control code. A download that broke off may leave zeros.
    if "\0" * 4 in text or _CONTROL.subn("", text)[1] > len(text) / 50:
        raise Unreadable(NOT_TEXT)
    if _ARMOURED.search(text):
        raise Unreadable(ENCRYPTED)


def tidy(text: str) -> str:
    """Undo typography that would hide a name from a model or a list of terms, and drop spare blank space."""
    lines = "\n".join(line.rstrip() for line in text.translate(_TYPOGRAPHY).splitlines())
    return re.sub(r"\n{3,}", "\n\n", lines).strip()


class _Bytes(TextFile):
    """Bytes in memory, whose encoding is detected as a file's is."""

    def __init__(self, data: bytes, encoding: str | None) -> None:
        super().__init__(Path(), encoding, warn=lambda guess: None)
        self.data = data

    @contextmanager
    def _open_bytes(self, *, check_size: bool = True) -> Iterator[IO[bytes]]:
        yield io.BytesIO(self.data)


class Decoder:
    """Decodes the texts of one document, and notes the encodings that it had to guess."""

    def __init__(self, encoding: str | None) -> None:
        self.encoding = encoding
        self.guesses: list[str] = []

    def decode(self, data: bytes, declared: str | None) -> str:
        """Decode bytes by their BOM or their declared charset, or else by the stated or the detected encoding."""
        name = "ascii"
        with suppress(LookupError):
            name = codecs.lookup(declared or name).name
        name = next((marked for mark, marked in _MARKS.items() if data.startswith(mark)), _SUPERSETS.get(name, name))
        # These two labels are often a program's default, and hardly any text in cp1252 is also valid UTF-8.
        for encoding in ("utf-8", name) if name in ("ascii", "cp1252") else (name,):
            with suppress(LookupError, UnicodeError):
                return data.decode(encoding)
        file = _Bytes(data, self.encoding)
        if not self.encoding and file.is_binary:
            raise Unreadable(NOT_TEXT)
        if not self.encoding and file.encoding not in ("utf-8", *self.guesses):
            self.guesses.append(file.encoding)
        try:
            return data.decode(file.encoding)
        except UnicodeError:
            raise Unreadable(
                f"has bytes that are not {file.encoding}. Fetch it again, or pass its --encoding"
            ) from None


def read_html(data: bytes, decoder: Decoder, charset: str | None = None, *, is_file: bool = True) -> str:
    """Return the text of a page. One that `is_file`, unlike the body of a mail, must be complete and have text."""
    if not charset and (declared := _DECLARED_CHARSET.search(data)):
        charset = declared[1].decode().lower().replace("utf-16", "utf-8")  # UTF-16 would not have matched
    check_is_text(markup := decoder.decode(data, charset))
    page = _Page()
    page.feed(markup + "\n")
    if page.rawdata.startswith("<") or page.hidden_by:  # it ends inside a tag, a comment or a script
        raise Unreadable(DAMAGED)
    page.close()
    if is_file and page.is_open:
        raise Unreadable("is cut short: it has no </html>. Fetch it again, or add that tag if nothing is missing")
    if is_file and page.has_pictures and not page.has_body_text:
        raise Unreadable(ONLY_PICTURES)
    return re.sub(r"(?<=\n) +", "", "".join(page.pieces))


class _Page(HTMLParser):
    """Collects a page's text, with the line breaks that a browser would show and each table cell on its own line."""

    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self.hidden_by: str | None = None
        self.is_open = self.has_pictures = self.has_body_text = False
        self._in_title = self._is_preformatted = False
        self._breaks = 0  # those that the next text must follow
        self._box_has_ended = False  # since the last text
        self._open_boxes: list[bool] = []  # whether each is styled as a block

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._pass_tag(tag, opens=True)
        self.is_open |= tag == "html"
        self.has_pictures |= tag == "img"
        if tag in _BOXES:
            self._open_boxes.append(is_block := bool(_STYLED_AS_BLOCK.search(dict(attrs).get("style") or "")))
            self._breaks = max(self._breaks, int(is_block))
        if tag == "br":
            self._breaks += 1
        elif tag == "input" and (dict(attrs).get("type") or "").lower() not in _UNTYPED_INPUTS:
            self.handle_data(dict(attrs).get("value") or "")
            self._pass_tag(tag, opens=False)

    def handle_endtag(self, tag: str) -> None:
        self._pass_tag(tag, opens=False)
        self.is_open &= tag not in ("html", "body")
        if tag in _BOXES and self._open_boxes:
            self._breaks, self._box_has_ended = max(self._breaks, int(self._open_boxes.pop())), True

    def handle_data(self, data: str) -> None:
        """Add text. Outside <pre>, a run of blank space is one space, even across tags."""
        if not self._is_preformatted:
            data = re.sub(r"[ \t\r\n\f]+", " ", data)
            if self._breaks or not self.pieces or self.pieces[-1].endswith(" "):
                data = data.lstrip(" ")
        if data and not self.hidden_by:
            # A capital straight after a box's lower-case letter starts a new word, as in a row of links.
            is_apart = self._box_has_ended and data[0].isupper() and self.pieces and self.pieces[-1][-1].islower()
            self.pieces.append(("\n" * self._breaks or " " * bool(is_apart)) + data)
            self._breaks, self._box_has_ended = 0, False
            self.has_body_text |= not (self._in_title or data.isspace())

    def _pass_tag(self, tag: str, *, opens: bool) -> None:
        """Note what an element's start or end means for the text after it."""
        self._breaks = max(self._breaks, _LINE_BREAKS.get(tag, 0))
        if tag in _NOT_SHOWN and self.hidden_by in (None, tag):
            self.hidden_by = tag if opens else None
        elif tag in ("pre", "textarea"):
            self._is_preformatted = opens
        elif tag == "title":
            self._in_title = opens


def read_mail(data: bytes, decoder: Decoder, read_attachment: ReadAttachment) -> str:
    """Return the text of a mail and of all that it carries."""
    if not re.search(rb"\n\r?\n", data):  # it ends among its headers
        raise Unreadable(DAMAGED)
    return _Mail(decoder, read_attachment).read_message(message_from_bytes(data.removeprefix(b"\xef\xbb\xbf")))


class _Mail:
    """Walks the parts of a mail."""

    def __init__(self, decoder: Decoder, read_attachment: ReadAttachment) -> None:
        self.decoder, self.read_attachment = decoder, read_attachment

    def read_message(self, message: Message) -> str:
        """Return the headers that people read, and then the content."""
        charset = next(filter(None, message.get_charsets()), None)
        headers = [
            f"{name}: {self._decode_header(value, charset)}"
            for name, value in message.raw_items()
            if _HEADER.fullmatch(name)
        ]
        if not headers:
            raise Unreadable(DAMAGED)
        content = self._read_part(message)
        if not content.strip() and any(part.get_content_maintype() == "image" for part in message.walk()):
            raise Unreadable(ONLY_PICTURES)
        return "\n".join([*headers, "", content])

    def _decode_header(self, value: str, charset: str | None) -> str:
        """Decode a header as free text, since parsing its addresses would drop a name in a comment."""
        if not value.isascii():
            value = self.decoder.decode(value.encode(errors="surrogateescape"), charset)
        return "".join(
            piece
            if isinstance(piece, str)
            else self.decoder.decode(piece, own)
            if own
            else piece.decode("raw-unicode-escape")
            for piece, own in decode_header(re.sub(r"\s*\n\s*", " ", value))
        )

    def _read_part(self, part: Message) -> str:
        """Return the text of any part."""
        kind = part.get_content_type()
        if kind == "multipart/encrypted" or kind.endswith("pkcs7-mime"):
            is_signed = part.get_param("smime-type") == "signed-data"
            raise Unreadable("is wrapped in an S/MIME signature. Save it without one" if is_signed else ENCRYPTED)
        if not part.is_multipart():
            return "" if kind in _SIGNATURES else self._read_leaf(part)
        _check_defects(part)
        children = cast(list[Message], part.get_payload())
        if kind in ("message/rfc822", "message/global"):
            return self.read_message(children[0])
        if kind.startswith("message/"):  # a report of delivery, which is all fields
            return "\n".join(map(str, children))
        return "\n\n".join(
            self._choose_reading(children) if kind == "multipart/alternative" else map(self._read_part, children)
        )

    def _choose_reading(self, alternatives: list[Message]) -> Iterator[str]:
        """Yield the last and richest reading that is no stub, and whatever is not a body, such as an invitation."""
        readings = [""]
        others: list[str] = []
        for part in alternatives:
            is_body = part.is_multipart() or (part.get_content_type() in _BODIES and not part.get_filename())
            (readings if is_body else others).append(self._read_part(part))
        most_words = max(len(text.split()) for text in readings)
        yield next(text for text in reversed(readings) if 2 * len(text.split()) >= most_words)
        yield from others

    def _read_leaf(self, part: Message) -> str:
        """Return the text of a body or an attachment. A logo has none."""
        data, kind, charset = _payload(part), part.get_content_type(), part.get_content_charset()
        name = self._decode_header(part.get_filename(""), None)
        # Some mail programs give every attachment a Content-ID.
        is_inline = "Content-ID" in part and part.get_content_disposition() != "attachment"
        if kind.startswith("image/") and is_inline and len(data) <= MAX_LOGO_BYTES:
            return ""
        if name or kind not in _BODIES:
            return self.read_attachment(name, data, kind, charset)
        if kind == "text/html":
            text = read_html(data, self.decoder, charset, is_file=False)
        else:
            text = self.decoder.decode(data, charset).replace("\r\n", "\n")
        if str(part.get_param("format")).lower() == "flowed":
            text = _unflow(text, delete_space=str(part.get_param("delsp")).lower() == "yes")
        check_is_text(text)
        return text


def _payload(part: Message) -> bytes:
    """Return a part's bytes, without their transfer encoding."""
    encoding = str(part.get("Content-Transfer-Encoding", "")).strip().lower()
    if encoding not in _TRANSFER_ENCODINGS:
        raise Unreadable("has a part in an unknown transfer encoding. Save it again from a mail program")
    if encoding:  # with a space after its name, `email` would leave the part encoded
        part.replace_header("Content-Transfer-Encoding", encoding)
    data = cast(bytes, part.get_payload(decode=True))
    _check_defects(part)
    return data


def _check_defects(part: Message) -> None:
    """Refuse a part that `email` has read only by guessing."""
    if any(not isinstance(defect, errors.InvalidMultipartContentTransferEncodingDefect) for defect in part.defects):
        raise Unreadable(DAMAGED)


def _unflow(text: str, *, delete_space: bool) -> str:
    """Join the lines that format=flowed has wrapped (RFC 3676), which `email` leaves as they are."""
    pieces, open_quotes = [], None
    for line in text.split("\n"):
        quotes = line[: len(line) - len(line.lstrip(">"))]
        words = line[len(quotes) :].removeprefix(" ")
        if quotes != open_quotes:
            pieces.append(f"\n{quotes} " if quotes else "\n")
        flows = words.endswith(" ") and words != "-- "
        pieces.append(words[:-1] if flows and delete_space else words)
        open_quotes = quotes if flows else None
    return "".join(pieces)
