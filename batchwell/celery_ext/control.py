"""Celery's remote control, with a `revoke` that needs no worker to hear it."""

from typing import Any

from celery.app.control import Control as CeleryControl
from celery.utils.functional import maybe_list


class Control(CeleryControl):
    def revoke(self, task_id: str | list[str], *arguments: Any, **options: Any) -> Any:
        for id in maybe_list(task_id):
            self.app.backend.cancel(id)
            self.app.store.reports.ask_to_stop(id)  # If it is a file job's.
        return super().revoke(task_id, *arguments, **options)
