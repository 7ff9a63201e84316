"""An invented letter, a way to save any text in each format of document, and files that must be refused."""

import html
import random
import zipfile
import zlib
from email.message import EmailMessage
from pathlib import Path

from ner_trainer.data.documents.limits import MAX_BYTES, MAX_CHARACTERS, MAX_UNPACKED_BYTES

SUFFIXES = (".md", ".eml", ".html", ".docx", ".pdf")
HEADERS = "Subject: a letter\n\n"  # what `save_as` puts before the text of a mail
LETTER = """\
Marlin Engines Ltd
14 Harbour Road
Thornwick

Dear Ms Okafor,

Thank you for your letter about the office in Lisbon. I have passed it to our finance director, Griffith Müller-Hale, \
who will fly from Sheffield on Monday to meet Sofia Lindqvist and her colleagues at the Northfield Savings Bank before \
the contract is signed.

Please send the following to Tomas Brandt at tomas.brandt@example.com:
- the lease for the warehouse in Porto
- the report by Amara Singh

Yours sincerely,
Ada Lovelace"""


def save_as(text: str, path: Path) -> Path:
    """Save a plain text in the format of the path's suffix, and return the path. A PDF takes only cp1252's letters."""
    paragraphs = ["<br>".join(map(html.escape, paragraph.split("\n"))) for paragraph in text.split("\n\n")]
    match path.suffix.lower():
        case ".eml":
            message = EmailMessage()
            message["Subject"] = "a letter"
            message.set_content(text, cte="quoted-printable")
            path.write_bytes(bytes(message))
        case ".html" | ".htm":
            body = "".join(f"<p>{paragraph}</p>\n" for paragraph in paragraphs)
            path.write_bytes(f'<!DOCTYPE html>\n<html><meta charset="utf-8"><body>\n{body}</body></html>\n'.encode())
        case ".docx":
            import docx

            document = docx.Document()
            for line in text.split("\n"):
                document.add_paragraph(line)
            document.save(str(path))
        case ".pdf":
            from reportlab.lib.styles import ParagraphStyle
            from reportlab.platypus import Paragraph, SimpleDocTemplate

            style = ParagraphStyle("letter", fontSize=11, leading=14, spaceAfter=14)
            SimpleDocTemplate(str(path)).build([Paragraph(it.replace("<br>", "<br/>"), style) for it in paragraphs])
        case _:
            path.write_bytes(text.encode())
    return path


def save_torn(path: Path) -> Path:
    """Save the start of the letter. Plain text shows no tear, so Markdown is cut inside a character."""
    data = save_as(LETTER, path).read_bytes()
    if path.suffix == ".eml":
        message = EmailMessage()
        message["Subject"] = "a letter"
        message.set_content(LETTER)
        message.add_alternative(f"<pre>{LETTER}</pre>", subtype="html")
        data = bytes(message)
    path.write_bytes(data + " Zoë Renée é".encode()[:-1] if path.suffix == ".md" else data[: len(data) * 2 // 3])
    return path


def save_encrypted(path: Path) -> Path:
    """Save a PDF under a password. In the other formats, noise stands for what is encrypted."""
    noise = random.Random(0).randbytes(4096)
    match path.suffix:
        case ".pdf":
            from pypdf import PdfWriter

            writer = PdfWriter(clone_from=save_as(LETTER, path))
            writer.encrypt("secret", algorithm="AES-256")
            writer.write(path)
        case ".eml":
            message = EmailMessage()
            message["Subject"] = "a letter"
            message.set_content(noise, "application", "pkcs7-mime", params={"smime-type": "enveloped-data"})
            path.write_bytes(bytes(message))
        case ".docx":
            path.write_bytes(b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + noise)  # Word encrypts into an OLE container
        case _:
            path.write_bytes(noise)
    return path


def save_oversized(path: Path) -> Path:
    """Save the letter, padded to just over the limit on bytes."""
    with save_as(LETTER, path).open("ab") as file:
        file.truncate(MAX_BYTES + 1)
    return path


def save_swollen(path: Path) -> Path:
    """Save a file within the limit on bytes that unpacks to too much, or has too many characters."""
    blocks = [b" " * 2**20] * (MAX_UNPACKED_BYTES // 2**20 + 1)
    match path.suffix:
        case ".docx":
            with (
                zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive,
                archive.open("word/document.xml", "w") as part,
            ):
                part.writelines(blocks)
        case ".pdf":
            from pypdf import PdfWriter
            from pypdf.generic import NameObject, StreamObject

            packer, writer = zlib.compressobj(), PdfWriter()
            stream = StreamObject()
            stream.set_data(b"".join([*map(packer.compress, blocks), packer.flush()]))
            stream[NameObject("/Filter")] = NameObject("/FlateDecode")
            writer.add_blank_page(595, 842).replace_contents(stream)
            writer.write(path)
        case _:
            save_as(LETTER * (MAX_CHARACTERS // len(LETTER) + 100), path)
    return path
