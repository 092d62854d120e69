"""Cells as a person would write them in a sentence, which is how they stand in a prompt."""

import json
import re
from contextlib import suppress

import pyarrow as pa

from batchwell.files.arrow import cells, json_text, mending

_ZERO_FRACTION = re.compile(r"(?<=:\d\d)\.0+(?!\d)")


def of(column: pa.Array) -> list[str | None]:
    """A missing value is an empty text. None stands for bytes that are not text."""
    kind = column.type
    if cells.is_text(kind):
        return column.fill_null("").to_pylist()
    if cells.is_bytes(kind) or pa.types.is_fixed_size_binary(kind):
        return [_decoded(data or b"") for data in column.to_pylist()]
    if isinstance(kind, pa.ExtensionType):  # Python's objects, from a table in memory.
        values = column.to_pylist()
        texts = of(cells.as_json(values, cells.JSON))
        return [_decoded(v) if isinstance(v, bytes) else texts[at] for at, v in enumerate(values)]
    if any(map(cells.is_bytes, cells.leaf_types(kind))):  # Such as a picture with its name.
        return [None if is_valid else "" for is_valid in column.is_valid().to_pylist()]
    return [_unquoted(text, kind) for text in json_text.of(column).to_pylist()]


def _unquoted(text: str | None, kind: pa.DataType) -> str:
    if text is None or text in ("null", "NaN"):
        return ""
    if text.startswith('"'):
        text = mending.value(json.loads(text))
        return _ZERO_FRACTION.sub("", text) if pa.types.is_temporal(kind) else text
    # pandas makes floats of whole numbers as soon as one is missing.
    return text if pa.types.is_decimal(kind) else text.removesuffix(".0")


def _decoded(data: bytes) -> str | None:
    with suppress(UnicodeError):
        return None if b"\0" in data else data.decode("utf-8-sig")
    return None
