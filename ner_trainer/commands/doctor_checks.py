"""The checks of `doctor` that need torch: the device, the process group, its link, and short training runs."""

import ctypes
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load
from torch import Tensor
from transformers import BertConfig, BertForTokenClassification, BertTokenizer, PreTrainedModel

from ner_trainer.commands.doctor import CheckResult, installed_versions
from ner_trainer.commands.train import TrainResult, run_training
from ner_trainer.config import TrainConfig
from ner_trainer.console import counted, gib, silenced
from ner_trainer.data.splits import load_splits
from ner_trainer.engine.checkpoint import Checkpoint
from ner_trainer.engine.distributed import Cluster, wants_cpu
from ner_trainer.engine.memory_estimate import FRAGMENTATION, Forecaster
from ner_trainer.engine.model import build_trainable
from ner_trainer.engine.run import inspect_hardware
from ner_trainer.engine.run_dir import METRICS_FILE, OutputDir
from ner_trainer.errors import InputError
from ner_trainer.runtime.batching import GlobalBatches, RowShape
from ner_trainer.runtime.devices import (
    DTYPES,
    capability_of,
    describe_device,
    free_memory,
    native_precision,
    tensor_peak,
)
from ner_trainer.runtime.packing import Inputs
from ner_trainer.runtime.pretrained import quiet_transformers, without_launch_config
from ner_trainer.storage import refusing_unwritable, scratch_folder
from ner_trainer.tasks.ner.task import NerTask

MESSAGE_BYTES = 25 * 2**20  # one of DDP's buckets
ALL_REDUCE_ROUNDS = 5
MIN_BYTES_PER_SECOND = 50e6  # less than half of gigabit Ethernet
BASE_MODEL_BYTES = 496e6  # roberta-base's gradients
INFINIBAND_DEVICES, VERBS_LIBRARY = Path("/sys/class/infiniband"), "libibverbs.so.1"
LINK_ADVICE = (
    "Set NCCL_DEBUG=INFO to see the link in use, and choose another with NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME, "
    "NCCL_P2P_DISABLE=1 or --ddp_backend gloo."
)

# The tiny model and its data.
SENTENCE_COUNT = 400
WORDS = {kind: [f"{kind.lower()}{number}" for number in range(40)] for kind in ("O", "PER", "LOC", "ORG")}
SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
MODEL_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 128}
FEED_FORWARD_WIDTH = 1024  # wide, so that activations outweigh all else
MORE_THAN_ANY_DEVICE = 2**50  # bytes

# The training runs.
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
BATCH_PER_RANK = 16
FEW_TOKENS, MANY_TOKENS = 128, 4096
FORECAST_RANGE = (0.75, 1 + FRAGMENTATION)  # the measured peak over the forecast, whose reserve covers the excess
ASK_TO_REPORT = "Report it, with this output."

Weights = dict[str, Tensor]


def check_kernels(device: torch.device, use_cpu: bool) -> CheckResult:
    """Check that torch can compute on this rank's device, and describe the device.

    A fault is raised, since only this rank sees it. Binding the device has already refused a torch without its kernels.
    """
    gpus = _list_driver_gpus()
    if device.type == "cpu" and gpus and not wants_cpu(use_cpu):
        raise InputError(
            f"The driver sees a GPU ({gpus[0]}), but torch {torch.__version__} (CUDA {torch.version.cuda}) can use "
            "none. Check CUDA_VISIBLE_DEVICES, and install a CUDA build of torch that this driver supports. "
            "To check the CPU, pass --use_cpu."
        )
    ones = torch.ones(64, 64, device=device)
    if not (ones @ ones == 64).all():
        raise InputError(f"A matrix product on {device} came out wrong. Reinstall torch, or take another node.")
    detail = f"{describe_device(device)}, {gib(free_memory(device, 1))} free"
    if device.type == "cuda":
        nccl = ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else "absent"
        detail += (
            f", compute capability {capability_of(device)}; CUDA {torch.version.cuda}, NCCL {nccl}, "
            f"driver {gpus[0].rpartition(' ')[2] if gpus else 'unknown'}, "
            f"kernels for {' '.join(torch.cuda.get_arch_list())}"
        )
    return CheckResult(True, f"{detail}.")


