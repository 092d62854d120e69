"""A section's rows in a temporary table, from which one transaction writes them all."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwell.errors import InputError
from batchwell.files.arrow import cells
from batchwell.files.arrow.tables import DIGEST, ERROR, OUTPUT, TRUNCATED
from batchwell.files.postgres import encoding
from batchwell.files.postgres.connection import Connection, quoted
from batchwell.files.postgres.decoding import Column

_TABLE = "pg_temp.batchwell_section"
# A cast to one of these with a length would cut a long value short. An assignment refuses it.
_CUT_BY_A_CAST = ("varchar", "bpchar", "bit", "varbit")
# The planner knows nothing of these rows, and would read the whole target for each section.
_BY_INDEX = """
SET LOCAL enable_hashjoin = off; SET LOCAL enable_mergejoin = off; SET LOCAL enable_seqscan = off
"""


class Staged:
    """In SQL it is `s`, with `number`, `digest`, `truncated` and `error` as text or bytes."""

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
        fields = {
            f"c{at}": encoding.staged(array, column, partial(on_change, column))
            for at, (column, array) in enumerate(values.items())
        }
        digests = cells.plain(rows[DIGEST]).cast(pa.binary())
        errors = cells.plain(rows[ERROR]).cast(pa.string())
        fields |= {
            "number": ("text", pa.array(np.arange(len(rows)) + first_row).cast(pa.string())),
            "digest": ("bytea", pc.if_else(cells.plain(rows[OUTPUT]).is_valid(), digests, None)),
            "truncated": ("text", cells.plain(rows[TRUNCATED]).cast(pa.string())),
            "error": ("text", encoding.without_escaped_nul(errors)),
        }
        listed = ", ".join(f"{name} {kind}" for name, (kind, _) in fields.items())
        db.run(f"CREATE TABLE {_TABLE} ({listed}) ON COMMIT DROP; {_BY_INDEX}")
        db.copy(_TABLE, encoding.copy_data([data for _, data in fields.values()]))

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
