"""Read the plain text of Markdown, mail, HTML, Word and PDF files, or refuse them.

The parsers run in a worker process, which is killed if a file takes too much time or memory. This module imports none.
"""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any, cast

import psutil
from typing_extensions import Self

from ner_trainer.console import log
from ner_trainer.data.documents import limits
from ner_trainer.data.documents.limits import KINDS, Unreadable
from ner_trainer.data.documents.text import check_is_text
from ner_trainer.data.files import CHUNK_SIZE, TextFile
from ner_trainer.data.records import printable
from ner_trainer.errors import InputError

SECONDS_BETWEEN_CHECKS = 0.01
# The worker gets this process's import path, since the package may not be installed.
_START_WORKER = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__}.worker import serve; serve(int(sys.argv[1]))"
_PACKAGE_PARENT = str(Path(__file__).absolute().parents[3])


def is_document(path: Path) -> bool:
    """Tell whether the file's suffix is that of a format which `DocumentReader` reads."""
    return path.suffix.lower() in KINDS


class DocumentReader:
    """Reads documents one at a time. `encoding` is for text that is not UTF-8 and declares no charset."""

    def __init__(self, encoding: str | None) -> None:
        self.encoding = encoding
        self._worker: _Worker | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the worker. Another starts if it is needed again."""
        if self._worker:
            self._worker.stop()
            self._worker = None

    def read(self, path: Path) -> str:
        """Return a document's plain text, or raise an `InputError` that names the file."""
        name, kind = printable(str(path)), KINDS[path.suffix.lower()]
        try:
            _check_file(path)
            text, guesses = self._read_markdown(path) if kind == "text" else self._read_in_worker(path, kind)
        except Unreadable as error:
            raise InputError(f"{name} {error}.") from None
        for encoding in guesses:
            log.warning(f"{name} is not UTF-8, and was read as {encoding}. If that is wrong, pass --encoding.")
        return text

    def _read_markdown(self, path: Path) -> tuple[str, list[str]]:
        """Return the text as it is written, and its encoding if that was guessed."""
        guesses: list[str] = []  # `TextFile`'s own warning quotes a word of the text
        file = TextFile(path, self.encoding, guesses.append)
        if not self.encoding and file.is_binary:
            raise Unreadable(limits.NOT_TEXT)
        text = "".join(islice(file.chunks(keep_cr=True), limits.MAX_CHARACTERS // CHUNK_SIZE + 1))
        if len(text) > limits.MAX_CHARACTERS:
            raise Unreadable(limits.TOO_LONG)
        check_is_text(text)
        return text, [file.encoding for _ in guesses]

    def _read_in_worker(self, path: Path, kind: str) -> tuple[str, list[str]]:
        """Return the text that the worker finds, and the encodings that it guessed."""
        try:
            self._worker = self._worker or _Worker()
            answer = self._worker.ask([str(path.absolute()), kind, self.encoding])
        except BaseException:  # also Ctrl-C, after which the answer would be taken for the next file's
            self.close()
            raise
        if self._worker.memory() > limits.MAX_MEMORY / 4:  # what one file leaves must not count against the next
            self.close()
        if "refusal" in answer:
            raise Unreadable(answer["refusal"])
        return answer["text"], answer["guesses"]


def _check_file(path: Path) -> None:
    """Refuse a file that is missing or too large, without opening it."""
    try:
        size = path.stat().st_size
    except OSError as error:
        raise Unreadable(f"cannot be read: {error.strerror}. Check the path") from None
    if size > limits.MAX_BYTES:
        raise Unreadable(f"is larger than {limits.MAX_BYTES >> 20} MiB. Split it, or save it as text")


class _Worker:
    """A process that answers each line of JSON with one, within the limits on time and memory."""

    def __init__(self) -> None:
        paths = sys.path if _PACKAGE_PARENT in sys.path else [_PACKAGE_PARENT, *sys.path]
        self._child = subprocess.Popen(
            [sys.executable, "-B", "-c", _START_WORKER, str(os.getpid()), *paths],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a parser's complaints quote the document
        )
        self._requests, self._answers = cast(IO[bytes], self._child.stdin), cast(IO[bytes], self._child.stdout)
        self._listener = ThreadPoolExecutor(1)  # on Windows, a pipe cannot be read with a timeout
        self._process: psutil.Process | None = None

    def ask(self, request: list[Any]) -> dict[str, Any]:
        """Send a request and return its answer. After an `Unreadable`, the worker must be stopped."""
        if self._process is None:
            # On Windows the child of a virtual environment is only a launcher, so the worker says which process it is.
            self._process = psutil.Process(self._receive()["pid"])
        with suppress(OSError):  # it has died, which `_receive` reports
            self._requests.write(json.dumps(request).encode() + b"\n")
            self._requests.flush()
        return self._receive()

    def memory(self) -> int:
        """Return the worker's resident bytes, or 0 if it is not running."""
        with suppress(psutil.Error):
            return self._process.memory_info().rss if self._process else 0
        return 0

    def stop(self) -> None:
        """Kill the process, and release its pipes."""
        if self._process:
            with suppress(psutil.Error):
                self._process.kill()
        self._child.kill()
        self._child.wait()
        with suppress(OSError):
            self._requests.close()
        self._listener.shutdown()
        self._answers.close()

    def _receive(self) -> dict[str, Any]:
        """Wait for the next answer, and watch the limits meanwhile."""
        line, deadline = self._listener.submit(self._answers.readline), time.monotonic() + limits.MAX_SECONDS
        while not wait([line], SECONDS_BETWEEN_CHECKS).done:
            if self.memory() > limits.MAX_MEMORY:
                raise Unreadable(
                    f"needs over {limits.MAX_MEMORY >> 20} MiB of memory to read. Split it, or save it as text"
                )
            if time.monotonic() > deadline:
                raise Unreadable(f"takes over {limits.MAX_SECONDS} seconds to read. Split it, or save it as text")
        if not line.result().endswith(b"\n"):
            raise Unreadable("was not read, since the process that parses it ended. Try again, or save it as text")
        answer: dict[str, Any] = json.loads(line.result())
        return answer
