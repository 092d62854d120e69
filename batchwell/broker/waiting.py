"""Waits for the outcome under an id, blocking or in asyncio, and notices if none can come."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import Any

from celery import states

from batchwell.broker.app import App
from batchwell.broker.watch import Watch
from batchwell.errors import RedisUnavailableError, ResultTimeoutError

Meta = dict[str, Any]
"""Celery's record of an outcome: its "status", its "result" and more."""

_LOOK_AGAIN_S = 1.0
OUTAGE_S = 120.0


class Wait:
    def __init__(self, app: App, watch: Watch, timeout: float | None) -> None:
        self._app, self._link, self._watch, self._timeout = app, app.link, watch, timeout
        self._key = app.backend.get_key_for_task(watch.id)
        self._reached = time.monotonic()
        self._ends = self._reached + (math.inf if timeout is None else timeout)
        self._bell: futures.Future[None] = futures.Future()
        self._has_looked = self._has_state = False

    def block(self, on_interval: Callable[[], None] | None = None) -> Meta:
        try:
            while (meta := self._look()) is None:
                futures.wait([self._bell], self._pause())
                if on_interval:
                    with suppress(RedisUnavailableError):
                        on_interval()
            return meta
        finally:
            self._link.bells.unwatch(self._key, self._bell)

    async def in_asyncio(self) -> Meta:
        try:
            while (meta := await asyncio.to_thread(self._look)) is None:
                await asyncio.wait([asyncio.wrap_future(self._bell)], timeout=self._pause())
            return meta
        finally:
            self._link.bells.unwatch(self._key, self._bell)

    def _pause(self) -> float:
        return max(0.0, min(_LOOK_AGAIN_S, self._ends - time.monotonic()))

    def _look(self) -> Meta | None:
        """The outcome, if there is one yet. A Redis that has answered before may be back soon."""
        now = time.monotonic()
        try:
            with self._link.reaching():
                meta = self._outcome(is_late=self._has_looked or now >= self._ends)
                if meta is None and now >= self._ends:
                    raise ResultTimeoutError(
                        f"No result for {self._watch.id} after {self._timeout:.3g} s. "
                        + self._watch.waiting_for()
                    )
        except RedisUnavailableError:
            gives_up = self._reached + OUTAGE_S if self._timeout is None else self._ends
            if now >= gives_up or not self._link.has_answered:
                raise
            return None
        self._reached, self._has_looked = now, True
        return meta

    def _outcome(self, is_late: bool) -> Meta | None:
        self._link.bells.unwatch(self._key, self._bell)
        self._bell = futures.Future()
        stored = self._link.bells.watch(self._key, self._bell, again=self._has_state)
        meta = self._app.backend.decode(stored)
        if meta is not None and meta["status"] in states.READY_STATES:
            return self._app.backend.meta_from_decoded(meta)
        self._has_state = meta is not None
        return self._watch.failure() if is_late else None
