"""Compiles `choices` or a `schema` into a matcher, which says what tokens may come next."""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from batchwell.errors import InputError
from batchwell.kinds.llm.backend import KEPT_CONSTRAINTS, ChatParams

# Whitespace is fixed, as a small model may add it without end. Models expect these two spaces.
_JSON: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,  # The finished answer is validated against the schema as it was given.
}
_LIMITS = LLParserLimits(initial_lexer_fuel=10_000_000, verbose_errors=False)
_COMBINING = {"allOf", "anyOf", "oneOf", "$ref"}
_OPENING = {"additionalProperties", "patternProperties", "minProperties", "unevaluatedProperties"}


class Constraints:
    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._compile = lru_cache(KEPT_CONSTRAINTS)(self._matcher)

    def compiled(self, asked: ChatParams) -> LLMatcher | None:
        """It is shared, so each row takes a copy."""
        if asked.choices:
            return self._compile(tuple(asked.choices))
        return None if asked.schema is None else self._compile(json.dumps(asked.schema))

    def _matcher(self, constraint: tuple[str, ...] | str) -> LLMatcher:
        if isinstance(constraint, tuple):
            for choice in constraint:
                if any(map(self._tokenizer.is_special_token, self._tokenizer.tokenize_str(choice))):
                    raise InputError(
                        f"The choice {choice!r} has one of the model's special tokens."
                    )
            quoted = (json.dumps(each, ensure_ascii=False) for each in constraint)
            texts = " | ".join(quoted).replace("\x7f", r"\u007f")
            what, grammar = "choices", f"start: CHOICE\nCHOICE: {texts}"
        else:
            schema = constraint
            # Old drafts give these keywords other types. llguidance then says what it cannot take.
            with suppress(TypeError, AttributeError):
                schema = json.dumps(_closed(json.loads(constraint)))
            try:
                what, grammar = "schema", LLMatcher.grammar_from_json_schema(schema, None, _JSON)
            except ValueError as error:
                raise InputError(f"The schema cannot be enforced: {error}") from None
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # Some faults show only now, and the copies inherit this work.
        if matcher.is_error():
            raise InputError(f"The {what} cannot be enforced: {reason(matcher)}")
        return matcher


def reason(matcher: LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0][:300]


def _closed(schema: Any) -> Any:
    """JSON Schema allows fields that it does not name, and a model may invent them without end.

    A schema that builds an object from several parts is left open, as each part names only some.
    """
    parts = [schema]
    for part in parts:
        if "allOf" in part or (
            part.keys() & _COMBINING and part.keys() & {"properties", "required"}
        ):
            return schema
        inner = [part.get("items"), part.get("additionalProperties")]
        for key in ("anyOf", "oneOf", "prefixItems"):
            inner += part.get(key, [])
        for key in ("properties", "$defs", "definitions"):
            inner += part.get(key, {}).values()
        parts += [each for each in inner if isinstance(each, dict)]
    for part in parts:
        named = part.get("properties", {}).keys()
        if named and named >= set(part.get("required", ())) and not part.keys() & _OPENING:
            part["additionalProperties"] = False
    return schema
