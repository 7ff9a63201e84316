"""What counts as a document, how large one may be, and how a parser refuses one."""

from collections.abc import Callable

from ner_trainer.errors import InputError

MAX_BYTES = 50 * 2**20
MAX_UNPACKED_BYTES = 200 * 2**20  # of a .docx, or of the content and fonts of a PDF
MAX_CHARACTERS = 5_000_000
MAX_SECONDS = 60
MAX_MEMORY = 2**30  # the worker's resident bytes
MAX_DEPTH = 5  # of attachments inside attachments
MAX_LOGO_BYTES = 32 * 2**10  # a larger picture in a mail may be a screenshot or a scan

KINDS = {
    **dict.fromkeys((".md", ".markdown"), "text"),
    **dict.fromkeys((".html", ".htm", ".xhtml"), "html"),
    **dict.fromkeys((".docx", ".docm"), "docx"),
    ".eml": "mail",
    ".pdf": "pdf",
}

# Each of these follows the file's name in a message.
DAMAGED = "is cut short or damaged, or is not what its name says. Fetch or save it again"
ENCRYPTED = "is encrypted. Save a copy that needs no password or key"
NOT_TEXT = "is not text: it is encrypted, damaged, or not what its name says. Save it again as UTF-8"
TOO_LONG = f"has more than {MAX_CHARACTERS:,} characters. Split it"
UNPACKS_TOO_FAR = f"unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB. Split it, or save it as text"
ONLY_PICTURES = "has pictures and no text. Run OCR on them, or leave the file out"

# From an attachment's name, bytes, content type and charset to its text.
ReadAttachment = Callable[[str, bytes, str, str | None], str]


class Unreadable(InputError):
    """A document cannot be read whole. The message lacks its subject, which the caller knows, and quotes no content."""
