"""How large a file job's sections and chunks are, from what is known of the model so far."""

from typing import NamedTuple

from batchwell.store.cluster import Cluster
from batchwell.submit import chunking

SECTIONS = 3
"""How many sections are in flight. Their chunks take turns, so each section is one step (about a
second's work) longer than what is left of the one before it, and they finish a step apart."""

_FIRST_ROWS, _GROWTH = 16, 16
_STEP_S = 1.0
_WINDOW_STEPS = sum(range(SECTIONS + 1))
_PROBE_ROWS = 256
# Where rows finish alone: the later sections must fill the slots while the first's slowest runs.
_STEP_ROWS_PER_SLOT = 4
_MOST_REPLICAS_FOR_BYTES = 4


class Size(NamedTuple):
    rows: int
    nbytes: int
    chunk_rows: int


class Pacing:
    def __init__(self, model: str, window: int | None, step_bytes: int) -> None:
        """`step_bytes` bounds a step's inputs and outputs, for each replica."""
        self._step_bytes = step_bytes
        self.model, self.window = model, window
        self._trusted_rows = _FIRST_ROWS
        """The most rows in a step, per replica. It starts low, as outputs may be of any size."""
        self._row_bytes = 1.0
        self._planned: list[int] = []

    def start_warm(self, cluster: Cluster, all_rows: int) -> None:
        """Go by the outputs that the workers have seen from others, as `Client.infer` does.

        A section costs more than a quick model's rows do, so rows that fit the window make two.
        The first is small: failing is slow, and it spends the error budget if every row fails.
        """
        if seen := max((each.output_bytes for each in cluster.serving(self.model)), default=0):
            self._row_bytes, self._trusted_rows = seen, chunking.MOST_ROWS
            self._planned = [_PROBE_ROWS, max(all_rows - _PROBE_ROWS, 1)]

    def observe(self, rows: int, nbytes: int) -> None:
        """Learn from a finished section. `nbytes` is the size of its inputs and outputs."""
        self._row_bytes = max(nbytes / rows, self._row_bytes / 2)
        self._trusted_rows = max(self._trusted_rows, rows * _GROWTH)

    def next_size(self, cluster: Cluster, rows_left: int, redis_bytes: float) -> Size:
        """`rows_left` counts the newest section's rows that have no output yet."""
        replicas, pace = cluster.replicas(self.model), cluster.pace(self.model)
        chunk = chunking.by_pace(cluster, self.model)
        step_bytes: float = self._step_bytes * min(replicas, _MOST_REPLICAS_FOR_BYTES)
        step_bytes = min(step_bytes, redis_bytes / SECTIONS**3)
        step = max(chunk * replicas, min(replicas * _STEP_S / pace, chunking.MOST_ROWS))
        step = min(step, self._trusted_rows * replicas)
        step = max(step, cluster.slots(self.model) * replicas * _STEP_ROWS_PER_SLOT)
        step = min(step, step_bytes / self._row_bytes)
        step = max(int(min(step, (self.window or step * SECTIONS**2) / SECTIONS**2)), 1)
        chunk = max(min(chunk, step // replicas), 1)
        nbytes = int(SECTIONS * step_bytes)
        if self._planned and (rows := self._planned.pop(0)) <= _WINDOW_STEPS * step:
            return Size(rows, nbytes, chunk)
        self._planned.clear()
        # At the highest rates, only many replicas are worth a still larger window.
        most = max(2 * chunking.MOST_ROWS, SECTIONS * chunk * (replicas - 1))
        rows = min(rows_left + step, SECTIONS * step, most)
        return Size(max(rows // chunk, 1) * chunk, nbytes, chunk)
