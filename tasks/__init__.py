"""The Celery app: `celery -A tasks worker -Q gpu0`, then `infer.delay(batch).get()`."""

from tasks import files as _files  # noqa: F401
from tasks import jobs as _jobs  # noqa: F401
from tasks.base import app
from tasks.requests import infer

__all__ = ["app", "infer"]
