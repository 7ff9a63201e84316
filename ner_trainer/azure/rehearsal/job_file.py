"""Read a job file into its steps. What cannot be rehearsed is refused by name, before anything runs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from ner_trainer.azure.arguments import is_remote
from ner_trainer.azure.rehearsal import components
from ner_trainer.azure.rehearsal.components import Section, local_path
from ner_trainer.azure.rehearsal.steps import PLACEHOLDER, Step
from ner_trainer.azure.rehearsal.trials import Objective, trials_of
from ner_trainer.errors import InputError

Value = Path | str | None


def read_steps(
    job_file: Path, outputs: Path, stand_ins: Mapping[str, Path], max_trials: int | None
) -> tuple[list[Step], Objective | None]:
    """In an order in which they can run, with a sweep's objective. Named outputs go under `outputs`."""
    with components.reading(job_file, "a command job, or a pipeline or a sweep of them") as job:
        base = job_file.absolute().parent
        if job.get("type") != "sweep":
            if max_trials:
                raise InputError(f"--max_trials is for a sweep, and {job_file} is none. Drop it.")
            return _Job(job, base, outputs, stand_ins).steps(), None
        steps = []
        for number, (values, trial) in enumerate(trials_of(job, max_trials), 1):
            [step] = _Job(trial, base, outputs / f"trial-{number}", stand_ins).steps()
            steps.append(replace(step, name=f"trial-{number}", swept=values))
        return steps, Objective(job["objective"]["primary_metric"], job["objective"]["goal"].lower() == "maximize")


@dataclass
class _Job:
    job: Section
    base: Path
    outputs: Path
    stand_ins: Mapping[str, Path]
    bound: dict[str, Value] = field(default_factory=dict)  # what each ${{parent...}} stands for
    input_names: list[str] = field(default_factory=list)

    def steps(self) -> list[Step]:
        steps = self._in_order()
        if unknown := sorted(self.stand_ins.keys() - self.input_names):
            names = ", ".join(self.input_names) or "none"
            raise InputError(f"The job has no input {unknown[0]}. Its inputs are: {names}.")
        return steps

    def _in_order(self) -> list[Step]:
        job, steps = self.job, self.job.get("jobs") or {}
        if job.get("type") != "pipeline":
            components.require_command(job, "The job")
            return [self._step("job", job, prefix="")]
        if not steps:
            raise InputError("The pipeline has no steps under `jobs:`. One that is a component cannot be rehearsed.")
        self.bound |= {f"parent.inputs.{name}": self._input(name, port) for name, port in _ports(job).items()}
        needs = {name: re.findall(r"parent\.jobs\.(\w+)", str(_ports(step))) for name, step in steps.items()}
        first, last = ((job.get("settings") or {}).get(hook) for hook in ("on_init", "on_finalize"))
        for name, before in needs.items():
            before += [other for other in steps if other != name and (other == first or name == last)]
        ordered = []
        for name in filter(steps.__contains__, TopologicalSorter(needs).static_order()):
            try:
                ordered.append(self._step(name, steps[name], prefix=f"{name}."))
            except InputError as error:
                raise InputError(f"Step {name}: {error}") from None
        return ordered

    def _step(self, name: str, step: Section, prefix: str) -> Step:
        component, home = components.component_of(step, self.base)
        ports = dict.fromkeys(_ports(component)) | _ports(step)
        inputs = {key: self._input(prefix + key, port) for key, port in ports.items()}
        if component is not step:
            inputs = components.with_defaults(inputs, _ports(component))
        outputs, file_outputs = self._outputs(name if prefix else "", step, component)
        distribution, resources, variables = (
            {key: self._filled(value) for part in (component, step) for key, value in (part.get(section) or {}).items()}
            for section in ("distribution", "resources", "environment_variables")
        )
        if is_remote(code := component.get("code")) or str(code).startswith("git+"):
            raise InputError(f"Its code is not on this machine ({code}). Point `code:` at a local copy.")
        return Step(
            name=name,
            command=components.without_absent_parts(component["command"], inputs),
            code=local_path(home, code) if code else None,
            includes=[local_path(home, path) for path in component.get("additional_includes") or ()],
            inputs={key: value for key, value in inputs.items() if value is not None},
            outputs=outputs,
            file_outputs=file_outputs,
            variables=variables,
            distribution=distribution["type"].lower() if distribution else None,
            nodes=int(resources.get("instance_count", 1)),
            copies_per_node=int(distribution.get("process_count_per_instance", 1)),
            in_pipeline=bool(prefix),
            registered={key for key in outputs if self._is_registered(_ports(step, "outputs").get(key))},
        )

    def _outputs(self, name: str, step: Section, component: Section) -> tuple[dict[str, Path], set[str]]:
        """Each one's folder, and those that are a single file."""
        declared, given, of_job = (_ports(section, "outputs") for section in (component, step, self.job))
        if unknown := sorted(given.keys() - declared.keys()):
            raise InputError(f"Its component has no output {unknown[0]}. Check the name.")
        folders, files = {}, set()
        for key in declared:
            exposed = (_binding(given.get(key)) or "").removeprefix("parent.outputs.")
            folders[key] = self.outputs / exposed if exposed else self.outputs / name / key
            ports = (declared.get(key), given.get(key), of_job.get(exposed))
            if any(isinstance(port, dict) and port.get("type") == "uri_file" for port in ports):
                files.add(key)
            self.bound[f"parent.jobs.{name}.outputs.{key}"] = folders[key] / (key if key in files else "")
        return folders, files

    def _is_registered(self, port: Any) -> bool:
        if exposed := _binding(port):
            port = _ports(self.job, "outputs").get(exposed.removeprefix("parent.outputs."))
        return isinstance(port, dict) and ("name" in port or port.get("type") == "mlflow_model")

    def _input(self, name: str, port: Any) -> Value:
        self.input_names.append(name)
        if stand_in := self.stand_ins.get(name):
            path = stand_in.absolute()
        elif source := _binding(port):
            return self._value_of(source)
        elif not (isinstance(port, dict) and port.get("path")):
            literal = port.get("default") if isinstance(port, dict) else port
            return None if literal is None else self._filled(literal)
        elif is_remote(port["path"]):
            raise InputError(f"The input {name} is stored on Azure ({port['path']}). Pass --input {name}=A_LOCAL_COPY.")
        else:
            path = local_path(self.base, self._filled(port["path"]))
        if not path.exists():
            raise InputError(f"The input {name} is {path}, which does not exist. Check the path.")
        return path

    def _filled(self, value: Any) -> str:
        """As text, the way that the SDK sends it: True, 3e-05."""
        return PLACEHOLDER.sub(
            lambda found: str(self._value_of(found[1])) if found[1].startswith("parent.") else found[0], str(value)
        )

    def _value_of(self, source: str) -> Value:
        if source not in self.bound:
            raise InputError(f"Nothing in the job is called {source}. Check the name.")
        return self.bound[source]


def _ports(section: Section, kind: str = "inputs") -> Section:
    return section.get(kind) or {}


def _binding(port: Any) -> str | None:
    found = PLACEHOLDER.fullmatch(str(port.get("path") if isinstance(port, dict) else port))
    return found[1] if found and found[1].startswith("parent.") else None
