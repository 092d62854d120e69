"""The two tables beside a job's target, which change in the same transaction as its rows.

batchwell_<table>__<output column>_job      one row
    target                 regclass   so a new table of the same name is known to be another
    state                  json       the `State`
batchwell_<table>__<output column>_rows     one row for each that a job has written
    the target's key
    batchwell_pass         bigint     the `State.number` of the last pass that saw it
    batchwell_row          bigint     its number in that pass
    batchwell_digest       bytea      of the model's inputs, if its output may be reused
    batchwell_checksum     bytea      of its output, which somebody may change or delete
    batchwell_truncated    boolean
    batchwell_error        jsonb      its line of an error file, if it failed
"""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import pyarrow as pa

from batchwell.data.formats import Format
from batchwell.errors import InputError, WireError
from batchwell.files.arrow.tables import ERROR
from batchwell.files.output.manifest import Manifest
from batchwell.files.postgres import decoding
from batchwell.files.postgres.connection import MAX_NAME_BYTES, Connection, quoted
from batchwell.files.postgres.decoding import Column
from batchwell.files.postgres.staging import Staged, checksum_of
from batchwell.files.postgres.target import Target

VERSION = 1

_OWN = {"pass": "bigint", "row": "bigint", "digest": "bytea", "checksum": "bytea"}
_OWN |= {"truncated": "boolean", "error": "jsonb"}


class WholePass(msgspec.Struct):
    origin: str
    """A digest of the input's paths, query and table."""
    rows: int


class State(msgspec.Struct, kw_only=True):
    version: int = VERSION
    manifest: Manifest | None = None
    number: int = 0
    """Of the pass: one reading of the input, over however many runs."""
    made_in: int | None = None
    """The pass that made the table, if one did."""
    whole: WholePass | None = None
    """The last pass that read its input to the end."""
    key: list[str] = []
    outputs: list[str] = []
    """The target's columns that hold the model's output."""
    output_names: list[str] = []
    """The job's names for those, whose letter case may differ."""
    written: list[str] = []
    """Those that any pass has written."""
    schema: bytes = b""
    """Arrow's, of this pass's rows."""

    @property
    def arrow_schema(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(self.schema))


_FORMAT = Format("job's state in Postgres", VERSION, State)


