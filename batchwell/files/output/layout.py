"""The columns that a model's outputs make."""

from collections.abc import Iterable

import pyarrow as pa

from batchwell.errors import InputError
from batchwell.files.arrow import cells, columns
from batchwell.files.arrow.tables import OUTPUT


def outputs(table: pa.Table, name: str, kept: Iterable[str]) -> dict[str, pa.Array]:
    """The model's output, or a column for each of its names. None may clash with one in `kept`."""
    output = cells.plain(table[OUTPUT])
    found = {name: output}
    if pa.types.is_struct(output.type):
        fields = zip(output.type.names, output.flatten(), strict=True)
        found = {f"{name}_{field}": column for field, column in fields}
    taken = set(map(columns.key, kept))
    for name in found:
        if columns.key(name) in taken:
            raise InputError(
                f"The input has a column {name!r} too. Name the model's with --output-column."
            )
    return found
