"""The checks that train. Each calls `train` on every rank, and rank 0 judges what it saved."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load

from ner_trainer.config import TrainConfig
from ner_trainer.console import silenced
from ner_trainer.diagnosis.result import CheckResult, judged
from ner_trainer.diagnosis.subject import WatchedTask, Weights, distance, model_files, textbook_weights, write_sentences
from ner_trainer.engine.distributed.cluster import Cluster
from ner_trainer.engine.forecast.forecaster import FRAGMENTATION, Forecaster
from ner_trainer.engine.saving.checkpoint import Checkpoint
from ner_trainer.engine.saving.output_dir import OutputDir
from ner_trainer.engine.saving.record import METRICS
from ner_trainer.engine.setup import inspect_hardware
from ner_trainer.errors import InputError
from ner_trainer.runtime.memory import tensor_peak
from ner_trainer.runtime.precision import DTYPES, native_precision
from ner_trainer.runtime.pretrained import without_launch_config
from ner_trainer.scratch import scratch_folder
from ner_trainer.storage import refusing_unwritable
from ner_trainer.training import TrainResult, train_as_told

STEPS = 8
# AdamW and clipping would both hide a wrongly scaled gradient.
PLAIN_SGD: dict[str, Any] = {
    "optim": "sgd",
    "learning_rate": 0.1,
    "lr_scheduler_type": "constant",
    "warmup_ratio": 0,
    "weight_decay": 0,
    "max_grad_norm": 0,
    "dropout": 0,
    "max_train_steps": STEPS,
    "mixed_precision": "no",
}
TOLERANCE, TF32_TOLERANCE = 1e-4, 1e-2
HALF_TOLERANCE = 0.5  # of how far the weights move: fp16 may skip steps while it finds its scale
SENTENCES_A_RANK = 16
FEW_TOKENS, MANY_TOKENS = 128, 4096
FORECAST_RANGE = (0.75, 1 + FRAGMENTATION)  # the measured peak over the forecast, whose reserve covers the excess
REPORT = "Report it, with this output."


class Trials:
    def __init__(self, asked: TrainConfig, cluster: Cluster, stack: ExitStack) -> None:
        self.cluster, self.asked_output = cluster, Path(asked.output_dir)
        self.hardware = inspect_hardware(asked, cluster)
        self.scratch = stack.enter_context(scratch_folder())
        (model := self.scratch / "tiny-bert").mkdir()
        for name, content in cluster.on_main(model_files).items():
            (model / name).write_bytes(content)
        self.config = replace(
            asked,
            train_file=write_sentences(self.scratch / "sentences.conll"),
            holdout_fraction=0,
            model_name_or_path=model,
            batch_size=SENTENCES_A_RANK * cluster.world_size,
            max_tokens=FEW_TOKENS,
            use_cpu=cluster.device.type == "cpu",
            report_to="none",
            **PLAIN_SGD,
        )
        with silenced():
            self.start, self.expected = cluster.on_main(lambda: textbook_weights(self.config))
        self.moved = distance(self.start, self.expected)
        exact = cluster.device.type == "cpu" or not torch.backends.cuda.matmul.allow_tf32
        self.tolerance = TOLERANCE if exact else TF32_TOLERANCE

    def check_weights(self) -> CheckResult:
        result, _ = self._train("weights")
        error = distance(self._weights(result), self.expected)
        return judged(
            error < self.tolerance,
            f"With sharding {self.hardware.sharding}, {STEPS} steps moved the weights by {self.moved:.2g}, to within "
            f"{error:.1e} of a plain loop on one CPU.",
            f"They should be within {self.tolerance:g}, so do not train here yet. To find the part at fault, try "
            "--sharding none, --ddp_backend gloo, and one process.",
        )

    def check_mixed_precision(self) -> CheckResult:
        if (precision := self.hardware.precision) == "no":
            return CheckResult(True, "Training here is in fp32, so there is none to check.")
        result, task = self._train("precision", mixed_precision=precision)
        error = distance(self._weights(result), self.expected)
        in_effect = all(self.cluster.gather(task.dtypes <= {DTYPES[precision]}))
        return judged(
            in_effect and error < HALF_TOLERANCE * self.moved,
            f"In {precision} the weights end within {error:.1e} of fp32's, having moved by {self.moved:.2g}.",
            f"{'That is too far' if in_effect else f'But {precision} did not take effect'}. Pass --mixed_precision no.",
        )

    def check_out_of_memory(self) -> CheckResult:
        with without_launch_config():  # it may ask for a sharding that cannot retry
            result, _ = self._train("memory", most_slots=FEW_TOKENS, max_tokens=MANY_TOKENS, sharding="none")
        recoveries, error = result.metrics["train"]["oom_recoveries"], distance(self._weights(result), self.expected)
        return judged(
            recoveries > 0 and error < self.tolerance,
            f"The {self.cluster.device.type} allocator refused memory. Recoveries: {recoveries}, with weights within "
            f"{error:.1e}.",
            f"Recovery cannot be trusted here, so set a --max_tokens that always fits. {REPORT}",
        )

    def check_forecast(self) -> CheckResult:
        hardware = replace(self.hardware, sharding="none")
        if hardware.device_type == "cpu" and hardware.precision != native_precision(self.cluster.device):
            hardware = replace(hardware, precision="no")  # emulated bf16 takes scratch memory that no GPU would
        changes: dict[str, Any] = {"batch_size": 8 * SENTENCES_A_RANK * hardware.world_size, "max_tokens": MANY_TOKENS}
        changes |= {"sharding": "none", "mixed_precision": hardware.precision, "dropout": None, "max_train_steps": 1}
        with without_launch_config():
            (_, task), peak = tensor_peak(lambda: self._train("forecast", **changes), self.cluster.device)
            task.training = False
            with silenced():
                parts = Forecaster(task, replace(self.config, **changes), hardware).best()
        peak, forecast = max(self.cluster.gather(peak)), parts.breakdown.total - parts.breakdown.runtime
        return judged(
            FORECAST_RANGE[0] <= peak / forecast <= FORECAST_RANGE[1],
            f"Tensors peaked at {peak / 2**20:.1f} MiB, {peak / forecast:.2f} times the forecast.",
            f"`plan` and --max_tokens auto cannot be trusted here, so set --max_tokens yourself. {REPORT}",
        )

    def check_resume(self) -> CheckResult:
        stop = STEPS // 2
        with ExitStack() as stack:
            try:
                folder = self.cluster.on_main(lambda: stack.enter_context(_folder_inside(self.asked_output)))
            except InputError as error:
                return CheckResult(False, str(error))
            changes: dict[str, Any] = {"optim": "adamw", "learning_rate": 1e-3, "checkpointing_steps": stop}
            unbroken = self._weights(self._train(folder, **changes)[0])
            self.cluster.on_main(lambda: _go_back_to_earlier_checkpoint(replace(self.config, output_dir=folder)))
            result, _ = self._train(folder, **changes)
            step, gap = result.metrics["train"]["resumed_from_step"], distance(self._weights(result), unbroken)
        return judged(
            step == stop and gap < self.tolerance,
            f"In {self.asked_output}, a run saved at step {stop} resumed from step {step}, and ended within "
            f"{gap:.1e} of an unbroken one.",
            "That storage does not give back what was written. Keep the checkpoints elsewhere, with --checkpoint_dir.",
        )

    def _train(
        self, folder: str | Path, most_slots: int | None = None, **changes: Any
    ) -> tuple[TrainResult, WatchedTask]:
        config = replace(self.config, output_dir=self.scratch / folder, **changes)
        with silenced():  # these runs are meant to learn little and to run out of memory, and would warn of both
            task = self.cluster.local_main_first(lambda: WatchedTask(config, most_slots))
            return train_as_told(config, task=task), task

    def _weights(self, result: TrainResult) -> Weights:
        return self.cluster.on_main(lambda: load((result.model_dir / "model.safetensors").read_bytes()))


def _go_back_to_earlier_checkpoint(config: TrainConfig) -> None:
    """Leave a finished run's folder as a kill before its last checkpoint would have."""
    output = OutputDir(config)
    Checkpoint.at(output.checkpoints, STEPS).delete()
    shutil.rmtree(output.model)
    (output.root / METRICS).unlink()


@contextmanager
def _folder_inside(parent: Path) -> Iterator[Path]:
    """A new folder. Afterwards it is gone, and so are the parents that were made for it."""
    made = [path for path in (parent, *parent.absolute().parents) if not os.path.lexists(path)]
    try:
        with ExitStack() as stack:
            with refusing_unwritable(f"to {parent}", "Pass another --output_dir"):
                parent.mkdir(parents=True, exist_ok=True)
                folder = stack.enter_context(scratch_folder(parent)).absolute()
            yield folder
    finally:
        for path in made:
            with suppress(OSError):
                path.rmdir()
