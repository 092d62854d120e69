"""What a job's record keeps for the lists of jobs: its times, its pace and its failed rows.

batchwell:record:<id>    hash    besides the fields in `records`, these
    opened, closed    float   when it was sent and when it ended, by Redis's clock
    pace              text    two earlier moments, each with the rows that were done by then
    causes            JSON    a type -> [its failed rows, the first of them]
batchwell:ended-jobs     zset    the ids of the last jobs to end -> when; expires with the newest

Release 0.1 writes none of them.
"""

from typing import Any, NamedTuple

import msgspec

from batchwell.data import cause_counts
from batchwell.data.cause_counts import CauseCount
from batchwell.data.failures import RowError

ENDED = "batchwell:ended-jobs"
FIELDS = ("opened", "closed", "pace", "causes")

_MOST_ENDED = 50
# The rate is taken from the older of the two moments, and so over one to two times this.
_PACE_S = 15

# For the scripts of `records`, which define `record`.
LUA = f"""
local ended_jobs = key('{ENDED}')
local function moment(seconds_ago) return string.format('%.3f', now() - seconds_ago) end

local function count_chunk(done, rows, seconds, causes)
    local pace, counted = unpack(redis.call('HMGET', record, 'pace', 'causes'))
    local later, later_done = string.match(pace or '', '(%S+) (%S+)$')
    if not later then
        local start = moment(seconds) .. ' ' .. (done - rows)
        redis.call('HSET', record, 'pace', start .. ' ' .. start)
    elseif now() - later > {_PACE_S} then
        pace = table.concat({{later, later_done, moment(0), done}}, ' ')
        redis.call('HSET', record, 'pace', pace)
    end
    if causes == '[]' then return end
    counted = cjson.decode(counted or '{{}}')
    for _, cause in ipairs(cjson.decode(causes)) do
        local last = counted[cause.type] or {{0, cause.first_row}}
        counted[cause.type] = {{last[1] + cause.rows, math.min(last[2], cause.first_row)}}
    end
    redis.call('HSET', record, 'causes', cjson.encode(counted))
end

local function note_end(id, order, ttl)
    if cjson.decode(order).kind ~= 'job' then return end
    redis.call('HSET', record, 'closed', moment(0))
    redis.call('ZADD', ended_jobs, moment(0), id)
    redis.call('ZREMRANGEBYRANK', ended_jobs, 0, -{_MOST_ENDED + 1})
    redis.call('EXPIRE', ended_jobs, ttl)
end
"""


class Figures(NamedTuple):
    opened: float | None
    closed: float | None
    pace: list[float]
    causes: list[CauseCount]

    @classmethod
    def of(cls, fields: Any) -> "Figures":
        opened, closed, pace, causes = fields
        counted = msgspec.json.decode(causes or b"{}", type=dict[str, tuple[int, int]])
        return cls(
            opened and float(opened),
            closed and float(closed),
            list(map(float, (pace or b"").split())),
            cause_counts.merged(CauseCount(name, *each) for name, each in counted.items()),
        )

    def rows_per_s(self, done: int, now: float) -> float:
        """Lately, or over the whole job once it has ended."""
        if self.opened and self.closed:
            return done / max(self.closed - self.opened, 1e-3)
        return (done - self.pace[1]) / max(now - self.pace[0], 1e-3) if self.pace else 0.0


def encoded_causes(errors: list[RowError]) -> bytes:
    """A chunk's failed rows, as `count_chunk` takes them."""
    counts = (CauseCount((e.fields and e.fields.cause_type) or e.kind, 1, e.row) for e in errors)
    return msgspec.json.encode(cause_counts.merged(counts))
