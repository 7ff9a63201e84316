"""The text of a job's files (job.yml, the conda file and the launch config), and reading its gate's verdict.

job.yml is written directly: the SDK's builder drops misspelt keys, and dumps YAML that it cannot load.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ner_trainer.azure.job import Job, LogRange, Sweep, parse_environment
from ner_trainer.azure.job_arguments import SPLIT_OPTIONS, Arguments, local_baseline, placeholder, safe_name
from ner_trainer.azure.node import MODEL_PREFIX, TABLE_PREFIX, VALUE_PREFIX
from ner_trainer.config import INCOMPLETE_LABEL_OPTIONS, OBJECTIVE_PREFIX, Precision, Sharding
from ner_trainer.data.records import READ_OPTIONS
from ner_trainer.errors import requirement_name
from ner_trainer.launch import EXPECTED_WORLD_SIZE, JOB_KIND, LOOPBACK, REQUIRE_GPU
from ner_trainer.migrations import JOB_HEADER
from ner_trainer.runtime.platform import build_for
from ner_trainer.serving.bundle import PYTHON, conda_yaml, declared_requirements, pin_requirement
from ner_trainer.storage import read_json
from ner_trainer.tasks import is_exported

Section = dict[str, Any]

SCHEMAS = "https://azuremlschemas.azureedge.net/latest"
LAUNCH_CONFIG = "accelerate.yaml"
MODEL_OUTPUT, MLFLOW_OUTPUT = "model", "mlflow_model"  # these hold the model alone, since they may be registered
RUN_OUTPUT = "run"  # all that `train` writes, with the splits and the report
COMPARISON_OUTPUT, COMPARISON_FILE = "comparison", "comparison.json"
TRAINING_STEP, GATE_STEP = "train", "gate"
VM_SIZE_TAG = "vm_size"  # `submit` holds the cluster to it
REGISTER_TAG = "register"  # `submit` registers a sweep's winner under it
NODE_COMMAND = "python -m ner_trainer.azure.node"
COPY_MODEL_COMMAND = "python -m ner_trainer.serving.model_output"
JOB_NAME_FOLDER = "/${{name}}"
TRIAL_FOLDER = "/$AZUREML_RUN_ID"  # Azure does not document whether ${{name}} is the trial's name or the sweep's
ALLOCATOR_SETTINGS = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}  # against fragmentation as shapes vary
DOCTOR_COMMAND = "-m ner_trainer doctor"

CONDA_FILE = "environment.yml"
DEFAULT_PYTHON = "3.11"  # the one that constraints.txt is for
TRACKER_PACKAGES = ("aim", "clearml", "comet_ml", "dvclive", "swanlab", "tensorboard", "trackio", "wandb")
IMAGES = {
    "cu126": "mcr.microsoft.com/azureml/openmpi5.0-cuda12.6-ubuntu24.04",
    "cu130": "mcr.microsoft.com/azureml/openmpi5.0-cuda13.1-ubuntu24.04",
}


REJECTED = 3  # the exit status of `compare --require`


def launch_config(nodes: int, gpus: int, precision: Precision, sharding: Sharding = "none") -> str:
    """Return the text of a config file for `accelerate launch`."""
    settings: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_GPU" if nodes * gpus > 1 else "NO",
        "num_machines": nodes,
        "num_processes": nodes * gpus,  # Accelerate counts over all nodes
        "mixed_precision": precision,
    }
    if sharding == "fsdp":
        settings["distributed_type"] = "FSDP"
        settings["fsdp_config"] = {"fsdp_version": 2, "fsdp_reshard_after_forward": True}
        # Otherwise all ranks but the first load empty weights, on which a user's script fails in a rehearsal on CPUs.
        settings["fsdp_config"]["fsdp_cpu_ram_efficient_loading"] = False
    elif sharding in ("zero2", "zero3"):
        settings["distributed_type"] = "DEEPSPEED"
        # The default, pdsh, needs SSH between the nodes and a hostfile.
        settings["deepspeed_config"] = {"zero_stage": int(sharding[-1]), "deepspeed_multinode_launcher": "standard"}
    header = "# On each node, add --machine_rank, --main_process_ip and --main_process_port.\n" if nodes > 1 else ""
    return header + yaml.safe_dump(settings, sort_keys=False)


def conda_file(job: Job, arguments: Arguments, *, pinned: bool) -> str:
    """Return the text of environment.yml. `pinned` takes the versions here, so Azure runs what was rehearsed."""
    packages = [line for line in requirements(job, arguments, mlflow=True) if requirement_name(line) != "torch"]
    unpinned = ["pyarrow"] if arguments.has_mltables else []  # mltable needs an older one than most machines have
    if pinned:
        packages = [line if requirement_name(line) in unpinned else pin_requirement(line) for line in packages]
    return conda_yaml(build_for(job.size.capability).pip_arguments + packages, PYTHON if pinned else DEFAULT_PYTHON)


def requirements(job: Job, arguments: Arguments, *, mlflow: bool) -> list[str]:
    """List the pip requirements of a job, with the extras and the trackers that its options need."""
    reported_to = re.split(r"[,\s]+", job.config.report_to)
    extras = {
        "": True,
        "mlflow": mlflow or job.sweep or "mlflow" in reported_to,
        "lora": job.config.lora_rank or (job.sweep and "lora_rank" in job.sweep.space),
        "deepspeed": job.sharding in ("zero2", "zero3"),
        "onnx": any(is_exported(str(model)) for model in (job.config.teacher, local_baseline(job)) if model),
        "mltable": arguments.has_mltables,
        "documents": job.config.unlabelled_file,  # what a folder on Azure holds cannot be known here
    }
    declared, trackers = declared_requirements(), [name for name in TRACKER_PACKAGES if name in reported_to]
    return [line for extra, needed in extras.items() if needed for line in declared[extra]] + trackers


@dataclass(frozen=True)
class JobYaml:
    """The content of job.yml. Each method returns one part of it."""

    job: Job
    arguments: Arguments
    checkpoint_path: str

    def render(self) -> str:
        """Return the text of job.yml."""
        job = self.job
        body = {"command": self._command_job, "pipeline": self._pipeline_job, "sweep": self._sweep_job}[job.kind]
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
        """Return the body of a command job, which is the training step alone."""
        compute = {"compute": f"azureml:{self.job.compute}"} if self.job.compute else {}
        return {**self._training_step(self.arguments.inputs, self._outputs()), **compute}

    def _sweep_job(self) -> Section:
        """Return the body of a sweep job, whose trial is the command job."""
        assert self.job.sweep
        job = self._command_job()
        shared: Section = {
            key: job.pop(key) for key in ("inputs", "outputs", "compute", "queue_settings") if key in job
        }
        return {**_sweep_settings(self.job.sweep, self.job.config.seed), **shared, "trial": job}

    def _identity(self) -> Section:
        """Return the `identity` key, or nothing if the job names none."""
        if not self.job.identity:
            return {}
        kind, _, client_id = self.job.identity.partition(":")
        identity = {"type": "user_identity" if kind == "user" else "managed"}
        return {"identity": identity | ({"client_id": client_id} if client_id else {})}

    def _environment(self) -> str | dict[str, str]:
        """Return the user's own environment, or one of Microsoft's images for CUDA and MPI with our conda file."""
        if self.job.environment:
            return parse_environment(self.job.environment)
        return {"image": IMAGES[build_for(self.job.size.capability).cuda], "conda_file": CONDA_FILE}

    def _pipeline_job(self) -> Section:
        """Return the body of a pipeline job: check, train and evaluate, and with a baseline, gate and release."""
        arguments, outputs = self.arguments, self._outputs() | {"scores": {"type": "uri_folder"}}
        if self.job.baseline:
            outputs[COMPARISON_OUTPUT] = {"type": "uri_folder", "mode": "rw_mount"}  # kept even if its step fails
        given = {name: _bind_to_parent(f"inputs.{name}", port) for name, port in arguments.inputs.items()}
        kept = {name: _bind_to_parent(f"outputs.{name}", port) for name, port in outputs.items()}
        # Azure makes an asset of every output that is a model, even of a failed step. So under a gate these are plain
        # folders, and a step that depends on the gate copies them.
        held_back = [name for name in (MODEL_OUTPUT, MLFLOW_OUTPUT) if name in outputs and self.job.baseline]
        trained = {name: kept[name] for name in self._outputs()}
        trained |= {name: {"type": "uri_folder", "mode": "rw_mount"} for name in held_back}
        for_training = {name: port for name, port in given.items() if name != "baseline"}
        offered = given | _from_step(TRAINING_STEP, RUN_OUTPUT)  # in the run, the model has its fingerprints beside it
        # A step waits only for the outputs that it takes, so each takes one of the step before, even if unread.
        steps = {
            "check": self._single_process_step(self._check_command(), given, {"checked": {"type": "uri_folder"}}),
            TRAINING_STEP: self._training_step(for_training | _from_step("check", "checked"), trained),
            "evaluate": self._single_process_step(self._evaluate_command(), offered, {"scores": kept["scores"]}),
        }
        if self.job.baseline:
            steps[GATE_STEP] = self._single_process_step(
                self._gate_command(), offered, {COMPARISON_OUTPUT: kept[COMPARISON_OUTPUT]}
            )
            steps[GATE_STEP]["inputs"] |= _from_step("evaluate", "scores")
            steps["release"] = self._release_step({name: kept[name] for name in held_back})
        return {
            # Azure would reuse a step whose inputs have the same addresses, whatever is behind them now.
            "settings": {"default_compute": f"azureml:{self.job.compute or 'serverless'}", "force_rerun": True},
            "inputs": arguments.inputs,
            "outputs": outputs,
            "jobs": {name: {"type": "command", **step, **self._identity()} for name, step in steps.items()},
        }

    def _check_command(self) -> list[str]:
        """Return the lines of the command with which a pipeline checks its data, and a baseline that is not here."""
        arguments = self.arguments
        command = [
            "python -m ner_trainer check",
            *(word for option in SPLIT_OPTIONS for word in arguments.paths.get(option, ())),
            *arguments.flags_for(READ_OPTIONS),
        ]
        if partial := arguments.paths.get("partial_file"):  # apart, since it is no fault that they lack labels
            flags = arguments.flags_for([name for name in READ_OPTIONS if name not in INCOMPLETE_LABEL_OPTIONS])
            command += [
                f"&& {NODE_COMMAND}",
                "python -m ner_trainer check",
                *partial,
                *flags,
                "--missing_types absent --missing_labels absent",
            ]
        if self.job.baseline and not local_baseline(self.job):  # so that a wrong one costs no training
            command += [f"&& {NODE_COMMAND}", "python -m ner_trainer evaluate", arguments.baseline, *self._test_words()]
        return [*command, f"&& touch {placeholder('outputs.checked', '/passed')}"]

    def _test_words(self) -> list[str]:
        """Return the test file, and the flags with which any model is run on it."""
        return [*self.arguments.paths["test_file"], *self.arguments.flags_for([*READ_OPTIONS, "mixed_precision"])]

    def _evaluate_command(self) -> list[str]:
        """Return the lines of the command with which a pipeline scores its model on the test file."""
        return [
            "python -m ner_trainer evaluate",
            placeholder(f"inputs.{RUN_OUTPUT}", "/model"),
            *self._test_words(),
            *self.arguments.flags_for(["max_length"]),
            f"--json > {placeholder('outputs.scores', '/scores.json')}",
        ]

    def _gate_command(self) -> list[str]:
        """Return the lines of the command that fails unless the model passes. Each model keeps its own max_length."""
        return [
            "python -m ner_trainer compare",
            self.arguments.baseline,
            placeholder(f"inputs.{RUN_OUTPUT}", "/model"),
            *self._test_words(),
            f"--require {self.job.require or 'better'}",
            f"--metric {self.job.metric or 'f1'}",
            f"--json > {placeholder(f'outputs.{COMPARISON_OUTPUT}', f'/{COMPARISON_FILE}')}",
        ]

    def _release_step(self, models: Section) -> Section:
        """Return the step that waits for the gate, and then copies the trained models to these outputs."""
        copies = (f"cp -R {placeholder(f'inputs.{name}', '/.')} {placeholder(f'outputs.{name}')}" for name in models)
        inputs = _from_step(TRAINING_STEP, *models) | _from_step(GATE_STEP, COMPARISON_OUTPUT)
        return self._step(["\n&& ".join(copies)], inputs, models)

    def _single_process_step(self, command: list[str], offered: Section, outputs: Section) -> Section:
        """Return a step of one process, which downloads only the inputs that its command names."""
        used = {name: port for name, port in offered.items() if f"inputs.{name}}}" in " ".join(command)}
        return self._step(command, used, outputs)

    def _training_step(self, inputs: Section, outputs: Section) -> Section:
        """Return the distributed step that runs `train`, the user's script or `doctor`."""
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
            *self.arguments.script_words,
            *self.arguments.flags.values(),
            *(f"--{option} {self._output_word(output)}" for option, output in folders.items()),
        ]
        if job.script:  # which knows no --model_output
            command.append(f"&& {COPY_MODEL_COMMAND} {self._output_word(RUN_OUTPUT)} {self._output_word(MODEL_OUTPUT)}")
        variables = {EXPECTED_WORLD_SIZE: str(job.world_size), REQUIRE_GPU: "1", JOB_KIND: job.kind}
        return {
            **self._step(command, inputs, outputs, job.instance_count),
            "distribution": {
                "type": "mpi" if job.launcher == "mpi" else "pytorch",
                "process_count_per_instance": 1 if by_accelerate else job.size.gpus,
            },
            "environment_variables": variables | ({} if job.size.may_be_virtual else ALLOCATOR_SETTINGS),
        }

    def _output_word(self, output: str) -> str:
        """Return the shell word for an output. Where trials might share its path, each gets a subfolder."""
        may_be_shared = self.job.sweep and "path" in self._outputs()[output]
        return placeholder(f"outputs.{output}") + (TRIAL_FOLDER if may_be_shared else "")

    def _accelerate_launch(self) -> list[str]:
        """Return the lines of the `accelerate launch` command that come before the program."""
        launch = f"accelerate launch --config_file {LAUNCH_CONFIG}"
        if self.job.instance_count == 1:  # Azure does not promise its variables to a job of one process
            return [launch, f"--main_process_ip {LOOPBACK}", "--main_process_port 0"]  # 0 finds a free one
        master = ["--main_process_ip $MASTER_ADDR", "--main_process_port $MASTER_PORT"]
        return [launch, "--machine_rank $NODE_RANK", *master]

    def _step(self, command: list[str], inputs: Section, outputs: Section, instance_count: int = 1) -> Section:
        """Return the keys that every step has. The command goes through the node's script if it needs that."""
        job = self.job
        if job.environment or any(
            prefix in line for prefix in (VALUE_PREFIX, TABLE_PREFIX, MODEL_PREFIX) for line in command
        ):
            command = [NODE_COMMAND, *command]
        step = {
            "code": "code",
            "command": "\n".join(command),
            "inputs": inputs,
            "outputs": outputs,
            "environment": self._environment(),
            "resources": {"instance_count": instance_count} | ({} if job.compute else {"instance_type": job.size.name}),
            "queue_settings": {"job_tier": "spot"} if job.spot else {},
        }
        return {key: value for key, value in step.items() if value}

    def _outputs(self) -> Section:
        """Return the named outputs. All are mounted, since an upload at the end is lost with a pre-empted node."""
        job = self.job
        models = {MODEL_OUTPUT: {"type": "custom_model", "mode": "rw_mount"}}
        run = {"type": "uri_folder", "mode": "rw_mount"}
        if (path := str(job.config.output_dir)).startswith("azureml://"):
            run["path"] = self._per_trial_path(path)
        if job.register_format == "mlflow":
            models[MLFLOW_OUTPUT] = {"type": "mlflow_model", "mode": "rw_mount"}
        if job.register and not job.sweep:  # there it would register every trial
            registered = models.get(MLFLOW_OUTPUT, models[MODEL_OUTPUT])
            registered |= zip(("name", "version"), job.register.split(":"), strict=False)
        checkpoints = {"type": "uri_folder", "mode": "rw_mount", "path": self._per_trial_path(self.checkpoint_path)}
        return ({} if job.doctor else models | {RUN_OUTPUT: run}) | {"checkpoints": checkpoints}

    def _per_trial_path(self, path: str) -> str:
        """Make a sweep's output path end in the job's name, so that trials do not share it."""
        return path.rstrip("/").removesuffix(JOB_NAME_FOLDER) + JOB_NAME_FOLDER if self.job.sweep else path


