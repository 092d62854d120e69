"""Lets calls that one client makes at the same time travel in one request.

A message costs far more than a short row does on a GPU. No caller may be able to tell that it
shared one, so whenever there is doubt its call is sent again alone.
"""

import copy
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from batchwell import batches, wire
from batchwell.batches import Batch
from batchwell.broker import dispatch
from batchwell.broker.app import App
from batchwell.broker.waiting import Wait, outputs_of, timed_out
from batchwell.broker.watch import Watch
from batchwell.errors import BatchwellError, InputError, PredictorError, ResultTimeoutError
from batchwell.partial import PartialResult
from batchwell.store.payloads import INLINE_BYTES

_MOST_ROWS = 16
_ROUTES = 256
# A message waits this part of a round trip for more calls, and only while others are under way.
_LINGER, _LONGEST_LINGER_S = 0.15, 0.01
# So that every replica has its next message while the answer to the last is on its way.
_MESSAGES_PER_REPLICA = 3


class Call(NamedTuple):
    batch: Any
    model: str | None
    params: Mapping[str, Any] | None
    queue: str | None
    partial: bool
    timeout: float | None


class GoAlone(Exception):
    """The call must be sent by itself."""


@dataclass
class _Route:
    """What is known of the calls that differ in nothing but their rows."""

    calls: int = 0
    """Under way now."""
    outline: object = None
    """Of the outputs of the last that went alone. Until one has, none is shared."""
    round_trip_s: float = 0.0
    boarding: "_Message | None" = None


@dataclass(eq=False)
class Seat:
    """One call's place. It has an `answer` if it shares a message, and must always be left."""

    call: Call
    route: _Route
    rows: int
    message: "_Message | None" = None
    answer: Future[Any] | None = None
    since: float = field(default_factory=time.monotonic)

    @property
    def time_left(self) -> float | None:
        timeout = self.call.timeout
        if timeout is None or self.answer is None:
            return timeout
        return max(self.since + timeout - time.monotonic(), 0)

    def learn(self, outputs: Any) -> Any:
        """From the outputs of a call that went alone. Returns them."""
        self.route.outline = _outline(outputs)
        self.route.round_trip_s = time.monotonic() - self.since
        return outputs


@dataclass(eq=False)
class _Message:
    seats: list[Seat] = field(default_factory=list)
    rows: int = 0
    is_full: threading.Event = field(default_factory=threading.Event)
    id: str | None = None


