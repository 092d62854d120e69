"""A query's or a table's rows, from one read-only snapshot. A job resumes after its last key."""

import hashlib
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from batchwell.errors import InputError
from batchwell.files.arrow import columns, tables
from batchwell.files.input.source import Fragments, Position, ResumableSource
from batchwell.files.plan import Plan
from batchwell.files.postgres import decoding
from batchwell.files.postgres.connection import Connection
from batchwell.storage.places import Place


class PostgresSource(ResumableSource):
    """The job's own SQL calls the query's columns c0, c1 and so on."""

    def __init__(
        self, db: Connection, plan: Plan, note: Callable[[str], None], check: Callable[[], None]
    ) -> None:
        self._db, self._plan, self.note, self.check = db, plan, note, check
        self.has_file_rows, self.folder, self.roots = False, Place.at(str(Path.cwd())), None
        self.estimate: int | None = None
        self.database = db.database()
        db.run("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
        if plan.query:
            self._query = plan.query.rstrip("; \t\r\n") + "\n"  # It may end with a comment.
        else:
            self._query = f"TABLE {db.table_name(plan.from_table or plan.table or '')}"
        described = decoding.describe(db, self._query)
        for name, times in Counter(column.name for column in described).items():
            if times > 1:
                raise InputError(f"The query has {times} columns {name!r}. Rename them with AS.")
        self.columns = {column.name: column for column in described}
        names = list(self.columns)
        self.key = [columns.find(name, names) for name in plan.key]
        self._order = ", ".join(f"c{names.index(name)}" for name in self.key)
        self._from = f"({self._query}) AS q ({', '.join(f'c{at}' for at in range(len(names)))})"
        self._resumes_after: Position = None
        self._keys: deque[tuple[int, list[pa.Array]]] = deque()
        """For each fragment that is not yet committed, its first row and its keys as text."""
        self._checksum = ""
        """Of the snapshot's rows, with --update."""
        if self.key:
            self._survey()

    def fingerprint(self) -> str:
        """Of what is asked. Only an update, which promises fresh rows, minds if they change."""
        types = [(column.name, column.type) for column in self.columns.values()]
        asked = hashlib.sha256(repr((self.database[1], self._query, types)).encode()).hexdigest()
        return f"{asked}:{self._checksum}"

    def matches(self, fingerprint: str) -> bool:
        asked, _, checksum = fingerprint.partition(":")
        if checksum and self._checksum and checksum != self._checksum:
            return False
        return asked == self.fingerprint().partition(":")[0]

    def position(self, rows: int) -> Position:
        while len(self._keys) > 1 and self._keys[1][0] < rows:
            self._keys.popleft()
        if not self._keys or rows <= self._keys[0][0]:
            return self._resumes_after
        first_row, keys = self._keys[0]
        return [column[rows - 1 - first_row].as_py() for column in keys]

    def resume_after(self, position: Position) -> bool:
        self._resumes_after = position
        return position is not None

    def fragments(self) -> Fragments:
        # --infer-types reads all the rows first, and their keys would fill the memory.
        return self._read(0, None, keeps_keys=not self._plan.infer_types)

    def fragments_after(self, rows: int) -> Fragments | None:
        if not (rows or self._plan.infer_types):
            return None
        return self._read(rows, self._resumes_after if rows else None, keeps_keys=True)

    def _read(self, row: int, after: Position, keeps_keys: bool) -> Fragments:
        self._keys.clear()
        wanted, keys = list(self.columns.values()), [self.columns[name] for name in self.key]
        selected = [column.selected(f"c{at}") for at, column in enumerate(wanted)]
        selected += [f"c{wanted.index(column)}::text" for column in keys]
        # Without new names, ORDER BY would mean the columns as they are selected, such as text.
        listed = ", ".join(f"{each} AS s{at}" for at, each in enumerate(selected))
        query = f"SELECT {listed} FROM {self._from}"
        if after:
            last = ", ".join(f"${at}::text::{each.unbounded}" for at, each in enumerate(keys, 1))
            query += f" WHERE ({self._order}) > ({last})"
        query += f" ORDER BY {self._order}" if keys else ""
        as_text = [column._replace(item="text", is_array=False) for column in keys]
        for arrays in decoding.stream(self._db, query, wanted + as_text, *after or ()):
            rows = len(arrays[0])
            if keys and keeps_keys and rows:
                self._keys.append((row, arrays[len(wanted) :]))
            row += rows
            yield tables.of(dict(zip(self.columns, arrays, strict=False)), rows, {})
        self.estimate = row

    def _survey(self) -> None:
        """A resumed job would pass over a null key or a repeat of its last, so all are checked."""
        order = self._order
        rows = f"SELECT {order}, {self._row_hash()} AS hash FROM {self._from}"
        if self._plan.limit is not None:
            rows += f" ORDER BY {order} LIMIT {self._plan.limit + 1}"
        ((self.estimate, self._checksum, nulls, repeated),) = self._db.run(
            "SELECT coalesce(sum(n), 0)::bigint, concat(sum(hash)),"
            f" sum(n) FILTER (WHERE num_nulls({order}) > 0),"
            f" min(concat_ws(', ', {order})) FILTER (WHERE n > 1) FROM (SELECT {order},"
            f" count(*) AS n, min(hash) AS hash FROM ({rows}) keys GROUP BY {order}) counted"
        )
        key = ", ".join(self.key)
        if nulls:
            raise InputError(f"The key ({key}) is null in {nulls:,} of the input's rows.")
        if repeated is not None:
            raise InputError(
                f"More than one of the input's rows has the key ({key}) = ({repeated:.200}). "
                "Give a --key that tells them apart."
            )

    def _row_hash(self) -> str:
        """The model's own columns are left out, as the job may be filling them in."""
        if not self._plan.update:
            return "NULL::bigint"
        output = f"{columns.key(self._plan.output_column)}_"
        read = [
            f"c{at}"
            for at, name in enumerate(self.columns)
            if not f"{columns.key(name)}_".startswith(output)
        ]
        return f'hashtextextended(ROW({", ".join(read)})::text COLLATE "C", 0)'
