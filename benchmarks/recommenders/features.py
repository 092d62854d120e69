"""A batch's columns, checked and laid out for one gather from all of a model's tables."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from batchwell import InputError
from benchmarks.recommenders.shapes import Shape

MAX_LENGTH = 4096


class Features(NamedTuple):
    dense: NDArray[np.float32]
    lengths: NDArray[np.int64]
    """By row and table."""
    places: NDArray[np.int32]
    """Every id in turn, as a row of the tables laid end to end."""


def of(batch: Any, shape: Shape) -> Features:
    names = ["ids", *["lengths"] * shape.is_ragged, *["dense"] * bool(shape.dense)]
    columns = _columns(batch, names)
    count, tables = len(columns["ids"]), len(shape.tables)
    dense = np.empty((count, 0), np.float32)
    if shape.dense:
        with np.errstate(over="ignore"):
            dense = _regular(columns, "dense", shape.dense, "iuf").astype(np.float32)
        if not np.isfinite(dense).all():
            raise InputError("'dense' must be finite in float32.")
    if shape.is_ragged:
        lengths = _regular(columns, "lengths", tables, "iu").astype(np.int64)
        ids = _ragged(columns["ids"], lengths, shape.ids_per_event)
    else:
        lengths = np.ones((count, tables), np.int64)
        ids = _regular(columns, "ids", tables, "iu").ravel()
    return Features(dense, lengths, _places(ids, lengths, np.array(shape.tables, np.int32)))


def _columns(batch: Any, names: list[str]) -> dict[str, Any]:
    for named in [batch] if isinstance(batch, dict) else batch:
        if not isinstance(named, dict) or named.keys() != set(names):
            raise InputError(f"A row has the columns {', '.join(names)}, and no others.")
    return batch if isinstance(batch, dict) else {n: [row[n] for row in batch] for n in names}


def _regular(columns: dict[str, Any], name: str, width: int, kinds: str) -> NDArray[Any]:
    array = _array(columns[name], name, kinds)
    if array.shape[1:] != (width,):
        raise InputError(f"A row's {name!r} must have the shape ({width},), not {array.shape[1:]}.")
    return array


def _array(values: Any, name: str, kinds: str) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"{name!r} has lists of unequal lengths.") from None
    if not array.size:  # NumPy takes an empty list for floats.
        return array.astype(np.int32)
    if array.dtype.kind not in kinds:
        raise InputError(f"{name!r} must hold {'numbers' if 'f' in kinds else 'integers'}.")
    return array


def _ragged(column: Any, lengths: NDArray[np.int64], ids_per_event: int) -> NDArray[Any]:
    if lengths.min() < 0 or lengths.max() > MAX_LENGTH:
        raise InputError(f"'lengths' must be from 0 to {MAX_LENGTH}.")
    if (lengths[:, -1] % ids_per_event).any():
        raise InputError(f"The last of 'lengths' must be whole events, of {ids_per_event} ids.")
    lists = [_array(ids, "ids", "iu") for ids in column]
    for ids, total in zip(lists, lengths.sum(1).tolist(), strict=True):
        if ids.shape != (total,):
            raise InputError(f"'lengths' add up to {total}, but 'ids' has the shape {ids.shape}.")
    return np.concatenate(lists)


def _places(
    ids: NDArray[Any], lengths: NDArray[np.int64], sizes: NDArray[np.int32]
) -> NDArray[np.int32]:
    def for_each_id(by_table: NDArray[Any]) -> NDArray[Any]:
        return np.repeat(np.tile(by_table, len(lengths)), lengths.ravel())

    if (is_bad := (ids < 0) | (ids >= for_each_id(sizes))).any():
        table = for_each_id(np.arange(len(sizes)))[is_bad.argmax()]
        raise InputError(
            f"Table {table} has ids from 0 to {sizes[table] - 1}, and not {ids[is_bad.argmax()]}."
        )
    return ids.astype(np.int32, copy=False) + for_each_id(sizes.cumsum(dtype=np.int32) - sizes)
