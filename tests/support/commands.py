import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.ranks import free_port

ROOT = Path(__file__).parents[2]


def flags(options):
    return [part for name, value in options.items() if value is not None for part in (f"--{name}", str(value))]


def require(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def accelerate_command(*arguments):
    rendezvous = ["--main_process_ip", "127.0.0.1", "--main_process_port", str(free_port())]
    return [sys.executable, "-m", "accelerate.commands.launch", *rendezvous, *map(str, arguments)]


def accelerate_launch(*arguments):
    return subprocess.run(accelerate_command(*arguments), capture_output=True, text=True, timeout=500)