class Ledger:
    def __init__(self, db: Connection, target: Target, output_column: str) -> None:
        self._db, self._target = db, target
        stem = f"batchwell_{target.name.name}__{output_column}".encode()
        if len(stem) > (most := MAX_NAME_BYTES - len("_rows")):
            stem = stem[: most - 9] + b"_" + hashlib.sha256(stem).hexdigest()[:8].encode()
        self._job, self.rows = (
            target.name._replace(name=stem.decode(errors="ignore") + end)
            for end in ("_job", "_rows")
        )

    def load(self) -> State | None:
        """None unless it is about the table that is there now."""
        if not (self._target.oid and self._db.oid(self._job) and self._db.oid(self.rows)):
            return None
        found = self._db.value(
            f"SELECT state::text FROM {self._job} WHERE target::oid = $1", self._target.oid
        )
        advice = "To start again, give --restart."
        return found and _FORMAT.load(
            found, lambda why: WireError(f"{self._job.shown} is damaged ({why}). {advice}")
        )

    def create(self, key: Sequence[str]) -> None:
        for table, mark in ((self._job, "state"), (self.rows, "batchwell_pass")):
            if self._db.oid(table):
                if mark not in [c.name for c in decoding.describe(self._db, f"TABLE {table}")]:
                    raise InputError(f"{table.shown} is in the way, and no job made it. Rename it.")
                self._db.run(f"DROP TABLE {table}")
        names = ", ".join(map(quoted, key))
        own = ", ".join(f"NULL::{kind} AS batchwell_{name}" for name, kind in _OWN.items())
        self._db.run(
            f"CREATE TABLE {self._job} (target regclass PRIMARY KEY, state json);"
            f"CREATE TABLE {self.rows} AS SELECT {names}, {own} FROM {self._target.name} LIMIT 0;"
            f"ALTER TABLE {self.rows} ADD PRIMARY KEY ({names})"
        )

    def follow_key(self, key: Sequence[Column]) -> None:
        """The target's key may have been given other types, such as bigint for integer."""
        own = decoding.describe(self._db, f"TABLE {self.rows}")
        for column, was in zip(key, own, strict=False):
            if column.type != was.type:
                name, kind = quoted(column.name), column.type
                self._db.run(
                    f"ALTER TABLE {self.rows} ALTER {name} TYPE {kind} USING {name}::{kind}"
                )

    def save(self, state: State) -> None:
        self._db.run(
            f"INSERT INTO {self._job} VALUES ($1::oid, $2::text::json)"
            " ON CONFLICT (target) DO UPDATE SET state = excluded.state",
            self._target.oid,
            msgspec.json.encode(state).decode(),
        )

    def record(self, rows: Staged, state: State, are_all_new: bool) -> None:
        """Raises if this pass has seen one of their keys before."""
        checksum = rows.checksum(self._target.named(state.outputs))
        insert = (
            f"INSERT INTO {self.rows} AS l SELECT {', '.join(map(rows.value, rows.key))}, $1,"
            f" number::bigint, digest, CASE WHEN digest IS NOT NULL THEN {checksum} END,"
            f" truncated::boolean, error::jsonb FROM {rows.table}"
        )
        if not are_all_new:
            insert += f" {self._on_conflict(state, *_OWN)} WHERE l.batchwell_pass <> $1"
        try:
            with self._db.transaction():
                if self._db.run(insert, state.number).rowcount < rows.rows:
                    raise InputError("Two of the input's keys are one in the table.")
        except InputError as error:
            raise self._repeated(rows, state) or error from None

    def record_errors(self, rows: Staged, state: State) -> None:
        """Of rows that are not written."""
        rows.load()
        key = ", ".join(map(rows.value, rows.key))
        self._db.run(
            f"INSERT INTO {self.rows} SELECT DISTINCT ON ({key}) {key}, 0, number::bigint, NULL,"
            f" NULL, NULL, error::jsonb FROM {rows.table} WHERE error IS NOT NULL"
            f" {self._on_conflict(state, 'error')}"
        )

    def forget_digests(self) -> None:
        self._db.run(f"UPDATE {self.rows} SET batchwell_digest = NULL")

    def roll_back(self, state: State, rows: int) -> None:
        """Only this many rows stay in the pass."""
        self._db.run(
            f"UPDATE {self.rows} SET batchwell_pass = 0"
            " WHERE batchwell_pass = $1 AND batchwell_row >= $2",
            state.number,
            rows,
        )

    def is_intact(self, state: State, may_lack_rows: bool) -> bool:
        """Whether the target still has what this pass wrote."""
        if not {*state.key, *state.outputs} <= self._target.columns.keys():
            return False
        is_there = f"t.{quoted(state.key[0])} IS NOT NULL"
        return not self._db.value(
            f"SELECT 1 FROM {self.rows} l LEFT JOIN {self._target.name} t ON {_same_key(state)}"
            f" WHERE batchwell_pass = $1 AND CASE WHEN {is_there}"
            f" THEN batchwell_checksum <> {self._stored_checksum(state)} ELSE NOT $2 END LIMIT 1",
            state.number,
            may_lack_rows,
        )

    def errors(self, state: State) -> Iterator[pa.Table]:
        query = (
            f"SELECT convert_to(batchwell_error::text, 'UTF8') FROM {self.rows}"
            f" WHERE batchwell_pass = {state.number} AND batchwell_error IS NOT NULL"
            " ORDER BY batchwell_row"
        )
        return (pa.table(arrays, [ERROR]) for arrays in self._stream(query))

    def reusable(self, state: State) -> Iterator[list[pa.Array]]:
        """The digests, whether each row was truncated, and the columns of `state.outputs`."""
        if not state.outputs or not {*state.key, *state.outputs} <= self._target.columns.keys():
            return
        outputs = self._target.named(state.outputs)
        listed = ", ".join(column.selected(f"t.{quoted(column.name)}") for column in outputs)
        yield from self._stream(
            f"SELECT batchwell_digest, batchwell_truncated, {listed} FROM {self.rows} l"
            f" JOIN {self._target.name} t ON {_same_key(state)} WHERE batchwell_digest IS NOT NULL"
            f" AND batchwell_checksum = {self._stored_checksum(state)}",
            outputs,
        )

    def count_unseen(self, state: State) -> int:
        """The keys that only earlier passes have seen."""
        query = f"SELECT count(*) FROM {self.rows} WHERE batchwell_pass <> $1"
        return self._db.value(query, state.number)

    def count_gone(self, state: State) -> int:
        """The target's rows that only earlier passes have seen."""
        return self._db.value(
            f"SELECT count(*) FROM {self.rows} l JOIN {self._target.name} t ON {_same_key(state)}"
            " WHERE batchwell_pass <> $1",
            state.number,
        )

    def delete_gone(self, state: State) -> int:
        """Delete every row of the target that this pass has not seen."""
        return self._db.run(
            f"DELETE FROM {self._target.name} t WHERE NOT EXISTS"
            f" (SELECT FROM {self.rows} l WHERE {_same_key(state)} AND batchwell_pass = $1)",
            state.number,
        ).rowcount

    def tidy(self, state: State) -> None:
        """Forget the rows that neither this pass has seen nor the target has."""
        self._db.run(
            f"DELETE FROM {self.rows} l WHERE batchwell_pass <> $1"
            f" AND NOT EXISTS (SELECT FROM {self._target.name} t WHERE {_same_key(state)})",
            state.number,
        )

    def _stream(self, query: str, last: Sequence[Column] = ()) -> Iterator[list[pa.Array]]:
        with self._db.transaction():
            columns = decoding.describe(self._db, query)
            columns[len(columns) - len(last) :] = last
            self._db.run("SET LOCAL cursor_tuple_fraction = 1")
            yield from decoding.stream(self._db, query, columns)

    def _on_conflict(self, state: State, *names: str) -> str:
        changes = ", ".join(f"batchwell_{name} = excluded.batchwell_{name}" for name in names)
        return f"ON CONFLICT ({', '.join(map(quoted, state.key))}) DO UPDATE SET {changes}"

    def _stored_checksum(self, state: State) -> str:
        return checksum_of(self._target.named(state.outputs), lambda c: f"t.{quoted(c.name)}")

    def _repeated(self, rows: Staged, state: State) -> InputError | None:
        key = ", ".join(map(rows.value, rows.key))
        found: Any = self._db.value(
            f"SELECT concat_ws(', ', {key}) FROM {rows.table} LEFT JOIN {self.rows} l"
            f" ON {rows.matches('l')} AND batchwell_pass = $1 GROUP BY {key}"
            " HAVING count(*) + count(batchwell_pass) > 1 LIMIT 1",
            state.number,
        )
        if found is None:
            return None
        return InputError(
            f"More than one of the input's rows has the key ({', '.join(state.key)}) = "
            f"({found:.200}). Give a --key that tells them apart."
        )


def _same_key(state: State) -> str:
    return " AND ".join(f"l.{name} = t.{name}" for name in map(quoted, state.key))