class Sharing:
    def __init__(self, app: App) -> None:
        self._app = app
        self._lock = threading.Lock()
        self._routes: OrderedDict[Hashable, _Route] = OrderedDict()

    def enter(self, call: Call) -> Seat:
        """It asks nothing of Redis, so an event loop may call it."""
        call = call._replace(batch=batches.as_batch(call.batch)) if _is_plain(call) else call
        if (key := _key(call)) is None:
            return Seat(call, _Route(calls=1), 0)
        with self._lock:
            route = self._routes[key] = self._routes.pop(key, _Route())
            if len(self._routes) > _ROUTES:
                self._routes.popitem(last=False)
            route.calls += 1
            seat = Seat(call, route, batches.count(call.batch))
            if route.outline is not None:
                self._board(seat)
        return seat

    def outputs(self, seat: Seat) -> Any:
        """After waiting for its answer. Only if there is none does this ask Redis why."""
        assert seat.answer and seat.message
        if seat.answer.done():
            if isinstance(answer := seat.answer.result(), BaseException):
                raise answer
            return answer
        if seat.message.id is None:
            raise ResultTimeoutError(f"The call was not sent within {seat.call.timeout:.3g} s.")
        with self._app.link.reaching():
            raise timed_out(Watch(self._app, seat.message.id), seat.call.timeout)

    def leave(self, seat: Seat) -> str | None:
        """The id of a message for which nobody waits any more, for the caller to discard."""
        with self._lock:
            seat.route.calls -= 1
            if not (message := seat.message) or (seat.answer and seat.answer.done()):
                return None
            message.seats.remove(seat)
            return None if message.seats else message.id

    def _board(self, seat: Seat) -> None:
        route, call = seat.route, seat.call
        replicas, most_rows = self._app.link.router.last_seen.capacity(call.model, call.queue)
        most_calls = route.calls // (_MESSAGES_PER_REPLICA * replicas)
        message = route.boarding
        if message and message.rows + seat.rows > most_rows:  # It would become a job.
            message.is_full.set()
        if not message or message.is_full.is_set():
            if most_calls < 2 or seat.rows >= most_rows:
                return
            message = route.boarding = _Message()
            threading.Thread(target=self._carry, args=(route, message), daemon=True).start()
        seat.message, seat.answer = message, Future()
        seat.answer.set_running_or_notify_cancel()  # asyncio would cancel it with its waiter.
        message.seats.append(seat)
        message.rows += seat.rows
        if len(message.seats) >= most_calls:
            message.is_full.set()

    def _carry(self, route: _Route, message: _Message) -> None:
        message.is_full.wait(min(route.round_trip_s * _LINGER, _LONGEST_LINGER_S))
        with self._lock:
            message.is_full.set()
            seats, started = list(message.seats), time.monotonic()
        try:
            answers = _share_out(self._ask(message, seats), seats, route.outline) if seats else []
            route.round_trip_s = time.monotonic() - started
        except BaseException as error:
            # Any one caller's rows may be the cause, unless it is the operator who must act.
            is_common = isinstance(error, BatchwellError) and not isinstance(
                error, InputError | PredictorError
            )
            answers = [copy.copy(error) if is_common else GoAlone() for _ in seats]
        for seat, answer in zip(seats, answers, strict=True):
            assert seat.answer
            seat.answer.set_result(answer)  # asyncio would log an exception that nobody read.

    def _ask(self, message: _Message, seats: list[Seat]) -> PartialResult:
        call, batch = seats[0].call, batches.join([seat.call.batch for seat in seats])
        id = dispatch.send(self._app, batch, call.model, call.params, True, queue=call.queue)
        try:
            with self._lock:
                message.id = id
                left = [seat.time_left for seat in message.seats]
            timeout = None if None in left else max(filter(None, left), default=0)
            return outputs_of(Wait(self._app, Watch(self._app, id, is_known=True), timeout).block())
        finally:
            self._app.backend.discard(id)


def _is_plain(call: Call) -> bool:
    return not call.partial and isinstance(call.batch, list | tuple | dict | np.ndarray)


def _key(call: Call) -> Hashable:
    """Equal for calls that may share. None for one that may not, or that `dispatch` will refuse."""
    if not _is_plain(call) or not 0 < batches.count(call.batch) <= _MOST_ROWS:
        return None
    if batches.array_bytes(call.batch) <= INLINE_BYTES:
        with suppress(InputError, TypeError):
            params = wire.dumps(dispatch.checked(call.params))
            hash(key := (call.model, params, call.queue, batches.form(call.batch)))
            return key
    return None


def _outline(outputs: Batch) -> object:
    """Joining outputs whose shapes differ makes a list of what would have been an array."""
    if isinstance(outputs, dict):
        return tuple((name, type(column)) for name, column in outputs.items())
    return type(outputs)


def _share_out(result: PartialResult, seats: list[Seat], outline: object) -> list[Any]:
    """Each caller's outputs, or its error."""
    answers: list[Any] = []
    start = 0
    for seat in seats:
        rows = range(start, start := start + seat.rows)
        if failed := [row for row in rows if row in result.errors]:
            error, row = result.errors[failed[0]], failed[0]
            own = str(error).replace(f" on row {row}:", f" on row {row - rows.start}:", 1)
            answers.append(type(error)(own))
        elif _outline(result.outputs) != outline:
            answers.append(GoAlone())
        else:
            answers.append(batches.take(result.outputs, np.searchsorted(result.rows, rows)))
    return answers
