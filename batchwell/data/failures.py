"""Errors as plain data, which is how they pass between processes and wait in Redis."""

import re
import sys
from collections.abc import Iterable
from pathlib import Path
from traceback import walk_tb
from typing import Any, Self

import msgspec
from msgspec.structs import astuple, replace

from batchwell import errors
from batchwell.errors import BatchwellError, ConfigError, InputError, PredictorError

_LIBRARIES = (str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix, "<")
_ABOUT_A_VALUE = (ValueError, TypeError, LookupError, AttributeError, OverflowError)
# Release 0.1 stores only the name of the exception. These endings stand for those classes.
_NAMES_ABOUT_A_VALUE = re.compile(r"(Value|Type|Key|Index|Attribute|Axis|Overflow|code)Error$")


class QuotaError(ConfigError):
    """A model's account is spent. No row is to blame, so even partial work ends as a whole.

    A caller gets a `ConfigError`, which release 0.1 knows too, with this name as its `cause_type`.
    """


class Fields(msgspec.Struct, frozen=True, omit_defaults=True):
    """An error's attributes, as `BatchwellError` describes them."""

    row: int | None = None
    field: str | None = None
    cause_type: str | None = None
    row_at: int = 0
    """Where the message says " on row N", so that the row can be renumbered."""
    is_about_a_value: bool = False
    """Whether the predictor's exception was of a class that blames the value it was given."""
    traceback: str | None = None
    repeats: int = 0
    """In a list of rows' errors: it has the traceback of the error so many places before it."""
    answer: str | None = None
    tokens: tuple[int, int] | None = None
    """Those of the prompt and of that answer, which a job counts although the row has failed."""
    param: str | None = None
    """The parameter that a language model's row failed by."""
    is_too_long: bool = False
    """Whether the row's prompt does not fit a language model's context."""
    origin: str | None = None
    """The line of code that raised, or how the process crashed. It never quotes a row."""

    @classmethod
    def of(cls, error: BatchwellError) -> Self:
        if type(error).__module__ != errors.__name__ and not hasattr(error, "_row_at"):
            return cls()  # In a user's subclass the same names may hold anything.
        row = error.row if type(error.row) is int else None
        texts = error.field, error.cause_type, error.traceback, error.answer
        field, cause, traceback, answer = (text if type(text) is str else None for text in texts)
        private = getattr(error, "_row_at", 0), getattr(error, "_is_about_a_value", False)
        param, is_too_long = getattr(error, "_blame", (None, False))
        found = cls(row, field, cause, *private, traceback=traceback, answer=answer)
        tokens, origin = getattr(error, "_tokens", None), getattr(error, "_origin", None)
        return replace(found, tokens=tokens, param=param, is_too_long=is_too_long, origin=origin)

    @classmethod
    def caused_by(cls, cause: BaseException | None, traceback: str | None = None) -> Self:
        origin = None if cause is None else line_of(cause) or line_of(cause, but_for=())
        if cause is None or isinstance(cause, BatchwellError):
            its = cls() if cause is None else cls.of(cause)
            answer = its.answer and encodable(its.answer)
            found = cls(traceback=traceback, answer=answer, tokens=its.tokens, origin=origin)
            return replace(found, param=its.param, is_too_long=its.is_too_long)
        name, is_about_a_value = type(cause).__name__, isinstance(cause, _ABOUT_A_VALUE)
        found = cls(cause_type=name, is_about_a_value=is_about_a_value, traceback=traceback)
        return replace(found, origin=origin)

    def put_on(self, error: BatchwellError) -> BatchwellError:
        vars(error).update(row=self.row, field=self.field, cause_type=self.cause_type)
        vars(error).update(_row_at=self.row_at, _is_about_a_value=self.is_about_a_value)
        if self.answer is not None:
            vars(error).update(answer=self.answer, _tokens=self.tokens)
        if self.param or self.is_too_long:
            vars(error).update(_blame=(self.param, self.is_too_long))
        if self.origin:
            vars(error).update(_origin=self.origin)
        if self.traceback:
            error.traceback = self.traceback
            error.add_note("In the predictor's process:")
            error.add_note(self.traceback)  # A note of its own, so that rows share one string.
        return error


class Failure(msgspec.Struct, frozen=True, array_like=True):
    kind: str
    """The name of a class in `batchwell.errors`."""
    message: str
    fields: Fields | None = None
    """None if release 0.1 wrote it."""

    @classmethod
    def of(cls, error: BatchwellError) -> Self:
        # A predictor's own subclass exists only in its process, so the nearest of ours is named.
        kind = next(k for k in type(error).__mro__ if k.__module__ == errors.__name__)
        return cls(kind.__name__, encodable(str(error)), Fields.of(error))

    def error(self) -> BatchwellError:
        kind: Any = getattr(errors, self.kind, None)
        is_known = isinstance(kind, type) and issubclass(kind, BatchwellError)
        return with_fields((kind if is_known else BatchwellError)(self.message), self.fields)


