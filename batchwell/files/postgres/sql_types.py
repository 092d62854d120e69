"""The type of a new column in Postgres, and whether one that exists can take a job's values."""

import re

import pyarrow as pa

from batchwell.files.arrow import cells
from batchwell.files.postgres.decoding import Column

_MAX_VECTOR_WIDTH = 16_000
_INTEGERS, _FRACTIONS = {"int2", "int4", "int8"}, {"float4", "float8", "numeric"}
_WIDER = {
    "smallint": ("integer", "bigint", "numeric", "double precision"),
    "integer": ("bigint", "numeric", "double precision"),
    "bigint": ("numeric", "double precision"),
    "real": ("double precision",),
    "character varying": ("text",),
}
_BOUNDS = re.compile(r"\(.*\)")
_SIMPLE = {
    pa.bool_(): "boolean",
    pa.uuid(): "uuid",
    cells.NUMBERS: "numeric",
    pa.uint64(): "numeric",
    pa.float64(): "double precision",
    **dict.fromkeys((pa.float16(), pa.float32()), "real"),
    **dict.fromkeys((pa.int8(), pa.uint8(), pa.int16()), "smallint"),
    **dict.fromkeys((pa.uint16(), pa.int32()), "integer"),
    **dict.fromkeys((pa.uint32(), pa.int64()), "bigint"),
    **dict.fromkeys((pa.null(), pa.string(), pa.large_string(), pa.string_view()), "text"),
}


def vector_width(kind: pa.DataType) -> int | None:
    """If a model's outputs of this type are vectors."""
    if not pa.types.is_fixed_size_list(kind) or kind.list_size > _MAX_VECTOR_WIDTH:
        return None
    item = cells.stored(kind.value_type)
    return kind.list_size if pa.types.is_floating(item) or item == pa.int8() else None


def natural(kind: pa.DataType) -> str:
    if pa.types.is_dictionary(kind):
        return natural(kind.value_type)
    if cells.is_list(kind):  # An array's rows must be equally long, so lists of lists are JSON.
        item = natural(kind.value_type)
        is_json = item == "jsonb" or item.endswith("[]") or pa.types.is_null(kind.value_type)
        return "jsonb" if is_json else f"{item}[]"
    if cells.is_bytes(kind) or pa.types.is_fixed_size_binary(kind):
        return "bytea"
    if pa.types.is_decimal(kind):
        return f"numeric({kind.precision},{kind.scale})"
    if pa.types.is_timestamp(kind):
        return "timestamptz" if kind.tz else "timestamp"
    if pa.types.is_temporal(kind):
        return (
            "date" if pa.types.is_date(kind) else "time" if pa.types.is_time(kind) else "interval"
        )
    return _SIMPLE.get(kind, "jsonb")


def is_wider(new: str, old: str) -> bool:
    """Whether the SQL type `new` is like `old`, with room for more digits or characters."""
    if new.endswith("[]") and old.endswith("[]"):
        return is_wider(new[:-2], old[:-2])
    new_name, old_name = (_BOUNDS.sub("", kind) for kind in (new, old))
    if new_name != old_name:
        return new_name in _WIDER.get(old_name, ())
    if old == old_name or not old.startswith(("numeric", "character varying", "time")):
        return False
    new_bounds, old_bounds = (map(int, re.findall(r"-?\d+", kind)) for kind in (new, old))
    return new == new_name or any(a > b for a, b in zip(new_bounds, old_bounds, strict=True))


def fits(kind: pa.DataType, column: Column, is_output: bool) -> bool:
    """Postgres parses the text of an input's column as any type, and refuses what it cannot.

    An output must keep its kind, as a later job reads it back.
    """
    own = natural(kind)
    if pa.types.is_null(kind) or column.unbounded in ("json", "jsonb"):
        return True
    if own == "text":
        return not is_output or column.category in ("S", "E")
    if cells.is_list(kind) and column.is_vector:
        width = getattr(kind, "list_size", column.modifier)
        return cells.is_number(cells.stored(kind.value_type)) and column.modifier in (-1, width)
    if cells.is_list(kind) and column.is_array:
        while cells.is_list(kind):
            kind = kind.value_type
        category = "S" if column.item in ("text", "varchar") else "U"
        item = column._replace(is_array=False, unbounded=column.item, category=category)
        return fits(kind, item, is_output)
    if column.is_array or cells.is_list(kind):
        return False
    if column.category == "S":
        return not is_output and own != "bytea"
    if pa.types.is_integer(kind):
        return column.item in _INTEGERS | _FRACTIONS
    if cells.is_number(cells.stored(kind)) or pa.types.is_decimal(kind):
        return column.item in _FRACTIONS
    return own in (column.item, column.unbounded)
