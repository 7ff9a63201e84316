"""Read a Word file.

python-docx opens the package. Its paragraphs leave out notes, text boxes, content controls and tracked insertions, so
the text is taken from each part's XML.
"""

import io
import zipfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from docx.opc.oxml import parse_xml
from docx.opc.pkgreader import PackageReader

from ner_trainer.data.documents import limits
from ner_trainer.data.documents.limits import DAMAGED, ENCRYPTED, ONLY_PICTURES, ReadAttachment, Unreadable

_OLE_MAGIC = b"\xd0\xcf\x11\xe0"
# Parts, by the last word of their relationship. Those with text are read in this order.
_WITH_TEXT = ("header", "officeDocument", "diagramData", "chart", "footnotes", "endnotes", "comments", "footer")
_EMBEDDED = ("aFChunk", "oleObject", "package")
_CHARACTERS = {"br": "\n", "cr": "\n", "tab": "\t", "ptab": "\t", "noBreakHyphen": "-"}
# Deleted text would run into its replacement. Properties list tab stops, and ruby spells a word a second time.
_SKIPPED = ("del", "moveFrom", "pPr", "rt")


def read_docx(data: bytes, read_attachment: ReadAttachment) -> str:
    """Return the text of a Word file, with its tracked changes accepted, and that of the files embedded in it."""
    if data.startswith(_OLE_MAGIC):
        raise Unreadable(f"{ENCRYPTED}. If it is an old .doc, save it as .docx")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if any(member.flag_bits & 1 for member in archive.infolist()):
            raise Unreadable(ENCRYPTED)
        if sum(member.file_size for member in archive.infolist()) > limits.MAX_UNPACKED_BYTES:
            raise Unreadable(limits.UNPACKS_TOO_FAR)
    texts: dict[str, list[str]] = {role: [] for role in _WITH_TEXT + _EMBEDDED}
    has_pictures = False
    for name, content_type, relationship, blob in PackageReader.from_file(io.BytesIO(data)).iter_sparts():
        role = relationship.rpartition("/")[2]
        has_pictures |= role == "image"
        if role == "officeDocument" and "word" not in content_type:
            raise Unreadable(DAMAGED)
        if role in _WITH_TEXT:
            texts[role].append(_read_part(blob))
        elif role in _EMBEDDED:
            texts[role].append(read_attachment(PurePosixPath(name).name, blob, content_type, None))
    if not texts["officeDocument"]:
        raise Unreadable(DAMAGED)
    if has_pictures and not "".join(texts["officeDocument"] + texts["aFChunk"]).strip():
        raise Unreadable(ONLY_PICTURES)
    # A first page and the others often have the same header.
    return "\n\n".join(text for of_role in texts.values() for text in dict.fromkeys(of_role))


def _read_part(xml: bytes) -> str:
    root = parse_xml(xml)
    if root.getroottree().docinfo.doctype:  # Word writes none, and its entities would be left out of the text
        raise Unreadable("declares XML entities, which no word processor does. Save it again")
    return "".join(_read_element(root, []))


def _read_element(element: Any, boxes: list[str]) -> Iterator[str]:
    """Yield an element's text. That of a text box goes to `boxes`, so that it cannot split its paragraph's words."""
    for child in element.iterchildren("{*}*"):
        tag = child.tag.rpartition("}")[2]
        if tag == "t":
            yield child.text or ""
        elif tag == "v":  # a chart's label or value
            yield f"{child.text or ''}\n"
        elif tag in _CHARACTERS:
            yield _CHARACTERS[tag]
        elif tag == "p":
            own_boxes: list[str] = []
            yield from [*_read_element(child, own_boxes), "\n", *own_boxes]
        elif tag == "txbxContent":
            boxes.extend(_read_element(child, []))
        elif tag == "AlternateContent":  # the same thing, for newer and for older programs
            yield from _read_element(child[0], boxes)
        elif tag not in _SKIPPED:
            yield from _read_element(child, boxes)
