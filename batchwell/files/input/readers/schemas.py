"""What Parquet and Arrow files have in common: a schema, and what pandas has put in it."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from batchwell.errors import InputError
from batchwell.files.arrow import tables
from batchwell.files.input.readers import pandas_types
from batchwell.files.input.readers.file import File


def used_columns(schema: pa.Schema, file: File) -> list[str]:
    if len(set(schema.names)) < len(schema):
        raise InputError("two of its columns have the same name.")
    return file.used(schema.names)


def table_of(rows: pa.RecordBatch, schema: pa.Schema) -> pa.Table:
    """`rows` has the columns that are used. The others hold nulls, so none can stop the job."""
    found = dict.fromkeys(schema.names, pa.nulls(len(rows)))
    found |= {name: plain(rows[name], schema.field(name)) for name in rows.schema.names}
    return tables.of(found, len(rows), {})


def plain(column: pa.Array, field: pa.Field) -> pa.Array:
    """Without a library's own types, or categories: each slice would carry all of them."""
    if isinstance(column.type, pa.ExtensionType):
        return plain(column.storage, field)
    if pa.types.is_dictionary(column.type):
        return plain(column.dictionary_decode(), field)
    if is_pandas_own(field):
        return pandas_types.plain(column, field.name, *_extension(field))
    return column


def is_pandas_own(field: pa.Field) -> bool:
    return _extension(field)[0] in (pandas_types.PERIOD, pandas_types.INTERVAL)


def _extension(field: pa.Field) -> tuple[str, bytes]:
    """The name and the details of a type that Arrow lacks. Both are empty for any other."""
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if isinstance(kind, pa.ExtensionType):  # A library in this process has defined it.
        return kind.extension_name, kind.__arrow_ext_serialize__()
    found = field.metadata or {}
    name = found.get(b"ARROW:extension:name", b"").decode(errors="replace")
    return name, found.get(b"ARROW:extension:metadata", b"")


def foreign_types(fields: Iterable[pa.Field]) -> dict[str, str]:
    """The columns of a type that Arrow lacks, such as pandas' periods."""
    return {field.name: name for field in fields if (name := _extension(field)[0])}


def note_foreign_types(found: dict[str, str], file: File) -> None:
    for column, kind in found.items():
        if kind == pandas_types.PERIOD:
            file.note(f"Column {column!r} has the type {kind}, and is read as text.")
        # Intervals and datasets' arrays, which are nested lists, lose nothing.
        elif not kind.startswith(("datasets.", pandas_types.INTERVAL)):
            file.note(
                f"Column {column!r} has the type {kind}, and is read as the numbers or bytes that "
                "store it. To keep its meaning, save it as text."
            )


def with_indexes(
    fragments: Iterable[pa.Table], schema: pa.Schema, file: File
) -> Iterator[pa.Table]:
    """pandas keeps an index of evenly spaced integers in the schema, and writes no column."""
    indexes = _range_indexes(schema, file)
    for table in fragments:
        for name, rest in indexes.items():
            field = pa.field(name, pa.int64(), metadata=tables.INDEX)
            table = table.append_column(field, pa.array(rest[: len(table)], pa.int64()))
            indexes[name] = rest[len(table) :]
        yield table


def _range_indexes(schema: pa.Schema, file: File) -> dict[str, range]:
    found = {}
    for name, values in _described_ranges((schema.metadata or {}).get(b"pandas", b"{}")):
        if name is None:
            if (values.start, values.step) != (0, 1):
                file.note("Its pandas index has no name, and was left out. To keep it, name it.")
        elif len(values) != file.rows:
            file.note(f"Its pandas index {name!r} was left out, as it is for other rows.")
        elif str(name) in schema.names:
            file.note(f"Its pandas index {name!r} was left out, as a column has that name.")
        else:
            found[str(name)] = values
    return found


def _described_ranges(footer: bytes) -> Iterator[tuple[Any, range]]:
    with suppress(ValueError, TypeError, KeyError):  # Other programs imitate pandas' footer.
        for index in json.loads(footer)["index_columns"]:
            if isinstance(index, dict) and index["kind"] == "range":
                yield index.get("name"), range(index["start"], index["stop"], index["step"])
