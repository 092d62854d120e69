"""Checks a model's finished answer against the `choices` or the `schema` that was asked for."""

from typing import Any

import msgspec

from batchwell.data import answer_schemas
from batchwell.data.answer_schemas import bad_answer
from batchwell.kinds.llm.backend import ChatParams, Finish


def checked(text: str, finish: Finish, asked: ChatParams) -> Any:
    """The text, or with a schema its value. An engine's constraint is not taken on trust."""
    if not (asked.choices or asked.schema is not None):
        return text
    if finish.finish_reason == "length":  # Even if it is valid so far: "12" may have been "123".
        if (finish.completion_tokens or asked.max_new_tokens) < asked.max_new_tokens:
            raise bad_answer("was cut off by the end of the model's context", text)
        raise bad_answer(f"was cut off, with max_new_tokens = {asked.max_new_tokens}", text)
    if asked.choices:
        if text not in asked.choices:
            raise bad_answer("is not one of the choices", text)
        return text
    try:
        value = msgspec.json.decode(text)
    except msgspec.DecodeError:
        raise bad_answer("is not JSON", text) from None
    if fault := answer_schemas.fault(asked.schema or {}, value):
        raise bad_answer(f"does not fit the schema: {fault}", text)
    return value
