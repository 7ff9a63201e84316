"""Inputs that Azure delivers in a form that `train` does not read."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

from ner_trainer.errors import InputError, first_line

TABLE_FILE = "MLTable"
WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "vocab.*", "*.model")


def save_table(address: str) -> str:
    """The rows of an MLTable as a Parquet file, or the files that it lists."""
    if "://" not in address and not Path(address, TABLE_FILE).is_file():  # a rehearsal's stand-in
        return address
    try:
        import mltable
    except ImportError:
        raise InputError(
            "Reading an MLTable needs mltable, which is not installed. To rehearse without it, pass "
            "--input NAME=A_PLAIN_FILE."
        ) from None
    folder = _new_folder("table")
    try:
        rows = mltable.load(address).to_pandas_dataframe()
        if len(rows) and hasattr(rows.iloc[0].get("Path"), "resource_identifier"):
            return _save_files(list(rows["Path"]), folder)
        rows.to_parquet(folder / "rows.parquet", index=False)
    except Exception as error:  # mltable's errors share no other base
        raise InputError(
            f"Cannot read the MLTable {address}: {' '.join(str(error).split()) or first_line(error)} "
            "Check its paths, and that the job's identity may read them."
        ) from error
    return str(folder / "rows.parquet")


def _save_files(streams: list[Any], folder: Path) -> str:
    """They keep their places below the folder that they share, since those may name a split."""
    paths = [PurePosixPath(stream.resource_identifier).parts for stream in streams]
    shared = next((depth for depth, names in enumerate(zip(*paths)) if len(set(names)) > 1), len(paths[0]) - 1)  # noqa: B905
    for number, stream in enumerate(streams):
        target = folder.joinpath(*paths[number][shared:])
        target.parent.mkdir(parents=True, exist_ok=True)
        with stream.open() as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy)
    return str(target if len(streams) == 1 else folder)


def find_model(asset: str) -> str:
    """A registered model may lie anywhere in its asset, and MLflow keeps its tokenizer in a folder of its own."""
    root = Path(asset)
    models = [folder for folder in _holding(root, WEIGHTS) if (folder / "config.json").is_file()]
    outermost = [folder for folder in models if not set(folder.parents) & set(models)]
    if len(outermost) != 1:
        listing = " and ".join(f"/{folder.relative_to(root)}" for folder in outermost)
        raise InputError(
            f"The registered model holds several ({listing}). Put one of those after its address."
            if outermost
            else "The registered model has no folder with a config.json and weights. Name a Hugging Face model."
        )
    [model], tokenizers = outermost, _holding(root, TOKENIZER)
    if model in tokenizers or len(tokenizers) != 1:
        return str(model)
    joined = _new_folder("model")
    for name, path in {path.name: path for folder in (*tokenizers, model) for path in folder.iterdir()}.items():
        (joined / name).symlink_to(path.absolute())
    return str(joined)


def _holding(root: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({path.parent for pattern in patterns for path in root.rglob(pattern)})


def _new_folder(kind: str) -> Path:
    """Each process has its own, in the working folder, which goes with the node."""
    return Path(tempfile.mkdtemp(prefix=f"{kind}-", dir=Path.cwd()))
