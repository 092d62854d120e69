"""Outputs by their inputs' digest, on disk. Its files have no names, so a crash leaves none."""

import mmap
import sqlite3
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwell.errors import StorageError
from batchwell.files.arrow import tables
from batchwell.files.arrow.tables import DIGEST, ERROR, OUTPUT, TRUNCATED

COLUMNS = (OUTPUT, TRUNCATED, ERROR)

_PART_BYTES = 2**22
_VALUES_IN_A_QUERY = 2**14
_SETUP = """
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE known (digest BLOB, place INTEGER);
"""


class Memo(ExitStack):
    """Rows of `COLUMNS` lie in a file of Arrow parts, and SQLite has each digest's place there."""

    def __init__(self, folder: Path | None) -> None:
        """The rows go in `folder`, or else among the temporary files, as SQLite's index does."""
        super().__init__()
        with _on_disk():
            self._file = self.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
            self._index = self.enter_context(closing(sqlite3.connect("")))
            self._index.executescript(_SETUP)
        self._first_places, self._offsets = [0], [0]
        self._next_place = 0

    @property
    def row_bytes(self) -> float:
        return self._offsets[-1] / max(self._first_places[-1], 1)

    def load(self, known: Iterable[pa.Table]) -> None:
        """Call it once, first. Only rows that have both a digest and an output are taken."""
        for table in known:
            table = table.filter(pc.and_(table[DIGEST].is_valid(), table[OUTPUT].is_valid()))
            self.reserve(table[DIGEST].to_pylist())
            no_errors = pa.nulls(len(table), pa.binary())
            self.store(table.select([OUTPUT, TRUNCATED]).append_column(ERROR, no_errors))
        with _on_disk():  # Sorting once is far quicker than keeping it sorted.
            self._index.execute("CREATE INDEX by_digest ON known (digest, place)")

    def find(self, digests: Collection[bytes]) -> dict[bytes, int]:
        """The first place of each that is known."""
        wanted, found = sorted(digests), dict[bytes, int]()
        with _on_disk():
            for start in range(0, len(wanted), _VALUES_IN_A_QUERY):
                some = wanted[start : start + _VALUES_IN_A_QUERY]
                among = f"digest IN ({','.join('?' * len(some))})"
                query = f"SELECT digest, min(place) FROM known WHERE {among} GROUP BY digest"
                found.update(self._index.execute(query, some))
        return found

    def claim(self, digest: bytes) -> int | None:
        """Its first place, which is then forgotten, so that an equal row gets the next."""
        query = "SELECT rowid, place FROM known WHERE digest = ? ORDER BY place LIMIT 1"
        with _on_disk():
            if (found := self._index.execute(query, [digest]).fetchone()) is None:
                return None
            self._index.execute("DELETE FROM known WHERE rowid = ?", found[:1])
        return found[1]

    def reserve(self, digests: Collection[bytes]) -> range:
        """Places for rows that `store` will be given, in this order."""
        places = range(self._next_place, self._next_place + len(digests))
        with _on_disk():
            rows = zip(digests, places, strict=True)
            self._index.executemany("INSERT INTO known VALUES (?, ?)", rows)
        self._next_place = places.stop
        return places

    def store(self, table: pa.Table) -> None:
        size = 1 + _PART_BYTES * len(table) // (1 + table.nbytes)
        for start in range(0, len(table), size):
            part = table[start : start + size].combine_chunks()
            with _on_disk():
                with pa.ipc.new_stream(self._file, part.schema) as stream:
                    stream.write(part)
                self._file.flush()
            self._first_places.append(self._first_places[-1] + len(part))
            self._offsets.append(self._file.tell())

    def fetch(self, places: np.ndarray) -> pa.Table:
        """The stored rows at one or more places, in that order."""
        order = np.argsort(places, kind="stable")
        parts = np.searchsorted(self._first_places, places[order], "right") - 1
        numbers, starts = np.unique(parts, return_index=True)
        found = [
            self._part(number).take(some - self._first_places[number])
            for number, some in zip(numbers, np.split(places[order], starts[1:]), strict=True)
        ]
        return tables.join(found).combine_chunks().take(np.argsort(order))

    def _part(self, number: int) -> pa.Table:
        """It is mapped for as long as it is held, so only the rows that are taken are read."""
        start, end = self._offsets[number : number + 2]
        lead = start % mmap.ALLOCATIONGRANULARITY
        with _on_disk():
            mapped = mmap.mmap(
                self._file.fileno(), lead + end - start, prot=mmap.PROT_READ, offset=start - lead
            )
        return pa.ipc.open_stream(pa.py_buffer(mapped)[lead:]).read_all()


@contextmanager
def _on_disk() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        raise StorageError(
            f"Cannot keep the outputs that --update may reuse: {error}. It needs room beside a "
            "local output, and in the folder that TMPDIR names."
        ) from error
