"""The options prompt, system, choices and schema, from each form in which people give them.

A plan holds their contents, and never a file's name. So a worker can run it, and a resume notices
an edit.
"""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from batchwell.data import answer_schemas, wire
from batchwell.errors import InputError, LimitError
from batchwell.storage import text

PARAMS = ("system", "choices", "schema")
"""Those that the model gets as parameters."""
NAMES = ("prompt", "prompt_file", *PARAMS)

_MAX_FILE_BYTES = 2**24
# One pair of brackets around them all, as in [a,b], or Python's quotes, as in 'a','b'.
_LIKE_CODE = re.compile(r"\[[^\[\]]*\]|\([^()]*\)|\{[^{}]*\}|'[^']*'\s*,\s*'.*'", re.DOTALL)


def read(options: dict[str, Any]) -> dict[str, Any]:
    """The options of a job, with these in the form that its plan holds."""
    options = dict(options)
    for first, second in (("prompt", "prompt_file"), ("choices", "schema")):
        if first in options and second in options:
            raise InputError(f"Give --{first} or --{second.replace('_', '-')}, and not both.")
    if "prompt_file" in options:
        options["prompt"] = _file(options.pop("prompt_file"), "prompt")
    if "choices" in options:
        options["choices"] = _choices(options["choices"])
    if "schema" in options:
        options["schema"] = _schema(options["schema"])
    return options


def pydantic_model(params: Any, options: Mapping[str, Any]) -> Any:
    """The class that the caller gave as the schema, which no plan can hold. Otherwise None."""
    given = (each.get("schema") for each in (options, params) if isinstance(each, Mapping))
    return next(filter(answer_schemas.is_pydantic, given), None)


def _file(path: Any, what: str) -> str:
    """With line ends as LF, and without the last, which an editor adds."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"The {what} file is a path, not {type(path).__name__}.")
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:  # noqa: PTH111
            data = file.read(_MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"Cannot read the {what} file {path}: {cause}.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise LimitError(f"The {what} file {path} has more than {_MAX_FILE_BYTES:,} bytes.")
    try:
        found = "".join(text.decode(io.BytesIO(data), None, lambda _: None)).encode().decode()
    except (InputError, UnicodeError):
        raise InputError(
            f"The {what} file {path} is not text in a known encoding. Save it as UTF-8."
        ) from None
    if not found.strip():
        raise InputError(f"The {what} file {path} is empty.")
    return io.StringIO(found, newline=None).read().rstrip("\n")


def _choices(given: Any) -> list[str]:
    if isinstance(given, str):
        given = _split(given)
    if not isinstance(given, Iterable) or isinstance(given, bytes):
        raise InputError(f"choices is a list of texts, not {type(given).__name__}.")
    found = list(given)
    for choice in found:
        if not isinstance(choice, str):
            raise InputError(f"Each of the choices is a text, and {choice!r} is not.")
        if not choice.strip():
            raise InputError(f"One of the choices is empty: {found[:20]}. For that, add 'none'.")
    found = list(map(str.__str__, found))  # NumPy's and an Enum's texts are subclasses.
    # A set's order differs from run to run, and a resume would take that for a change.
    found = sorted(found) if isinstance(given, set | frozenset) else list(dict.fromkeys(found))
    if len(found) < 2:
        raise InputError(f"Give two or more choices, with commas between them, and not {found}.")
    return found


def _split(given: str) -> list[Any]:
    """A JSON list, or else cells as in a CSV file."""
    with suppress(ValueError, RecursionError):
        if isinstance(listed := json.loads(given), list):
            return listed
    try:
        rows = list(csv.reader(text.split_lines(given), skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"Cannot read the choices: {error}.") from None
    cells = [cell.strip() for row in rows for cell in row]
    if _LIKE_CODE.fullmatch(given.strip()):
        raise InputError(
            f"The choices would be {cells[:20]}, with those brackets or quotes in them. Give them "
            'as a,b,c or as a JSON list, such as ["a", "b", "c"].'
        )
    return cells


def _schema(given: Any) -> dict[str, Any]:
    if answer_schemas.is_pydantic(given):
        given = answer_schemas.of_pydantic(given)
    elif isinstance(given, str) and given.lstrip().startswith("{"):
        given = _parsed(given, "The schema")
    elif isinstance(given, str | os.PathLike):
        given = _parsed(_file(given, "schema"), f"The schema file {given}")
    if not isinstance(given, Mapping):
        raise InputError(
            'A schema is a JSON object such as {"type": "object", "properties": {...}}, or in '
            f"Python a Pydantic class, and not {type(given).__name__}."
        )
    answer_schemas.require_valid(schema := dict(given))
    try:
        wire.dumps_from_caller(schema)
    except InputError as error:
        raise InputError(f"The schema cannot be sent. {error}") from None
    return schema


def _parsed(encoded: str, what: str) -> Any:
    try:
        return json.loads(encoded)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is not JSON: {error}.") from None
