"""Show the library's log on a terminal: its steps beside a spinner, and its warnings as lines."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from dbb_onnx.report.terminal import plain, say


@contextmanager
def progress(quiet: bool = False) -> Iterator[None]:
    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.levelno >= logging.WARNING:
                say(record.getMessage(), fg="yellow", file=sys.stderr, err=True)  # the spinner swaps that stream
            elif show:
                show(record.getMessage())

    log = logging.getLogger("dbb_onnx")
    handler, level = Handler(), log.level
    with _spinner() if sys.stderr and sys.stderr.isatty() and not quiet else nullcontext() as show:
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        try:
            yield
        finally:
            log.removeHandler(handler)
            log.setLevel(level)


@contextmanager
def _spinner() -> Iterator[Callable[[str], None]]:
    from rich.console import Console  # here, as it would add a tenth to a short run in a script
    from rich.text import Text

    with Console(stderr=True).status("Starting") as status:
        yield lambda text: status.update(Text(plain(text)))
