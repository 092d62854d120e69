"""The gateway's view of the workers, kept fresh so that a request need not ask Redis for it."""

import asyncio
import time
from typing import NamedTuple

from batchwell.api.refusals import Refusal
from batchwell.data.signature import Signature, Sketch
from batchwell.errors import BatchwellError
from batchwell.store.cluster import Cluster
from batchwell.store.registry import Registry, ServedModel

# A worker's report lapses for a moment when Redis restarts.
_GONE_S = 3.0


class LiveModel(NamedTuple):
    name: str
    served: ServedModel

    @property
    def tensors(self) -> Signature | Sketch:
        """The model's inputs and outputs. Both lists are empty if nothing is known of them."""
        return self.served.signature or self.served.sketch or Sketch([], [])


class Catalog:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.cluster = Cluster([])
        self.redis_error: str | None = None
        self.last_seen: dict[str, float] = {}
        """When each model last had a worker, even one that was loading or stopping."""
        self._refreshing: asyncio.Task[None] | None = None

    async def refresh(self) -> None:
        if self._refreshing is None or self._refreshing.done():
            self._refreshing = asyncio.create_task(self._read_workers())
        if not (await asyncio.wait([self._refreshing], timeout=_GONE_S))[0]:
            self.cluster = Cluster([])
            self.redis_error = f"Redis has been silent for {_GONE_S:g} s."

    async def find(self, name: str | None) -> LiveModel:
        """The named model, or the default one. Raises unless a worker serves it."""
        try:
            return self._find(name)
        except (Refusal, BatchwellError):
            await self.refresh()  # Its worker may have come up a moment ago.
            return self._find(name)

    @property
    def models(self) -> dict[str, ServedModel | None]:
        """Every configured model, with None for one that has no worker."""
        return {name: self._served(name) for name in sorted(self.cluster.chunk_rows)}

    def is_gone(self, name: str) -> bool:
        needed = (name, *self.cluster.steps(name))
        return any(time.monotonic() - self.last_seen.get(each, 0) > _GONE_S for each in needed)

    def unavailable(self, name: str | None) -> Refusal:
        what = f"model {name!r}" if name else "any model"
        cause = f"No live worker serves {what}. `batchwell status` shows the workers."
        return Refusal(503, self.redis_error or cause, retry_after_s=5)

    def _find(self, name: str | None) -> LiveModel:
        if not self.cluster.workers:
            raise self.unavailable(name)
        name = self.cluster.resolve(name, None)
        if (served := self._served(name)) is None:
            raise self.unavailable(name)
        return LiveModel(name, served)

    def _served(self, name: str) -> ServedModel | None:
        """A model whose predictor is restarting counts as served: its worker holds the work."""
        ready = (worker for worker in self.cluster.workers if worker.state == "ready")
        served = next((worker.models[name] for worker in ready if name in worker.models), None)
        return served if served and all(map(self._served, served.steps)) else None

    async def _read_workers(self) -> None:
        try:
            _, workers = await asyncio.to_thread(self._registry.read)
            self.cluster, self.redis_error = Cluster(workers), None
        except BatchwellError as error:
            self.cluster, self.redis_error = Cluster([]), str(error)
        for worker in self.cluster.workers:
            self.last_seen.update(dict.fromkeys(worker.models, time.monotonic()))
