"""job.yml. It is written directly: the SDK's builder drops misspelt keys, and dumps YAML that it cannot load."""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from ner_trainer.azure.arguments import Arguments, is_marked, placeholder, safe_name
from ner_trainer.azure.environment import environment_of
from ner_trainer.azure.job import Job
from ner_trainer.data.records import READ_OPTIONS
from ner_trainer.engine.distributed.launch import EXPECTED_WORLD_SIZE, JOB_KIND, LOOPBACK, REQUIRE_GPU
from ner_trainer.manifest import JOB_HEADER

Section = dict[str, Any]

SCHEMAS = "https://azuremlschemas.azureedge.net/latest"
LAUNCH_CONFIG = "accelerate.yaml"
MODEL_OUTPUT, MLFLOW_OUTPUT = "model", "mlflow_model"  # these hold the model alone, since they may be registered
RUN_OUTPUT = "run"  # all that `train` writes, with the splits and the report
TRAINING_STEP = "train"
VM_SIZE_TAG = "vm_size"  # `submit` holds the cluster to it
REGISTER_TAG = "register"  # `submit` registers a sweep's winner under it
NODE_COMMAND = "python -m ner_trainer.azure.node"
COPY_MODEL_COMMAND = "python -m ner_trainer.serving.model_output"
EACH_TRIAL = "/${{name}}"
TRIAL_FOLDER = "/$AZUREML_RUN_ID"  # Azure does not document whether ${{name}} is the trial's name or the sweep's
ALLOCATOR_SETTINGS = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}  # against fragmentation as shapes vary
DOCTOR_COMMAND = "-m ner_trainer doctor"


