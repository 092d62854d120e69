"""Encoded batches that are too large for a message.

batchwell:payload:<name>    hash    piece number -> up to 1 MiB of bytes
    Expires after the retention time. An input is deleted once its outcome is stored, and an
    output when its result is forgotten.
"""

from collections.abc import Iterable
from typing import Any
from uuid import uuid4

from redis import Redis

from batchwell import batches, wire
from batchwell.errors import LostError
from batchwell.wire import Buffer, Parcel, Reference

INLINE_BYTES = 64 * 1024

# Redis serves one command at a time, so small pieces let other clients in between.
_PIECE_BYTES = 1024 * 1024
_PIECES_PER_TRIP = 8


class Payloads:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    def put(self, data: Buffer, ttl: int, name: str | None = None) -> Reference:
        reference = Reference(name or uuid4().hex, len(data))
        key, view = _key(reference.name), memoryview(data)
        for numbers in _trips(reference):
            pipe = self._redis.pipeline(transaction=False)
            for number in numbers:
                start = number * _PIECE_BYTES
                pipe.hset(key, str(number), view[start : start + _PIECE_BYTES])
            pipe.expire(key, ttl)
            pipe.execute()
        return reference

    def wrap(self, data: Buffer, rows: int, ttl: int) -> Parcel:
        """An encoded batch, ready for a message: inline if it is small."""
        return Parcel(rows, [bytes(data) if len(data) <= INLINE_BYTES else self.put(data, ttl)])

    def read(self, parcel: Parcel) -> list[bytes]:
        """The encoded batch in a parcel of one part, in pieces."""
        (part,) = parcel.parts
        return self._pieces(part)

    def _pieces(self, part: bytes | Reference) -> list[bytes]:
        if isinstance(part, bytes):
            return [part]
        pieces: list[bytes] = []
        for numbers in _trips(part):
            found: Any = self._redis.hmget(_key(part.name), [str(number) for number in numbers])
            if None in found:
                raise LostError(
                    "Rows that were stored in Redis are gone: they were forgotten, evicted, or "
                    "older than retention_s. Send the batch again."
                )
            pieces += found
        return pieces

    def unwrap(self, value: Any) -> Any:
        """`value` with its parcels opened. A chord hands them over in a list."""
        if isinstance(value, Parcel):
            parts = (bytearray().join(self._pieces(part)) for part in value.parts)
            return batches.join([wire.loads(part) for part in parts])
        if isinstance(value, list) and Parcel in set(map(type, value)):
            return [self.unwrap(item) for item in value]
        return value

    def keep(self, names: Iterable[str], ttl: int) -> None:
        pipe = self._redis.pipeline(transaction=False)
        for name in names:
            pipe.expire(_key(name), ttl)
        pipe.execute()

    def free(self, names: Iterable[str]) -> None:
        if keys := [_key(name) for name in names]:
            self._redis.unlink(*keys)


def names_in(value: Any) -> list[str]:
    """The payloads that `value` refers to, if it is a parcel."""
    parts = value.parts if isinstance(value, Parcel) else []
    return [part.name for part in parts if isinstance(part, Reference)]


def _key(name: str) -> str:
    return f"batchwell:payload:{name}"


def _trips(reference: Reference) -> Iterable[range]:
    pieces = -(-reference.size // _PIECE_BYTES)
    for start in range(0, pieces, _PIECES_PER_TRIP):
        yield range(start, min(start + _PIECES_PER_TRIP, pieces))
