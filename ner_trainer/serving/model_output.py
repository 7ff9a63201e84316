"""Copy the models out of a run's folder, without the splits, the report and the options that lie beside them.

A job registers that copy. After a script of the user's own, the job runs `python -m ner_trainer.serving.model_output
RUN OUT` to make it.
"""

import os
import sys
from pathlib import Path

from ner_trainer.config import TrainConfig
from ner_trainer.errors import InputError
from ner_trainer.launch import RANK_VARIABLES
from ner_trainer.manifest import FINGERPRINTS_SUFFIX, RUN_RECORD, Manifest
from ner_trainer.storage import PARTIAL, refusing_unwritable


def write_model_output(run: Path, out: Path, *, nested: bool = False) -> None:
    """Copy the model that `train` saved in `run`, or with `nested` anywhere below it, to the same place in `out`.

    Where there is no run of `train`, a script has saved its model in its own way, and all but fingerprints is copied.
    """
    from ner_trainer.engine.run_dir import RunRecord  # loads torch

    folders = sorted(path.parent for path in run.rglob(RUN_RECORD)) if nested else [run]
    records = [record for record in map(RunRecord, folders) if record.identity]
    files: dict[str, Path | bytes] = {}
    for record in records:
        folder = (record.folder / "model").relative_to(run).as_posix()
        files |= {f"{folder}/{name}": content for name, content in record.shared_model().items()}
    if not records:
        left_out = (PARTIAL, FINGERPRINTS_SUFFIX)
        found = (path for path in sorted(run.rglob("*")) if path.is_file() and not path.name.endswith(left_out))
        files = {path.relative_to(run).as_posix(): path for path in found}
    if files:
        # config.json comes last: without it, half a model does not load.
        Manifest.of(out, "model").replace_all(dict(sorted(files.items(), key=lambda file: "config.json" in file[0])))


def check_is_free(config: TrainConfig, out: Path) -> None:
    """Refuse, before training, a folder that holds anything but an earlier copy from this run's folder."""
    run = Path(config.output_dir)
    if out.resolve().is_relative_to(run.resolve()) or run.resolve().is_relative_to(out.resolve()):
        raise InputError("--model_output is to hold the model alone. Name a folder apart from --output_dir.")
    with refusing_unwritable(out):
        manifest = Manifest.of(out, "model")
        if not manifest.exists and out.exists() and any(not path.name.endswith(PARTIAL) for path in out.iterdir()):
            raise InputError(f"{out} exists, and is not an empty folder. Pass another --model_output.")
        if manifest.present() and not ((run / RUN_RECORD).exists() or config.overwrite_output_dir):
            raise InputError(f"{out} holds the model of another run. Delete it, or pass another --model_output.")
    manifest.refuse_changed_files()


if __name__ == "__main__":
    # Azure runs the command once for each process, and only the first sees what rank 0 wrote.
    if all(os.environ.get(rank, "0") == "0" for rank, *_ in RANK_VARIABLES):
        write_model_output(Path(sys.argv[1]), Path(sys.argv[2]), nested=True)
