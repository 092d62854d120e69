"""Reads an HTTP request's body, within the limit, and decodes its JSON."""

import asyncio
import json
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request

from client.gateway.gateway import Visit
from client.gateway.refusals import HUNG_UP, Refusal, wrong

T = TypeVar("T")

_SMALL_BYTES = 2**16
_STEP_BYTES = 2**20
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


async def read(request: Request, visit: Visit) -> bytearray:
    length = int(request.headers.get("content-length", 0))
    visit.require_size(length)
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise wrong("Content-Encoding", "it may be gzip or deflate.", 415)
    inflater = None if encoding == "identity" else _Inflater()
    body, received = bytearray(), 0
    try:
        async for data in request.stream():
            visit.require_size(received := received + len(data))
            for piece in inflater.pieces(data) if inflater else [data]:
                visit.hold(len(piece))
                body += piece
        if inflater:
            inflater.finish()
    except ClientDisconnect:
        raise Refusal(HUNG_UP, "The caller hung up.") from None
    except zlib.error:
        raise wrong("Content-Encoding", f"the body is not whole {encoding}.") from None
    return body


class _Inflater:
    """In steps, so that a small body which swells is stopped at the limit."""

    def __init__(self) -> None:
        self._member = zlib.decompressobj(_GZIP_OR_ZLIB)

    def pieces(self, data: bytes) -> Iterator[bytes]:
        while data:
            if self._member.eof:
                self._member = zlib.decompressobj(_GZIP_OR_ZLIB)
            yield self._member.decompress(data, _STEP_BYTES)
            data = self._member.unused_data if self._member.eof else self._member.unconsumed_tail

    def finish(self) -> None:
        if not self._member.eof:
            raise zlib.error


def decode(data: bytes | bytearray, kind: type[T]) -> T:
    """Whatever the Content-Type, which curl sets wrongly unless it is told."""
    try:
        # A file that Windows has saved may have a byte-order mark, or be UTF-16.
        encoding = json.detect_encoding(data)
        return msgspec.json.decode(
            data if encoding == "utf-8" else data.decode(encoding), type=kind
        )
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        named = re.findall(r"(?:required|unknown) field `(.*)`", problem)
        field = ".".join(filter(None, [place.strip(".`"), *named]))
        raise wrong(field or "body", f"{problem}.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise wrong("body", f"it is not valid JSON: {error}.") from None
    except RecursionError:
        raise wrong("body", "it is nested too deeply.") from None


async def off_the_loop(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Unless it is on so few bytes that a thread would cost more."""
    return work(*arguments) if size <= _SMALL_BYTES else await asyncio.to_thread(work, *arguments)