class RowError(msgspec.Struct, frozen=True, array_like=True):
    """A row's index in its batch, and then its `Failure`."""

    row: int
    kind: str
    message: str
    fields: Fields | None = None

    @classmethod
    def of(cls, error: BatchwellError) -> Self:
        assert error.row is not None
        return cls(error.row, *astuple(Failure.of(error)))

    def error(self) -> BatchwellError:
        return Failure(self.kind, self.message, self.fields).error()


def packed(failed: Iterable[RowError]) -> list[RowError]:
    """With each traceback written once. Packed lists may be joined, and packed again."""
    rows, last = list(failed), dict[str, int]()
    for at, each in enumerate(rows):
        if each.fields and (traceback := each.fields.traceback):
            if traceback in last:
                fields = replace(each.fields, traceback=None, repeats=at - last[traceback])
                rows[at] = replace(each, fields=fields)
            last[traceback] = at
    return rows


def unpacked(failed: Iterable[RowError]) -> dict[int, BatchwellError]:
    """The errors of a packed list, by row."""
    rows = list(failed)
    for at, each in enumerate(rows):
        if each.fields and each.fields.repeats and (same := rows[at - each.fields.repeats].fields):
            rows[at] = replace(each, fields=replace(each.fields, traceback=same.traceback))
    return {each.row: each.error() for each in rows}


def on_row(
    kind: type[BatchwellError],
    lead: str,
    row: int,
    why: str,
    cause: BaseException | None = None,
    traceback: str | None = None,
) -> BatchwellError:
    """The error that reads "<lead> on row <row>: <why>". `cause` is what the predictor raised."""
    fields = replace(Fields.caused_by(cause, traceback), row=row, row_at=len(lead))
    return fields.put_on(kind(f"{lead} on row {row}: {why}"))


def line_of(error: BaseException, but_for: tuple[str, ...] = _LIBRARIES) -> str | None:
    """The last line that the error came through, by default in the user's own code."""
    frames = [(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    own = [(file, line) for file, line in frames if not file.startswith(but_for)]
    return encodable(f"{Path(own[-1][0]).name}, line {own[-1][1]}") if own else None


def arising_from(origin: str, error: BatchwellError) -> BatchwellError:
    vars(error).update(_origin=origin)
    return error


def of_params(message: str) -> BatchwellError:
    return Fields(field="params").put_on(InputError(message))


def blaming(param: str, error: BatchwellError) -> BatchwellError:
    return replace(Fields.of(error), param=param).put_on(error)


def too_long(error: BatchwellError) -> BatchwellError:
    return replace(Fields.of(error), is_too_long=True).put_on(error)


def prefixed(text: str, error: BatchwellError) -> BatchwellError:
    fields = Fields.of(error)
    fields = replace(fields, row_at=fields.row_at + len(text))
    return fields.put_on(type(error)(f"{text}{error}"))


def renumbered(error: BatchwellError, row: int | None) -> BatchwellError:
    """The same error for a caller who counts its row differently. None leaves the row out."""
    if (fields := Fields.of(error)).row is None:
        return error
    lead, rest = str(error)[: fields.row_at], str(error)[fields.row_at :]
    if rest.startswith(named := f" on row {fields.row}"):
        rest = ("" if row is None else f" on row {row}") + rest.removeprefix(named)
    return replace(fields, row=row).put_on(type(error)(lead + rest))


def with_fields(error: BatchwellError, fields: Fields | None) -> BatchwellError:
    """Release 0.1 stores no fields, so they are read from its messages. No other code reads one."""
    if fields is not None:
        return fields.put_on(error)
    message = str(error)
    row = re.search(r"(?:(?<= failed)|(?<= crashed)) on row (\d+): ", message)
    start = row or re.match(r"Model '[^']*': ", message)
    cause = (
        start
        and isinstance(error, PredictorError)
        and re.match(r"\w+(?=:)", message[start.end() :])
    )
    is_of_params = isinstance(error, InputError) and message.startswith(("Model ", "A pipeline"))
    return Fields(
        row=int(row[1]) if row else None,
        field="params" if is_of_params and not row else None,
        cause_type=cause[0] if cause else None,
        row_at=row.start() if row else 0,
        is_about_a_value=bool(cause and _NAMES_ABOUT_A_VALUE.search(cause[0])),
    ).put_on(error)


def encodable(text: str) -> str:
    """The text with each lone surrogate, which UTF-8 cannot hold, as its escape."""
    return text.encode(errors="backslashreplace").decode()
