"""The store at one moment, for the metrics and the status page."""

from typing import NamedTuple, get_args

from batchwell.batch_api.records import BatchRecord, Status
from batchwell.batch_api.store import BatchStore


class Overview(NamedTuple):
    batches: list[BatchRecord]
    """Those that are running, and then those that have ended. Of each, the newest come first."""
    used_bytes: int
    max_bytes: int

    @classmethod
    def of(cls, store: BatchStore) -> "Overview":
        # In this order, one that ends meanwhile is not missed.
        found = {batch.id: batch for batch in (*store.batches.running(), *store.ended())}
        batches = sorted(found.values(), key=lambda each: (not each.has_ended, each.id))[::-1]
        return cls(batches, store.space.used_bytes(), store.space.max_bytes)

    def by_status(self) -> dict[str, int]:
        counts = dict.fromkeys(get_args(Status), 0)
        for batch in self.batches:
            counts[batch.status] += 1
        return counts

    def lines(self) -> dict[str, int]:
        running = (batch for batch in self.batches if not batch.has_ended)
        return {
            "waiting": sum(batch.total - batch.completed - batch.failed for batch in running),
            "completed": sum(batch.completed for batch in self.batches),
            "failed": sum(batch.failed for batch in self.batches),
        }
