"""What was sent under each id, how far it has got, and how it ended.

batchwell:record:<id>    hash    expires after the retention time, counted from its last change
    order        JSON    the `Order`
    label        text    the order's label again, for scripts; and so is `replaces`
    sent         1       set in the same step as its messages are queued
    began        float   if the order has a time limit: when a model first ran any of its rows
    done         int     rows in finished chunks
    chunk:<n>    JSON    the `Receipt` of chunk n
    end          JSON    null for success, or a `Failure`; the first one written stands
    timings      JSON    the `Timings`, after a success
    spare        JSON    a copy of a job's gather message, for the list named by spare_list
    gatherer     text    the delivery tag of the one gather message that counts
    waiter       text    the channel of a sender that waits, to notify of the key in `result`
    pin:<model>, streamed, streamed:<row>, digest    see `pins` and `streams`
    opened, closed, pace, causes    see `job_figures`
batchwell:jobs           set     the ids of jobs that have not ended; expires with the newest

A worker's write names its lease, and is refused once that is lost.

A job could hang in two ways: its sender dies before it has sent every chunk, or Celery's chord
fails to send the gather. So the record keeps a spare gather message, which is put under a lease at
both moments. The step that should follow releases that lease. If it never comes, the lease lapses,
and the spare is queued and ends the job.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec

from batchwell.config.settings import Terms
from batchwell.data.failures import Failure, RowError
from batchwell.data.formats import Format
from batchwell.data.wire import Parcel, Reference
from batchwell.data.work import WorkKind
from batchwell.errors import BatchwellError
from batchwell.store import job_figures, notifications, queues
from batchwell.store.server import Server
from batchwell.timings import Timings

VERSION = 1

LUA = (
    queues.LUA
    + """
local record, jobs = key('batchwell:record:' .. ARGV[1]), key('batchwell:jobs')

-- The fields that most scripts ask about are read together, and again only after a `set`.
local USUAL = {'label', 'order', 'replaces', 'sent', 'end', 'spare', 'gatherer', 'waiter'}
local known
local function get(field)
    if not known then
        known = {}
        for at, value in ipairs(redis.call('HMGET', record, unpack(USUAL))) do
            known[USUAL[at]] = value
        end
    end
    if known[field] ~= nil then return known[field] end
    return redis.call('HGET', record, field)
end

local function set(...)
    redis.call('HSET', record, ...)
    known = nil
end

local function spare() return get('label') .. ':spare' end
local function hold_spare(seconds) hold(spare(), get('spare_list'), get('spare'), seconds) end

local function queue_spare()
    if not get('spare') or get('gatherer') then return end
    hold_spare(0)
    give_back(spare())
end

-- A lease starts with its message's label. An id may have been sent again since.
local function holds(lease)
    local label = string.match(lease, '^[^:]*')
    local is_current = label == get('label') or (label == get('replaces') and not get('sent'))
    return lease == '' or (is_current and redis.call('ZSCORE', leases, lease))
end
"""
    + job_figures.LUA
)

# A record is replaced only by the worker that plans it, and only until that has queued the work.
_OPEN = """
local order, label, ttl, replaces = ARGV[2], ARGV[3], ARGV[4], ARGV[5]
if get('label') == label then return 'ours' end
local is_unplanned = get('label') == replaces or not get('sent')
if get('label') and (replaces == '' or get('end') or not is_unplanned) then return 'taken' end
local list, message, seconds, is_job = ARGV[6], ARGV[7], tonumber(ARGV[8]), ARGV[9] == '1'
if length_of(ARGV[10]) >= tonumber(ARGV[11]) then return 'crowded' end
local last = get('label') and spare()
local waiter = ARGV[12] ~= '' and {'result', ARGV[12], 'waiter', ARGV[13]} or {}
set('order', order, 'label', label, 'sent', 1, unpack(waiter))
if replaces ~= '' then set('replaces', replaces) end
redis.call('EXPIRE', record, ttl)
if last then release(last) end
if is_job then
    redis.call('HDEL', record, 'sent')
    set('spare_list', list, 'spare', message, 'opened', moment(0))
    hold_spare(seconds)
    redis.call('SADD', jobs, ARGV[1])
    redis.call('EXPIRE', jobs, ttl)
