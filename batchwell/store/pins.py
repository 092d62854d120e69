"""The revision of each model that a job began with. All of its chunks run on that revision.

A pin is the field `pin:<model>` of its owner's hash: the record of a job, or a file job's report.
"""

from typing import NamedTuple

from batchwell.store.server import Server

_SETTLE = """
local owner, field, revision = key('batchwell:' .. ARGV[1]), 'pin:' .. ARGV[2], ARGV[3]
if revision ~= '' and redis.call('EXISTS', owner) == 1 then
    even_if_full()
    redis.call('HSETNX', owner, field, tostring(now()) .. ' ' .. revision)
end
return redis.call('HGET', owner, field)
"""

_CLEAR = """
local owner = key('batchwell:' .. ARGV[1])
for _, field in ipairs(redis.call('HKEYS', owner)) do
    if string.sub(field, 1, 4) == 'pin:' then redis.call('HDEL', owner, field) end
end
"""


class Pin(NamedTuple):
    revision: str
    since: float
    """When it was pinned, by Redis's clock. That tells apart two loads with the same revision."""


class Pins:
    def __init__(self, server: Server) -> None:
        self._lua = server.lua()

    def settle(self, owner: str, model: str, revision: str | None = None) -> Pin | None:
        """The pin that stands, which is `revision` if there was none."""
        if (found := self._lua(_SETTLE, owner, model, revision or "")) is None:
            return None
        since, _, pinned = found.decode().partition(" ")
        return Pin(pinned, float(since))

    def clear(self, owner: str) -> None:
        self._lua(_CLEAR, owner)


def of_job(id: str) -> str:
    return f"record:{id}"


def of_file_job(id: str) -> str:
    return f"file:{id}"


def id_of(owner: str) -> str:
    return owner.partition(":")[2]
