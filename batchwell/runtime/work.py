"""One request or chunk inside a predictor process: its rows, and what has become of each."""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchwell.data import batches
from batchwell.data.batches import Batch, Indices
from batchwell.data.failures import RowError
from batchwell.errors import BatchwellError
from batchwell.runtime.protocol import Run
from batchwell.runtime.scheduler import Numbers
from batchwell.runtime.tracebacks import Tracebacks

STREAM_CREDIT = 64


def _none() -> Indices:
    return np.arange(0)


@dataclass(eq=False)
class RunState:
    run: Run
    params: dict[str, Any] = field(default_factory=dict)
    batch: Batch = field(default_factory=list)
    """The rows for the model. They are prepared already, unless the run is a careful one."""
    places: Indices = field(default_factory=_none)
    """The index of each of those rows in the batch that was sent."""
    costs: Numbers = field(default_factory=_none)
    rows_begun: int = 0
    rows_left: int = 0
    outputs: list[tuple[Indices, Batch]] = field(default_factory=list)
    errors: list[RowError] = field(default_factory=list)
    tracebacks: Tracebacks = field(default_factory=Tracebacks)
    truncated: set[int] = field(default_factory=set)
    started: float | None = None
    model_s: float = 0.0
    model_until: float = 0.0
    is_over: bool = False
    pieces: Generator[bytes, None, None] | None = None
    credit: int = STREAM_CREDIT
    """The weight of the pieces that a stream may make before the worker has stored any more."""
    is_parked: bool = False
    """Whether a stream has used its credit, and waits outside the scheduler for more."""

    def add_error(self, error: BatchwellError) -> None:
        """Note a row's error. It is raised if the caller wants no partial result."""
        if not self.run.is_partial:
            raise error
        self.errors.append(RowError.of(error))

    def add_model_time(self, began: float, ended: float) -> None:
        """Micro-batches that ran at the same time count once."""
        self.model_s += max(ended - max(began, self.model_until), 0)
        self.model_until = max(self.model_until, ended)

    def in_order(self) -> Batch:
        if not self.outputs:
            return []
        rows = np.concatenate([rows for rows, _ in self.outputs])
        outputs = batches.join([outputs for _, outputs in self.outputs])
        return batches.take(outputs, np.argsort(rows)) if (np.diff(rows) < 0).any() else outputs


MicroBatch = list[tuple[RunState, Indices]]


def halves(micro_batch: MicroBatch) -> list[MicroBatch]:
    """Split between callers first, so that the innocent ones are done soonest."""
    if len(micro_batch) > 1:
        middle = len(micro_batch) // 2
        return [micro_batch[:middle], micro_batch[middle:]]
    work, rows = micro_batch[0]
    return [[(work, half)] for half in np.array_split(np.sort(rows), 2)]


def cost(micro_batch: MicroBatch, is_padded: bool) -> int:
    costs = np.concatenate([work.costs[rows] for work, rows in micro_batch])
    return len(costs) * max(int(costs.max()), 1) if is_padded else int(costs.sum())
