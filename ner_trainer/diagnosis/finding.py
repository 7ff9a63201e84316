from typing import NamedTuple


class Finding(NamedTuple):
    ok: bool
    detail: str


def judged(ok: bool, measured: str, fix: str) -> Finding:
    return Finding(ok, measured if ok else f"{measured} {fix}")
