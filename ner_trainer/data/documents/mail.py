"""Read a mail: its headers, one reading of its body, and its attachments."""

import re
from collections.abc import Iterator
from email import errors, message_from_bytes
from email.header import decode_header
from email.message import Message
from typing import cast

from ner_trainer.data.documents.limits import (
    DAMAGED,
    ENCRYPTED,
    MAX_LOGO_BYTES,
    ONLY_PICTURES,
    ReadAttachment,
    Unreadable,
)
from ner_trainer.data.documents.text import Decoder, check_is_text, read_html

_HEADER = re.compile(r"(?:resent-)?(?:from|sender|to|cc|bcc|reply-to|date|subject)|organization", re.IGNORECASE)
_BODIES = ("text/plain", "text/html")
_SIGNATURES = ("application/pkcs7-signature", "application/x-pkcs7-signature", "application/pgp-signature")
_TRANSFER_ENCODINGS = ("", "7bit", "8bit", "binary", "base64", "quoted-printable")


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
