"""How work has ended, in the form that Celery's result backend stores."""

from typing import Any, Protocol

from batchwell.errors import BatchwellError
from batchwell.store.store import Store

Meta = dict[str, Any]
"""Celery's record of an outcome: its "status", its "result" and more."""

SUCCESS, FAILURE, REVOKED = "SUCCESS", "FAILURE", "REVOKED"


class Backend(Protocol):
    """What this folder uses of `ResultBackend`, which itself waits through this folder."""

    @property
    def store(self) -> Store: ...
    def get_key_for_task(self, task_id: str) -> bytes: ...
    def decode(self, payload: Any) -> Any: ...
    def meta_from_decoded(self, meta: Meta) -> Meta: ...
    def peek(self, id: str) -> Meta | None: ...
    def withdraw(self, id: str, error: BatchwellError) -> BatchwellError | None: ...
    def cancel(self, id: str) -> bool: ...
    def forget(self, task_id: str) -> None: ...
    def discard(self, id: str, is_inline: bool = False) -> None: ...


def is_final(meta: Meta | None) -> bool:
    """A user's own task may store other states first, such as STARTED."""
    return meta is not None and meta["status"] in (SUCCESS, FAILURE, REVOKED)


def outputs_of(meta: Meta) -> Any:
    if meta["status"] != SUCCESS:
        raise meta["result"]
    return meta["result"]
