"""What a caller asks of a chat model, and the protocol of whatever runs that model."""

from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal, NamedTuple, Protocol

import msgspec
from msgspec import Meta

_Text = Annotated[str, Meta(min_length=1)]


class ChatParams(msgspec.Struct, frozen=True):
    system: str | None = None
    max_new_tokens: Annotated[int, Meta(ge=1, le=1_000_000)] = 512
    temperature: Annotated[float, Meta(ge=0, le=10)] = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1
    top_k: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
    seed: Annotated[int, Meta(ge=0, lt=2**32 - 1)] | None = None
    stop: _Text | Annotated[list[_Text], Meta(max_length=64)] = []
    choices: Annotated[list[_Text], Meta(min_length=1, max_length=10_000)] | None = None
    schema: dict[str, Any] | None = None
    details: bool = False

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class Message(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    role: Literal["system", "user", "assistant"]
    content: str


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

    def complete(
        self, messages: list[Message], asked: ChatParams, is_stream: bool
    ) -> AsyncGenerator[str | Finish, None]:
        """The answer's text in pieces, without its stop text, and last a `Finish`.

        Closing the generator stops the row. A message's content is only ever text: a special
        token in it must not act as one.
        """
