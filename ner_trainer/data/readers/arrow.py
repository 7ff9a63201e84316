"""Parquet and Arrow files, and data sets in memory. Integer tags take their names from the features saved there."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from ner_trainer.data.layout import find_layout
from ner_trainer.data.readers.objects import HEAD_RECORDS, read_objects
from ner_trainer.data.sentence import Sentence
from ner_trainer.data.source import Source
from ner_trainer.errors import InputError, first_line

if TYPE_CHECKING:
    from datasets import Dataset

ROWS_AT_ONCE = 2000


def recognises(source: Source) -> bool:
    return source.file.magic.startswith((b"PAR1\x15", b"\xff\xff\xff\xff"))


def read(source: Source) -> Iterator[Sentence]:
    import pyarrow as pa
    import pyarrow.parquet

    try:
        with source.file.path.open("rb") as file:
            if source.file.magic.startswith(b"PAR1"):
                parquet = pyarrow.parquet.ParquetFile(file)
                schema, batches = parquet.schema_arrow, parquet.iter_batches(ROWS_AT_ONCE)
            else:
                batches = pa.ipc.open_stream(file)
                schema = batches.schema
            saved = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
            yield from _read_batches(batches, saved.get("info", {}).get("features", {}), source)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(
            f"{source.name} is not whole Parquet or Arrow ({first_line(error)}). Fetch it again."
        ) from None


def read_dataset(dataset: "Dataset", source: Source) -> Iterator[Sentence]:
    return _read_batches(dataset.with_format("arrow").iter(ROWS_AT_ONCE), dataset.features.to_dict(), source)


def _read_batches(batches: Iterable[Any], features: dict[str, Any], source: Source) -> Iterator[Sentence]:
    source.unit = "row"
    records = enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), start=1)
    first = list(islice(records, HEAD_RECORDS))
    header = list(first[0][1]) if first else []
    layout = find_layout([(row, list(record.values())) for row, record in first], source, header)
    if layout and not source.label_names:
        feature = features.get(header[layout.tags]) or {}
        inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        source.label_names = inner.get("names") or []
    return read_objects(chain(first, records), source)
