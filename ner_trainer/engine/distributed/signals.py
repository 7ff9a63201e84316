"""Turn SIGTERM and Ctrl-C into a request to stop, which the ranks then agree on."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# A launcher forwards the Ctrl-C that the terminal has sent already.
ECHO_SECONDS = 1.0


class StopRequest:
    def __init__(self) -> None:
        self._since: float | None = None

    def __bool__(self) -> bool:
        return self._since is not None

    def handle(self, number: int, frame: FrameType | None) -> None:
        if self._since is None:
            self._since = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > ECHO_SECONDS:
            raise KeyboardInterrupt


@contextmanager
def catching_stop_signals() -> Iterator[StopRequest]:
    request = StopRequest()
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    # A handler installed outside Python reads as None, and could not be put back.
    previous = {
        number: signal.signal(number, request.handle) for number in numbers if signal.getsignal(number) is not None
    }
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
