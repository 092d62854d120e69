"""Lets calls that one client makes at the same time travel in one request.

A message costs far more than a short row does on a GPU. If a shared request fails as a whole, each
call is retried separately, so one caller's error never reaches another.
"""

import copy
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np

from batchwell.celery_ext.app import App
from batchwell.data import batches, failures, wire
from batchwell.data.batches import Batch
from batchwell.errors import (
    BatchwellError,
    CancelledError,
    RedisUnavailableError,
    ResultTimeoutError,
)
from batchwell.partial import PartialResult
from batchwell.results.handle import Handle
from batchwell.store.notifications import Waiter
from batchwell.store.payloads import INLINE_BYTES
from batchwell.submit import admission, dispatch

_MOST_ROWS, _MOST_PARAMS_BYTES = 16, 2**12
_GROUPS = 256
# A message waits this part of a round trip for more calls, and only while others are under way.
_LINGER, _LONGEST_LINGER_S = 0.15, 0.01
# So that every replica has its next message while the answer to the last is on its way.
_MESSAGES_PER_REPLICA = 3
_SHARED_ERRORS = (CancelledError, RedisUnavailableError)


class Call(NamedTuple):
    batch: Any
    model: str | None
    params: Mapping[str, Any] | None
    queue: str | None
    partial: bool
    timeout: float | None
    is_timed: bool = False

    def send(self, app: App, id: str, waiter: Waiter | None) -> str:
        work = self.batch, self.model, self.params, self.partial
        return dispatch.send(app, *work, task_id=id, queue=self.queue, waiter=waiter)


class SendAlone(Exception):
    """The call must be sent by itself."""


@dataclass
class _Group:
    """What is known of the calls that differ in nothing but their rows."""

    calls: int = 0
    """How many are under way now."""
    outline: object = None
    """The form of the outputs of the last call that was sent alone. Until one is, none shares."""
    varies: bool = False
    """Whether a shared request's outputs have had another form. If so, no more calls share."""
    round_trip_s: float = 0.0
    filling: "_Message | None" = None


@dataclass(eq=False)
class Member:
    """One call in its group. It has an `answer` if it shares a message. It must always `leave`."""

    call: Call
    group: _Group
    rows: int
    """0 if it may not share."""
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
        """Note the form of the outputs of a call that was sent alone, and return them."""
        if self.rows:
            self.group.outline = _outline(outputs)
            self.group.round_trip_s = time.monotonic() - self.since
        return outputs


@dataclass(eq=False)
class _Message:
    members: list[Member] = field(default_factory=list)
    rows: int = 0
    is_full: threading.Event = field(default_factory=threading.Event)
    id: str | None = None


