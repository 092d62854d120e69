"""The names of tasks and queues. Queued messages hold them, so they never change."""

from collections.abc import Iterable

from batchwell.config.split import CPU
from batchwell.store.queues import PIECES

INFER = "batchwell.infer"
INFER_JSON = "batchwell.infer_json"
CHUNK = "batchwell.chunk"
GATHER = "batchwell.gather"
FILE = "batchwell.file"

INBOX = "batchwell.inbox"
"""Read by every model worker: gathers, and batches sent before any worker could be asked."""

FILES = "batchwell.files"
"""Detached file jobs. Read by the workers whose config has write_roots."""

USER_TASKS = "batchwell.tasks"
"""The default for users' own tasks. Not "celery", which another app on this Redis may be using."""


def request_queue(model: str, device: str | None = None) -> str:
    """Where requests wait while no worker is ready for their model, or theirs has gone.

    A pipeline's requests always wait here. With `device`, such as "gpu0", it is where they wait for
    that device, whose own queue is left to its first model.
    """
    return f"batchwell.requests.{model}" + (f"@{device}" if device else "")


def bulk_queue(model: str, pinned: str | None = None) -> str:
    return f"batchwell.bulk.{model}" + (f"@{pinned}" if pinned else "")


def piece_queue(model: str) -> str:
    """The pieces of queries that are routed by size. Only `cpu` workers read it."""
    return f"{PIECES}{model}"


def bulk_queues(own: str, model: str) -> list[str]:
    """The queues from which a worker on queue `own` takes a model's chunks."""
    return [bulk_queue(model), bulk_queue(model, own)]


def worker_queues(own: str, models: Iterable[str]) -> list[str]:
    """All that a worker reads for its models."""
    models = list(models)
    bulk = [queue for model in models for queue in bulk_queues(own, model)]
    pieces = map(piece_queue, models if own == CPU else ())
    requests = [request_queue(model, device) for model in models for device in (None, own)]
    return [own, INBOX, *requests, *bulk, *pieces]
