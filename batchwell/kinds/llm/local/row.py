"""A row in the engine: its tokens so far, their text, and whether its answer has ended."""

import asyncio
from typing import Any

from llguidance import LLMatcher

from batchwell.data import failures
from batchwell.errors import InputError
from batchwell.kinds.llm.backend import ChatParams, Finish
from batchwell.kinds.llm.local import constraints
from batchwell.kinds.llm.local.vocabulary import Vocabulary
from batchwell.kinds.llm.text import Text

Piece = str | Finish | Exception


class Row:
    """It is made on the event loop, which then only reads `pieces`. The engine has the rest."""

    def __init__(
        self,
        prompt: list[int],
        asked: ChatParams,
        vocabulary: Vocabulary,
        matcher: LLMatcher | None,
        *,
        room: int,
        is_raw: bool,
        is_live: bool,
        is_stream: bool,
    ) -> None:
        self.id = str(id(self))
        self.prompt, self.asked, self.matcher = prompt, asked, matcher
        self.is_live, self.is_stream = is_live, is_stream
        self.loop, self.pieces = asyncio.get_running_loop(), asyncio.Queue[Piece]()
        self.answer: list[int] = []
        self.end: Finish | Exception | None = None
        self.generator: Any = None
        """The sampler's source of random numbers for this row."""
        self.is_suspect = False
        """Whether its logits have once not been finite, which another row may have caused."""
        self._vocabulary, self._limit = vocabulary, min(asked.max_new_tokens or room, room)
        self._text = Text(asked.stops)
        # The space between a raw prompt and its next word is a part of the answer.
        self._drops_space = vocabulary.drops_first_space and matcher is None and not is_raw

    def advance(self, token: int) -> list[int]:
        """Take the sampled token. Returns those that the constraint then leaves no choice about."""
        forced: list[int] = []
        is_over = token in self._vocabulary.ends
        if matcher := self.matcher:
            if matcher.consume_token(token) and not is_over:
                forced = matcher.compute_ff_tokens()[: self._limit - len(self.answer) - 1]
                matcher.consume_tokens(forced)
            if matcher.is_error():
                why = constraints.reason(matcher)
                error = InputError(f"The answer could not be kept to its constraint: {why}")
                self.end = failures.blaming(str(self.asked.constraint), error)
                return []
        self.answer += token, *forced
        if not is_over:
            self._write(b"".join(map(self._vocabulary.bytes_of, (token, *forced))))
            is_over = self._text.is_stopped or bool(matcher and matcher.is_stopped())
        if is_over or len(self.answer) >= self._limit:
            self._text.flush()
            self.end = Finish("stop" if is_over else "length", len(self.prompt), len(self.answer))
        return forced

    def take_text(self) -> str:
        return self._text.take()

    def _write(self, new: bytes) -> None:
        if self._drops_space and new:
            new, self._drops_space = new.removeprefix(b" "), False
        self._text.add(new)
