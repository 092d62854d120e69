"""The limit on a model's rows a second, which all of its workers share.

batchwell:rate:<model>   float   when its next rows may begin, by Redis's clock; expires just after
"""

from batchwell.store.server import Server

_RESERVE = """
local rate, time = key('batchwell:rate:' .. ARGV[1]), now()
local begins = math.max(tonumber(redis.call('GET', rate) or 0), time)
local ends = begins + tonumber(ARGV[2])
even_if_full()
redis.call('SET', rate, string.format('%.6f', ends), 'EX', math.ceil(ends - time) + 1)
return string.format('%.6f', begins - time)
"""


class Rates:
    def __init__(self, server: Server) -> None:
        self._lua = server.lua()

    def reserve(self, model: str, seconds: float) -> float:
        """Take the model's next free turn of this length. Returns the seconds until it begins."""
        return float(self._lua(_RESERVE, model, seconds))
