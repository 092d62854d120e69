"""The base classes of the app's tasks: one for any task, and one for those that run a batch."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import celery
from celery.worker.state import revoked

from batchwell.celery_ext import foreign
from batchwell.celery_ext.app import SERIALIZER
from batchwell.errors import BatchwellError, RedisUnavailableError
from batchwell.store.payloads import names_in
from batchwell.store.records import Stale
from worker_config.celery_ext import endings
from worker_config.intake.attempt import Attempt
from worker_config.runner import Requeue

logger = logging.getLogger("batchwell")


@contextmanager
def _telling_celery() -> Iterator[None]:
    try:
        yield
    except Stale:
        raise celery.exceptions.Ignore from None
    except Requeue:
        raise celery.exceptions.Reject("the worker is stopping", requeue=True) from None


class Task(celery.Task):
    """Takes and returns arrays, and receives the outputs of `infer` as the caller would."""

    serializer = SERIALIZER
    Request = "worker_config.celery_ext.request:Request"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.request.called_directly:
            return super().__call__(*args, **kwargs)
        with _telling_celery():
            return self.run(*map(self.app.store.payloads.unwrap, args), **kwargs)

    @property
    def is_revoked(self) -> bool:
        """Whether Celery's remote control has revoked the task that is running."""
        return self.request.id in revoked

    def signature(self, *args: Any, **kwargs: Any) -> Any:
        # The worker that sends this step of a chain may never have imported the task.
        signature = super().signature(*args, **kwargs)
        signature.options.setdefault("serializer", self.serializer)
        return signature


class BatchTask(Task):
    """`infer`, a chunk or a gather. Running it twice changes nothing, so it is acknowledged late.

    Its function receives the `Attempt` before the message's own arguments.
    """

    acks_late = True
    trail = False
    throws = (BatchwellError,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.request.called_directly or self.request.is_eager:
            raise BatchwellError(
                "Models run in workers, not in the caller. Use infer.delay(batch).get()."
            )
        attempt = Attempt(self.app, self.app.host, self.app.fetchers, self.request, revoked)
        with _telling_celery():
            try:
                return self._attempt(attempt, *args, **kwargs)
            except BatchwellError as error:
                endings.of_error(error).show(self.request)
                raise
            except Stale:
                self._show_if_withdrawn(attempt.id)
                raise

    def after_return(self, status: str, result: Any, id: str, *_: Any) -> None:
        """Celery has just stored the outcome, perhaps after its caller forgot the work."""
        if foreign.app_queue():  # The outputs have been copied into the result.
            self.app.store.payloads.free(names_in(result))
        has_stored = getattr(self.request, "has_ended_its_record", False) and not self.ignore_result
        if has_stored and not self.app.store.records.exists(id):
            self.app.backend.discard(id)

    def _show_if_withdrawn(self, id: str) -> None:
        """Otherwise another delivery has the work, and will send its event."""
        with suppress(BatchwellError):
            if (record := self.app.store.records.get(id)) is None:
                endings.revoked().show(self.request)
            elif record.error:
                endings.of_error(record.error).show(self.request)

    def _attempt(self, attempt: Attempt, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.run(attempt, *args, **kwargs)
        except (Stale, Requeue):
            raise
        except BatchwellError as error:
            host = self.app.host
            if isinstance(error, RedisUnavailableError) and host and host.state == "stopping":
                raise Requeue from None  # It has stopped waiting for Redis, and another may not.
            raise attempt.fail(error) from None
        except Exception as error:
            logger.exception("Task %s failed unexpectedly.", self.name)
            cause = f"A worker could not run the message: {type(error).__name__}: {error}"
            raise attempt.fail(BatchwellError(cause)) from None
