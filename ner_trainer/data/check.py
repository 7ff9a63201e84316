"""`check`: read corpora for their faults and statistics alone."""

from collections import deque
from collections.abc import Sequence
from pathlib import Path

from ner_trainer.data.discovery import find_files, split_named
from ner_trainer.data.findings import UNREADABLE, Findings, Place, printable
from ner_trainer.data.reading import read_items
from ner_trainer.data.records import ReadOptions
from ner_trainer.data.survey import Survey
from ner_trainer.errors import InputError


def check(sources: Sequence[str], options: ReadOptions) -> Survey:
    """Each source is a corpus, or several if it is a folder of splits."""
    survey = Survey(Findings(), options)
    corpora: list[tuple[str, str | None, list[Path]]] = []
    for source in dict.fromkeys(sources):
        try:
            by_split = find_files(source, options, survey.findings)
        except InputError as error:
            survey.findings.add("fault", UNREADABLE, Place(""), str(error))
            continue
        for split, files in by_split.items():
            name = str(files[0]) if len(files) == 1 else f"{source} ({split})" if split else source
            corpora.append((printable(name), split or split_named(Path(Path(source).name)), files))
    # The training data goes first, so that a leak is reported where it should be removed.
    for name, split, files in sorted(corpora, key=lambda corpus: corpus[1] != "train"):
        deque(survey.watch(read_items(files, name, options, survey.findings), name, split), maxlen=0)
    survey.finish()
    return survey
