"""Celery's Redis result backend, with outputs by reference and waiting that is safe anywhere.

The stock backend subscribes to each result as it is sent, keeps what nobody collects, misses a
result stored during a reconnect, and prints tracebacks at exit. This one waits through `Wait`.
"""

from collections.abc import Callable
from typing import Any

from celery import states
from celery.backends.redis import RedisBackend
from kombu.utils import json
from redis import Redis

from batchwell import wire
from batchwell.broker import names
from batchwell.broker.dispatch import input_names
from batchwell.broker.waiting import Meta, Wait
from batchwell.environment import redacted
from batchwell.errors import BatchwellError, CancelledError, DeadlineError
from batchwell.store.payloads import names_in


class ResultBackend(RedisBackend):
    # A group then waits for its members in turn, through `wait_for_pending`.
    supports_native_join = False

    @property
    def client(self) -> Redis:
        return self.app.link.results

    def as_uri(self, include_password: bool = False) -> str:
        return self.app.urls.results if include_password else redacted(self.app.urls.results)

    def get(self, key: bytes) -> Any:
        with self.app.link.reaching():
            return self.client.get(key)

    def _set(self, key: bytes, value: bytes, expires: int | None = None) -> None:
        self.app.link.bells.store(key, value, expires or self.expires)

    def decode(self, payload: Any) -> Any:
        if payload is None:
            return None
        # A step of the user's chain may have run on their own app, which stores JSON.
        return wire.loads(payload) if payload.startswith(wire.MAGIC) else json.loads(payload)

    def peek(self, id: str) -> Meta | None:
        """What is stored under the id, without fetching outputs that are held by reference."""
        return self.decode(self.get(self.get_key_for_task(id)))

    def meta_from_decoded(self, meta: Meta) -> Meta:
        meta = super().meta_from_decoded(meta)
        if meta["status"] == states.REVOKED and not isinstance(meta["result"], BatchwellError):
            kind = DeadlineError if "expired" in meta["result"].args else CancelledError
            meta["result"] = kind(f"The task was {meta['result']}.")
        with self.app.link.reaching():
            meta["result"] = self.app.link.payloads.unwrap(meta["result"])
        return meta

    def wait_for_pending(
        self,
        result: Any,
        timeout: float | None = None,
        on_interval: Callable[[], None] | None = None,
        on_message: Callable[[Meta], None] | None = None,
        callback: Callable[[str, Any], None] | None = None,
        propagate: bool = True,
        **_: Any,
    ) -> Any:
        meta = result._maybe_set_cache(Wait(self.app, result.id, timeout).block(on_interval))
        if on_message:
            on_message(meta)
        return result.maybe_throw(callback=callback, propagate=propagate)

    def on_task_call(self, producer: Any, task_id: str) -> None:
        pass

    def add_pending_result(self, result: Any, *_: Any, **__: Any) -> Any:
        return result

    def remove_pending_result(self, result: Any) -> Any:
        return result

    def forget(self, task_id: str) -> None:
        """Delete the result and all that it refers to. Work that has not run yet is dropped."""
        link = self.app.link
        with link.reaching():
            meta = self.decode(self.client.getdel(self.get_key_for_task(task_id)))
            if meta is not None:
                link.payloads.free(names_in(meta["result"]))
            elif record := link.records.get(task_id):
                self.free_chunks(task_id, record.order.chunks)
            link.records.delete(task_id)

    def free_chunks(self, id: str, chunks: int) -> None:
        """Delete the inputs and outputs of a job that will have no result."""
        link = self.app.link
        receipts = link.records.receipts(id, range(chunks))
        outputs = [receipt.outputs.name for receipt in receipts if receipt]
        link.payloads.free(input_names(id, range(chunks)) + outputs)

    def chord_error_from_stack(self, callback: Any, exc: Exception | None = None) -> Any:
        if callback.task != names.GATHER:
            return super().chord_error_from_stack(callback, exc)
        # Celery would store a ChordError, and never tell a user's chord around the job. The
        # gather raises the chunk's own error, as any task fails.
        return callback.delay()
