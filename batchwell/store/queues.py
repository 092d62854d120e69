"""Celery's queues, read so that a message is always on a queue or under a lease.

kombu pops a message and then notes that it holds it, so a death in between loses the message. Here
one script does both. A lease that its holder stops renewing lapses, and the message goes back.

<queue>, <queue>\\6\\22<priority>    list    kombu's: messages, and the names of backlogs
batchwell:backlog:<label>    list    a job's chunks. Its name goes to the back of the queue after
                                     each one, so jobs take turns. Expires after the retention time
batchwell:leases             zset    lease -> when it lapses, by Redis's clock
batchwell:leased             hash    lease -> "<list>\\n<message>"
batchwell:ring:<queue>       list    one item, to wake a reader; expires within a minute
batchwell:routed             set     queues that may hold messages with a fallback

A lease is "<label>:<holder><random>". The label names one sending of one batch, and the holder one
run of one worker. Release 0.1 names no holder.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple
from uuid import uuid4

from batchwell.store.server import Server

ID_HEADER = "batchwell_id"
"""The caller's id, which a chunk's message has in no other header."""
LABEL_HEADER = "batchwell_label"
FALLBACK_HEADER = "batchwell_fallback"
"""The queue that a message moves to when the worker that was chosen for it has gone."""
SENT_HEADER = "batchwell_sent"
"""When a message began to wait, by Redis's clock. It is text, for the scripts to find."""

PIECES = "batchwell.pieces."
"""The prefix of the queues for queries. Each query's chunks are all taken before the next's."""

RECORD_FIELDS = ("order", "sent", "done", "end", "began")
"""What a `Record` is made from. They are read as a message is taken, which saves a round trip."""

_SEPARATOR = "\x06\x16"
_PRIORITIES = (0, 3, 6, 9)

LUA = (
    f"""
local leases, leased = key('batchwell:leases'), key('batchwell:leased')
local PIECES = '{PIECES}'
local ID, RECORD_FIELDS = '{ID_HEADER}', {{{", ".join(map(repr, RECORD_FIELDS))}}}
local BACKLOG, LABEL, FALLBACK = 'batchwell:backlog:', '{LABEL_HEADER}', '{FALLBACK_HEADER}'
"""
    + r"""
local function is_backlog(item) return string.sub(item, 1, #BACKLOG) == BACKLOG end

local function queue_of(list) return string.match(list, '^[^\6]*') end

local function length_of(queue)
    local lists, length = {}, 0
    for at, suffix in ipairs({'', '\6\0223', '\6\0226', '\6\0229'}) do
        lists[at] = key(queue .. suffix)
    end
    local filled = redis.call('EXISTS', unpack(lists))
    for _, list in ipairs(lists) do
        if filled == 0 then break end
        local own = redis.call('LLEN', list)
        length, filled = length + own, filled - math.min(own, 1)
    end
    return length
end

local function header(message, name)
    local _, at = string.find(message, '"' .. name .. '": "', 1, true)
    return at and string.match(message, '^[^"]*', at + 1)
end

local function wake(list)
    local signal = key('batchwell:ring:' .. queue_of(list))
    if redis.call('LPUSH', signal, 1) == 1 then
        redis.call('EXPIRE', signal, 60)
    else
        redis.call('LPOP', signal)
    end
end

local function put(list, item)
    redis.call('LPUSH', key(list), item)
    if header(item, FALLBACK) then redis.call('SADD', key('batchwell:routed'), queue_of(list)) end
    wake(list)
end

local function hold(lease, list, item, seconds)
    redis.call('HSET', leased, lease, list .. '\n' .. item)
    redis.call('ZADD', leases, now() + seconds, lease)
end

local function release(lease)
    redis.call('ZREM', leases, lease)
    redis.call('HDEL', leased, lease)
end

-- To the front of its queue, as it has waited already.
local function give_back(lease, has_lapsed)
    local held = redis.call('HGET', leased, lease)
    release(lease)
    if not held then return end
    local at = string.find(held, '\n', 1, true)
    local list, item = string.sub(held, 1, at - 1), string.sub(held, at + 1)
    if has_lapsed and string.sub(item, 1, 1) == '{' then
        local _, stop, lapses = string.find(item, '^{"lapses": (%d+), ')
        item = '{"lapses": ' .. ((lapses or 0) + 1) .. ', ' .. string.sub(item, (stop or 1) + 1)
    end
    list = header(item, FALLBACK) or list
    redis.call('RPUSH', key(list), item)
    wake(list)
end
"""
)

