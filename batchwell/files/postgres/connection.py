"""A connection to Postgres, whose errors say who must act and never hold its password."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import psycopg
from psycopg.conninfo import conninfo_to_dict

from batchwell.errors import InputError, StorageError
from batchwell.storage import places

MAX_NAME_BYTES = 63

_NAME = r'"(?:[^"]|"")+"|[^."][^.]*'
# SQLSTATEs of a lost connection, a rollback, a full server, a lock, a shutdown and a bad disk.
_MAY_PASS = ("08", "25P03", "25P04", "40", "53", "55P03", "57", "58")
# libpq gives no SQLSTATE for a connection that the server has refused.
_REFUSED = re.compile(r"authentication failed|no password supplied|does not exist|pg_hba\.conf")
_SETTINGS = """
SET DateStyle = ISO; SET IntervalStyle = postgres; SET extra_float_digits = 3; SET jit = off;
SET tcp_keepalives_idle = 30; SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 3
"""
_SHOWN_CHARACTERS = 300


class TableName(NamedTuple):
    schema: str
    name: str

    def __str__(self) -> str:
        return f"{quoted(self.schema)}.{quoted(self.name)}"

    @property
    def shown(self) -> str:
        """As one would type it in SQL."""
        return ".".join(n if re.fullmatch(r"[a-z_][a-z_\d]*", n) else quoted(n) for n in self)


class Connection:
    def __init__(self, url: str) -> None:
        self.shown = places.shown(url)
        defaults = {"fallback_application_name": "batchwell", "keepalives_idle": "30"}
        defaults["connect_timeout"] = os.environ.get("PGCONNECT_TIMEOUT", "10")
        try:
            given = conninfo_to_dict(f"postgresql://{url.partition('://')[2]}")
        except (psycopg.Error, UnicodeError):  # Its message may quote the password.
            raise InputError(places.BAD_POSTGRES_URL) from None
        options: dict[str, Any] = defaults | given | {"client_encoding": "UTF8"}
        try:
            # A raw cursor binds $1, and so leaves alone a % in a name or in the user's query.
            self._raw = psycopg.connect(
                **options, autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor
            )
        except psycopg.Error as error:
            cause = " ".join(str(error).partition("\nMultiple")[0].split()).rstrip(".")
            may_pass = isinstance(error, psycopg.OperationalError) and not _REFUSED.search(cause)
            kind = StorageError if may_pass else InputError
            raise kind(f"Cannot connect to {self.shown}: {cause}.") from None
        self.run(_SETTINGS)

    def run(self, statement: str, *values: Any, binary: bool = False) -> psycopg.Cursor[Any]:
        with self._translating():
            return self._raw.execute(statement.encode(), values or None, binary=binary)

    def value(self, statement: str, *values: Any) -> Any:
        """The first column of the first row, or None if there is no row."""
        row = self.run(statement, *values).fetchone()
        return row[0] if row else None

    def copy(self, table: str, data: Iterable[memoryview]) -> None:
        statement = f"COPY {table} FROM STDIN (FORMAT binary)".encode()
        with self._translating(), self._raw.cursor().copy(statement) as copy:
            for part in data:
                copy.write(part)

    @contextmanager
    def transaction(self, is_trial: bool = False) -> Iterator[None]:
        """A trial is rolled back. Inside another transaction, this is a savepoint."""
        with self._translating(), self._raw.transaction(force_rollback=is_trial):
            yield

    def table_name(self, text: str) -> TableName:
        """Of the table that TABLE or SCHEMA.TABLE means, or else of the one that it would make."""
        if not (match := re.fullmatch(rf"(?:({_NAME})\.)?({_NAME})", text)):
            raise InputError(f'{text!r} is not TABLE or SCHEMA.TABLE. Put a name with a dot in "".')
        parts = list(filter(None, match.groups()))
        exact = [p[1:-1].replace('""', '"') if p[0] == '"' else p for p in parts]
        folded = [e if p[0] == '"' else e.lower() for p, e in zip(parts, exact, strict=True)]
        for names in (exact, folded):
            found = self.run(
                "SELECT nspname, relname FROM pg_class c JOIN pg_namespace n"
                " ON n.oid = relnamespace WHERE c.oid = to_regclass($1)",
                ".".join(quoted(short_enough(name)) for name in names),
            ).fetchone()
            if found:
                return TableName(*found)
        schema = exact[0] if len(exact) > 1 else self.value("SELECT current_schema()")
        return TableName(schema or "public", exact[-1])

    def oid(self, table: TableName) -> int | None:
        return self.value("SELECT to_regclass($1)::oid", str(table))

    def database(self) -> tuple[Any, ...]:
        """Equal for two connections to one database, whatever their URLs."""
        return self.run("SELECT pg_postmaster_start_time(), current_database()").fetchall()[0]

    def close(self) -> None:
        self._raw.close()

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            said = (error.diag.message_primary or str(error), error.diag.message_detail)
            cause = ". ".join(
                " ".join(s[:_SHOWN_CHARACTERS].split()).rstrip(".") for s in said if s
            )
            if self._raw.closed or (error.sqlstate or "").startswith(_MAY_PASS):
                raise StorageError(f"Cannot go on with {self.shown}: {cause}.") from None
            raise InputError(f"Postgres at {self.shown} says: {cause}.") from None


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def short_enough(name: str) -> str:
    """Postgres would cut a long name short, and so might give it to two things."""
    if len(name.encode(errors="replace")) > MAX_NAME_BYTES or "\0" in name:
        raise InputError(f"A name in Postgres has up to {MAX_NAME_BYTES} bytes, unlike {name!r}.")
    return name
