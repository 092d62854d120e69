"""`url =`: the model is on a server that someone else runs."""

import asyncio
import hashlib
import logging
import os
import re
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial
from typing import Any

from batchwell.config.settings import ModelSettings
from batchwell.data.failures import QuotaError
from batchwell.data.text_limit import TextLimit
from batchwell.errors import BatchwellError, InputError, ModelLoadError
from batchwell.kinds.kind import Kind
from batchwell.kinds.llm import special_tokens
from batchwell.kinds.llm.backend import (
    NO_TOKENIZER,
    RAW_EXAMPLE,
    Backend,
    ChatParams,
    Finish,
    Prompt,
)
from batchwell.kinds.llm.remote import api, faults, response_format
from batchwell.kinds.llm.remote.retries import Retries

logger = logging.getLogger("batchwell")

_SLOTS, _SPARE_SLOTS = 36, 4
_GREETING_S = 10.0
# A request gives up before the runtime would take its row for a hang, so that it can be retried.
_SHARE_OF_TIMEOUT = 0.8


def start(kind: Kind[Any], device: str) -> Backend:
    settings = kind.settings
    with ThreadPoolExecutor(1) as thread:  # This thread may have a running loop, as in a notebook.
        thread.submit(asyncio.run, _greet(settings)).result()
    kind.warms_up = False  # It would cost money, and would wait for a server that is away.
    return Remote(settings, settings.timeout_s * _SHARE_OF_TIMEOUT)


async def _greet(settings: ModelSettings) -> None:
    """Wrong settings fail the load. A server that is away does not, as rows will wait for it."""
    remote = Remote(settings, _GREETING_S)
    try:
        async with asyncio.timeout(_GREETING_S):
            await remote.probe()
    except (faults.MisconfiguredError, faults.RefusedError, faults.GarbledError) as error:
        raise ModelLoadError(f"Asking {settings.url} for {settings.source!r}: {error}") from None
    except (faults.FaultError, TimeoutError) as error:
        logger.warning("Warning: %s is not ready, so rows will wait. %s", settings.url, error)
    except QuotaError as error:  # Credit can be added while the worker runs.
        logger.warning("Warning: %s answers no row for now. %s", settings.url, error)
    finally:
        await remote.close()


class Remote:
    precision: str | None = None

    def __init__(self, settings: ModelSettings, timeout_s: float) -> None:
        url, self._model = str(settings.url).rstrip("/"), str(settings.source)
        self._api = api.Api(url, _key(settings.api_key_env), timeout_s)
        self._retries = Retries(self.probe, settings.timeout_s)
        self._limit_field = "max_tokens"
        # Some servers answer to any name, so the address is part of what names the model.
        address = hashlib.sha256(url.encode()).hexdigest()[:12]
        self.revision: str | None = f"{self._model}+url-{address}"
        self.slots = settings.max_batch_rows or _SLOTS
        # Whoever sets the rows in flight expects a job to use them all.
        self.spare_slots = 0 if settings.max_batch_rows else _SPARE_SLOTS

    def check(self, asked: ChatParams) -> None:
        """Only the server knows what it takes."""

    def text_limit(self, asked: ChatParams) -> TextLimit:
        raise InputError(NO_TOKENIZER)

    async def complete(
        self, prompt: Prompt, asked: ChatParams, is_stream: bool
    ) -> AsyncGenerator[str | Finish, None]:
        prompt = special_tokens.defused(prompt, special_tokens.COMMON)
        body = api.request(self._model, prompt, asked)
        if format := response_format.of(asked):
            body["response_format"] = format.field
        is_wrapped = bool(format and format.is_wrapped)
        # A wrapped answer cannot be passed on in pieces, so it comes as one.
        answer = self._retries.answer(
            partial(self._send, body), asked, is_stream and not is_wrapped
        )
        async with aclosing(answer) as pieces:
            async for piece in pieces:
                is_text = is_wrapped and isinstance(piece, str)
                yield response_format.unwrapped(str(piece), asked) if is_text else piece

    async def probe(self) -> None:
        try:
            await self._try({"messages": [{"role": "user", "content": "Say OK."}]})
        except (faults.RefusedError, faults.NotFoundError) as error:
            try:
                await self._try(RAW_EXAMPLE)  # A base model takes no messages.
            except BatchwellError:
                raise error from None

    async def _try(self, prompt: dict[str, Any]) -> None:
        try:
            async for _ in self._send({"model": self._model, **prompt, "max_tokens": 16}, False):
                pass
        except faults.RefusedError as error:
            if "max_tokens" not in str(error):  # A model that reasons may need more than 16.
                raise

    async def close(self) -> None:
        await self._api.close()

    async def _send(
        self, body: dict[str, Any], streams: bool
    ) -> AsyncGenerator[str | Finish, None]:
        """OpenAI's newer models want the limit under a name that many other servers ignore."""
        while True:
            path = api.path_of(body)
            field = self._limit_field if "messages" in body else "max_tokens"
            named = {field if key == "max_tokens" else key: value for key, value in body.items()}
            try:
                async with aclosing(self._api.complete(path, named, streams)) as pieces:
                    async for piece in pieces:
                        yield piece
                return
            except faults.RefusedError as error:
                is_renamed = "'max_completion_tokens' instead" in str(error)
                if not (is_renamed and field == "max_tokens" and "messages" in body):
                    raise
                self._limit_field = "max_completion_tokens"


def _key(variable: str | None) -> str | None:
    if variable is None:
        return None
    if not (key := os.environ.get(variable, "").strip()):
        raise ModelLoadError(
            f"Its api_key_env names {variable}, which is not set. Set it where the worker starts."
        )
    if not re.fullmatch(r"[!-~]+", key):
        raise ModelLoadError(f"The key in {variable} has a space, or a character beyond ASCII.")
    return key