def _sweep_settings(sweep: Sweep, seed: int) -> Section:
    """Return the keys of a sweep job that say what to try, how often, and how trials are ranked."""
    return {
        "sampling_algorithm": "grid" if sweep.num_trials == sweep.grid_size else {"type": "random", "seed": seed},
        "search_space": {name: _search_distribution(values) for name, values in sweep.space.items()},
        "objective": {
            "primary_metric": f"{OBJECTIVE_PREFIX}_{sweep.objective}",
            "goal": "minimize" if sweep.objective == "loss" else "maximize",
        },
        "limits": {
            "max_total_trials": sweep.num_trials,
            "max_concurrent_trials": min(sweep.num_trials, sweep.concurrent_trials),
        },
    }


def _search_distribution(values: tuple[Any, ...]) -> Section:
    """Return one option's entry in a sweep's `search_space`. Azure takes a range's bounds as natural logarithms."""
    if isinstance(values, LogRange):
        return {"type": "loguniform", "min_value": math.log(values.low), "max_value": math.log(values.high)}
    return {"type": "choice", "values": [str(value).lower() if isinstance(value, bool) else value for value in values]}


def _bind_to_parent(reference: str, port: Section) -> Section:
    """Return a step's input or output that refers to one of the pipeline's, or of another step's."""
    return {key: port[key] for key in ("type", "mode") if key in port} | {"path": "${{parent." + reference + "}}"}


def _from_step(step: str, *outputs: str) -> Section:
    """Return the inputs by which a step takes these folders, which are outputs of another step."""
    port = {"type": "uri_folder", "mode": "download"}
    return {name: _bind_to_parent(f"jobs.{step}.outputs.{name}", port) for name in outputs}


class _Dumper(yaml.SafeDumper):
    """A YAML dumper that writes no anchors, and writes text of several lines as a block."""

    def ignore_aliases(self, data: Any) -> bool:
        """Write repeated values out in full, and never as YAML anchors."""
        return True

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        """Write text of several lines as a literal block."""
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def describe_rejection(outputs: Iterable[Path]) -> str | None:
    """Return the verdict of a comparison that the model did not pass, if one of these folders holds one."""
    for folder in outputs:
        comparison = read_json(folder / COMPARISON_FILE) or {}
        if comparison.get("passed") is False:
            return f"The new model, B, did not pass the gate, so nothing is registered. {comparison['verdict']}"
    return None
