"""Decodes a request's JSON, and names the field that is wrong."""

import json
import math
import re
import sys
from typing import Any, NoReturn, TypeVar

import msgspec

from batchwell.api.refusals import Refusal, wrong

T = TypeVar("T")

_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_HALF_AN_EMOJI = "a field's name or option holds half an emoji."


class NumberOutOfRange:
    """Stands for a number such as 1e999. It cannot be sent, so it fails the row that holds it."""


def decode(data: bytes | bytearray, kind: type[T]) -> T:
    """The body is JSON whatever its Content-Type says, as curl's default is a form's."""
    try:
        # A file that Windows has saved may have a byte-order mark, or be UTF-16.
        encoding = json.detect_encoding(data)
        if encoding != "utf-8":
            data = data.decode(encoding, "surrogatepass").encode(errors="backslashreplace")
        return _parse(data, kind)
    except msgspec.ValidationError as error:
        raise _naming_the_field(error) from None
    except UnicodeEncodeError:
        raise wrong("body", _HALF_AN_EMOJI) from None
    except ValueError as error:
        raise wrong("body", f"it is not valid JSON: {error}.") from None
    except RecursionError:
        raise wrong("body", "it is nested too deeply.") from None


def convert(fields: dict[str, Any], kind: type[T], is_strict: bool = True) -> T:
    """For fields that are decoded already, such as the body in a batch's line."""
    try:
        return msgspec.convert(fields, kind, strict=is_strict)
    except msgspec.ValidationError as error:
        raise _naming_the_field(error) from None
    except UnicodeEncodeError:
        raise wrong("body", _HALF_AN_EMOJI) from None


def from_texts(fields: dict[str, Any], kind: type[T]) -> T:
    """The fields of a form or a query, in which even a number is text."""
    return convert(fields, kind, is_strict=False)


def _naming_the_field(error: msgspec.ValidationError) -> Refusal:
    problem, _, place = str(error).replace(" - at `key` in", " - at").partition(" - at `$")
    named = re.findall(r"(?:required|unknown) field `(.*)`", problem)
    field = ".".join(filter(None, [place.strip(".`"), *named]))
    return wrong(field or "body", f"{problem}.")


def _parse(data: bytes | bytearray, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        if "out of range" not in str(error) and not _SURROGATE.search(data):
            raise
    # JSON allows half an emoji and a number of any size, for which msgspec refuses the whole body.
    found = json.loads(data.decode(), parse_float=_float, parse_int=_int, parse_constant=_refuse)
    return msgspec.convert(found, kind)


def _float(text: str) -> float | NumberOutOfRange:
    return number if math.isfinite(number := float(text)) else NumberOutOfRange()


def _int(text: str) -> int | NumberOutOfRange:
    return int(text) if len(text) < sys.int_info.default_max_str_digits else NumberOutOfRange()


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"it has no {constant}")
