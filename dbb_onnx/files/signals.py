"""The signals that ask a process to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOPS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold them back until a short step has ended."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()  # no other is interrupted, or may set a handler
    handlers = {stop: handler for stop in STOPS if is_main and (handler := signal.getsignal(stop)) is not None}
    try:
        for stop in handlers:
            signal.signal(stop, lambda number, frame: received.append(number))
        yield
    finally:
        for stop, handler in handlers.items():
            signal.signal(stop, handler)
        for number in received:
            signal.raise_signal(number)