elseif seconds > 0 then
    hold(label .. ':later', list, message, seconds)
else
    put(list, message)
end
if ARGV[14] then redis.pcall('PUBLISH', ARGV[14], ARGV[15]) end
return 'ours'
"""

_COMMIT = """
local label, list, seconds = ARGV[2], ARGV[3], tonumber(ARGV[4])
if get('label') ~= label then return 0 end
if get('sent') then return 1 end
if get('end') or not holds(spare()) then return 0 end
set('sent', 1)
release(spare())
local backlog = BACKLOG .. label
if seconds > 0 then hold(label .. ':later', list, backlog, seconds) else put(list, backlog) end
return 1
"""

_ADD_RECEIPT = """
local lease, field, receipt, rows, all_rows = ARGV[2], ARGV[3], ARGV[4], ARGV[5], ARGV[6]
if get(field) then return get(field) == receipt end
if not get('label') or get('end') or not holds(lease) then return false end
even_if_full()
redis.call('HSET', record, field, receipt)
redis.call('EXPIRE', record, ARGV[7])
local done = redis.call('HINCRBY', record, 'done', rows)
if done == tonumber(all_rows) then hold_spare(ARGV[8]) end
count_chunk(done, rows, ARGV[9], ARGV[10])
return true
"""

_END = (
    notifications.LUA
    + """
local lease, outcome, ttl = ARGV[2], ARGV[3], ARGV[4]
if not get('label') or not holds(lease) then return false end
even_if_full()
if not get('end') then
    set('end', outcome)
    if ARGV[5] then set('timings', ARGV[5]) end
    redis.call('EXPIRE', record, ttl)
    if redis.call('SREM', jobs, ARGV[1]) == 1 then note_end(ARGV[1], get('order'), ttl) end
    give_back(get('label') .. ':later')
    redis.call('UNLINK', key(BACKLOG .. get('label')))
    queue_spare()
    if get('waiter') then add_waiter(get('result'), get('waiter')) end  -- Celery stores it next.
end
return get('end')
"""
)

_FINISH = (
    notifications.LUA
    + """
local lease, timings, result, value, ttl = ARGV[2], ARGV[3], ARGV[4], ARGV[5], ARGV[6]
if get('end') then return get('timings') == timings end  -- This call again, its reply lost.
local is_current = string.match(lease, '^[^:]*') == get('label')
if not is_current or redis.call('ZREM', leases, lease) == 0 then return false end
redis.call('HDEL', leased, lease)
local waiter = get('waiter')
set('end', 'null', 'timings', timings)
redis.call('EXPIRE', record, ttl)
store_and_notify(result, value, ttl, waiter)
if ARGV[7] then redis.call('UNLINK', key('batchwell:payload:' .. ARGV[7])) end
return true
"""
)

_BEGIN = """
if not get('label') then return end
even_if_full()
redis.call('HSETNX', record, 'began', ARGV[2])
"""

_CLAIM_GATHER = """
if get('label') ~= ARGV[2] then return false end
even_if_full()
if not get('gatherer') then set('gatherer', ARGV[3]) end
release(spare())
return get('gatherer') == ARGV[3]
"""

_DELETE = """
local result = ARGV[2] ~= '' and redis.call('GETDEL', ARGV[2])
local order, stream = get('order'), key('batchwell:stream:' .. ARGV[1])
if get('end') and not get('spare') then  -- A request that has ended holds nothing else.
    redis.call('UNLINK', record, stream)
    return {result, order}
end
redis.call('UNLINK', stream)
redis.call('SREM', jobs, ARGV[1])
redis.call('ZREM', ended_jobs, ARGV[1])
if not order then return {result, false} end
release(spare())
-- Let the messages run, so that later steps of a user's chain are told of the loss.
if get('sent') and not get('end') then
    give_back(get('label') .. ':later')
    queue_spare()
end
-- Free the payloads in this script: only the record names them, and the caller may die next.
local function free(name) redis.call('UNLINK', key('batchwell:payload:' .. name)) end
for _, field in ipairs(redis.call('HKEYS', record)) do
    if string.sub(field, 1, 6) == 'chunk:' then free(cjson.decode(get(field)).outputs[1]) end
