"""A query's rows as Arrow tables. A type that Arrow lacks is read as its text."""

import struct
from collections.abc import Generator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwell.errors import InputError
from batchwell.files.arrow import cells
from batchwell.files.input.readers.file import FRAGMENT_BYTES
from batchwell.files.postgres.connection import Connection

_Raw = Sequence[bytes | None]

NUMBERS = {"int2": "i2", "int4": "i4", "int8": "i8", "float4": "f4", "float8": "f8", "bool": "?"}
_DAYS_TO_2000 = 10_957
_TIMES = {
    "date": (pa.date32(), "i4", _DAYS_TO_2000),
    "timestamp": (pa.timestamp("us"), "i8", _DAYS_TO_2000 * 86_400 * 10**6),
    "timestamptz": (pa.timestamp("us", "UTC"), "i8", _DAYS_TO_2000 * 86_400 * 10**6),
}
_VECTORS = {"vector": "f4", "halfvec": "f2"}
_READ_AS_STORED = {*NUMBERS, *_TIMES, *_VECTORS, "bytea", "uuid", "bpchar"}
# The first fragment is the sample from which the model's column is chosen.
_FIRST_ROWS, _MOST_ROWS = 200, 4096
_cursors = count()

_TYPES = """
SELECT format_type(t.oid, given.modifier), format_type(t.oid, -1),
    coalesce(item.typname, t.typname), item.oid IS NOT NULL, t.typcategory::text, t.typsend::text
FROM unnest($1::oid[], $2::int[]) WITH ORDINALITY AS given (type, modifier, place)
JOIN pg_type t ON t.oid = given.type LEFT JOIN pg_type item ON item.typarray = t.oid
ORDER BY place
"""


class Column(NamedTuple):
    """Of a query's result. A domain counts as the type that it is based on."""

    name: str
    modifier: int
    origin: int
    """The oid of the table that it comes from unchanged, or 0."""
    type: str
    """As in SQL, such as `character varying(8)[]`."""
    unbounded: str
    """The same with no length or precision."""
    item: str
    """The catalog's name for the type, or for an array's items, such as `varchar`."""
    is_array: bool
    category: str
    send: str
    """The SQL function that gives a value's bytes."""

    @property
    def is_vector(self) -> bool:
        return self.item in _VECTORS and not self.is_array

    @property
    def arrow_type(self) -> pa.DataType:
        return decoded([], self).type

    def selected(self, expression: str) -> str:
        is_stored = self.item in _READ_AS_STORED
        return expression if is_stored else f"{expression}::text{'[]' * self.is_array}"


def describe(db: Connection, query: str) -> list[Column]:
    result: Any = db.run(f"SELECT * FROM ({query}) AS q LIMIT 0", binary=True).pgresult
    places = range(result.nfields)
    types = db.run(_TYPES, list(map(result.ftype, places)), list(map(result.fmod, places)))
    return [
        Column(result.fname(at).decode(), result.fmod(at), result.ftable(at), *kind)
        for at, kind in enumerate(types)
    ]


