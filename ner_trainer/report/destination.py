"""The file that `evaluate --report` writes, which never takes the place of anything but an earlier page of its own."""

import os
import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ner_trainer.console import log
from ner_trainer.errors import InputError
from ner_trainer.storage import refusing_unwritable, start_of, whole_or_absent

# How each page of `evaluate` starts. A run's own has "training report", and is part of that run's record.
EARLIER_PAGE = re.compile(rb"(?s)\s*<!doctype html>.*default-src 'none'.*: evaluation report</title>")


def check_report_path(path: Path, inputs: Iterable[object]) -> None:
    for given in (given for given in inputs if isinstance(given, str | os.PathLike)):
        with suppress(OSError):  # either may be no file
            if path.samefile(os.path.expanduser(given)):  # noqa: PTH111
                raise InputError(f"--report would overwrite {given}, which is an input. Pass another --report.")
    with refusing_unwritable(path, "Pass another --report"):
        if (start := start_of(path)) and not EARLIER_PAGE.match(start):
            raise InputError(f"--report would overwrite {path}, which `evaluate` did not write. Pass another --report.")
        if path.exists():
            path.open("a").close()
        if path.is_file() or not path.exists():
            tempfile.NamedTemporaryFile(dir=next(filter(Path.exists, path.resolve().parents))).close()


def write_report(path: Path, page: str, *, private: bool) -> None:
    """Write the page whole, so that a full disk leaves the earlier one. Only its owner reads a `private` one."""
    content = page.encode(errors="replace")
    if path.exists() and not path.is_file():  # a pipe, or a device such as /dev/stdout
        with refusing_unwritable(path, "Pass another --report"):
            path.write_bytes(content)
    else:
        with whole_or_absent(path, private=private) as draft:
            draft.write_bytes(content)
    log.info(f"The report is in {path}")
