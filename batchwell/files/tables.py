"""Rows on their way through a file job, as Arrow tables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import pyarrow as pa

from batchwell.errors import LimitError
from batchwell.files import cells

OWN = "batchwell:"
"""Starts the names of the columns that the job adds for itself."""
FAULT = f"{OWN}fault"
"""Why a row cannot go to the model."""

MAX_COLUMNS = 2**14

_NOT_TEXT = "It has bytes or escapes that are not valid text. Check the file's --encoding."


def of(columns: Mapping[str, Sequence[Any]], rows: int, faults: dict[int, str]) -> pa.Table:
    arrays = {name: _column(values, faults) for name, values in columns.items()}
    if faults or not arrays:
        arrays[FAULT] = pa.array([faults.get(row) for row in range(rows)], pa.string())
    return pa.table(arrays)


def _column(values: Sequence[Any], faults: dict[int, str]) -> pa.Array:
    try:
        return cells.column(values)
    except UnicodeError:
        values = list(values)
    for row, value in enumerate(values):
        try:
            msgspec.json.encode(value)
        except UnicodeError:
            values[row] = mended(value)
            faults.setdefault(row, _NOT_TEXT)
    return cells.column(values)


def mended(value: Any) -> Any:
    """With U+FFFD for each lone surrogate."""
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {mended(key): mended(item) for key, item in value.items()}
    return list(map(mended, value)) if isinstance(value, list) else value


def users_columns(table: pa.Table | pa.Schema) -> list[str]:
    names = table.names if isinstance(table, pa.Schema) else table.column_names
    return [name for name in names if not name.startswith(OWN)]


def require_few(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise LimitError(f"it has more than {MAX_COLUMNS:,} columns.")


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    kinds: dict[str, pa.DataType] = {}
    for schema in schemas:
        for field in schema:
            kinds[field.name] = cells.common(kinds.get(field.name, field.type), field.type)
    return pa.schema(kinds)


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Columns that the table lacks are null."""
    if table.schema == schema:
        return table
    names, nothing = set(table.column_names), pa.nulls(len(table))
    found = (table[field.name] if field.name in names else nothing for field in schema)
    return pa.table(list(map(cells.convert, found, schema.types)), schema)


def join(tables: Sequence[pa.Table]) -> pa.Table:
    schema = common_schema(table.schema for table in tables)
    return pa.concat_tables(conform(table, schema) for table in tables)
