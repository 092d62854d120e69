"""One column of pandas, Polars, Arrow or `datasets`, as a list or a NumPy array.

Numbers are an array, in which a missing float is NaN. Any other missing value is None in a list,
so that no integer becomes a float. Whoever holds a column has imported its library already.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from batchwell.errors import InputError

FILE_FEATURES = ("Image", "Audio", "Video", "Pdf")
"""The features of `datasets` that keep a file for each row, as its bytes and its path."""


def plain(value: Any) -> Any:
    """Anything that is not such a column comes back as it is."""
    if _is(value, "pandas", "Series", "Index") or _is(
        value, "pandas.api.extensions", "ExtensionArray"
    ):
        return _of_pandas(value)
    if _is(value, "polars", "Series"):
        return plain(from_polars(value))
    if _is(value, "pyarrow", "Array", "ChunkedArray"):
        return _of_arrow(value)
    if _is(value, "datasets.arrow_dataset", "Column"):
        return _of_dataset(value)
    return value


def _is(value: Any, module: str, *names: str) -> bool:
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in names)


def _of_pandas(column: Any) -> Any:
    pandas = sys.modules["pandas"]
    column = pandas.Series(column, dtype=column.dtype, copy=False)
    if isinstance(column.dtype, pandas.ArrowDtype):
        return _of_arrow(column.array.__arrow_array__())
    is_missing = column.isna().to_numpy()
    # With no missing value, a category or a nullable type gives the plain type of its values.
    present = (column[~is_missing] if is_missing.any() else column).to_numpy()
    if present.dtype.kind == "M":
        present = column[~is_missing].to_numpy(object)
    if not is_missing.any():
        return present
    has_nan = present.dtype.kind in "fcm"
    whole = np.full(len(column), None).astype(present.dtype if has_nan else object)
    whole[~is_missing] = present
    return whole


def from_polars(column: Any) -> Any:
    """As Arrow, or else a list: Arrow would get an object's address, and has no 128-bit integer."""
    is_foreign = any(name in str(column.dtype) for name in ("Object", "Int128"))
    return column.to_list() if is_foreign else column.to_arrow()


def _of_arrow(column: Any) -> Any:
    arrow = sys.modules["pyarrow"]
    types, shape, items = arrow.types, [len(column)], column
    if isinstance(column.type, arrow.ExtensionType):
        raise InputError(f"A column of type {column.type} cannot be sent. Convert it first.")
    if types.is_dictionary(column.type):
        return _of_arrow(column.cast(column.type.value_type))
    while types.is_fixed_size_list(items.type) and not items.null_count:
        shape.append(items.type.list_size)
        items = (items.combine_chunks() if hasattr(items, "chunks") else items).flatten()
    is_whole = types.is_integer(items.type) or types.is_boolean(items.type)
    if types.is_floating(items.type) or (is_whole and not items.null_count):
        return items.to_numpy(zero_copy_only=False).reshape(shape)
    return column.to_pylist()


def _of_dataset(column: Any) -> Any:
    names, dataset = list[str](), column
    while _is(dataset, "datasets.arrow_dataset", "Column"):
        names, dataset = [dataset.column_name, *names], dataset.source
    feature = type(column.features).__name__
    if dataset.format["type"] == "custom" or feature not in ("Value", "ClassLabel", *FILE_FEATURES):
        return plain(column[:])
    # From its Arrow table, as its NumPy and torch formats round numbers, and files are decoded.
    values = dataset.with_format("arrow").select_columns(names[0])[:].column(0)
    for name in names[1:]:
        values = values.flatten()[values.type.get_field_index(name)]
    if feature in FILE_FEATURES:
        return [row and _contents(row["bytes"], row["path"]) for row in values.to_pylist()]
    return _of_arrow(values)


def _contents(data: bytes | None, path: str | None) -> bytes | None:
    try:
        return Path(path).read_bytes() if data is None and path else data
    except OSError as error:
        raise InputError(f"A file of the dataset cannot be read: {error}") from None
