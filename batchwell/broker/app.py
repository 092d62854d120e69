"""The Celery app that callers and workers have in common."""

import os
from functools import cached_property
from typing import Any

from celery import Celery
from kombu import serialization

from batchwell import environment, wire
from batchwell.broker import names
from batchwell.broker.link import Link
from batchwell.settings import DEFAULT_RETENTION_S

SERIALIZER = "batchwell"

serialization.register(SERIALIZER, wire.dumps, wire.loads, "application/x-batchwell", "binary")

_CONNECT_TIMEOUT_S = 3
_REPLY_TIMEOUT_S = 15


def _celery_settings() -> dict[str, Any]:
    return {
        # task_serializer stays JSON: it also encodes remote control, which any Celery tool reads.
        "accept_content": [SERIALIZER, "json"],
        "result_serializer": SERIALIZER,
        "result_expires": DEFAULT_RETENTION_S,
        "result_backend_thread_safe": True,
        "task_default_queue": names.USER_TASKS,
        "task_routes": {"celery.*": {"queue": names.INBOX}},
        "task_send_sent_event": True,
        "broker_transport_options": {
            "socket_connect_timeout": _CONNECT_TIMEOUT_S,
            "socket_timeout": _REPLY_TIMEOUT_S,
            # kombu's default keys are shared with every other Celery app on the database.
            "unacked_key": "batchwell:unacked",
            "unacked_index_key": "batchwell:unacked_index",
            "unacked_mutex_key": "batchwell:unacked_mutex",
        },
        "redis_socket_connect_timeout": _CONNECT_TIMEOUT_S,
        "redis_socket_timeout": _REPLY_TIMEOUT_S,
        # One for each thread that is using Redis. redis-py raises at its default of 100.
        "redis_max_connections": 10_000,
    }


class App(Celery):
    """Shares no connection, setting or global with another Celery app in the process."""

    backend_cls = "batchwell.broker.backend:ResultBackend"

    def __init__(self, main: str, url: str | None = None, **options: Any) -> None:
        self._url = url
        self._links: dict[int, Link] = {}
        super().__init__(main, set_as_current=False, changes=_celery_settings(), **options)

    @cached_property
    def urls(self) -> environment.RedisUrls:
        return environment.redis_urls(self._url)

    @property
    def link(self) -> Link:
        """This process's connections. A forked child gets its own, and leaves its parent's be."""
        pid = os.getpid()
        return self._links.get(pid) or self._links.setdefault(pid, Link(self))

    def close(self) -> None:
        if link := self._links.pop(os.getpid(), None):
            link.close()

    # Celery keeps these two pools in a registry that all apps share and that survives os.fork.

    @property
    def pool(self) -> Any:
        return self.link.producers.connections

    @property
    def producer_pool(self) -> Any:
        return self.link.producers

    def _connection(self, url: str | None, **options: Any) -> Any:
        # Celery would let CELERY_BROKER_URL outrank the URL that a Client was given.
        return super()._connection(self.urls.broker, **options)
