"""Turns Ctrl-C and SIGTERM into a request to save and stop after the current step."""

import signal
import threading
import time
from typing import Any, Self

SIGNALS = (signal.SIGINT, signal.SIGTERM)
ECHO_SECONDS = 2  # a launcher passes on the Ctrl-C that the terminal has already sent


class StopRequest:
    """`signal` is the number of the first one received, or 0. A later Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.signal, self._since = 0, 0.0
        self._earlier: dict[Any, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._earlier = {number: signal.signal(number, self._receive) for number in SIGNALS}
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _receive(self, number: int, _frame: Any) -> None:
        if not self.signal:
            self.signal, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._since > ECHO_SECONDS:
            raise KeyboardInterrupt
