"""`doctor`: prove on the real devices, with no network and no data, that training works under this launch.

This module loads no torch, so that it can report a broken install. The checks that need it are in doctor_checks.py.
"""

import platform
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from ner_trainer import __version__
from ner_trainer.config import PathLike, Precision, Sharding, TrainConfig
from ner_trainer.console import EVERY_RANK, counted, log, showing_messages
from ner_trainer.errors import InputError, NerTrainerError, first_line, installed_version, release
from ner_trainer.launch import Launch, current_launch

CHECKS = (
    "versions",
    "kernels",
    "group",
    "all_reduce",
    "weights",
    "mixed_precision",
    "out_of_memory",
    "forecast",
    "resume",
)
OPTIONS = ("output_dir", "mixed_precision", "sharding", "use_cpu", "ddp_backend", "ddp_timeout")
TIMEOUT = 90  # seconds. Nothing here is slow, so a long wait is a hang
NOT_RUN = "Not run, after the failure above."
# As in setup.cfg, which does not travel with an Azure job.
FLOORS = {"torch": "2.7", "transformers": "5.15", "accelerate": "1.11", "datasets": "4.0", "pyarrow": "18"}
FLOORS |= {"chardet": "7.7"}  # many environments have an older one
ALSO_LISTED = ("numpy", "deepspeed", "peft")  # their versions are shown, and not checked


class CheckResult(NamedTuple):
    """What a check measured, and the fix that is shown if it failed."""

    ok: bool
    measured: str
    fix: str = ""

    @property
    def detail(self) -> str:
        """Return what was measured, followed by the fix if the check failed."""
        return f"{self.measured} {self.fix}" if self.fix and not self.ok else self.measured


@dataclass(frozen=True)
class Check:
    """One line of a diagnosis."""

    name: str
    ok: bool
    detail: str  # what was measured; for a failure, its cause and its fix


@dataclass
class Diagnosis:
    """What `doctor` returns: every check, in order, including those that a failure kept from running."""

    world_size: int = 1
    is_main_process: bool = True
    checks: list[Check] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)

    def as_json(self) -> dict[str, Any]:
        return {"ok": self.ok, "world_size": self.world_size, "checks": list(map(asdict, self.checks))}

    def as_text(self) -> str:
        """Format the checks as plain text, a line each, to paste into a bug report."""
        lines = [f"ner-trainer doctor, {counted(self.world_size, 'process')}: {'passed' if self.ok else 'FAILED'}"]
        for check in self.checks:
            status = "ok" if check.ok else "-" if check.detail == NOT_RUN else "FAILED"
            lines.append(f"{status:<8}{check.name:<17}{check.detail}")
        return "\n".join(lines)


def doctor(
    *,
    output_dir: PathLike = TrainConfig.output_dir,
    mixed_precision: Precision | Literal["auto"] = "auto",
    sharding: Sharding | Literal["auto"] = "auto",
    use_cpu: bool = False,
    ddp_backend: Literal["auto", "nccl", "gloo"] = "auto",
    ddp_timeout: int = TIMEOUT,
) -> Diagnosis:
    """Check that training works on these devices and under this launcher. Under one, call this on every process.

    The options are `train`'s, and `output_dir` is left as it was.
    """
    config = TrainConfig(
        output_dir=output_dir,
        mixed_precision=mixed_precision,
        sharding=sharding,
        use_cpu=use_cpu,
        ddp_backend=ddp_backend,
        ddp_timeout=ddp_timeout,
    )
    launch = Launch()
    with suppress(InputError):  # a check will report it
        launch = current_launch()
    diagnosis = Diagnosis(launch.world_size, launch.rank == 0)
    with showing_messages():
        try:
            with ExitStack() as stack:
                for name, result in zip(CHECKS, _run_checks(config, diagnosis, stack), strict=False):
                    diagnosis.checks.append(Check(name, result.ok, result.detail))
                    if diagnosis.is_main_process:  # so that a hang shows where it is
                        log.info(f"Checked {name}: {'ok' if result.ok else 'FAILED'}")
        except Exception as error:  # the ranks may be out of step now, so nothing more can run
            name = CHECKS[min(len(diagnosis.checks), len(CHECKS) - 1)]
            diagnosis.checks.append(Check(name, False, _describe_error(error)))
            if not getattr(error, "is_echo", False):
                log.warning(f"On rank {launch.rank}, {name} failed: {_describe_error(error)}", extra=EVERY_RANK)
    diagnosis.checks += [Check(name, False, NOT_RUN) for name in CHECKS[len(diagnosis.checks) :]]
    return diagnosis


def _run_checks(config: TrainConfig, diagnosis: Diagnosis, stack: ExitStack) -> Iterator[CheckResult]:
    """Run the checks in the order of CHECKS, and yield each result. `stack` holds the process group and scratch."""
    yield (versions := check_versions())
    if not versions.ok:
        return  # the engine may not even import

    from ner_trainer.commands.doctor_checks import TrainingChecks, check_all_reduce, check_group, check_kernels
    from ner_trainer.engine.distributed import bind_device, join_cluster

    yield check_kernels(bind_device(config.use_cpu), config.use_cpu)
    cluster = stack.enter_context(join_cluster(config))
    diagnosis.world_size, diagnosis.is_main_process = cluster.world_size, cluster.is_main
    yield check_group(cluster)
    yield check_all_reduce(cluster)
    training = TrainingChecks(config, cluster, stack)
    yield training.check_weights()
    yield training.check_mixed_precision()
    yield training.check_out_of_memory()
    yield training.check_forecast()
    yield training.check_resume()


def _describe_error(error: Exception) -> str:
    """Return the message of one of our errors, or for any other its type, its first line and what to try."""
    if isinstance(error, NerTrainerError):
        return str(error)
    return (
        f"{type(error).__name__}: {first_line(error).rstrip('.')}. Try the tested versions in constraints.txt; "
        "if it stays, report it with this output."
    )


def installed_versions() -> dict[str, str]:
    """Return the versions of Python, this package and its libraries, without importing any: an old one may fail to."""
    versions = {"ner_trainer": __version__, "Python": platform.python_version()}
    for name in (*FLOORS, *ALSO_LISTED):
        if version := installed_version(name):
            versions[name] = version
    return versions


def check_versions() -> CheckResult:
    """Check that each library is installed and no older than its floor."""
    versions = installed_versions()
    listing = ", ".join(f"{name} {version}" for name, version in versions.items())
    too_old = [
        f'"{name}>={floor}"' for name, floor in FLOORS.items() if release(versions.get(name, "0")) < release(floor)
    ]
    fix = f"Some are missing or too old. Run: pip install {' '.join(too_old)}"
    return CheckResult(not too_old, f"{listing}, on {platform.platform()}.", fix)
