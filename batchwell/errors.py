"""Errors, split by who must act. Each is rebuilt from its class name and message alone."""

import difflib
from collections.abc import Iterable

import celery.exceptions


class BatchwellError(Exception):
    """The base of every error that Batchwell raises."""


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


class ResultTimeoutError(BatchwellError, celery.exceptions.TimeoutError, TimeoutError):
    """The caller stopped waiting. The message says what the work is waiting for."""


class CancelledError(BatchwellError, celery.exceptions.TaskRevokedError):
    """The work was withdrawn before it finished."""


class DeadlineError(CancelledError):
    """The work's deadline passed before it was done."""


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


def by_name(name: str) -> type[BatchwellError]:
    """The class of an error that another process reported."""
    found = globals().get(name)
    is_ours = isinstance(found, type) and issubclass(found, BatchwellError)
    return found if is_ours else BatchwellError  # type: ignore[return-value]


def suggest(word: str, choices: Iterable[str]) -> str:
    """The sentence that follows "unknown <word>": the likely meaning, then all the choices."""
    names = sorted(choices)
    close = difflib.get_close_matches(word, names, n=1)
    guess = f"Did you mean {close[0]!r}? " if close else ""
    return f"{guess}Choose from: {', '.join(names) or '(none)'}."