def stream(
    db: Connection, query: str, columns: Sequence[Column], *values: Any
) -> Generator[list[pa.Array], None, None]:
    """Some rows at a time, in an open transaction. The query has each of `columns` `selected`."""
    cursor, rows = f"batchwell_{next(_cursors)}", _FIRST_ROWS
    db.run(f"DECLARE {cursor} NO SCROLL CURSOR FOR {query}", *values, binary=True)
    while True:
        result: Any = db.run(f"FETCH {rows} FROM {cursor}", binary=True).pgresult
        arrays = [
            decoded([result.get_value(row, at) for row in range(result.ntuples)], column)
            for at, column in enumerate(columns)
        ]
        yield arrays
        if result.ntuples < rows:
            return
        nbytes = sum(array.nbytes for array in arrays)
        rows = min(1 + rows * FRAGMENT_BYTES // (1 + nbytes), _MOST_ROWS)


def decoded(raw: _Raw, column: Column) -> pa.Array:
    return _arrays(raw, column) if column.is_array else _scalars(raw, column)


def _scalars(raw: _Raw, column: Column) -> pa.Array:
    item = column.item
    if item in NUMBERS:
        return _spread(pa.array(_numbers(raw, NUMBERS[item])), raw)
    if item in _TIMES:
        return _spread(_times(raw, column), raw)
    if item in _VECTORS:
        items = pa.array(_numbers([each and each[4:] for each in raw], _VECTORS[item]))
        lengths = pa.array([each and int.from_bytes(each[:2]) for each in raw], pa.int32())
        return cells.lists(items, lengths, column.modifier if column.modifier > 0 else None)
    if item == "bytea":
        return pa.array(raw, pa.binary())
    if item == "uuid":
        return pa.ExtensionArray.from_storage(pa.uuid(), pa.array(raw, pa.binary(16)))
    texts = pa.array(raw, pa.string())
    if item == "numeric":
        digits, scale = divmod(column.modifier - 4, 2**16)
        if 0 < digits <= 38 and scale <= digits:
            with suppress(pa.ArrowInvalid):  # A decimal has no NaN.
                return texts.cast(pa.decimal128(digits, scale))
        return pa.ExtensionArray.from_storage(cells.NUMBERS, texts)
    return pa.ExtensionArray.from_storage(cells.JSON, texts) if item in ("json", "jsonb") else texts


def _numbers(raw: _Raw, dtype: str) -> np.ndarray:
    return np.frombuffer(b"".join(filter(None, raw)), f">{dtype}").astype(dtype)


def _spread(present: pa.Array, raw: _Raw) -> pa.Array:
    return cells.spread(present, [at for at, each in enumerate(raw) if each], len(raw))


def _times(raw: _Raw, column: Column) -> pa.Array:
    """An infinity is the type's largest value, as in DuckDB."""
    kind, dtype, shift = _TIMES[column.item]
    ticks, most = _numbers(raw, dtype), np.iinfo(dtype).max
    is_finite = (ticks != most) & (ticks != -most - 1)
    if (ticks[is_finite] >= most - shift).any():
        raise _unfit(column, "a time that is too late for Arrow")
    ticks = np.where(is_finite, ticks + shift, np.sign(ticks) * most).astype(dtype)
    return pa.array(ticks).view(kind)


def _arrays(raw: _Raw, column: Column) -> pa.Array:
    items: list[bytes | None] = []
    shapes = [None if each is None else _unpack(each, items, column) for each in raw]
    depth, *others = {len(shape) for shape in shapes if shape} or {1}
    if others:
        raise _unfit(column, "arrays that differ in their number of dimensions")
    array = _scalars(items, column)
    for level in range(depth - 1, 0, -1):
        lengths = [s[level] for s in shapes if s for _ in range(int(np.prod(s[:level])))]
        array = cells.lists(array, pa.array(lengths, pa.int32()))
    outer = [None if shape is None else shape[0] if shape else 0 for shape in shapes]
    return cells.lists(array, pa.array(outer, pa.int32()))


def _unpack(data: bytes, items: list[bytes | None], column: Column) -> tuple[int, ...]:
    """Add an array's items to `items`, and return its shape."""
    depth = int.from_bytes(data[:4])
    bounds, at = struct.unpack_from(f">{2 * depth}i", data, 12), 12 + 8 * depth
    if set(bounds[1::2]) - {1}:
        raise _unfit(column, "an array whose first index is not 1")
    while at < len(data):
        size, at = int.from_bytes(data[at : at + 4], signed=True), at + 4
        items.append(None if size < 0 else data[at : at + size])
        at += max(size, 0)
    return bounds[::2]


def _unfit(column: Column, what: str) -> InputError:
    return InputError(f"Column {column.name!r} has {what}. Cast it to text in a --query.")
