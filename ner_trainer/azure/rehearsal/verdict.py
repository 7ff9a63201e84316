"""What a rehearsal shows. Most wrong launches exit with status 0, so the world that formed is judged too."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ner_trainer.azure.definition import DOCTOR_COMMAND
from ner_trainer.azure.rehearsal.attempt import Attempt, Ending
from ner_trainer.azure.rehearsal.trials import Objective
from ner_trainer.azure.snapshot import files_in
from ner_trainer.console import counted, gib, log
from ner_trainer.errors import LOST_CONTACT

INTRODUCTION = re.compile(r"\bRank 0 of (\d+): ")  # what each group's first rank logs once the group has formed


@dataclass(frozen=True)
class Verdict:
    step: str
    groups: list[int]  # the size of each process group that formed
    metrics: dict[str, Any]  # metrics.json, if one was written
    outputs: dict[str, Path]
    logs: list[Path]
    fault: str | None
    swept: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def training(self) -> dict[str, Any]:
        return dict(self.metrics.get("train", {}))

    def lines(self) -> list[str]:
        lines = [f"{self.step}: {'FAILED' if self.fault else 'passed'}"]
        if self.swept:
            lines.append(f"  values: {self.swept}")
        if self.groups:
            sizes = " and ".join(counted(size, "rank") for size in self.groups)
            lines.append(f"  world: {counted(len(self.groups), 'group')} of {sizes}")
        if training := self.training:
            resumed = f", resumed from step {step}" if (step := training["resumed_from_step"]) else ""
            peak = f"{gib(training['peak_memory_bytes'])} {training['peak_memory_kind']}"
            lines.append(f"  trained: {counted(training['steps'], 'step')}{resumed}; the largest rank took {peak}")
        for name, path in self.outputs.items():
            files = files_in(path)
            size = f"{sum(file.stat().st_size for file in files) / 2**20:,.1f} MiB"
            content = f"{counted(len(files), 'file')}, {size}, in {path}" if files else "NOTHING WAS WRITTEN"
            lines.append(f"  output {name}: {content}")
        return [*lines, f"  logs: {self.logs[0].parent}", *self.notes]


def judge(attempt: Attempt, ending: Ending, *, must_resume: bool) -> Verdict:
    outputs = {} if DOCTOR_COMMAND in attempt.step.command else dict(attempt.step.outputs)  # it leaves nothing
    unwritten = list(outputs) if not any(map(files_in, outputs.values())) else []
    if (history := attempt.working_folder(0) / "outputs").is_dir():  # Azure keeps this folder too
        outputs["./outputs"] = history
    texts = [path.read_text(encoding="utf-8", errors="replace") for path in ending.logs]
    metrics = _metrics(list(outputs.values()))
    training = metrics.get("train", {})
    groups = [int(found[1]) for text in texts if (found := INTRODUCTION.search(text))]
    if training and not groups:  # a script may have silenced the log
        groups = [training["world_size"]]
    fault = _exit_fault(ending, texts) or _world_fault(attempt, groups)
    if must_resume and not fault and not training.get("resumed_from_step"):
        fault = (
            "The job started over after the pre-emption. Point --checkpoint_dir at a named output."
            if attempt.number > 1
            else "The job ended before it could be pre-empted. Lower --preempt_at_step, or raise --max_train_steps."
        )
    if unwritten and not fault:
        fault = (
            f"Nothing was written to any output ({', '.join(unwritten)}), so Azure would keep no result. "
            f"Pass ${{{{outputs.{unwritten[0]}}}}} to the script and write there, or drop the outputs."
        )
    if not fault and (empty := [name for name in sorted(attempt.step.registered) if not files_in(outputs[name])]):
        fault = f"Nothing was written to the output {empty[0]}, which is to be registered. Have the script write there."
    return Verdict(attempt.step.name, groups, metrics, outputs, ending.logs, fault, attempt.step.swept)


def ranked(trials: list[Verdict], objective: Objective) -> list[Verdict]:
    """Each trial with its score, and the last with the winner too."""
    if trials[-1].fault:
        return trials
    scores = [objective.score_in(trial.metrics) for trial in trials]
    defined = [(score, trial) for score, trial in zip(scores, trials, strict=True) if score is not None]
    if not defined and not (
        trials[0].metrics and objective.metric.startswith(("best_validation_", "validation_", "test_"))
    ):
        log.warning(f"No best trial is named: a rehearsal sees only the scores of `train`, not {objective.metric}.")
        return trials
    if not defined:
        found = trials[0].metrics.get("validation", {})
        names = [name for name, value in found.items() if name != "support" and not isinstance(value, dict | list)]
        fault = (
            f"No trial has a {objective.metric}, so Azure could name no winner. Give the job validation data, and an "
            f"objective among its scores: {', '.join(names) or 'it has none'}."
        )
        return [*trials[:-1], replace(trials[-1], fault=fault)]
    best, winner = (max if objective.greater_is_better else min)(defined, key=lambda pair: pair[0])
    notes = [[f"  {objective.metric}: {'undefined' if score is None else f'{score:.4f}'}"] for score in scores]
    notes[-1].append(f"best: {winner.step} ({winner.swept}), with {objective.metric} {best:.4f}")
    return [replace(trial, notes=its) for trial, its in zip(trials, notes, strict=True)]


def _metrics(folders: list[Path]) -> dict[str, Any]:
    for path in (path for folder in folders for path in folder.rglob("metrics.json")):
        if path.with_name("run.json").exists():  # so it is ours, and not a script's
            return dict(json.loads(path.read_bytes()))
    return {}


def _exit_fault(ending: Ending, texts: list[str]) -> str | None:
    if not ending.failure:
        return None
    rank, status = ending.failure
    # A launcher buries our one-line message under its own traceback.
    ours = [line for text in (texts[rank], *texts) for line in re.findall(r"(?m)^Error: (.+)", text)]
    theirs = re.findall(r"(?m)^(?:\[rank\d+\]: )?([\w.]*(?:Error|Exception): .+|.*: error: .+)", texts[rank])
    causes = sorted([*ours, *theirs], key=lambda line: LOST_CONTACT in line)
    last = texts[rank].strip().splitlines()[-1:]
    cause = next(iter([*causes, *last]), "it said nothing")
    return f"Process {rank} exited with status {status}: {cause.rstrip('.')}. Its log is {ending.logs[rank]}"


def _world_fault(attempt: Attempt, groups: list[int]) -> str | None:
    step = attempt.step
    if len(groups) > 1:
        return (
            f"{len(groups)} separate groups formed, and each trained alone. Give the job a `distribution`, and run "
            "either one launcher a node or plain `python` once a GPU."
        )
    least = step.expected_world_size or step.nodes * step.copies_per_node
    if groups and groups[0] < least:
        return f"A group of {groups[0]} formed, though the job has {least} processes. Check its launch config."
    return None
