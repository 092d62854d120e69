"""What was sent under each id, and how far it has got.

batchwell:record:<id>    hash    expires after the retention time, counted from its last change
    order        JSON    the `Order`
    done         int     rows in finished chunks
    error        JSON    [class name, message] of the first failure; the rest of a job is skipped
    chunk:<n>    JSON    the `Receipt` of chunk n; the first one written stands
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec
from redis import Redis

from batchwell import errors, wire
from batchwell.errors import BatchwellError
from batchwell.wire import Reference

VERSION = 1

_ADD_RECEIPT = """
local key, field, receipt, rows, ttl = KEYS[1], ARGV[1], ARGV[2], ARGV[3], ARGV[4]
if redis.call('EXISTS', key) == 0 or redis.call('HEXISTS', key, 'error') == 1 then return 0 end
if redis.call('HSETNX', key, field, receipt) == 0 then return 0 end
redis.call('HINCRBY', key, 'done', rows)
redis.call('EXPIRE', key, ttl)
return 1
"""

_ADD_ERROR = """
local key, error, receipt = KEYS[1], ARGV[1], ARGV[2]
if redis.call('EXISTS', key) == 0 or redis.call('HEXISTS', key, receipt) == 1 then return 0 end
return redis.call('HSETNX', key, 'error', error)
"""


class Order(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    rows: int
    model: str | None
    """None asks for the default model."""
    queue: str | None = None
    """The queue that the caller pinned."""
    deadline: float | None = None
    """By Redis's clock, which all hosts share."""
    planned: bool = True
    """False if no worker was up to say how the model's batches are split."""
    chunks: int = 0
    """0 for a request."""


class Receipt(msgspec.Struct, frozen=True):
    rows: int
    outputs: Reference


class Record(NamedTuple):
    order: Order
    done: int
    error: BatchwellError | None


@dataclass(frozen=True)
class Progress:
    """How many of a batch's rows have their outputs."""

    done: int
    total: int
    state: Literal["pending", "done", "failed", "cancelled"]


class Records:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._add_receipt = redis.register_script(_ADD_RECEIPT)
        self._add_error = redis.register_script(_ADD_ERROR)

    def open(self, id: str, order: Order, ttl: int) -> None:
        pipe = self._redis.pipeline()
        pipe.hset(_key(id), "order", msgspec.json.encode(order))
        pipe.expire(_key(id), ttl)
        pipe.execute()

    def get(self, id: str) -> Record | None:
        found: Any = self._redis.hmget(_key(id), ["order", "done", "error"])
        order, done, error = found
        if order is None:
            return None
        fields = msgspec.json.decode(order)
        wire.require_version(fields["version"], VERSION, "job record")
        if error is not None:
            kind, message = msgspec.json.decode(error)
            error = errors.by_name(kind)(message)
        return Record(msgspec.convert(fields, Order), int(done or 0), error)

    def add_receipt(self, id: str, chunk: int, receipt: Receipt, ttl: int) -> bool:
        """False if the job has no use for it: the chunk is done already, or the job is over."""
        encoded = msgspec.json.encode(receipt)
        return bool(self._add_receipt([_key(id)], [f"chunk:{chunk}", encoded, receipt.rows, ttl]))

    def receipts(self, id: str, chunks: range) -> list[Receipt | None]:
        fields = [f"chunk:{chunk}" for chunk in chunks]
        found: Any = self._redis.hmget(_key(id), fields) if fields else []
        return [raw and msgspec.json.decode(raw, type=Receipt) for raw in found]

    def add_error(self, id: str, error: BatchwellError, unless_done: int | None = None) -> bool:
        """The first error stands. One from a second run of a chunk that is done does not count."""
        encoded = msgspec.json.encode([type(error).__name__, str(error)])
        return bool(self._add_error([_key(id)], [encoded, f"chunk:{unless_done}"]))

    def delete(self, id: str) -> None:
        self._redis.unlink(_key(id))


def _key(id: str) -> str:
    return f"batchwell:record:{id}"
