"""How far each file job has got, as the process that drives it reports.

batchwell:file:<id>        hash    expires after the retention time, counted from its last change
    report     JSON    the `JobReport`
    seen       float   when it was written, by Redis's clock
    driver     text    the one process whose reports count
    cancel     1       someone has asked it to stop
    pin:<model>    see `pins`
batchwell:sections:<id>    set     the ids of its jobs that may be in Redis; expires likewise
batchwell:writer:<output>  text    the driver of a batch, or of a job that writes to an object
    store; expires in seconds
batchwell:files            set     the ids of file jobs; expires with the newest
"""

import builtins
import re
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from batchwell.data.cause_counts import CauseCount
from batchwell.data.formats import Format
from batchwell.errors import WireError
from batchwell.store.server import Server

VERSION = 1
LIVE_S = 10.0

State = Literal[
    "queued",
    "starting",
    "running",
    "waiting",
    "writing",
    "done",
    "failed",
    "cancelled",
    "interrupted",
]
Answer = Literal["wanted", "cancelled", "taken"]
"""What a driver learns when it reports: to go on, to stop, or that another has taken over."""
_LIVE_STATES = ("starting", "running", "waiting", "writing")

_PUBLISH = """
local id, report, driver, takes_over, ttl = ARGV[1], ARGV[2], ARGV[3], ARGV[4] == '1', ARGV[5]
local job, index = key('batchwell:file:' .. id), key('batchwell:files')
local holder = redis.call('HGET', job, 'driver') or driver
if holder ~= driver and not takes_over then return 'taken' end
even_if_full()
redis.call('HSET', job, 'report', report, 'seen', tostring(now()), 'driver', driver)
redis.call('SADD', index, id)
redis.call('EXPIRE', job, ttl)
redis.call('EXPIRE', index, ttl)
return redis.call('HEXISTS', job, 'cancel') == 1 and 'cancelled' or 'wanted'
"""

_LOCK = """
local lock, driver, seconds = key('batchwell:writer:' .. ARGV[1]), ARGV[2], ARGV[3]
if (redis.call('GET', lock) or driver) ~= driver then return 0 end
redis.call('DEL', lock)
if seconds ~= '0' then redis.call('SET', lock, driver, 'EX', seconds) end
return 1
"""

_ASK_TO_STOP = """
local job = key('batchwell:file:' .. ARGV[1])
even_if_full()
if redis.call('EXISTS', job) == 1 then redis.call('HSET', job, 'cancel', 1) end
"""


class JobReport(msgspec.Struct, kw_only=True):
    """A job at one moment."""

    version: int = VERSION
    id: str
    state: State
    model: str | None = None
    input: str | None = None
    """None for a batch that was sent from memory."""
    output: str | None = None
    done: int = 0
    total: int | None = None
    """An estimate until the input has been read to its end."""
    committed: int = 0
    resumed: int = 0
    """The rows that earlier runs had committed."""
    failed: int = 0
    empty: int = 0
    truncated: int = 0
    window: int = 0
    """The most rows that have been sent and not committed."""
    rows_per_s: float = 0.0
    seconds: float = 0.0
    notes: list[str] = []
    error: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    """A chat model's, in the committed rows."""
    tokens_per_s: float = 0.0
    """Of prompts and answers together."""
    waiting: str | None = None
    """Why it is "waiting", if that is not for a worker."""
    reused: int = 0
    """The committed rows whose output was an earlier run's, or an equal row's."""
    causes: str | None = None
    """Where the failed rows' causes are kept, if that is not the error file beside the output."""
    cause_counts: list[CauseCount] = []
    """The failed rows by the type of their cause, the commonest first."""
    error_summary: str | None = None
    """What `error` says, in words that cannot quote a row."""
    started: float | None = None
    ended: float | None = None
    """Both are in seconds since 1970, by Redis's clock."""
    cancelling: bool = False
    """Whether it has been asked to stop, and has yet to."""
    detached: bool = False
    """Whether a worker runs it, so that another takes it up if that one goes."""

    @property
    def has_ended(self) -> bool:
        return self.state not in ("queued", *_LIVE_STATES)

    def for_anyone(self) -> "JobReport":
        """Without its messages and notes, as any of them may quote a row."""
        why = "It was cancelled." if self.state == "cancelled" else self.error_summary
        return replace(
            self,
            error=self.error and (why or "It failed."),
            notes=[],
            waiting=self.waiting and own_words(self.waiting),
        )