_TAKE = """
local wanted, seconds, lists, taken = tonumber(ARGV[1]), ARGV[2], {}, {}

local function lend(list, message)
    -- A call whose reply was lost is repeated. The time keeps its leases apart.
    local moment = string.format('%.6f', now())
    local lease = (header(message, LABEL) or '') .. ':' .. ARGV[3] .. moment .. '.' .. #taken
    hold(lease, list, message, seconds)
    local id = header(message, ID)
    local fields = id and redis.call('HMGET', key('batchwell:record:' .. id), unpack(RECORD_FIELDS))
    table.insert(taken, {lease, message, fields or {}, moment})
end

-- True if the list had anything.
local function take_from(list)
    local is_in_order, was_filled = string.sub(list, 1, #PIECES) == PIECES, false
    repeat
        local count = is_in_order and 1 or wanted - #taken
        local items = redis.call('RPOP', key(list), count) or {}  -- A full Redis allows a delete.
        local is_empty = #items < count
        for _, item in ipairs(items) do
            local message = item
            if is_backlog(item) then
                message = redis.call('RPOP', key(item))
                if redis.call('EXISTS', key(item)) == 1 then
                    redis.call(is_in_order and 'RPUSH' or 'LPUSH', key(list), item)
                    is_empty = false
                end
            end
            if message then lend(list, message) end
            was_filled = true
        end
    until is_empty or #taken == wanted
    return was_filled
end

for i = 4, #ARGV do lists[i - 3] = key(ARGV[i]) end
local filled = redis.call('EXISTS', unpack(lists))
for i = 4, #ARGV do
    if filled == 0 then break end
    if take_from(ARGV[i]) then filled = filled - 1 end
    if #taken == wanted then
        if redis.call('EXISTS', key(ARGV[i])) == 1 then wake(ARGV[i]) end  -- for another worker
        break
    end
end
return taken
"""

_RENEW = """
even_if_full()
local lapses = now() + ARGV[1]
for i = 2, #ARGV do redis.call('ZADD', leases, 'XX', lapses, ARGV[i]) end
"""

_RECLAIM = """
even_if_full()
local lapsed = redis.call('ZRANGEBYSCORE', leases, '-inf', now(), 'LIMIT', 0, 1000)
for _, lease in ipairs(lapsed) do give_back(lease, true) end
"""

_HAND_OVER = """
even_if_full()
for _, lease in ipairs(redis.call('ZRANGE', leases, 0, -1)) do
    if string.find(lease, ':' .. ARGV[1], 1, true) then give_back(lease, true) end
end
"""

_REROUTE = """
even_if_full()
redis.call('SREM', key('batchwell:routed'), ARGV[1])
for i = 2, #ARGV do
    for _ = 1, redis.call('LLEN', key(ARGV[i])) do
        local message = redis.call('RPOP', key(ARGV[i]))
        local fallback = header(message, FALLBACK)
        redis.call('LPUSH', key(fallback or ARGV[i]), message)
        if fallback then wake(fallback) end
    end
end
"""

# To the front, as they have waited already.
_MOVE = """
even_if_full()
for i = 1, #ARGV, 2 do
    while redis.call('LMOVE', key(ARGV[i]), key(ARGV[i + 1]), 'LEFT', 'RIGHT') do
        wake(ARGV[i + 1])
    end
end
"""

_BACKLOGGED = """
local more = 0
for _, item in ipairs(redis.call('LRANGE', key(ARGV[1]), 0, -1)) do
    if is_backlog(item) then more = more + redis.call('LLEN', key(item)) - 1 end
end
return more
"""

_FILLED = """
local filled = {}
for _, queue in ipairs(ARGV) do
    if length_of(queue) > 0 then table.insert(filled, queue) end
end
return filled
"""

_OLDEST = f"""
local oldest = now()
for i = 2, #ARGV do
    -- Only a bulk queue is out of order, as its jobs take turns.
    for _, item in ipairs(redis.call('LRANGE', key(ARGV[i]), ARGV[1] == 'bulk' and 0 or -1, -1)) do
        local message = is_backlog(item) and redis.call('LINDEX', key(item), -1) or item
        oldest = math.min(oldest, tonumber(header(message, '{SENT_HEADER}') or '') or oldest)
    end
end
return string.format('%.3f', now() - oldest)
"""

_MAY_HOLD = """
local label = ARGV[1]
for _, lease in ipairs(redis.call('ZRANGE', leases, 0, -1)) do
    if string.sub(lease, 1, #label) == label then return 1 end
end
local has_backlog = redis.call('EXISTS', key(BACKLOG .. label)) == 1
for i = 2, #ARGV do
    local list = key(ARGV[i])
    if has_backlog and redis.call('LPOS', list, BACKLOG .. label) then return 1 end
    -- Searching the list would be slow, so any message at its front may be, or precede, ours.
    local front = redis.call('LINDEX', list, -1)
    if front and not is_backlog(front) then return 1 end
end
return 0
"""


