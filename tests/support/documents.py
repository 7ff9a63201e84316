"""An invented letter, and a way to save any text in each format of document."""

import html
from email.message import EmailMessage
from pathlib import Path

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
