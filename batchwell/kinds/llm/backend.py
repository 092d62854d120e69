"""What a caller asks of a chat model, and the protocol of whatever runs that model."""

from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal, NamedTuple, Protocol

import msgspec
from msgspec import Meta

from batchwell.data.text_limit import TextLimit

KEPT_CONSTRAINTS = 256
"""How many stay compiled. Each row in flight may have its own."""

_Text = Annotated[str, Meta(min_length=1)]


class ChatParams(msgspec.Struct, frozen=True):
    system: str | None = None
    max_new_tokens: Annotated[int, Meta(ge=1, le=1_000_000)] | None = 512
    """With None, only the context limits the answer."""
    temperature: Annotated[float, Meta(ge=0, le=10)] = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1
    top_k: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
    seed: Annotated[int, Meta(ge=0, lt=2**32 - 1)] | None = None
    stop: _Text | Annotated[list[_Text], Meta(max_length=64)] = []
    choices: Annotated[list[_Text], Meta(min_length=1, max_length=10_000)] | None = None
    schema: dict[str, Any] | None = None
    details: bool = False
    as_openai: bool = False
    """OpenAI's defaults, and its answers: always a text with `details`, even if it is cut off."""

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def constraint(self) -> str | None:
        """The name of the parameter that constrains the answer."""
        return "choices" if self.choices else None if self.schema is None else "schema"


class Message(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    role: Literal["system", "user", "assistant"]
    content: str
    name: Annotated[str, Meta(pattern=r"^[\w .-]*$", max_length=64)] | None = None
    """It cannot spell a special token."""


class Raw(NamedTuple):
    """A prompt that the model continues as it is, with its special tokens and no chat template."""

    text_or_ids: str | list[int]


Prompt = list[Message] | Raw
RAW_EXAMPLE = {"prompt": "The capital of France is"}
NO_TOKENIZER = "its tokenizer is on its server. Split the texts first, or use no url or engine."
NO_TEMPLATE = (
    "The model has no chat template, so it cannot answer a message. Use its instruct version, or "
    'have it continue a text: with /v1/completions, or with a row such as {"prompt": "Once"}.'
)


class Finish(NamedTuple):
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int | None
    """None if a server does not say."""
    completion_tokens: int | None


class Backend(Protocol):
    precision: str | None
    revision: str | None
    slots: int
    """The most rows in flight: the model's `max_batch_rows`, or else the backend's own default."""
    spare_slots: int
    """Those of the slots that jobs leave free, so that a live caller need not wait for one."""

    def check(self, asked: ChatParams) -> None:
        """Raise `InputError` for parameters that no row could run with."""

    def text_limit(self, asked: ChatParams) -> TextLimit:
        """For a user's message, which leaves room for the answer. It may raise `InputError`."""

    def complete(
        self, prompt: Prompt, asked: ChatParams, is_stream: bool
    ) -> AsyncGenerator[str | Finish, None]:
        """The answer's text in pieces, without its stop text, and last a `Finish`.

        Closing the generator stops the row. A message's content is only ever text: a special
        token in it must not act as one.
        """
