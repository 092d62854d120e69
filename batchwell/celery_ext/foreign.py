"""Inference as a step in the canvas of a foreign app: a user's own, stock Celery app.

Such an app reads only JSON. Its step is the task `batchwell.infer_json`, which sends the batch on
under a header. Whatever task ends work with that header stores and sends JSON.
"""

from collections.abc import Mapping
from typing import Any

import celery
import numpy as np
from celery._state import get_current_task

from batchwell.config.address import SCHEMES
from batchwell.data import batches
from batchwell.errors import ConfigError
from batchwell.partial import PartialResult
from batchwell.store import names

HEADER = "batchwell_app_queue"
"""Holds the foreign app's default queue."""

CELERYS_DEFAULT_QUEUE = "celery"


def infer_signature(
    batch: Any = None,
    model: str | None = None,
    params: Mapping[str, Any] | None = None,
    *,
    partial: bool = False,
    app: Any = None,
) -> Any:
    """A Celery signature that runs a model, for the chains, groups and chords of your own app.

    It takes the result of the step before it, unless it has a `batch`. `app` defaults to this
    thread's current one.
    """
    app = app or celery.current_app._get_current_object()
    _require_redis(app)
    args = () if batch is None else (plain(batches.as_batch(batch)),)
    kwargs = {"model": model, "params": plain(params), "partial": partial}
    return app.signature(
        names.INFER_JSON,
        args,
        kwargs | {"app_queue": app.conf.task_default_queue},
        immutable=bool(args),
        queue=names.INBOX,
        serializer="json",
        # Without these two, Celery would put the rows themselves in events and logs.
        argsrepr=f"rows, {model or 'default model'}",
        kwargsrepr="{}",
    )


def app_queue() -> str | None:
    """If this thread's task is a step of a foreign app's canvas: that app's default queue."""
    if (task := get_current_task()) is None or task.name == names.CHUNK:
        return None
    if task.name == names.INFER_JSON:
        return task.request.kwargs.get("app_queue") or CELERYS_DEFAULT_QUEUE
    return (task.request.headers or {}).get(HEADER)


def plain(value: Any) -> Any:
    """Rows or outputs as JSON can hold them."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, PartialResult):
        errors = {str(row): str(error) for row, error in value.errors.items()}
        return {"outputs": plain(value.outputs), "rows": value.rows.tolist(), "errors": errors}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return value


def _require_redis(app: Any) -> None:
    """With any other broker or backend, the chain would wait for ever."""
    for setting in ("broker_url", "result_backend"):
        if not str(getattr(app.conf, setting)).startswith(SCHEMES):
            raise ConfigError(
                f"The {setting} of the Celery app {app.main!r} must be the Redis that Batchwell's "
                "workers use. If your app is another, pass it as app=."
            )
    if app.conf.result_serializer != "json":
        raise ConfigError(f"The result_serializer of the Celery app {app.main!r} must be 'json'.")
