"""Finds the batches that have not ended, and makes attempts at them, each on a thread."""

import logging
import threading
import time
from collections import Counter
from contextlib import suppress

from batchwell.batch_api import progress
from batchwell.batch_api.attempt import MAY_PASS, Attempt
from batchwell.batch_api.records import BatchRecord
from batchwell.batch_api.store import BatchStore
from batchwell.celery_ext.app import App
from batchwell.errors import RedisUnavailableError, WireError

logger = logging.getLogger("batchwell")

AT_ONCE = 8
"""The most batches of one model that run here. Others wait, so that Redis holds few windows."""

_CHORES = None
"""In place of a model: the attempts that only validate, report or end a batch."""
_LOOK_EVERY_S, _IDLE_LOOK_EVERY_S = 0.5, 5.0
_REST_S, _REST_AFTER_BUG_S = 1.0, 30.0
_LOOKING_SHARE = 0.1


class Runner:
    def __init__(self, app: App, store: BatchStore) -> None:
        self._app, self._store, self._batches = app, store, store.batches
        self._woken = threading.Event()
        self._under_way: dict[str, str | None] = {}
        """The model of each batch that has an attempt."""
        self._resting: dict[str, float] = {}
        self._causes: dict[str, str] = {}
        """What each batch last waited for, so that it is logged once."""

    def wake(self) -> None:
        self._woken.set()

    def step(self) -> None:
        """Look at the store, oldest batch first, and wait until it is time to look again."""
        self._woken.clear()
        began, ids = time.monotonic(), self._batches.running_ids()
        for id in self._resting.keys() - ids:
            self._resting.pop(id, None)
            self._causes.pop(id, None)
        for id in ids:
            if id not in self._under_way and self._resting.get(id, 0) <= time.monotonic():
                with suppress(WireError, RedisUnavailableError):  # A later release may read it.
                    if batch := self._batches.get_running(id):
                        self._consider(batch)
        least_s = (time.monotonic() - began) / _LOOKING_SHARE
        self._woken.wait(max(_LOOK_EVERY_S if ids else _IDLE_LOOK_EVERY_S, least_s))

    def _consider(self, batch: BatchRecord) -> None:
        busy = Counter(list(self._under_way.values()))
        is_runnable = batch.in_progress_at is not None and not progress.halt_of(batch)
        if is_runnable and busy[batch.model] < AT_ONCE:
            self._start(batch, batch.model)
        elif busy[_CHORES] < AT_ONCE and not (is_runnable and self._is_listed(batch)):
            self._start(batch, _CHORES)

    def _is_listed(self, batch: BatchRecord) -> bool:
        """Whether `batchwell jobs` has it, and nobody has cancelled it there."""
        report = self._app.store.reports.get(batch.id)
        return report is not None and not report.has_ended

    def _start(self, batch: BatchRecord, model: str | None) -> None:
        self._under_way[batch.id] = model
        threading.Thread(target=self._attempt, args=(batch, model), daemon=True).start()

    def _attempt(self, batch: BatchRecord, model: str | None) -> None:
        rest_s = _REST_S
        try:
            attempt = Attempt(self._app, self._store, batch)
            rest_s = 0 if attempt.make(may_run=model is not _CHORES) else _REST_S
        except MAY_PASS as error:
            if self._causes.get(batch.id) != (cause := str(error)):
                logger.warning("%s waits: %s", batch.id, cause)
            self._causes[batch.id] = cause
        except Exception:
            logger.exception("%s cannot go on.", batch.id)
            rest_s = _REST_AFTER_BUG_S
        self._resting[batch.id] = time.monotonic() + rest_s
        del self._under_way[batch.id]
        self.wake()
