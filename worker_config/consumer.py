"""The event loop's side of a model worker."""

from contextlib import suppress
from typing import Any

from celery.worker.consumer import Consumer as CeleryConsumer

_EVENTS_EVERY_S = 0.1


class Consumer(CeleryConsumer):
    def on_send_event_buffered(self) -> None:
        """Celery would publish now, which makes three round trips a request. A timer does it."""

    def register_with_event_loop(self, hub: Any) -> None:
        super().register_with_event_loop(hub)
        hub.call_repeatedly(_EVENTS_EVERY_S, self._flush_events)

    def shutdown(self) -> None:
        with suppress(*self.connection_errors):
            self._flush_events()
        super().shutdown()
