"""Show the library's log on a terminal: its steps beside a spinner, and its warnings as lines."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console

from dbb_onnx.report.terminal import plain, say


@contextmanager
def progress(quiet: bool = False) -> Iterator[None]:
    console, log = Console(stderr=True), logging.getLogger("dbb_onnx")
    status = console.status("Starting") if console.is_terminal and not quiet else None

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.levelno >= logging.WARNING:
                say(console, record.getMessage(), "yellow")
            elif status:
                status.update(plain(record.getMessage()))

    handler, level = Handler(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with status or nullcontext():
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
