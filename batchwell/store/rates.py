"""The limit on a model's rows a second, which all of its workers share. It is a leaky bucket.

batchwell:rate:<model>   hash   `rows` whose turns had not passed `at` that time by Redis's clock;
                                expires just after they have

It holds rows and not seconds, so that a new limit holds from the reload that brings it.
"""

from batchwell.store.server import Server

_RESERVE = """
local bucket, time = key('batchwell:rate:' .. ARGV[1]), now()
local rows, rows_per_s = tonumber(ARGV[2]), tonumber(ARGV[3])
local held, at = unpack(redis.call('HMGET', bucket, 'rows', 'at'))
local ahead = math.max((held or 0) - math.max(time - (at or time), 0) * rows_per_s, 0)
even_if_full()
redis.call('HSET', bucket, 'rows', ahead + rows, 'at', string.format('%.6f', time))
redis.call('EXPIRE', bucket, math.ceil((ahead + rows) / rows_per_s) + 1)
return string.format('%.6f', ahead / rows_per_s)
"""


class Rates:
    def __init__(self, server: Server) -> None:
        self._lua = server.lua()

    def reserve(self, model: str, rows: int, rows_per_s: float) -> float:
        """Take the model's next free turns. Returns the seconds until the first begins."""
        return float(self._lua(_RESERVE, model, rows, rows_per_s))