def _list_driver_gpus() -> list[str]:
    """Return the GPUs that nvidia-smi lists, each as "name, driver version"."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, timeout=30, check=False)
    return [] if done.returncode else done.stdout.strip().splitlines()


def check_group(cluster: Cluster) -> CheckResult:
    """Check that all ranks have the same library versions, and describe the process group.

    Forming the group has already refused ranks that are missing, would train alone or share a GPU.
    """
    versions = cluster.gather(installed_versions())
    devices = cluster.gather(describe_device(cluster.device))
    nodes = sum(cluster.gather(cluster.local_rank == 0))
    backend = f" over {dist.get_backend()}" if cluster.world_size > 1 else ""
    measured = f"{counted(cluster.world_size, 'rank')} on {counted(nodes, 'node')}{backend}: {', '.join(devices)}."
    if cluster.device.type == "cuda" and (idle := torch.cuda.device_count() - cluster.local_size) > 0:
        measured += f" {counted(idle, 'GPU')} of this node had no rank, and went unchecked."
    if nodes > 1:
        measured += "".join(dict.fromkeys(cluster.gather(describe_infiniband())))
    mismatches = [
        f"Rank {rank} has {name} {own.get(name, 'missing')}, and rank 0 has {version}."
        for rank, own in enumerate(versions)
        for name, version in versions[0].items()
        if own.get(name) != version
    ]
    fix = f"{' '.join(mismatches[:3])} Give every node the same environment."
    return CheckResult(not mismatches, measured, fix)


def describe_infiniband() -> str:
    """Say whether NCCL can use this node's InfiniBand, if it has any. Without libibverbs it silently takes TCP."""
    if not any(path.read_text().strip() == "InfiniBand" for path in INFINIBAND_DEVICES.glob("*/ports/*/link_layer")):
        return ""
    try:
        ctypes.CDLL(VERBS_LIBRARY)
    except OSError:
        return (
            " A node has InfiniBand, but libibverbs does not load, so NCCL falls back to TCP, which is far slower. "
            "Use an image with Debian's libibverbs1 and ibverbs-providers."
        )
    return " A node has InfiniBand, and libibverbs loads."


