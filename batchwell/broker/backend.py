"""Celery's Redis result backend, with outputs by reference and waiting that is safe anywhere.

The stock backend subscribes to each result as it is sent, keeps what nobody collects, misses a
result stored during a reconnect, and prints tracebacks at exit. This one waits through `Wait`.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from celery import states
from celery.backends.redis import RedisBackend
from kombu.utils import json
from redis import Redis, RedisError

from batchwell import wire
from batchwell.broker import names
from batchwell.broker.waiting import Meta, Wait
from batchwell.broker.watch import Watch
from batchwell.errors import BatchwellError, CancelledError, DeadlineError, WireError
from batchwell.store.payloads import names_in
from batchwell.store.records import Disowned, Order

# What Celery keeps for a chord: its outcomes, size, change of size, and the members seen.
_CHORD_KEYS = (".j", ".s", ".t", ".d")


class ResultBackend(RedisBackend):
    # A group then waits for its members in turn, through `wait_for_pending`.
    supports_native_join = False

    @property
    def client(self) -> Redis:
        return self.app.link.results

    def as_uri(self, include_password: bool = False) -> str:
        return str(self.app.addresses.results)

    def get_key_for_task(self, task_id: str, key: str = "") -> bytes:
        return self._prefixed(super().get_key_for_task(task_id, key))

    def get_key_for_group(self, group_id: str, key: str = "") -> bytes:
        return self._prefixed(super().get_key_for_group(group_id, key))

    def _prefixed(self, key: bytes) -> bytes:
        return self.app.addresses.results.prefix.encode() + key

    def get(self, key: bytes) -> Any:
        with self.app.link.reaching():
            return self.client.get(key)

    def _set(self, key: bytes, value: bytes, expires: int | None = None) -> None:
        self.app.link.bells.store(key, value, expires or self.expires)

    def store_result(self, task_id: str, result: Any, state: str, *rest: Any, **more: Any) -> Any:
        state = states.REVOKED if isinstance(result, CancelledError) else state
        return super().store_result(task_id, result, state, *rest, **more)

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
        watch = getattr(result, "watch", None) or Watch(self.app, result.id)
        meta = result._maybe_set_cache(Wait(self.app, watch, timeout).block(on_interval))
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
                with suppress(Disowned):  # So that no chunk adds outputs from here on.
                    link.records.end(task_id, CancelledError("It was forgotten."), self.expires)
                self.free(task_id, record.order)
            link.records.delete(task_id)

    def cancel(self, id: str) -> bool:
        """False if there is nothing to cancel: the id is unknown, or its work has ended."""
        return isinstance(self.withdraw(id, CancelledError(f"{id} was cancelled.")), CancelledError)

    def mark_as_revoked(self, task_id: str, *rest: Any, **more: Any) -> None:
        if not self.cancel(task_id):
            super().mark_as_revoked(task_id, *rest, **more)

    def withdraw(self, id: str, error: BatchwellError) -> BatchwellError | None:
        """End the work from outside, with or without a worker. Returns the error that stands."""
        link = self.app.link
        with link.reaching():
            ttl = link.router.cluster().terms.retention_s
            try:
                standing = link.records.end(id, error, ttl)
            except Disowned:
                return None
            if standing is not None:
                self.store_result(id, standing, states.FAILURE)
                self.client.expire(self.get_key_for_task(id), ttl)
                with suppress(WireError):  # The record of a newer release. Its payloads expire.
                    if record := link.records.get(id):
                        self.free(id, record.order)
        return standing

    def free(self, id: str, order: Order) -> None:
        """Delete the inputs and outputs of work that will have no result."""
        link = self.app.link
        receipts = link.records.receipts(id, range(order.chunks))
        outputs = [receipt.outputs.name for receipt in receipts if receipt]
        link.payloads.free([*map(order.input_name, range(order.chunks or 1)), *outputs])
        if order.chunks:
            link.queues.drop_backlog(order.label)
            self.drop_chord(order.label)

    def keep_chord(self, group_id: str, ttl: int) -> None:
        """For the workers' retention time, which a caller's Celery does not know."""
        self.client.expire(self.get_key_for_group(group_id, ".s"), ttl)

    def drop_chord(self, group_id: str) -> None:
        self.client.unlink(*(self.get_key_for_group(group_id, key) for key in _CHORD_KEYS))

    def replay(self, request: Any) -> bool:
        """If the task has a stored outcome, tell the user's chord of it once more."""
        meta = self.peek(request.id)
        if meta is None or meta["status"] != states.SUCCESS:
            return False
        if request.chord:
            # A worker that died while joining left its claim, and Celery would not try again.
            if self.client.exists(self.get_key_for_group(request.group, ".s")):
                self.client.delete(self.get_key_for_group(request.group, ".c"))
            self.on_chord_part_return(request, states.SUCCESS, meta["result"])
        return True

    def on_chord_part_return(self, request: Any, state: str, *rest: Any, **more: Any) -> Any:
        if getattr(request, "task", None) != names.CHUNK:
            return super().on_chord_part_return(request, state, *rest, **more)
        # A chunk that fails has sent its job's spare gather, and a full Redis leaves it to that.
        if state == states.SUCCESS:
            with suppress(RedisError):
                return super().on_chord_part_return(request, state, *rest, **more)
        return None

    def chord_error_from_stack(self, callback: Any, exc: Exception | None = None) -> Any:
        if callback.task == names.GATHER:
            return None  # Celery could not send the gather, and would fail a job that is whole.
        return super().chord_error_from_stack(callback, exc)
