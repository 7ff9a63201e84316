"""Read a job file into the steps to run, with a local path for each input and output.

What cannot be rehearsed is refused by name, before anything runs.
"""

import itertools
import math
import random
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ner_trainer.azure.job import MAX_TRIALS, is_remote
from ner_trainer.console import log
from ner_trainer.errors import InputError
from ner_trainer.launch import EXPECTED_WORLD_SIZE

Section = dict[str, Any]
Value = Path | str | None

PLACEHOLDER = re.compile(r"\$\{\{\s*([\w.-]+)\s*\}\}")
OPTIONAL_PART = re.compile(r"\$\[\[(.*?)\]\](?!\])", re.DOTALL)
BREAK_BEFORE_ARGUMENT = re.compile(r"(?<!\\)\n\s*(?:-|\$\{\{|&&)")
DEFAULT_TRIALS = 3
DRAWS_PER_TRIAL = 100  # for each trial, to find values that no other has


@dataclass(frozen=True)
class Step:
    """A command job, or one step of a pipeline."""

    name: str
    command: str
    code: Path | None
    includes: list[Path]  # copied beside the code
    inputs: dict[str, Path | str]
    outputs: dict[str, Path]  # folders
    file_outputs: set[str]  # each is one file of its own name, in its folder
    variables: dict[str, str]
    distribution: str | None
    nodes: int
    copies_per_node: int
    in_pipeline: bool
    registered: dict[str, str]  # the outputs that Azure would make an asset of, each with its name if it has one
    trial_values: str = ""  # a trial's values, as NAME=VALUE

    def __post_init__(self) -> None:
        declared = {f"inputs.{name}" for name in self.inputs} | {f"outputs.{name}" for name in self.outputs}
        if unknown := [name for name in PLACEHOLDER.findall(self.command) if name not in declared]:
            raise InputError(f"The command uses {unknown[0]}, which the job does not declare. Add it, or drop it.")
        if BREAK_BEFORE_ARGUMENT.search(self.command):
            raise InputError(
                "The command has a line break before an argument, which Azure would run as a command of its own. "
                "Write it after `>-` with every line indented alike, and join commands with `&&`."
            )
        if self.distribution not in (None, "pytorch", "mpi"):
            raise InputError(f"The distribution {self.distribution} cannot be rehearsed. Use pytorch or mpi.")
        if min(self.nodes, self.copies_per_node, self.expected_world_size or 1) < 1:
            raise InputError("The job asks for no process. Make instance_count and the process counts at least 1.")
        if self.code and not self.code.exists():
            raise InputError(f"The job's code folder {self.code} does not exist. Check the path.")
        if missing := [path for path in self.includes if not path.exists()]:
            raise InputError(f"additional_includes names {missing[0]}, which does not exist. Check the path.")

    @property
    def world_size(self) -> int:
        """Return the number of ranks: what the job says to expect, or else one for each copy of its command."""
        return self.expected_world_size or self.nodes * self.copies_per_node

    @property
    def expected_world_size(self) -> int | None:
        """Return the number of ranks that the job's variables tell `train` to expect, if they do."""
        return int(self.variables[EXPECTED_WORLD_SIZE]) if EXPECTED_WORLD_SIZE in self.variables else None


class Objective(NamedTuple):
    """The score that ranks a sweep's trials."""

    metric: str  # as it is logged: best_validation_f1, or validation_f1 in a sweep of the user's own
    greater_is_better: bool

    def score_in(self, metrics: dict[str, Any]) -> float | None:
        """Return this score from the content of a metrics.json, or None if that lacks it."""
        split, _, name = self.metric.removeprefix("best_").partition("_")
        score = metrics.get(split, {}).get(name)
        return score if isinstance(score, int | float) else None


