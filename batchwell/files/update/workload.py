"""Two wrappers for a table's workload: one records each row's digest, and one also reuses."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from batchwell.config.roots import Roots
from batchwell.files.arrow import cells, tables
from batchwell.files.arrow.tables import DIGEST, ERROR, OUTPUT, TRUNCATED
from batchwell.files.causes import Causes
from batchwell.files.inflight.outcome import Outcome
from batchwell.files.inflight.workload import Ask, TableWorkload, Workload
from batchwell.files.input.section import Section
from batchwell.files.output.manifest import Counts, ModelVersion
from batchwell.files.output.sink import UpdatedSink
from batchwell.files.plan import Plan
from batchwell.files.update import digests, variation
from batchwell.files.update.digests import Digests
from batchwell.files.update.memo import COLUMNS, Memo
from batchwell.partial import PartialResult
from batchwell.store.store import Store

_NOWHERE = -1
# A section in which few rows are sent is made longer, by steps of this factor, up to these rows.
_GROWTH, _MOST_ROWS = 8, 2**16


class Digesting(Workload):
    """Its outcomes have `TRUNCATED` and `DIGEST`, so that a later job can reuse them."""

    def __init__(self, inner: TableWorkload, roots: Roots | None) -> None:
        inner.mark_truncated()
        self._inner, self._roots = inner, roots
        self.model, self.rows_in_memory = inner.model, inner.rows_in_memory
        self._follow_inner()

    @property
    def total(self) -> int | None:
        return self._inner.total

    @property
    def next_row(self) -> int:
        return self._inner.next_row

    def begin(self, model: ModelVersion, ask: Ask) -> None:
        self._inner.begin(model, ask)
        self._follow_inner()

    def skip(self, done: Counts, committed: pa.Schema, check: Callable[[], None]) -> None:
        self._inner.skip(done, committed, check)

    def take(self, rows: int, nbytes: int) -> Section | None:
        section = self._inner.take(rows, nbytes)
        return section and section._replace(digests=digests.of(section, self._roots))

    def outcome(self, section: Section, result: PartialResult | None, causes: Causes) -> Outcome:
        done = self._inner.outcome(section, result, causes)
        column = pa.array(section.digests, pa.binary())
        return done._replace(table=done.table.append_column(DIGEST, column))

    def advice(self) -> str | None:
        return self._inner.advice()

    def remark(self, done: Counts, is_end: bool) -> str | None:
        return self._inner.remark(done, is_end)

    def close(self) -> None:
        self._inner.close()

    def _follow_inner(self) -> None:
        self.params = self._inner.params
        self.schema = self._inner.schema.append(pa.field(DIGEST, pa.binary()))


class _Places(NamedTuple):
    """Where in the memo each row of a section has its output."""

    taken_from: np.ndarray
    is_stored: np.ndarray
    """The rows that are computed, and whose outputs later rows may take."""

    def cut(self, rows: int) -> tuple["_Places", "_Places"]:
        return _Places(*(each[:rows] for each in self)), _Places(*(each[rows:] for each in self))


class Updating(Digesting):
    """It sends only the rows whose outputs neither the sink nor an earlier row has."""

    def __init__(
        self,
        inner: TableWorkload,
        roots: Roots | None,
        plan: Plan,
        sink: UpdatedSink,
        store: Store,
        note: Callable[[str], None],
        folder: Path | None = None,
    ) -> None:
        """`folder` is on a local disk, with room for the outputs."""
        super().__init__(inner, roots)
        self._plan, self._sink, self._store, self._note = plan, sink, store, note
        self._memo = Memo(folder)
        self._held: tuple[Section, _Places] | None = None
        self._in_flight: dict[int, _Places] = {}
        self._rows_per_input = 1.0

    def begin(self, model: ModelVersion, ask: Ask) -> None:
        super().begin(model, ask)
        cluster = self._store.cluster()
        self.merges = not variation.samples(cluster, model.name, self.params)
        self._reads_a_table = variation.reads_a_table(cluster, model.name)

    def skip(self, done: Counts, committed: pa.Schema, check: Callable[[], None]) -> None:
        def own() -> Iterator[pa.Table]:
            return (table for table in self._sink.tables() if DIGEST in table.column_names)

        self._memo.load(_checking(chain(self._earlier(), own() if self.merges else ()), check))
        for table in _checking(() if self.merges else own(), check):
            for digest in table[DIGEST].drop_null().to_pylist():
                self._memo.claim(digest)
        super().skip(done, committed, check)

    def take(self, rows: int, nbytes: int) -> Section | None:
        """Without a --window, `rows` counts only those that are sent and so take time."""
        if (found := self._held or self._read(rows, nbytes)) is None:
            return None
        section, places = found
        if not self._plan.window:
            rows = int(section.sent[rows - 1]) + 1 if len(section.sent) > rows else section.rows
        head, rest = section.cut(rows)
        self._in_flight[head.first_row], later = places.cut(head.rows)
        self._held = rest and (rest, later)
        return head

    def outcome(self, section: Section, result: PartialResult | None, causes: Causes) -> Outcome:
        done = super().outcome(section, result, causes)
        places = self._in_flight.pop(section.first_row)
        computed = {name: done.table[name] for name in COLUMNS}
        own = pa.table(computed | {OUTPUT: self._sink.as_written(cells.plain(computed[OUTPUT]))})
        self._memo.store(own.filter(places.is_stored))
        counts, rows = done.counts, np.flatnonzero(places.taken_from != _NOWHERE)
        if len(rows):
            taken = self._memo.fetch(places.taken_from[rows])
            if failed := len(taken) - taken[ERROR].null_count:
                taken = _failing_again(taken, section.first_row + rows, causes)
            order = np.arange(section.rows)
            order[rows] = section.rows + np.arange(len(rows))
            own = tables.join([own, taken]).combine_chunks().take(order)
            counts = replace(counts, empty=counts.empty - len(rows)) + Counts(
                failed=failed,
                truncated=cells.plain(taken[TRUNCATED]).true_count,
                reused=len(rows) - failed,
            )
        columns = {n: (own if n in COLUMNS else done.table)[n] for n in done.table.column_names}
        return done._replace(table=pa.table(columns), counts=counts)

    def close(self) -> None:
        with self._memo:
            super().close()

    def _earlier(self) -> Iterator[pa.Table]:
        if self._reads_a_table:
            self._note("Nothing of an earlier job is reused, as a lookup's table may have changed.")
            return
        for table in self._sink.earlier(self.schema.field(OUTPUT).type):
            if table[TRUNCATED].null_count and self._plan.truncated_column:
                self._note("Rows are computed again where it is not known if they were truncated.")
                table = table.filter(table[TRUNCATED].is_valid())
            elif table[TRUNCATED].null_count:
                self._note(
                    "An earlier job truncated some rows, and did not record which. Those that are "
                    "reused are not counted as truncated."
                )
            yield table

    def _read(self, rows: int, nbytes: int) -> tuple[Section, _Places] | None:
        most = min(rows * self._rows_per_input, _MOST_ROWS, nbytes / (1 + self._memo.row_bytes))
        section = super().take(rows if self._plan.window else max(rows, int(most)), nbytes)
        if section is None:
            return None
        places = (self._shared if self.merges else self._apart)(section.digests or [])
        section = section.sending(places.taken_from == _NOWHERE)
        seen = section.rows / (len(section.sent) or 1 / _MOST_ROWS)
        self._rows_per_input = min(max(seen, 1), self._rows_per_input * _GROWTH, _MOST_ROWS)
        return section, places

    def _shared(self, of_rows: Digests) -> _Places:
        """Of equal rows with no output yet, the first is computed and the others take from it."""
        known: dict[Any, int] = self._memo.find(set(filter(None, of_rows)))
        firsts: dict[bytes, int] = {}
        for at, digest in enumerate(of_rows):
            if digest and digest not in known:
                firsts.setdefault(digest, at)
        known.update(zip(firsts, self._memo.reserve(firsts), strict=True))
        is_stored = np.zeros(len(of_rows), bool)
        is_stored[list(firsts.values())] = True
        places = np.array([known.get(digest, _NOWHERE) for digest in of_rows])
        return _Places(np.where(is_stored, _NOWHERE, places), is_stored)

    def _apart(self, of_rows: Digests) -> _Places:
        """Each of several equal rows keeps a sample of its own."""
        claimed = (digest and self._memo.claim(digest) for digest in of_rows)
        places = np.array([_NOWHERE if place is None else place for place in claimed])
        return _Places(places, np.zeros(len(of_rows), bool))


def _checking(parts: Iterable[pa.Table], check: Callable[[], None]) -> Iterator[pa.Table]:
    for part in parts:
        check()
        yield part


def _failing_again(taken: pa.Table, rows: np.ndarray, causes: Causes) -> pa.Table:
    """A row fails as the equal row before it did, under its own number."""
    lines = zip(rows.tolist(), taken[ERROR].to_pylist(), strict=True)
    errors = pa.array([line and causes.again(row, line) for row, line in lines], pa.binary())
    return taken.set_column(taken.column_names.index(ERROR), ERROR, errors)
