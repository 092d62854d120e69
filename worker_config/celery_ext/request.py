"""A message inside the worker. It shows monitors a summary, and never the caller's data."""

import logging
from typing import Any

from celery.worker.request import Request as CeleryRequest

from batchwell.errors import BatchwellError
from batchwell.store import names
from batchwell.store.queues import ID_HEADER
from worker_config.celery_ext import endings

_BATCH_TASKS = (names.INFER, names.INFER_JSON, names.CHUNK, names.GATHER)


def _name_alone(error: str) -> str:
    """In place of an error's repr. A predictor's error often quotes the row."""
    return f"{error.partition('(')[0]} (the caller has the message)"


def _without_message(record: logging.LogRecord) -> bool:
    """Celery logs the error of each task that fails, and of each chord."""
    match record.args:
        case dict({"name": name, "exc": str(error)}) as fields if name in _BATCH_TASKS:
            # In place, as it is the record's `data` too, which a JSON formatter writes.
            fields.update(exc=_name_alone(error), traceback=None)
        case (chord, Exception(__cause__=BatchwellError() as cause)):
            record.args, record.exc_info = (chord, _name_alone(repr(cause))), None
    return True


for _logger in ("celery.app.trace", "celery.backends.redis"):
    logging.getLogger(_logger).addFilter(_without_message)


class Request(CeleryRequest):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self.name in _BATCH_TASKS and ID_HEADER not in self.message.headers:
            # Plain Celery sent it, and has described it by its rows.
            self._argsrepr, self._kwargsrepr = "sent by name", "{}"

    def info(self, safe: bool = False) -> dict[str, Any]:
        # Flower's worker page asks for the unsafe form, which holds the arguments themselves.
        return super().info(safe=True)

    def send_event(self, type: str, **fields: Any) -> None:
        ending = self.message.properties.pop(endings.PROPERTY, None)
        # Celery may have failed to store the result of a task that ended well.
        if ending and (type, ending.event) != ("task-failed", "task-succeeded"):
            type, fields = ending.event, {"runtime": fields.get("runtime")} | ending.fields
        elif "exception" in fields:
            fields |= {"exception": _name_alone(fields["exception"]), "traceback": None}
        super().send_event(type, **fields)

    def on_failure(self, *arguments: Any, **options: Any) -> None:
        super().on_failure(*arguments, **options)
        # Celery sends no event for a task that raises Ignore, which would stay STARTED for ever.
        if ending := self.message.properties.get(endings.PROPERTY):
            self.send_event(ending.event)

    def revoked(self) -> bool:
        """Batchwell's tasks see to it themselves, as a chunk's whole job must stop."""
        return False if self._is_ours else super().revoked()

    def terminate(self, pool: Any, signal: Any = None) -> None:
        if not self._is_ours:
            super().terminate(pool, signal)

    @property
    def _is_ours(self) -> bool:
        return ID_HEADER in self.message.headers or self.name in (names.INFER_JSON, names.FILE)

    def cancel(self, pool: Any, *_: Any, **__: Any) -> None:
        """A cold shutdown. A thread cannot be killed, but the worker goes on to kill its models."""
