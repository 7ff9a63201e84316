"""MERGED."""

from __future__ import annotations

import difflib
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ner_trainer.azure.endpoint import (
    DEPLOYMENT_FILE,
    ENDPOINT_FILE,
    Endpoint,
    default_names,
    is_deployment,
    write_endpoint,
)
from ner_trainer.azure.job import SWEEPABLE, Job, Launcher, LogRange, ModelFormat, Sweep, find_vm_size, require_counts
from ner_trainer.azure.job_yaml import is_input
from ner_trainer.config import ALIASES, PathLike, TrainConfig, allowed_by, model_name
from ner_trainer.console import counted, log, showing_messages
from ner_trainer.errors import InputError, TrainingError, require_extra
from ner_trainer.manifest import refuse_unfinished
from ner_trainer.serving.answering import Limits

if TYPE_CHECKING:
    from azure.ai.ml import MLClient

    from ner_trainer.data.corpus import InMemory


# --- was azure/sweep_options.py
# The options that turn a job into a sweep.

RANGE = re.compile(r"([^,/]+?)\.\.([^,/]+)")
FORMS = "learning_rate=2e-5,5e-5, or learning_rate=1e-5..1e-4 for a range on a log scale"
HINTS = {declared.name: declared.type for declared in fields(TrainConfig)}


def sweep_of(
    config: TrainConfig,
    sweep: Mapping[str, Iterable[Any] | str] | None,
    objective: str | None,
    max_trials: int | None,
    concurrent_trials: int | None,
) -> Sweep | None:
    limits = {"max_trials": max_trials, "concurrent_trials": concurrent_trials}
    if not sweep:
        for name, value in {"objective": objective, **limits}.items():
            if value is not None:
                raise InputError(f"--{name} is for a sweep. Add --sweep, or drop it.")
        return None
    require_counts(**limits)
    if not isinstance(sweep, Mapping):
        raise InputError('sweep takes a mapping, as in {"learning_rate": [2e-5, 5e-5]}.')
    space: dict[str, tuple[Any, ...] | LogRange] = {}
    for name, values in zip(map(sweepable, sweep), sweep.values(), strict=True):
        if isinstance(values, str) and (ends := RANGE.fullmatch(values)):
            space[name] = _range(name, ends[1], ends[2], config)
        elif isinstance(values, str) or not isinstance(values, Iterable):
            raise InputError(f'A sweep cannot take {values!r} for {name}. Pass a list, or a range as in "1e-5..1e-4".')
        else:
            space[name] = _choices(name, values, config)
    from ner_trainer.azure.preflight import monitor_of

    score = (objective or monitor_of(config)).removeprefix("best_").removeprefix("validation_")
    return Sweep(space, score, max_trials, concurrent_trials)


