"""One predictor process, seen from the worker: started, fed, and replaced when it dies."""

import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress

from batchwell import errors
from batchwell.errors import ModelLoadError, PredictorError
from batchwell.processes import how_it_ended
from batchwell.runtime.protocol import Done, Failed, Load, Pipe, Ran, Ready, Run
from batchwell.wire import Buffer
from worker_config.work import Abandoned

logger = logging.getLogger("batchwell")

_EXIT_S = 2.0


class Replica:
    def __init__(
        self,
        load: Load,
        variables: dict[str, str],
        on_ran: Callable[[Ran], None],
        on_change: Callable[[], None],
    ) -> None:
        self._load, self._variables = load, variables
        self._on_ran, self._on_change = on_ran, on_change
        self._state = threading.Condition()
        self._pipe: Pipe | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._outcomes: dict[int, Future[memoryview]] = {}
        self._is_stopped = False
        self.precision: str | None = None
        self.load_error: ModelLoadError | None = None
        # The child dies with the thread that started it, so one thread does all the starting.
        self._thread = threading.Thread(target=self._supervise, name=load.model, daemon=True)

    @property
    def is_ready(self) -> bool:
        return self._pipe is not None

    def start(self) -> None:
        self._thread.start()

    def run(self, run: Run, body: Sequence[Buffer]) -> memoryview:
        """The encoded outputs. While the process is being replaced, this waits for the new one."""
        outcome: Future[memoryview] = Future()
        with self._state:
            self._state.wait_for(lambda: self._pipe or self._is_stopped)
            if self._pipe is None:
                raise Abandoned
            pipe, self._outcomes[run.ticket] = self._pipe, outcome
        with suppress(OSError):  # The supervisor finds the process dead, and says how it ended.
            pipe.send(run, body)
        return outcome.result()

    def stop(self) -> None:
        """End the process at once. Work that it holds is abandoned."""
        with self._state:
            self._is_stopped = True
            if self._process:
                self._process.kill()
            self._state.notify_all()
        if self._thread.is_alive():
            self._thread.join()

    def _supervise(self) -> None:
        while not self._is_stopped:
            ours, theirs = socket.socketpair()
            with closing(Pipe(ours)) as pipe:
                with theirs:
                    process = self._spawn(theirs)
                with suppress(OSError):
                    self._listen(pipe)
                self._bury(process)

    def _spawn(self, connection: socket.socket) -> subprocess.Popen[bytes]:
        with self._state:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "batchwell.runtime", str(connection.fileno())],
                pass_fds=[connection.fileno()],
                stdin=subprocess.DEVNULL,
                env={**os.environ, **self._variables},
                start_new_session=True,  # Ctrl-C is for the worker, which has work to finish.
            )
            if self._is_stopped:
                self._process.kill()
            return self._process

    def _listen(self, pipe: Pipe) -> None:
        pipe.send(self._load)
        while True:
            message, body = pipe.receive()
            match message:
                case Ran():
                    self._on_ran(message)
                case Done(ticket):
                    self._outcomes.pop(ticket).set_result(body)
                case Failed(None, _, cause):
                    self._fail_to_load(cause)
                case Failed(int(ticket), kind, cause):
                    self._outcomes.pop(ticket).set_exception(errors.by_name(kind)(cause))
                case Ready(precision):
                    with self._state:
                        self._pipe, self.precision = pipe, precision
                        self._state.notify_all()
                    self._on_change()

    def _bury(self, process: subprocess.Popen[bytes]) -> None:
        with self._state:
            was_ready, self._pipe = self.is_ready, None
            outcomes, self._outcomes = self._outcomes, {}
        with suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_S)
        process.kill()
        ended = f"its process ended with {how_it_ended(process.wait())}"
        crash = f"Model {self._load.model!r} crashed: {ended}."
        for outcome in outcomes.values():
            outcome.set_exception(Abandoned() if self._is_stopped else PredictorError(crash))
        if was_ready and not self._is_stopped:
            logger.error("%s Starting another.", crash)
        elif not self._is_stopped:
            self._fail_to_load(ended)
        self._on_change()

    def _fail_to_load(self, cause: str) -> None:
        with self._state:
            self.load_error = ModelLoadError(f"Model {self._load.model!r} failed to load: {cause}")
            self._is_stopped = True
            self._state.notify_all()
