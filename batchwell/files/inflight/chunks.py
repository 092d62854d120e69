"""A section's inputs, encoded for the workers a chunk at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwell.data import wire
from batchwell.data.batches import Column
from batchwell.files.arrow import cells
from batchwell.files.input.section import Inputs

# MessagePack's "str 32" and "array 32": a type byte, and then a length.
_HEAD = np.dtype([("mark", "u1"), ("length", ">u4")])
_TEXT, _LIST = 0xDB, 0xDD


def encode(inputs: Inputs, rows: int, chunk_rows: int) -> Iterator[bytes]:
    for start in range(0, rows, chunk_rows):
        chunk = {name: column[start : start + chunk_rows] for name, column in inputs.items()}
        yield _encoded(chunk)


def _encoded(chunk: Inputs) -> bytes:
    if (lone := chunk.get(None)) is None:
        return wire.dumps_from_caller({name: _as_batch(column) for name, column in chunk.items()})
    if not isinstance(lone, list) and lone.type == pa.string() and not lone.null_count:
        return _encoded_texts(lone)
    return wire.dumps_from_caller(_as_batch(lone))


def _as_batch(column: pa.Array | list[Any]) -> Column:
    if isinstance(column, list):
        return column
    array = cells.as_numpy(column)
    return cells.values(column) if array is None else array


def _encoded_texts(texts: pa.Array) -> bytes:
    """Build the MessagePack in Arrow. A Python string a row would cost more than the reading."""
    heads = np.empty(len(texts), _HEAD)
    heads["mark"], heads["length"] = _TEXT, pc.binary_length(texts)
    fixed = pa.Array.from_buffers(
        pa.binary(_HEAD.itemsize), len(texts), [None, pa.py_buffer(heads)]
    )
    items = pc.binary_join_element_wise(fixed.cast(pa.binary()), texts.view(pa.binary()), b"")
    data = items.buffers()[2][: items.total_values_length]
    return wire.frame([np.array((_LIST, len(texts)), _HEAD).tobytes(), data])
