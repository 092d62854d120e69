"""One predictor process, seen from the worker: started, fed, and replaced when it dies or hangs."""

import logging
import math
import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import closing, suppress

from msgspec.structs import replace

from batchwell.data import wire
from batchwell.data.failures import Fields
from batchwell.data.wire import Buffer
from batchwell.errors import ModelLoadError
from batchwell.runtime import protocol
from batchwell.runtime.protocol import Ended, Load, Message, Pipe, Run
from batchwell.system.processes import how_it_ended
from batchwell.system.threads import Essential
from batchwell.weights import sealing
from worker_config.models.crashes import Crash, OpenCalls
from worker_config.runner import LAST_S, Outputs, Requeue, Work

logger = logging.getLogger("batchwell")

_EXIT_S = 2.0
_CHECK_EVERY_S = 0.5
# For a model that has loaded before. The card may need a moment to free a dead process's memory.
_PAUSES_BETWEEN_LOADS_S = (0.1, 0.5, 1, 2, 4, 8)


class Replica:
    def __init__(
        self,
        load: Load,
        variables: dict[str, str],
        on_ran: Callable[[Ended], None],
        on_change: Callable[[], None],
        await_turn: Callable[[int], None],
    ) -> None:
        self._load, self._variables = load, variables
        self._on_ran, self._on_change, self._await_turn = on_ran, on_change, await_turn
        self._state = threading.Condition()
        self._pipe: Pipe | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._outcomes: dict[int, futures.Future[Outputs]] = {}
        self._held: dict[int, Work] = {}
        self._is_closed = False
        self._leaves = math.inf
        self._load_failure: protocol.LoadFailed | None = None
        self._pauses: Iterator[float] = iter(())
        self._pieces: dict[int, queue.SimpleQueue[Buffer | None]] = {}
        self.loaded = protocol.Ready(None, "", False, None)
        """What the process said of its model."""
        self.stage: str | None = None
        """What it is doing, while it loads."""
        self.waiting: str | None = None
        """Why its rows cannot go on just now."""
        self.load_error: ModelLoadError | None = None
        self.restarts = 0
        # The child dies with the thread that started it, so one thread does all the starting.
        self._thread = Essential(self._supervise)

    @property
    def is_ready(self) -> bool:
        return self._pipe is not None

    def start(self) -> None:
        self._thread.start()

    def run(self, run: Run, work: Work) -> Outputs:
        """While the process is being replaced, this waits for the new one. It may raise `Crash`."""
        outcome: futures.Future[Outputs] = futures.Future()
        while not (pipe := self._enter(run.ticket, outcome)):
            work.check()
        self._held[run.ticket] = work
        try:
            if work.pin and work.pin.revision != self.loaded.revision:
                raise Requeue  # Its process was replaced, and found other files.
            if work.sink:
                self._relay(pipe, run, work, outcome)
            else:
                _tell(pipe, run, work)
            while not futures.wait([outcome], _CHECK_EVERY_S).done:
                work.check()
        except BaseException:
            self._take(run.ticket)
            _tell(pipe, protocol.Drop(run.ticket))
            raise
        finally:
            del self._held[run.ticket]
        return outcome.result()

    def _relay(self, pipe: Pipe, run: Run, work: Work, outcome: futures.Future[Outputs]) -> None:
        """Run a stream, and pass on its pieces until it has an outcome."""
        assert work.sink
        work.sink.begin()
        pieces = self._pieces.setdefault(run.ticket, queue.SimpleQueue())
        outcome.add_done_callback(lambda _: pieces.put(None))
        _tell(pipe, run, work)
        try:
            arrived: list[Buffer | None] = []
            while None not in arrived[-1:]:
                try:
                    arrived = [pieces.get(timeout=_CHECK_EVERY_S)]
                except queue.Empty:
                    work.check()
                    continue
                arrived += [pieces.get() for _ in range(pieces.qsize())]
                work.sink.put(made := [piece for piece in arrived if piece is not None])
                _tell(pipe, protocol.Credit(run.ticket, sum(map(wire.weight, made))))
        finally:
            del self._pieces[run.ticket]

    def drain(self) -> None:
        """Finish the work that the model has begun, and abandon the rest."""
        with self._state:
            self._is_closed, pipe = True, self._pipe
            self._leaves = min(self._leaves, time.monotonic() + LAST_S)
            self._state.notify_all()
        if pipe:
            _tell(pipe, protocol.Drain())

    def stop(self) -> None:
        """End the process at once. Work that it holds is abandoned."""
        with self._state:
            self._is_closed = True
            if self._process:
                self._process.kill()
            self._state.notify_all()
        if self._thread.is_alive():
            self._thread.join()

    def _enter(self, ticket: int, outcome: futures.Future[Outputs]) -> Pipe | None:
        with self._state:
            self._state.wait_for(lambda: self._pipe or self._is_closed, _CHECK_EVERY_S)
            if self._is_closed:
                raise Requeue
            if self._pipe:
                self._outcomes[ticket] = outcome
            return self._pipe

    def _take(self, ticket: int) -> futures.Future[Outputs]:
        """An answer may cross with a `Drop`, and then has nobody to go to."""
        with self._state:
            return self._outcomes.pop(ticket, None) or futures.Future()

    def _supervise(self) -> None:
        while not self._is_closed:
            try:
                process, pipe = self._spawn()
            except OSError as error:  # The host is out of memory, processes or file descriptors.
                self._after_failed_load(f"its process could not be started: {error}")
                continue
            calls, crash, self._load_failure = OpenCalls(), None, None
            with closing(pipe):
                try:
                    self._listen(pipe, calls)
                except Crash as found:
                    crash = found
                    process.kill()
                except OSError:
                    pass
                self._reap(process, calls, crash)

    def _spawn(self) -> tuple[subprocess.Popen[bytes], Pipe]:
        ours, theirs = socket.socketpair()
        with self._state, ours, theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "batchwell.runtime", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env={**os.environ, **self._variables},
                start_new_session=True,  # Ctrl-C is for the worker, which has work to finish.
            )
            if self._is_closed:
                self._process.kill()
            return self._process, Pipe(socket.socket(fileno=ours.detach()))

    def _listen(self, pipe: Pipe, calls: OpenCalls) -> None:
        pipe.send(self._load)
        while True:
            if pipe.is_readable(_CHECK_EVERY_S):
                self._on_message(pipe, calls, *pipe.receive())
                calls.hear()
                self.waiting = next(iter(calls.waiting.values()), None)
            elif calls.is_held_back or not self._outcomes.keys() - self._pieces.keys():
                calls.hear()  # It has no reason to speak: a stream may be waiting for its reader.
            hang = calls.hang(self._load.settings.timeout_s, by_row=bool(self.loaded.slots))
            if hang and not pipe.is_readable(0):
                raise hang
            if (calls.is_held_back or calls.waiting) and time.monotonic() > self._leaves:
                return  # Its worker is stopping. The process is ended, and its work goes back.

    def _on_message(self, pipe: Pipe, calls: OpenCalls, message: Message, body: memoryview) -> None:
        match message:
            case protocol.Began():
                calls.begin(message)
                for work in filter(None, map(self._held.get, message.tickets)):
                    if not message.is_prepare:
                        work.begin()
            case protocol.AllBegun(ticket):
                if held := self._held.get(ticket):
                    held.on_all_begun()
            case protocol.Ask(rows):
                calls.is_held_back = True
                Essential(self._grant, pipe, calls, rows).start()
            case Ended(number):
                calls.end(number)
                self._on_ran(message)
            case protocol.Piece(ticket):
                if pieces := self._pieces.get(ticket):
                    pieces.put(body)
            case protocol.Done(ticket, row_errors, truncated, started, model_s):
                self._take(ticket).set_result(
                    Outputs(body, row_errors, truncated, started, model_s)
                )
            case protocol.LoadFailed(_, traceback):
                self._load_failure = message
                if traceback:
                    self._log(traceback)
            case protocol.Raised(outline):
                self._log(outline)
            case protocol.Failed(ticket, failure):
                self._take(ticket).set_exception(failure.error())
            case protocol.Returned(ticket):
                self._take(ticket).set_exception(Requeue())
            case protocol.Broke(cause, outline):
                self._log(outline)
                raise calls.fault(cause.splitlines()[0], outline)
            case protocol.Shrunk(tokens):
                self._remember_budget(tokens)
            case protocol.Loading(stage):
                if stage != self.stage and stage != "loading":
                    logger.info("Model %r: %s.", self._load.model, stage)
                self.stage = stage
                self._on_change()
            case protocol.Ready():
                with self._state:
                    self._pipe, self.loaded, self.stage = pipe, message, None
                    self._pauses = iter(_PAUSES_BETWEEN_LOADS_S)
                    self._state.notify_all()
                self._on_change()

    def _grant(self, pipe: Pipe, calls: OpenCalls, rows: int) -> None:
        self._await_turn(rows)
        calls.hear()
        calls.is_held_back = False
        _tell(pipe, protocol.Grant())

    def _log(self, traceback: str) -> None:
        logger.error("Model %r raised an exception.\n%s", self._load.model, traceback)

    def _remember_budget(self, tokens: int) -> None:
        settings = replace(self._load.settings, max_batch_tokens=tokens)
        self._load = replace(self._load, settings=settings)
        logger.warning(
            "Model %r ran out of memory. Its max_batch_tokens is now %d.", self._load.model, tokens
        )

    def _reap(
        self, process: subprocess.Popen[bytes], calls: OpenCalls, crash: Crash | None
    ) -> None:
        with self._state:
            was_ready, self._pipe, self.waiting = self.is_ready, None, None
            outcomes, self._outcomes = self._outcomes, {}
        self._on_change()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_S)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # With any helpers that hold the device.
        status = process.wait()
        shutil.rmtree(sealing.links_folder(process.pid), ignore_errors=True)
        crash = crash or calls.death(f"its process ended with {how_it_ended(status)}", status)
        for outcome in outcomes.values():
            outcome.set_exception(Requeue() if self._is_closed else crash.with_traceback(None))
        if self._is_closed:
            return
        if was_ready:
            self.restarts += 1
            logger.error("Model %r crashed: %s. Starting another.", self._load.model, crash.cause)
        else:
            failed = self._load_failure or protocol.LoadFailed(crash.cause)
            self._after_failed_load(failed.cause, failed.traceback)

    def _after_failed_load(self, cause: str, traceback: str | None = None) -> None:
        error = ModelLoadError(f"Model {self._load.model!r} failed to load: {cause}")
        Fields(traceback=traceback).put_on(error)
        with self._state:
            if pause := next(self._pauses, None):
                logger.error("%s. Trying again.", error)
                self._state.wait_for(lambda: self._is_closed, pause)
            else:
                self.load_error, self._is_closed = error, True
                self._state.notify_all()


def _tell(pipe: Pipe, message: Message, work: Work | None = None) -> None:
    with suppress(OSError):  # The supervisor finds the process dead, and says how it ended.
        pipe.send(message, work.body if work else ())
