"""Joins the event loop, where rows arrive and wait, to the engine's thread."""

import asyncio
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from batchwell.data import failures
from batchwell.data.text_limit import TextLimit
from batchwell.errors import InputError
from batchwell.kinds.hf import pretrained
from batchwell.kinds.kind import Kind
from batchwell.kinds.llm.backend import RAW_EXAMPLE, Backend, ChatParams, Finish, Prompt, Raw
from batchwell.kinds.llm.local import loading
from batchwell.kinds.llm.local.batching import Batcher
from batchwell.kinds.llm.local.constraints import Constraints
from batchwell.kinds.llm.local.engine import Engine
from batchwell.kinds.llm.local.row import Row
from batchwell.kinds.llm.local.template import Template
from batchwell.kinds.llm.local.vocabulary import Vocabulary
from batchwell.system import allotment

# A longer prompt would hold the event loop for more than a few milliseconds.
_INLINE_CHARACTERS = 8192


def start(kind: Kind[Any], device: str) -> Backend:
    (folder,) = kind.fetch()
    # OpenMP keeps a pool for each thread that has run torch, and its workers stop spinning once
    # the pools outnumber the cores. So the model is loaded on a thread that then ends.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(Local, kind, folder, torch.device(device)).result()


class Local:
    def __init__(self, kind: Kind[Any], folder: Path, device: torch.device) -> None:
        settings = kind.settings
        exact = pretrained.model("AutoModelForCausalLM", folder, settings)
        self._tokenizer = tokenizer = pretrained.Tokenizer(folder, settings, exact)
        tokenizer.stop_truncating()
        self._vocabulary = Vocabulary(tokenizer.wrapper, exact)
        self._template = Template(tokenizer.wrapper, self._vocabulary.ends)
        if not tokenizer.wrapper.chat_template:
            kind.example = RAW_EXAMPLE
        self._constraints = Constraints(self._vocabulary.guidance)
        wanted = loading.wanted_precision(folder, settings, device)
        kind.choice, model = loading.tuned(exact, tokenizer, wanted, device)
        del exact
        sizes = loading.sizes(model, settings)
        batcher = Batcher(model, sizes)
        self._context = batcher.context
        self._engine = Engine(batcher, kind.choice.precision)
        self.precision: str | None = kind.choice.precision
        self.revision = kind.revision
        self.slots, self.spare_slots = sizes.rows, min(sizes.rows // 4, 4)

    def check(self, asked: ChatParams) -> None:
        self._constraints.compiled(asked)

    def text_limit(self, asked: ChatParams) -> TextLimit:
        room = self._context - (asked.max_new_tokens or self._context // 2)
        before, after = self._template.around(asked.system)
        return self._tokenizer.text_limit(room, before, after, add_special=False)

    async def complete(
        self, prompt: Prompt, asked: ChatParams, is_stream: bool
    ) -> AsyncGenerator[str | Finish, None]:
        if self._template.size(prompt, self._context) > _INLINE_CHARACTERS:
            tokens = await asyncio.to_thread(self._template.encode, prompt)
        else:
            tokens = self._template.encode(prompt)
        if len(tokens) >= self._context:
            counts = f"{len(tokens):,} tokens, and the model's context holds {self._context:,}"
            raise failures.too_long(InputError(f"The prompt has {counts} with the answer."))
        if not tokens or max(tokens) >= self._vocabulary.size:
            raise InputError("The prompt has no tokens, or one that the model has no weights for.")
        compiled, allotted = self._constraints.compiled(asked), allotment.current.get()
        row = Row(
            tokens,
            asked,
            self._vocabulary,
            compiled and compiled.deep_copy(),
            room=self._context - len(tokens),
            is_raw=isinstance(prompt, Raw),
            is_live=allotted.is_live,
            is_stream=is_stream,
        )
        self._engine.add(row, allotted.threads)
        try:
            while isinstance(piece := await row.pieces.get(), str):
                yield piece
        finally:
            self._engine.drop(row)
        if isinstance(piece, Exception):
            raise piece
        yield piece
