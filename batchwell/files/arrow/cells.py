"""Python values as Arrow columns that lose nothing, and back.

A column that no Arrow type fits, such as one of numbers and texts, holds each value's JSON.
"""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwell.data.batches import Batch

JSON = pa.json_()
NUMBERS = pa.opaque(pa.string(), "numbers", "batchwell")
"""Integers among floats, as their JSON, so that 1 does not come back as 1.0.

It also holds numbers with too many digits for an int64 or a float64.
"""

# Deeper values are kept as JSON, as Arrow's files allow only 64 levels of nesting.
_MAX_DEPTH = 20
_NO_FIT = (pa.ArrowException, OverflowError, TypeError)
_NUMERIC = {int, float, msgspec.Raw}

_encode = msgspec.json.Encoder(enc_hook=lambda array: array.tolist()).encode


def column(values: Batch | Sequence[Any], depth: int = 0) -> pa.Array:
    """An array's rows, and lists of numbers that are all equally long, are fixed-size lists."""
    if isinstance(values, dict):
        return pa.StructArray.from_arrays(list(map(column, values.values())), list(values))
    if isinstance(values, np.ndarray):
        return _of_array(values)
    kinds = set(map(type, values)) - {type(None)}
    if float in kinds and kinds - _NUMERIC:
        # Among values that are not numbers, a NaN is what pandas puts for a missing one.
        values = [None if type(value) is float and math.isnan(value) else value for value in values]
        kinds = set(map(type, values)) - {type(None)}
    if kinds <= _NUMERIC and (len(kinds) > 1 or msgspec.Raw in kinds):
        return as_json(values, NUMBERS)
    if kinds & {dict, list, tuple, np.ndarray}:
        if depth < _MAX_DEPTH and kinds == {dict}:
            return _of_dicts(values, depth + 1)
        if depth < _MAX_DEPTH and kinds <= {list, tuple, np.ndarray}:
            return _of_lists(values, depth + 1)
        return as_json(values, JSON)
    try:
        typed = pa.array(values)
    except _NO_FIT:
        return as_json(values, NUMBERS if kinds == {int} else JSON)
    return as_json(values, JSON) if len(kinds) > 1 and kinds & {bool, str} else typed


def _of_array(array: np.ndarray) -> pa.Array:
    if 0 in array.shape[1:]:
        return pa.array(array.tolist())
    items = array.reshape(-1)
    if array.dtype.kind in "mM":  # Arrow would take a unit such as 10ms for 1ms.
        items = items.astype(f"{array.dtype.kind}8[{np.datetime_data(array.dtype)[0]}]")
    if items.dtype == "M8[D]" and (abs(items[~np.isnat(items)].view(np.int64)) >= 2**31).any():
        items = items.astype("M8[s]")  # Arrow would wrap the days around at 32 bits.
    flat = pa.array(items.tolist() if array.dtype.kind in "SU" else items)  # Arrow stops at a NUL.
    for size in reversed(array.shape[1:]):
        flat = pa.FixedSizeListArray.from_arrays(flat, size)
    return flat


def _of_dicts(values: Sequence[Any], depth: int) -> pa.Array:
    """A struct column if the dicts have the same keys, and otherwise JSON."""
    names = next(value for value in values if value is not None).keys()
    is_alike = all(value is None or value.keys() == names for value in values)
    if not (names and is_alike and all(isinstance(name, str) for name in names)):
        return as_json(values, JSON)
    fields = [column([value and value[name] for value in values], depth) for name in names]
    is_null = pa.array([value is None for value in values])
    return pa.StructArray.from_arrays(fields, list(names), mask=is_null)


def _of_lists(values: Sequence[Any], depth: int) -> pa.Array:
    rows = [value for value in values if value is not None]
    forms = {(row.dtype, row.shape[1:]) if isinstance(row, np.ndarray) else None for row in rows}
    if any(isinstance(row, np.ndarray) and not row.ndim for row in rows):
        return as_json(values, JSON)
    is_one_array = len(forms) == 1 and None not in forms
    items = column(np.concatenate(rows) if is_one_array else list(chain.from_iterable(rows)), depth)
    size, *other_sizes = set(map(len, rows))
    is_numeric = is_number(stored(items.type)) or pa.types.is_fixed_size_list(items.type)
    lengths = pa.array([None if value is None else len(value) for value in values], pa.int32())
    return lists(items, lengths, size if size and is_numeric and not other_sizes else None)


def lists(items: pa.Array, lengths: pa.Array, size: int | None = None) -> pa.Array:
    """Cut `items` into lists. A null length is a null list. `size` makes them fixed-size."""
    if size is not None:
        whole = pa.FixedSizeListArray.from_arrays(items, size)
        is_valid = lengths.is_valid().to_numpy(zero_copy_only=False)
        return spread(whole, np.flatnonzero(is_valid), len(lengths))
    ends = np.cumsum(np.append(0, lengths.fill_null(0)), dtype=np.int32)
    return pa.ListArray.from_arrays(ends, items, mask=lengths.is_null())


