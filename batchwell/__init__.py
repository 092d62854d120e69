"""Batch inference on Celery and Redis. The names here are the library's whole public surface."""

from importlib import import_module
from typing import TYPE_CHECKING

from batchwell.errors import (
    BatchwellError,
    ConfigError,
    ErrorBudgetError,
    InputError,
    LimitError,
    LostError,
    ModelLoadError,
    OverloadedError,
    PredictorError,
    RedisUnavailableError,
    StorageError,
    UnknownIdError,
    UnknownModelError,
    WireError,
)
from batchwell.partial import PartialResult
from batchwell.predictor import Predictor
from batchwell.timings import Timings
from batchwell.version import __version__

if TYPE_CHECKING:
    from batchwell.celery_ext.errors import CancelledError, DeadlineError, ResultTimeoutError
    from batchwell.celery_ext.foreign import infer_signature
    from batchwell.client import Client, Job
    from batchwell.launched import local
    from batchwell.store.records import Progress
    from batchwell.store.reports import JobReport

__all__ = [
    "BatchwellError",
    "CancelledError",
    "Client",
    "ConfigError",
    "DeadlineError",
    "ErrorBudgetError",
    "InputError",
    "Job",
    "JobReport",
    "LimitError",
    "LostError",
    "ModelLoadError",
    "OverloadedError",
    "PartialResult",
    "Predictor",
    "PredictorError",
    "Progress",
    "RedisUnavailableError",
    "ResultTimeoutError",
    "StorageError",
    "Timings",
    "UnknownIdError",
    "UnknownModelError",
    "WireError",
    "__version__",
    "infer_signature",
    "local",
]

_HOMES = {"infer_signature": "celery_ext.foreign", "local": "launched"}


def __getattr__(name: str) -> object:
    # A predictor's process has no use for Celery or Redis, and starts sooner without them.
    if name in __all__:
        module = "errors" if name.endswith("Error") else _HOMES.get(name, "client")
        return getattr(import_module(f"batchwell.{module}"), name)
    raise AttributeError(f"module 'batchwell' has no attribute {name!r}")
