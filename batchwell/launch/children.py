"""Processes that a command starts, and that do not outlive it."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from batchwell.errors import BatchwellError
from batchwell.results.waiter import Deadline
from batchwell.system.ports import LOOPBACK
from batchwell.system.processes import die_with_parent, how_it_ended
from batchwell.system.threads import Essential

_GRACE_S = 30.0


class ChildEndedError(BatchwellError):
    """A process that the command needs has ended."""


class Child(subprocess.Popen[bytes]):
    def __init__(self, name: str, command: Sequence[str], **options: Any) -> None:
        self.name = name
        started: Future[None] = Future()
        Essential(self._start, started, command, options).start()
        started.result()

    def _start(self, started: Future[None], command: Sequence[str], options: Any) -> None:
        """Linux kills the child when the thread that started it ends, so this one waits for it."""
        try:
            super().__init__(
                command,
                stdin=subprocess.DEVNULL,
                # Out of Ctrl-C's reach, so that Redis is still there while the workers stop.
                start_new_session=True,
                preexec_fn=lambda: die_with_parent(signal.SIGKILL),
                **options,
            )
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(None)
        with suppress(ChildProcessError, AttributeError):  # It was reaped, or this is macOS.
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)

    def require_running(self) -> None:
        if (status := self.poll()) is not None:
            raise ChildEndedError(f"{self.name} ended with {how_it_ended(status)}.")


def wait_until(is_ready: Callable[[], object], children: Sequence[Child]) -> None:
    while not is_ready():
        for child in children:
            child.require_running()
        time.sleep(0.05)


def stop(children: Sequence[subprocess.Popen[bytes]]) -> None:
    """Send SIGTERM to all, then SIGKILL after the grace period or at a second Ctrl-C."""
    deadline = Deadline(_GRACE_S)
    with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
        for child in children:
            child.terminate()
        for child in children:
            child.wait(deadline.left_s)
    for child in children:
        child.kill()
        child.wait()


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
