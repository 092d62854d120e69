"""OpenAI's /v1/chat/completions."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from batchwell.api.generation import (
    IGNORED,
    UNSUPPORTED,
    CompletionUsage,
    Envelope,
    FinishReason,
    GenerationRequest,
    Output,
    TokenLimit,
    refuse_unsupported,
)
from batchwell.api.refusals import FieldNames, wrong

_MESSAGES = Meta(min_length=1, examples=[[{"role": "user", "content": "Name a colour."}]])
_NEUTRAL_IN_A_MESSAGE: dict[str, list[Any]] = {
    "tool_calls": [[]],
    "tool_call_id": [],
    "function_call": [],
    "audio": [],
    "refusal": [""],
}
_ANY_OBJECT = {"type": "object"}


class ContentPart(msgspec.Struct):
    type: Annotated[str, Meta(description='Only "text" is supported.')]
    text: str | None = None


class ChatMessage(msgspec.Struct, forbid_unknown_fields=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[ContentPart] | None = None
    name: Annotated[str, Meta(pattern=r"^[\w .-]*$", max_length=64)] | None = None
    # An answer that is passed back has these.
    annotations: Annotated[Any, IGNORED] = None
    parsed: Annotated[Any, IGNORED] = None
    refusal: Annotated[str | None, UNSUPPORTED] = None
    audio: Annotated[Any, UNSUPPORTED] = None
    function_call: Annotated[Any, UNSUPPORTED] = None
    tool_calls: Annotated[list[Any] | None, UNSUPPORTED] = None
    tool_call_id: Annotated[str | None, UNSUPPORTED] = None

    def turn(self, place: str) -> dict[str, str]:
        refuse_unsupported(self, _NEUTRAL_IN_A_MESSAGE, f"{place}.")
        role = "system" if self.role == "developer" else self.role
        named = {"name": self.name} if self.name else {}
        return {"role": role, "content": self._text(f"{place}.content")} | named

    def _text(self, place: str) -> str:
        if self.content is None:
            raise wrong(place, "it must be a text, or a list of parts.")
        if isinstance(self.content, str):
            return self.content
        for at, part in enumerate(self.content):
            if part.type != "text":
                problem = f'only "text" is supported, and not {part.type!r}.'
                raise wrong(f"{place}[{at}].type", problem, code="unsupported_parameter")
            if part.text is None:
                raise wrong(f"{place}[{at}].text", "it must be a text.")
        return "\n".join(part.text or "" for part in self.content)


class JsonSchema(msgspec.Struct, forbid_unknown_fields=True):
    schema: dict[str, Any] | None = None
    name: Annotated[str | None, IGNORED] = None
    description: Annotated[str | None, IGNORED] = None
    strict: Annotated[bool | None, Meta(description="The schema is always enforced.")] = None


class ResponseFormat(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def params(self) -> dict[str, Any]:
        """They also clear those of the model's `options` that would not go with them."""
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise wrong("response_format.json_schema", 'give it with the type "json_schema" only.')
        if self.type == "text":
            return {"schema": None}
        schema = self.json_schema.schema if self.json_schema else None
        try:
            msgspec.msgpack.encode(schema)
        except (TypeError, ValueError, OverflowError, RecursionError):
            problem = "its schema has a number beyond 64 bits or half an emoji, or is too deep."
            raise wrong("response_format", problem) from None
        return {"schema": _ANY_OBJECT if schema is None else schema, "choices": None, "stop": []}


class AssistantMessage(msgspec.Struct):
    role: Literal["assistant"]
    content: str
    refusal: None = None


class ChatChoice(msgspec.Struct):
    index: int
    message: AssistantMessage
    finish_reason: FinishReason
    logprobs: None = None


class ChatCompletion(Envelope, kw_only=True):
    """For the OpenAPI document."""

    choices: list[ChatChoice]
    usage: CompletionUsage


class ChatRequest(GenerationRequest, kw_only=True):
    path: ClassVar = "/v1/chat/completions"
    field_names: ClassVar = FieldNames(
        "messages", "messages", None, {"schema": "response_format", "max_new_tokens": "max_tokens"}
    )
    id_prefix: ClassVar = "chatcmpl"
    whole_object: ClassVar = "chat.completion"
    chunk_object: ClassVar = "chat.completion.chunk"
    neutral: ClassVar = {
        **GenerationRequest.neutral,
        "logprobs": [False],
        "top_logprobs": [0],
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
        "audio": [],
        "reasoning_effort": ["none"],
        "verbosity": ["medium"],
        "web_search_options": [],
        "moderation": [],
    }

    messages: Annotated[list[ChatMessage], _MESSAGES]
    max_completion_tokens: TokenLimit = None
    response_format: ResponseFormat | None = None

    metadata: Annotated[dict[str, Any] | None, IGNORED] = None
    store: Annotated[bool | None, IGNORED] = None
    service_tier: Annotated[str | None, IGNORED] = None
    safety_identifier: Annotated[str | None, IGNORED] = None
    prompt_cache_key: Annotated[str | None, IGNORED] = None
    prompt_cache_options: Annotated[dict[str, Any] | None, IGNORED] = None
    prompt_cache_retention: Annotated[str | None, IGNORED] = None
    prediction: Annotated[dict[str, Any] | None, IGNORED] = None
    parallel_tool_calls: Annotated[bool | None, IGNORED] = None

    logprobs: Annotated[bool | None, UNSUPPORTED] = None
    top_logprobs: Annotated[int | None, UNSUPPORTED] = None
    tools: Annotated[list[Any] | None, UNSUPPORTED] = None
    tool_choice: Annotated[Any, UNSUPPORTED] = None
    functions: Annotated[list[Any] | None, UNSUPPORTED] = None
    function_call: Annotated[Any, UNSUPPORTED] = None
    modalities: Annotated[list[str] | None, UNSUPPORTED] = None
    audio: Annotated[Any, UNSUPPORTED] = None
    reasoning_effort: Annotated[str | None, UNSUPPORTED] = None
    verbosity: Annotated[str | None, UNSUPPORTED] = None
    web_search_options: Annotated[Any, UNSUPPORTED] = None
    moderation: Annotated[Any, UNSUPPORTED] = None

    def prompts(self) -> list[dict[str, Any]]:
        turns = [each.turn(f"messages[{at}]") for at, each in enumerate(self.messages)]
        return [{"messages": turns}]

    def own_params(self) -> dict[str, Any]:
        params = super().own_params()
        if limits := [each for each in (self.max_tokens, self.max_completion_tokens) if each]:
            params["max_new_tokens"] = min(limits)
        return (self.response_format.params() if self.response_format else {}) | params

    def choice(self, index: int, output: Output) -> ChatChoice:
        return ChatChoice(index, AssistantMessage("assistant", output.answer), output.finish_reason)

    def chunk_choices(
        self, index: int, text: str, reason: FinishReason | None, is_first: bool
    ) -> list[Any]:
        choice = {"index": index, "logprobs": None, "finish_reason": None}
        opening = choice | {"delta": {"role": "assistant", "content": "", "refusal": None}}
        piece = choice | {"delta": {} if reason else {"content": text}, "finish_reason": reason}
        return [opening, piece] if is_first else [piece]