class Taken(NamedTuple):
    lease: str
    message: bytes
    record: list[bytes | None]
    """The `RECORD_FIELDS` of its record, if it names one."""
    moment: float
    """When they were read, by Redis's clock. A worker that froze receives them much later."""


class Queues:
    def __init__(self, server: Server) -> None:
        self._server, self._lua = server, server.lua(LUA)

    def take(
        self, queues: Sequence[str], most: int, lease_s: float, wait_s: float = 0, holder: str = ""
    ) -> list[Taken]:
        """Priority outranks the order of `queues`.

        With `wait_s`, it first waits that long to be woken, in the same round trip.
        """
        rings = [self._server.key(f"batchwell:ring:{queue}") for queue in queues]
        wait = ("BRPOP", *rings, wait_s) if wait_s else None
        taken = self._lua(_TAKE, most, lease_s, holder + uuid4().hex, *_lists(queues), after=wait)
        return [
            Taken(lease.decode(errors="replace"), message, record, float(moment))
            for lease, message, record, moment in taken
        ]

    def wake(self, queue: str) -> None:
        self._lua("wake(ARGV[1])", queue)

    def renew(self, leases: Iterable[str], lease_s: float) -> None:
        """A lease that has been reclaimed stays lost."""
        self._lua(_RENEW, lease_s, *leases)

    def is_held(self, lease: str) -> bool:
        return bool(self._lua("return redis.call('HEXISTS', leased, ARGV[1])", lease))

    def release(self, lease: str) -> None:
        """The message is done with. Under a lost lease this changes nothing."""
        self._lua("release(ARGV[1])", lease)

    def give_back(self, lease: str) -> None:
        self._lua("even_if_full() give_back(ARGV[1])", lease)

    def reclaim(self) -> None:
        """Give back the messages whose leases have lapsed."""
        self._lua(_RECLAIM)

    def hand_over(self, holder: str) -> None:
        """Give back all that a dead worker held, as if its leases had lapsed."""
        self._lua(_HAND_OVER, holder)

    def reroute(self, live: Iterable[str]) -> None:
        """Move the messages that have a fallback off every queue but these."""
        routed = self._server.key("batchwell:routed")
        found = {queue.decode() for queue in self._server.smembers(routed)}  # type: ignore[union-attr]
        for queue in found - set(live):
            self._lua(_REROUTE, queue, *_lists([queue]))

    def move(self, destinations: Mapping[str, str]) -> None:
        """Empty each of these queues into another."""
        pairs = zip(_lists(list(destinations)), _lists(list(destinations.values())), strict=True)
        if destinations:
            self._lua(_MOVE, *(name for pair in pairs for name in pair))

    def add_to_backlog(self, label: str, messages: Sequence[str], ttl: int) -> None:
        key = self._server.key(_backlog(label))
        self._server.in_one_trip(("LPUSH", key, *messages), ("EXPIRE", key, ttl))

    def drop_backlog(self, label: str) -> None:
        self._server.unlink(self._server.key(_backlog(label)))

    def may_hold(self, label: str, queues: Sequence[str]) -> bool:
        """False only if no message with this label is under a lease or on one of these queues."""
        return bool(self._lua(_MAY_HOLD, label, *_lists(queues)))

    def lengths(self, queues: Iterable[str]) -> dict[str, int]:
        """The items in each queue. A job's backlog is one."""
        queues = list(queues)
        found = self._server.in_one_trip(*(("LLEN", self._server.key(n)) for n in _lists(queues)))
        return {queue: sum(found[at :: len(queues)]) for at, queue in enumerate(queues)}

    def depths(self, queues: Iterable[str], bulk: Iterable[str]) -> dict[str, int]:
        """The messages that wait in each queue. Those in `bulk` may have backlogs."""
        bulk = list(bulk)
        depths = dict.fromkeys([*queues, *bulk], 0)
        depths |= self.lengths(queue.decode() for queue in self._lua(_FILLED, *depths))
        for queue in filter(depths.get, bulk):
            depths[queue] += sum(self._lua(_BACKLOGGED, name) for name in _lists([queue]))
        return depths

    def longest_wait_s(self, queue: str, is_bulk: bool) -> float:
        return float(self._lua(_OLDEST, "bulk" if is_bulk else "", *_lists([queue])))


def _backlog(label: str) -> str:
    return f"batchwell:backlog:{label}"


@lru_cache(1024)
def list_of(queue: str, priority: int | None) -> str:
    """kombu keeps a list for each of four priorities, and rounds the others down."""
    step = max(step for step in _PRIORITIES if step <= max(priority or 0, 0))
    return f"{queue}{_SEPARATOR}{step}" if step else queue


def _lists(queues: Sequence[str]) -> list[str]:
    return [list_of(queue, priority) for priority in _PRIORITIES for queue in queues]
