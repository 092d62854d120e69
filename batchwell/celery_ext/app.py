"""The Celery app that callers and workers have in common."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

from celery import Celery, chord
from celery.loaders.app import AppLoader
from kombu import serialization
from kombu.exceptions import OperationalError
from kombu.messaging import Producer
from kombu.pools import ProducerPool
from redis import RedisError, ResponseError

from batchwell.celery_ext import forks
from batchwell.celery_ext.envelopes import Outbox
from batchwell.config import address
from batchwell.config.settings import Terms
from batchwell.data import wire
from batchwell.store import names
from batchwell.store.server import REDIS_ERRORS
from batchwell.store.store import Store
from batchwell.system.processes import PerProcess

SERIALIZER = "batchwell"

# Made only as needed. A thread that sends a job from inside a user's group holds two at once.
_MAX_PRODUCERS = 1024


def _without_subclasses(value: Any) -> Any:
    """A Celery group is a dict whose `len` counts its tasks, and MessagePack would believe that."""
    if isinstance(value, dict):
        return {key: _without_subclasses(item) for key, item in value.items()}
    return (
        [_without_subclasses(item) for item in value] if isinstance(value, list | tuple) else value
    )


serialization.register(
    SERIALIZER,
    lambda body: wire.dumps(_without_subclasses(body)),
    wire.loads,
    "application/x-batchwell",
    "binary",
)

# For a stock worker that runs the user's own tasks. kombu's default keys are shared with every
# other Celery app on the database.
_UNACKED_KEYS = {
    f"{name}_key": f"batchwell:{name}" for name in ("unacked", "unacked_index", "unacked_mutex")
}


def _celery_settings() -> dict[str, Any]:
    return {
        # task_serializer stays JSON: it also encodes remote control, which any Celery tool reads.
        "accept_content": [SERIALIZER, "json"],
        "result_serializer": SERIALIZER,
        "result_expires": Terms().retention_s,
        "result_backend_thread_safe": True,
        "task_default_queue": names.USER_TASKS,
        "task_routes": {"celery.*": {"queue": names.INBOX}},
        "task_send_sent_event": True,
    }


class App(Celery):
    """Shares no connection, setting or global with another Celery app in the process."""

    backend_cls = "batchwell.celery_ext.backend:ResultBackend"
    control_cls = "batchwell.celery_ext.control:Control"

    def __init__(self, main: str, url: str | None = None, **options: Any) -> None:
        self._url = url
        self._store = PerProcess(lambda: Store(self.addresses))
        self._kombu = PerProcess(lambda: _Kombu(self.connection_for_write()))
        super().__init__(main, set_as_current=False, changes=_celery_settings(), **options)
        forks.protect(self)

    @classmethod
    def for_caller(cls, url: str | None) -> Self:
        app = cls("batchwell", url, loader=_NoConfigModule, fixups=[])
        # Celery makes these on first use. Make them while there is one thread, and so that a bad
        # URL is reported at once.
        app.finalize()
        _ = app.store, app.producer_pool, app.backend
        return app

    @cached_property
    def addresses(self) -> address.Addresses:
        found = address.addresses(self._url)
        # Flower reads these too, for a connection of its own.
        self.conf.broker_use_ssl = found.broker.tls or None
        self.conf.broker_transport_options = (
            _UNACKED_KEYS | found.broker.kombu_options | self.conf.broker_transport_options
        )
        return found

    @property
    def store(self) -> Store:
        return self._store.get()

    def close(self) -> None:
        for connections in (self._store.pop(), self._kombu.pop()):
            if connections:
                connections.close()

    def outbox(self, on_message: Callable[[str], None]) -> Outbox:
        """Inside `with` this, the app passes its messages to `on_message`, and sends none."""
        return Outbox(self._kombu.get().connection, self.addresses.broker, on_message)

    def send_chord(self, members: list[Any], body: Any, group_id: str, id: str) -> None:
        chord(members, body, app=self, task_id=group_id).apply_async(
            task_id=id, add_to_parent=False
        )

    def send_file_job(self, id: str, plan: str) -> None:
        try:
            self.send_task(names.FILE, (id, plan), task_id=id, queue=names.FILES, argsrepr=id)
        except (RedisError, OperationalError) as error:  # kombu has connections of its own.
            raise self.store.redis.explain(error) from None

    def producer_or_acquire(self, producer: Any = None) -> Any:
        return super().producer_or_acquire(Outbox.current.get() or producer)

    def send_task(self, name: str, *arguments: Any, **options: Any) -> Any:
        try:
            result = super().send_task(name, *arguments, **options)
        except OperationalError as error:
            # kombu wraps any ConnectionError in its own, even ours from an outbox.
            if isinstance(error.__cause__, REDIS_ERRORS):
                raise error.__cause__ from None
            raise
        if Outbox.current.get() is None:
            # kombu has sent a gather or a user's task, and wakes no worker. All read the inbox.
            with suppress(*REDIS_ERRORS):
                self.store.queues.wake(names.INBOX)
        return result

    # Celery keeps these two pools in a registry that all apps share and that survives os.fork.

    @property
    def pool(self) -> Any:
        return self.producer_pool.connections

    @property
    def producer_pool(self) -> Any:
        return self._kombu.get().producers

    def _connection(self, url: str | None, **options: Any) -> Any:
        # Celery would let CELERY_BROKER_URL outrank the URL that a Client was given.
        return super()._connection(self.addresses.broker.kombu_url, **options)


class _Producer(Producer):
    def publish(self, *arguments: Any, **options: Any) -> Any:
        """Celery retries on the same connection, which after a failover leads to a replica."""
        try:
            return super().publish(*arguments, **options)
        except ResponseError:
            self.channel.pool.disconnect()
            raise


class _Kombu:
    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.producers = ProducerPool(
            connection.Pool(_MAX_PRODUCERS), limit=_MAX_PRODUCERS, Producer=_Producer
        )

    def close(self) -> None:
        self.producers.force_close_all()
        self.producers.connections.force_close_all()


class _NoConfigModule(AppLoader):
    """CELERY_CONFIG_MODULE is meant for the application's own Celery app."""

    def read_configuration(self, env: str = "") -> None:
        return None