def check_all_reduce(cluster: Cluster) -> CheckResult:
    """Check that an all-reduce between the ranks gives the right sum, and is fast enough to train over."""
    if cluster.world_size == 1:
        return CheckResult(True, "There is one process, so nothing is sent.")
    expected = sum(range(1, cluster.world_size + 1))
    seconds, wrong = [], False
    for _ in range(ALL_REDUCE_ROUNDS):
        message = torch.full((MESSAGE_BYTES // 4,), cluster.rank + 1.0, device=cluster.device)
        cluster.sum([0])  # so that all start together
        started = time.perf_counter()
        dist.all_reduce(message)
        float(message[-1])  # waits for the device
        seconds.append(time.perf_counter() - started)
        wrong |= bool((message != expected).any())
    if any(cluster.gather(wrong)):
        return CheckResult(False, "The sum over the ranks came out wrong, so the link corrupts data.", LINK_ADVICE)
    speed = MESSAGE_BYTES / max(cluster.gather(min(seconds)))
    measured = (
        f"{speed / 1e9:.3g} GB/s for {MESSAGE_BYTES // 2**20} MiB, at which a base model's gradients take "
        f"{1000 * BASE_MODEL_BYTES / speed:,.0f} ms a step."
    )
    return CheckResult(speed >= MIN_BYTES_PER_SECOND, measured, f"That is too slow to train over. {LINK_ADVICE}")


class ProbeTask(NerTask):
    """An NER task that records the dtypes of its logits, and runs out of memory above `max_slots` subwords."""

    def __init__(self, config: TrainConfig, max_slots: int | None = None) -> None:
        super().__init__(config, load_splits(config, {}))
        self.max_slots, self.training = max_slots, False
        self.dtypes: set[torch.dtype] = set()

    def begin_step(self, batch: Sequence[int]) -> float:
        """Note that training has begun, and return the batch's count of words."""
        self.training = True  # earlier forward passes belong to the forecast
        return super().begin_step(batch)

    def loss(self, model: PreTrainedModel, inputs: Inputs) -> Tensor:
        """Return NER's loss, while a hook inspects the classifier's logits."""
        head = model.get_submodule("classifier")
        with head.register_forward_hook(self._probe_logits):
            return super().loss(model, inputs)

    def _probe_logits(self, head: torch.nn.Module, arguments: object, logits: Tensor) -> None:
        """Record the dtype of the head's output in training, and run out of memory if the micro-batch is too large."""
        if not self.training:
            return
        self.dtypes.add(logits.dtype)
        if self.max_slots and logits.shape[0] * logits.shape[1] > self.max_slots:
            # This raises the allocator's own error while the activations are alive, and takes no memory from others.
            torch.empty(MORE_THAN_ANY_DEVICE, dtype=torch.uint8, device=logits.device)


class TrainingChecks:
    """The checks that train a tiny BERT on made-up sentences. Each runs on every rank, and judges what rank 0 saved."""

    def __init__(self, config: TrainConfig, cluster: Cluster, stack: ExitStack) -> None:
        self.cluster, self.output_dir = cluster, Path(config.output_dir)
        self.hardware = inspect_hardware(config, cluster)
        self.scratch = stack.enter_context(scratch_folder())
        (model := self.scratch / "tiny-bert").mkdir()
        for name, content in cluster.on_main(_tiny_model_files).items():
            (model / name).write_bytes(content)
        self.config = replace(
            config,
            train_file=_write_sentences(self.scratch / "sentences.conll"),
            holdout_fraction=0,
            model_name_or_path=model,
            batch_size=BATCH_PER_RANK * cluster.world_size,
            max_tokens=FEW_TOKENS,
            use_cpu=cluster.device.type == "cpu",
            report_to="none",
            **PLAIN_SGD,
        )
        with silenced():
            initial, self.expected = cluster.on_main(lambda: _train_reference(self.config))
        self.moved = _max_difference(initial, self.expected)  # how far the reference run changes the weights
        exact = cluster.device.type == "cpu" or not torch.backends.cuda.matmul.allow_tf32
        self.tolerance = TOLERANCE if exact else TF32_TOLERANCE

    def check_weights(self) -> CheckResult:
        """Check that the engine, under this launch, reaches the weights of a plain training loop."""
        result, _ = self._train("weights")
        error = _max_difference(self._load_weights(result), self.expected)
        return CheckResult(
            error < self.tolerance,
            f"With sharding {self.hardware.sharding}, {STEPS} steps moved the weights by {self.moved:.2g}, to within "
            f"{error:.1e} of a plain loop on one CPU.",
            f"They should be within {self.tolerance:g}, so do not train here yet. To find the part at fault, try "
            "--sharding none, --ddp_backend gloo, and one process.",
        )

    def check_mixed_precision(self) -> CheckResult:
        """Check that mixed precision takes effect, and ends near the weights of fp32."""
        if (precision := self.hardware.precision) == "no":
            return CheckResult(True, "Training here is in fp32, so there is none to check.")
        result, task = self._train("precision", mixed_precision=precision)
        error = _max_difference(self._load_weights(result), self.expected)
        in_effect = all(self.cluster.gather(task.dtypes <= {DTYPES[precision]}))
        return CheckResult(
            in_effect and error < HALF_TOLERANCE * self.moved,
            f"In {precision} the weights end within {error:.1e} of fp32's, having moved by {self.moved:.2g}.",
            f"{'That is too far' if in_effect else f'But {precision} did not take effect'}. Pass --mixed_precision no.",
        )

    def check_out_of_memory(self) -> CheckResult:
        """Check that a run recovers from the allocator's out-of-memory error, and still reaches the right weights."""
        with without_launch_config():  # it may ask for a sharding that cannot retry
            result, _ = self._train("memory", max_slots=FEW_TOKENS, max_tokens=MANY_TOKENS, sharding="none")
        recoveries = result.metrics["train"]["oom_recoveries"]
        error = _max_difference(self._load_weights(result), self.expected)
        return CheckResult(
            recoveries > 0 and error < self.tolerance,
            f"The {self.cluster.device.type} allocator refused memory. Recoveries: {recoveries}, with weights within "
            f"{error:.1e}.",
            f"Recovery cannot be trusted here, so set a --max_tokens that always fits. {ASK_TO_REPORT}",
        )

    def check_forecast(self) -> CheckResult:
        """Check that the memory forecast is near the measured peak of a training step."""
        hardware = replace(self.hardware, sharding="none")
        if hardware.device_type == "cpu" and hardware.precision != native_precision(self.cluster.device):
            hardware = replace(hardware, precision="no")  # emulated bf16 takes scratch memory that no GPU would
        changes: dict[str, Any] = {"batch_size": 8 * BATCH_PER_RANK * hardware.world_size, "max_tokens": MANY_TOKENS}
        changes |= {"sharding": "none", "mixed_precision": hardware.precision, "dropout": None, "max_train_steps": 1}
        with without_launch_config():
            (_, task), peak = tensor_peak(lambda: self._train("forecast", **changes), self.cluster.device)
            task.training = False
            with silenced():
                breakdown = Forecaster(task, replace(self.config, **changes), hardware).best().breakdown
        peak, forecast = max(self.cluster.gather(peak)), breakdown.total - breakdown.runtime
        return CheckResult(
            FORECAST_RANGE[0] <= peak / forecast <= FORECAST_RANGE[1],
            f"Tensors peaked at {peak / 2**20:.1f} MiB, {peak / forecast:.2f} times the forecast.",
            f"`plan` and --max_tokens auto cannot be trusted here, so set --max_tokens yourself. {ASK_TO_REPORT}",
        )

    def check_resume(self) -> CheckResult:
        """Check that a run resumed from a checkpoint in the user's --output_dir ends as an unbroken one does."""
        stop = STEPS // 2
        with ExitStack() as stack:
            try:
                folder = self.cluster.on_main(lambda: stack.enter_context(_temporary_folder_in(self.output_dir)))
            except InputError as error:
                return CheckResult(False, str(error))
            changes: dict[str, Any] = {"optim": "adamw", "learning_rate": 1e-3, "checkpointing_steps": stop}
            unbroken = self._load_weights(self._train(folder, **changes)[0])
            self.cluster.on_main(lambda: _undo_last_checkpoint(replace(self.config, output_dir=folder)))
            result, _ = self._train(folder, **changes)
            gap = _max_difference(self._load_weights(result), unbroken)
        step = result.metrics["train"]["resumed_from_step"]
        return CheckResult(
            step == stop and gap < self.tolerance,
            f"In {self.output_dir}, a run saved at step {stop} resumed from step {step}, and ended within "
            f"{gap:.1e} of an unbroken one.",
            "That storage does not give back what was written. Keep the checkpoints elsewhere, with --checkpoint_dir.",
        )

    def _train(self, out: str | Path, max_slots: int | None = None, **changes: Any) -> tuple[TrainResult, ProbeTask]:
        """Train the tiny model with these changes of options, in the folder `out`. Return the result and the task."""
        config = replace(self.config, output_dir=self.scratch / out, **changes)
        with silenced():  # these runs are meant to learn little and to run out of memory, and would warn of both
            task = self.cluster.local_main_first(lambda: ProbeTask(config, max_slots))
            return run_training(config, task=task), task

    def _load_weights(self, result: TrainResult) -> Weights:
        """Read a run's saved weights on rank 0, and return them on every rank."""
        return self.cluster.on_main(lambda: load((result.model_dir / "model.safetensors").read_bytes()))


def _write_sentences(path: Path) -> Path:
    """Write tagged sentences of many lengths as CoNLL, the same ones on every rank."""
    rng, lines = random.Random(0), []
    for _ in range(SENTENCE_COUNT):
        for kind in rng.choices(list(WORDS), weights=(12, 1, 1, 1), k=rng.randint(5, 16)):
            tags = ["O"] if kind == "O" else [f"B-{kind}", f"I-{kind}"][: rng.randint(1, 2)]
            lines += [f"{rng.choice(WORDS[kind])} {tag}" for tag in tags]
        lines.append("")
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def _tiny_model_files() -> dict[str, bytes]:
    """Build a tiny random BERT and return its files as bytes, for rank 0 to send: the nodes may share no disk."""
    words = [word for group in WORDS.values() for word in group]
    tokenizer = BertTokenizer({piece: n for n, piece in enumerate([*SPECIAL_TOKENS, *words])}, do_lower_case=False)
    with torch.random.fork_rng([]), quiet_transformers(), scratch_folder() as folder:
        torch.default_generator.manual_seed(0)
        shape = {**MODEL_SHAPE, "vocab_size": len(tokenizer), "intermediate_size": FEED_FORWARD_WIDTH}
        settings = BertConfig.from_dict(shape)
        BertForTokenClassification(settings).bert.save_pretrained(folder)  # with no head, as users' models come
        tokenizer.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in folder.iterdir()}


def _train_reference(config: TrainConfig) -> tuple[Weights, Weights]:
    """Train with a plain SGD loop on one CPU, without the engine's step. Return the weights before and after."""
    task = NerTask(config, load_splits(config, {}))
    with torch.random.fork_rng([]), torch.enable_grad():
        model, examples = build_trainable(task, config), task.splits["train"]
        before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
        optimizer = torch.optim.SGD(model.parameters(), config.learning_rate or 0)
        batches = GlobalBatches(len(examples.sizes), config.batch_size or 0, config.seed)
        for step in range(config.max_train_steps or 0):
            [whole] = RowShape().cut(batches[step], examples.sizes, sys.maxsize)
            inputs = examples.collate(whole)
            (task.loss(model, inputs) / len(inputs["labels"])).backward()
            optimizer.step()
            optimizer.zero_grad()
    return before, {name: weight.detach() for name, weight in model.named_parameters()}


def _max_difference(first: Weights, second: Weights) -> float:
    """Return the largest absolute difference between corresponding weights of two models."""
    return float(torch.stack([(first[name] - second[name]).abs().max() for name in first]).max())


def _undo_last_checkpoint(config: TrainConfig) -> None:
    """Delete a finished run's last checkpoint, model and metrics, as if it had been killed before them."""
    output = OutputDir(config)
    Checkpoint.at(output.checkpoints, STEPS).delete()
    shutil.rmtree(output.model)
    (output.root / METRICS_FILE).unlink()


@contextmanager
def _temporary_folder_in(parent: Path) -> Iterator[Path]:
    """Yield a new folder in `parent`. Afterwards delete it, and any parents that were created for it."""
    new_parents = [path for path in (parent, *parent.absolute().parents) if not os.path.lexists(path)]
    try:
        with ExitStack() as stack:
            with refusing_unwritable(f"to {parent}", "Pass another --output_dir"):
                parent.mkdir(parents=True, exist_ok=True)
                folder = stack.enter_context(scratch_folder(parent)).absolute()
            yield folder
    finally:
        for path in new_parents:
            with suppress(OSError):
                path.rmdir()