class Sharing:
    def __init__(self, app: App) -> None:
        self._app = app
        self._lock = threading.Lock()
        self._groups: OrderedDict[Hashable, _Group] = OrderedDict()

    def enter(self, call: Call) -> Member:
        """Add a call to its group. This asks nothing of Redis, so an event loop may call it."""
        if (found := _snapshot(call)) is None:
            return Member(call, _Group(calls=1), 0)
        key, call = found
        with self._lock:
            group = self._groups[key] = self._groups.pop(key, _Group())
            if len(self._groups) > _GROUPS:
                self._groups.popitem(last=False)
            member = Member(call, group, batches.count(call.batch))
            if group.outline is not None and not group.varies:
                self._join(member)
            group.calls += 1
        return member

    def outputs(self, member: Member) -> Any:
        """Call it after waiting for the answer. It asks Redis only to explain a timeout."""
        assert member.answer and member.message
        if member.answer.done():
            if isinstance(answer := member.answer.result(), BaseException):
                raise answer
            return answer
        if member.message.id is None:
            raise ResultTimeoutError(f"The call was not sent within {member.call.timeout:.3g} s.")
        raise Handle(self._app.backend, member.message.id).timed_out(member.call.timeout)

    def leave(self, member: Member) -> str | None:
        """The id of a message for which nobody waits any more, for the caller to discard."""
        with self._lock:
            member.group.calls -= 1
            if not (message := member.message) or (member.answer and member.answer.done()):
                return None
            message.members.remove(member)
            return None if message.members else message.id

    def _join(self, member: Member) -> None:
        group, call = member.group, member.call
        replicas, most_rows = self._app.store.view.last_seen.capacity(call.model, call.queue)
        most_calls = (group.calls + 1) // (_MESSAGES_PER_REPLICA * replicas)
        message = group.filling
        if message and message.rows + member.rows > most_rows:
            message.is_full.set()
        if not message or message.is_full.is_set():
            if most_calls < 2 or member.rows >= most_rows:
                return
            message = _Message()
            threading.Thread(target=self._send, args=(group, message), daemon=True).start()
            group.filling = message
        member.message, member.answer = message, Future()
        member.answer.set_running_or_notify_cancel()  # asyncio would cancel it with its waiter.
        message.members.append(member)
        message.rows += member.rows
        if len(message.members) >= most_calls:
            message.is_full.set()

    def _send(self, group: _Group, message: _Message) -> None:
        message.is_full.wait(min(group.round_trip_s * _LINGER, _LONGEST_LINGER_S))
        with self._lock:
            if group.filling is message:
                group.filling = None
            members, started = list(message.members), time.monotonic()
        try:
            answers = _split_result(self._ask(message, members), members, group) if members else []
            group.round_trip_s = time.monotonic() - started
        except _SHARED_ERRORS as error:
            answers = [copy.copy(error) for _ in members]
        except BaseException:  # Any one caller's rows may be the cause.
            answers = [SendAlone() for _ in members]
        for member, answer in zip(members, answers, strict=True):
            assert member.answer
            member.answer.set_result(answer)  # asyncio would log an exception that nobody read.

    def _ask(self, message: _Message, members: list[Member]) -> PartialResult:
        call, batch = members[0].call, batches.join([member.call.batch for member in members])
        handle = Handle(self._app.backend, str(uuid4()))
        with handle.expecting() as waiter:
            call._replace(batch=batch, partial=True).send(self._app, handle.id, waiter)
            return self._await(handle, message, call)

    def _await(self, handle: Handle, message: _Message, call: Call) -> PartialResult:
        def require_a_caller() -> None:
            if not message.members:
                raise SendAlone

        with self._lock:
            message.id, is_ours_to_discard = handle.id, not message.members
        # Each caller applies its own timeout. Those with none give up in an outage, as usual.
        timeout = None if call.timeout is None else math.inf
        try:
            require_a_caller()
            return handle.get(timeout, require_a_caller)
        finally:
            # Or else the last caller to leave discards it.
            if is_ours_to_discard or message.members:
                handle.discard()


def _snapshot(call: Call) -> tuple[Hashable, Call] | None:
    """A key that is equal for calls that may share, and a copy that the caller cannot change.

    None if it may not share, or if `dispatch` will refuse it.
    """
    if (
        call.partial
        or call.is_timed
        or not isinstance(call.batch, list | tuple | dict | np.ndarray)
    ):
        return None
    if call.timeout is not None and not 0 < call.timeout < threading.TIMEOUT_MAX:
        return None
    with suppress(BatchwellError, TypeError):
        batch = batches.as_batch(call.batch)
        if 0 < batches.count(batch) <= _MOST_ROWS and _may_be_small([batch, call.params]):
            rows, params = wire.dumps(batch), wire.dumps(admission.checked_params(call.params))
            if len(rows) <= INLINE_BYTES and len(params) <= _MOST_PARAMS_BYTES:
                call = call._replace(batch=wire.loads(rows), params=wire.loads(params))
                key = (call.model, params, call.queue, batches.form(call.batch), not call.timeout)
                hash(key)
                return key, call
    return None


def _may_be_small(values: list[Any]) -> bool:
    """A quick test of size, as encoding a huge row to measure it would hold up an event loop."""
    room = INLINE_BYTES
    for value in values:
        if isinstance(value, np.ndarray):
            room -= value.nbytes
        elif isinstance(value, str | bytes | list | tuple | dict):
            room -= len(value)
        if room < 0:
            return False
        if isinstance(value, list | tuple | dict):
            values += value.values() if isinstance(value, dict) else value
    return True


def _outline(outputs: Batch) -> object:
    """The outputs' form. None for a list of arrays, which may be arrays that could not join."""
    if isinstance(outputs, np.ndarray):
        return outputs.dtype.kind
    if isinstance(outputs, dict):
        columns = {name: _outline(column) for name, column in outputs.items()}
        return None if None in columns.values() else columns
    is_ragged = isinstance(outputs[0], np.ndarray | np.generic)
    return None if is_ragged else list


def _split_result(result: PartialResult, members: list[Member], group: _Group) -> list[Any]:
    """Each caller's outputs, or its error."""
    answers: list[Any] = []
    group.varies |= bool(len(result.rows)) and _outline(result.outputs) != group.outline
    start = 0
    for member in members:
        rows = range(start, start := start + member.rows)
        if failed := [row for row in rows if row in result.errors]:
            answers.append(failures.renumbered(result.errors[failed[0]], failed[0] - rows.start))
        elif group.varies:
            answers.append(SendAlone())
        else:
            answers.append(batches.take(result.outputs, np.searchsorted(result.rows, rows)))
    return answers
