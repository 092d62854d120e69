"""Finds the records of jobs, for the lists that show them. The scripts of `records` write the keys.

batchwell:jobs          set     see `records`; an id is removed here once its record has expired
batchwell:ended-jobs    zset    see `job_figures`

A record of a later release is left out, so that it hides no other.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from batchwell.errors import WireError
from batchwell.store import job_figures, records
from batchwell.store.job_figures import Figures
from batchwell.store.queues import RECORD_FIELDS
from batchwell.store.records import Order, Record
from batchwell.store.server import Server

_WITH_FIGURES = (*RECORD_FIELDS, *job_figures.FIELDS)

_T = TypeVar("_T")


class ListedJob(NamedTuple):
    record: Record
    figures: Figures

    @classmethod
    def of(cls, fields: Any) -> "ListedJob | None":
        record = Record.of(fields[: len(RECORD_FIELDS)])
        return cls(record, Figures.of(fields[len(RECORD_FIELDS) :])) if record else None


class JobIndex:
    def __init__(self, server: Server) -> None:
        self._server, self._unfinished = server, server.key("batchwell:jobs")

    def unfinished(self, most: int | None = None) -> dict[str, Order]:
        """The jobs, sections and queries that have not ended, or `most` of them at random."""
        server, key = self._server, self._unfinished
        ids: Any = server.smembers(key) if most is None else server.srandmember(key, most)
        found = self._read([id.decode() for id in ids], RECORD_FIELDS, Record.of)
        return {id: record.order for id, record in self._without_expired(found).items()}

    def listed(self, with_ended: bool = False) -> dict[str, ListedJob]:
        """Those that have not ended, and if asked the last jobs to end."""
        running, ended = self._server.in_one_trip(
            ("SMEMBERS", self._unfinished), ("ZRANGE", self._server.key(job_figures.ENDED), 0, -1)
        )
        ids = sorted(id.decode() for id in [*running, *ended * with_ended])
        return self._without_expired(self._read(ids, _WITH_FIGURES, ListedJob.of))

    def get(self, id: str) -> ListedJob | None:
        """Any work that has a record, listed or not."""
        return self._read([id], _WITH_FIGURES, ListedJob.of).get(id)

    def _read(
        self, ids: list[str], fields: tuple[str, ...], load: Callable[[Any], _T | None]
    ) -> dict[str, _T | None]:
        """None for a record that has expired."""
        reads = (("HMGET", records.key(self._server, id), *fields) for id in ids)
        found: dict[str, _T | None] = {}
        for id, values in zip(ids, self._server.in_one_trip(*reads), strict=True):
            with suppress(WireError):
                found[id] = load(values)
        return found

    def _without_expired(self, found: dict[str, _T | None]) -> dict[str, _T]:
        if expired := [id for id, each in found.items() if each is None]:
            self._server.srem(self._unfinished, *expired)
        return {id: each for id, each in found.items() if each}
