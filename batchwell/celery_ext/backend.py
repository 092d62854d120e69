"""Celery's Redis result backend, with outputs by reference and waiting that is safe anywhere.

The stock backend subscribes to each result as it is sent, keeps what nobody collects, misses a
result stored during a reconnect, and prints tracebacks at exit. This one waits through a `Handle`.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
from celery import group, states
from celery.app.task import get_actual_ignore_result
from celery.exceptions import TaskRevokedError
from celery.result import ResultSet
from kombu import serialization
from kombu.exceptions import EncodeError
from kombu.utils import json
from redis import Redis, ResponseError

from batchwell.celery_ext import foreign
from batchwell.celery_ext.canvas import CanvasBackend
from batchwell.data import failures, wire
from batchwell.data.failures import Fields
from batchwell.errors import (
    BatchwellError,
    CancelledError,
    DeadlineError,
    RedisUnavailableError,
    WireError,
)
from batchwell.results.handle import Handle
from batchwell.results.outcomes import Meta
from batchwell.results.waiter import BLOCKING, Deadline, block
from batchwell.store.payloads import names_in
from batchwell.store.records import Order, Stale
from batchwell.store.store import Store
from batchwell.timings import Timings


class ResultBackend(CanvasBackend):
    # A group then waits for its members in turn, through `wait_for_pending`.
    supports_native_join = False

    @property
    def store(self) -> Store:
        return self.app.store

    @property
    def client(self) -> Redis:
        return self.store.results

    def as_uri(self, include_password: bool = False) -> str:
        return str(self.app.addresses.results)

    def get_key_for_task(self, task_id: str, key: str = "") -> bytes:
        return self._prefixed(super().get_key_for_task(task_id, key))

    def get_key_for_group(self, group_id: str, key: str = "") -> bytes:
        return self._prefixed(super().get_key_for_group(group_id, key))

    def _prefixed(self, key: bytes) -> bytes:
        return self.app.addresses.results.prefix.encode() + key

    def _set(self, key: bytes, value: bytes, expires: int | None = None) -> None:
        self.store.notifier.store(key, value, expires or self.expires)

    def on_connection_error(self, max_retries: Any, error: Exception, *rest: Any) -> Any:
        """Celery retries any ConnectionError for 19 s, and a refusal by Redis is raised as one."""
        if isinstance(error.__context__, ResponseError):
            raise error
        return super().on_connection_error(max_retries, error, *rest)

    def store_result(self, task_id: str, result: Any, state: str, *rest: Any, **more: Any) -> Any:
        state = states.REVOKED if isinstance(result, CancelledError) else state
        return super().store_result(task_id, result, state, *rest, **more)

    def finish(self, request: Any, outputs: Any, lease: str, timings: Timings) -> bool:
        """Do in one step all that follows a request's success, unless other tasks follow it too.

        False leaves all of it to the caller and to Celery.
        """
        is_followed = request.chain or request.callbacks or request.chord or foreign.app_queue()
        is_ignored = get_actual_ignore_result(self.app.tasks[request.task], request)
        if is_followed or is_ignored or self.store.separate_results:
            return False
        meta = self._get_result_meta(outputs, states.SUCCESS, None, request)
        result = self.get_key_for_task(request.id), self.encode(meta | {"task_id": request.id})
        request.is_finished = self.store.records.finish(
            request.id, lease, timings, result, self.expires, names_in(request.args[0])
        )
        return request.is_finished

    def mark_as_done(
        self, id: str, result: Any, request: Any = None, *rest: Any, **more: Any
    ) -> None:
        if not getattr(request, "is_finished", False):
            super().mark_as_done(id, result, request, *rest, **more)

    def prepare_exception(self, error: BaseException, serializer: Any = None) -> Any:
        """The fields go beside the arguments, from which Celery rebuilds the error."""
        stored = super().prepare_exception(error, serializer)
        if isinstance(error, BatchwellError):
            stored["fields"] = msgspec.to_builtins(Fields.of(error))
        return stored

    def exception_to_python(self, stored: Any) -> Any:
        error = super().exception_to_python(stored)
        if isinstance(error, BatchwellError) and isinstance(stored, dict):
            failures.with_fields(error, msgspec.convert(stored.get("fields"), Fields | None))
        return error

    def prepare_value(self, result: Any) -> Any:
        if foreign.app_queue():
            return foreign.plain(self.store.payloads.unwrap(result))
        return super().prepare_value(result)

    def encode(self, data: Any) -> bytes:
        """In JSON if a foreign app may read it. Whoever cancels work does not know who sent it."""
        if foreign.app_queue():
            return _as_json(data)
        if _is_our_error(data):
            with suppress(EncodeError):  # Its own arguments, or its task's, may hold arrays.
                return _as_json(data)
        return super().encode(data)

    def _get_result_meta(self, *arguments: Any, **options: Any) -> Meta:
        """With `result_extended`, Celery adds the task's arguments, and JSON cannot hold ours."""
        meta = super()._get_result_meta(*arguments, **options)
        if foreign.app_queue():
            meta.pop("args", None)
            meta.pop("kwargs", None)
        return meta

    def decode(self, payload: Any) -> Any:
        if payload is None:
            return None
        # A step of the user's chain may have run on their own app, which stores JSON.
        return wire.loads(payload) if payload.startswith(wire.MAGIC) else json.loads(payload)

    def meta_from_decoded(self, meta: Meta) -> Meta:
        meta = super().meta_from_decoded(meta)
        if meta["status"] == states.REVOKED and not isinstance(meta["result"], BatchwellError):
            kind = DeadlineError if "expired" in meta["result"].args else CancelledError
            meta["result"] = kind(f"The task was {meta['result']}.")
        meta["result"] = self.store.payloads.unwrap(meta["result"])
        return meta

    def _call_task_errbacks(self, request: Any, error: Exception, traceback: Any) -> None:
        """Have a foreign app's own worker call its errbacks.

        Celery would send each as a task with only the id, which fails the usual kind that takes
        (request, exc, traceback). But every app has `chord_unlock`. When a chord's body is a group,
        that passes a member's stored error to the errbacks, in whichever form each takes.
        """
        if not (queue := foreign.app_queue()):
            super()._call_task_errbacks(request, error, traceback)
            return
        self.store_result(request.id, error, states.FAILURE, traceback)  # Even if it is ignored.
        failed = self.app.signature(request.task, task_id=request.id, link_error=request.errbacks)
        self.app.send_task(
            "celery.chord_unlock",
            (request.id, group([failed], app=self.app)),
            {"result": [self.app.AsyncResult(request.id).as_tuple()], "max_retries": 0},
            queue=queue,
            serializer="json",
            argsrepr=f"the errbacks of {request.id}",
        )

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
        handle = getattr(result, "handle", None) or Handle(self, result.id, is_known=False)
        meta = result._maybe_set_cache(block(handle.outcome(BLOCKING, timeout, on_interval)))
        if on_message:
            on_message(meta)
        return result.maybe_throw(callback=callback, propagate=propagate)

    def iter_native(
        self, result: Any, timeout: float | None = None, on_interval: Any = None, **_: Any
    ) -> Iterator[tuple[str, Any]]:
        """A group's outcomes, in its own order."""
        deadline = Deadline(timeout)
        for member in result.results:
            if isinstance(member, ResultSet):
                yield member.id, member.children
                continue
            self.wait_for_pending(member, deadline.left_s, on_interval, propagate=False)
            yield member.id, member._get_task_meta()

    def on_task_call(self, producer: Any, task_id: str) -> None:
        pass

    def add_pending_result(self, result: Any, *_: Any, **__: Any) -> Any:
        return result

    def remove_pending_result(self, result: Any) -> Any:
        return result

    def forget(self, task_id: str) -> None:
        """Delete the result and all that it refers to. Work that has not run yet is dropped."""
        store = self.store
        key = self.get_key_for_task(task_id)
        stored = self.client.getdel(key) if store.separate_results else None
        # Before the inputs go, so that no worker can store anything under the id.
        found = store.records.delete(task_id, b"" if store.separate_results else key)
        if meta := self.decode(stored or found.result):
            store.payloads.free(names_in(meta["result"]))
        elif found.order:
            self.free(task_id, found.order)

    def discard(self, id: str, is_inline: bool = False) -> None:
        """Forget it, unless Redis is out of reach. It then expires, and no error is raised.

        `is_inline` says that it has succeeded, with a result that holds its outputs.
        """
        with suppress(RedisUnavailableError):
            if is_inline and not self.store.separate_results:
                self.store.records.delete_inline(id, self.get_key_for_task(id))
            else:
                self.forget(id)

    def cancel(self, id: str) -> bool:
        """False if there is nothing to cancel: the id is unknown, or its work has ended."""
        return isinstance(self.withdraw(id, CancelledError(f"{id} was cancelled.")), CancelledError)

    def mark_as_revoked(self, task_id: str, *rest: Any, **more: Any) -> None:
        if not self.cancel(task_id):
            super().mark_as_revoked(task_id, *rest, **more)

    def withdraw(self, id: str, error: BatchwellError) -> BatchwellError | None:
        """End the work from outside, with or without a worker. Returns the error that stands."""
        store = self.store
        ttl = store.cluster().terms.retention_s
        try:
            standing = store.records.end(id, error, ttl)
        except Stale:
            return None
        if standing is not None:
            self.store_result(id, standing, states.FAILURE)
            self.client.expire(self.get_key_for_task(id), ttl)
            with suppress(WireError):  # The record of a newer release. Its payloads expire.
                if record := store.records.get(id):
                    self.free(id, record.order)
                else:  # It was forgotten in this very moment.
                    self.forget(id)
        return standing

    def free(self, id: str, order: Order) -> None:
        """Delete the inputs and outputs of work that will have no result."""
        store = self.store
        inputs = map(order.input_name, range(order.chunks or 1))
        store.payloads.free([*inputs, *self._outputs(id, order)])
        if order.chunks:
            store.queues.drop_backlog(order.label)
            self.drop_chord(order.label)

    def _outputs(self, id: str, order: Order) -> list[str]:
        receipts = self.store.records.receipts(id, range(order.chunks))
        return [receipt.outputs.name for receipt in receipts if receipt]


def _as_json(data: Any) -> bytes:
    """Raises kombu's `EncodeError`, which Celery then stores as the task's outcome."""
    return serialization.dumps(data, "json")[2].encode()


def _is_our_error(meta: Any) -> bool:
    if not isinstance(meta, dict) or meta.get("status") not in states.PROPAGATE_STATES:
        return False
    modules = (BatchwellError.__module__, TaskRevokedError.__module__)
    return isinstance(meta["result"], dict) and meta["result"].get("exc_module") in modules
