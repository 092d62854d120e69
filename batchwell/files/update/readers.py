"""Reads back what the writers wrote. Unlike an input's readers, these guess nothing.

A text format keeps no types, so there an output stays the text that it was written as.
"""

import csv
import io
import json
import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from numpy.lib import format as npy

from batchwell.errors import InputError
from batchwell.files.arrow import cells, json_text
from batchwell.files.arrow.tables import OUTPUT
from batchwell.files.output import csv_cells, layout
from batchwell.files.output.destination import Destination
from batchwell.storage.places import Place

_BYTES, _ROWS = 2**22, 2**15
# Arrow reads CSV by blocks, and a row must fit in one.
_CSV_BLOCK_BYTES = 2**24
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_UNREADABLE = (pa.ArrowException, OSError, ValueError, KeyError, csv.Error)

_decode_lines = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode_lines


class UnreadableError(InputError):
    """The output is damaged."""


def column_names(to: Destination) -> list[str]:
    with _opened(to, to.files()[0]) as file:
        if to.suffix == ".parquet":
            return pq.read_schema(file).names
        if to.suffix in _DELIMITERS:
            text = io.TextIOWrapper(file, "utf-8-sig", newline="")
            header = next(csv.reader(text, delimiter=_DELIMITERS[to.suffix]), [])
            escaped = csv_cells.may_be_escaped(pa.array(header, pa.string())).to_pylist()
            return [
                name[1:] if is_so else name for name, is_so in zip(header, escaped, strict=True)
            ]
        return [] if to.suffix == ".npy" else list(chain(*_decode_lines(file.readline())))


def last_type(to: Destination) -> pa.DataType:
    """Of the last column's first values, whatever the format."""
    names = column_names(to)[-1:] or ["output"]
    for table in tables(to, names, are_outputs=False):
        column = cells.plain(table[0]).drop_null()
        if to.suffix in _DELIMITERS:
            with suppress(ValueError):
                column = cells.column([json.loads(cell) for cell in column[:1].to_pylist()])
        if len(column):
            return column.type
    return pa.null()


def tables(to: Destination, names: list[str], are_outputs: bool) -> Iterator[pa.Table]:
    """Those columns of the output."""
    for place in to.files():
        with _opened(to, place) as file:
            if to.suffix == ".parquet":
                yield from _parquet(file, names)
            elif to.suffix == ".npy":
                yield from (pa.table([column], names) for column in _array(file))
            elif to.suffix in _DELIMITERS:
                yield from _delimited(file, column_names(to), names, _DELIMITERS[to.suffix])
            else:
                yield from _json_lines(file, names, are_outputs)


def unless_escaped(to: Destination, digests: pa.Array, columns: Iterable[pa.Array]) -> pa.Array:
    """With null for each row in which a cell's first apostrophe may not be its own."""
    for column in columns if to.suffix in _DELIMITERS else ():
        digests = pc.if_else(csv_cells.may_be_escaped(cells.plain(column)), None, digests)
    return digests


def as_written(to: Destination, outputs: pa.Array) -> pa.Array:
    """New outputs as they would be read back, so that they can stand beside old ones."""
    if to.suffix in (".parquet", ".npy") or pa.types.is_null(outputs.type):
        return outputs
    columns = layout.outputs(pa.table({OUTPUT: outputs}), OUTPUT)
    written = {name: _as_text(to, column) for name, column in columns.items()}
    return layout.joined(written, OUTPUT, outputs.type)


def _as_text(to: Destination, column: pa.Array) -> pa.Array:
    if to.suffix in _DELIMITERS:
        return csv_cells.of(column, None).cast(pa.string())
    return pa.ExtensionArray.from_storage(cells.JSON, json_text.of(column))


@contextmanager
def _opened(to: Destination, place: Place) -> Iterator[BinaryIO]:
    try:
        with ExitStack() as stack:
            file = stack.enter_context(place.reader())
            if to.codec:
                file = io.BufferedReader(pa.CompressedInputStream(file, to.codec))
            yield file
    except _UNREADABLE as error:
        raise UnreadableError(
            f"Cannot update {to.place}, as it cannot be read ({type(error).__name__}: "
            f"{str(error)[:200]}). To compute every row again, give --overwrite."
        ) from error


def _parquet(file: BinaryIO, names: Collection[str]) -> Iterator[pa.Table]:
    parquet = pq.ParquetFile(file, pre_buffer=False)
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        rows = min(1 + _BYTES * group.num_rows // (1 + group.total_byte_size), _ROWS)
        for batch in parquet.iter_batches(rows, [index], names, use_threads=False):
            yield pa.table(batch).select(names)


def _array(file: BinaryIO) -> Iterator[pa.Array]:
    npy.read_magic(file)
    (_, *shape), _, dtype = npy.read_array_header_1_0(file)
    row_bytes = max(math.prod(shape) * dtype.itemsize, 1)
    while data := file.read(row_bytes * min(1 + _BYTES // row_bytes, _ROWS)):
        rows = np.frombuffer(data, dtype).reshape(-1, *shape)
        is_missing = np.isnan(rows).reshape(len(rows), -1).all(1)
        yield cells.spread(cells.column(rows[~is_missing]), np.flatnonzero(~is_missing), len(rows))


def _delimited(
    file: BinaryIO, header: list[str], names: list[str], delimiter: str
) -> Iterator[pa.Table]:
    batches = pyarrow.csv.open_csv(
        file,
        pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=_CSV_BLOCK_BYTES,
            column_names=header,
            skip_rows_after_names=1,
        ),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            include_columns=names,
            null_values=[""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    return map(pa.table, batches)


def _json_lines(file: BinaryIO, names: list[str], as_text: bool) -> Iterator[pa.Table]:
    while lines := file.readlines(_BYTES):
        rows, columns = _decode_lines(b"".join(lines)), {}
        for name in names:
            texts = [None if (text := bytes(row[name])) == b"null" else text for row in rows]
            column = pa.ExtensionArray.from_storage(cells.JSON, pa.array(texts, pa.string()))
            columns[name] = column if as_text else cells.column(cells.values(column))
        yield pa.table(columns)
