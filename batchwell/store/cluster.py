"""A recent view of the live workers: which models they serve, how fast, and under what limits."""

import threading
import time
from dataclasses import dataclass, field
from functools import cached_property

from batchwell.config.settings import Terms
from batchwell.config.split import CPU, Split
from batchwell.errors import InputError, UnknownModelError, suggest
from batchwell.store import names
from batchwell.store.queues import Queues
from batchwell.store.registry import Registry, ServedModel, WorkerReport

UNMEASURED_S_PER_ROW = 0.01

# Workers report a change about this soon, so looking more often would show nothing new.
_FRESH_S = 0.05
# Two clocks drift apart by less than _DRIFT s a second. A larger step means that one was set.
_DRIFT, _CLOCK_STEP_S = 5e-4, 1.0


@dataclass
class Cluster:
    """The live workers at one moment."""

    workers: list[WorkerReport]
    depths: dict[str, int] = field(default_factory=dict)
    sent_s: dict[str, float] = field(default_factory=dict)
    """By queue: the seconds of work that this process has sent since that moment."""

    @cached_property
    def terms(self) -> Terms:
        """If the workers' configs differ, the one that keeps work longest counts."""
        terms = (worker.terms for worker in self.workers if not worker.simulated)
        return max(terms, key=lambda each: each.retention_s, default=Terms())

    @cached_property
    def chunk_rows(self) -> dict[str, int]:
        return {name: rows for w in self.workers for name, rows in w.chunk_rows.items()}

    @cached_property
    def queues(self) -> dict[str, list[WorkerReport]]:
        queues: dict[str, list[WorkerReport]] = {}
        for worker in self.workers:
            if worker.state != "stopping":
                queues.setdefault(worker.queue, []).append(worker)
        return queues

    def resolve(self, model: str | None, pinned: str | None) -> str:
        """The model's name, checked against what the workers are configured with."""
        there = self.queues.get(pinned or "", [])
        model = self._default_model(pinned) if model is None else model
        if model is None:
            raise UnknownModelError(
                "Name a model, or set default_model in the workers' config. "
                f"Choose from: {', '.join(sorted(self.chunk_rows))}."
            )
        if model not in self.chunk_rows:
            raise UnknownModelError(f"Unknown model {model!r}. {suggest(model, self.chunk_rows)}")
        if there and not any(model in worker.models for worker in there):
            raise not_served(model, there[0].queue)
        if pinned and self.steps(model):
            raise InputError(f"{model!r} is a pipeline, whose steps choose their own queues.")
        return model

    def request_queue(self, model: str, queue: str) -> str:
        """Where the model's requests wait for the workers on `queue`."""
        there = self.queues.get(queue, [])
        is_apart = there and all(model in worker.apart for worker in there)
        return names.request_queue(model, queue) if is_apart else queue

    def serving(self, model: str, queue: str | None = None) -> list[ServedModel]:
        there = (worker for worker in self.workers if queue in (None, worker.queue))
        return [worker.models[model] for worker in there if worker.serves(model)]

    def can_run(self, model: str | None, queue: str | None = None) -> bool:
        """Whether a worker is ready for the model, and for each of its steps."""
        model = model or self._default_model(queue) or ""
        return bool(self.serving(model, queue)) and all(map(self.can_run, self.steps(model)))

    def replicas(self, model: str, queue: str | None = None) -> int:
        """How many serve the model, and at least 1. A pipeline has one on each worker."""
        return sum(served.replicas or 1 for served in self.serving(model, queue)) or 1

    def capacity(self, model: str | None, queue: str | None) -> tuple[int, int]:
        """The replicas of a model or of the default one, and the most rows that calls may share."""
        model = model or self._default_model(queue) or ""
        shared = min((served.shared_rows for served in self.serving(model, queue)), default=0)
        shared = min(shared, self.chunk_rows.get(model, 0))
        if split := self.split(model):
            shared = min(shared, split.most_shared_rows)
        return self.replicas(model, queue), shared

    def slots(self, model: str) -> int:
        """The rows that a replica has in flight, if they finish alone. Otherwise 0."""
        return max((served.slots for served in self.serving(model)), default=0)

    def split(self, model: str) -> Split | None:
        """How its config routes it by size."""
        served = (worker.models[model] for worker in self.workers if model in worker.models)
        return next(filter(None, (each.split for each in served)), None)

    def takes_pieces(self, model: str) -> bool:
        """Whether a CPU worker is ready for the pieces of a query."""
        return any(served.takes_pieces for served in self.serving(model, CPU))

    def sets_chunk_rows(self, model: str) -> bool:
        """Whether its config fixes the size of a chunk."""
        return any(w.models[model].sets_chunk_rows for w in self.workers if model in w.models)

    def steps(self, model: str) -> list[str]:
        """The models that it calls, if it is a pipeline."""
        return next((w.models[model].steps for w in self.workers if model in w.models), [])

    def pace(self, model: str) -> float:
        """The fastest worker's seconds a row."""
        served = (w.models[model].seconds_per_row for w in self.workers if model in w.models)
        return min(filter(None, served), default=UNMEASURED_S_PER_ROW)

    def _default_model(self, pinned: str | None) -> str | None:
        workers = self.queues.get(pinned or "", self.workers)
        return next(filter(None, (worker.default_model for worker in workers)), None)


def not_served(model: str | None, queue: str) -> InputError:
    return InputError(
        f"Queue {queue!r} does not serve {f'model {model!r}' if model else 'models'}. "
        "Leave the queue out, or add it to the model's `queues` setting."
    )


class ClusterView:
    """Keeps a recent view of the cluster, and of Redis's clock."""

    def __init__(self, registry: Registry, queues: Queues) -> None:
        self._registry = registry
        self._queues = queues
        self._lock = threading.Lock()
        self.with_simulated = False
        """Only `batchwell load` and `tune` may see simulated workers."""
        self.last_seen = Cluster([])
        self._looked = float("-inf")
        self._clock_offset: float | None = None

    def cluster(self) -> Cluster:
        is_stale = time.monotonic() - self._looked > _FRESH_S
        # One thread looks while the others go on with the last view, if that is of any use.
        if is_stale and self._lock.acquire(blocking=False):
            try:
                self._look()
            finally:
                self._lock.release()
        elif time.monotonic() - self._looked > 1:
            self._look()
        return self.last_seen

    def now(self) -> float:
        """Redis's time. Deadlines are set by it, as hosts' own clocks may differ."""
        if self._clock_offset is None:
            self._look()
        return time.monotonic() + (self._clock_offset or 0.0)

    def _look(self) -> None:
        now, workers = self._registry.read(self.with_simulated)
        self._match_clock(now)
        cluster = Cluster(workers)
        if len(cluster.queues) > 1:
            read = {queue for worker in workers for queue in worker.request_queues}
            cluster.depths = self._queues.lengths(read)
        self.last_seen, self._looked = cluster, time.monotonic()

    def _match_clock(self, now: float) -> None:
        """A reply's delay makes Redis's clock seem behind, so the largest recent offset is best."""
        offset, last = now - time.monotonic(), self._clock_offset
        if last is not None and last - offset < _CLOCK_STEP_S:
            offset = max(offset, last - _DRIFT * (time.monotonic() - self._looked))
        self._clock_offset = offset
