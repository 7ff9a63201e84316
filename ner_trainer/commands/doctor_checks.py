"""MERGED."""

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

from ner_trainer.commands.doctor import CheckResult, installed_versions, judged
from ner_trainer.commands.train import TrainResult, run_training
from ner_trainer.config import TrainConfig
from ner_trainer.console import counted, gib, silenced
from ner_trainer.data.splits import load_splits
from ner_trainer.engine.checkpoint import Checkpoint
from ner_trainer.engine.distributed import Cluster, wants_cpu
from ner_trainer.engine.memory_estimate import FRAGMENTATION, Forecaster
from ner_trainer.engine.model import build_trainable
from ner_trainer.engine.run import inspect_hardware
from ner_trainer.engine.run_dir import METRICS, OutputDir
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
from ner_trainer.scratch import scratch_folder
from ner_trainer.storage import refusing_unwritable
from ner_trainer.tasks.ner.task import NerTask

# --- was diagnosis/hardware.py
# The checks that train nothing: this rank's device, the group, and the link between the ranks.

MESSAGE_BYTES = 25 * 2**20  # one of DDP's buckets
ROUNDS = 5
SLOWEST_BYTES_A_SECOND = 50e6  # less than half of gigabit Ethernet
BASE_MODEL_BYTES = 496e6  # roberta-base's gradients
INFINIBAND_DEVICES, VERBS_LIBRARY = Path("/sys/class/infiniband"), "libibverbs.so.1"
LINK_ADVICE = (
    "Set NCCL_DEBUG=INFO to see the link in use, and choose another with NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME, "
    "NCCL_P2P_DISABLE=1 or --ddp_backend gloo."
)


def check_kernels(device: torch.device, use_cpu: bool) -> CheckResult:
    """Only this rank sees a fault, so it is raised. Binding the device has refused a torch without its kernels."""
    gpus = _gpus_of_the_driver()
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


def check_group(cluster: Cluster) -> CheckResult:
    """Forming it has refused ranks that are missing, would train alone or share a GPU."""
    versions = cluster.gather(installed_versions())
    devices = cluster.gather(describe_device(cluster.device))
    nodes = sum(cluster.gather(cluster.local_rank == 0))
    backend = f" over {dist.get_backend()}" if cluster.world_size > 1 else ""
    measured = f"{counted(cluster.world_size, 'rank')} on {counted(nodes, 'node')}{backend}: {', '.join(devices)}."
    if cluster.device.type == "cuda" and (idle := torch.cuda.device_count() - cluster.local_size) > 0:
        measured += f" {counted(idle, 'GPU')} of this node had no rank, and went unchecked."
    if nodes > 1:
        measured += "".join(dict.fromkeys(cluster.gather(describe_infiniband())))
    unlike = [
        f"Rank {rank} has {name} {own.get(name, 'missing')}, and rank 0 has {version}."
        for rank, own in enumerate(versions)
        for name, version in versions[0].items()
        if own.get(name) != version
    ]
    return judged(not unlike, measured, f"{' '.join(unlike[:3])} Give every node the same environment.")


