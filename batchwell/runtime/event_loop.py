"""The one event loop on which a predictor's coroutines run, from its loading on."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Awaitable, Coroutine, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")


class EventLoop:
    """Its methods block, and are for when the loop is not running: to load, warm up and test."""

    def __init__(self, threads: int) -> None:
        self.loop = asyncio.new_event_loop()
        # asyncio's own pool has about a thread for each core, which would limit `to_thread`.
        self.loop.set_default_executor(ThreadPoolExecutor(threads))
        weakref.finalize(self, self.loop.close)

    def run(self, awaitable: Awaitable[_T]) -> _T:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:  # As in a notebook. A thread can run only one loop.
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(self.run, awaitable).result()
        return self.loop.run_until_complete(awaitable)

    def gather(self, coroutines: Iterable[Coroutine[Any, Any, _T]]) -> list[_T]:
        """The first error is raised as it is, once the others have been stopped."""

        async def together() -> list[_T]:
            tasks = list(map(asyncio.create_task, coroutines))
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

        return self.run(together())

    def iterate(self, items: AsyncGenerator[bytes, None]) -> Generator[bytes, None, None]:
        try:
            while (item := self.run(anext(items, None))) is not None:
                yield item
        finally:
            self.run(items.aclose())
