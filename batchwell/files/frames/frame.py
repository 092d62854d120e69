"""What a job needs of a table in memory, whichever library's it is."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import pyarrow as pa

from batchwell.errors import InputError
from batchwell.files.arrow import cells, columns
from batchwell.files.input.readers import schemas

Column: TypeAlias = pa.Array | pa.ChunkedArray | list[Any]


class Frame(Protocol):
    names: list[str]
    """Each column's label as text. Two may be the same."""
    rows: int
    rows_at_once: int | None = None
    """The most to `read` at a time, if the table may be larger than memory."""

    def read(self, at: int, start: int, stop: int) -> Column:
        """Some rows of the column at that place. In a list, an `InputError` fails its row."""

    def extended(self, kept: list[int] | None, added: pa.Table) -> Any:
        """A new table of the library's: the kept columns, cut to the length of the added ones."""

    def repeated(self, kept: list[int] | None, rows: np.ndarray) -> "Frame":
        """The kept columns, with the rows at these places."""

    def name_of(self, label: Any) -> Any:
        """The name of the column that has this label. Anything else comes back as it is."""
        return label


def meant(column: pa.Array | pa.ChunkedArray, field: pa.Field) -> pa.Array | pa.ChunkedArray:
    """pandas' periods and intervals as a file job reads them, not as their stored numbers."""
    return schemas.plain(cells.plain(column), field) if schemas.is_pandas_own(field) else column


def place_of(asked: str, names: Sequence[str]) -> int:
    name = columns.find(asked, names)
    if names.count(name) > 1:
        raise InputError(f"The table has {names.count(name)} columns named {name!r}. Rename them.")
    return names.index(name)