def describe_infiniband() -> str:
    """Say whether NCCL can use this node's InfiniBand, if it has any. Without libibverbs it takes TCP, in silence."""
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
    if cluster.world_size == 1:
        return CheckResult(True, "There is one process, so nothing is sent.")
    expected, seconds, wrong = sum(range(1, cluster.world_size + 1)), [], False
    for _ in range(ROUNDS):
        message = torch.full((MESSAGE_BYTES // 4,), cluster.rank + 1.0, device=cluster.device)
        cluster.sum([0])  # so that all start together
        started = time.perf_counter()
        dist.all_reduce(message)
        float(message[-1])  # waits for the device
        seconds.append(time.perf_counter() - started)
        wrong |= bool((message != expected).any())
    if any(cluster.gather(wrong)):
        return CheckResult(False, f"The sum over the ranks came out wrong, so the link corrupts data. {LINK_ADVICE}")
    speed = MESSAGE_BYTES / max(cluster.gather(min(seconds)))
    measured = (
        f"{speed / 1e9:.3g} GB/s for {MESSAGE_BYTES // 2**20} MiB, at which a base model's gradients take "
        f"{1000 * BASE_MODEL_BYTES / speed:,.0f} ms a step."
    )
    return judged(speed >= SLOWEST_BYTES_A_SECOND, measured, f"That is too slow to train over. {LINK_ADVICE}")


def _gpus_of_the_driver() -> list[str]:
    """Each as "name, driver version"."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True, timeout=30, check=False)
    return [] if done.returncode else done.stdout.strip().splitlines()


# --- was diagnosis/subject.py
# What `doctor` trains: a tiny BERT with random weights, on made-up sentences.

SENTENCE_COUNT = 400
WORDS = {kind: [f"{kind.lower()}{number}" for number in range(40)] for kind in ("O", "PER", "LOC", "ORG")}
SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 128}
WIDTH = 1024  # of the feed-forward layers, so that activations outweigh all else
MORE_THAN_ANY_DEVICE = 2**50  # bytes

Weights = dict[str, Tensor]


def write_sentences(path: Path) -> Path:
    """Write tagged sentences of many lengths as CoNLL, the same ones on every rank."""
    draw, lines = random.Random(0), []
    for _ in range(SENTENCE_COUNT):
        for kind in draw.choices(list(WORDS), weights=(12, 1, 1, 1), k=draw.randint(5, 16)):
            tags = ["O"] if kind == "O" else [f"B-{kind}", f"I-{kind}"][: draw.randint(1, 2)]
            lines += [f"{draw.choice(WORDS[kind])} {tag}" for tag in tags]
        lines.append("")
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def model_files() -> dict[str, bytes]:
    """As bytes, for rank 0 to send: the nodes may share no disk."""
    words = [word for of_a_kind in WORDS.values() for word in of_a_kind]
    tokenizer = BertTokenizer({piece: n for n, piece in enumerate([*SPECIAL_TOKENS, *words])}, do_lower_case=False)
    with torch.random.fork_rng([]), quiet_transformers(), scratch_folder() as folder:
        torch.default_generator.manual_seed(0)
        settings = BertConfig.from_dict({**SHAPE, "vocab_size": len(tokenizer), "intermediate_size": WIDTH})
        BertForTokenClassification(settings).bert.save_pretrained(folder)  # with no head, as users' models come
        tokenizer.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in folder.iterdir()}


class WatchedTask(NerTask):
    """NER, which notes the types that it computes in, and runs out of memory above `most_slots`."""

    def __init__(self, config: TrainConfig, most_slots: int | None = None) -> None:
        super().__init__(config, load_splits(config, {}))
        self.most_slots, self.training = most_slots, False
        self.dtypes: set[torch.dtype] = set()

    def begin_step(self, batch: Sequence[int]) -> float:
        self.training = True  # what came before was the forecast
        return super().begin_step(batch)

    def loss(self, model: PreTrainedModel, inputs: Inputs) -> Tensor:
        head = model.get_submodule("classifier")
        with head.register_forward_hook(self._watch):
            return super().loss(model, inputs)

    def _watch(self, head: torch.nn.Module, arguments: object, logits: Tensor) -> None:
        if not self.training:
            return
        self.dtypes.add(logits.dtype)
        if self.most_slots and logits.shape[0] * logits.shape[1] > self.most_slots:
            # The allocator's own error, with the activations alive, and at no cost to others on the device.
            torch.empty(MORE_THAN_ANY_DEVICE, dtype=torch.uint8, device=logits.device)


def textbook_weights(config: TrainConfig) -> tuple[Weights, Weights]:
    """Before and after plain SGD on whole padded batches, in one process on the CPU, with none of the engine's step."""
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


def distance(first: Weights, second: Weights) -> float:
    return float(torch.stack([(first[name] - second[name]).abs().max() for name in first]).max())


# --- was diagnosis/trials.py
# The checks that train. Each calls `train` on every rank, and rank 0 judges what it saved.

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
            return run_training(config, task=task), task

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
