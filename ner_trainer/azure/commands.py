"""`plan` and the `azure` commands as functions. Each imports what it needs, so only reaching Azure takes its SDK."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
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
from ner_trainer.azure.job import HardwareOptions, Job, Sweep, option_names, parse_search_space, require_counts
from ner_trainer.commands import given_datasets
from ner_trainer.config import PathLike, TrainConfig, refuse_unknown_keywords
from ner_trainer.console import counted, log, showing_messages
from ner_trainer.errors import GateFailed, InputError, TrainingError, require_extra
from ner_trainer.manifest import refuse_unfinished
from ner_trainer.tasks.ner.tagger import Tagger, as_saved

if TYPE_CHECKING:
    from azure.ai.ml import MLClient

    from ner_trainer.data.corpus import Data


@showing_messages()
def plan(
    config: TrainConfig,
    *,
    train_dataset: Data | None = None,
    validation_dataset: Data | None = None,
    test_dataset: Data | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Forecast whether a run fits some hardware, and the cheapest change if not. Return what `plan --json` prints.

    `options` are the command's flags for the hardware, such as `vm_size` and `instance_count`.
    """
    from ner_trainer.azure.preflight import plan_on

    datasets = given_datasets(train=train_dataset, validation=validation_dataset, test=test_dataset)
    refuse_unknown_keywords("plan", options, option_names(HardwareOptions))
    hardware = HardwareOptions(**_without_none(options))
    return plan_on(config, hardware.size, hardware.instance_count, datasets).as_json()


@showing_messages()
def azure_job(
    config: TrainConfig,
    out: PathLike,
    *,
    overwrite: bool = False,
    sweep: Mapping[str, Iterable[Any] | str] | None = None,
    **options: Any,
) -> Path:
    """Write a job's folder, and return the path of its job.yml.

    `options` are the flags of `azure job`, of which `vm_size` is required. `sweep` maps each option to its values, or
    to a range on a log scale, as in "1e-5..1e-4".
    """
    from ner_trainer.azure.job_folder import check_folder_is_free, write_job
    from ner_trainer.azure.preflight import check_baseline, check_job, warn_of_pitfalls

    refuse_unknown_keywords("azure_job", options, [*option_names(Job, Sweep), "overwrite", "sweep"])
    sweep_options = _without_none({name: options.pop(name, None) for name in option_names(Sweep)})
    job = Job(config, _make_sweep(config, sweep, sweep_options), **_without_none(options))
    check_folder_is_free(Path(out), overwrite=overwrite)
    check_baseline(job)
    warn_of_pitfalls(job)
    if not (job.skip_checks or job.doctor):
        check_job(job)
    job_file = write_job(job, Path(out), overwrite=overwrite)
    quoted = shlex.quote(str(job_file))
    trials = f"{counted(job.sweep.num_trials, 'trial')}, each on " if job.sweep else ""
    log.info(
        f"{trials}{counted(job.instance_count, 'node')} of {job.size.gpus} x {job.size.gpu}. "
        f"Try it with `ner-trainer azure rehearse {quoted}{'' if job.doctor else ' --max_train_steps 3'}`, "
        f"then run it with `ner-trainer azure submit {quoted}`."
    )
    return job_file


@showing_messages()
def azure_endpoint(model: PathLike | Tagger, out: PathLike, *, overwrite: bool = False, **options: Any) -> Path:
    """Write an endpoint's folder, and return the path of its deployment.yml. `options` are the command's flags."""
    refuse_unknown_keywords("azure_endpoint", options, [*option_names(Endpoint), "overwrite"])
    with as_saved(model) as name:
        endpoint = Endpoint(name, **default_names(Path(out)) | _without_none(options))
        deployment_file = write_endpoint(endpoint, Path(out), overwrite=overwrite)
    quoted, stand_in = shlex.quote(str(deployment_file)), " --input model=PATH" * endpoint.is_registered
    log.info(
        f"The endpoint {endpoint.name}, on {endpoint.instance_count} x {endpoint.instance_type}. "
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
    """Run a job or a deployment on this machine, print the verdict, and raise unless it passes.

    Return the `name`, `metrics` and `outputs` of each step or trial, or a deployment's `name` and `answer`.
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
        return [rehearse_deployment(file, folder, stand_ins, text)]
    if file.name == ENDPOINT_FILE and is_deployment(beside := file.with_name(DEPLOYMENT_FILE)):
        raise InputError(f"{file} only names the endpoint. Rehearse {beside}.")
    if is_deployment(inside := file / DEPLOYMENT_FILE):
        raise InputError(f"{file} is a folder. Rehearse {inside}.")
    if text is not None:
        raise InputError(f"--text is for an endpoint, and {file} is no deployment. Drop it.")
    verdicts = rehearse(file, folder, inputs=stand_ins, **limits)
    for verdict in verdicts:
        print(*verdict.summary_lines(), sep="\n", flush=True)
        if verdict.is_rejection:
            cut_short = " --max_train_steps cut its training short, so the real job may pass."
            raise GateFailed(f"{verdict.fault}{cut_short if max_train_steps else ''}")
        if verdict.fault:
            raise TrainingError(verdict.fault)
    return [{"name": verdict.step, "metrics": verdict.metrics, "outputs": verdict.outputs} for verdict in verdicts]


@showing_messages()
def azure_submit(client: MLClient, job_file: PathLike, *, wait: bool = True, download: PathLike | None = None) -> str:
    """Submit a job or a deployment, and return the job's or the endpoint's name. With `wait`, follow the job too."""
    require_sdk()
    from ner_trainer.azure.submission import deploy, submit_job

    refuse_unfinished(Path(job_file).parent)
    if not is_deployment(job_file):
        return submit_job(client, Path(job_file), wait=wait, download=download)
    if download is not None:
        raise InputError(f"{job_file} is a deployment, which has nothing to download. Drop --download.")
    if not wait:
        raise InputError("A deployment gets its traffic only once it is up, so it must be waited for. Drop --no_wait.")
    return deploy(client, Path(job_file))


@showing_messages()
def azure_follow(client: MLClient, name: str, *, download: PathLike | None = None) -> None:
    """Stream a job's log, and raise unless it completes. It may have ended already."""
    require_sdk()
    from ner_trainer.azure.follow import check_download, explaining_errors, follow_job, is_throttling, retrying

    with explaining_errors(client, "the request"):
        check_download(retrying(lambda: client.jobs.get(name), is_throttling), download)
    follow_job(client, name, download)


def require_sdk() -> None:
    """Refuse, with the command that installs it, unless Azure's SDK is there."""
    for module in ("azure.ai.ml", "azure.identity"):
        require_extra(module, "azure", "Reaching Azure")


def _make_sweep(config: TrainConfig, sweep: object, options: dict[str, Any]) -> Sweep | None:
    """Build a job's sweep from the keyword `sweep` and the options of `Sweep`. Return None if there is no sweep."""
    from ner_trainer.azure.preflight import default_objective

    if not sweep:
        if options:
            raise InputError(f"--{next(iter(options))} is for a sweep. Add --sweep, or drop it.")
        return None
    parsed = Sweep(parse_search_space(sweep, config), **options)
    objective = parsed.objective or default_objective(config)
    return replace(parsed, objective=objective.removeprefix("best_").removeprefix("validation_"))


def _without_none(options: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the options that are None, so that they get their defaults."""
    return {name: value for name, value in options.items() if value is not None}
