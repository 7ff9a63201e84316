import subprocess
import sys
from pathlib import Path

from tests.support.ranks import free_port

ROOT = Path(__file__).parents[2]


def flags(options):
    return [part for name, value in options.items() if value is not None for part in (f"--{name}", str(value))]


def accelerate_launch(*arguments):
    rendezvous = ["--main_process_ip", "127.0.0.1", "--main_process_port", str(free_port())]
    command = [sys.executable, "-m", "accelerate.commands.launch", *rendezvous, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=500)
