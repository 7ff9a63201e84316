"""The checkpoint format: safetensors and JSON in one folder a step, with a marker that is written last."""

import hashlib
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from ner_trainer.engine.distributed.cluster import NamedTensors
from ner_trainer.storage import check_format_version, file_sha256, json_bytes, read_json, write_bytes

FORMAT_VERSION = 1
MARKER = "complete.json"
STATE = "state.json"
FILE_BYTES = 128 * 2**20  # each file is built in memory


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @classmethod
    def at(cls, root: Path, step: int) -> "Checkpoint":
        return cls(root / f"step-{step:08d}")

    @property
    def step(self) -> int:
        return int(self.folder.name.removeprefix("step-"))

    def write(self, state: dict[str, Any], tensors: NamedTensors) -> None:
        self.delete()
        self.folder.mkdir(parents=True, exist_ok=True)
        hashes = {}

        def add(name: str, data: bytes) -> None:
            write_bytes(self.folder / name, data)
            hashes[name] = hashlib.sha256(data).hexdigest()

        try:
            for number, (kind, part) in enumerate(_in_parts(tensors)):
                add(f"{kind}-{number:05d}.safetensors", safetensors.torch.save(part))
            add(STATE, json_bytes(state))
            write_bytes(self.folder / MARKER, json_bytes({"format_version": FORMAT_VERSION, "sha256": hashes}))
        except OSError:
            self.delete()  # on a full disk, give the space back
            raise

    def fault(self) -> str | None:
        """Why it cannot be used, or None. This reads every byte."""
        if not (hashes := self._hashes()):
            return "it was never completed"
        for name, expected in hashes.items():
            try:
                if file_sha256(self.folder / name).hex() != expected:
                    return f"{name} is corrupt"
            except FileNotFoundError:
                return f"{name} is missing"
        return None

    def state(self) -> dict[str, Any] | None:
        return read_json(self.folder / STATE) if self._hashes() else None

    def tensors(self, kind: str = "") -> Iterator[tuple[str, Tensor]]:
        for name in self._hashes():
            if name.startswith(kind) and name.endswith(".safetensors"):
                yield from safetensors.torch.load((self.folder / name).read_bytes()).items()

    def delete(self) -> None:
        (self.folder / MARKER).unlink(missing_ok=True)  # first, so that a half-deleted one never looks whole
        shutil.rmtree(self.folder, ignore_errors=True)

    def _hashes(self) -> dict[str, str]:
        marker = read_json(self.folder / MARKER) or {}
        check_format_version(marker, self.folder, FORMAT_VERSION)
        return dict(marker.get("sha256", {}))


def list_checkpoints(root: Path) -> list[Checkpoint]:
    """Newest first, whole or not."""
    folders = (path for path in root.glob("step-*") if re.fullmatch(r"step-\d{8,}", path.name))
    return sorted(map(Checkpoint, folders), key=lambda checkpoint: checkpoint.step, reverse=True)


def _in_parts(tensors: NamedTensors) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Group tensors named "kind/parameter" into files of one kind, so that the weights can be read alone."""
    part: dict[str, Tensor] = {}
    part_kind, size = "", 0
    for name, tensor in tensors:
        kind = name.partition("/")[0]
        if part and (kind != part_kind or size + tensor.nbytes > FILE_BYTES):
            yield part_kind, part
            part, size = {}, 0
        part[name], part_kind, size = tensor.cpu().contiguous(), kind, size + tensor.nbytes
    if part:
        yield part_kind, part
