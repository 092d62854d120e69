"""One delivery of a request, chunk or gather: whether it still counts, running it, and its end."""

import time
from collections.abc import Container
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from batchwell.celery_ext.app import App
from batchwell.data import wire
from batchwell.data.wire import Parcel
from batchwell.data.work import WorkKind
from batchwell.errors import BatchwellError, LostError, WireError
from batchwell.results.handle import overdue
from batchwell.results.waiter import Deadline, poll
from batchwell.store import pins
from batchwell.store.queues import ID_HEADER, LABEL_HEADER, SENT_HEADER
from batchwell.store.records import Order, Record, Stale
from batchwell.store.streams import END
from batchwell.submit import admission
from batchwell.timings import Timings
from worker_config.intake.sink import StreamSink
from worker_config.runner import Outputs, Requeue, Work

if TYPE_CHECKING:
    from worker_config.intake.fetchers import Fetchers
    from worker_config.node.host import Host

MAX_LAPSES = 5

_REQUEUE_AFTER_S, _NEXT_REPORTS_S = 0.2, 3.0
_FRESH_S = 0.05


class Attempt:
    def __init__(
        self,
        app: App,
        host: "Host | None",
        fetchers: "Fetchers | None",
        request: Any,
        revoked: Container[str],
    ) -> None:
        """`request` is Celery's for the message, and `revoked` is Celery's set of revoked ids."""
        self._app, self._store, self._host = app, app.store, host
        self._fetchers, self._request, self._revoked = fetchers, request, revoked
        headers, self._properties = request.headers or {}, request.properties or {}
        self.id: str = headers.get(ID_HEADER, request.id)
        self.label: str | None = headers.get(LABEL_HEADER)
        """None for a task that plain Celery sent by name, which has no record."""
        self._sent: str | None = headers.get(SENT_HEADER)
        self.lease: str = self._properties.get("lease", "")
        self.tag: str = self._properties.get("delivery_tag", "")
        self._began: float | None = None

    @property
    def is_redelivered(self) -> bool:
        return bool(self._properties.get("lapses"))

    def record(self) -> Record:
        # The first time, it has as a rule come with the message.
        taken_at, fields = self._properties.pop("record", None) or (0.0, None)
        is_fresh = fields and self._store.now() - taken_at < _FRESH_S
        record = (is_fresh and Record.of(fields)) or self._store.records.get(self.id)
        if record is None:
            raise LostError(f"{self.id} was forgotten, or is gone from Redis.")
        is_being_planned = record.order.replaces == self.label and not record.is_sent
        if record.order.label != self.label and not is_being_planned:
            raise Stale
        return record

    def check(self, record: Record | None = None) -> None:
        """Raise the reason for which the work should not go on, if there is one."""
        # A chunk looks for its job's id too. While a task with that id is running, such as the one
        # that routes the job, Celery only notes a revoke and does not tell the backend.
        if self._request.id in self._revoked or self.id in self._revoked:
            self._app.backend.cancel(self.id)
            record = None
        record = record or self.record()
        if record.order.time_limit_s and self._began and not record.began:
            self._store.records.begin(self.id, self._store.now() - (time.monotonic() - self._began))
            record = self.record()
        if error := record.error or overdue(record, self._store.now()):
            raise error
        if self._properties.get("lapses", 0) >= MAX_LAPSES:
            raise LostError(
                f"{MAX_LAPSES} workers in turn died or froze while they held this work. "
                "Check their logs, and whether their hosts ran out of memory."
            )

    def run(
        self, order: Order, first_row: int, rows: Parcel, params: Any
    ) -> tuple[Outputs, Timings]:
        host = self._host
        assert host and self._fetchers and order.model
        host.admit(order.kind)
        admission.require_size(host.settings, rows=rows.rows, size=rows.size)
        if len(rows.parts) != 1:
            raise WireError("A message is damaged: its rows are not in one part.")
        owner = (order.owner or pins.of_job(self.id)) if order.chunks else None
        versions = host.versions[order.model]
        pin = (
            self._store.pins.settle(owner, order.model, versions.current.status.revision)
            if owner
            else None
        )
        if (runner := versions.choose(pin)) is None:
            self._leave_to_others(order.model, pin.revision if pin else "")
        sink = None
        if order.kind is WorkKind.STREAM:
            sink = StreamSink(
                self._store.streams, self.id, self.lease, host, order.model, self.check
            )
        work = Work(
            order.kind,
            rows.rows,
            first_row,
            wire.dumps(params),
            self._store.payloads.read(rows.parts[0]),
            order.partial,
            self._by_own_clock(order.deadline),
            self.check,
            self._begin,
            owner,
            pin,
            sink,
            self._by_own_clock(self._sent),
            partial(self._fetchers.stop_counting, self.lease),
        )
        outputs = host.run(runner, work)
        if order.time_limit_s:
            self.check()
        if sink:
            sink.put([END])
        return outputs, self._timings(host, work, outputs)

    def _begin(self) -> None:
        self._began = self._began or time.monotonic()

    def _timings(self, host: "Host", work: Work, outputs: Outputs) -> Timings:
        now = time.monotonic()
        started = outputs.started or now
        sent = min(work.sent or started, started)  # The clocks are matched only so closely.
        own = Timings(
            arrived=float(self._sent or self._store.now() - (now - sent)),
            queued_s=started - sent,
            model_s=outputs.model_s,
            total_s=now - sent,
            workers=[host.name],
            devices=[host.device.label],
        )
        return Timings.of_parts(outputs.steps, own.arrived, own.total_s) if outputs.steps else own

    def _by_own_clock(self, moment: float | str | None) -> float | None:
        """A moment by Redis's clock, as messages give it, by `time.monotonic`."""
        return None if moment is None else time.monotonic() + float(moment) - self._store.now()

    def _leave_to_others(self, model: str, revision: str) -> NoReturn:
        """Requeue a chunk that is pinned to a revision which this worker lacks."""

        def another_may_have_it() -> bool | None:
            served = [w.models[model] for w in self._store.registry.read()[1] if model in w.models]
            return (
                any(s.revision in (None, revision) or revision in s.older for s in served) or None
            )

        lost = LostError(
            f"The job began with revision {revision} of {model!r}, which no worker holds any more. "
            "Send it again. `batchwell reload` keeps a version for its jobs, and a restart cannot."
        )
        time.sleep(_REQUEUE_AFTER_S)  # Or this worker would take it again at once, and spin.
        # A worker that has just switched to that revision may not have reported it yet.
        poll(another_may_have_it, Deadline(_NEXT_REPORTS_S), lambda: lost)
        raise Requeue

    def finish(self, outputs: Parcel, timings: Timings) -> None:
        """As `succeed`, for a request. As a rule this stores its result too, ahead of Celery."""
        assert self._fetchers
        if self._app.backend.finish(self._request, outputs, self.lease, timings):
            self._fetchers.forget(self.lease)
        else:
            self.succeed(timings)

    def succeed(self, timings: Timings | None) -> None:
        """Raises if the work has ended in another way already."""
        if error := self._end(None, timings):
            raise error

    def fail(self, error: BatchwellError) -> BatchwellError:
        """The error to store: the first that the work met."""
        request = self._request
        try:
            standing = self._end(error)
        except Stale:
            is_awaited = not self.label or request.chain or request.errbacks or self._in_users_chord
            if is_awaited and self._store.records.get(self.id) is None:
                return error
            raise
        if standing is None and self._app.backend.replay(request):
            raise Stale  # Another delivery has succeeded meanwhile.
        return standing or error

    @property
    def _in_users_chord(self) -> bool:
        return bool(self._request.chord) and self._request.id == self.id

    def _end(
        self, error: BatchwellError | None, timings: Timings | None = None
    ) -> BatchwellError | None:
        standing = self._store.records.end(
            self.id, error, self._app.backend.expires, self.lease, timings
        )
        self._request.has_ended_its_record = True
        return standing

    def resume_if_stored(self, record: Record) -> None:
        """If a worker stored the outcome and died before it told the user's chord, tell it now."""
        if record.has_ended and not record.error and self._app.backend.replay(self._request):
            raise Stale
