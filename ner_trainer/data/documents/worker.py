"""The process that parses documents for `DocumentReader`. It reads requests and writes answers, a line of JSON each."""

import faulthandler
import json
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any

import psutil

from ner_trainer.data.documents import limits
from ner_trainer.data.documents.limits import KINDS, Unreadable
from ner_trainer.data.documents.text import Decoder, check_is_text, read_html, read_mail, tidy
from ner_trainer.data.records import quoted
from ner_trainer.errors import InputError, require_extra

_LIBRARIES = {"docx": ("docx",), "pdf": ("pypdfium2", "pypdf", "cryptography")}
# The kinds of attachments, by suffix or else by content type. JSON, RTF and the like are text too, but escape letters.
_ATTACHMENTS = {
    **KINDS,
    **dict.fromkeys((".txt", ".csv", ".tsv", ".log", "text/plain", "text/csv", "text/rfc822-headers"), "text"),
    **dict.fromkeys((".ics", "text/calendar"), "calendar"),
    "application/pdf": "pdf",
    "application/vnd.openxmlformats-officedocument.wordprocessingml.document": "docx",
    "message/rfc822": "mail",
    "text/html": "html",
}


def serve(parent_id: int) -> None:
    """Answer requests until the parent closes the pipe or ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash must not write the document to disk
    threading.Thread(target=_exit_with, args=[psutil.Process(parent_id)], daemon=True).start()
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that nothing that a library prints is taken for an answer
    print(json.dumps({"pid": os.getpid()}), file=answers, flush=True)
    for request in sys.stdin.buffer:
        # This timer needs no GIL, so it ends even an orphan whose parser keeps `_exit_with` from running.
        faulthandler.dump_traceback_later(2 * limits.MAX_SECONDS, exit=True)
        print(json.dumps(_answer(*json.loads(request))), file=answers, flush=True)
        faulthandler.cancel_dump_traceback_later()


def _exit_with(parent: psutil.Process) -> None:
    """End this process once the parent has ended, even in the middle of a file."""
    with suppress(psutil.NoSuchProcess):
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)


def _answer(path: str, kind: str, encoding: str | None) -> dict[str, Any]:
    """Return a file's text and the encodings that were guessed, or else the reason to refuse it."""
    decoder = Decoder(encoding)
    try:
        text = _Document(decoder).read(Path(path).read_bytes(), kind)
    except OSError as error:
        return {"refusal": f"cannot be read: {error.strerror}. Check the path and its permissions"}
    except Unreadable as error:
        return {"refusal": str(error)}
    return {"text": text, "guesses": decoder.guesses}


class _Document:
    """Reads one file, or an attachment `depth` levels inside one."""

    def __init__(self, decoder: Decoder, depth: int = 0) -> None:
        self.decoder, self.depth = decoder, depth

    def read(self, data: bytes, kind: str, charset: str | None = None) -> str:
        """Return the text of a document of this kind."""
        try:
            for module in _LIBRARIES.get(kind, ()):
                require_extra(module, "documents", f"is a .{kind} file. Reading it")
        except InputError as error:
            raise Unreadable(str(error)) from None
        with _refusing_failures():
            text = self._parse(data, kind, charset)
        if len(text) > limits.MAX_CHARACTERS:
            raise Unreadable(limits.TOO_LONG)
        return tidy(text)

    def _parse(self, data: bytes, kind: str, charset: str | None) -> str:
        match kind:
            case "pdf":
                from ner_trainer.data.documents.pdf import read_pdf

                return read_pdf(data, self._read_attachment)
            case "docx":
                from ner_trainer.data.documents.word import read_docx

                return read_docx(data, self._read_attachment)
            case "mail":
                return read_mail(data, self.decoder, self._read_attachment)
            case "html":
                return read_html(data, self.decoder, charset)
        check_is_text(text := self.decoder.decode(data, charset))
        if kind == "calendar":  # it folds its lines in the middle of words, and escapes line breaks and commas
            text = re.sub(r"\r?\n[ \t]", "", text)
            return re.sub(r"\\(.)", lambda escape: "\n" if escape[1] in "nN" else escape[1], text)
        return text

    def _read_attachment(self, name: str, data: bytes, content_type: str, charset: str | None) -> str:
        """Return an attachment's text under a line that names it, or refuse the whole document."""
        kind = _ATTACHMENTS.get(PurePath(name).suffix.lower()) or _ATTACHMENTS.get(content_type)
        try:
            if kind is None:
                raise Unreadable("is of a kind that is not read. Remove it, or replace it with its text")
            if self.depth == limits.MAX_DEPTH:
                raise Unreadable(f"lies more than {limits.MAX_DEPTH} attachments deep. Save it as a file of its own")
            text = _Document(self.decoder, self.depth + 1).read(data, kind, charset)
        except Unreadable as error:
            raise Unreadable(f"has the attachment {quoted(name or content_type, 200)}, which {error}") from None
        return f"Attachment: {name}\n\n{text}" if name else text


@contextmanager
def _refusing_failures() -> Iterator[None]:
    """Turn whatever a parser raises into a refusal. Its own words are dropped, since they may quote the document."""
    try:
        yield
    except Unreadable:
        raise
    except ImportError as error:
        raise Unreadable(f"needs {error.name}, which cannot be imported. Install the documents extra again") from None
    except Exception:
        raise Unreadable(limits.DAMAGED) from None
