"""Reads an HTTP request's body, within the limit, and decodes its JSON."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from batchwell.api.refusals import HUNG_UP, Refusal, wrong
from client.gateway import compression
from client.gateway.gateway import SMALL_BYTES, RequestContext

T = TypeVar("T")


async def read(request: Request, context: RequestContext) -> bytearray:
    context.require_room(declared_bytes(request))
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise wrong("Content-Encoding", "it may be gzip or deflate.", 415)
    body = bytearray()
    async for data in pieces(request):
        context.reserve_bytes(len(body) + len(data))
        body += data
    if encoding == "identity":
        return body
    return await compression.inflate(body, context, "Content-Encoding")


def declared_bytes(request: Request) -> float:
    # The parser has checked that it is a number, but it may have more digits than int takes.
    return float(request.headers.get("content-length", 0))


async def pieces(request: Request) -> AsyncIterator[bytes]:
    try:
        async for data in request.stream():
            yield data
    except ClientDisconnect:
        raise Refusal(HUNG_UP, "The caller hung up.") from None


@asynccontextmanager
async def until_hang_up(request: Request, context: RequestContext) -> AsyncIterator[None]:
    """For once the body has been read."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        context.interrupt(Refusal(HUNG_UP, "The caller hung up."))

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()


async def off_the_loop(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Run `work` on a thread, unless `size` is so few bytes that the thread would cost more."""
    return work(*arguments) if size <= SMALL_BYTES else await asyncio.to_thread(work, *arguments)
