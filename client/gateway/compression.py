"""Inflates a gzip or deflate body within the limits, without holding up other requests."""

import asyncio
import zlib
from collections.abc import Iterator

from batchwell.api.refusals import Refusal, wrong
from client.gateway.gateway import RequestContext

_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_GREATEST_RATIO = 1032
# A step takes about a millisecond.
_STEP_IN, _STEP_OUT = 2**16, 2**18


def is_compressed(data: bytes) -> bool:
    """For a gRPC message. None of the protocol's requests can start as gzip or zlib data does."""
    return data.startswith(_GZIP_MAGIC) or (len(data) > 1 and data[0] % 16 == zlib.DEFLATED)


async def inflate(data: bytes | bytearray, context: RequestContext, field: str) -> bytearray:
    _reserve_declared_size(data, context)
    body = bytearray()
    try:
        for step, block in enumerate(_blocks(data)):
            context.reserve_bytes(len(body) + len(block))
            body += block
            if step or len(block) == _STEP_OUT:
                # Large bodies take turns, so the loop runs one step between its other work.
                async with context.gateway.inflating:
                    await asyncio.sleep(0)
    except zlib.error:
        raise wrong(field, "the body is not whole gzip or deflate.") from None
    return body


def _reserve_declared_size(data: bytes | bytearray, context: RequestContext) -> None:
    """gzip ends with the size of its last member, so a body can be refused before any work."""
    size = int.from_bytes(data[-4:], "little")
    if not data.startswith(_GZIP_MAGIC) or size > _GREATEST_RATIO * len(data):
        return
    if size > (most := context.gateway.options.max_body_bytes):
        raise Refusal(
            413,
            f"The body is above {most:,} bytes (--max-body-bytes), as its gzip trailer says "
            f"{size:,}. Split it. If that is not its size, it was cut short.",
        )
    context.reserve_bytes(size)


def _blocks(data: bytes | bytearray) -> Iterator[bytes]:
    member = zlib.decompressobj(_GZIP_OR_ZLIB)
    for start in range(0, len(data), _STEP_IN):
        rest = data[start : start + _STEP_IN]
        while rest:
            if member.eof:
                member = zlib.decompressobj(_GZIP_OR_ZLIB)
            yield member.decompress(rest, _STEP_OUT)
            rest = member.unused_data if member.eof else member.unconsumed_tail
    if not member.eof:
        raise zlib.error
