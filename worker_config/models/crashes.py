"""Finds the row that kills or hangs a predictor, in a bounded number of attempts.

After a crash, all the work that the process held runs again with care: a row at a time, each
announced first. A row that is alone in the model at enough crashes takes the blame.
"""

import signal
import time
from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction

from batchwell.data import failures
from batchwell.data.failures import RowError
from batchwell.errors import PredictorError
from batchwell.runtime.protocol import Began
from worker_config.runner import Work

_MAX_CRASHES_WITHOUT_BLAME = 8
_MAX_BLAMED_ROWS = 8
# A predictor whose rows finish alone has this long to stop an overdue row by itself.
_ROW_GRACE_S = 1.0


@dataclass
class Crash(Exception):
    cause: str
    calls: list[Began]
    """The calls of the predictor that may have caused it."""
    weight: Fraction
    """The part of the blame that it puts on a row that was alone."""
    traceback: str | None = None

    @property
    def origin(self) -> str:
        """The cause of a fault is the message of an exception, which may quote a row."""
        return f"the model crashed: {'its device failed' if self.traceback else self.cause}"


class OpenCalls:
    """The calls of the predictor that have begun and not ended, oldest first."""

    def __init__(self) -> None:
        self._open: dict[int, tuple[float, Began]] = {}
        self._heard = time.monotonic()
        self.waiting: dict[int, str] = {}
        """By a call's number: why it cannot go on."""
        self.is_held_back = False
        """Whether the process waits for the rate limit."""

    def begin(self, call: Began) -> None:
        """A long call that is getting on begins again, and is then the newest."""
        self._open.pop(call.number, None)
        self._open[call.number] = (time.monotonic(), call)
        self.waiting.pop(call.number, None)
        if call.waiting:
            self.waiting[call.number] = call.waiting

    def end(self, number: int) -> Began:
        self.waiting.pop(number, None)
        return self._open.pop(number)[1]

    def hear(self) -> None:
        self._heard = time.monotonic()

    def hang(self, timeout_s: float, by_row: bool) -> Crash | None:
        """Rows in flight share an event loop, so any of them may have blocked the oldest."""
        since, call = next(iter(self._open.values()), (self._heard, None))
        if time.monotonic() - since <= timeout_s + _ROW_GRACE_S * by_row:
            return None
        cause = f"it gave no answer within its timeout_s of {timeout_s:g}"
        suspects = [each for _, each in self._open.values() if by_row or each is call]
        return Crash(cause, suspects, Fraction(1))

    def fault(self, cause: str, traceback: str) -> Crash:
        """Any call may be the first to meet the error that another has caused on the device."""
        return Crash(cause, [call for _, call in self._open.values()], Fraction(1), traceback)

    def death(self, cause: str, returncode: int) -> Crash:
        # SIGKILL comes from the kernel when memory runs out, but from people too.
        weight = Fraction(1, 3 if returncode == -signal.SIGKILL else 2)
        return Crash(cause, [call for _, call in self._open.values()], weight)


class CrashHistory:
    """The crashes that one request or chunk has been through."""

    def __init__(self, model: str, work: Work) -> None:
        self._model, self._work = model, work
        self._blame: dict[int, Fraction] = defaultdict(Fraction)
        self._crashes = 0
        self.needs_care = False
        self.errors: list[RowError] = []

    def add(self, crash: Crash, ticket: int, by_row: bool) -> None:
        """Raises if the work is not to be tried again."""
        # Slow rows that would have run by the hundred take very long one at a time. So they
        # first get another ordinary try, as the crash may have had nothing to do with them.
        self.needs_care |= not by_row or self._crashes > 0
        if crash.calls and not any(ticket in call.tickets for call in crash.calls):
            return
        self._crashes += 1
        if len(crash.calls) == 1 and (place := crash.calls[0].row) is not None:
            self._blame[place] += crash.weight
            if self._blame[place] >= 1:
                self._blame_row(self._work.first_row + place, crash)
        if self._crashes >= _MAX_CRASHES_WITHOUT_BLAME:
            error = PredictorError(
                f"Model {self._model!r} crashed {self._crashes} times on these rows, and no one "
                f"row is to blame. The last time, {crash.cause}."
            )
            raise failures.arising_from(crash.origin, error)

    def _blame_row(self, row: int, crash: Crash) -> None:
        is_one_too_many = len(self.errors) == _MAX_BLAMED_ROWS
        cause = f"{crash.cause}." + f" So have {_MAX_BLAMED_ROWS} rows near it." * is_one_too_many
        lead = f"Model {self._model!r} crashed"
        error = failures.on_row(PredictorError, lead, row, cause, traceback=crash.traceback)
        error = failures.arising_from(crash.origin, error)
        if is_one_too_many or not self._work.is_partial:
            raise error
        self.errors.append(RowError.of(error))
        self._crashes = 0
