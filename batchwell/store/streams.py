"""The pieces of a streamed request that its caller has not read yet.

batchwell:stream:<id>    stream    expires after the retention time, and is deleted with its record
    An entry's id is the weight of all the pieces up to it. The last is empty, and marks the end.

The request's record holds that weight as `streamed`, and a digest of those pieces as `digest`. Its
`replayed` rises whenever a later attempt makes some of them again. `streamed:<row>` has both
for one row's pieces, and row -1 is the end. Release 0.1 writes none of those.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from batchwell.data.wire import Buffer
from batchwell.store import records
from batchwell.store.server import Server

END = b""

_MAX_UNREAD_WEIGHT = 256
_ROW, _DIGITS = b"streamed:", 16

_APPEND = f"""
local stream, lease, digest, ttl = key('batchwell:stream:' .. ARGV[1]), ARGV[2], ARGV[3], ARGV[4]
if not get('label') or get('end') or not holds(lease) then return 'unwanted' end
if get('digest') == digest then return 'stored' end
local oldest = redis.call('XRANGE', stream, '-', '+', 'COUNT', 1)[1]
local unread = oldest and get('streamed') - string.match(oldest[1], '^%d+') or 0
if unread >= {_MAX_UNREAD_WEIGHT} then return 'full' end
local first = 6 + 2 * ARGV[5]
for i = first, #ARGV, 2 do redis.call('XADD', stream, ARGV[i], 'piece', ARGV[i + 1]) end
for i = 6, first - 1, 2 do redis.call('HSET', record, ARGV[i], ARGV[i + 1]) end
redis.call('HSET', record, 'streamed', ARGV[#ARGV - 1], 'digest', digest)
redis.call('EXPIRE', stream, ttl)
return 'stored'
"""

_NOTE_REPLAY = """
if get('label') and holds(ARGV[2]) then
    even_if_full()
    redis.call('HINCRBY', record, 'replayed', 1)
end
"""


class Mark(NamedTuple):
    """How far a sequence of pieces has got."""

    weight: int = 0
    digest: bytes = b""


class Streams:
    def __init__(self, server: Server) -> None:
        self._server, self._lua = server, server.lua(records.LUA)

    def stored(self, id: str) -> tuple[int, bytes]:
        """The weight and the digest of what earlier attempts have stored."""
        weight, digest = self._lua("return {get('streamed'), get('digest')}", id)
        return int(weight or 0), digest or b""

    def stored_by_row(self, id: str) -> dict[int, Mark]:
        fields: Any = self._server.hgetall(self._server.key(f"batchwell:record:{id}"))
        return {
            int(name.removeprefix(_ROW)): Mark(int(value[:_DIGITS]), value[_DIGITS:])
            for name, value in fields.items()
            if name.startswith(_ROW)
        }

    def append(
        self,
        id: str,
        lease: str,
        entries: Sequence[tuple[int, Buffer]],
        digest: bytes,
        rows: Mapping[int, Mark],
        ttl: int,
    ) -> Literal["stored", "full", "unwanted"]:
        flat = [part for entry in entries for part in entry]
        marks = [
            part
            for row, mark in rows.items()
            for part in (b"%s%d" % (_ROW, row), b"%0*d%s" % (_DIGITS, *mark))
        ]
        return self._lua(_APPEND, id, lease, digest, ttl, len(rows), *marks, *flat).decode()

    def note_replay(self, id: str, lease: str) -> None:
        self._lua(_NOTE_REPLAY, id, lease)

    def replayed(self, id: str) -> int:
        return int(self._lua("return get('replayed')", id) or 0)

    def read(self, id: str, after: int, seconds: float) -> list[tuple[int, bytes]]:
        """Waits for pieces after a weight, and frees those up to it."""
        key = self._key(id)
        self._server.xtrim(key, minid=after + 1, approximate=False)
        found: Any = self._server.xread({key: after}, block=int(seconds * 1000))
        entries = found[0][1] if found else []
        return [(int(id.partition(b"-")[0]), fields[b"piece"]) for id, fields in entries]

    def _key(self, id: str) -> str:
        return self._server.key(f"batchwell:stream:{id}")
