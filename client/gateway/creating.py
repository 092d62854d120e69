"""Makes a file or a batch so that no error that invites a retry leaves it behind.

OpenAI's clients send a request again after a 408, 409, 429 or 5xx, and would then have two.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self, TypeVar

from batchwell.errors import StorageError
from client.gateway.batch_service import as_refusals
from client.gateway.gateway import RequestContext

T = TypeVar("T")

# Twice this is less than a gateway that is stopping allows for its last replies.
_GRACE_S = 2.0


class Creation:
    """Its steps share one thread, so `undo` comes after a step that a deadline left running."""

    def __init__(self, context: RequestContext, undo: Callable[[], object]) -> None:
        self._context, self._undo = context, undo
        self._thread = ThreadPoolExecutor(1)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        undoing = self._submit(self._try_to_undo) if error else None
        self._thread.shutdown(wait=False)
        if undoing:
            await asyncio.wait([undoing], timeout=_GRACE_S)

    async def step(self, work: Callable[..., T], *arguments: Any) -> T:
        with as_refusals():
            return await self._submit(work, *arguments)

    async def commit(self, work: Callable[..., T], *arguments: Any) -> T:
        """The last step, from which others can see what is made.

        No undo of it is certain: a write that got no answer may yet land, and a driver may have
        taken the batch. So it may run a little past a deadline, and its errors forbid a retry.
        """
        self._context.may_retry = False
        committing = self._submit(work, *arguments)
        try:
            await asyncio.wait([committing])
        except asyncio.CancelledError:
            await asyncio.wait([committing], timeout=_GRACE_S)
            if committing.cancel() or self._context.has_hung_up:
                raise
        with as_refusals():
            return committing.result()

    def _submit(self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._thread.submit(work, *arguments))

    def _try_to_undo(self) -> None:
        with suppress(StorageError):
            self._undo()
