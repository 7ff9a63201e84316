"""A launcher's script: each command line in a JSON file, in turn. One launch, which is slow, then serves many runs."""

import json
import sys
from pathlib import Path

from ner_trainer.cli import main

for arguments in json.loads(Path(sys.argv[1]).read_text()):
    if status := main(arguments):
        sys.exit(status)
