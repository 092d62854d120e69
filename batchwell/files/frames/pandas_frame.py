"""pandas' DataFrame. A vector is a NumPy array in a cell, as `read_parquet` gives it."""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from batchwell.files.arrow import cells
from batchwell.files.frames.frame import Column, Frame


class PandasFrame(Frame):
    def __init__(self, frame: pd.DataFrame) -> None:
        self._frame, self.rows = frame, len(frame)
        self.names = list(map(_name, frame.columns))

    def name_of(self, label: Any) -> Any:
        is_label = isinstance(label, Hashable) and label in set(self._frame.columns)
        return _name(label) if is_label or isinstance(label, int) else label

    def read(self, at: int, start: int, stop: int) -> Column:
        column = self._frame.iloc[start:stop, at]
        if isinstance(column.dtype, np.dtype) and column.dtype.kind == "f":
            column = column.to_numpy()  # With its NaN, so that the model gets it as an array.
            return pa.array(column) if column.itemsize <= 8 else list(column)
        if isinstance(column.dtype, pd.ArrowDtype):
            return pa.array(column)
        if column.dtype != object or pd.api.types.infer_dtype(column) == "string":
            with suppress(pa.ArrowException, TypeError, UnicodeError, OverflowError):
                array = pa.array(column, from_pandas=True)
                # Such a type, as a period's is, would reach the model as the number that stores it.
                if not isinstance(getattr(array.type, "value_type", array.type), pa.ExtensionType):
                    return array
        values = column.to_numpy(object, copy=True)
        values[column.isna().to_numpy()] = None
        return values.tolist()

    def repeated(self, kept: list[int] | None, rows: np.ndarray) -> Frame:
        return PandasFrame(self._frame.iloc[:, slice(None) if kept is None else kept].iloc[rows])

    def extended(self, kept: list[int] | None, added: pa.Table) -> pd.DataFrame:
        frame = self._frame.iloc[: len(added), slice(None) if kept is None else kept]
        # Before pandas 3, a shallow copy would share its later changes with the input.
        frame = frame.copy(deep=pd.__version__.startswith(("1.", "2.")))
        below = ("",) * (frame.columns.nlevels - 1)
        for name, column in zip(added.column_names, added.columns, strict=True):
            # With the same index, nothing is aligned, and so labels may repeat.
            series = _series(column).set_axis(frame.index)
            frame.insert(frame.shape[1], (name, *below) if below else name, series, True)
        return frame


def _name(label: Hashable) -> str:
    parts = label if isinstance(label, tuple) else [label]
    return ".".join(filter(None, map(str, parts)))


def _series(column: pa.ChunkedArray) -> pd.Series:
    kind = column.type
    if kind.num_fields or kind == cells.JSON:
        values = chain.from_iterable(map(_objects, column.chunks))
        return pd.Series(np.fromiter(values, object, len(column)), dtype=object, copy=False)
    if column.null_count and (pa.types.is_integer(kind) or kind == pa.bool_()):
        # NumPy's types would make floats of the integers, and round the long ones.
        return pd.Series(column, dtype=pd.ArrowDtype(kind)).convert_dtypes()
    return column.to_pandas().copy()  # Arrow's memory is read-only.


def _objects(column: pa.Array) -> Iterable[Any]:
    """Lists of numbers as arrays, and other values as Python's."""
    if not cells.is_list(column.type) or (items := cells.as_numpy(cells.items_of(column))) is None:
        return cells.values(column)
    present = column.drop_null()  # Only now, as it fails on a JSON column that is all null.
    items = items.copy()  # Arrow's memory is read-only.
    if pa.types.is_fixed_size_list(column.type):
        rows = iter(items.reshape(len(present), column.type.list_size, *items.shape[1:]))
    else:
        rows = iter(np.split(items, np.cumsum(present.value_lengths())[:-1]))
    if len(present) == len(column):
        return islice(rows, len(column))
    return (next(rows) if is_valid else None for is_valid in column.is_valid().to_pylist())
