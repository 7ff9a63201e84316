"""Run a job's own command on this machine, as Azure would run it on its nodes."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from ner_trainer.azure.rehearsal.attempt import Attempt
from ner_trainer.azure.rehearsal.folder import claim, unused_folder
from ner_trainer.azure.rehearsal.job_file import read_steps
from ner_trainer.azure.rehearsal.limits import limited, trains
from ner_trainer.azure.rehearsal.steps import PLACEHOLDER, Step
from ner_trainer.azure.rehearsal.variables import local_gpus
from ner_trainer.azure.rehearsal.verdict import Verdict, judge, ranked
from ner_trainer.console import counted, log
from ner_trainer.errors import InputError


def rehearse(
    job_file: Path,
    folder: Path | None = None,
    *,
    max_train_steps: int | None = None,
    preempt_at_step: int | None = None,
    max_trials: int | None = None,
    inputs: Mapping[str, Path] | None = None,
) -> list[Verdict]:
    """A verdict for each step or trial, up to the first that fails. Named outputs land in `folder`/outputs."""
    if os.name != "posix":
        raise InputError("A job's command needs a POSIX shell. On Windows, rehearse it in WSL.")
    if preempt_at_step and max_train_steps and preempt_at_step >= max_train_steps:
        raise InputError("--preempt_at_step leaves nothing to resume. Set it below --max_train_steps.")
    folder = (folder or unused_folder(job_file.parent)).absolute()
    steps, objective = read_steps(job_file, folder / "outputs", inputs or {}, max_trials)
    if preempt_at_step and not any(map(trains, steps)):
        log.warning("No step is seen to train, so --preempt_at_step pre-empts none.")
    claim(folder)
    verdicts = []
    for step in steps:
        short = limited(step, {"max_train_steps": max_train_steps, "checkpointing_steps": preempt_at_step})
        verdicts.append(_rehearse_step(short, folder, preempt_at_step if trains(step) else None))
        if verdicts[-1].fault:
            break
    return ranked(verdicts, objective) if objective else verdicts


def _rehearse_step(step: Step, folder: Path, preempt_at_step: int | None) -> Verdict:
    world_size, gpus = step.expected_world_size or step.nodes * step.copies_per_node, local_gpus()
    gpus = gpus[: step.expected_world_size] if len(gpus) >= world_size else []
    if not gpus:
        step = replace(step, command=_in_fp32(step.command))
    if "AZURE_ML_" in step.command or any(map(PLACEHOLDER.search, step.variables.values())):
        log.warning(
            "A rehearsal puts no input or output into a variable. Pass them in the command, as ${{inputs.NAME}}."
        )
    hardware = counted(len(gpus), "GPU") if gpus else "the CPU, in fp32"
    log.info(f"Rehearsing {step.name} on {hardware}: {counted(step.nodes, 'node')}, {counted(world_size, 'rank')}.")
    attempt = Attempt(step, folder, 1, gpus)
    ending = attempt.run(partial(_has_saved, attempt, preempt_at_step)) if preempt_at_step else attempt.run()
    if ending.preempted:
        log.info("Pre-empted: every process was killed without notice. Starting again on fresh nodes.")
        attempt = replace(attempt, number=2)
        ending = attempt.run()
    return judge(attempt, ending, must_resume=bool(preempt_at_step))


def _in_fp32(command: str) -> str:
    """Most CPUs only emulate the GPU's half precision, which is many times slower."""
    command = re.sub(r"(--mixed[_-]precision[ =])(fp16|bf16|auto)", r"\1no", command)
    return command.replace("accelerate launch ", "accelerate launch --mixed_precision no ")


def _has_saved(attempt: Attempt, step: int) -> bool:
    """Also on the node's own disk: a checkpoint there is lost, which the rehearsal should show."""
    from ner_trainer.engine.saving.checkpoint import Checkpoint  # loads torch

    roots = (*attempt.step.outputs.values(), attempt.working_folder(0) / "outputs")
    saved = (Checkpoint.at(Path(parent), step) for root in roots for parent, _, _ in os.walk(root))
    return any(checkpoint.state() for checkpoint in saved)
