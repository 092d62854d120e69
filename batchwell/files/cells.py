"""Python values as Arrow columns that lose nothing, and one type for columns that differ.

A column that no Arrow type fits, such as one of numbers and texts, holds each value's JSON.
"""

import json
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwell.batches import Batch

JSON = pa.json_()
NUMBERS = pa.opaque(pa.string(), "numbers", "batchwell")
"""Integers among floats, as their JSON, so that 1 does not come back as 1.0."""

_NUMBER_TYPES = (pa.int64(), pa.float64(), NUMBERS)
_NO_FIT = (pa.ArrowException, OverflowError, TypeError)

_encode = msgspec.json.Encoder(enc_hook=lambda array: array.tolist()).encode


def column(values: Batch | Sequence[Any]) -> pa.Array:
    """An array's rows, and lists of numbers that are all equally long, are fixed-size lists."""
    if isinstance(values, dict):
        return pa.StructArray.from_arrays(list(map(column, values.values())), list(values))
    if isinstance(values, np.ndarray):
        return _of_array(values)
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {dict}:
        return _of_dicts(values)
    if kinds == {np.ndarray} and len({np.shape(value) for value in values}) == 1:
        return _of_array(np.stack(values))
    try:
        typed = pa.array(values)
    except _NO_FIT:
        return _as_json(values, JSON)
    if kinds == {int, float}:
        return _as_json(values, NUMBERS)
    is_mixed = len(kinds) > 1 and kinds & {bool, str}
    return _as_json(values, JSON) if is_mixed or not _is_storable(typed.type) else _sized(typed)


def _of_array(array: np.ndarray) -> pa.Array:
    if not array.size and array.ndim > 1:
        return pa.array(array.tolist())
    flat = pa.array(array.reshape(-1))
    for size in reversed(array.shape[1:]):
        flat = pa.FixedSizeListArray.from_arrays(flat, size)
    return flat


def _of_dicts(values: Sequence[Any]) -> pa.Array:
    """A struct, if they have the same keys."""
    names = next(value for value in values if value is not None).keys()
    is_alike = all(value is None or value.keys() == names for value in values)
    if not (names and is_alike and all(isinstance(name, str) for name in names)):
        return _as_json(values, JSON)
    fields = [column([value and value[name] for value in values]) for name in names]
    is_null = pa.array([value is None for value in values])
    return pa.StructArray.from_arrays(fields, list(names), mask=is_null)


def _is_storable(kind: pa.DataType) -> bool:
    """Parquet has no struct without fields."""
    children = [kind.field(index).type for index in range(kind.num_fields)]
    return all(map(_is_storable, children)) if children else not pa.types.is_struct(kind)


def _sized(typed: pa.Array) -> pa.Array:
    if pa.types.is_list(typed.type) and is_number(typed.type.value_type):
        sizes = typed.value_lengths().drop_null().unique().to_pylist()
        if len(sizes) == 1 and sizes[0]:
            return typed.cast(pa.list_(typed.type.value_type, sizes[0]))
    return typed


def _as_json(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    texts = [None if value is None else _encode(value) for value in values]
    return pa.ExtensionArray.from_storage(kind, pa.array(texts, pa.string()))


def values(array: pa.Array) -> list[Any]:
    """The reverse of `column`."""
    if array.type in (JSON, NUMBERS):
        return [text and json.loads(text) for text in array.storage.to_pylist()]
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
    """In one piece, and in a form that Arrow's functions take."""
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if pa.types.is_dictionary(array.type):
        return array.dictionary_decode()
    if is_text(array.type):
        return array.cast(pa.string())
    return array.cast(pa.binary()) if array.type == pa.binary_view() else array


def as_numpy(array: pa.Array) -> np.ndarray | None:
    """Numbers or fixed-size lists of them, with no nulls. None for anything else."""
    shape = [len(array)]
    while not array.null_count and pa.types.is_fixed_size_list(array.type):
        shape.append(array.type.list_size)
        array = array.flatten()
    if array.null_count or not (is_number(array.type) or array.type == pa.bool_()):
        return None
    return array.to_numpy(zero_copy_only=False).reshape(shape)


def common(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """A type that holds the values of both."""
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if first in _NUMBER_TYPES and second in _NUMBER_TYPES:
        return NUMBERS
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        if set(first.names) != set(second.names):
            return JSON
        return pa.struct({f.name: common(f.type, second.field(f.name).type) for f in first})
    if is_list(first) and is_list(second):
        inner = _promoted(first.value_type, second.value_type)
        sizes = {getattr(kind, "list_size", -1) for kind in (first, second)}
        return JSON if inner == JSON else pa.list_(inner, sizes.pop() if len(sizes) == 1 else -1)
    return _promoted(first, second)


def _promoted(*kinds: pa.DataType) -> pa.DataType:
    schemas = [pa.schema([("", kind)]) for kind in kinds]
    try:
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return JSON


def convert(array: pa.Array | pa.ChunkedArray, kind: pa.DataType) -> pa.Array | pa.ChunkedArray:
    """To a type from `common` or `stored`."""
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    array = plain(array)
    if kind in (JSON, NUMBERS):
        return _as_json(values(array), kind)
    if pa.types.is_struct(kind):
        fields = [convert(array.field(field.name), field.type) for field in kind]
        return pa.StructArray.from_arrays(fields, fields=list(kind), mask=array.is_null())
    return (array.storage if array.type == NUMBERS else array).cast(kind)


def stored(kind: pa.DataType) -> pa.DataType:
    """The type for a format that has one for each column."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(stored(field.type)) for field in kind])
    return pa.float64() if kind == NUMBERS else kind
