"""The command's process. It takes charge of signals before it imports anything slow."""

import atexit
import gc
import os
import signal
import sys
from contextlib import suppress


def run() -> None:
    received: list[int] = []
    statuses: list[object] = []

    def stop(number: int, frame: object) -> None:
        received.append(number)
        sys.exit(128 + number)  # which unwinds, so files are cleared and the terminal is restored

    def handle(number: signal.Signals) -> None:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, stop)

    try:
        handle(signal.SIGINT)
        gc.set_threshold(500_000)  # modules and graphs are long-lived objects, which the default scans again and again
        atexit.register(lambda: statuses == [0] and os._exit(0))  # or the last 30 ms would go on freeing them
        sys.setswitchinterval(2e-4)  # the thread that runs the original waits this long after each read or run
        from dbb_onnx.files.signals import STOPS, uninterrupted
        from dbb_onnx.files.streams import guarded_streams

        for number in STOPS:
            handle(number)
        with uninterrupted():  # an import can swallow an exception
            from dbb_onnx.cli import main
        with guarded_streams():
            main(prog_name="dbb-onnx")
    except SystemExit as ending:
        statuses += [*received, ending.code]
        raise
    finally:
        if received:  # whatever the exception has become: a compiled module turns it into an ImportError
            with suppress(OSError):
                os.write(2, b"Interrupted.\n")  # unbuffered, as a failed flush at exit would change the status
            sys.exit(128 + received[0])


if __name__ == "__main__":
    run()
