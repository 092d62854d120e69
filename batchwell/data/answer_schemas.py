"""The JSON Schema of a language model's answer, and the error for an answer that is unfit."""

import json
from functools import lru_cache
from typing import Any

from batchwell.errors import InputError


def require_valid(schema: dict[str, Any]) -> None:
    _validator(json.dumps(schema))


def fault(schema: dict[str, Any], value: Any) -> str | None:
    """Why the value does not fit, or None."""
    error = next(_validator(json.dumps(schema)).iter_errors(value), None)
    return None if error is None else f"{error.json_path} breaks {error.validator!r}"


def bad_answer(why: str, text: str) -> InputError:
    return InputError(f"The answer {why}. It reads: {text}")


@lru_cache(64)
def _validator(encoded: str) -> Any:
    import jsonschema  # A caller that sends no schema need not have it.
    import referencing

    schema = json.loads(encoded)
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise InputError(f"The schema is wrong at {error.json_path}: {error.message}.") from None
    # With a registry of its own, it never fetches the address in a "$ref".
    return kind(schema, registry=referencing.Registry())
