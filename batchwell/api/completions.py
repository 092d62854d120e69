"""OpenAI's /v1/completions: the model continues a text, with no chat template."""

from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from batchwell.api.endpoint import texts_or_ids
from batchwell.api.generation import (
    UNSUPPORTED,
    CompletionUsage,
    Envelope,
    FinishReason,
    GenerationRequest,
    Output,
)
from batchwell.api.refusals import FieldNames

_PROMPT = Meta(
    description="A text, texts, the model's own token ids, or lists of those ids.",
    examples=["The capital of France is"],
)
_Id = Annotated[int, Meta(ge=0, lt=2**31)]
_Ids = Annotated[list[_Id], Meta(min_length=1)]


class TextChoice(msgspec.Struct):
    index: int
    text: str
    finish_reason: FinishReason | None
    logprobs: None = None


class Completion(Envelope, kw_only=True):
    """For the OpenAPI document."""

    choices: list[TextChoice]
    usage: CompletionUsage


class CompletionRequest(GenerationRequest, kw_only=True):
    path: ClassVar = "/v1/completions"
    field_names: ClassVar = FieldNames("prompt", "prompt", None, {"max_new_tokens": "max_tokens"})
    id_prefix: ClassVar = "cmpl"
    whole_object: ClassVar = "text_completion"
    chunk_object: ClassVar = "text_completion"
    neutral: ClassVar = {
        **GenerationRequest.neutral,
        "best_of": [1],
        "echo": [False],
        "logprobs": [],
        "suffix": [""],
    }

    prompt: Annotated[str | Annotated[list[str | _Id | _Ids], Meta(min_length=1)], _PROMPT]
    best_of: Annotated[int | None, UNSUPPORTED] = None
    echo: Annotated[bool | None, UNSUPPORTED] = None
    logprobs: Annotated[int | None, UNSUPPORTED] = None
    suffix: Annotated[str | None, UNSUPPORTED] = None

    def prompts(self) -> list[dict[str, Any]]:
        return [{"prompt": each} for each in texts_or_ids(self.prompt, "prompt")]

    def choice(self, index: int, output: Output) -> TextChoice:
        return TextChoice(index, output.answer, output.finish_reason)

    def chunk_choices(
        self, index: int, text: str, reason: FinishReason | None, is_first: bool
    ) -> list[Any]:
        return [TextChoice(index, text, reason)]
