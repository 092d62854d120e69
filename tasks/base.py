"""The app, and what all of its tasks have in common, users' own among them."""

from typing import Any

import celery

from batchwell.broker.app import SERIALIZER
from batchwell.errors import BatchwellError
from worker_config.app import WorkerApp
from worker_config.work import Abandoned


class Task(celery.Task):
    """Takes and returns arrays, and receives the outputs of `infer` as the caller would."""

    serializer = SERIALIZER
    Request = "worker_config.request:Request"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.request.called_directly:
            return super().__call__(*args, **kwargs)
        return self.run(*map(self.app.link.payloads.unwrap, args), **kwargs)

    def signature(self, *args: Any, **kwargs: Any) -> Any:
        # The worker that sends this step of a chain may never have imported the task.
        signature = super().signature(*args, **kwargs)
        signature.options.setdefault("serializer", self.serializer)
        return signature


class OwnTask(Task):
    """One of Batchwell's three. Running it twice changes nothing, so it is acknowledged late."""

    acks_late = True
    trail = False
    throws = (BatchwellError,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.request.called_directly or self.request.is_eager:
            raise BatchwellError(
                "Models run in workers, not in the caller. Use infer.delay(batch).get()."
            )
        try:
            with self.app.link.reaching():
                return self.run(*args, **kwargs)
        except Abandoned:
            raise celery.exceptions.Reject("the worker is stopping", requeue=True) from None


app = WorkerApp("tasks", task_cls=Task)

# So that AsyncResult(id) and chord([]) find it, unless the application has made an app itself.
if celery.current_app.main == "default":
    app.set_current()
    app.set_default()