def sweepable(name: str) -> str:
    """The option's own name, if a sweep can vary it."""
    if (name := ALIASES.get(name, name)) not in SWEEPABLE:
        close = [] if name in HINTS else difflib.get_close_matches(name, SWEEPABLE, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"It can vary {', '.join(SWEEPABLE)}."
        raise InputError(f"A sweep cannot vary {name}. {hint}")
    return name


def _choices(name: str, given: Iterable[Any], config: TrainConfig) -> tuple[Any, ...]:
    values = tuple(dict.fromkeys(_checked(name, value, config) for value in given))
    if None in values:
        raise InputError(f"--sweep {name} cannot hold None. State each value.")
    for word in map(str, values):
        if is_input(name, word):
            raise InputError(f"--sweep {name} cannot hold {word!r}, a folder or an asset. It takes names on the hub.")
        if not re.fullmatch(r"\w[\w./+-]*", word, re.ASCII):
            raise InputError(
                f"--sweep {name} cannot hold {word!r}. Azure pastes each value into the command, so it takes "
                "numbers, plain words and names on the hub."
            )
    if len(values) < 2:
        raise InputError(f"--sweep {name} has one value. Write several, as in {FORMS}.")
    return values


def _range(name: str, low: str, high: str, config: TrainConfig) -> LogRange:
    if float not in allowed_by(HINTS[name]):
        raise InputError(f"--sweep {name} takes no range, since that gives fractions. List its values, as in A,B,C.")
    found = LogRange(*(_checked(name, _number(end), config) for end in (low, high)))
    if not 0 < found.low < found.high:
        raise InputError(f"--sweep {name}={low}..{high} is no range on a log scale. Write LOW..HIGH, both above 0.")
    return found


def _number(text: str) -> float | str:
    with suppress(ValueError):
        return float(text)
    return text  # for TrainConfig to refuse


def _checked(name: str, value: Any, config: TrainConfig) -> Any:
    return getattr(replace(config, **{name: value}), name)


# --- was azure/commands.py
# `plan` and the `azure` commands as functions. Each imports what it needs, so the SDK is only for reaching Azure.

LIMITS = Limits()


@showing_messages()
def plan(
    config: TrainConfig,
    *,
    vm_size: str | None = None,
    instance_count: int = 1,
    gpus: int | None = None,
    gpu_memory: float | None = None,
    gpu_capability: float | None = None,
    train_dataset: InMemory | None = None,
    validation_dataset: InMemory | None = None,
    test_dataset: InMemory | None = None,
) -> dict[str, Any]:
    """Whether the run fits that hardware, and the cheapest change if not, as `plan --json` prints it."""
    from ner_trainer.azure.preflight import plan_on

    in_memory = {"train": train_dataset, "validation": validation_dataset, "test": test_dataset}
    given = {split: dataset for split, dataset in in_memory.items() if dataset is not None}
    return plan_on(config, find_vm_size(vm_size, gpus, gpu_memory, gpu_capability), instance_count, given).as_json()


@showing_messages()
def azure_job(
    config: TrainConfig,
    out: PathLike,
    *,
    vm_size: str,
    overwrite: bool = False,
    instance_count: int = 1,
    gpus: int | None = None,
    gpu_memory: float | None = None,
    gpu_capability: float | None = None,
    compute: str | None = None,
    spot: bool = False,
    launcher: Launcher = "accelerate",
    register: str | None = None,
    register_format: ModelFormat = "custom",
    environment: str | None = None,
    identity: str | None = None,
    pipeline: bool = False,
    doctor: bool = False,
    skip_checks: bool = False,
    script: PathLike | None = None,
    script_arguments: Sequence[str] = (),
    sweep: Mapping[str, Iterable[Any] | str] | None = None,
    objective: str | None = None,
    max_trials: int | None = None,
    concurrent_trials: int | None = None,
) -> Path:
    """Write a job's folder, and return the path of its job.yml.

    `sweep` maps each option to its values, or to a range on a log scale, as in "1e-5..1e-4".
    """
    if not vm_size:
        raise InputError("The job needs a VM size. Pass --vm_size, such as Standard_NC64as_T4_v3.")
    if isinstance(script_arguments, str):
        raise InputError(f"script_arguments takes a list of words. Pass {shlex.split(script_arguments)}.")
    job = Job(
        config=config,
        size=find_vm_size(vm_size, gpus, gpu_memory, gpu_capability),
        instance_count=instance_count,
        compute=compute,
        spot=spot,
        launcher=launcher,
        script=Path(script) if script else None,
        script_arguments=tuple(map(str, script_arguments)),
        register=register,
        register_format=register_format,
        environment=environment,
        identity=identity,
        sweep=sweep_of(config, sweep, objective, max_trials, concurrent_trials),
        pipeline=pipeline,
        doctor=doctor,
    )
    from ner_trainer.azure.job_folder import check_folder_is_free, write_job
    from ner_trainer.azure.preflight import check_job, warn_if_retired, warn_of_what_a_job_lacks

    check_folder_is_free(Path(out), overwrite=overwrite)
    warn_if_retired(job.size)
    warn_of_what_a_job_lacks(job)
    if not (skip_checks or doctor):
        check_job(job)
    job_file = write_job(job, Path(out), overwrite=overwrite)
    quoted = shlex.quote(str(job_file))
    trials = f"{counted(job.sweep.trials, 'trial')}, each on " if job.sweep else ""
    log.info(
        f"{trials}{counted(instance_count, 'node')} of {job.size.gpus} x {job.size.gpu}. "
        f"Try it with `ner-trainer azure rehearse {quoted}{'' if doctor else ' --max_train_steps 3'}`, "
        f"then run it with `ner-trainer azure submit {quoted}`."
    )
    return job_file


@showing_messages()
def azure_endpoint(
    model: PathLike,
    out: PathLike,
    *,
    overwrite: bool = False,
    name: str | None = None,
    deployment_name: str | None = None,
    instance_type: str = Endpoint.instance_type,
    environment: str | None = None,
    instance_count: int = Endpoint.instance_count,
    workers: int = Endpoint.workers,
    request_timeout_ms: int = Endpoint.request_timeout_ms,
    max_texts: int = LIMITS.max_texts,
    max_characters: int = LIMITS.max_characters,
) -> Path:
    """Write an endpoint's folder, and return the path of its deployment.yml."""
    usual_name, usual_deployment_name = default_names(Path(out))
    endpoint = Endpoint(
        model=model_name(model),
        name=usual_name if name is None else name,
        deployment_name=usual_deployment_name if deployment_name is None else deployment_name,
        instance_type=instance_type,
        environment=environment,
        instance_count=instance_count,
        workers=workers,
        request_timeout_ms=request_timeout_ms,
        limits=Limits(max_texts, max_characters),
    )
    deployment_file = write_endpoint(endpoint, Path(out), overwrite=overwrite)
    quoted, stand_in = shlex.quote(str(deployment_file)), " --input model=PATH" * endpoint.is_registered
    log.info(
        f"The endpoint {endpoint.name}, on {instance_count} x {instance_type}. "
        f"Try it with `ner-trainer azure rehearse {quoted}{stand_in}`, "
        f"then create it with `ner-trainer azure submit {quoted}`."
    )
    return deployment_file


@showing_messages()
def azure_rehearse(
    job_file: PathLike,
    *,
    out: PathLike | None = None,
    max_train_steps: int | None = None,
    preempt_at_step: int | None = None,
    max_trials: int | None = None,
    text: str | None = None,
    inputs: Mapping[str, PathLike] | None = None,
) -> list[dict[str, Any]]:
    """Run a job or a deployment here, print the verdict, and raise unless it passes.

    Returns the `name`, `metrics` and `outputs` of each step or trial, or a deployment's `name` and `answer`.
    """
    from ner_trainer.azure.local.endpoint import rehearse_deployment
    from ner_trainer.azure.local.run import rehearse

    limits = {"max_train_steps": max_train_steps, "preempt_at_step": preempt_at_step, "max_trials": max_trials}
    require_counts(**limits)
    file, folder = Path(job_file), Path(out) if out else None
    refuse_unfinished(file.parent)
    stand_ins = {name: Path(path) for name, path in dict(inputs or {}).items()}
    if is_deployment(file):
        if given := next(filter(limits.get, limits), None):
            raise InputError(f"--{given} is for a job, and {file} is a deployment. Drop it.")
        served = rehearse_deployment(file, folder, inputs=stand_ins, text=text)
        _pronounce(served.lines(), served.fault)
        return [{"name": served.deployment, "answer": served.answer}]
    if file.name == ENDPOINT_FILE and is_deployment(beside := file.with_name(DEPLOYMENT_FILE)):
        raise InputError(f"{file} only names the endpoint. Rehearse {beside}.")
    if is_deployment(inside := file / DEPLOYMENT_FILE):
        raise InputError(f"{file} is a folder. Rehearse {inside}.")
    if text is not None:
        raise InputError(f"--text is for an endpoint, and {file} is no deployment. Drop it.")
    verdicts = rehearse(file, folder, inputs=stand_ins, **limits)
    for verdict in verdicts:
        _pronounce(verdict.lines(), verdict.fault)
    return [{"name": verdict.step, "metrics": verdict.metrics, "outputs": verdict.outputs} for verdict in verdicts]


@showing_messages()
def azure_submit(client: MLClient, job_file: PathLike, *, wait: bool = True, download: PathLike | None = None) -> str:
    """Returns the name of the job, or of a deployment's endpoint. With `wait`, it goes on as `azure_follow` does."""
    require_sdk()
    from ner_trainer.azure.submission import submit

    refuse_unfinished(Path(job_file).parent)
    return submit(client, job_file, wait=wait, download=download)


@showing_messages()
def azure_follow(client: MLClient, name: str, *, download: PathLike | None = None) -> None:
    """Stream a job's log, and raise unless it completes. It may have ended already."""
    require_sdk()
    from ner_trainer.azure.submission import follow

    follow(client, name, download=download)


def require_sdk() -> None:
    for module in ("azure.ai.ml", "azure.identity"):
        require_extra(module, "azure", "Reaching Azure")


def _pronounce(lines: list[str], fault: str | None) -> None:
    print(*lines, sep="\n", flush=True)
    if fault:
        raise TrainingError(fault)
