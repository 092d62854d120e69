"""Makes a file or a batch so that no error leaves it behind.

OpenAI's clients send a request again after a 408, 409, 429 or 5xx, and would then have two.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self, TypeVar

from batchwell.errors import StorageError
from client.gateway.batch_service import as_refusals
from client.gateway.gateway import RequestContext

T = TypeVar("T")

# Less than a gateway that is stopping allows for its last replies.
_UNDO_S = 2.5


class Creation:
    """Its steps share one thread, so `undo` comes after a step that a deadline left running."""

    def __init__(self, context: RequestContext, undo: Callable[[], object]) -> None:
        self._context, self._undo = context, undo
        self._thread = ThreadPoolExecutor(1)
        self._commit: Future[Any] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        undoing = self._thread.submit(self._is_undone) if error else None
        self._thread.shutdown(wait=False)
        if undoing:
            self._context.may_retry = self._commit is None
            await asyncio.wait([asyncio.wrap_future(undoing)], timeout=_UNDO_S)
            self._context.may_retry |= undoing.done() and undoing.result()

    async def step(self, work: Callable[..., T], *arguments: Any) -> T:
        return await _result(self._thread.submit(work, *arguments))

    async def commit(self, work: Callable[..., T], *arguments: Any) -> T:
        """The step from which callers can see what is made."""
        self._commit = self._thread.submit(work, *arguments)
        return await _result(self._commit)

    def _is_undone(self) -> bool:
        with suppress(StorageError):
            self._undo()
            # A write that got no answer may yet land, after the undo.
            return not self._commit or self._commit.cancelled() or not self._commit.exception()
        return False


async def _result(future: Future[T]) -> T:
    with as_refusals():
        return await asyncio.wrap_future(future)
