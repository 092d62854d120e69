"""The forms of a chat model's row, each read as a prompt and the row's own parameters."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from batchwell.data import failures
from batchwell.errors import InputError
from batchwell.kinds.llm.backend import Message, Prompt, Raw

_FORMS = (
    "A row is a text, a list of messages that each have a role and a content, or a dict with "
    '"messages" or "prompt", and perhaps "params"'
)
# These decide the form of the outputs, which all rows of a call must share.
_OF_THE_CALL = ("details", "as_openai")
_Ids = Annotated[list[Annotated[int, Meta(ge=0, lt=2**31)]], Meta(min_length=1)]


class _Described(msgspec.Struct, forbid_unknown_fields=True):
    messages: list[Message] | None = None
    prompt: str | _Ids | None = None
    params: dict[str, Any] | None = None


def read(row: Any) -> tuple[Prompt, dict[str, Any]]:
    if isinstance(row, str):
        return [Message("user", row)], {}
    try:
        found = msgspec.convert(row, list[Message] | _Described)
    except msgspec.ValidationError as error:
        raise InputError(f"{_FORMS}: {error}.") from None
    found = _Described(found) if isinstance(found, list) else found
    if (found.messages is None) == (found.prompt is None):
        raise InputError(f"{_FORMS}.")
    if found.messages == []:
        raise InputError("The list of messages is empty.")
    if found.prompt == "":  # Backends differ in what they make of one.
        raise InputError("The prompt is empty.")
    params = found.params or {}
    for name in params.keys() & _OF_THE_CALL:
        raise failures.blaming(name, InputError(f"{name} is for a whole call, and not a row."))
    return found.messages or Raw(found.prompt or ""), params


def with_system(prompt: Prompt, system: str | None) -> Prompt:
    """A row's own system message takes the place of the parameter's."""
    if system is None or isinstance(prompt, Raw) or prompt[0].role == "system":
        return prompt
    return [Message("system", system), *prompt]
