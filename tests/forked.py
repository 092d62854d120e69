"""Starts workers and commands from a fork server, as imports are most of their cost in a test.

Each is a real process, with its own session, environment and folder.
"""

import atexit
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from batchwell.launch.children import Child
from batchwell.system.processes import die_with_parent

WORKER = (sys.executable, "-P", "-m", "tasks", "worker")
# Any other variable may be one that Python or a library reads as it is imported.
_READ_LATE = ("BATCHWELL_", "PROBE_", "TMPDIR")
_TESTS = str(Path(__file__).parent)


def can_run(command, changes):
    is_ours = tuple(command[: len(WORKER)]) == WORKER or command[0] == "batchwell"
    return is_ours and all(name.startswith(_READ_LATE) for name in changes)


class Forked:
    """What the tests use of a `Child`. `stdout` and `stderr` are paths."""

    require_running = Child.require_running

    def __init__(self, name, command, cwd, env, stdout, stderr):
        words = list(map(str, command))
        module, words = ("client", words) if words[0] == "batchwell" else ("tasks", words[3:])
        self._process = _context().Process(
            target=_become, args=(module, words, cwd, env, stdout, stderr)
        )
        self._process.start()
        self.name, self.pid = name, self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.name, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def run(command, cwd, env, timeout):
    """As `subprocess.run`, with the output captured as text."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        process = Forked(" ".join(map(str, command)), command, cwd, env, *outputs)
        try:
            status = process.wait(timeout)
        finally:
            process.kill()
        return subprocess.CompletedProcess(command, status, *(o.read_text() for o in outputs))


@cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fork_server"])
    path = os.pathsep.join(filter(None, [_TESTS, os.environ.get("PYTHONPATH")]))
    with mock.patch.dict(os.environ, PYTHONPATH=path):
        forkserver.ensure_running()
    return context


def _become(module, words, cwd, env, stdout, stderr):
    assert "fork_server" in sys.modules  # multiprocessing hides an error in importing it.
    os.setsid()
    die_with_parent(signal.SIGKILL)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir, sys.argv = None, words
    sys.path.remove(_TESTS)
    for number, path in enumerate((stdout, stderr), 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    try:
        runpy.run_module(module, run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing leaves by os._exit.
