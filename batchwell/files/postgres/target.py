"""The table that a job writes: what it has, what a job may change in it, and how rows get in."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from batchwell.errors import InputError
from batchwell.files.arrow import columns
from batchwell.files.postgres import decoding, sql_types
from batchwell.files.postgres.connection import Connection, TableName, quoted, short_enough
from batchwell.files.postgres.decoding import Column
from batchwell.files.postgres.staging import Staged

_UNIQUE = """
SELECT array_agg(attname::text) FROM pg_index JOIN pg_attribute
    ON attrelid = indrelid AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1])
WHERE indrelid = $1::text::regclass AND indisunique AND indisvalid AND indpred IS NULL
    AND indexprs IS NULL
GROUP BY indexrelid
"""
_REQUIRED = """
SELECT attname FROM pg_attribute WHERE attrelid = $1::text::regclass AND attnum > 0
    AND attnotnull AND NOT atthasdef AND attidentity = ''
"""


class Wanted(NamedTuple):
    """A column that the job has values for."""

    kind: pa.DataType
    is_output: bool
    declared: str | None
    """Its type in the database that it was read from."""


class Target:
    def __init__(self, db: Connection, name: TableName, note: Callable[[str], None]) -> None:
        self._db, self.name, self._note = db, name, note
        self.columns: dict[str, Column] = {}
        """It is empty if there is no table."""
        self.look()

    def look(self) -> None:
        self.oid = self._db.oid(self.name)
        found = decoding.describe(self._db, f"TABLE {self.name}") if self.oid else []
        self.columns = {column.name: column for column in found}

    def find(self, name: str) -> Column | None:
        """As for an input's columns, letter case counts only where it has to."""
        alike = [c for c in self.columns.values() if columns.key(c.name) == columns.key(name)]
        return self.columns.get(name) or (alike[0] if len(alike) == 1 else None)

    def named(self, names: Sequence[str]) -> list[Column]:
        return [self.columns[name] for name in names]

    def named_after(self, output: str) -> list[str]:
        """The columns that may be a model's, before it is known what that gives."""
        if column := self.find(output):
            return [column.name]
        return [n for n in self.columns if columns.key(n).startswith(f"{columns.key(output)}_")]

    def has_rows(self, with_a_value_in: Sequence[str] = ()) -> bool:
        filled = " OR ".join(f"{quoted(name)} IS NOT NULL" for name in with_a_value_in) or "true"
        return bool(
            self.oid and self._db.value(f"SELECT 1 FROM {self.name} WHERE {filled} LIMIT 1")
        )

    def create(self, wanted: Mapping[str, Wanted], key: Sequence[str]) -> None:
        """The model's columns are added later if it has given nothing yet."""
        listed = ", ".join(
            f"{quoted(short_enough(name))} {self._type(each)}"
            for name, each in wanted.items()
            if not (each.is_output and pa.types.is_null(each.kind))
        )
        primary = ", ".join(map(quoted, key))
        self._db.run(f"CREATE TABLE {self.name} ({listed}, PRIMARY KEY ({primary}))")
        self.look()

    def add(self, name: str, wanted: Wanted) -> None:
        self._alter(f"ADD {quoted(short_enough(name))} {self._type(wanted)}")

    def retype(self, column: Column, wanted: Wanted, keeps_values: bool) -> None:
        name, kind = quoted(column.name), self._type(wanted)
        old = f"{name}::real[]" if column.is_vector else name
        values = f"to_jsonb({old})" if kind == "jsonb" else f"{old}::{kind}"
        self._alter(f"ALTER {name} TYPE {kind} USING {values if keeps_values else 'NULL'}")

    def misfit(self, what: str) -> InputError:
        return InputError(f"The table {self.name.shown} does not fit: {what}")

    def lacks(self, name: str, wanted: Wanted) -> InputError:
        kind = "" if pa.types.is_null(wanted.kind) else f" of the type {self._type(wanted)}"
        other = (
            "name another with --output-column" if wanted.is_output else "leave it out of --keep"
        )
        return self.misfit(f"it has no column {name!r}. Add one{kind}, or {other}.")

    def has_other_type(self, column: Column, wanted: Wanted, advice: str) -> InputError:
        return self.misfit(
            f"its column {column.name!r} is {column.type}, and the job has "
            f"{self._type(wanted)} for it. {advice}"
        )

    def is_unique(self, key: Sequence[str]) -> bool:
        found = {column.name if (column := self.find(name)) else name for name in key}
        return found in [set(names) for (names,) in self._db.run(_UNIQUE, str(self.name))]

    def require_insertable(self, written: Collection[str]) -> None:
        for (name,) in self._db.run(_REQUIRED, str(self.name)).fetchall():
            if name not in written:
                raise self.misfit(f"its column {name!r} is NOT NULL, and the job has no such one.")

    def vector_type(self) -> str:
        """pgvector's schema need not be on the search path."""
        find = (
            "SELECT format_type(t.oid, -1) FROM pg_type t JOIN pg_extension"
            " ON extname = 'vector' AND typnamespace = extnamespace WHERE typname = 'vector'"
        )
        if not self._db.value(find):
            try:
                self._db.run("CREATE EXTENSION IF NOT EXISTS vector")
            except InputError as error:
                raise InputError(
                    f"Vectors need pgvector. {error} Have an administrator install it, and run "
                    "CREATE EXTENSION vector in this database."
                ) from None
        return self._db.value(find)

    def update(self, rows: Staged) -> None:
        """A row that would not change is not written, which spares the table's indexes."""
        if not (others := [each for each in rows.columns if each not in rows.key]):
            return
        names = [quoted(each.name) for each in others]
        old = ", ".join(f"t.{quoted(each.name)}::{each.unbounded}" for each in others)
        new = [rows.value(each) for each in others]
        changes = ", ".join(map(" = ".join, zip(names, new, strict=True)))
        self._db.run(
            f"UPDATE {self.name} t SET {changes} FROM {rows.table} WHERE {rows.matches('t')}"
            f" AND record_image_ne(ROW({old}), ROW({', '.join(new)}))"
        )

    def insert(self, rows: Staged, are_all_new: bool) -> None:
        """ON CONFLICT would check NOT NULL in columns of others, even for a row that is there."""
        names = ", ".join(quoted(column.name) for column in rows.columns)
        is_new = f"NOT EXISTS (SELECT FROM {self.name} t WHERE {rows.matches('t')})"
        self._db.run(
            f"INSERT INTO {self.name} ({names}) OVERRIDING SYSTEM VALUE"
            f" SELECT {', '.join(map(rows.value, rows.columns))} FROM {rows.table}"
            f" WHERE {'true' if are_all_new else is_new}"
        )

    def _type(self, wanted: Wanted) -> str:
        if wanted.is_output and (width := sql_types.vector_width(wanted.kind)):
            return f"{self.vector_type()}({width})"
        if wanted.declared and wanted.declared.startswith(("vector", "halfvec")):
            self.vector_type()
        if wanted.declared and self._db.value("SELECT to_regtype($1)", wanted.declared):
            return wanted.declared
        kind = sql_types.natural(wanted.kind)
        if wanted.declared:
            self._note(f"The output's database has no type {wanted.declared}, and gets {kind}.")
        return kind

    def _alter(self, change: str) -> None:
        # The job's own snapshot may be reading the table, and would hold it for ever.
        self._db.run("SET LOCAL lock_timeout = '30s'")
        self._db.run(f"ALTER TABLE {self.name} {change}")
        self.look()
