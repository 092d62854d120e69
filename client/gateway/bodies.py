"""Reads an HTTP request's body, within the limit, and decodes its JSON."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from batchwell.api.refusals import HUNG_UP, Refusal, wrong
from client.gateway import compression
from client.gateway.gateway import SMALL_BYTES, RequestContext

T = TypeVar("T")


async def read(request: Request, context: RequestContext) -> bytearray:
    # The parser has checked that it is a number, but it may have more digits than int takes.
    context.require_room(float(request.headers.get("content-length", 0)))
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise wrong("Content-Encoding", "it may be gzip or deflate.", 415)
    body = bytearray()
    try:
        async for data in request.stream():
            context.reserve_bytes(len(body) + len(data))
            body += data
    except ClientDisconnect:
        raise Refusal(HUNG_UP, "The caller hung up.") from None
    if encoding == "identity":
        return body
    return await compression.inflate(body, context, "Content-Encoding")


async def off_the_loop(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Run `work` on a thread, unless `size` is so few bytes that the thread would cost more."""
    return work(*arguments) if size <= SMALL_BYTES else await asyncio.to_thread(work, *arguments)
