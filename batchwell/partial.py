"""What a caller gets who asks for the good rows even when some fail."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from batchwell.data import failures
from batchwell.data.wire import Parcel
from batchwell.errors import BatchwellError


@dataclass(frozen=True, eq=False)
class PartialResult:
    outputs: Any
    """The outputs of the rows that succeeded, in order."""
    rows: NDArray[np.intp]
    """The place in the batch of each of those outputs."""
    errors: dict[int, BatchwellError]
    """The error of every other row, by its place."""
    truncated: list[int] = field(default_factory=list)
    """The places of the rows that were too long, and of which the model saw only a part."""

    @classmethod
    def of(cls, outputs: Any, parcel: Parcel) -> Self:
        failed = failures.unpacked(parcel.errors or ())
        rows = np.delete(np.arange(parcel.rows), list(failed))
        return cls(outputs, rows, failed, parcel.truncated)
