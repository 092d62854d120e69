"""Checks a model's finished answer against the `choices` or the `schema` that was asked for."""

from typing import Any

import msgspec

from batchwell.data import answer_schemas, failures
from batchwell.errors import BatchwellError
from batchwell.kinds.llm.backend import ChatParams, Finish


def of(text: str, finish: Finish, asked: ChatParams) -> Any:
    """The text, or with a schema its value. OpenAI's callers get the text, even if cut off."""
    if not asked.constraint or (asked.as_openai and finish.finish_reason == "length"):
        return text
    value = _checked(text, finish, asked)
    return text if asked.as_openai else value


def _checked(text: str, finish: Finish, asked: ChatParams) -> Any:
    """An engine's constraint is not taken on trust."""

    def unfit(why: str) -> BatchwellError:
        tokens = finish.prompt_tokens or 0, finish.completion_tokens or 0
        return failures.blaming(str(asked.constraint), answer_schemas.bad_answer(why, text, tokens))

    if finish.finish_reason == "length":  # Even if it is valid so far: "12" may have been "123".
        most = asked.max_new_tokens
        if most is None or (finish.completion_tokens or most) < most:
            raise unfit("was cut off by the end of the model's context. Shorten the prompt")
        advice = "" if asked.choices else ', or bound the schema with "maxLength" and "maxItems"'
        raise unfit(f"was cut off, with max_new_tokens = {most}. Raise that parameter{advice}")
    if asked.choices:
        if text not in asked.choices:
            raise unfit("is not one of the choices")
        return text
    try:
        value = msgspec.json.decode(text)
    except msgspec.DecodeError:
        raise unfit("is not JSON") from None
    if fault := answer_schemas.fault(asked.schema or {}, value):
        raise unfit(f"does not fit the schema: {fault}")
    return value
