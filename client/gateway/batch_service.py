"""What a gateway with `--files` keeps: the store, threads for it, and a child to run batches."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Self, TypeVar

from batchwell.api.refusals import Refusal
from batchwell.batch_api import cleanup
from batchwell.batch_api.overview import Overview
from batchwell.batch_api.space import FullError
from batchwell.batch_api.store import BatchStore
from batchwell.errors import BatchwellError, ConfigError, InputError, StorageError
from batchwell.storage import places
from batchwell.storage.places import Place
from batchwell.system.threads import Periodic
from client.gateway.batch_runner import BatchRunner, logger

T = TypeVar("T")

_THREADS = 32
_CLEAN_EVERY_S, _SURVEY_S = 600, 1


class BatchService:
    def __init__(self, location: str, max_bytes: int) -> None:
        if "\n" in location:
            raise ConfigError("--files may not have a line break in it.")
        try:
            self.store = BatchStore(Place.at(location), max_bytes)
            self.store.prepare()
        except (InputError, StorageError) as error:
            raise ConfigError(f"--files {places.shown(location)} cannot be used. {error}") from None
        self.runner = BatchRunner(places.absolute(location))
        # Its own, so that a store that hangs holds up no other route.
        self.threads = ThreadPoolExecutor(_THREADS)
        self._cleaner = Periodic("clean up the store of files", self._clean)
        self._overview: Overview | None = None
        self._surveying: asyncio.Task[None] | None = None

    def __enter__(self) -> Self:
        self.runner.start()
        self._cleaner.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleaner.stop()
        self.threads.shutdown(wait=False, cancel_futures=True)
        self.runner.stop()

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        with as_refusals():
            return await asyncio.wrap_future(self.threads.submit(work, *arguments))

    async def overview(self) -> Overview | None:
        """None if the store fails. A store that is slow gives the figures that came before."""
        if self._surveying is None or self._surveying.done():
            self._surveying = asyncio.create_task(self._survey())
        await asyncio.wait([self._surveying], timeout=_SURVEY_S)
        return self._overview

    async def _survey(self) -> None:
        try:
            self._overview = await self.run(Overview.of, self.store)
        except Refusal:
            self._overview = None

    def _clean(self) -> None:
        try:
            cleanup.clean(self.store)
        except BatchwellError as error:  # `Periodic` would try again every second.
            logger.error("Cannot %s: %s", self._cleaner.name, error)
        time.sleep(_CLEAN_EVERY_S)


@contextmanager
def as_refusals() -> Iterator[None]:
    try:
        yield
    except FullError as error:
        raise Refusal(413, str(error), code="store_full") from None
    except StorageError as error:
        raise Refusal(503, str(error), code="store_unavailable") from None
