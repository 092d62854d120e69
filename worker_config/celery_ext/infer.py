"""The caller's side of `tasks.infer`: what `delay` does, and the result that it returns."""

from typing import Any
from weakref import WeakValueDictionary

from celery.result import AsyncResult

from batchwell.errors import InputError
from batchwell.results.handle import Handle
from batchwell.results.outcomes import is_final
from batchwell.store import names
from batchwell.store.payloads import names_in
from batchwell.store.records import Progress
from batchwell.submit import dispatch
from batchwell.timings import Timings
from worker_config.celery_ext.task import BatchTask

# A canvas makes its results before it sends anything. They share a handle with the result that
# sending returns, and so learn that the work has a record.
_handles: WeakValueDictionary[str, Handle] = WeakValueDictionary()


class InferResult(AsyncResult):
    def __init__(self, id: str, *arguments: Any, **options: Any) -> None:
        super().__init__(id, *arguments, **options)
        self.handle = _handles.setdefault(id, Handle(self.backend, id, is_known=False))

    def progress(self) -> Progress:
        return self.handle.progress()

    def timings(self) -> Timings | None:
        return self.handle.timings()

    def _get_task_meta(self) -> dict[str, Any]:
        """So that a loop over `ready()` ends for work that is lost, as `get()` does."""
        meta = super()._get_task_meta()
        if is_final(meta):
            return meta
        return self._maybe_set_cache(self.handle.failure()) or meta


class Infer(BatchTask):
    def apply_async(self, args: Any = None, kwargs: Any = None, **options: Any) -> InferResult:
        try:
            arguments = _arguments(*(args or ()), **(kwargs or {}))
        except TypeError as error:
            raise InputError(
                f"{str(error).replace('_arguments', 'infer')}. It takes a batch, a model, params "
                "and partial; options such as a queue go to infer.apply_async((batch,), queue=...)."
            ) from None
        # A group lends its members one producer, which may belong to another app.
        options.pop("producer", None)
        self._add_time_limits(options)
        result = self.AsyncResult(dispatch.send(self.app, *arguments, **options))
        result.handle.is_known = True
        return result

    def signature(self, *args: Any, **kwargs: Any) -> Any:
        # Name the queue, or a worker of the user's own app would send this step to its default.
        signature = super().signature(*args, **kwargs)
        signature.options.setdefault("queue", names.INBOX)
        self._add_time_limits(signature.options)
        return signature

    def _add_time_limits(self, options: dict[str, Any]) -> None:
        """The caller's defaults. A worker sends a chain's later steps, and must not add its own."""
        for name in () if self.app.host else ("time_limit", "soft_time_limit"):
            if limit := options.get(name) or getattr(self, name) or self.app.conf[f"task_{name}"]:
                options[name] = limit

    def AsyncResult(self, task_id: str, **options: Any) -> InferResult:
        return InferResult(task_id, app=self.app, **options)

    def after_return(self, status: str, result: Any, id: str, args: Any, *_: Any) -> None:
        if getattr(self.request, "is_finished", False):
            return
        # The rows are freed only after the outcome is stored: until then, a retry may need them.
        self.app.store.payloads.free(names_in(args[0] if args else None))
        super().after_return(status, result, id)


def _arguments(batch: Any, model: Any = None, params: Any = None, partial: Any = False) -> Any:
    return batch, model, params, partial
