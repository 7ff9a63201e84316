from typing import NamedTuple


class CheckResult(NamedTuple):
    ok: bool
    detail: str


def judged(ok: bool, measured: str, fix: str) -> CheckResult:
    return CheckResult(ok, measured if ok else f"{measured} {fix}")