@dataclass(frozen=True)
class Definition:
    job: Job
    arguments: Arguments
    checkpoint_path: str

    def as_yaml(self) -> str:
        job = self.job
        body = {"command": self._command_job, "pipeline": self._pipeline, "sweep": self._sweep}[job.kind]
        document = {
            "$schema": f"{SCHEMAS}/{job.kind}Job.schema.json",
            "type": job.kind,
            "experiment_name": "ner_trainer",
            "tags": {VM_SIZE_TAG: job.size.name} | ({REGISTER_TAG: job.register} if job.sweep and job.register else {}),
            **self._identity(),
            **body(),
        }
        text = yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
        # Folded, so that the command reads a flag a line and loads as one line: Azure would run each by itself.
        return f"{JOB_HEADER}\n" + re.sub(r"(?m)^( *command: )\|-$", r"\1>-", text)

    def _command_job(self) -> Section:
        compute = {"compute": f"azureml:{self.job.compute}"} if self.job.compute else {}
        return {**self._training(self.arguments.inputs, self._outputs()), **compute}

    def _sweep(self) -> Section:
        assert self.job.sweep
        job = self._command_job()
        shared: Section = {
            key: job.pop(key) for key in ("inputs", "outputs", "compute", "queue_settings") if key in job
        }
        return {**self.job.sweep.settings(self.job.config.seed), **shared, "trial": job}

    def _identity(self) -> Section:
        if not self.job.identity:
            return {}
        kind, _, client_id = self.job.identity.partition(":")
        identity = {"type": "user_identity" if kind == "user" else "managed"}
        return {"identity": identity | ({"client_id": client_id} if client_id else {})}

    def _pipeline(self) -> Section:
        arguments, outputs = self.arguments, self._outputs() | {"scores": {"type": "uri_folder"}}
        given = {name: _bound(f"inputs.{name}", port) for name, port in arguments.inputs.items()}
        kept = {name: _bound(f"outputs.{name}", port) for name, port in outputs.items()}
        checked = _bound("jobs.check.outputs.checked", {"type": "uri_folder"})
        trained = _bound(f"jobs.{TRAINING_STEP}.outputs.{MODEL_OUTPUT}", {"type": "custom_model", "mode": "download"})
        check = self._side_step(self._check_command(), given, {"checked": {"type": "uri_folder"}})
        # Training reads nothing from `checked`, but a step waits only for the outputs that it takes.
        train = self._training(given | {"checked": checked}, {name: kept[name] for name in self._outputs()})
        evaluate = self._side_step(self._evaluate_command(), given | {"model": trained}, {"scores": kept["scores"]})
        steps = {"check": check, TRAINING_STEP: train, "evaluate": evaluate}
        return {
            # Azure would reuse a step whose inputs have the same addresses, whatever is behind them now.
            "settings": {"default_compute": f"azureml:{self.job.compute or 'serverless'}", "force_rerun": True},
            "inputs": arguments.inputs,
            "outputs": outputs,
            "jobs": {name: {"type": "command", **step, **self._identity()} for name, step in steps.items()},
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
        folders = {"output_dir": RUN_OUTPUT, "checkpoint_dir": "checkpoints"}
        if not job.script:
            folders["model_output"] = MODEL_OUTPUT
        if MLFLOW_OUTPUT in outputs:
            folders["mlflow_dir"] = MLFLOW_OUTPUT
        if job.doctor:  # it proves the mount that checkpoints will go to
            program, folders = DOCTOR_COMMAND, {"output_dir": "checkpoints"}
        command = [
            *(self._accelerate_launch() if by_accelerate else ["python"]),
            program,
            *self.arguments.for_script,
            *self.arguments.flags.values(),
            *(f"--{option} {self._folder_of(output)}" for option, output in folders.items()),
        ]
        if job.script:  # which knows no --model_output
            command.append(f"&& {COPY_MODEL_COMMAND} {self._folder_of(RUN_OUTPUT)} {self._folder_of(MODEL_OUTPUT)}")
        variables = {EXPECTED_WORLD_SIZE: str(job.world_size), REQUIRE_GPU: "1", JOB_KIND: job.kind}
        return {
            **self._step(command, inputs, outputs, job.instance_count),
            "distribution": {
                "type": "mpi" if job.launcher == "mpi" else "pytorch",
                "process_count_per_instance": 1 if by_accelerate else job.size.gpus,
            },
            "environment_variables": variables | ({} if job.size.may_be_virtual else ALLOCATOR_SETTINGS),
        }

    def _folder_of(self, output: str) -> str:
        """Name an output in the command. Where trials might share its path, each gets a folder of its own in it."""
        may_be_shared = self.job.sweep and "path" in self._outputs()[output]
        return placeholder(f"outputs.{output}") + (TRIAL_FOLDER if may_be_shared else "")

    def _accelerate_launch(self) -> list[str]:
        launch = f"accelerate launch --config_file {LAUNCH_CONFIG}"
        if self.job.instance_count == 1:  # Azure does not promise its variables to a job of one process
            return [launch, f"--main_process_ip {LOOPBACK}", "--main_process_port 0"]  # 0 finds a free one
        master = ["--main_process_ip $MASTER_ADDR", "--main_process_port $MASTER_PORT"]
        return [launch, "--machine_rank $NODE_RANK", *master]

    def _step(self, command: list[str], inputs: Section, outputs: Section, instance_count: int = 1) -> Section:
        job = self.job
        if job.environment or any(map(is_marked, command)):
            command = [NODE_COMMAND, *command]
        step = {
            "code": "code",
            "command": "\n".join(command),
            "inputs": inputs,
            "outputs": outputs,
            "environment": environment_of(job),
            "resources": {"instance_count": instance_count} | ({} if job.compute else {"instance_type": job.size.name}),
            "queue_settings": {"job_tier": "spot"} if job.spot else {},
        }
        return {key: value for key, value in step.items() if value}

    def _outputs(self) -> Section:
        """Mounted, since an output that is uploaded at the end is lost with a pre-empted node."""
        job = self.job
        models = {MODEL_OUTPUT: {"type": "custom_model", "mode": "rw_mount"}}
        run = {"type": "uri_folder", "mode": "rw_mount"}
        if (path := str(job.config.output_dir)).startswith("azureml://"):
            run["path"] = self._unshared(path)
        if job.register_format == "mlflow":
            models[MLFLOW_OUTPUT] = {"type": "mlflow_model", "mode": "rw_mount"}
        if job.register and not job.sweep:  # there it would register every trial
            registered = models.get(MLFLOW_OUTPUT, models[MODEL_OUTPUT])
            registered |= zip(("name", "version"), job.register.split(":"), strict=False)
        checkpoints = {"type": "uri_folder", "mode": "rw_mount", "path": self._unshared(self.checkpoint_path)}
        return ({} if job.doctor else models | {RUN_OUTPUT: run}) | {"checkpoints": checkpoints}

    def _unshared(self, path: str) -> str:
        return path.rstrip("/").removesuffix(EACH_TRIAL) + EACH_TRIAL if self.job.sweep else path


def _bound(reference: str, port: Section) -> Section:
    """A step's input or output that stands for one of the pipeline's, or of another step's."""
    return {key: port[key] for key in ("type", "mode") if key in port} | {"path": "${{parent." + reference + "}}"}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)
