"""What each worker serves and how busy it is, as the workers themselves report it.

batchwell:workers    hash    node name -> JSON `WorkerReport`
    A report counts for LIVE_S by Redis's clock. A worker that stops withdraws it, so one
    that is older is of a lost worker. The hash expires LOST_S after the last report.
batchwell:lost       hash    the reports that are a minute old, moved to where no caller reads them
batchwell:models     set     the models of workers that have gone, for which work may still wait
    Expires after the retention time.
batchwell:simulated  hash    the same for simulated workers, where no ordinary caller looks
batchwell:examples   hash    a model's name -> its example, as an encoded batch
    Expires soon after the last worker goes.
batchwell:reload     hash    a model's name, or "" for all -> when its reload was asked for
    Expires within an hour.
"""

from contextlib import suppress
from itertools import chain
from typing import Any, Literal

import msgspec

from batchwell.config.settings import Terms
from batchwell.config.split import Split
from batchwell.data.choice import Choice
from batchwell.data.formats import Format
from batchwell.data.signature import Signature, Sketch
from batchwell.data.usage import Usage
from batchwell.errors import WireError
from batchwell.store import names
from batchwell.store.server import Server

VERSION = 1
LIVE_S = 6.0
LOST_S = 3600
"""How long a lost worker is shown, unless it comes back."""

WorkerState = Literal["loading", "ready", "stopping"]

_FORGET_S = 60

_PUBLISH = f"""
even_if_full()
local report = string.gsub(ARGV[2], '"seen":[^,]*', string.format('"seen":%.6f', now()), 1)
redis.call('HSET', ARGV[3], ARGV[1], report)
redis.call('EXPIRE', ARGV[3], {LOST_S})
"""

_WITHDRAW = """
redis.call('HDEL', key('batchwell:lost'), ARGV[1])
redis.call('HDEL', key('batchwell:workers'), ARGV[1])
redis.call('SADD', key('batchwell:models'), unpack(ARGV, 3))
redis.call('EXPIRE', key('batchwell:models'), ARGV[2])
"""

_SET_ASIDE = f"""
local report = table.remove(ARGV)
if redis.call('HGET', key('batchwell:workers'), ARGV[1]) ~= report then return end  -- It is back.
{_WITHDRAW}
redis.call('HSET', key('batchwell:lost'), ARGV[1], report)
redis.call('EXPIRE', key('batchwell:lost'), {LOST_S})
"""

# The report is made too old to count, which callers of every release understand.
_MARK_LOST = f"""
even_if_full()
local workers, seen = key('batchwell:workers'), string.format('"seen":%.6f', now() - {LIVE_S})
local found = redis.call('HGETALL', workers)
for at = 2, #found, 2 do
    local is_live = now() - (tonumber(string.match(found[at], '"seen":([^,]*)')) or 0) < {LIVE_S}
    if is_live and string.find(found[at], '"holder":"' .. ARGV[1] .. '"', 1, true) then
        local report = string.gsub(found[at], '"seen":[^,]*', seen, 1)
        redis.call('HSET', workers, found[at - 1], report)
    end
end
"""

_PUBLISH_EXAMPLE = f"""
even_if_full()
redis.call('HSET', key('batchwell:examples'), ARGV[1], ARGV[2])
redis.call('EXPIRE', key('batchwell:examples'), {_FORGET_S})
"""

_ASK_FOR_RELOAD = """
local time = tostring(now())
even_if_full()
redis.call('HSET', key('batchwell:reload'), ARGV[1], time)
redis.call('EXPIRE', key('batchwell:reload'), 3600)
return time
"""


class ServedModel(msgspec.Struct, kw_only=True):
    ready: bool
    replicas: int
    precision: str | None
    seconds_per_row: float | None
    """The model's recent time for a row. None until the model has run."""
    rows_per_s: float
    rows: int
    requests: int
    chunks: int
    failures: int
    micro_batches: int
    restarts: int
    revision: str | None = None
    sets_chunk_rows: bool = True
    """False if the config leaves the size of chunks open."""
    output_bytes: float = 0.0
    """The recent size of one row's output. 0 until it is known."""
    prepare_s_per_row: float = 0.0
    shared_rows: int = 0
    """The most rows that a client may merge from several calls into one request. 0 forbids it."""
    streams: bool = False
    signature: Signature | None = None
    choice: Choice | None = None
    steps: list[str] = []
    """The models that a pipeline calls."""
    older: list[str] = []
    """The revisions that stay loaded for jobs that began with them."""
    kind: str | None = None
    sketch: Sketch | None = None
    usage: Usage | None = None
    split: Split | None = None
    takes_pieces: bool = False
    stage: str | None = None
    """What it is doing, while it loads."""
    slots: int = 0
    """How many rows each replica has in flight at most, if they finish alone. Otherwise 0."""
    waiting: str | None = None
    """A sentence on why its rows cannot go on just now, such as that its server is away."""
    sampling: dict[str, Any] | None = None
    """Those of its options that say whether it samples. None if the worker does not tell."""
    first_step: str | None = None
    """The model to which a pipeline gives its own rows."""


class Memory(msgspec.Struct):
    """A GPU's, in bytes, whoever uses it."""

    used: int
    total: int


