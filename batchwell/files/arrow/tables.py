"""Rows on their way through a file job, as Arrow tables, and one schema for tables that differ."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from batchwell.errors import InputError, LimitError
from batchwell.files.arrow import casting, cells, mending

OWN = "batchwell:"
"""The prefix of the names of the columns that the job adds for itself."""
FAULT = f"{OWN}fault"
"""Why a row cannot go to the model."""
MENDED = f"{OWN}mended"
"""The names of the columns in which this row had a value that `mending` has replaced."""
OUTPUT = f"{OWN}output"
ANSWER = f"{OWN}answer"
"""In an output that has a language model's details too, the field with the answer itself."""
ERROR = f"{OWN}error"
"""A failed row's line of the error file."""
TRUNCATED = f"{OWN}truncated"
"""Whether the model cut the row short. Only a job that needs to know has this column."""
DIGEST = f"{OWN}digest"
"""Sixteen bytes by which a later job knows the row's inputs again. Not every job has it either."""

INDEX = {b"batchwell": b"index"}
"""The metadata of a column that is made from pandas' range index."""
MEDIA = {b"batchwell": b"media"}
"""The metadata of a column of `datasets`' images or recordings. The model gets their `bytes`."""
_MISSING = {b"batchwell": b"missing"}
"""The metadata of a column with no value yet, whose type may therefore be a writer's guess."""

MAX_COLUMNS = 2**14

_ALL_OWN = (FAULT, MENDED, OUTPUT, ERROR, TRUNCATED, DIGEST)


def of(columns: Mapping[str, Any], rows: int, faults: dict[int, str]) -> pa.Table:
    """A reader's table. Each column is an Arrow array, a NumPy array or Python values."""
    for name in columns.keys() & _ALL_OWN:
        raise InputError(f"it has a column {name!r}, and the job needs that name. Rename it.")
    arrays: dict[str, pa.Array] = {}
    mended: dict[int, list[str]] = defaultdict(list)
    for name, values in columns.items():
        arrays[name], changed_rows = _column(values)
        for row in changed_rows:
            mended[row].append(name)
    if mended:
        arrays[MENDED] = pa.array(list(map(mended.get, range(rows))), pa.list_(pa.string()))
    if faults or not arrays:
        arrays[FAULT] = pa.array([faults.get(row) for row in range(rows)], pa.string())
    return pa.table(arrays)


def _column(values: Any) -> tuple[pa.Array, list[int]]:
    """With the rows that had to be mended."""
    if isinstance(values, pa.Array):
        array, has_changed = mending.column(values)
        return array, np.flatnonzero(has_changed).tolist()
    try:
        return cells.column(values), []
    except UnicodeError:
        values = values.tolist() if isinstance(values, np.ndarray) else list(values)
    changed_rows = []
    for row, value in enumerate(values):
        try:
            msgspec.json.encode(value)
        except UnicodeError:
            values[row] = mending.value(value)
            changed_rows.append(row)
    return cells.column(values), changed_rows


def users_columns(table: pa.Table) -> list[str]:
    return [name for name in table.column_names if name not in _ALL_OWN]


def only(table: pa.Table, names: Iterable[str | None]) -> pa.Table:
    """With those of the user's columns that are named, and all of the job's own."""
    wanted = {*names, *_ALL_OWN}
    return table.select([name for name in table.column_names if name in wanted])


def faults_of(table: pa.Table) -> dict[int, str]:
    """A mended cell is a fault only if the table still has its column."""
    present = set(table.column_names)
    mended = table[MENDED].to_pylist() if MENDED in present else ()
    faults = {
        row: f"Column {name!r} has bytes or escapes that are not valid text or JSON, such as half "
        "an emoji. Mend the value, or check the file's --encoding."
        for row, names in enumerate(mended)
        for name in names or ()
        if name in present
    }
    causes = table[FAULT].to_pylist() if FAULT in present else ()
    return faults | {row: cause for row, cause in enumerate(causes) if cause}


def with_faults(table: pa.Table, faults: dict[int, str]) -> pa.Table:
    """Each is added to any fault that its row has."""
    if not faults:
        return table
    causes = [None] * len(table)
    if FAULT in table.column_names:
        causes, table = table[FAULT].to_pylist(), table.drop_columns(FAULT)
    joined = [
        " ".join(filter(None, (old, faults.get(at)))) or None for at, old in enumerate(causes)
    ]
    return table.append_column(FAULT, pa.array(joined, pa.string()))


def require_few(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise LimitError(f"it has more than {MAX_COLUMNS:,} columns.")


def empty(schema: pa.Schema) -> pa.Table:
    """Arrow's own `empty_table` cannot make nested extension types."""
    return pa.table([pa.nulls(0, kind) for kind in schema.types], schema)


def schema_of(table: pa.Table) -> pa.Schema:
    """The table's schema, which also tells `common_schema` the columns that have no value."""
    return pa.schema(
        pa.field(name, column.type, metadata=_MISSING if casting.is_missing(column) else None)
        for name, column in zip(table.column_names, table.columns, strict=True)
    )


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    fields: dict[str, pa.Field] = {}
    for schema in schemas:
        for field in schema:
            fields[field.name] = _common(fields.get(field.name, field), field)
    return pa.schema(fields.values())


def _common(first: pa.Field, second: pa.Field) -> pa.Field:
    kind = casting.common(first.type, second.type)
    filled = [field for field in (first, second) if field.metadata != _MISSING]
    if (kind == cells.JSON or pa.types.is_temporal(kind)) and len(filled) < 2:
        kind = (filled or [second])[0].type
    return pa.field(first.name, kind, metadata=None if filled else _MISSING)


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Cast the table to `schema`. Columns that it lacks are filled with nulls."""
    if table.schema.equals(schema, check_metadata=True):
        return table
    names, columns = set(table.column_names), []
    for name, kind in zip(schema.names, schema.types, strict=True):
        column = table[name] if name in names else pa.nulls(len(table))
        try:
            columns.append(casting.convert(column, kind))
        except (pa.ArrowException, TypeError, OverflowError) as error:
            raise InputError(
                f"Column {name.removeprefix(OWN)!r} is {column.type} in some rows, and must be "
                f"{kind} for others: {error}. Give it one type, or leave it out with --keep."
            ) from None
    return pa.table(columns, schema)


def join(tables: Sequence[pa.Table]) -> pa.Table:
    schema = common_schema(map(schema_of, tables))
    return pa.concat_tables(conform(table, schema) for table in tables)
