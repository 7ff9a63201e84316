from __future__ import annotations

import json
import os
import re
import sys
from pathlib import Path

from ner_trainer.azure.node import MODEL, SETTINGS_FILE, TABLE, VALUE
from ner_trainer.azure.node.inputs import find_model, save_table
from ner_trainer.azure.node.requirements import check_requirements
from ner_trainer.errors import InputError

MARKED = re.compile(rf"(--\w+=)?({VALUE}|{TABLE}|{MODEL})(.*)", re.DOTALL)


def main(command: list[str]) -> None:
    settings = json.loads(Path(SETTINGS_FILE).read_bytes())
    if settings["check"] or not command:
        check_requirements(settings["requirements"])
    if not command:
        print("This environment will do.")
        return
    readers = {VALUE: settings["values"].__getitem__, TABLE: save_table, MODEL: find_model}
    words = [(found[1] or "") + readers[found[2]](found[3]) if (found := MARKED.match(w)) else w for w in command]
    try:
        os.execvp(words[0], words)
    except OSError as error:
        raise InputError(f"Cannot start {words[0]}: {error.strerror}. Put it on the environment's PATH.") from None


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
