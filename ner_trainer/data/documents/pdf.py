"""Read a PDF.

PDFium finds the characters and where they stand, but hides damage. pypdf finds that, and reads what is not on a page.
"""

import io
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import pypdf
import pypdfium2
from pypdfium2 import raw

from ner_trainer.data.documents.limits import DAMAGED, ENCRYPTED, Unreadable


def read_pdf(data: bytes, read_attachment: Callable[[str, bytes, str, str | None], str]) -> str:
    """Return the text of a PDF."""
    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        raise Unreadable(
            ENCRYPTED if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY) else DAMAGED
        ) from None
    return "\n\n".join(page.get_textpage().get_text_range() for page in document)
