"""The last few minutes of the cluster, for the status page's charts and totals. It does no I/O."""

from collections import Counter, defaultdict, deque
from typing import Any, NamedTuple

from batchwell.data.work import Lane
from batchwell.store.registry import LOST_S, ServedModel, WorkerReport
from client.queue_depths import QueueDepth

SPAN_S = 300
# As long as the window of the workers' own rates.
_LATENCY_OVER_S = 10
_LANES = {Lane.INTERACTIVE: "requests", Lane.BULK: "chunks"}


class _Sample(NamedTuple):
    at: float
    charts: dict[str, dict[str, float]]
    answered: dict[str, tuple[float, float]]
    """By model: the requests so far, and the sum of their seconds."""


class History:
    def __init__(self) -> None:
        self.totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
        """By model. They never fall, though a worker's own counts end when it does."""
        self._counted: dict[tuple[str, int, str], tuple[float, dict[str, Any]]] = {}
        self._samples: deque[_Sample] = deque()

    def count(self, now: float, workers: list[WorkerReport]) -> None:
        for worker in workers:
            for name, served in worker.models.items():
                key, counts = (worker.name, worker.pid, name), _counts(served)
                _, last = self._counted.get(key, (now, {}))
                if any(counts[each] < value for each, value in last.items()):
                    last = {}  # The model was reloaded.
                self.totals[name].update(
                    {each: n - last.get(each, 0) for each, n in counts.items()}
                )
                self._counted[key] = now, counts
        self._counted = {key: at for key, at in self._counted.items() if now - at[0] < LOST_S}

    def sample(self, now: float, workers: list[WorkerReport], queues: list[QueueDepth]) -> None:
        rates = dict.fromkeys((name for worker in workers for name in worker.chunk_rows), 0.0)
        for worker in workers:
            for name, served in worker.models.items():
                rates[name] = rates.get(name, 0) + served.rows_per_s
        answered: dict[str, tuple[float, float]] = {
            name: (n["answered"], n["answered_s"]) for name, n in self.totals.items()
        }
        charts = {
            "rows": rates,
            "latency": self._latencies(now, answered),
            "depth": {
                name: float(sum(queue.depth for queue in queues if queue.lane is lane))
                for lane, name in _LANES.items()
            },
            "busy": {worker.name: busy_share(worker) for worker in workers},
        }
        self._samples.append(_Sample(now, charts, answered))
        while now - self._samples[0].at > SPAN_S:
            self._samples.popleft()

    def lines(self, now: float) -> dict[str, dict[str, list[tuple[float, float]]]]:
        """By chart and by name: points of an age in seconds and a value."""
        found: dict[str, Any] = {chart: {} for chart in ("rows", "latency", "depth", "busy")}
        for at, charts, _ in self._samples:
            for chart, values in charts.items():
                for name, value in values.items():
                    found[chart].setdefault(name, []).append((round(now - at, 1), round(value, 4)))
        return found

    def _latencies(self, now: float, answered: dict[str, tuple[float, float]]) -> dict[str, float]:
        """The mean of each model that has answered a request lately."""
        before = next((each for each in self._samples if now - each.at <= _LATENCY_OVER_S), None)
        if before is None:
            return {}
        found = {}
        for name, (requests, seconds) in answered.items():
            earlier, earlier_s = before.answered.get(name, (0, 0))
            if requests > earlier:
                found[name] = (seconds - earlier_s) / (requests - earlier)
        return found


def busy_share(worker: WorkerReport) -> float:
    return min(sum(each.usage.busy_share for each in worker.models.values() if each.usage), 1.0)


def _counts(served: ServedModel) -> dict[str, Any]:
    own = {key: getattr(served, key) for key in ("rows", "micro_batches", "failures", "restarts")}
    of_usage = ("tokens", "padding", "answered", "answered_s")
    return own | {key: getattr(served.usage, key, 0) for key in of_usage}