def read_steps(
    job_file: Path, outputs: Path, stand_ins: Mapping[str, Path], max_trials: int | None
) -> tuple[list[Step], Objective | None]:
    """Return a job's steps in an order in which they can run, and a sweep's objective. Outputs go in `outputs`."""
    with _reading_yaml(job_file, "a command job, or a pipeline or a sweep of them") as job:
        base = job_file.absolute().parent
        if job.get("type") != "sweep":
            if max_trials:
                raise InputError(f"--max_trials is for a sweep, and {job_file} is none. Drop it.")
            return _JobReader(job, base, outputs, stand_ins).steps(), None
        steps = []
        for number, (values, trial) in enumerate(_draw_trials(job, max_trials), 1):
            [step] = _JobReader(trial, base, outputs / f"trial-{number}", stand_ins).steps()
            steps.append(replace(step, name=f"trial-{number}", trial_values=values))
        return steps, Objective(job["objective"]["primary_metric"], job["objective"]["goal"].lower() == "maximize")


@dataclass
class _JobReader:
    """Turns a command job or a pipeline into steps, and resolves the references between them."""

    job: Section
    base: Path
    outputs: Path
    stand_ins: Mapping[str, Path]
    bound: dict[str, Value] = field(default_factory=dict)  # what each ${{parent...}} stands for
    input_names: list[str] = field(default_factory=list)

    def steps(self) -> list[Step]:
        """Return the job's steps, and refuse a stand-in for an input that it does not have."""
        steps = self._read_in_order()
        if unknown := sorted(self.stand_ins.keys() - self.input_names):
            names = ", ".join(self.input_names) or "none"
            raise InputError(f"The job has no input {unknown[0]}. Its inputs are: {names}.")
        return steps

    def _read_in_order(self) -> list[Step]:
        """Read a command job's one step, or a pipeline's steps with each after those that it depends on."""
        job, steps = self.job, self.job.get("jobs") or {}
        if job.get("type") != "pipeline":
            _require_command_type(job, "The job")
            return [self._read_step("job", job, prefix="")]
        if not steps:
            raise InputError("The pipeline has no steps under `jobs:`. One that is a component cannot be rehearsed.")
        self.bound |= {f"parent.inputs.{name}": self._read_input(name, port) for name, port in _ports(job).items()}
        needs = {name: re.findall(r"parent\.jobs\.(\w+)", str(_ports(step))) for name, step in steps.items()}
        first, last = ((job.get("settings") or {}).get(hook) for hook in ("on_init", "on_finalize"))
        for name, before in needs.items():
            before += [other for other in steps if other != name and (other == first or name == last)]
        ordered = []
        for name in filter(steps.__contains__, TopologicalSorter(needs).static_order()):
            try:
                ordered.append(self._read_step(name, steps[name], prefix=f"{name}."))
            except InputError as error:
                raise InputError(f"Step {name}: {error}") from None
        return ordered

    def _read_step(self, name: str, step: Section, prefix: str) -> Step:
        """Read one step with its component. `prefix` is what --input puts before the names of its inputs."""
        component, home = _load_component(step, self.base)
        ports = dict.fromkeys(_ports(component)) | _ports(step)
        inputs = {key: self._read_input(prefix + key, port) for key, port in ports.items()}
        if component is not step:
            inputs = _with_defaults(inputs, _ports(component))
        outputs, file_outputs = self._read_outputs(name if prefix else "", step, component)
        distribution, resources, variables = (
            {
                key: self._substitute(value)
                for part in (component, step)
                for key, value in (part.get(section) or {}).items()
            }
            for section in ("distribution", "resources", "environment_variables")
        )
        if is_remote(code := component.get("code")) or str(code).startswith("git+"):
            raise InputError(f"Its code is not on this machine ({code}). Point `code:` at a local copy.")
        return Step(
            name=name,
            command=_resolve_optional_parts(component["command"], inputs),
            code=_local_path(home, code) if code else None,
            includes=[_local_path(home, path) for path in component.get("additional_includes") or ()],
            inputs={key: value for key, value in inputs.items() if value is not None},
            outputs=outputs,
            file_outputs=file_outputs,
            variables=variables,
            distribution=distribution["type"].lower() if distribution else None,
            nodes=int(resources.get("instance_count", 1)),
            copies_per_node=int(distribution.get("process_count_per_instance", 1)),
            in_pipeline=bool(prefix),
            registered=self._assets_of(step),
        )

    def _read_outputs(self, name: str, step: Section, component: Section) -> tuple[dict[str, Path], set[str]]:
        """Return the folder of each of a step's outputs, and the names of those that are a single file."""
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

    def _assets_of(self, step: Section) -> dict[str, str]:
        """Return the outputs that Azure would make an asset of, each with its NAME[:VERSION], or "" if it has none."""
        assets = {}
        for key, port in _ports(step, "outputs").items():
            if exposed := _binding(port):
                port = _ports(self.job, "outputs").get(exposed.removeprefix("parent.outputs."))
            if isinstance(port, dict) and ("name" in port or port.get("type") == "mlflow_model"):
                assets[key] = ":".join(str(port[part]) for part in ("name", "version") if part in port)
        return assets

    def _read_input(self, name: str, port: Any) -> Value:
        """Return an input's value: its stand-in, what it is bound to, a literal, or a local path."""
        self.input_names.append(name)
        if stand_in := self.stand_ins.get(name):
            path = stand_in.absolute()
        elif source := _binding(port):
            return self._bound_value(source)
        elif not (isinstance(port, dict) and port.get("path")):
            literal = port.get("default") if isinstance(port, dict) else port
            return None if literal is None else self._substitute(literal)
        elif is_remote(port["path"]):
            raise InputError(f"The input {name} is stored on Azure ({port['path']}). Pass --input {name}=A_LOCAL_COPY.")
        else:
            path = _local_path(self.base, self._substitute(port["path"]))
        if not path.exists():
            raise InputError(f"The input {name} is {path}, which does not exist. Check the path.")
        return path

    def _substitute(self, value: Any) -> str:
        """Return a value as text, as the SDK sends it (True, 3e-05), with each ${{parent...}} filled in."""
        return PLACEHOLDER.sub(
            lambda found: str(self._bound_value(found[1])) if found[1].startswith("parent.") else found[0], str(value)
        )

    def _bound_value(self, source: str) -> Value:
        """Return the value that a reference such as parent.inputs.data stands for."""
        if source not in self.bound:
            raise InputError(f"Nothing in the job is called {source}. Check the name.")
        return self.bound[source]


