"""Read a job file into the commands to run, with a local path for each input and output."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import yaml

from ner_trainer.azure.arguments import is_remote
from ner_trainer.azure.definition import DOCTOR_COMMAND
from ner_trainer.engine.distributed.launch import EXPECTED_WORLD_SIZE
from ner_trainer.errors import InputError

PLACEHOLDER = re.compile(r"\$\{\{\s*([\w.-]+)\s*\}\}")
Values = dict[str, Path | str]


@dataclass(frozen=True)
class Step:
    """A command job, or one step of a pipeline."""

    name: str
    command: str
    code: Path | None
    inputs: Values
    outputs: dict[str, Path]
    variables: dict[str, str]
    distribution: str | None
    nodes: int
    copies_per_node: int
    trains: bool

    def __post_init__(self) -> None:
        declared = {f"inputs.{name}" for name in self.inputs} | {f"outputs.{name}" for name in self.outputs}
        if unknown := [name for name in PLACEHOLDER.findall(self.command) if name not in declared]:
            raise InputError(f"The command uses {unknown[0]}, which the job does not declare. Add it, or drop it.")
        if "\n" in self.command:
            raise InputError(
                "The command has a line break, so Azure would run its lines as separate commands. "
                "Write it after `>-` with every line indented alike, and join commands with `&&`."
            )
        if self.distribution not in (None, "pytorch", "mpi"):
            raise InputError(f"The distribution {self.distribution} cannot be rehearsed. Use pytorch or mpi.")
        if min(self.nodes, self.copies_per_node, self.expected_world_size or 1) < 1:
            raise InputError("The job asks for no process. Make instance_count and the process counts at least 1.")
        if self.code and not self.code.is_dir():
            raise InputError(f"The job's code folder {self.code} does not exist. Check the path.")

    @property
    def expected_world_size(self) -> int | None:
        return int(self.variables[EXPECTED_WORLD_SIZE]) if EXPECTED_WORLD_SIZE in self.variables else None


def read_steps(job_file: Path, outputs: Path, stand_ins: Mapping[str, Path]) -> list[Step]:
    """In an order in which they can run. Named outputs go under `outputs`; `stand_ins` replace inputs, by name."""
    try:
        return _steps(yaml.safe_load(job_file.read_bytes()), job_file.absolute().parent, outputs, stand_ins)
    except OSError as error:
        raise InputError(f"Cannot read {job_file}: {error.strerror}. Pass the path of a job.yml.") from None
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise InputError(f"{job_file} is not a command job or a pipeline of them: {fault}. Fix it.") from None


def _steps(job: dict[str, Any], base: Path, outputs: Path, stand_ins: Mapping[str, Path]) -> list[Step]:
    ports = job.get("inputs") or {}
    if unknown := sorted(stand_ins.keys() - ports.keys()):
        raise InputError(f"The job has no input {unknown[0]}. Its inputs are: {', '.join(ports) or 'none'}.")
    inputs = {name: _input(name, port, base, stand_ins.get(name)) for name, port in ports.items()}
    named = {name: outputs / name for name in job.get("outputs") or {}}
    if job.get("type") != "pipeline":
        return [_step("job", job, base, inputs, named, trains=True)]

    known: Values = {f"parent.inputs.{name}": value for name, value in inputs.items()}
    needs = {name: re.findall(r"parent\.jobs\.(\w+)", str(step.get("inputs"))) for name, step in job["jobs"].items()}
    steps = []
    for name in TopologicalSorter(needs).static_order():
        step = job["jobs"][name]
        given = {
            key: known[source] if (source := _binding(port)) else _input(key, port, base, None)
            for key, port in (step.get("inputs") or {}).items()
        }
        written = {
            key: named[source.removeprefix("parent.outputs.")] if (source := _binding(port)) else outputs / name / key
            for key, port in (step.get("outputs") or {}).items()
        }
        known |= {f"parent.jobs.{name}.outputs.{key}": path for key, path in written.items()}
        steps.append(_step(name, step, base, given, written, trains="distribution" in step))
    return steps


def _step(name: str, job: dict[str, Any], base: Path, inputs: Values, outputs: dict[str, Path], trains: bool) -> Step:
    distribution = job.get("distribution") or {}
    return Step(
        name=name,
        command=job["command"].strip(),
        code=base / job["code"] if job.get("code") else None,
        inputs=inputs,
        outputs=outputs,
        variables={key: str(value) for key, value in (job.get("environment_variables") or {}).items()},
        distribution=distribution["type"].lower() if distribution else None,
        nodes=int((job.get("resources") or {}).get("instance_count", 1)),
        copies_per_node=int(distribution.get("process_count_per_instance", 1)),
        trains=trains and DOCTOR_COMMAND not in job["command"],
    )


def _binding(port: Any) -> str | None:
    found = PLACEHOLDER.fullmatch(str(port.get("path") if isinstance(port, dict) else port))
    return found[1] if found else None


def _input(name: str, port: Any, base: Path, stand_in: Path | None) -> Path | str:
    if not isinstance(port, dict) and not stand_in:
        return str(port)  # as the SDK sends it: True, 3e-05
    if not stand_in and is_remote(port["path"]):
        raise InputError(f"The input {name} is stored on Azure ({port['path']}). Pass --input {name}=A_LOCAL_COPY.")
    path = stand_in.absolute() if stand_in else base / port["path"]
    if not path.exists():
        raise InputError(f"The input {name} is {path}, which does not exist. Check the path.")
    return path
