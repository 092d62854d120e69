"""The three forms of a batch (list, array, named columns) and the operations on their rows."""

import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.data import series
from batchwell.errors import InputError

Column = list[Any] | NDArray[Any]
Batch = Column | dict[str, Column]
Indices = NDArray[np.intp]

_FORMS = "a list, a NumPy array, a torch tensor, a Series or a dict of equally long columns"
_WRAP = "Wrap a single row in a list."
_TABLE = "Send one of its columns or a dict of them, or use Client.map."
_HINTS = {
    "str": _WRAP,
    "bytes": _WRAP,
    "DataFrame": _TABLE,
    "Table": _TABLE,
    "Dataset": _TABLE,
    "generator": "Send list(rows).",
}


def as_batch(value: Any) -> Batch:
    """Check that `value` is a batch, and give it one of the three forms."""
    if not isinstance(value, Mapping):
        return _as_column(value, f"A batch is {_FORMS}")
    if not value:
        raise InputError("A dict batch needs at least one column. For no rows, send [].")
    columns = {}
    for name, column in value.items():
        if not isinstance(name, str):
            raise InputError(f"Column names must be text, not {type(name).__name__}.")
        columns[name] = _as_column(column, f"Column {name!r} must be a list, an array or a tensor")
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(column)}" for name, column in columns.items())
        raise InputError(f"Columns must have the same number of rows, but {lengths}.")
    return columns


def _as_column(value: Any, rule: str) -> Column:
    if not isinstance(value, list | tuple | np.ndarray):
        value = series.plain(value)
    if isinstance(value, list | tuple):
        return value if isinstance(value, list) else list(value)
    array = as_array(value)
    if array is None:
        kind = type(value).__name__
        raise InputError(f"{rule}, not {kind}. {_HINTS.get(kind, '')}".strip())
    if array.ndim == 0:
        raise InputError(f"{rule} with rows on axis 0, not a 0-dimensional array. {_WRAP}")
    return array.tolist() if array.dtype.kind in "OT" else array


def as_array(value: Any) -> NDArray[Any] | None:
    """An array or tensor as a NumPy array in native byte order; None for anything else."""
    # Whoever holds a tensor has imported torch already.
    torch = sys.modules.get("torch")
    if isinstance(value, getattr(torch, "Tensor", ())):
        value = _from_tensor(value)
    if not isinstance(value, np.ndarray):
        return None
    if type(value).__name__ == "MaskedArray":
        raise InputError("A masked array would lose its mask. Send array.filled(value).")
    array = np.asarray(value)
    if array.dtype.kind == "V" and array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    if array.dtype.kind == "V":
        raise InputError(
            f"Arrays of dtype {array.dtype} are not supported. "
            "Send a plain dtype, or a structured array's fields as a dict of columns."
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _from_tensor(tensor: Any) -> NDArray[Any]:
    # NumPy has no bfloat16 or float8, and float32 holds every one of their values exactly.
    if str(tensor.dtype).startswith(("torch.bfloat16", "torch.float8")):
        tensor = tensor.float()
    try:
        return tensor.numpy(force=True)
    except (TypeError, RuntimeError) as error:
        raise InputError(f"This tensor has no NumPy form: {error}") from None


def count(batch: Batch) -> int:
    return len(next(iter(batch.values())) if isinstance(batch, dict) else batch)


def array_bytes(batch: Batch) -> int:
    """The least that the batch will weigh, found without reading its rows."""
    columns = batch.values() if isinstance(batch, dict) else [batch]
    return sum(column.nbytes for column in columns if isinstance(column, np.ndarray))


def rows(batch: Batch) -> Iterator[Any]:
    """Each row by itself. A row of named columns is a dict."""
    if isinstance(batch, dict):
        return (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))
    return iter(batch)


def of_one(row: Any) -> Batch:
    """The batch that holds only `row`."""
    array = as_array(row)
    return [row] if array is None else array[np.newaxis].copy()


def take(batch: Batch, which: slice | Indices) -> Batch:
    """The chosen rows. Indices always copy an array; a slice never does."""
    if isinstance(batch, dict):
        return {name: _take(column, which) for name, column in batch.items()}
    return _take(batch, which)


def _take(column: Column, which: slice | Indices) -> Column:
    if isinstance(which, slice):
        return column[which]
    if isinstance(column, list):
        if len(which) > 64 and which[0] >= 0 and (np.diff(which) == 1).all():
            return column[which[0] : which[-1] + 1]
        return [column[index] for index in which.tolist()]
    return column[which]


def split(batch: Batch, size: int) -> Iterator[Batch]:
    return (take(batch, slice(start, start + size)) for start in range(0, count(batch), size))


def join(batches: Sequence[Batch]) -> Batch:
    """All the rows, in order. Batches whose forms or row shapes differ join as a list of rows."""
    first = batches[0]
    if len(batches) == 1:
        return first
    named = [batch for batch in batches if isinstance(batch, dict)]
    if len(named) == len(batches) and all(batch.keys() == named[0].keys() for batch in named):
        return {name: _join([batch[name] for batch in named]) for name in named[0]}
    return _join(batches)


class Joiner:
    """Joins batches as they come, and skips empty ones. Arrays are copied into one at once."""

    def __init__(self, most_rows: int) -> None:
        self._most_rows, self._filled = most_rows, 0
        self._whole: NDArray[Any] | None = None
        self._others: list[Batch] = []

    def add(self, batch: Batch) -> None:
        rows = count(batch)
        if isinstance(batch, np.ndarray) and 0 < rows < self._most_rows and not self._others:
            if self._whole is None:
                with suppress(MemoryError):  # The later rows may be narrower.
                    self._whole = np.empty((self._most_rows, *batch.shape[1:]), batch.dtype)
            if self._whole is not None and form(batch) == form(self._whole):
                self._whole[self._filled : self._filled + rows] = batch
                self._filled += rows
                return
        self._others.append(batch)

    def result(self) -> Batch:
        first = [] if self._whole is None else [self._whole]
        if self._filled < self._most_rows:
            first = [whole[: self._filled].copy() for whole in first]
        return join([*first, *filter(count, self._others)] or self._others[:1])


def _join(batches: Sequence[Batch]) -> Column:
    arrays = [batch for batch in batches if isinstance(batch, np.ndarray)]
    if len(arrays) == len(batches) and len({(a.dtype.kind, a.shape[1:]) for a in arrays}) == 1:
        return np.concatenate(arrays)
    return list(chain.from_iterable(map(rows, batches)))


def form(batch: Batch) -> Hashable:
    """Equal for batches that a predictor would take as one."""
    if isinstance(batch, dict):
        return tuple((name, form(column)) for name, column in batch.items())
    if isinstance(batch, list):
        first = batch[0] if batch else None
        return type(first).__name__, frozenset(first) if isinstance(first, dict) else None
    return batch.dtype.str, batch.shape[1:]
