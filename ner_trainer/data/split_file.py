"""Writing a held-out split as JSON Lines, with each record's source. `formats/held_out.py` reads it back."""

from pathlib import Path
from typing import Any

from datasets import Dataset

from ner_trainer.config import parse_label_map
from ner_trainer.data.corpus import ROWS_AT_ONCE, ids_in
from ner_trainer.data.records import ID_IS_INTEGER
from ner_trainer.storage import json_line


def write_split(corpus: Dataset, path: Path, label_map: str | None = None) -> None:
    """Straight to `path`. `label_map` is the one that the corpus was read with, which must not be applied twice."""
    applied = {"label_map": parse_label_map(label_map)} if label_map else {}
    rows = (row for batch in corpus.with_format("arrow").iter(ROWS_AT_ONCE) for row in batch.to_pylist())
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for number, (row, its_id) in enumerate(zip(rows, ids_in(corpus), strict=True)):
            # The file is told by its first bytes, so the source comes first.
            origin = {"source_row": number, "file": None, "line": None}
            file.write(json_line(origin | _as_written(row) | {"id": its_id} | applied) + "\n")


def _as_written(row: dict[str, Any]) -> dict[str, Any]:
    row.pop(ID_IS_INTEGER, None)
    if "spans" in row:  # the tags hold only some of them
        row["spans"] = [[span["start"], span["end"], span["type"]] for span in row["spans"]]
        del row["ner_tags"]
    return row
