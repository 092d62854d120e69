"""What a gateway with `--files` keeps: the store, threads for it, and a child to run batches."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Self, TypeVar

from batchwell.api.refusals import Refusal
from batchwell.batch_api.space import FullError
from batchwell.batch_api.store import BatchStore
from batchwell.errors import ConfigError, InputError, StorageError
from batchwell.storage import places
from batchwell.storage.places import Place
from client.gateway.batch_runner import BatchRunner

T = TypeVar("T")

_THREADS = 32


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

    def __enter__(self) -> Self:
        self.runner.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        self.runner.stop()

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        with as_refusals():
            return await asyncio.wrap_future(self.threads.submit(work, *arguments))


@contextmanager
def as_refusals() -> Iterator[None]:
    try:
        yield
    except FullError as error:
        raise Refusal(413, str(error), code="store_full") from None
    except StorageError as error:
        raise Refusal(503, str(error), code="store_unavailable") from None