end
local label = get('label')
for chunk = 0, (cjson.decode(order).chunks or 0) - 1 do free(label .. ':' .. chunk) end
redis.call('UNLINK', key(BACKLOG .. get('label')), record)
return {result, order}
"""


class Order(msgspec.Struct, frozen=True, kw_only=True):
    """What a caller asked for, and where it was sent."""

    version: int = VERSION
    label: str
    """Random, for each sending. It names the payloads, the chord and the leases."""
    kind: WorkKind
    rows: int
    model: str | None
    """None asks for the default model."""
    queue: str | None = None
    """The queue that the caller pinned."""
    sent_to: str = ""
    deadline: float | None = None
    """By Redis's clock, which all hosts share."""
    time_limit_s: float | None = None
    """How long it may take once a model has begun it."""
    partial: bool = False
    planned: bool = True
    """False if no worker was up to say how the model's batches are split."""
    replaces: str | None = None
    """The label under which it was sent before a worker planned it."""
    chunks: int = 0
    """0 for a request."""
    owner: str | None = None
    """For a section: the job of which it is a part, and whose pins it uses."""

    def outputs(
        self, parts: list[bytes | Reference], errors: list[RowError], truncated: list[int]
    ) -> Parcel:
        return (
            Parcel(self.rows, parts, errors, truncated)
            if self.partial
            else Parcel(self.rows, parts)
        )

    def input_name(self, chunk: int) -> str:
        return f"{self.label}:{chunk}"


class Receipt(msgspec.Struct, frozen=True):
    """A finished chunk: where its outputs are, and which of its rows failed."""

    rows: int
    outputs: Reference
    errors: list[RowError] = []
    truncated: list[int] = []
    timings: Timings | None = None


class Record(NamedTuple):
    order: Order
    is_sent: bool
    done: int
    has_ended: bool
    error: BatchwellError | None
    began: float | None

    @classmethod
    def of(cls, fields: Any) -> "Record | None":
        order, sent, done, end, began = fields
        if order is None:
            return None
        outcome = bool(end), _error(end)
        return cls(_ORDER.load(order), bool(sent), int(done or 0), *outcome, began and float(began))


class Deleted(NamedTuple):
    result: bytes | None
    order: Order | None
    """Given only if there was no result."""


class Posting(NamedTuple):
    """What `open` queues: a request's message, or a job's spare gather."""

    list: str
    message: str
    after_s: float


@dataclass(frozen=True)
class Progress:
    """How many of a batch's rows have their outputs."""

    done: int
    total: int
    state: Literal["pending", "done", "failed", "cancelled"]


class Stale(Exception):
    """A message no longer counts: its record is gone, its lease is lost, or it was sent again."""


