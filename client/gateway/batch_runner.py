"""Keeps one child alive, which runs the store's batches."""

import logging
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

from batchwell.launch import children
from batchwell.system.processes import how_it_ended
from batchwell.system.threads import Periodic

logger = logging.getLogger("batchwell.gateway")

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 30.0


class BatchRunner:
    def __init__(self, location: str) -> None:
        self._location = location
        self._keeper = Periodic("start the process that runs batches", self._run_once)
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._child: subprocess.Popen[bytes] | None = None
        self._pause_s = _FIRST_PAUSE_S

    def start(self) -> None:
        self._keeper.start()

    def wake(self) -> None:
        """Have it look at the store now. It also looks as it starts, and at intervals."""
        if (child := self._child) and child.stdin:
            with suppress(OSError, ValueError):  # It has ended.
                child.stdin.write(b"\n")

    def stop(self) -> None:
        with self._lock:
            self._keeper.stop()
            self._stopping.set()
        if child := self._child:
            children.stop([child])

    def _run_once(self) -> None:
        began = time.monotonic()
        with self._lock:
            if self._stopping.is_set():
                return
            # No `Child`, which runs Python after a fork: that is not safe beside gRPC's threads.
            # This one ends with its standard input, so it cannot outlive the gateway either.
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "batchwell.batch_api"],
                stdin=subprocess.PIPE,
                bufsize=0,
                start_new_session=True,
            )
            assert child.stdin
            with suppress(BrokenPipeError):  # In its arguments, a password would show in `ps`.
                child.stdin.write(os.fsencode(self._location) + b"\n")
            os.set_blocking(child.stdin.fileno(), False)
            self._child = child
        with child:
            ending = how_it_ended(child.wait())
        if time.monotonic() - began > _LONGEST_PAUSE_S:
            self._pause_s = _FIRST_PAUSE_S
        if not self._stopping.is_set():
            line = "The process that runs batches ended with %s. Another starts in %g s."
            logger.error(line, ending, self._pause_s)
        self._stopping.wait(self._pause_s)
        self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