@contextmanager
def _reading_yaml(file: Path, kind: str) -> Iterator[Section]:
    """Yield a file's YAML. A key that the block misses, or finds of the wrong type, is blamed on the file."""
    try:
        yield yaml.safe_load(file.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Give the path of {kind}.") from None
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise InputError(f"{file} is not {kind}: {fault}. Fix it.") from None


def _local_path(base: Path, path: str) -> Path:
    """Resolve a path in a YAML file, which may start with file:, against that file's folder."""
    return base / path.removeprefix("file:")


def _require_command_type(section: Section, what: str) -> None:
    """Refuse a job, a step or a component whose type is not `command`."""
    if (kind := str(section.get("type", "command")).lower()) != "command":
        raise InputError(
            f"{what} is of type {kind}, which cannot be rehearsed. Only commands can: rehearse those alone."
        )


def _load_component(step: Section, base: Path) -> tuple[Section, Path]:
    """Return a step's component, and the folder that its paths start from. A step without one is its own."""
    _require_command_type(step, "It")
    component = step.get("component", step)
    if isinstance(component, dict):
        _require_command_type(component, "Its component")
        return component, base
    if is_remote(component):
        raise InputError(
            f"Its component is registered on Azure ({component}), so its command is not known here. "
            "Point `component:` at the YAML file that it was made from."
        )
    with _reading_yaml(file := _local_path(base, component), "a command component") as found:
        _require_command_type(found, "Its component")
        return found | {"command": found["command"]}, file.parent


def _with_defaults(given: Mapping[str, Path | str | None], declared: Section) -> dict[str, Path | str | None]:
    """Add a component's defaults to the given inputs. An optional input that has no value is None."""
    if unknown := sorted(given.keys() - declared.keys()):
        raise InputError(f"Its component has no input {unknown[0]}. Its inputs are: {', '.join(declared) or 'none'}.")
    values = dict(given)
    for name, port in declared.items():
        if values.get(name) is None:
            values[name] = None if port.get("default") is None else str(port["default"])
        if values[name] is None and not port.get("optional"):
            raise InputError(f"Its component needs the input {name}. Give it one, or mark it `optional: true`.")
    return values


def _resolve_optional_parts(command: str, inputs: Mapping[str, Path | str | None]) -> str:
    """Keep each `$[[...]]` of a command only if the inputs in it have values, as Azure does."""

    def keep_if_inputs_are_given(part: re.Match[str]) -> str:
        names = [name.removeprefix("inputs.") for name in PLACEHOLDER.findall(part[1]) if name.startswith("inputs.")]
        for name in set(names) - inputs.keys():
            log.warning(f"{part[0]} is left out, since no input {name} is declared. Azure may refuse that.")
        return part[1] if all(inputs.get(name) is not None for name in names) else ""

    command = OPTIONAL_PART.sub(keep_if_inputs_are_given, command)
    for name in (name for name, value in inputs.items() if value is None):
        if f"inputs.{name}" in PLACEHOLDER.findall(command):
            raise InputError(f"The input {name} has no value. Give it one, or put its part of the command in $[[...]].")
    return re.sub(r"(?:\s|\\\n)+$", "", command).lstrip()  # the last line may have gone from after a backslash


def _draw_trials(sweep: Section, max_trials: int | None) -> Iterator[tuple[str, Section]]:
    """Yield a sweep's trials as command jobs, each with its values as text.

    They are drawn at random, whatever the sweep's algorithm, so that every option varies.
    """
    space, rng = sweep["search_space"], random.Random(0)
    count = min(max_trials or DEFAULT_TRIALS, (sweep.get("limits") or {}).get("max_total_trials") or MAX_TRIALS)
    drawn = (
        tuple(_draw_value(name, kind, rng) for name, kind in space.items()) for _ in range(DRAWS_PER_TRIAL * count)
    )
    for values in itertools.islice(dict.fromkeys(drawn), count):
        filled = {f"search_space.{name}": value for name, value in zip(space, values, strict=True)}
        command = _fill_placeholders(sweep["trial"]["command"], filled)
        ports = {key: sweep.get(key) for key in ("inputs", "outputs")}
        yield ", ".join(map("{}={}".format, space, values)), {**sweep["trial"], **ports, "command": command}


def _fill_placeholders(command: str, values: dict[str, str]) -> str:
    """Replace those placeholders of a command that `values` has, and leave the others."""
    return PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), command)


