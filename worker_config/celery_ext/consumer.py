"""Celery's consumer, fed by the fetchers in place of kombu's own reader."""

import logging
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from celery.worker import state
from celery.worker.consumer import Consumer as CeleryConsumer
from kombu.exceptions import OperationalError
from kombu.message import Message
from redis import RedisError

from batchwell.errors import BatchwellError, WireError
from batchwell.store.queues import ID_HEADER, Queues
from worker_config.celery_ext import full_redis
from worker_config.intake.fetchers import Fetcher

logger = logging.getLogger("batchwell")

_EVENTS_EVERY_S = 0.1


class Delivery(Message):
    """A message under a lease. Celery acknowledges it as it would any other."""

    def __init__(self, message: dict[str, Any], lease: str, fetcher: Fetcher) -> None:
        super().__init__(**message, postencode="utf-8")
        self.properties["lease"] = self._lease = lease
        self._fetcher = fetcher

    def ack(self, multiple: bool = False) -> None:
        self._fetcher.settle(self._lease, Queues.release)

    def reject(self, requeue: bool = False) -> None:
        self._fetcher.settle(self._lease, Queues.give_back if requeue else Queues.release)

    def let_lapse(self) -> None:
        self._fetcher.settle(self._lease, lambda *_: None)


class Consumer(CeleryConsumer):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # At every lost connection Celery advises cancelling running tasks, but ours have leases.
        warnings.filterwarnings("ignore", r"\s*In Celery 5.1 we introduced an optional breaking")
        self._arrived: deque[Delivery] = deque()
        self._handle: Callable[[Delivery], None] | None = None

    def wanted_queues(self) -> list[str]:
        """Empty while Celery is reconnecting. Remote control can add and remove them."""
        listed = self.task_consumer
        return [queue.name for queue in listed.queues] if listed and self._handle else []

    def deliver(self, message: dict[str, Any], lease: str, fetcher: Fetcher) -> None:
        """Hand a message to Celery's event loop, from any thread."""
        self._arrived.append(Delivery(message, lease, fetcher))
        self.hub.call_soon(self._hand_over)
        if self.app.host.state == "stopping":
            self.give_back_unseen()

    def give_back_unseen(self) -> None:
        """Requeue what arrived after the event loop ended, or it would wait for the shutdown."""
        with suppress(IndexError):
            while True:
                self._arrived.popleft().reject(requeue=True)

    def register_with_event_loop(self, hub: Any) -> None:
        super().register_with_event_loop(hub)
        # kombu's consumer only keeps the list of queues. The fetchers read them.
        self.task_consumer.consume = lambda: None
        self._handle = self.create_task_handler()
        hub.call_soon(self._hand_over)
        hub.call_repeatedly(_EVENTS_EVERY_S, self._flush_events)
        hub.call_repeatedly(1.0, self._stop_if_a_model_is_lost)
        hub.call_repeatedly(1.0, self._reconnect_after_a_failover, self.app.store.redis.failovers)

    def call_soon_ack(self, acknowledge: Callable[..., None], *arguments: Any) -> None:
        """Acknowledge at once, on the task's thread: a lease needs none of Celery's connections."""
        acknowledge(*arguments)

    def on_send_event_buffered(self) -> None:
        """Celery would publish now, which makes three round trips a request. A timer does it."""

    def ensure_connected(self, connection: Any) -> Any:
        """Celery's own pauses grow to 30 s, and it gives up after 100 of them."""
        full_redis.tolerate(connection)
        connection.ensure_connection(
            interval_start=0.1, interval_step=0.1, interval_max=1, callback=state.maybe_shutdown
        )
        self.first_connection_attempt = False
        return connection

    def on_close(self) -> None:
        self._handle = None
        for request in tuple(state.scheduled_requests):  # Celery is about to forget these.
            request.message.let_lapse()
        super().on_close()

    def shutdown(self) -> None:
        with suppress(*self.connection_errors):
            self._flush_events()
        super().shutdown()

    # For these three, Celery would log the body and store nothing, and the caller wait for ever.

    def on_decode_error(self, message: Delivery, error: Exception) -> None:
        cause = next((cause for cause in error.args if isinstance(cause, WireError)), None)
        self._refuse(message, cause or _unreadable(type(error).__name__))

    def on_invalid_task(self, body: Any, message: Delivery, error: Exception) -> None:
        self._refuse(message, _unreadable(type(error).__name__))

    def on_unknown_message(self, body: Any, message: Delivery) -> None:
        self._refuse(message, _unreadable("it names no task"))

    def _hand_over(self) -> None:
        while self._handle and self._arrived:
            delivery = self._arrived.popleft()
            delivery.accept = self.task_consumer.accept
            try:
                self._handle(delivery)
            except (RedisError, OperationalError, OSError):
                self._arrived.appendleft(delivery)  # Celery could not publish its event.
                raise
            except Exception as error:
                self._refuse(delivery, _unreadable(type(error).__name__))

    def _stop_if_a_model_is_lost(self) -> None:
        if error := self.app.host.load_error:
            logger.critical("%s", error)
            raise SystemExit(1)

    def _reconnect_after_a_failover(self, failovers: int) -> None:
        """A replica accepts Celery's events, and passes none on. So kombu would never notice."""
        if self.app.store.redis.failovers != failovers:
            raise ConnectionResetError("Redis has failed over.")

    def _refuse(self, message: Delivery, error: BatchwellError) -> None:
        id = message.headers.get(ID_HEADER) or message.headers.get("id")
        logger.error("Dropped a message for %r. %s", id, error)
        try:
            if isinstance(id, str) and not self.app.backend.withdraw(id, error):
                self.app.backend.mark_as_failure(id, error)
            message.ack()
        finally:
            message.let_lapse()


def _unreadable(why: str) -> WireError:
    return WireError(f"A worker could not read the message ({why}). Check what sent it.")
