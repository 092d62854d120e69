"""How large a file job's sections and chunks are, from what is known of the model so far."""

from typing import NamedTuple

from batchwell.broker.routing import Cluster
from batchwell.settings import DEFAULT_CHUNK_ROWS

SECTIONS = 3
"""In the window. Jobs take turns, so each is one step longer than what is left of the last."""

_FIRST_ROWS, _GROWTH = 16, 16
_CHUNK_S, _LONGEST_CHUNK_S, _MAX_ROWS = 0.25, 3.0, 2**15
_STEP_S = 1.0
_STEP_BYTES_EACH, _MAX_STEP_BYTES = 2**24, 2**26


class Size(NamedTuple):
    rows: int
    nbytes: int
    chunk_rows: int


class Pacing:
    def __init__(self, model: str, window: int | None) -> None:
        self._model, self._window = model, window
        self._trusted_rows = _FIRST_ROWS
        """For each replica. Until outputs have been seen, they may be of any size."""
        self._row_bytes = 1.0

    def observe(self, rows: int, nbytes: int) -> None:
        """A section is done. `nbytes` are of its inputs and outputs together."""
        self._row_bytes = max(nbytes / rows, self._row_bytes / 2)
        self._trusted_rows = max(self._trusted_rows, rows * _GROWTH)

    def next_size(self, cluster: Cluster, rows_left: int, redis_bytes: float) -> Size:
        """`rows_left` are those of the newest section that have no output yet."""
        served = [w.models[self._model] for w in cluster.workers if w.serves(self._model)]
        replicas = max(sum(model.replicas for model in served), 1)
        pace = cluster.pace(self._model)
        chunk = cluster.chunk_rows.get(self._model, DEFAULT_CHUNK_ROWS)
        if not any(model.sets_chunk_rows for model in served):
            least = min(chunk, max(_FIRST_ROWS, _LONGEST_CHUNK_S / pace))
            chunk = int(min(max(least, _CHUNK_S / pace), _MAX_ROWS))
        step_bytes = min(_STEP_BYTES_EACH * replicas, _MAX_STEP_BYTES, redis_bytes / SECTIONS**3)
        step = max(chunk * replicas, min(replicas * _STEP_S / pace, _MAX_ROWS))
        step = min(step, step_bytes / self._row_bytes, self._trusted_rows * replicas)
        step = max(int(min(step, (self._window or step * SECTIONS**2) / SECTIONS**2)), 1)
        chunk = max(min(chunk, step // replicas), 1)
        # At the highest rates, only many replicas are worth a still larger window.
        most = max(2 * _MAX_ROWS, SECTIONS * chunk * (replicas - 1))
        rows = min(rows_left + step, SECTIONS * step, most)
        return Size(max(rows // chunk, 1) * chunk, int(SECTIONS * step_bytes), chunk)
