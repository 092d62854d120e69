"""The rows that a job sends and commits together."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from batchwell.data.batches import Indices

Inputs = Mapping[str | None, pa.Array | list[Any]]
"""Columns by the model's input names. The key is None for a lone, unnamed input."""


class Section(NamedTuple):
    """Consecutive rows, which are sent as one job and committed together."""

    first_row: int
    kept: pa.Table
    given: Mapping[str | None, pa.Array]
    """The input columns of every row, which the error file quotes. A file is still its path."""
    inputs: Inputs
    sent: Indices
    """The index in the section of each row of `inputs`. Other rows are empty or have a fault.
    An index is repeated if its row is a request with several inputs."""
    faults: dict[int, str]
    nbytes: int
    documents: Indices | None = None
    """If the rows are passages, the number in the input of each one's document."""
    digests: list[bytes | None] | None = None
    """Of each row's inputs, if the job records them."""

    @property
    def rows(self) -> int:
        return len(next(iter(self.given.values())))

    def cut(self, rows: int) -> tuple[Self, Self | None]:
        """Its first rows, to the end of their last document, and the rest if there are any."""
        if self.documents is not None and rows < self.rows:
            rows = int(np.searchsorted(self.documents, self.documents[rows - 1], "right"))
        if rows >= self.rows:
            return self, None
        return self._slice(0, rows), self._slice(rows, self.rows)

    def sending(self, is_wanted: np.ndarray) -> Self:
        """The same rows, of which only those in this mask go to the model."""
        places = np.flatnonzero(is_wanted[self.sent])
        inputs = {
            name: [column[at] for at in places] if isinstance(column, list) else column.take(places)
            for name, column in self.inputs.items()
        }
        return self._replace(inputs=inputs, sent=self.sent[places])

    def _slice(self, start: int, stop: int) -> Self:
        first, end = np.searchsorted(self.sent, (start, stop)).tolist()
        return type(self)(
            self.first_row + start,
            self.kept[start:stop],
            {name: column[start:stop] for name, column in self.given.items()},
            {name: column[first:end] for name, column in self.inputs.items()},
            self.sent[first:end] - start,
            {at - start: cause for at, cause in self.faults.items() if start <= at < stop},
            self.nbytes * (stop - start) // self.rows,
            None if self.documents is None else self.documents[start:stop],
            self.digests and self.digests[start:stop],
        )
