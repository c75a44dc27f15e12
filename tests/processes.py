"""Run the command in real processes that stop at a chosen point, so that no test depends on timing."""

import itertools
import multiprocessing
import os
import signal
import sys
import tempfile

from dbb_onnx.__main__ import run
from dbb_onnx.files import loading

FILE_EVENTS = ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod", "fcntl.flock")
PATIENCE = 60  # seconds


def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["dbb_onnx.api", "dbb_onnx.cli", "filelock", "pytest"])
    return context


class Command:
    """Pauses before the file operation with number `step`, counting only those of `events`."""

    def __init__(self, *arguments, temp, step=None, events=FILE_EVENTS):
        self._pipe, theirs = _context().Pipe()
        self._process = _context().Process(
            target=_child, args=(list(map(str, arguments)), str(temp), step, events, theirs), daemon=True
        )
        self._process.start()
        theirs.close()

    def pauses(self):
        """False if it ends before it gets there."""
        assert self._pipe.poll(PATIENCE)
        try:
            return self._pipe.recv()
        except EOFError:
            return False

    def finish(self, stop=None):
        """Send any signal, let it go on, and return its exit status."""
        if stop:
            os.kill(self._process.pid, stop)
        self._pipe.close()
        self._process.join(PATIENCE)
        return self._process.exitcode


def _child(arguments, temp, step, events, pipe):
    steps = itertools.count()

    def pause(event, details):
        if event in events and next(steps) == step:
            pipe.send(True)
            pipe.poll(PATIENCE)

    sys.argv[1:], sys.dont_write_bytecode, tempfile.tempdir = arguments, True, temp
    loading.IN_MEMORY_BYTES = 0  # so that small models use the temporary folder too
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
    sys.addaudithook(pause)
    run()
