"""Arrow IPC, as a file (which Feather is) or as a stream, a slice at a time.

The file is mapped into memory, because one record batch may hold all of its rows.
"""

import json
import mmap
from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa

from batchwell.data.series import FILE_FEATURES
from batchwell.errors import InputError
from batchwell.files.arrow import cells, tables
from batchwell.files.input.readers import schemas
from batchwell.files.input.readers.file import FRAGMENT_BYTES, FRAGMENT_ROWS, File

FILE_MARK, MESSAGE_MARK = b"ARROW1", b"\xff\xff\xff\xff"

_END_OF_STREAM = MESSAGE_MARK + bytes(4)
_CUT_SHORT = "it ends before its rows do. Was it cut short?"
_PROBE_ROWS = 32
_WITHOUT_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def read(file: File) -> Iterator[pa.Table]:
    if not file.start.startswith((FILE_MARK, MESSAGE_MARK)):
        raise InputError("it is not an Arrow file or stream, or Feather of version 2.")
    schema = next(_batches(file.mapped)).schema
    # Counting first also finds a stream that was cut short before any row is run.
    file.rows = sum(map(len, _batches(file.mapped)))
    used = schemas.used_columns(schema, file)
    schemas.note_foreign_types(schemas.foreign_types(map(schema.field, used)), file)
    return schemas.with_indexes(_tables(file.mapped, schema, used), schema, file)


def _tables(mapped: mmap.mmap, schema: pa.Schema, used: list[str]) -> Iterator[pa.Table]:
    media = _media_columns(schema)

    def table_of(rows: pa.RecordBatch) -> pa.Table:
        table = schemas.table_of(_copy(rows), schema)
        fields = [f.with_metadata(tables.MEDIA) if f.name in media else f for f in table.schema]
        return pa.table(table.columns, pa.schema(fields))

    nested = [name for name in used if _is_nested(schema.field(name).type)]
    flat, size = list(set(used) - set(nested)), _PROBE_ROWS
    for batch in _batches(mapped):
        if not batch.schema.equals(schema):
            raise InputError("it holds several streams, and their columns differ.")
        # Arrow follows a damaged file's offsets unless it is asked to check them. It checks all
        # of a nested column for any slice, so that is done once.
        rows, start = batch.select(used), 0
        rows.validate()
        rows.select(nested).validate(full=True)
        while True:
            rows[start : start + size].select(flat).validate(full=True)
            yield (table := table_of(rows[start : start + size]))
            mapped.madvise(mmap.MADV_DONTNEED)
            if (start := start + size) >= len(batch):
                break
            size = min(FRAGMENT_ROWS, 1 + FRAGMENT_BYTES * size // (1 + table.nbytes))


def _batches(mapped: mmap.mmap) -> Iterator[pa.RecordBatch]:
    """The first has no rows, so that a file with none still gives its columns."""
    source = pa.BufferReader(pa.py_buffer(mapped))
    is_file = mapped[: len(FILE_MARK)] == FILE_MARK
    ending = FILE_MARK if is_file else _END_OF_STREAM
    if mapped[-len(ending) :] != ending:
        raise InputError(_CUT_SHORT)
    for batch in (_of_file if is_file else _of_streams)(source):
        yield batch
        mapped.madvise(mmap.MADV_DONTNEED)


def _of_file(source: pa.BufferReader) -> Iterator[pa.RecordBatch]:
    reader = pa.ipc.open_file(source)
    yield _no_rows(reader.schema)
    yield from map(reader.get_batch, range(reader.num_record_batches))


def _of_streams(source: pa.BufferReader) -> Iterator[pa.RecordBatch]:
    """Arrow stops in silence after the first stream, and at a cut between two batches."""
    while source.tell() < source.size():
        reader = pa.ipc.open_stream(source)
        yield _no_rows(reader.schema)
        end = source.tell()
        for batch in reader:
            end = source.tell()
            yield batch
        if source.tell() == end:
            raise InputError(_CUT_SHORT)


def _no_rows(schema: pa.Schema) -> pa.RecordBatch:
    return pa.record_batch([pa.nulls(0, kind) for kind in schema.types], schema)


def _is_nested(kind: pa.DataType) -> bool:
    return getattr(kind, "storage_type", kind).num_fields > 0 or pa.types.is_dictionary(kind)


def _copy(rows: pa.RecordBatch) -> pa.RecordBatch:
    """In memory of its own, so that the file's pages can be let go."""
    for at, column in enumerate(rows.columns):
        if (kind := _plain_type(column.type)) != column.type:
            column = column.cast(kind)
        rows = rows.set_column(at, rows.schema.names[at], pa.concat_arrays([column]))
    return rows


def _plain_type(kind: pa.DataType) -> pa.DataType:
    """Without views, which Polars writes. A slice of them holds the bytes of all the rows."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_plain_type(field.type)) for field in kind])
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _plain_type(kind.value_type), kind.ordered)
    if cells.is_list(kind):
        item = kind.value_field.with_type(_plain_type(kind.value_type))
        is_large = pa.types.is_large_list(kind)
        return pa.large_list(item) if is_large else pa.list_(item, getattr(kind, "list_size", -1))
    return _WITHOUT_VIEWS.get(kind, kind)


def _media_columns(schema: pa.Schema) -> list[str]:
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return [
            n
            for n, f in features.items()
            if isinstance(f, dict) and f.get("_type") in FILE_FEATURES
        ]
    return []
