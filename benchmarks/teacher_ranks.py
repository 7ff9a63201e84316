"""One process against a run that is killed while its teacher scores, and goes on as two: how far their weights differ.

Both have --augment casing, so give it a cased model. Every other option goes to `ner-trainer train`.
"""

import argparse
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from safetensors.torch import load_file

EXACT = (
    "--augment casing --optim sgd --max_grad_norm 0 --weight_decay 0 --warmup_ratio 0 --dropout 0 --mixed_precision no "
    "--use_cpu --holdout_fraction 0 --max_train_steps 6 --batch_size 8"
)
PARTS_BEFORE_THE_KILL = 2


def start(folder, options, rate, ranks=1):
    """Each folder has its own cache, and so its own scores."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc_per_node {ranks} --master_addr 127.0.0.1 --master_port {port}"
    command = [sys.executable, *launcher.split() * (ranks > 1), "-m", "ner_trainer", *EXACT.split(), *options]
    command += ["--learning_rate", str(rate), "--output_dir", folder / str(rate)]
    variables = os.environ | {"HF_DATASETS_CACHE": str(folder / "cache"), "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finish(folder, options, rate, ranks=1):
    """The weights, and the log."""
    log, _ = (process := start(folder, options, rate, ranks)).communicate()
    if process.returncode:
        sys.exit(log)
    return load_file(folder / str(rate) / "model" / "model.safetensors"), log


def distance(first, second):
    return max(float((first[name] - second[name]).abs().max()) for name in first)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--learning_rate", type=float, default=0.05)
    known, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, killed = Path(scratch, "unbroken"), Path(scratch, "killed")
        (alone, _), (untrained, _) = (finish(unbroken, options, rate) for rate in (known.learning_rate, 1e-12))
        with start(killed, options, known.learning_rate) as process:
            while len(list(killed.rglob("*.scores"))) < PARTS_BEFORE_THE_KILL and process.poll() is None:
                time.sleep(0.1)
            process.kill()
        together, log = finish(killed, options, known.learning_rate, ranks=2)
    print(*re.findall(r"The teacher scores.*|The scores of.*", log), sep="\n")
    print(f"The weights moved by {distance(alone, untrained):.1e}, and differ by {distance(alone, together):.1e}.")


if __name__ == "__main__":
    main()
