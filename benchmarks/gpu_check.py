"""Run `doctor`, the gpu tests and short benchmarks, offline and with this Python, and write one report.

With no GPU it is a dry run: the same parts, on the CPU.
"""

import argparse
import os
import platform
import random
import shlex
import socket
import sys
import tempfile
import time
from contextlib import suppress
from datetime import date
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch
from transformers import BertConfig, BertForTokenClassification, BertTokenizer

ROOT = Path(__file__).resolve().parents[1]
GPUS = torch.cuda.device_count()
SECONDS = 540  # for all parts, which leaves a minute of ten for starting
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(28_991))]
SENTENCES = 6400
VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    "PYTHONUNBUFFERED": "1",
}


def write_workload(folder):
    """bert-base-cased's shape with random weights, and sentences of about 31 subwords, as WNUT-17 has."""
    tagger = BertForTokenClassification(BertConfig(vocab_size=len(VOCABULARY), id2label={0: "O", 1: "B-X", 2: "I-X"}))
    tagger.classifier.bias.data[0] = 1  # so that, as in real text, most words are in no entity
    tokenizer = BertTokenizer({word: number for number, word in enumerate(VOCABULARY)})
    for name, model in (("bert-base", tagger.bert), ("tagger", tagger)):
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    chance = random.Random(0)
    with (folder / "sentences.conll").open("w") as file:
        for _ in range(SENTENCES):
            for word in chance.choices(VOCABULARY[5:], k=1 + round(chance.gammavariate(5, 5.6))):
                print(word, "B-X" if word.endswith("00") else "O", file=file)
            print(file=file)


def parts(folder):
    """By title: the most seconds, the arguments of Python, and more variables."""
    doctor = ["-m", "ner_trainer", "doctor", "--output_dir", folder]
    if GPUS > 1:
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            rendezvous = ["--master_addr", "127.0.0.1", "--master_port", listener.getsockname()[1]]
        doctor = ["-m", "torch.distributed.run", "--nproc_per_node", GPUS, *rendezvous, *doctor]
    tests = ["-m", "pytest", "tests/engine/test_gpu.py", "--dry_run_gpu_tests", "-q", "-rfEs", "--tb=short"]
    if find_spec("xdist"):
        tests += ["--numprocesses", min(6, max(2, (os.cpu_count() or 1) // 2)), "--dist", "worksteal"]
    speed = ["benchmarks/speed.py", folder / "sentences.conll", "--model", folder / "bert-base", "--rounds", 1]
    speed += ["--untraced", *([] if GPUS else ["--steps", 2, "--batch_size", 8]), "--only", "trainer"]
    tagging = ["benchmarks/predicting.py", folder / "sentences.conll", "--model", folder / "tagger", "--rounds", 1]
    tagging += ["--every", 2 if GPUS else 400, "--only", "pipeline", "torch"]
    memory = ["benchmarks/gpu_memory.py", "--precisions", "fp16"]
    one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    found = {
        "Doctor": (120, doctor, {}),
        "Tests": (240, tests, {}),
        "Speed": (150, [*speed, "plain", "library"], one_gpu),
        "Prediction": (90, tagging, one_gpu),
    }
    if GPUS or not torch.version.cuda:  # fake CUDA tensors need a CPU build
        found["Memory"] = (90, memory, one_gpu)
    if GPUS:  # last, since compiling may take whatever time is left
        found["Speed, compiled"] = (SECONDS, [*speed, "compiled"], one_gpu)
    return found


def run(arguments, variables, seconds):
    """Its verdict, and what it printed: standard error too, unless it passed."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        environment = os.environ | VARIABLES | variables
        process = psutil.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, stdout=out, stderr=err)
        try:
            verdict = "FAILED" if process.wait(max(1, seconds)) else "passed"
        except psutil.TimeoutExpired:
            verdict = "TIMED OUT"
            for member in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
        out.seek(0)
        err.seek(0)
        return verdict, out.read() + ("" if verdict == "passed" else err.read())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    report, deadline = parser.parse_args().report, time.monotonic() + SECONDS
    hardware = f"{GPUS} x {torch.cuda.get_device_name(0)}" if GPUS else "**no GPU, so this is a dry run on the CPU**"
    text = (
        f"# GPU check\n\n{date.today()}: {hardware}; Python {platform.python_version()}, torch {torch.__version__}.\n"
    )
    report.parent.mkdir(parents=True, exist_ok=True)
    verdicts = set()
    with tempfile.TemporaryDirectory() as scratch:
        write_workload(Path(scratch))
        for title, (seconds, arguments, variables) in parts(Path(scratch)).items():
            arguments, started = list(map(str, arguments)), time.monotonic()
            verdict, output = run(arguments, variables, min(seconds, deadline - started))
            heading = f"{title}: {verdict} in {time.monotonic() - started:.0f} s"
            text += f"\n## {heading}\n\n````\n$ python {shlex.join(arguments)}\n{output.strip()}\n````\n"
            report.write_text(text, encoding="utf-8")  # after each part, in case the machine is taken away
            verdicts.add(verdict)
            print(heading, flush=True)
    print(f"The report is {report}")
    return verdicts != {"passed"}


if __name__ == "__main__":
    sys.exit(main())
