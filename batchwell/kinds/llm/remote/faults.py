"""The ways in which a request to a server fails, told apart by what should happen next."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from batchwell.data import failures
from batchwell.errors import InputError, PredictorError

_LONGEST_PAUSE_S = 3600
# How OpenAI, llama.cpp and vLLM mark a prompt that is too long.
_TOO_LONG = (
    ("code", "context_length_exceeded"),
    ("type", "exceed_context_size_error"),
    ("param", "input_tokens"),
    ("param", "input_text"),
)
_PARAMS = {
    "response_format": "schema",
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_new_tokens"),
    **{name: name for name in ("temperature", "top_p", "top_k", "seed", "stop")},
}


class RefusedError(InputError):
    """The server will never answer this row."""


class MisconfiguredError(PredictorError):
    """The server will answer no row, until someone corrects the model's settings."""


class NotFoundError(MisconfiguredError):
    """The server has no such model or route."""


class FaultError(PredictorError):
    """It may pass. The cause may lie in the server or in the row."""

    weight: float = 1
    """How many of the row's tries it uses up."""
    pause_s: float | None = None
    """How long the server asks to be left alone."""


class TimedOutError(FaultError):
    """The server took the request, and did not answer in time."""

    weight = 3


class GarbledError(FaultError):
    """The server's reply is not in OpenAI's format."""


class OverloadedError(FaultError):
    """A full server turns sound rows away, many times over, while it answers others."""

    weight = 1 / 8


class RateLimitedError(FaultError):
    weight = 0


_PASSING = {429: RateLimitedError, 503: OverloadedError, 529: OverloadedError}


def of_status(status: int, headers: Mapping[str, str], said: str) -> Exception:
    """`said` is the server's own message."""
    answered = f"The server answered {status}: {said}"
    if status == 401:  # Its message is left out, as it may quote a part of the key.
        return MisconfiguredError(
            "The server refused the key (401). Check api_key_env, and the variable that it names."
        )
    if status == 402:
        return _spent(answered)
    if status == 403:
        return MisconfiguredError(f"{answered} Check api_key_env, and what its key may use.")
    if status in (404, 405, 407, 410) or status < 400:
        return (NotFoundError if status == 404 else MisconfiguredError)(
            f"{answered} Check that source is the model's name there, and the url, which "
            "usually ends in /v1."
        )
    # OpenAI says this of one request that is over a whole minute's tokens. No wait would help.
    if status == 429 and said.startswith("Request too large"):
        return RefusedError(answered)
    if status < 500 and status not in (408, 409, 425, 429):
        return RefusedError(answered)
    fault = _PASSING.get(status, FaultError)(answered)
    fault.pause_s = _retry_after_s(headers)
    return fault


def explained(fault: Exception, body: Any) -> Exception:
    """The fault, with what the fields of the server's error say of its cause."""
    if not isinstance(body, dict):
        return fault
    is_spent = "insufficient_quota" in (body.get("code"), body.get("type"))
    if is_spent and isinstance(fault, FaultError) and not fault.pause_s:  # Or a wait will do.
        return _spent(str(fault))
    if not isinstance(fault, RefusedError):
        return fault
    if any(body.get(field) == value for field, value in _TOO_LONG):
        return failures.too_long(fault)
    param = _PARAMS.get(str(body.get("param")))
    return failures.blaming(param, fault) if param else fault


def _spent(answered: str) -> failures.QuotaError:
    return failures.QuotaError(
        f"The quota at its server is spent. {answered} Add credit there, or raise the limit."
    )


def _retry_after_s(headers: Mapping[str, str]) -> float | None:
    given, seconds = headers.get("retry-after", ""), math.nan
    with suppress(ValueError, OverflowError):
        if until := parsedate_tz(given):
            # By the server's own clock where it tells the time, as ours may differ.
            now = parsedate_tz(headers.get("date", ""))
            seconds = mktime_tz(until) - (mktime_tz(now) if now else time.time())
        else:
            seconds = float(given)
    return min(seconds, _LONGEST_PAUSE_S) if seconds > 0 else None
