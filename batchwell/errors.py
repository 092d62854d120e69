"""Errors, split by who must act. Messages are for people, and code reads the fields."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from typing import Any


class BatchwellError(Exception):
    """The base of every error that Batchwell raises."""

    row: int | None = None
    """The index of the row that caused it, if one row did."""
    field: str | None = None
    """It is "params" if the caller's parameters caused it."""
    cause_type: str | None = None
    """The name of the exception that the predictor raised, such as "ValueError"."""
    traceback: str | None = None
    """That exception's traceback in the predictor's process. It is a note of this error too."""
    answer: str | None = None
    """A language model's whole text, if its row failed because that was cut off or invalid."""


# The caller must act.


class InputError(BatchwellError, ValueError):
    """The batch, its parameters or its options cannot be used as they are."""


class UnknownModelError(InputError):
    """No live worker is configured with a model of this name."""


class UnknownIdError(InputError):
    """Nothing was sent under this id, or it has expired."""


class LimitError(InputError):
    """The batch is beyond a limit, and sending it again will not help."""


class ErrorBudgetError(InputError):
    """So many of a file's rows have failed that its job was stopped."""


class OverloadedError(BatchwellError):
    """There is no room for the work just now. It may be sent again after `retry_after_s`."""

    retry_after_s: float = 5.0

    @classmethod
    def after(cls, seconds: float, cause: str) -> "OverloadedError":
        error = cls(f"{cause} Try again in {seconds:.0f} s.")
        error.retry_after_s = seconds
        return error


# The model's author must act.


class PredictorError(BatchwellError):
    """The predictor raised, crashed, or returned something other than one output per row."""


class ModelLoadError(BatchwellError):
    """A model could not be imported, loaded or warmed."""


# The operator must act.


class ConfigError(BatchwellError):
    """A setting, flag or environment variable is wrong."""


class RedisUnavailableError(BatchwellError, ConnectionError):
    """Redis cannot be reached, or refuses the work."""


class StorageError(BatchwellError, OSError):
    """A file or an object store cannot be read or written. It may be full, or out of reach."""


class LostError(BatchwellError):
    """Something that the work needs is no longer in Redis."""


class WireError(BatchwellError):
    """Stored bytes are damaged, or come from a newer release."""


def __getattr__(name: str) -> Any:
    # These three extend Celery's errors too. They load on first use, so that a predictor's process
    # starts without Celery.
    lazy = ("CancelledError", "DeadlineError", "ResultTimeoutError")
    if name in lazy:
        return getattr(import_module("batchwell.celery_ext.errors"), name)
    if name == "__all__":
        return [*(name for name in globals() if not name.startswith("_")), *lazy]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def suggest(word: str, choices: Iterable[str]) -> str:
    """The sentence that follows "unknown <word>": the likely meaning, then all the choices."""
    names = sorted(choices)
    close = difflib.get_close_matches(word, names, n=1)
    guess = f"Did you mean {close[0]!r}? " if close else ""
    return f"{guess}Choose from: {', '.join(names) or '(none)'}."