def _draw_value(name: str, distribution: Section, rng: random.Random) -> str:
    """Draw one value from a distribution of a sweep's search space."""
    match kind := str(distribution["type"]).lower():
        case "choice":
            return str(rng.choice(distribution["values"]))
        case "randint":
            return str(rng.randrange(distribution["upper"]))
        case "uniform" | "loguniform" | "quniform" | "qloguniform":
            value = rng.uniform(float(distribution["min_value"]), float(distribution["max_value"]))
        case "normal" | "lognormal" | "qnormal" | "qlognormal":
            value = rng.gauss(float(distribution["mu"]), float(distribution["sigma"]))
        case _:
            raise InputError(f"The search space gives {name} the type {kind}, which Azure lacks. Check the name.")
    value = math.exp(value) if "log" in kind else value
    return str(round(value / distribution["q"]) * distribution["q"] if kind.startswith("q") else value)


def _ports(section: Section, kind: str = "inputs") -> Section:
    """Return the inputs, or the outputs, that a job, a step or a component declares."""
    return section.get(kind) or {}


def _binding(port: Any) -> str | None:
    """Return the `parent...` reference that an input or an output is bound to, if any."""
    found = PLACEHOLDER.fullmatch(str(port.get("path") if isinstance(port, dict) else port))
    return found[1] if found and found[1].startswith("parent.") else None
