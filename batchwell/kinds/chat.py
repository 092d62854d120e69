"""kind = "chat": an instruct model answers each row, in this process or on a server."""

import pkgutil
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, ClassVar

import msgspec

from batchwell.data import answer_schemas
from batchwell.errors import InputError
from batchwell.kinds.kind import Kind
from batchwell.kinds.llm import answers
from batchwell.kinds.llm.backend import Backend, ChatParams, Finish, Message
from batchwell.system import progress


class Chat(Kind[ChatParams]):
    Params = ChatParams
    example = "What is the capital of France?"
    warming: ClassVar = {"max_new_tokens": 2, "choices": None, "schema": None}

    def load(self, device: str) -> None:
        # By name, as a model on a server needs no torch here.
        form = "remote" if self.settings.url else "engines" if self.settings.engine else "local"
        start = pkgutil.resolve_name(f"batchwell.kinds.llm.{form}:start")
        self._backend: Backend = start(self, device)
        self.precision, self.revision = self._backend.precision, self._backend.revision
        self.slots, self.spare_slots = self._backend.slots, self._backend.spare_slots
        self.check_params()

    def check_params(self, **params: Any) -> None:
        asked = self.params(params)
        if asked.choices and asked.schema is not None:
            raise InputError("give choices or a schema, and not both.")
        if asked.stops and (asked.choices or asked.schema is not None):
            raise InputError("stop does not go with choices or a schema, which end the answer.")
        if asked.schema is not None:
            answer_schemas.require_valid(asked.schema)
        self._backend.check(asked)

    async def predict_row(self, row: Any, **params: Any) -> Any:
        asked = self.params(params)
        *_, last = [each async for each in self._answer(row, asked, is_stream=False)]
        return last if asked.details else last["answer"]

    async def stream_row(self, row: Any, **params: Any) -> AsyncGenerator[Any, None]:
        """Pieces of text, and with `details` a last piece that is the row's whole output."""
        asked = self.params(params)
        async with aclosing(self._answer(row, asked, is_stream=True)) as pieces:
            async for piece in pieces:
                if isinstance(piece, str) or asked.details:
                    yield piece

    async def _answer(
        self, row: Any, asked: ChatParams, is_stream: bool
    ) -> AsyncGenerator[Any, None]:
        texts: list[str] = []
        async with aclosing(
            self._backend.complete(_messages(row, asked), asked, is_stream)
        ) as made:
            async for piece in made:
                progress.report()
                if isinstance(piece, Finish):
                    yield {
                        "answer": answers.checked("".join(texts), piece, asked)
                    } | piece._asdict()
                elif piece:
                    texts.append(piece)
                    yield piece


def _messages(row: Any, asked: ChatParams) -> list[Message]:
    """A row's own system message takes the place of the parameter's."""
    try:
        found = (
            [Message("user", row)] if isinstance(row, str) else msgspec.convert(row, list[Message])
        )
    except msgspec.ValidationError as error:
        raise InputError(
            f"A row is a text, or a list of messages that each have a role and a content: {error}."
        ) from None
    if not found:
        raise InputError("The list of messages is empty.")
    has_system = asked.system is None or found[0].role == "system"
    return found if has_system else [Message("system", asked.system or ""), *found]
