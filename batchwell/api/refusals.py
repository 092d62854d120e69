"""Every way in which a request is not answered, as an HTTP status. gRPC's codes follow from it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from batchwell import errors
from batchwell.data.failures import Fields, encodable

HUNG_UP = 499

CODES = {
    400: "invalid_request",
    401: "invalid_api_key",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    409: "conflict",
    413: "too_large",
    415: "unsupported_encoding",
    422: "invalid_row",
    429: "overloaded",
    HUNG_UP: "hung_up",
    500: "internal_error",
    503: "unavailable",
    504: "timeout",
}

# The first class that matches gives the status, so subclasses come before their bases.
_STATUSES: dict[type[errors.BatchwellError], int] = {
    errors.UnknownModelError: 404,
    errors.UnknownIdError: 404,
    errors.LimitError: 413,
    errors.InputError: 400,
    errors.OverloadedError: 429,
    errors.ResultTimeoutError: 504,
    errors.DeadlineError: 504,
    errors.CancelledError: 409,
    errors.RedisUnavailableError: 503,
    errors.LostError: 503,
}
# A message may quote the caller's data, and gRPC drops a status of more than a few kilobytes.
_LONGEST_MESSAGE = 800
_OLDER_WORKER = "The model's worker is older than this gateway. Upgrade the workers first."


class FieldNames(NamedTuple):
    """What a protocol calls the parts of a request."""

    batch: str = "inputs"
    row: str = "inputs[{}]"
    params: str | None = "params"
    """None if the gateway sets them all, so that only an older worker would refuse one."""
    row_params: Mapping[str, str] | None = None
    """If a row's own parameters are fields: those that the protocol names differently."""


class Problem(msgspec.Struct):
    message: str
    type: str
    param: str | None
    """The field that is wrong."""
    code: str


class Error(msgspec.Struct):
    """As OpenAI's."""

    error: Problem


class Refusal(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        field: str | None = None,
        *,
        code: str | None = None,
        retry_after_s: float = 1,
    ) -> None:
        self.status, self.code = status, code or CODES[status]
        self.field, message = field and encodable(field), encodable(message)
        self.message = message[:_LONGEST_MESSAGE] + "..." * (len(message) > _LONGEST_MESSAGE)
        self.headers = (
            {"retry-after": str(math.ceil(retry_after_s))} if status in (429, 503) else {}
        )

    @property
    def body(self) -> Error:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return Error(Problem(self.message, kind, self.field, self.code))

    def drop_frames(self) -> None:
        """Its tracebacks hold the body in a cycle, which the collector would be slow to free."""
        error: BaseException | None = self
        while error:
            error.__traceback__, error = None, error.__context__
        self.__context__ = None

    @classmethod
    def of(cls, error: Exception, fields: FieldNames) -> "Refusal":
        if isinstance(error, Refusal):
            return error
        if not isinstance(error, errors.BatchwellError):
            return cls(500, "The gateway failed. Its log has the place, under this request's id.")
        message = str(error)
        status = next((s for kind, s in _STATUSES.items() if isinstance(error, kind)), 500)
        if isinstance(error, errors.UnknownModelError):
            return cls(status, message, "model", code="model_not_found")
        if isinstance(error, errors.OverloadedError):
            return cls(status, message, retry_after_s=error.retry_after_s)
        if isinstance(error, errors.PredictorError) and Fields.of(error).is_about_a_value:
            status = 422
        if status not in (400, 422):
            is_the_models = isinstance(error, errors.PredictorError)
            return cls(status, message, code="model_error" if is_the_models else None)
        if error.row is None and error.field == "params":
            if fields.params is None:
                return cls(503, f"{_OLDER_WORKER} {message}", code="worker_too_old")
            return wrong(fields.params, message, status)
        field = fields.batch if error.row is None else fields.row.format(error.row)
        about = Fields.of(error)
        if about.param and fields.row_params is not None:
            field = fields.row_params.get(about.param, about.param)
        return wrong(field, message, status, "context_length_exceeded" * about.is_too_long or None)


def wrong(field: str, problem: str, status: int = 400, code: str | None = None) -> Refusal:
    """The field leads the message, as some protocols have no other place for it."""
    return Refusal(status, f"{field[:200]}: {problem}", field[:200], code=code)
