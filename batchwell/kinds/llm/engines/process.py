"""An engine's server as a process: started, awaited, and never left behind."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from batchwell.errors import ModelLoadError
from batchwell.system.processes import exit_now, how_it_ended, supervised
from batchwell.system.threads import Essential

# A parent-death signal reaches only a child, and vLLM and SGLang have children of their own. So
# a shell leads their process group, and kills all of it when its input closes, as it does however
# this process ends.
_GUARD = ["/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -s KILL 0"]
_QUOTED_LINES, _LONGEST_LINE = 40, 400
_POLL_S = 0.05


def find(program: str, install: str) -> str:
    folders = [str(Path(sys.executable).parent), *os.get_exec_path()]
    if not (found := shutil.which(program, path=os.pathsep.join(folders))):
        raise ModelLoadError(f"There is no {program} on the worker's PATH. Get it with: {install}")
    return found


class EngineProcess:
    def __init__(self, name: str, command: list[str], variables: dict[str, str], key: str) -> None:
        self._name, self._key = name, key
        self._log: deque[bytes] = deque(maxlen=_QUOTED_LINES)
        self._is_stopped = False
        self._guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0)
        try:
            self._server = subprocess.Popen(
                command,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=self._guard.pid,
            )
        except OSError as error:
            self._guard.communicate()
            raise ModelLoadError(f"{name} could not be started: {error}.") from None
        self._reader = Essential(self._read_log)
        self._reader.start()
        self.ended = threading.Event()
        self.epitaph = ""
        """Once it has ended: how, and the end of its log."""

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        """It has no time limit, as a large model may load and compile for many minutes."""
        try:
            while self._server.poll() is None and not is_ready():
                time.sleep(_POLL_S)
        except BaseException:
            self.kill()
            self._await_end()
            raise
        if self._server.poll() is not None:
            raise ModelLoadError(self._await_end())
        Essential(self._watch).start()

    def kill(self) -> None:
        """End the server. Whoever waits for it then ends the rest of its group."""
        self._server.kill()

    def stop(self) -> None:
        """End it on purpose, so that this process goes on."""
        self._is_stopped = True
        self.kill()

    def _watch(self) -> None:
        """If the engine dies, so does the predictor process, before any row can fail.

        The worker then starts both again, reruns the rows, and finds any that is to blame. A
        program that runs the model in its own process is left alive, and its rows fail.
        """
        self.epitaph = self._await_end()
        if supervised.is_set() and not self._is_stopped:
            print(self.epitaph, file=sys.stderr, flush=True)
            if self._server.returncode == -signal.SIGKILL:
                signal.raise_signal(signal.SIGKILL)  # The worker blames a row less for this one.
            exit_now(1)
        self.ended.set()

    def _await_end(self) -> str:
        status = self._server.wait()
        os.killpg(self._guard.pid, signal.SIGKILL)  # The guard is not reaped, so the id is ours.
        self._guard.communicate()
        self._reader.join(1)
        log = b"".join(self._log.copy()).decode(errors="replace").rstrip()
        return f"{self._name} ended with {how_it_ended(status)}. Its log ends:\n{log}"

    def _read_log(self) -> None:
        assert self._server.stdout
        with self._server.stdout as lines:
            for line in lines:
                short = line.replace(self._key.encode(), b"[the key]")[:_LONGEST_LINE]
                self._log.append(short.rstrip() + b"\n")
