"""A column of Python objects as Arrow, in a form that gives the model the very same values."""

import math
import os
from contextlib import suppress
from typing import Any, Self

import numpy as np
import pyarrow as pa

from batchwell.data import wire
from batchwell.errors import InputError
from batchwell.files.arrow import cells


class _Value(pa.ExtensionScalar):
    def as_py(self, **_: Any) -> Any:
        return wire.loads(self.value.as_py())[""][0] if self.is_valid else None


class _Encoded(pa.ExtensionType):
    """Each value in the wire format. JSON would make texts of bytes and dates, and lose dtypes."""

    def __init__(self) -> None:
        super().__init__(pa.large_binary(), "batchwell.encoded")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, *_: Any) -> Self:
        return cls()

    def __arrow_ext_scalar_class__(self) -> type:
        return _Value


ENCODED = _Encoded()


def column(values: list[Any]) -> tuple[pa.Array | pa.ChunkedArray, dict[int, str]]:
    """With the cause for each row whose value cannot be sent."""
    faults = {at: str(value) for at, value in enumerate(values) if isinstance(value, InputError)}
    values = list(map(_plain, values))
    with suppress(pa.ArrowException, ValueError, TypeError, AttributeError):
        if (typed := _typed(values)) is not None:
            return typed, faults
    encoded: list[bytes | None] = [None] * len(values)
    for at, value in enumerate(values):
        try:  # As deep as it will be in a named input.
            encoded[at] = None if value is None else wire.dumps_from_caller({"": [value]})
        except InputError as error:
            faults[at] = str(error)
    return pa.ExtensionArray.from_storage(ENCODED, pa.array(encoded, pa.large_binary())), faults


def _plain(value: Any) -> Any:
    if isinstance(value, str | bytes):
        return value if (value.strip() if isinstance(value, str) else value) else None
    if isinstance(value, InputError) or (isinstance(value, float) and math.isnan(value)):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _typed(values: list[Any]) -> pa.Array | pa.ChunkedArray | None:
    """Texts, bytes, numbers, and vectors of one shape, which the model gets as one array."""
    present = [value for value in values if value is not None]
    kinds = set(map(type, present))
    if kinds <= {int, float}:
        return cells.column(values)
    if len(kinds) == 1 and isinstance(present[0], str | bytes | bool | np.number | np.bool_):
        return pa.array(values) if kinds & {str, bytes} else cells.column(values)
    if kinds <= {list, tuple, np.ndarray} and len(set(map(len, present))) == 1:
        kind = cells.stored((vectors := cells.column(values)).type)
        while pa.types.is_fixed_size_list(kind):
            kind = kind.value_type
        return vectors if cells.is_number(kind) else None
    return None
