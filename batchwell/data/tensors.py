"""A batch as named arrays, for the protocols that carry nothing else."""

from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from batchwell.data import batches
from batchwell.data.batches import Batch, Column
from batchwell.data.signature import Sketch, Tensor

INPUT, OUTPUT = "input", "output"
"""The names of a batch that has no columns."""

_NUMBERS = "biuf"


def named(batch: Batch, name: str) -> dict[str, NDArray[Any]]:
    """Rows that are dicts with the same keys give a column for each key."""
    first = batch[0] if isinstance(batch, list) and batch else None
    keys = first.keys() if isinstance(first, dict) else None
    if keys and all(isinstance(row, dict) and row.keys() == keys for row in batch):
        batch = {str(key): [row[key] for row in batches.rows(batch)] for key in keys}
    columns = batch if isinstance(batch, dict) else {name: batch}
    return {key: _regular(column) for key, column in columns.items()}


def _regular(column: Column) -> NDArray[Any]:
    """Numbers, or else objects that are texts or bytes. Any other rows become JSON texts."""
    if isinstance(column, np.ndarray) and column.dtype.kind in _NUMBERS:
        return column
    with suppress(ValueError):  # The rows differ in shape.
        if not _starts_with_text(column) and (array := np.asarray(column)).dtype.kind in _NUMBERS:
            return array
        if set(map(type, (array := np.array(column, object)).ravel())) <= {str, bytes}:
            return array
    return np.array([as_json(row).decode() for row in column], object)


def _starts_with_text(value: Any) -> bool:
    """NumPy would make every text as wide as the longest."""
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, str | bytes)


def as_json(value: Any) -> bytes:
    """Bytes are written in base64, and numbers that are not finite as null."""
    return _encoder.encode(value)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "mM":
            value = value.astype(str)
        return (value.astype(float) if value.dtype == np.longdouble else value).tolist()
    return [value.real, value.imag] if isinstance(value, complex) else str(value)


_encoder = msgspec.json.Encoder(enc_hook=_plain)


def sketch(inputs: Batch, outputs: Batch, has_fixed_sizes: bool) -> Sketch:
    """What one call shows of a model."""

    def described(batch: Batch, name: str) -> list[Tensor]:
        return [
            Tensor(
                key, _dtype(array), [-1, *(n if has_fixed_sizes else -1 for n in array.shape[1:])]
            )
            for key, array in named(batch, name).items()
        ]

    if has_fixed_sizes and isinstance(outputs, list) and all(map(_is_empty_list, outputs)):
        outputs = ["[]"]  # The example has no entity. Rows that have some are JSON texts.
    is_array = isinstance(inputs, np.ndarray)
    return Sketch(described(inputs, INPUT), described(outputs, OUTPUT), takes_array=is_array)


def _is_empty_list(row: Any) -> bool:
    return isinstance(row, list) and not row


def _dtype(array: NDArray[Any]) -> str:
    if array.dtype != object:
        return array.dtype.name
    return "bytes" if isinstance(next(array.flat, ""), bytes) else "str"
