"""The state that HTTP and gRPC requests share, and each request's own context."""

import asyncio
import logging
import re
import time
import traceback
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NoReturn
from uuid import uuid4

from batchwell import BatchwellError, Client
from batchwell.api.refusals import HUNG_UP, FieldNames, Refusal
from batchwell.celery_ext.app import App
from batchwell.data.usage import SECONDS, Histogram
from batchwell.results.waiter import Deadline
from batchwell.submit import streams
from client.gateway.access import Access
from client.gateway.batch_service import BatchService
from client.gateway.board import Board
from client.gateway.catalog import Catalog, LiveModel
from client.gateway.options import Options

logger = logging.getLogger("batchwell.gateway")

# The bodies in flight may total this many times --max-body-bytes.
_FULL_BODIES = 4
SMALL_BYTES = 2**16
"""A body of this size is never refused for want of room, nor worth a thread."""
_LOOK_EVERY_S = 0.5
STOPPING = "The gateway is stopping. Send the request again."


class Gateway:
    def __init__(
        self,
        options: Options,
        access: Access,
        client: Client,
        app: App,
        batch_service: BatchService | None,
    ) -> None:
        self.options, self.access, self.client, self.app = options, access, client, app
        self.batch_service = batch_service
        self.catalog = Catalog(app.store.registry)
        self.board = Board(app, self.catalog)
        self.in_flight: set[RequestContext] = set()
        self.held_bytes = 0
        self.inflating = asyncio.Lock()
        self.answered: Counter[tuple[str, str, int]] = Counter()
        """Finished requests, by route, model and status."""
        self.durations: dict[str, Histogram] = {}
        """The seconds that successful requests took, by route."""
        self.stopping = asyncio.Event()

    def require_batch_service(self) -> BatchService:
        if self.batch_service is None:
            how = "Start the gateway with `batchwell serve --files FOLDER_OR_URL`."
            raise Refusal(404, f"Files and batches are off. {how}", code="files_off")
        return self.batch_service

    async def watch_workers(self) -> NoReturn:
        """Fail requests whose model has no worker left, before they wait out their deadline."""
        while True:
            await self.catalog.refresh()
            for context in self.in_flight:
                if context.model and self.catalog.is_gone(context.model):
                    context.interrupt(self.catalog.unavailable(context.model))
            await asyncio.sleep(_LOOK_EVERY_S)


class RequestContext:
    """One request: its id, its deadline, its share of the limits, and its line in the log."""

    def __init__(self, gateway: Gateway, route: str, id: str | None) -> None:
        self.gateway, self._route, self._options = gateway, route, gateway.options
        self.id = id if id and re.fullmatch(r"[\w.:-]{1,128}", id, re.ASCII) else uuid4().hex
        self.status, self.model = 200, ""
        self.field_names = FieldNames()
        self.may_retry = True
        """False tells OpenAI's clients not to send the request again, whatever its error."""
        self._began, self._timeout_s = time.monotonic(), gateway.options.timeout_s
        self._timer: asyncio.Timeout | None = None
        self._interruption: Refusal | None = None
        self._held_bytes = 0

    @asynccontextmanager
    async def running(self, is_quiet: bool = False) -> AsyncIterator[None]:
        """Apply the deadline, and turn any error into a `Refusal`. `is_quiet` logs no polls."""
        timer = asyncio.timeout(self._timeout_s)
        try:
            async with timer as self._timer:
                yield
        except asyncio.CancelledError:
            self.status = HUNG_UP
            raise
        except Exception as error:
            refusal = self._timed_out() if timer.expired() else self._explain(error)
            self.status = refusal.status
            if not self.may_retry:
                refusal.headers["x-should-retry"] = "false"
            raise refusal from None
        finally:
            self._timer = None
            self._finish(is_quiet)

    def acquire_slot(self) -> None:
        if len(self.gateway.in_flight) >= (most := self._options.max_concurrency):
            raise Refusal(429, f"{most:,} requests are under way (--max-concurrency). Try again.")
        self.gateway.in_flight.add(self)

    def reserve_bytes(self, size: int) -> None:
        """Count the body, which is now known to have at least `size` bytes, against the limits."""
        if (more := size - self._held_bytes) > 0:
            self.require_room(size)
            self._held_bytes = size
            self.gateway.held_bytes += more

    def require_room(self, size: float) -> None:
        if size > (most := self._options.max_body_bytes):
            raise Refusal(413, f"The body is above {most:,} bytes (--max-body-bytes). Split it.")
        others = self.gateway.held_bytes - self._held_bytes
        if size > SMALL_BYTES and others + size > _FULL_BODIES * most:
            raise Refusal(429, "Too many large requests are under way. Try again.")

    async def find(self, name: str | None) -> LiveModel:
        model = await self.gateway.catalog.find(name)
        self.model = model.name
        return model

    def stream(self, *work: Any) -> AsyncGenerator[tuple[int, Any], None]:
        """As `Client.astream`, under this request's deadline."""
        renew = partial(asyncio.get_running_loop().call_soon_threadsafe, self.renew_deadline)
        return streams.apieces(self.gateway.app, Deadline(None, renew), *work)

    def shorten_deadline(self, timeout_s: float) -> None:
        self._timeout_s = min(self._timeout_s, timeout_s)
        self._end_in(self._began + self._timeout_s - time.monotonic())

    def renew_deadline(self) -> None:
        """A stream's deadline is for its next piece."""
        self._end_in(self._timeout_s)

    def reset_deadline(self) -> None:
        """Go back to the gateway's timeout, once the caller's shorter one has been met."""
        self._timeout_s = self._options.timeout_s
        self.renew_deadline()

    def interrupt(self, refusal: Refusal) -> None:
        """Cancel the request's work from another task, and answer with `refusal`."""
        self._end_in(0)
        self._interruption = self._interruption or refusal

    @property
    def has_hung_up(self) -> bool:
        return self._interruption is not None and self._interruption.status == HUNG_UP

    def _end_in(self, seconds: float) -> None:
        if self._timer and not (self._timer.expired() or self._interruption):
            self._timer.reschedule(asyncio.get_running_loop().time() + seconds)

    def _timed_out(self) -> Refusal:
        return self._interruption or Refusal(504, f"No answer came within {self._timeout_s:g} s.")

    def _explain(self, error: Exception) -> Refusal:
        if not isinstance(error, Refusal | BatchwellError):
            # The exception's message is not logged, as it may quote the caller's data.
            place = "".join(traceback.format_tb(error.__traceback__)).rstrip()
            logger.error("id=%s error=%s\n%s", self.id, type(error).__name__, place)
        return Refusal.of(error, self.field_names)

    def _finish(self, is_quiet: bool) -> None:
        gateway, seconds = self.gateway, time.monotonic() - self._began
        gateway.in_flight.discard(self)
        gateway.held_bytes -= self._held_bytes
        gateway.answered[self._route, self.model, self.status] += 1
        if self.status < 400:
            gateway.durations.setdefault(self._route, Histogram()).add(seconds, SECONDS)
        is_routine = is_quiet and self.status in (200, 503)
        if not is_routine and (self._options.access_log or self.status >= 500):
            line = "id=%s route=%s model=%s status=%d ms=%.1f"
            logger.info(line, self.id, self._route, self.model or "-", self.status, seconds * 1e3)