def spread(array: pa.Array, places: Any, rows: int) -> pa.Array:
    """An array of `rows` with the values at the indices `places`, and nulls elsewhere."""
    if len(places) == rows:
        return array
    indices = np.full(rows, -1)
    indices[places] = np.arange(len(places))
    return array.take(pa.array(indices, mask=indices < 0))


def repeated(column: pa.Array | pa.ChunkedArray, rows: np.ndarray) -> pa.Array | pa.ChunkedArray:
    """The values at these indices, whatever their type."""
    with suppress(pa.ArrowNotImplementedError, pa.ArrowInvalid):  # Views, or more than 2 GiB.
        return column.take(rows)
    chunked = column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])
    pieces = (chunk for row in rows.tolist() for chunk in chunked[row : row + 1].chunks)
    return pa.chunked_array(pieces, column.type)


def as_json(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    texts = [None if value is None else _encode(value) for value in values]
    for at, text in enumerate(texts):
        if text and b"null" in text:
            with suppress(RecursionError):  # In a value that deep, NaN stays null.
                texts[at] = _encode(_with_nan_spelled(values[at]))
    return pa.ExtensionArray.from_storage(kind, pa.array(texts, pa.string()))


def _with_nan_spelled(value: Any) -> Any:
    """msgspec would write NaN and the infinities as null."""
    if isinstance(value, float) and not math.isfinite(value):
        return msgspec.Raw(json.dumps(value))
    if isinstance(value, dict):
        return {key: _with_nan_spelled(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _with_nan_spelled(value.tolist())
    return list(map(_with_nan_spelled, value)) if isinstance(value, list | tuple) else value


def values(array: pa.Array) -> list[Any]:
    """The reverse of `column`."""
    if array.type in (JSON, NUMBERS):
        return [text and json.loads(text) for text in array.storage.to_pylist()]
    if is_list(array.type):
        items, lengths = iter(values(items_of(array))), array.value_lengths().to_pylist()
        return [None if length is None else list(islice(items, length)) for length in lengths]
    if not (pa.types.is_struct(array.type) and array.type.num_fields):
        return array.to_pylist()
    rows = zip(*map(values, array.flatten()), strict=True)
    return [
        dict(zip(array.type.names, row, strict=True)) if is_valid else None
        for row, is_valid in zip(rows, array.is_valid().to_pylist(), strict=True)
    ]


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_blank(texts: pa.Array) -> pa.Array:
    return pc.or_(pc.equal(pc.binary_length(texts), 0), pc.utf8_is_space(texts))


def plain(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One contiguous array, of a type that Arrow's compute functions take."""
    if isinstance(array, pa.ChunkedArray):
        chunks = array.chunks or [pa.nulls(0, array.type)]
        array = chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if isinstance(array.type, pa.ListViewType | pa.LargeListViewType):
        return lists(items_of(array), array.value_lengths())
    if isinstance(array.type, pa.JsonType):
        return pa.ExtensionArray.from_storage(JSON, plain(array.storage))
    if is_text(array.type):
        return array.cast(pa.string())
    return array.cast(pa.binary()) if array.type == pa.binary_view() else array


def entries(maps: pa.Array) -> pa.Array:
    """Maps as lists of structs, each with a key and an item."""
    return pa.ListArray.from_arrays(maps.offsets.to_numpy(), maps.values, mask=maps.is_null())


def items_of(array: pa.Array) -> pa.Array:
    """The items of all the lists. If there is none, Arrow's `flatten` fails on extension types."""
    is_empty = not pc.sum(array.value_lengths()).as_py()
    return pa.nulls(0, array.type.value_type) if is_empty else array.flatten()


def leaves(array: pa.Array | pa.ChunkedArray) -> Iterator[pa.Array]:
    """The values inside the lists, structs and maps, at any depth."""
    array = plain(array)
    if pa.types.is_struct(array.type):
        yield from chain.from_iterable(map(leaves, array.flatten()))
    elif pa.types.is_map(array.type):
        yield from leaves(entries(array))
    elif is_list(array.type):
        yield from leaves(items_of(array))
    else:
        yield array


def leaf_types(kind: pa.DataType) -> list[pa.DataType]:
    return [leaf.type for leaf in leaves(pa.nulls(0, kind))]


def as_numpy(array: pa.Array) -> np.ndarray | None:
    """Numbers or fixed-size lists of them, with no nulls. None for anything else."""
    shape = [len(array)]
    while not array.null_count and pa.types.is_fixed_size_list(array.type):
        shape.append(array.type.list_size)
        array = items_of(array)
    if array.null_count or not (is_number(array.type) or array.type == pa.bool_()):
        return None
    return array.to_numpy(zero_copy_only=False).reshape(shape)


def stored(kind: pa.DataType, numbers: pa.DataType | None = None) -> pa.DataType:
    """The type with `numbers`, or else float64, in the place of `NUMBERS` at any depth."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(stored(field.type, numbers)) for field in kind])
    if is_list(kind) and (inner := stored(kind.value_type, numbers)) != kind.value_type:
        return pa.list_(inner, getattr(kind, "list_size", -1))
    return (numbers or pa.float64()) if kind == NUMBERS else kind
