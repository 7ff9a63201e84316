"""One command to run, with a local path for each of its inputs and outputs."""

import re
from dataclasses import dataclass
from pathlib import Path

from ner_trainer.engine.distributed.launch import EXPECTED_WORLD_SIZE
from ner_trainer.errors import InputError

PLACEHOLDER = re.compile(r"\$\{\{\s*([\w.-]+)\s*\}\}")
STRANDED_ARGUMENT = re.compile(r"(?<!\\)\n\s*(?:-|\$\{\{|&&)")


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
    registered: set[str]  # the outputs that Azure would make an asset of
    swept: str = ""  # a trial's values, as NAME=VALUE

    def __post_init__(self) -> None:
        declared = {f"inputs.{name}" for name in self.inputs} | {f"outputs.{name}" for name in self.outputs}
        if unknown := [name for name in PLACEHOLDER.findall(self.command) if name not in declared]:
            raise InputError(f"The command uses {unknown[0]}, which the job does not declare. Add it, or drop it.")
        if STRANDED_ARGUMENT.search(self.command):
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
    def expected_world_size(self) -> int | None:
        return int(self.variables[EXPECTED_WORLD_SIZE]) if EXPECTED_WORLD_SIZE in self.variables else None
