"""The columns that a model's outputs make."""

from collections.abc import Iterable

import pyarrow as pa

from batchwell.errors import InputError
from batchwell.files.arrow import cells, columns
from batchwell.files.arrow.tables import ANSWER, OUTPUT


def outputs(table: pa.Table, name: str, kept: Iterable[str]) -> dict[str, pa.Array]:
    """The model's output, or a column for each of its names. None may clash with one in `kept`."""
    output, details = split(table)
    fields = _fields(output)
    for field in fields.keys() & details.keys():
        raise InputError(f"The answer has a field {field!r}, and so have its details. Rename it.")
    found = {} if pa.types.is_struct(output.type) else {name: output}
    found |= {f"{name}_{field}": column for field, column in (fields | details).items()}
    taken = set(map(columns.key, kept))
    for name in found:
        if columns.key(name) in taken:
            raise InputError(
                f"The input has a column {name!r} too. Name the model's with --output-column."
            )
    return found


def split(table: pa.Table) -> tuple[pa.Array, dict[str, pa.Array]]:
    """The model's output, and the details that were asked for beside a language model's answer."""
    output = cells.plain(table[OUTPUT])
    fields = _fields(output)
    return (fields.pop(ANSWER), fields) if ANSWER in fields else (output, {})


def _fields(column: pa.Array) -> dict[str, pa.Array]:
    if not pa.types.is_struct(column.type):
        return {}
    return dict(zip(column.type.names, column.flatten(), strict=True))
