import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

# Raising the audit event alone exercises the guard, and no packet leaves even if it is broken.
EVENT = "import sys; sys.audit('socket.connect', None, ('example.invalid', 80))"


def test_connections_beyond_loopback_are_refused_and_recorded_in_children_too():
    log = Path(os.environ["TESTS_CONNECTION_LOG"])
    with pytest.raises(PermissionError):
        exec(EVENT)
    assert subprocess.run([sys.executable, "-c", EVENT], capture_output=True).returncode == 1
    assert log.read_text().split() == ["example.invalid"] * 2
    log.write_text("")


def test_loopback_is_open():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        assert client.getpeername() == server.getsockname()
