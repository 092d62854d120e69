"""Celery's messages as kombu's Redis transport writes them, made without being sent.

Holding them back lets one Redis script queue a message together with its record.
"""

import base64
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, Self
from uuid import uuid4

from kombu import serialization
from kombu.connection import Connection
from kombu.utils import json

from batchwell.config.address import Address

STREAM_HEADER = "batchwell_stream"

_PROPERTIES = ("correlation_id", "reply_to", "delivery_mode")


class Event(NamedTuple):
    channel: str
    message: str


class Outbox:
    """Stands in for kombu's producer. Each task's message goes to `on_message`."""

    current: ContextVar["Outbox | None"] = ContextVar("outbox", default=None)

    def __init__(
        self, connection: Connection, address: Address, on_message: Callable[[str], None]
    ) -> None:
        self.connection = connection  # Celery asks it for the transport's errors.
        self._address, self._on_message = address, on_message
        self._encode_event: Callable[[], Event | None] = lambda: None

    @property
    def event(self) -> Event | None:
        """The last "task-sent" event, for Flower. It is encoded on demand, as most are dropped."""
        return self._encode_event()

    def __enter__(self) -> Self:
        self._token = self.current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.current.reset(self._token)

    def publish(self, body: Any, *, exchange: str, routing_key: str, **options: Any) -> None:
        route = {"exchange": exchange, "routing_key": routing_key}
        if exchange:
            channel = f"{self._address.prefix}/{self._address.db}.{exchange}/{routing_key}"
            self._encode_event = lambda: Event(channel, _encode(body, route, options))
        else:
            self._on_message(_encode(body, route, options))


def _encode(body: Any, route: dict[str, str], options: dict[str, Any]) -> str:
    content_type, encoding, data = serialization.dumps(body, options["serializer"])
    properties = {name: options[name] for name in _PROPERTIES if name in options} | {
        "priority": options.get("priority") or 0,
        "body_encoding": "base64",
        "delivery_tag": str(uuid4()),
        "delivery_info": route,
    }
    return json.dumps(
        {
            "headers": options["headers"] or {},
            "properties": properties,
            "content-type": content_type,
            "content-encoding": encoding,
            "body": base64.b64encode(data.encode() if isinstance(data, str) else data).decode(),
        }
    )


def decode(message: bytes) -> dict[str, Any]:
    """Arguments for `kombu.Message`. Damage leaves them empty, for Celery to refuse."""
    found: dict[str, Any] = {"headers": {}, "properties": {}, "body": b""}
    try:
        envelope = json.loads(message)
        found["headers"] = dict(envelope["headers"])
        found["properties"] = properties = dict(envelope["properties"])
        properties["lapses"] = int(envelope.get("lapses", 0))
        found["delivery_tag"] = properties["delivery_tag"]
        found["delivery_info"] = properties["delivery_info"]
        found["content_type"] = envelope["content-type"]
        found["content_encoding"] = envelope["content-encoding"]
        is_base64 = properties.get("body_encoding") == "base64"
        found["body"] = base64.b64decode(envelope["body"]) if is_base64 else envelope["body"]
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    return found
