"""The checks that work must pass before it is accepted."""

from collections.abc import Mapping
from typing import Any

from batchwell.config.settings import Terms
from batchwell.data import answer_schemas, wire
from batchwell.errors import ConfigError, InputError, LimitError, OverloadedError
from batchwell.store.cluster import Cluster


def require_size(terms: Terms, *, rows: int = 0, size: int = 0) -> None:
    for found, unit, setting in ((rows, "rows", "max_rows"), (size, "bytes", "max_batch_bytes")):
        if found > (limit := getattr(terms, setting)):
            raise LimitError(
                f"The batch has {found:,} {unit} or more, and {setting} is {limit:,}. Sending it "
                "again will not help: split it, or raise that setting on the workers."
            )


def crowded(queue: str, terms: Terms, seconds_each: float) -> OverloadedError:
    """The advice is to wait until a tenth of the queue has been served."""
    return OverloadedError.after(
        min(max(terms.max_waiting / 10 * seconds_each, 1), 60),
        f"Queue {queue!r} is at its max_waiting of {terms.max_waiting:,}.",
    )


def checked_params(params: Mapping[str, Any] | None) -> dict[str, Any]:
    if params is None:
        return {}
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise InputError('params must be a dict with text keys, such as {"top_k": 3}.')
    # Sorted, so that equal parameters encode alike and their requests can merge.
    params = dict(sorted(answer_schemas.sendable(params).items()))
    try:
        wire.dumps_from_caller(params)
    except InputError as error:
        error = type(error)(f"params cannot be sent. {error}")
        error.field = "params"
        raise error from None
    return params


def require_same_backend(cluster: Cluster, separate_results: bool) -> None:
    if any(worker.separate_results != separate_results for worker in cluster.workers):
        raise ConfigError(
            "The workers store results in another Redis database than this caller reads. "
            "Give both the same CELERY_RESULT_BACKEND, or set it for neither."
        )
