"""A column as Python values, for the types in which a value may be impossible to send."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwell.data import unsendable, wire
from batchwell.errors import InputError
from batchwell.files.arrow import casting, cells, numerals


def as_floats(column: pa.Array) -> pa.Array:
    """Numbers of mixed types as float64, to be sent as an array, if no integer would change."""
    if (kind := cells.stored(column.type)) == column.type:
        return column
    for leaf in cells.leaves(column):
        if leaf.type != cells.NUMBERS or numerals.has_long_integer(leaf.storage):
            return column
    floats = casting.convert(column, kind)
    return column if cells.as_numpy(floats.drop_null()) is None else floats


def media(column: pa.Array, name: str) -> tuple[pa.Array, dict[int, str]]:
    """The bytes of `datasets`' images or recordings, and a fault for each that is only a path."""
    if not pa.types.is_struct(column.type):  # Another file has something else in that column.
        return column, {}
    fields = dict(zip(column.type.names, column.flatten(), strict=True))
    is_elsewhere = pc.and_(fields["bytes"].is_null(), fields["path"].is_valid())
    return fields["bytes"], {
        at: f"Column {name!r} has the path {fields['path'][at].as_py()!r}, and not its bytes."
        for at in np.flatnonzero(is_elsewhere).tolist()
    }


def is_in_doubt(kind: pa.DataType) -> bool:
    """JSON may hold a huge integer or deep nesting, and a date may be beyond Python's years."""
    return any(
        leaf in (cells.JSON, cells.NUMBERS) or pa.types.is_temporal(leaf)
        for leaf in cells.leaf_types(kind)
    )


def values(pieces: list[pa.Array], name: str) -> tuple[list[Any], dict[int, str]]:
    """The values of one column's pieces, and the cause for each row that has None instead."""
    with suppress(InputError):
        return _checked(pieces), {}
    rows = [piece[at : at + 1] for piece in pieces for at in range(len(piece))]
    faults = {
        at: f"Its value in column {name!r} cannot be sent: {error}"
        for at, error in unsendable.find(rows, _checked)
    }
    return _checked([pa.nulls(1) if at in faults else row for at, row in enumerate(rows)]), faults


def _checked(pieces: Any) -> list[Any]:
    try:
        found = [value for piece in pieces for value in cells.values(piece)]
    except (OverflowError, ValueError, RecursionError) as error:
        raise InputError(f"Python cannot hold it ({error}).") from None
    wire.dumps_from_caller({"": found})  # As deep as a named input is.
    return found
