"""Constraints in GBNF, the grammar format of llama.cpp. For a schema, llama.cpp writes it."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from batchwell.errors import InputError
from batchwell.kinds.llm.remote import api, faults, response_format

# llama.cpp cannot parse a grammar with about 2,000 repetitions.
_MOST_REPEATS = 1000
_CLASSES = {"d": "0-9", "w": "A-Za-z0-9_", "s": " "}
_GRAMMAR = "generation_settings/grammar"
_NOT_JSON = "x"


def of_choices(choices: list[str]) -> str:
    """GBNF's strings have JSON's escapes but for two."""
    if any("\0" in choice for choice in choices):  # It would crash llama.cpp, for every caller.
        raise InputError("its engine cannot write a choice that has a NUL character.")
    short = {r"\b": r"\u0008", r"\f": r"\u000c"}
    quoted = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    return "root ::= " + re.sub(r"\\.", lambda found: short.get(found[0], found[0]), quoted)


async def of_schema(server: api.Api, schema: dict[str, Any]) -> str:
    """llama.cpp's own grammar for the schema, changed so that the JSON is on one line.

    As it comes, it lets a model spend 22 tokens on each gap, and as many after the last brace.
    """
    # If llama.cpp cannot parse the grammar that it made, it answers with no constraint. To find
    # out, we ask for one token, with a strong bias for one that cannot begin JSON.
    request = {"prompt": "JSON", "n_predict": 1, "temperature": 0, "logit_bias": [[_NOT_JSON, 999]]}
    request |= {"json_schema": response_format.each_schema(schema, _respelt)}
    reply = await server.post("/completion", request | {"response_fields": ["content", _GRAMMAR]})
    if reply["content"].strip() == _NOT_JSON:
        raise faults.RefusedError(
            r"llama.cpp cannot enforce this schema. Look for a pattern with an escape such as \b "
            r"or \S, or for a length or a count of thousands."
        )
    return re.sub(r"(?m)^space ::= .*", 'space ::= " "?', reply[_GRAMMAR])


def _respelt(node: dict[str, Any]) -> dict[str, Any]:
    """One schema in terms that llama.cpp can parse. The answer is validated by the original."""
    for limit in ("maxLength", "maxItems"):
        if isinstance(node.get(limit), int) and node[limit] > _MOST_REPEATS:
            del node[limit]
    if isinstance(node.get("pattern"), str):
        node["pattern"] = re.sub(r"\\.|\[(?:\\.|[^\]])*\]", _respelt_atom, node["pattern"])
    if "integer" in str(node.get("type")):
        _round_bounds(node)
    return node


def _round_bounds(node: dict[str, Any]) -> None:
    """llama.cpp drops a bound's fraction, and crashes for every caller if no integer is left."""

    def take(name: str, to_integer: Callable[[float], int]) -> list[int]:
        bound = node.pop(name, None)
        return [to_integer(bound)] if type(bound) in (int, float) else []

    lows = take("minimum", math.ceil) + take("exclusiveMinimum", lambda x: math.floor(x) + 1)
    highs = take("maximum", math.floor) + take("exclusiveMaximum", lambda x: math.ceil(x) - 1)
    low, high = max(lows, default=-math.inf), min(highs, default=math.inf)
    if low > high:
        raise InputError("The schema asks for an integer, and none lies between its bounds.")
    node |= {name: at for name, at in (("minimum", low), ("maximum", high)) if abs(at) < 2**63 - 1}


def _respelt_atom(atom: re.Match[str]) -> str:
    """llama.cpp copies a pattern's escapes into the grammar, where most of them are errors."""

    def in_class(escape: re.Match[str]) -> str:
        is_punctuation = escape[1].isascii() and not escape[1].isalnum()
        return rf"\x{ord(escape[1]):02x}" if is_punctuation else _CLASSES.get(escape[1], escape[0])

    inside = re.sub(r"\\(.)", in_class, atom[0])
    return inside if inside.startswith("[") or inside == atom[0] else f"[{inside}]"
