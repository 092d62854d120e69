"""Batch inference on Celery and Redis. The names here are the library's whole public surface."""

from batchwell.client import Client, Job
from batchwell.errors import (
    BatchwellError,
    CancelledError,
    ConfigError,
    DeadlineError,
    ErrorBudgetError,
    InputError,
    LimitError,
    LostError,
    ModelLoadError,
    OverloadedError,
    PredictorError,
    RedisUnavailableError,
    ResultTimeoutError,
    StorageError,
    UnknownIdError,
    UnknownModelError,
    WireError,
)
from batchwell.partial import PartialResult
from batchwell.predictor import Predictor
from batchwell.store.records import Progress
from batchwell.store.reports import JobReport
from batchwell.version import __version__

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
    "UnknownIdError",
    "UnknownModelError",
    "WireError",
    "__version__",
]
