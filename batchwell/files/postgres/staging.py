"""A section's rows in a temporary table, from which one transaction writes them all."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from hashlib import sha256

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwell.errors import InputError
from batchwell.files.arrow import cells
from batchwell.files.arrow.tables import DIGEST, ERROR, OUTPUT, TRUNCATED
from batchwell.files.postgres import encoding
from batchwell.files.postgres.connection import Connection, quoted
from batchwell.files.postgres.decoding import Column

_CHECKSUM_BYTES = 8
_TABLE = "pg_temp.batchwell_section"
# A cast to one of these with a length would cut a long value short. An assignment refuses it.
_CUT_BY_A_CAST = ("varchar", "bpchar", "bit", "varbit")
# The planner knows nothing of these rows, and would read the whole target for each section.
_BY_INDEX = """
SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off; SET LOCAL enable_seqscan = off
"""


class Staged:
    """Once it is loaded, it is `s` in SQL, with `number`, `digest`, `truncated` and `error`."""

    table = f"{_TABLE} s"

    def __init__(
        self,
        db: Connection,
        rows: pa.Table,
        first_row: int,
        values: Mapping[Column, pa.Array],
        key: Sequence[Column],
        note: Callable[[str], None],
    ) -> None:
        """`rows` are the job's, and `values` are theirs for each of the target's columns."""
        self._db, self.rows, self.columns, self.key = db, len(rows), list(values), key

        def on_change(column: Column, what: str) -> None:
            if column in key:
                raise InputError(f"The key {column.name!r} has a value that Postgres cannot hold.")
            note(f"Column {column.name!r} has {what}.")

        for column in key:
            if values[column].null_count:
                row = first_row + pc.index(values[column].is_null(), True).as_py()
                raise InputError(f"Row {row:,} has no value for the key {column.name!r}.")
        self._values = {
            column: encoding.staged(array, column, partial(on_change, column))
            for column, array in values.items()
        }
        digests = cells.plain(rows[DIGEST]).cast(pa.binary())
        errors = cells.plain(rows[ERROR]).cast(pa.string())
        self._own = {
            "number": ("text", pa.array(np.arange(len(rows)) + first_row).cast(pa.string())),
            "digest": ("bytea", pc.if_else(cells.plain(rows[OUTPUT]).is_valid(), digests, None)),
            "truncated": ("text", cells.plain(rows[TRUNCATED]).cast(pa.string())),
            "error": ("text", encoding.without_escaped_nul(errors)),
        }
        self.is_exact = all(kind == column.unbounded for column, (kind, _) in self._values.items())
        """Whether each value has the very bytes that its column's `send` would give."""

    def load(self) -> None:
        self._load(self.columns, self._own)

    def load_keys(self, outputs: Sequence[Column]) -> None:
        """Only what the ledger needs, if the rows are exact and are to be copied to the target."""
        parts = [self._values[column][1].cast(pa.large_binary()).to_pylist() for column in outputs]
        rows = zip(*parts, strict=True) if parts else [()] * self.rows
        sums = [sha256(b"".join(filter(None, row))).digest()[:_CHECKSUM_BYTES] for row in rows]
        self._load(self.key, self._own | {"checksum": ("bytea", pa.array(sums, pa.binary()))})

    def copy_to(self, table: object) -> None:
        names = ", ".join(quoted(column.name) for column in self.columns)
        data = encoding.copy_data([data for _, data in self._values.values()])
        self._db.copy(f"{table} ({names})", data)

    def checksum(self, outputs: Sequence[Column]) -> str:
        if "checksum" in self._loaded:
            return "s.checksum"
        return checksum_of(outputs, lambda column: f"{self.value(column)}::{column.type}")

    def value(self, column: Column) -> str:
        kind = column.unbounded if column.item in _CUT_BY_A_CAST else column.type
        return f"s.c{self.columns.index(column)}::{kind}"

    def matches(self, alias: str) -> str:
        return " AND ".join(f"{alias}.{quoted(c.name)} = {self.value(c)}" for c in self.key)

    def delete_later_passages(self, table: object) -> None:
        """Of these documents, which are whole. The last of the key is the passage's index."""
        *document, index = self.key
        listed = ", ".join(f"{self.value(c)} AS k{at}" for at, c in enumerate(document))
        groups = ", ".join(f"k{at}" for at in range(len(document)))
        same = " AND ".join(f"t.{quoted(c.name)} = d.k{at}" for at, c in enumerate(document))
        self._db.run(
            f"DELETE FROM {table} t USING (SELECT {listed}, max({self.value(index)}) AS last"
            f" FROM {self.table} GROUP BY {groups}) d"
            f" WHERE {same} AND t.{quoted(index.name)} > d.last"
        )

    def _load(self, columns: Sequence[Column], own: dict[str, tuple[str, pa.Array]]) -> None:
        self._loaded = {f"c{self.columns.index(c)}": self._values[c] for c in columns} | own
        listed = ", ".join(f"{name} {kind}" for name, (kind, _) in self._loaded.items())
        self._db.run(f"CREATE TABLE {_TABLE} ({listed}) ON COMMIT DROP; {_BY_INDEX}")
        self._db.copy(_TABLE, encoding.copy_data([data for _, data in self._loaded.values()]))


def checksum_of(outputs: Sequence[Column], value: Callable[[Column], str]) -> str:
    """The SQL for what `Staged.load_keys` works out."""
    parts = [f"coalesce({column.send}({value(column)}), '')" for column in outputs]
    return f"substr(sha256({' || '.join(parts) or 'NULL'}), 1, {_CHECKSUM_BYTES})"
