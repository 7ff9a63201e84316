"""job.yml. It is written directly: the SDK's builder drops misspelt keys, and dumps YAML that it cannot load."""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from ner_trainer.azure.arguments import Arguments, placeholder, safe_name
from ner_trainer.azure.environment import image_for
from ner_trainer.azure.job import Job
from ner_trainer.data.records import READ_OPTIONS
from ner_trainer.engine.distributed.launch import DEFAULT_PORT, EXPECTED_WORLD_SIZE, LOOPBACK, REQUIRE_GPU

Section = dict[str, Any]

HEADER = "# Written by `ner-trainer azure job`."
SCHEMAS = "https://azuremlschemas.azureedge.net/latest"
LAUNCH_CONFIG = "accelerate.yaml"
CONDA_FILE = "environment.yml"
MODEL_OUTPUT = "model"
VM_SIZE_TAG = "vm_size"
DOCTOR_COMMAND = "-m ner_trainer doctor"


@dataclass(frozen=True)
class Definition:
    job: Job
    arguments: Arguments
    checkpoint_path: str

    def as_yaml(self) -> str:
        kind = "pipeline" if self.job.pipeline else "command"
        document = {
            "$schema": f"{SCHEMAS}/{kind}Job.schema.json",
            "type": kind,
            "experiment_name": "ner_trainer",
            "tags": {VM_SIZE_TAG: self.job.size.name},  # `submit` holds the cluster to it
            **(self._pipeline() if self.job.pipeline else self._command_job()),
        }
        text = yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
        # Folded, so that the command reads a flag a line and loads as one line: Azure would run each by itself.
        return f"{HEADER}\n" + re.sub(r"(?m)^( *command: )\|-$", r"\1>-", text)

    def _command_job(self) -> Section:
        compute = {"compute": f"azureml:{self.job.compute}"} if self.job.compute else {}
        return {**self._training(self.arguments.inputs, self._outputs()), **compute}

    def _pipeline(self) -> Section:
        arguments, outputs = self.arguments, self._outputs() | {"scores": {"type": "uri_folder"}}
        given = {name: _bound(f"inputs.{name}", port) for name, port in arguments.inputs.items()}
        kept = {name: _bound(f"outputs.{name}", port) for name, port in outputs.items()}
        checked = _bound("jobs.check.outputs.checked", {"type": "uri_folder"})
        trained = _bound(f"jobs.train.outputs.{MODEL_OUTPUT}", {"type": "custom_model", "mode": "download"})
        check = self._side_step(self._check_command(), given, {"checked": {"type": "uri_folder"}})
        # Training reads nothing from `checked`, but a step waits only for the outputs that it takes.
        train = self._training(given | {"checked": checked}, {name: kept[name] for name in self._outputs()})
        evaluate = self._side_step(self._evaluate_command(), given | {"model": trained}, {"scores": kept["scores"]})
        steps = {"check": check, "train": train, "evaluate": evaluate}
        return {
            "settings": {"default_compute": f"azureml:{self.job.compute or 'serverless'}"},
            "inputs": arguments.inputs,
            "outputs": outputs,
            "jobs": {name: {"type": "command", **step} for name, step in steps.items()},
        }

    def _check_command(self) -> list[str]:
        paths = self.arguments.paths
        return [
            "python -m ner_trainer check",
            *(paths[name] for name in ("train_file", "validation_file", "test_file") if name in paths),
            *self.arguments.flags_among(READ_OPTIONS),
            f"&& touch {placeholder('outputs.checked', '/passed')}",
        ]

    def _evaluate_command(self) -> list[str]:
        return [
            "python -m ner_trainer evaluate",
            placeholder("inputs.model", "/model"),
            self.arguments.paths["test_file"],
            *self.arguments.flags_among([*READ_OPTIONS, "max_length", "mixed_precision"]),
            f"--json > {placeholder('outputs.scores', '/scores.json')}",
        ]

    def _side_step(self, command: list[str], offered: Section, outputs: Section) -> Section:
        """A step of one process, which downloads only the inputs that its command names."""
        used = {name: port for name, port in offered.items() if f"inputs.{name}}}" in " ".join(command)}
        return self._step(command, used, outputs)

    def _training(self, inputs: Section, outputs: Section) -> Section:
        job = self.job
        by_accelerate = job.launcher == "accelerate"
        program = safe_name(job.script) if job.script else "-m ner_trainer"
        folders = {"output_dir": MODEL_OUTPUT, "checkpoint_dir": "checkpoints"}
        if job.doctor:  # it proves the mount that checkpoints will go to
            program, folders = DOCTOR_COMMAND, {"output_dir": "checkpoints"}
        command = [
            *(self._accelerate_launch() if by_accelerate else ["python"]),
            program,
            *self.arguments.for_script,
            *self.arguments.flags.values(),
            *(f"--{option} {placeholder(f'outputs.{output}')}" for option, output in folders.items()),
        ]
        return {
            **self._step(command, inputs, outputs, job.instance_count),
            "distribution": {
                "type": "mpi" if job.launcher == "mpi" else "pytorch",
                "process_count_per_instance": 1 if by_accelerate else job.size.gpus,
            },
            "environment_variables": {EXPECTED_WORLD_SIZE: str(job.world_size), REQUIRE_GPU: "1"},
        }

    def _accelerate_launch(self) -> list[str]:
        def variable(name: str, default: object) -> str:
            """Azure does not promise its variables to a job of one process."""
            return f"${name}" if self.job.instance_count > 1 else f"${{{name}:-{default}}}"

        return [
            f"accelerate launch --config_file {LAUNCH_CONFIG}",
            f"--machine_rank {variable('NODE_RANK', 0)}",
            f"--main_process_ip {variable('MASTER_ADDR', LOOPBACK)}",
            f"--main_process_port {variable('MASTER_PORT', DEFAULT_PORT)}",
        ]

    def _step(self, command: list[str], inputs: Section, outputs: Section, instance_count: int = 1) -> Section:
        job = self.job
        step = {
            "code": "code",
            "command": "\n".join(command),
            "inputs": inputs,
            "outputs": outputs,
            "environment": {"image": image_for(job), "conda_file": CONDA_FILE},
            "resources": {"instance_count": instance_count} | ({} if job.compute else {"instance_type": job.size.name}),
            "queue_settings": {"job_tier": "spot"} if job.spot else {},
        }
        return {key: value for key, value in step.items() if value}

    def _outputs(self) -> Section:
        """Mounted, since an output that is uploaded at the end is lost with a pre-empted node."""
        model = {"type": "custom_model", "mode": "rw_mount"}
        if (path := str(self.job.config.output_dir)).startswith("azureml://"):
            model["path"] = path
        if self.job.register:
            model |= zip(("name", "version"), self.job.register.split(":"), strict=False)
        checkpoints = {"type": "uri_folder", "mode": "rw_mount", "path": self.checkpoint_path}
        return ({} if self.job.doctor else {MODEL_OUTPUT: model}) | {"checkpoints": checkpoints}


def _bound(reference: str, port: Section) -> Section:
    """A step's input or output that stands for one of the pipeline's, or of another step's."""
    return {key: port[key] for key in ("type", "mode") if key in port} | {"path": "${{parent." + reference + "}}"}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)
