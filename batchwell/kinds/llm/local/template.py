"""Turns messages into tokens with the model's chat template. Their content is only ever text."""

import json
import re
import secrets
from collections.abc import Collection
from functools import cached_property
from typing import Any

import jinja2
import msgspec
from tokenizers import AddedToken, Tokenizer

from batchwell.data import failures
from batchwell.data.text_limit import MARK
from batchwell.errors import InputError
from batchwell.kinds.llm.backend import NO_TEMPLATE, Message, Prompt, Raw
from batchwell.kinds.llm.special_tokens import is_control

# Real text has 3 to 5 characters a token. A row beyond this is refused without being tokenized.
_MOST_CHARACTERS_A_TOKEN = 32


class Template:
    def __init__(self, tokenizer: Any, ends: Collection[int]) -> None:
        self._wrapper, self._rust = tokenizer, tokenizer.backend_tokenizer
        self._added: dict[int, AddedToken] = tokenizer.added_tokens_decoder
        source = tokenizer.get_chat_template() if tokenizer.chat_template else ""
        self._controls = {
            id
            for id, token in self._added.items()
            if id in ends or is_control(token.content, token.special, source)
        }
        self._ids = {self._added[id].content: id for id in self._controls}
        spellings = map(re.escape, sorted(self._ids, key=len, reverse=True))
        self._spelt = re.compile("|".join(spellings) or "(?!)")
        self._secret = secrets.token_hex(16)

    def size(self, prompt: Prompt, context: int) -> int:
        """About how many characters the prompt has. It raises if they clearly cannot fit."""
        texts = [prompt.text_or_ids] if isinstance(prompt, Raw) else [m.content for m in prompt]
        characters = sum(len(text) for text in texts if isinstance(text, str))
        if characters > context * _MOST_CHARACTERS_A_TOKEN or len(texts) > context:
            parts = f" in {len(texts):,} message{'s' * (len(texts) > 1)}"
            error = InputError(
                f"The prompt has {characters:,} characters{parts * isinstance(prompt, list)}, and "
                f"the model's context holds {context:,} tokens."
            )
            raise failures.too_long(error)
        return characters + _MOST_CHARACTERS_A_TOKEN * len(texts)

    def encode(self, prompt: Prompt) -> list[int]:
        if not isinstance(prompt, Raw):
            return self._encode_messages(prompt)
        if isinstance(given := prompt.text_or_ids, list):
            return given
        return self._rust.encode_batch_fast([given])[0].ids

    def around(self, system: str | None) -> tuple[str, str]:
        """What stands before a user's one message, and after it."""
        if not self._wrapper.chat_template:
            raise InputError(NO_TEMPLATE)
        turns = [Message("system", system)] if system is not None else []
        turns.append(Message("user", MARK))
        before, _, after = self._render(turns, [each.content for each in turns]).rpartition(MARK)
        return before, after

    def _encode_messages(self, messages: list[Message]) -> list[int]:
        if not self._wrapper.chat_template:
            raise InputError(NO_TEMPLATE)
        contents = [message.content for message in messages]
        if any(map(self._has_control, contents)):
            return self._encode_escaped(messages, contents)
        return _ids(self._rust, self._render(messages, contents))

    def _has_control(self, content: str) -> bool:
        """A tokenizer may find a token only after a space, or in another spelling of it."""
        is_spelt = bool(self._spelt.search(content))
        return is_spelt or not self._controls.isdisjoint(_ids(self._rust, content))

    def _render(self, messages: list[Message], contents: list[str]) -> str:
        turns = [
            msgspec.to_builtins(message) | {"content": content}
            for message, content in zip(messages, contents, strict=True)
        ]
        try:
            return self._wrapper.apply_chat_template(
                turns, add_generation_prompt=True, tokenize=False
            )
        except jinja2.TemplateError as error:
            raise InputError(f"The model's chat template refuses these messages: {error}") from None

    def _encode_escaped(self, messages: list[Message], contents: list[str]) -> list[int]:
        """The content's control tokens are hidden while the template's own get secret names."""
        hidden = [
            self._spelt.sub(lambda found: f"({self._secret}:{self._ids[found[0]]})", content)
            for content in contents
        ]
        text = self._render(messages, hidden)
        text = self._spelt.sub(lambda found: self._name(self._ids[found[0]]), text)
        text = re.sub(
            rf"\({self._secret}:(\d+)\)", lambda found: self._added[int(found[1])].content, text
        )
        renamed, original = self._renamed
        return [each for id in _ids(renamed, text) for each in original.get(id, [id])]

    def _name(self, id: int) -> str:
        return f"[{self._secret}:{id}]"

    @cached_property
    def _renamed(self) -> tuple[Tokenizer, dict[int, list[int]]]:
        """A tokenizer that knows control tokens only by secret names, and what its ids mean."""
        described = json.loads(self._rust.to_str()) | {"added_tokens": []}
        renamed: Any = Tokenizer.from_str(json.dumps(described))
        original = {}
        for id, token in self._added.items():
            is_control = id in self._controls
            name = self._name(id) if is_control else token.content
            is_unknown = id == self._wrapper.unk_token_id
            if is_control and not is_unknown and renamed.token_to_id(token.content) == id:
                # The vocabulary proper has it too, and may reach it by merges.
                original[id] = [
                    piece.id for each in token.content for piece in renamed.model.tokenize(each)
                ]
            flags = {key: getattr(token, key) for key in ("lstrip", "rstrip")}
            # Normalized, a name might be found only after a space, and else be left in the prompt.
            is_normalized = token.normalized and not is_control
            renamed.add_tokens([AddedToken(name, normalized=is_normalized, **flags)])
            original[renamed.token_to_id(name)] = [id]
        return renamed, original


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """The batch form lets other threads run meanwhile."""
    return tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
