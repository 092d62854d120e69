"""Puts `choices` or a `schema` in the form of `response_format` that the strictest servers take."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from batchwell.kinds.llm.backend import ChatParams

_FIELD = "answer"
_DEFINITIONS = ("$defs", "definitions")
# The keywords whose values are data, and those whose values are schemas under names.
_DATA = ("enum", "const", "default", "examples")
_NAMED = ("properties", "patternProperties", "dependentSchemas", *_DEFINITIONS)
# OpenAI's strict mode refuses a schema with any other keyword.
_STRICT_KEYWORDS = {
    *("type", "enum", "const", "anyOf", "$ref", *_DEFINITIONS, "title", "description"),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}

_Schema = dict[str, Any]


class _Shape(msgspec.Struct, rename={"ref": "$ref"}):
    ref: str = ""
    type: str | list[str] = ""
    properties: dict[str, Any] = {}
    required: list[str] | bool = False


class ResponseFormat(NamedTuple):
    field: dict[str, Any]
    is_wrapped: bool
    """Servers want an object at the top, so any other answer is asked for as its one field."""


def of(asked: ChatParams) -> ResponseFormat | None:
    schema = {"type": "string", "enum": asked.choices} if asked.choices else asked.schema
    if schema is None:
        return None
    if is_wrapped := schema.get("type") != "object":
        schema = _wrapped(schema)
    strict = _strict(schema)
    described = {"name": _FIELD, "schema": strict or schema, "strict": strict is not None}
    return ResponseFormat({"type": "json_schema", "json_schema": described}, is_wrapped)


def unwrapped(text: str, asked: ChatParams) -> str:
    """Text that is not the wrapper stays as it is, for the check of the answer to quote."""
    try:
        found = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        if found.keys() != {_FIELD}:
            return text
        if asked.choices:
            return msgspec.json.decode(found[_FIELD], type=str)
    except msgspec.DecodeError:
        return text
    return bytes(found[_FIELD]).decode()


def _wrapped(schema: _Schema) -> _Schema:
    def moved(node: _Schema) -> _Schema:
        target = node.get("$ref", "")
        if target.partition("/")[0] == "#" and not {*target.split("/")[1:2]} & {*_DEFINITIONS}:
            return node | {"$ref": f"#/properties/{_FIELD}{target[1:]}"}
        return node

    inner = each_schema(schema, moved)
    top = {key: inner.pop(key) for key in ("$schema", *_DEFINITIONS) if key in inner}
    closed = {"required": [_FIELD], "additionalProperties": False}
    return top | {"type": "object", "properties": {_FIELD: inner}} | closed


def _strict(schema: _Schema) -> _Schema | None:
    """The schema with its objects closed, or None if strict mode cannot express it."""
    fits = []

    def closed(node: _Schema) -> _Schema:
        node = {key: value for key, value in node.items() if key != "$schema"}
        is_typed = "type" in node or "anyOf" in node or node.keys() == {"$ref"}
        fits.append(is_typed and node.keys() <= _STRICT_KEYWORDS)
        fits.append("items" in node or "array" not in node.get("type", ()))
        if "object" in node.get("type", ()):
            fields = node.get("properties", {}).keys()
            fits.append(bool(fields) and fields == set(node.get("required", ())))
            fits.append(node.setdefault("additionalProperties", False) is False)
        return node

    found = each_schema(schema, closed)
    return found if all(fits) else None


def each_schema(node: Any, change: Callable[[_Schema], _Schema]) -> Any:
    """A copy of a schema, with `change` applied to it and to every schema in it."""
    if isinstance(node, list):
        return [each_schema(each, change) for each in node]
    if not isinstance(node, dict):
        return node
    copy = dict(node)
    for key, value in node.items():
        if key in _NAMED and isinstance(value, dict):
            copy[key] = {name: each_schema(each, change) for name, each in value.items()}
        elif key not in _DATA:
            copy[key] = each_schema(value, change)
    try:
        msgspec.convert(copy, _Shape)
    except msgspec.ValidationError:  # Under a keyword of the user's own, anything is allowed.
        return copy
    return change(copy)
