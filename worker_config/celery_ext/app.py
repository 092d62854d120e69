"""The app behind `celery -A tasks`. Callers import it too, so it imports none of the worker."""

import sys
from functools import cached_property
from typing import TYPE_CHECKING, Any

import celery

from batchwell.celery_ext import foreign
from batchwell.celery_ext.app import SERIALIZER, App
from batchwell.store import names

if TYPE_CHECKING:
    from worker_config.intake.fetchers import Fetchers
    from worker_config.node.host import Host

_FLOWERS_COMMAND = "flower.command"


class WorkerApp(App):
    host: "Host | None" = None
    """The models in this process, if it is a worker on a device."""
    fetchers: "Fetchers | None" = None

    def __init__(self, main: str, **options: Any) -> None:
        super().__init__(main, **options)
        _extend_flower()

    def become_current(self) -> None:
        """So that AsyncResult(id) and chord([]) find it, unless the application has its own app."""
        if celery.current_app.main == "default":
            self.set_current()
            self.set_default()

    @cached_property
    def Worker(self) -> Any:
        return self.subclass_with_self("worker_config.celery_ext.worker:Worker")

    def send_task(self, name: str, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        is_theirs = name not in self.tasks or name == names.INFER_JSON
        if name.startswith("celery.") and foreign.app_queue():
            # Every app has these, as for `map` and `replace`. Ours would lack the tasks that they
            # call, and would store what the foreign app cannot read.
            is_theirs, options["serializer"] = True, "json"
        if is_theirs and options.get("serializer") != SERIALIZER:
            # A step of the user's chain on their own Celery app, which reads JSON and no more.
            args = [foreign.plain(self.store.payloads.unwrap(value)) for value in args or ()]
            options["queue"] = (
                options.get("queue") or foreign.app_queue() or foreign.CELERYS_DEFAULT_QUEUE
            )
            options.setdefault("argsrepr", f"{len(args)} arguments")
        return super().send_task(name, args, kwargs, **options)


def run_command(arguments: list[str]) -> None:
    """Celery's command line. A worker starts sooner than by `celery`, as it skips Flower."""
    # Celery imports the commands of its plug-ins, and passes over one that cannot be imported.
    if hides_flower := "worker" in arguments and "flower" not in arguments:
        sys.modules[_FLOWERS_COMMAND] = None  # type: ignore[assignment]
    from celery.bin.celery import celery as command

    if hides_flower:
        del sys.modules[_FLOWERS_COMMAND]
    _extend_flower()  # Flower had not been imported when the app was made.
    command(arguments)


def _extend_flower() -> None:
    """Celery's command line imports Flower, and nothing else should pay for that."""
    if sys.modules.get(_FLOWERS_COMMAND):
        from worker_config.celery_ext import flower

        flower.extend()
