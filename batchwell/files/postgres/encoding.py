"""Arrow columns as the data of a binary COPY: common types as they are, the rest as text."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwell.files.arrow import casting, cells, json_text, times
from batchwell.files.postgres.decoding import NUMBERS, Column

_HEADER, _TRAILER = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff"
_BEFORE_YEAR_1 = r"^(-\d+|0000)(-.*)"
# The last backslash must not itself be escaped.
_ESCAPED_NUL = r"(^|[^\\])((?:\\\\)*)\\u0000"


def staged(
    array: pa.Array, column: Column, on_change: Callable[[str], None]
) -> tuple[str, pa.Array]:
    """The SQL type in which the values travel to this column, and the bytes of each.

    `on_change` is told of values that Postgres cannot hold, and of what takes their place.
    """
    array = cells.plain(array)
    if cells.is_text(array.type) and column.category not in ("S", "E"):
        array = pc.if_else(pc.equal(array, ""), None, array)  # A CSV's empty cell.
    if array.null_count == len(array):
        return column.unbounded, pa.nulls(len(array), pa.binary())
    if column.is_vector and cells.is_list(array.type):
        return column.unbounded, _vectors(array, ">f2" if column.item == "halfvec" else ">f4")
    if column.unbounded == "bytea" and cells.is_bytes(array.type):
        return "bytea", array
    if column.unbounded == "uuid" and array.type == pa.uuid():
        return "uuid", array.storage.cast(pa.binary())
    if not column.is_array and (numbers := _numbers(array, column.item)) is not None:
        return column.unbounded, numbers
    is_json = column.item in ("json", "jsonb")
    if is_json and array.type == cells.JSON and not _may_have_nan(array.storage):
        found = array.storage
    elif is_json and not column.is_array and not cells.is_text(array.type):
        found = json_text.of(array, lambda: on_change("NaN or infinity, which is null in JSON"))
    else:
        found = _texts(array, is_json)
    mended = found
    if b"\0" in (found.buffers()[2] or pa.py_buffer(b"")).to_pybytes():
        mended = pc.replace_substring(found, "\0", "\ufffd")
    if column.unbounded == "jsonb":
        mended = without_escaped_nul(mended)
    if mended is not found and not mended.equals(found):
        on_change("the character NUL, which Postgres cannot hold, and which becomes U+FFFD")
    return "text", mended


def without_escaped_nul(json: pa.Array) -> pa.Array:
    while pc.match_substring_regex(json, _ESCAPED_NUL).true_count:
        json = pc.replace_substring_regex(json, _ESCAPED_NUL, r"\1\2\\ufffd")
    return json


def copy_data(fields: Sequence[pa.Array]) -> list[memoryview]:
    """From each column's bytes."""
    parts = [_binary(len(fields).to_bytes(2))]
    for field in fields:
        field = field.cast(pa.large_binary())
        lengths = pc.binary_length(field).fill_null(-1).to_numpy().astype(">i4")
        parts += [_rows_as_bytes(lengths.reshape(-1, 1)), field]
    rows = pc.binary_join_element_wise(*parts, _binary(b""), null_handling="replace")
    body = rows.buffers()[2][: pc.sum(pc.binary_length(rows)).as_py()] if len(rows) else b""
    return [memoryview(part).cast("B") for part in (_HEADER, body, _TRAILER)]


def _numbers(array: pa.Array, item: str) -> pa.Array | None:
    """None unless they are of just the column's type."""
    if item not in NUMBERS or array.type != pa.from_numpy_dtype(NUMBERS[item]):
        return None
    numbers = array.fill_null(pa.scalar(0).cast(array.type)).to_numpy(zero_copy_only=False)
    found = _rows_as_bytes(numbers.astype(f">{NUMBERS[item]}").reshape(-1, 1))
    return pc.if_else(array.is_valid(), found, None)


def _may_have_nan(json: pa.Array) -> bool:
    return pc.match_substring_regex(json, "NaN|Infinity").true_count > 0


def _vectors(array: pa.Array, dtype: str) -> pa.Array:
    """pgvector's form is the width, two spare bytes and the numbers. It refuses a NaN itself."""
    present = array.drop_null()
    items = cells.items_of(present)
    numbers = casting.convert(items, cells.stored(items.type)).to_numpy(zero_copy_only=False)
    widths = present.value_lengths().to_numpy()
    heads = np.stack([widths, np.zeros_like(widths)], 1).astype(">u2")
    ends = np.cumsum(np.append(0, widths), dtype=np.int64) * np.dtype(dtype).itemsize
    buffers = [None, pa.py_buffer(ends), pa.py_buffer(numbers.astype(dtype).view(np.uint8))]
    bodies = pa.Array.from_buffers(pa.large_binary(), len(present), buffers)
    whole = pc.binary_join_element_wise(_rows_as_bytes(heads), bodies, _binary(b""))
    is_valid = array.is_valid().to_numpy(zero_copy_only=False)
    return cells.spread(whole, np.flatnonzero(is_valid), len(array))


def _texts(array: pa.Array, is_json: bool = False) -> pa.Array:
    """Each value as Postgres would parse it."""
    array = cells.plain(array)
    kind = array.type
    if cells.is_list(kind):
        items = _texts(cells.items_of(array), is_json)
        if not cells.is_list(kind.value_type):
            items = json_text.joined('"', pc.replace_substring_regex(items, r'["\\]', r"\\\0"), '"')
        lists = cells.lists(items.fill_null("NULL"), array.value_lengths())
        return json_text.joined("{", pc.binary_join(lists, ","), "}")
    if cells.is_bytes(kind) or pa.types.is_fixed_size_binary(kind):
        return _each(array, lambda data: f"\\x{data.hex()}")
    if pa.types.is_duration(kind):
        ticks = array.cast(pa.duration("us"), safe=kind.unit != "ns").view(pa.int64())
        return json_text.joined(ticks.cast(pa.string()), " microseconds")
    if pa.types.is_temporal(kind):
        found = times.as_iso(array)
        has_early = pc.match_substring_regex(found, _BEFORE_YEAR_1).true_count
        return _each(found, _with_era) if has_early else found
    if kind == pa.uuid():
        return _each(array, str)
    if kind == cells.JSON and not is_json:  # Values of mixed types, of which some are texts.
        pairs = zip(cells.values(array), array.storage.to_pylist(), strict=True)
        return pa.array([v if isinstance(v, str) else text for v, text in pairs], pa.string())
    if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
        return json_text.of(array)
    return (array.cast(pa.float32()) if kind == pa.float16() else array).cast(pa.string())


def _with_era(time: str) -> str:
    return re.sub(_BEFORE_YEAR_1, lambda found: f"{1 - int(found[1]):04}{found[2]} BC", time)


def _each(array: pa.Array, text_of: Callable[..., str]) -> pa.Array:
    return pa.array([None if v is None else text_of(v) for v in array.to_pylist()], pa.string())


def _rows_as_bytes(matrix: np.ndarray) -> pa.Array:
    kind, data = pa.binary(matrix.shape[1] * matrix.itemsize), pa.py_buffer(matrix.tobytes())
    return pa.Array.from_buffers(kind, len(matrix), [None, data]).cast(pa.large_binary())


def _binary(data: bytes) -> pa.Scalar:
    return pa.scalar(data, pa.large_binary())
