"""What a caller gets who asks for the good rows even when some fail."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from batchwell.errors import BatchwellError, by_name
from batchwell.wire import RowError


@dataclass(frozen=True, eq=False)
class PartialResult:
    outputs: Any
    """Of the rows that succeeded, in order."""
    rows: NDArray[np.intp]
    """The place in the batch of each of those outputs."""
    errors: dict[int, BatchwellError]
    """For every other row, by its place."""

    @classmethod
    def of(cls, outputs: Any, total: int, errors: Sequence[RowError]) -> Self:
        failed = {error.row: by_name(error.kind)(error.message) for error in errors}
        return cls(outputs, np.delete(np.arange(total), list(failed)), failed)
