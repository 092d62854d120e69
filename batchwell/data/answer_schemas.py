"""The JSON Schema of a language model's answer, and the error for an answer that is unfit."""

import json
from collections.abc import Iterator, Mapping
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Any

from batchwell.data import failures
from batchwell.errors import BatchwellError, ConfigError, InputError

_MAX_DEPTH = 64
_SHOWN_CHARACTERS = 300
# The keywords whose schemas apply to the same value as their parent, and not to a part of it.
_IN_PLACE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
# The keywords that hold schemas by name. An old draft does not check those that came after it.
_BY_NAME = {"$defs", "definitions", "dependentSchemas"}
# jsonschema checks other formats only if some other package happens to be installed.
_FORMATS = ("date", "uuid", "ipv4", "ipv6")


def is_pydantic(schema: Any) -> bool:
    return isinstance(schema, type) and hasattr(schema, "model_json_schema")


def of_pydantic(model: Any, mode: str = "validation") -> dict[str, Any]:
    try:
        return model.model_json_schema(mode=mode)
    except (TypeError, RuntimeError) as error:  # The bases of Pydantic's errors for this.
        raise InputError(f"{model.__name__} has no JSON Schema: {error}") from None


def sendable(params: Mapping[str, Any]) -> Mapping[str, Any]:
    """The parameters, with a Pydantic model's JSON Schema in its place."""
    if is_pydantic(model := params.get("schema")):
        return {**params, "schema": of_pydantic(model)}
    return params


def require_valid(schema: dict[str, Any]) -> None:
    _validator(_encoded(schema))


def resolver_of(schema: dict[str, Any]) -> Any:
    """Finds what a "$ref" names within the schema. It never fetches an address."""
    from referencing import Registry

    return Registry().resolver_with_root(_specification(schema).create_resource(schema))


def within(resolver: Any, part: Any, schema: dict[str, Any]) -> Any:
    """The resolver for a part of the schema, which may have an "$id" of its own."""
    if not isinstance(part, dict):
        return resolver
    return resolver.in_subresource(_specification(schema).create_resource(part))


def fault(schema: dict[str, Any], value: Any) -> str | None:
    """Why the value does not fit, or None. It is not quoted, so that like faults read alike."""
    from jsonschema.exceptions import best_match

    if beyond := next(_beyond_limits(value, "$", 0), None):
        return beyond
    if (error := best_match(_validator(_encoded(schema)).iter_errors(value))) is None:
        return None
    rest = error.message.removeprefix(repr(error.instance))
    said = f"{error.json_path}{rest}" if rest != error.message else f"in {error.json_path}, {rest}"
    return said[:_SHOWN_CHARACTERS]


def bad_answer(why: str, text: str, tokens: tuple[int, int] | None = None) -> BatchwellError:
    text = failures.encodable(text)
    error = InputError(f"The answer {why}.{quoted(text)}")
    return failures.Fields(answer=text, tokens=tokens).put_on(error)


def quoted(answer: str | None) -> str:
    """How the message of an error that has an `answer` ends."""
    return "" if answer is None else f" It reads: {answer}"


def _beyond_limits(value: Any, path: str, depth: int) -> Iterator[str]:
    """JSON has no such limits, but a message and a table do."""
    if depth > _MAX_DEPTH:
        yield f"it is nested more than {_MAX_DEPTH} deep"
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _beyond_limits(item, f"{path}.{name}", depth + 1)
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from _beyond_limits(item, f"{path}[{at}]", depth + 1)
    elif isinstance(value, int) and not -(2**63) <= value < 2**63:
        yield f"{path} is an integer beyond 64 bits. Ask for such a number as a string"


def _encoded(schema: dict[str, Any]) -> str:
    try:
        return json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The schema is not JSON: {error}.") from None


@lru_cache(256)
def _validator(encoded: str) -> Any:
    try:
        import jsonschema  # A caller that sends no schema need not have it.
        import referencing
    except ModuleNotFoundError:
        raise ConfigError("A schema needs jsonschema: pip install jsonschema") from None

    schema = json.loads(encoded)
    if not isinstance(schema.get("$schema", ""), str):
        raise InputError('The schema is wrong: "$schema" is the address of a draft, as a text.')
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema)
        for target in _targets(schema):  # One may lie under a key that the draft does not know.
            kind.check_schema(target)
    except jsonschema.SchemaError as error:
        # Of a wrong "type", only the first cause says which types there are.
        said = (error.context[0] if error.context else error).message[:_SHOWN_CHARACTERS]
        raise InputError(f"The schema is wrong at {error.json_path}: {said}.") from None
    except RecursionError:
        raise InputError("The schema is nested too deeply.") from None
    if schema and schema.keys().isdisjoint(kind.VALIDATORS):
        raise InputError(
            f"The schema has none of JSON Schema's rules, only {', '.join(list(schema)[:20])}, so "
            "any answer would fit. Describe the answer, as in "
            '{"type": "object", "properties": {"team": {"type": "string"}}}.'
        )
    # With a registry of its own, it never fetches the address in a "$ref".
    checker = jsonschema.FormatChecker(_FORMATS)
    return kind(schema, registry=referencing.Registry(), format_checker=checker)


def _specification(schema: dict[str, Any]) -> Any:
    from referencing.jsonschema import DRAFT202012, specification_with

    return specification_with(schema.get("$schema", ""), default=DRAFT202012)


def _targets(schema: dict[str, Any]) -> Iterator[Any]:
    """What each "$ref" names. Raises for one that names nothing, or that goes round in a circle."""
    parts_of, seen = _specification(schema).subresources_of, set()
    left, inside = [(schema, resolver_of(schema))], dict[int, list[int]]()
    while left:
        node, resolver = left.pop()
        if not isinstance(node, dict) or id(node) in seen:
            continue
        seen.add(id(node))
        for key in node.keys() & _BY_NAME:
            if not isinstance(node[key], dict):
                raise InputError(f'The schema is wrong: "{key}" is an object of schemas by name.')
        same = [node[key] for key in _IN_PLACE if key in node]
        same = [each for some in same for each in (some if isinstance(some, list) else [some])]
        for key in node.keys() & {"$ref", "$dynamicRef"}:
            found = _look_up(resolver, node[key])
            yield found.contents
            left.append((found.contents, found.resolver))
            same.append(found.contents)
        inside[id(node)] = list(map(id, same))
        left += [(part, within(resolver, part, schema)) for part in parts_of(node)]
    try:
        TopologicalSorter(inside).prepare()
    except CycleError:
        raise InputError('The schema has a "$ref" that leads only back to itself.') from None


def _look_up(resolver: Any, reference: Any) -> Any:
    from referencing.exceptions import Unresolvable

    try:
        return resolver.lookup(reference)
    except (Unresolvable, ValueError, TypeError, AttributeError):
        raise InputError(
            f'The schema has "$ref": {json.dumps(reference)}, which names nothing in it. No file '
            'or address is fetched: put that part under "$defs", and name it as "#/$defs/NAME".'
        ) from None