class WorkerReport(msgspec.Struct, kw_only=True):
    version: int = VERSION
    seen: float = 0.0
    name: str
    queue: str
    state: WorkerState
    host: str
    pid: int
    device: str
    device_name: str
    cores: str
    """Equal for workers that run on the same processor cores."""
    versions: dict[str, str]
    default_model: str | None
    chunk_rows: dict[str, int]
    """For every model in the worker's config, whichever queue serves it."""
    terms: Terms
    separate_results: bool
    models: dict[str, ServedModel]
    wait_s: float
    """How long a new request would wait behind the work that this worker holds."""
    runs_files: bool = False
    """Whether it takes detached file jobs."""
    reloaded: float = 0.0
    """When the last reload that it has finished was asked for, by Redis's clock."""
    reload_errors: dict[str, str] = {}
    """By model, or "config"."""
    memory: Memory | None = None
    simulated: bool = False
    takes_failed_rows: bool = False
    """Whether it reads a batch in which a `Failure` stands for a row that could not be sent."""
    notifies_sender: bool = False
    """Whether it notifies the `waiter` that a record names."""
    apart: list[str] = []
    """The models whose requests should wait on queues of their own, and not on `queue`."""
    holder: str = ""
    """Random, for each run of a worker. Its leases name it."""

    @property
    def request_queues(self) -> list[str]:
        """Those on which callers send requests to this worker's device."""
        return [self.queue, *(names.request_queue(model, self.queue) for model in self.apart)]

    def serves(self, model: str) -> bool:
        return self.state == "ready" and model in self.models and self.models[model].ready


_FORMAT = Format("worker's report", VERSION, WorkerReport)


class Registry:
    def __init__(self, server: Server) -> None:
        self._server, self._lua = server, server.lua()

    def publish(self, report: WorkerReport) -> None:
        self._lua(_PUBLISH, report.name, msgspec.json.encode(report), self._key(report.simulated))

    def publish_example(self, model: str, example: bytes) -> None:
        self._lua(_PUBLISH_EXAMPLE, model, example)

    def example(self, model: str) -> Any:
        return self._server.hget(self._server.key("batchwell:examples"), model)

    def withdraw(self, report: WorkerReport) -> None:
        if report.simulated or not report.models:
            self._server.hdel(self._key(report.simulated), report.name)
        else:
            self._lua(_WITHDRAW, report.name, report.terms.retention_s, *report.models)

    def mark_lost(self, holder: str) -> None:
        """This run of a worker has died. Its report stays, but no longer counts as live."""
        self._lua(_MARK_LOST, holder)

    def ask_for_reload(self, model: str | None) -> float:
        return float(self._lua(_ASK_FOR_RELOAD, model or ""))

    def reloads_asked(self) -> dict[str, float]:
        found: Any = self._server.hgetall(self._server.key("batchwell:reload"))
        return {model.decode(): float(time) for model, time in found.items()}

    def read(self, with_simulated: bool = False) -> tuple[float, list[WorkerReport]]:
        """Redis's time, and the live workers by name. Real ones are last, so their settings win."""
        keys = map(self._key, (False, True) if with_simulated else (False,))
        clock, *hashes = self._server.in_one_trip(("TIME",), *(("HVALS", key) for key in keys))
        now, live = clock[0] + clock[1] / 1e6, []
        for encoded in chain(*hashes):
            with suppress(WireError):  # One worker of a later release must not hide the others.
                report = _FORMAT.load(encoded)
                if now - report.seen <= LIVE_S:
                    live.append(report)
                elif now - report.seen > _FORGET_S:
                    self._set_aside(report, encoded)
        if not live and self._server.has_moved():  # The reports on an old primary go stale.
            return self.read(with_simulated)
        return now, sorted(live, key=lambda report: (not report.simulated, report.name))

    def lost(self) -> list[WorkerReport]:
        """The last reports of the workers that fell silent without being asked to stop."""
        aside = self._server.key("batchwell:lost")
        clock, *hashes = self._server.in_one_trip(
            ("TIME",), ("HVALS", aside), ("HVALS", self._key(False))
        )
        now, last = clock[0] + clock[1] / 1e6, dict[str, WorkerReport]()
        for encoded in chain(*hashes):  # The report of one that has come back replaces its old one.
            with suppress(WireError):
                report = _FORMAT.load(encoded)
                last[report.name] = report
        if expired := [name for name, report in last.items() if now - report.seen > LOST_S]:
            self._server.hdel(aside, *expired)
        return [
            report
            for _, report in sorted(last.items())
            if LIVE_S < now - report.seen <= LOST_S and report.state != "stopping"
        ]

    def former_models(self) -> set[str]:
        """The models of the workers that have stopped, or have been lost."""
        found: Any = self._server.smembers(self._server.key("batchwell:models"))
        return {name.decode() for name in found}.union(*(each.models for each in self.lost()))

    def _set_aside(self, report: WorkerReport, encoded: bytes) -> None:
        if report.simulated or not report.models:
            self.withdraw(report)
        else:
            self._lua(_SET_ASIDE, report.name, report.terms.retention_s, *report.models, encoded)

    def _key(self, is_simulated: bool) -> str:
        return self._server.key("batchwell:simulated" if is_simulated else "batchwell:workers")
