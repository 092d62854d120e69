"""kind = "chat": an instruct model answers each row, in this process or on a server."""

import pkgutil
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, ClassVar

from batchwell.data.text_limit import TextLimit
from batchwell.kinds.kind import Kind
from batchwell.kinds.llm import answers, rows
from batchwell.kinds.llm.backend import Backend, ChatParams, Finish, Prompt, Raw
from batchwell.kinds.llm.checks import Checks
from batchwell.system import progress

_OPENAI_CHAT = {"temperature": 1, "max_new_tokens": None}
_OPENAI_RAW = _OPENAI_CHAT | {"max_new_tokens": 16}


class Chat(Kind[ChatParams]):
    Params = ChatParams
    example: Any = "What is the capital of France?"
    warming: ClassVar = {"max_new_tokens": 2, "choices": None, "schema": None}

    def load(self, device: str) -> None:
        # By name, as a model on a server needs no torch here.
        form = "remote" if self.settings.url else "engines" if self.settings.engine else "local"
        start = pkgutil.resolve_name(f"batchwell.kinds.llm.{form}:start")
        self._backend: Backend = start(self, device)
        self.precision, self.revision = self._backend.precision, self._backend.revision
        self.slots, self.spare_slots = self._backend.slots, self._backend.spare_slots
        self._checks = Checks(self._backend)
        self.check_params()

    def check_params(self, **params: Any) -> None:
        self._checks.of_call(self.params(params))

    def text_limit(self, **params: Any) -> TextLimit:
        return self._backend.text_limit(self.params(params))

    async def predict_row(self, row: Any, **params: Any) -> Any:
        prompt, asked = await self._read(row, params)
        *_, last = [each async for each in self._answer(prompt, asked, is_stream=False)]
        return last if asked.details else last["answer"]

    async def stream_row(self, row: Any, **params: Any) -> AsyncGenerator[Any, None]:
        """Pieces of text, and with `details` a last piece that is the row's whole output."""
        prompt, asked = await self._read(row, params)
        async with aclosing(self._answer(prompt, asked, is_stream=True)) as pieces:
            async for piece in pieces:
                if isinstance(piece, str) or asked.details:
                    yield piece

    async def _read(self, row: Any, params: dict[str, Any]) -> tuple[Prompt, ChatParams]:
        """A row's own parameters overrule the call's, and those the model's `options`."""
        prompt, own = rows.read(row)
        given = self._defaults | params
        if given.get("as_openai"):
            defaults = _OPENAI_RAW if isinstance(prompt, Raw) else _OPENAI_CHAT
            asked = self.params(defaults | given | own | {"details": True})
        else:  # A table has nulls for the parameters that only its other rows name.
            asked = self.params(given | {k: v for k, v in own.items() if v is not None})
        if own:
            await self._checks.of_row(asked)
        return rows.with_system(prompt, asked.system), asked

    async def _answer(
        self, prompt: Prompt, asked: ChatParams, is_stream: bool
    ) -> AsyncGenerator[Any, None]:
        texts: list[str] = []
        async with aclosing(self._backend.complete(prompt, asked, is_stream)) as made:
            async for piece in made:
                progress.report()
                if isinstance(piece, Finish):
                    yield {"answer": answers.of("".join(texts), piece, asked)} | piece._asdict()
                elif piece:
                    texts.append(piece)
                    yield piece
