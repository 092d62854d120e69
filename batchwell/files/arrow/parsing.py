"""Cells of text as numbers, booleans or dates. A cell is read exactly, or not at all."""

import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwell.files.arrow import casting, cells, json_text

_NUMERAL = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,4})?"
_NOT_FINITE = r"(?i:[-+]?(nan|inf|infinity))"
_TRUE, _FALSE = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")


def matches(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(texts, f"^({pattern})$")


def trimmed(texts: pa.Array) -> pa.Array:
    """Without spaces around them. A blank one is null."""
    texts = pc.utf8_trim_whitespace(texts)
    return pc.if_else(pc.equal(texts, ""), None, texts)


def as_text(column: pa.Array | pa.ChunkedArray, kind: pa.DataType) -> pa.Array:
    """A column of any type, as the cells to `parse` for `kind`."""
    array = cells.plain(column)
    if cells.is_text(array.type) or casting.is_missing(array):
        return casting.convert(array, pa.string())
    if pa.types.is_floating(array.type):
        return _floats_as_text(array)
    if array.type == pa.bool_() and cells.is_number(kind):
        array = array.cast(pa.int8())
    if pa.types.is_timestamp(array.type) and pa.types.is_temporal(kind):
        # Zeros in units that `kind` lacks would keep a value from fitting.
        zeros = r"( 00:00:00)?(\.0+)?$|(\.\d{6})000$"
        return pc.replace_substring_regex(array.cast(pa.string()), zeros, r"\3")
    if not (array.type.num_fields or isinstance(array.type, pa.BaseExtensionType)):
        return array.cast(pa.string())
    if isinstance(array.type, pa.ExtensionType):  # Its storage says nothing of its values.
        return pa.array([v if v is None else str(v) for v in array.to_pylist()], pa.string())
    values = zip(cells.values(array), json_text.of(array).to_pylist(), strict=True)
    return pa.array([v if isinstance(v, str | None) else text for v, text in values], pa.string())


def _floats_as_text(floats: pa.Array) -> pa.Array:
    """pandas makes floats of integers to put NaN for a missing one, and Arrow would write 1e+10."""
    wide = floats.cast(pa.float64())
    is_whole = pc.and_(pc.equal(pc.floor(wide), wide), pc.less(pc.abs(wide), 2.0**53))
    whole = pc.if_else(is_whole, wide, None).cast(pa.int64()).cast(pa.string())
    return pc.if_else(pc.is_nan(wide), None, pc.coalesce(whole, floats.cast(pa.string())))


def parse(texts: pa.Array, kind: pa.DataType) -> tuple[pa.Array, np.ndarray]:
    """The values, and the places of the cells that do not fit. Those are null, as blanks are."""
    if kind == pa.string():
        return texts, np.empty(0, np.intp)
    texts = trimmed(texts)
    try:
        values = _plain_values(texts, kind)
    except pa.ArrowInvalid:
        values = pa.nulls(len(texts), kind)
    is_left = pc.and_(texts.is_valid(), values.is_null())
    if is_left.true_count:
        left = [_value(text, kind) for text in texts.filter(is_left).to_pylist()]
        values = pc.replace_with_mask(values, is_left, pa.array(left, kind))
    return values, np.flatnonzero(pc.and_(is_left, values.is_null()))


def _plain_values(texts: pa.Array, kind: pa.DataType) -> pa.Array:
    """Those that Arrow reads exactly, and quickly. It would also round, and read hexadecimal."""
    if kind == pa.bool_():
        words = pc.index_in(pc.ascii_lower(texts), pa.array(_TRUE + _FALSE))
        return pc.less(words, len(_TRUE))
    if pa.types.is_integer(kind):
        whole = pc.replace_substring_regex(texts, r"\.0$", "")
        return pc.if_else(matches(whole, r"-?\d{1,18}"), whole, None).cast(kind)
    if not pa.types.is_floating(kind):
        return texts.cast(kind)
    values = pc.if_else(matches(texts, r"-?\d+(\.\d+)?"), texts, None).cast(kind)
    is_exact = pc.less_equal(pc.binary_length(texts), np.finfo(kind.to_pandas_dtype()).precision)
    if is_exact.false_count:
        is_shortest = pc.equal(values.cast(pa.string()), texts)
        is_exact = pc.or_(is_exact, pc.and_(is_shortest, pc.match_substring(texts, ".")))
    return pc.if_else(is_exact, values, None)


def _value(text: str, kind: pa.DataType) -> Any:
    if pa.types.is_temporal(kind):
        with suppress(pa.ArrowInvalid):
            return pa.scalar(text).cast(kind).value
    elif pa.types.is_floating(kind) and re.fullmatch(_NOT_FINITE, text, re.ASCII):
        return float(text)
    elif cells.is_number(kind) and re.fullmatch(_NUMERAL, text, re.ASCII):
        read = _integer if pa.types.is_integer(kind) else _float
        return read(text, kind.to_pandas_dtype())
    return None


def _integer(text: str, kind: type[np.integer]) -> int | None:
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}\.000", text):  # In much of the world, that is thousands.
        return None
    exact, limits = Decimal(text), np.iinfo(kind)
    return int(exact) if limits.min <= exact <= limits.max and exact == int(exact) else None


def _float(text: str, kind: type[np.floating]) -> float | None:
    """A fraction fits if the float gives it back, in its shortest form or with as many digits."""
    with np.errstate(over="ignore"):
        exact, number = Decimal(text), kind(text)
    if text.lstrip("-+").isdigit():
        return float(number) if exact == float(number) and exact == Decimal(str(number)) else None
    printed = (str(number), f"{float(number):.{len(exact.as_tuple().digits) - 1}e}")
    return float(number) if exact in map(Decimal, printed) else None
