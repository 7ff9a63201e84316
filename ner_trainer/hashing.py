"""The digest of a file of any size."""

import hashlib
from pathlib import Path

CHUNK_BYTES = 2**16


def file_sha256(path: Path) -> bytes:
    """As `hashlib.file_digest`, which Python 3.10 lacks."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
    return digest.digest()
