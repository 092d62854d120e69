"""The Arrow type of the answers that fit a JSON Schema, and a column of them.

The type comes from the schema alone, so that it is the same whatever the model answers.
"""

import datetime
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import reduce
from itertools import count
from typing import Any

import pyarrow as pa

from batchwell.data import answer_schemas
from batchwell.errors import LimitError
from batchwell.files.arrow import cells
from batchwell.files.arrow.cells import JSON

_SCALARS = {
    "string": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "null": pa.null(),
}
_OF_VALUES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_WIDER = {
    frozenset([pa.int64(), pa.float64()]): pa.float64(),
    frozenset([pa.date32(), pa.string()]): pa.string(),
}
# Arrow's files allow only 64 levels of nesting, so what lies deeper is JSON.
_MAX_DEPTH = 20
# A few definitions that each use the next one twice make millions of fields.
_MAX_PARTS = 50_000

_Merge = Callable[[pa.DataType, pa.DataType], pa.DataType]


class MisfitError(Exception):
    """A value that its column's type cannot hold."""


def of(schema: dict[str, Any]) -> pa.DataType:
    """`JSON` stands wherever no other type holds every value that the schema allows."""
    parts = count()

    def walk(node: Any, resolver: Any, above: tuple[int, ...], depth: int) -> pa.DataType:
        if next(parts) > _MAX_PARTS:
            raise LimitError(f"The schema has more than {_MAX_PARTS:,} parts.")
        if not isinstance(node, dict) or id(node) in above or depth > _MAX_DEPTH:
            return JSON
        above = (*above, id(node))

        def same(part: Any, depth: int = depth) -> pa.DataType:
            return walk(part, answer_schemas.within(resolver, part, schema), above, depth)

        kinds = [_declared(node, lambda part: same(part, depth + 1), is_top=not depth)]
        if "$ref" in node:
            found = resolver.lookup(node["$ref"])
            kinds.append(walk(found.contents, found.resolver, above, depth))
        kinds += map(same, node.get("allOf", ()))
        kinds += [reduce(_either, map(same, node[k])) for k in ("anyOf", "oneOf") if k in node]
        if values := [node["const"]] if "const" in node else node.get("enum"):
            kinds.append(reduce(_either, map(_of_value, values)))
        return reduce(_both, kinds)

    return walk(schema, answer_schemas.resolver_of(schema), (), 0)


def _declared(
    node: dict[str, Any], inner: Callable[[Any], pa.DataType], is_top: bool
) -> pa.DataType:
    """From its "type". People leave that out where "properties" or "items" says as much."""

    def named(name: Any) -> pa.DataType:
        if name == "object":
            is_open = node.get("additionalProperties", False) is not False
            is_open |= "patternProperties" in node
            if (is_open and not is_top) or not node.get("properties"):
                return JSON
            return pa.struct({key: inner(part) for key, part in node["properties"].items()})
        if name == "array":
            items = JSON if "prefixItems" in node else inner(node.get("items"))
            return JSON if items == JSON else pa.list_(items)
        if name == "string" and node.get("format") == "date":
            return pa.date32()
        return _SCALARS.get(str(name), JSON)

    names = node.get("type", "object" if "properties" in node else "array")
    return reduce(_either, map(named, names if isinstance(names, list) else [names]))


def _of_value(value: Any) -> pa.DataType:
    return _SCALARS.get(_OF_VALUES.get(type(value), ""), JSON)


def _either(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """For a value that is of one type or the other."""
    if first == second or pa.null() in (first, second):
        return second if first == pa.null() else first
    return _merged(first, second, _either) or _WIDER.get(frozenset([first, second]), JSON)


def _both(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """For a value that is of both types."""
    return second if first == JSON else _merged(first, second, _both) or first


def _merged(first: pa.DataType, second: pa.DataType, merge: _Merge) -> pa.DataType | None:
    """Two objects make one with the fields of both."""
    if cells.is_list(first) and cells.is_list(second):
        return pa.list_(merge(first.value_type, second.value_type))
    if not (pa.types.is_struct(first) and pa.types.is_struct(second)):
        return None
    fields = {field.name: field.type for field in first}
    for field in second:
        fields[field.name] = merge(fields.get(field.name, field.type), field.type)
    return pa.struct(fields)


def fitted(value: Any, kind: pa.DataType, on_extra: Callable[[str], None], path: str = "$") -> Any:
    """A JSON value as `column` takes it. `on_extra` gets the path of each field that is dropped."""
    if value is None or kind == JSON:
        return value
    if pa.types.is_struct(kind) and isinstance(value, dict):
        for name in value.keys() - set(kind.names):
            on_extra(f"{path}.{name}")
        return {
            f.name: fitted(value.get(f.name), f.type, on_extra, f"{path}.{f.name}") for f in kind
        }
    if cells.is_list(kind) and isinstance(value, list):
        return [fitted(item, kind.value_type, on_extra, f"{path}[]") for item in value]
    if kind == pa.date32() and isinstance(value, str):
        with suppress(ValueError):
            return datetime.date.fromisoformat(value)
    elif kind == pa.int64() and type(value) in (int, float):  # To JSON Schema, 3.0 is an integer.
        if -(2**63) <= value < 2**63 and value == int(value):
            return int(value)
    elif kind == pa.float64() and type(value) is int:
        with suppress(OverflowError):
            if float(value) == value:  # A long account number must not come back rounded.
                return float(value)
    elif kind == _of_value(value):
        return value
    raise MisfitError(f"{path} does not fit its column, which is {kind}")


def column(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    """Arrow's own `array` cannot make nested extension types."""
    if kind == JSON:
        return cells.as_json(values, JSON)
    if pa.types.is_struct(kind):
        fields = [column([v and v[field.name] for v in values], field.type) for field in kind]
        is_null = pa.array([value is None for value in values], pa.bool_())
        return pa.StructArray.from_arrays(fields, fields=list(kind), mask=is_null)
    if cells.is_list(kind):
        items = column([item for value in values for item in value or ()], kind.value_type)
        lengths = [None if value is None else len(value) for value in values]
        return cells.lists(items, pa.array(lengths, pa.int32()))
    return pa.array(values, kind)