class Records:
    def __init__(self, server: Server) -> None:
        self._server, self._lua = server, server.lua(LUA)

    def open(
        self,
        id: str,
        order: Order,
        posting: Posting,
        *,
        ttl: int,
        max_waiting: int,
        waiter: notifications.Waiter | None = None,
        event: tuple[str, ...] = (),
    ) -> Literal["ours", "taken", "crowded"]:
        """Write the record, queue a request's message, and publish its event, in one step."""
        record = (id, _encode(order), order.label, ttl, order.replaces or "")
        is_job = int(order.chunks > 0)
        room, told = (order.sent_to, max_waiting), (*(waiter or ("", "")), *event)
        return self._lua(_OPEN, *record, *posting, is_job, *room, *told).decode()

    def commit(self, id: str, order: Order, list: str, after_s: float) -> bool:
        """Queue a job's backlog. False if the job was ended while it was being sent."""
        return bool(self._lua(_COMMIT, id, order.label, list, after_s))

    def get(self, id: str) -> Record | None:
        return Record.of(self._server.hmget(key(self._server, id), queues.RECORD_FIELDS))

    def begin(self, id: str, moment: float) -> None:
        """Only the first call counts."""
        self._lua(_BEGIN, id, moment)

    def exists(self, id: str) -> bool:
        return bool(self._server.exists(key(self._server, id)))

    def timings(self, id: str) -> Timings | None:
        found: Any = self._server.hget(key(self._server, id), "timings")
        return found and _TIMINGS.load(found)

    def add_receipt(
        self, id: str, order: Order, chunk: int, receipt: Receipt, lease: str, terms: Terms
    ) -> bool:
        """False if the job has ended, the lease is lost, or the chunk has another receipt."""
        encoded = (f"chunk:{chunk}", msgspec.json.encode(receipt), receipt.rows, order.rows)
        took_s = receipt.timings.total_s - receipt.timings.queued_s if receipt.timings else 0
        rest = (
            terms.retention_s,
            terms.lease_s,
            took_s,
            job_figures.encoded_causes(receipt.errors),
        )
        return bool(self._lua(_ADD_RECEIPT, id, lease, *encoded, *rest))

    def receipts(self, id: str, chunks: Iterable[int]) -> list[Receipt | None]:
        fields = [f"chunk:{chunk}" for chunk in chunks]
        found: Any = self._server.hmget(key(self._server, id), fields) if fields else []
        return [raw and _RECEIPT.load(raw) for raw in found]

    def end(
        self,
        id: str,
        error: BatchwellError | None,
        ttl: int,
        lease: str = "",
        timings: Timings | None = None,
    ) -> BatchwellError | None:
        """End the work, unless it has ended already. Returns the error that stands, if any."""
        outcome = msgspec.json.encode(error and Failure.of(error))
        standing = self._lua(
            _END, id, lease, outcome, ttl, *([msgspec.json.encode(timings)] if timings else [])
        )
        if standing is None:
            raise Stale
        return _error(standing)

    def finish(
        self,
        id: str,
        lease: str,
        timings: Timings,
        result: tuple[bytes, bytes],
        ttl: int,
        inputs: Iterable[str] = (),
    ) -> bool:
        """End a request well, store its `result` (a key and its value), and release the lease.

        It also frees the payload of its `inputs`, as the message will not be delivered again.
        False, with nothing changed, if it has ended already or the lease is lost.
        """
        encoded = msgspec.json.encode(timings)
        return bool(self._lua(_FINISH, id, lease, encoded, *result, ttl, *inputs))

    def claim_gather(self, id: str, label: str, tag: str) -> bool:
        """True for the first gather message that asks, however often it is delivered."""
        return bool(self._lua(_CLAIM_GATHER, id, label, tag))

    def queue_spare(self, id: str, label: str) -> None:
        self._lua("if get('label') == ARGV[2] then even_if_full() queue_spare() end", id, label)

    def delete(self, id: str, result_key: bytes = b"") -> Deleted:
        """Also deletes a job's payloads, a stream's pieces, and a result on this server."""
        result, order = self._lua(_DELETE, id, result_key)
        return Deleted(result, None if result or not order else _ORDER.load(order))

    def delete_inline(self, id: str, result_key: bytes) -> None:
        """As `delete`, for a request that has succeeded and whose result holds its outputs."""
        self._server.exchange(("UNLINK", key(self._server, id), result_key))


def key(server: Server, id: str) -> str:
    return server.key(f"batchwell:record:{id}")


def spare_lease(order: Order) -> str:
    """The lease on a job's spare gather. The sender renews it until every chunk is queued."""
    return f"{order.label}:spare"


# Release 0.1 tells the kind of work by these flags, so they are both read and written.
_FLAGS = {
    WorkKind.SECTION: "is_section",
    WorkKind.QUERY: "is_query",
    WorkKind.STREAM: "is_stream",
    WorkKind.SIMULATED: "is_simulated",
}


def _encode(order: Order) -> bytes:
    flag = {_FLAGS[order.kind]: True} if order.kind in _FLAGS else {}
    return msgspec.json.encode(msgspec.structs.asdict(order) | flag)


def _with_kind(fields: dict[str, Any]) -> dict[str, Any]:
    usual = WorkKind.JOB if fields.get("chunks") else WorkKind.REQUEST
    return {"kind": next((k for k, flag in _FLAGS.items() if fields.get(flag)), usual)} | fields


_ORDER = Format("job record", VERSION, Order, _with_kind)
_RECEIPT = Format("chunk's receipt", VERSION, Receipt)
_TIMINGS = Format("record of timings", VERSION, Timings)
_FAILURE = Format("stored error", VERSION, Failure)


def _error(end: bytes | None) -> BatchwellError | None:
    failure: Any = end and end != b"null" and _FAILURE.load(end)
    return failure.error() if failure else None
