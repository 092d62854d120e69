"""What Parquet and Arrow files have in common: a schema, and what pandas has put in it."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from batchwell.errors import InputError
from batchwell.files.arrow import tables
from batchwell.files.input.readers.file import File


def used_columns(schema: pa.Schema, file: File) -> list[str]:
    if len(set(schema.names)) < len(schema):
        raise InputError("two of its columns have the same name.")
    return file.used(schema.names)


def table_of(rows: pa.RecordBatch, schema: pa.Schema) -> pa.Table:
    """`rows` has the columns that are used. The others hold nulls, so none can stop the job."""
    found = dict.fromkeys(schema.names, pa.nulls(len(rows)))
    return tables.of(
        found | {name: _plain(rows[name]) for name in rows.schema.names}, len(rows), {}
    )


def _plain(column: pa.Array) -> pa.Array:
    """Without pandas' own types, or its categories: each slice would carry all of them."""
    if isinstance(column.type, pa.ExtensionType):
        column = column.storage
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def foreign_types(fields: Iterable[pa.Field]) -> dict[str, str]:
    """The columns of a type that Arrow lacks, such as pandas' periods."""
    found = {}
    for field in fields:
        if isinstance(field.type, pa.ExtensionType):  # A library in this process has defined it.
            found[field.name] = field.type.extension_name
        elif name := (field.metadata or {}).get(b"ARROW:extension:name"):
            found[field.name] = name.decode(errors="replace")
    return found


def note_foreign_types(found: dict[str, str], file: File) -> None:
    for column, kind in found.items():
        if not kind.startswith("datasets."):  # Its arrays are nested lists, and lose nothing.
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
