"""Write the examples in azureml/ and accelerate_configs/ again: `python azureml/generate.py`.

Never put an __init__.py into this folder: it would hide Microsoft's azureml.mlflow.
"""

import os
import shutil
from pathlib import Path

from ner_trainer import TrainConfig
from ner_trainer.azure.job import Job, LogRange, Sweep
from ner_trainer.azure.job_arguments import Arguments
from ner_trainer.azure.job_folder import CHECKPOINT_ROOT, JOB_FILE, settings_files, staged_inputs
from ner_trainer.azure.job_yaml import JobYaml, launch_config

ROOT = Path(__file__).resolve().parents[1]
SAMPLE = ROOT / "ner_trainer" / "sample"


def on_sample(**options):
    data = {f"{split}_file": SAMPLE / f"{split}.csv" for split in ("train", "validation", "test")}
    return TrainConfig(**data, **options)


ONE_T4, FOUR_T4S, FOUR_M60S = "Standard_NC4as_T4_v3", "Standard_NC64as_T4_v3", "Standard_NV48s_v3"
JOBS = {
    "m60_4_gpus": Job(
        config=on_sample(model_name_or_path="google-bert/bert-base-cased", batch_size=128), vm_size=FOUR_M60S
    ),
    "t4_4_gpus_zero3_mpi": Job(config=on_sample(sharding="zero3"), vm_size=FOUR_T4S, launcher="mpi"),
    "t4_2_nodes": Job(config=on_sample(batch_size=64), vm_size=FOUR_T4S, instance_count=2, spot=True),
    "t4_pipeline": Job(config=on_sample(), vm_size=ONE_T4, pipeline=True, register="ner-sample"),
    "t4_sweep": Job(
        config=on_sample(),
        vm_size=FOUR_T4S,
        sweep=Sweep({"learning_rate": LogRange(1e-5, 1e-4), "batch_size": (16, 32)}, objective="f1", max_trials=8),
    ),
}
ON_CPUS = (
    "# MULTI_GPU with the GPUs hidden: it is the only type for which the launcher starts several processes "
    "without MPI.\n"
)
LAUNCH_CONFIGS = {
    "cpu_2_processes": ON_CPUS + launch_config(1, 2, "no").replace("mixed_precision: 'no'", "gpu_ids: -1,-1"),
    "m60_4_gpus": launch_config(1, 4, "no"),
    "t4_1_gpu": launch_config(1, 1, "fp16"),
    "t4_4_gpus": launch_config(1, 4, "fp16"),
    "t4_4_gpus_zero3": launch_config(1, 4, "fp16", "zero3"),
    "t4_2_nodes": launch_config(2, 4, "fp16"),
    "a100_8_gpus_fsdp": launch_config(1, 8, "bf16", "fsdp"),
}


def examples():
    """Return each example's files by their paths in the repository: a file's text, or the target of a link."""
    found = {f"accelerate_configs/{name}.yaml": text for name, text in LAUNCH_CONFIGS.items()}
    found["azureml/.gitignore"] = "rehearsal-*/\n"
    for name, job in JOBS.items():
        # Checkpoints go by the job's name, since the linked code and data may change under these files.
        arguments = Arguments(job)
        definition = JobYaml(job, arguments, CHECKPOINT_ROOT + "/${{name}}")
        files = {
            JOB_FILE: definition.render(),
            **settings_files(job, arguments, pinned=False),
            **staged_inputs(job, arguments),
        }
        files["code/ner_trainer"] = ROOT / "ner_trainer"
        found |= {f"azureml/{name}/{path}": content for path, content in files.items()}
    return found


def main():
    for name in JOBS:
        shutil.rmtree(ROOT / "azureml" / name, ignore_errors=True)
    for name, content in examples().items():
        path = ROOT / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            path.symlink_to(os.path.relpath(content, path.parent))
        else:
            path.write_text(content, encoding="utf-8")


if __name__ == "__main__":
    main()
