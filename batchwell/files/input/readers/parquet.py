"""Parquet, a page at a time however large its row groups are."""

from collections import deque
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchwell.errors import InputError
from batchwell.files.arrow import cells
from batchwell.files.input.readers import schemas
from batchwell.files.input.readers.file import FRAGMENT_BYTES, FRAGMENT_ROWS, File

_PROBE_ROWS = 32


def read(file: File) -> Iterator[pa.Table]:
    parquet = _open(file, "us")
    file.rows = parquet.metadata.num_rows
    used = schemas.used_columns(parquet.schema_arrow, file)
    if _needs_nanoseconds(parquet, used, file):
        parquet = _open(file, "ns")
    schema = parquet.schema_arrow
    # DuckDB writes these, and Arrow has no type for them.
    found = {c.path: "interval" for c in _leaves(parquet, used) if c.converted_type == "INTERVAL"}
    schemas.note_foreign_types(found | schemas.foreign_types(map(schema.field, used)), file)
    _note_legacy_calendar(parquet, used, file)
    try:
        yield from schemas.with_indexes(_tables(parquet, used), schema, file)
    except pa.ArrowInvalid:
        _blame_a_column(parquet, used)
        raise


def _open(file: File, int96_unit: str) -> pq.ParquetFile:
    return pq.ParquetFile(
        file.seekable,
        buffer_size=FRAGMENT_BYTES // 8,
        pre_buffer=False,
        coerce_int96_timestamp_unit=int96_unit,
    )


def _tables(parquet: pq.ParquetFile, used: list[str]) -> Iterator[pa.Table]:
    """A column that is not used is not read, so that it cannot stop the job. It holds nulls."""
    schema = parquet.schema_arrow
    batches = partial(parquet.iter_batches, use_threads=False)
    if len(used) < len(schema):
        batches = partial(batches, columns=used)

    def table_of(rows: pa.RecordBatch) -> pa.Table:
        return schemas.table_of(rows.select(used), schema)

    yield table_of(pa.record_batch([pa.nulls(0, kind) for kind in schema.types], schema))
    # Values that repeat are far larger in memory than in the file.
    probe = next(batches(_PROBE_ROWS), None)
    probed_bytes = table_of(probe).nbytes // len(probe) if probe else 0
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        row_bytes = max(group.total_byte_size // max(group.num_rows, 1), probed_bytes, 1)
        rows = min(FRAGMENT_ROWS, 1 + FRAGMENT_BYTES // row_bytes)
        yield from map(table_of, batches(rows, [index]))


def _blame_a_column(parquet: pq.ParquetFile, used: list[str]) -> None:
    """Arrow's error names none. It cannot read a null that DuckDB writes in a fixed-size array."""
    for name in used:
        try:
            deque(parquet.iter_batches(_PROBE_ROWS**2, columns=[name], use_threads=False), 0)
        except pa.ArrowInvalid as error:
            raise InputError(
                f"Arrow cannot read its column {name!r} ({error}). Save that as another type, "
                "or leave it out with --keep and --column."
            ) from None


def _needs_nanoseconds(parquet: pq.ParquetFile, used: list[str], file: File) -> bool:
    """Spark's INT96 timestamps have nanoseconds and any year. Arrow's have one or the other.

    In nanoseconds, Arrow wraps a date outside 1677 to 2262 around, with no error.
    """
    paths = [leaf.path for leaf in _leaves(parquet, used) if leaf.physical_type == "INT96"]
    nanos = {path: partial(_timestamps, _open(file, "ns"), path) for path in paths}
    if not any((nano % 1000).any() for path in paths for nano in nanos[path]()):
        return False
    finer, has_far_dates = None, False
    for path in paths:
        for micro, nano in zip(_timestamps(parquet, path), nanos[path](), strict=True):
            has_far_dates |= bool((micro != nano // 1000).any())
            if (micro * 1000 != nano).any():  # The product wraps around as Arrow's does.
                finer = path
    if finer and has_far_dates:
        file.note(
            f"Column {finer!r} was cut to microseconds, as the file also has dates outside the "
            "years 1677 to 2262."
        )
    return finer is not None and not has_far_dates


def _leaves(parquet: pq.ParquetFile, names: list[str]) -> list[pq.ColumnSchema]:
    starts = tuple(f"{name}." for name in names)
    return [leaf for leaf in parquet.schema if f"{leaf.path}.".startswith(starts)]


def _timestamps(parquet: pq.ParquetFile, path: str) -> Iterator[np.ndarray]:
    for batch in parquet.iter_batches(FRAGMENT_ROWS, columns=[path], use_threads=False):
        for leaf in cells.leaves(batch[0]):
            if pa.types.is_timestamp(leaf.type):
                yield leaf.drop_null().view(pa.int64()).to_numpy()


def _note_legacy_calendar(parquet: pq.ParquetFile, used: list[str], file: File) -> None:
    """Only the footer tells Spark that old dates are Julian, and the output will not have it."""
    footer = parquet.metadata.metadata or {}
    is_legacy = footer.get(b"org.apache.spark.version", b"3.1") < b"3.1" or any(
        key.startswith(b"org.apache.spark.legacy") for key in footer
    )
    for name in used if is_legacy else ():
        if any(map(pa.types.is_temporal, cells.leaf_types(parquet.schema_arrow.field(name).type))):
            file.note(
                f"Spark may have saved column {name!r} in its legacy calendar. Values before 1900 "
                "pass through as they are stored, and may differ from what Spark shows."
            )