def own_words(waiting: str) -> str:
    """The first sentence of a reason to wait. The rest may be a server's, and quote a prompt."""
    return waiting.partition(". ")[0].rstrip(".") + "."


def spent_budget(failed: int, tried: int, commonest: object = None) -> str:
    """The `error_summary` of a job that too many failed rows have stopped."""
    return f"{failed:,} of {tried:,} rows have failed." + (f" {commonest}." if commonest else "")


def _with_summary(fields: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1 stores only a message. Numbers and built-in names are safe to take from it."""
    error = fields.get("error")
    if fields.get("error_summary") or not isinstance(error, str):
        return fields
    if not (counts := re.match(r"(\d[\d,]*) of (\d[\d,]*) rows have failed", error)):
        return fields
    failed, tried = (int(number.replace(",", "")) for number in counts.groups())
    first = re.search(r"\. Row (\d+): (?:Model '[^']*' failed: (\w+Error):)?", error)
    name = first[2] if first and hasattr(builtins, first[2] or "") else "An error"
    summary = spent_budget(failed, tried, first and f"{name} on row {first[1]}")
    return fields | {"failed": failed, "error_summary": summary}


_FORMAT = Format("file job's report", VERSION, JobReport, _with_summary)


class Reports:
    def __init__(self, server: Server) -> None:
        self._server, self._lua = server, server.lua()

    def publish(self, report: JobReport, driver: str, ttl: int, takes_over: bool = False) -> Answer:
        encoded = msgspec.json.encode(report)
        return self._lua(_PUBLISH, report.id, encoded, driver, int(takes_over), ttl).decode()

    def lock(self, output: str, driver: str, seconds: int) -> bool:
        """Take or renew the lock, or give it up with 0. False if another driver has it."""
        return bool(self._lua(_LOCK, output, driver, seconds))

    def ask_to_stop(self, id: str) -> None:
        self._lua(_ASK_TO_STOP, id)

    def get(self, id: str) -> JobReport | None:
        clock, fields = self._server.in_one_trip(("TIME",), self._reading(id))
        return _as_it_stands(clock[0], *fields)

    def all(self) -> list[JobReport]:
        index = self._server.key("batchwell:files")
        ids, found = self._members(index), {}
        clock, *stored = self._server.in_one_trip(("TIME",), *map(self._reading, ids))
        for id, fields in zip(ids, stored, strict=True):
            with suppress(WireError):  # One job of a later release must not hide the others.
                found[id] = _as_it_stands(clock[0], *fields)
        if expired := [id for id, report in found.items() if report is None]:
            self._server.srem(index, *expired)
        return list(filter(None, found.values()))

    def remove(self, id: str) -> None:
        index = self._server.key("batchwell:files")
        self._server.in_one_trip(("DEL", self._key("file", id)), ("SREM", index, id))

    def sections(self, id: str) -> list[str]:
        return self._members(self._key("sections", id))

    def add_section(self, id: str, section: str, ttl: int) -> None:
        key = self._key("sections", id)
        self._server.in_one_trip(("SADD", key, section), ("EXPIRE", key, ttl))

    def remove_section(self, id: str, section: str) -> None:
        self._server.srem(self._key("sections", id), section)

    def _reading(self, id: str) -> tuple[str, ...]:
        return "HMGET", self._key("file", id), "report", "seen", "cancel"

    def _members(self, key: str) -> list[str]:
        found: Any = self._server.smembers(key)
        return sorted(member.decode() for member in found)

    def _key(self, kind: str, id: str) -> str:
        return self._server.key(f"batchwell:{kind}:{id}")


def _as_it_stands(now: float, encoded: bytes | None, seen: Any, cancel: Any) -> JobReport | None:
    if encoded is None:
        return None
    report = _FORMAT.load(encoded)
    if report.state in _LIVE_STATES and now - float(seen) > LIVE_S:
        report.state, report.done, report.rows_per_s = "interrupted", report.committed, 0.0
        report.tokens_per_s, report.waiting = 0.0, None
    if cancel and report.state in ("queued", "interrupted"):
        report.state = "cancelled"
    if report.has_ended:
        report.ended = report.ended or float(seen)
    report.cancelling = bool(cancel) and not report.has_ended
    return report
