"""`engine =`: the predictor starts a server on its device, and is that server's only client."""

import asyncio
import hashlib
import http.client
import json
import os
import secrets
import tempfile
import weakref
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from functools import partial
from pathlib import Path
from typing import Any

from batchwell.data import failures
from batchwell.data.text_limit import TextLimit
from batchwell.errors import InputError, ModelLoadError, PredictorError
from batchwell.kinds.kind import Kind
from batchwell.kinds.llm import special_tokens
from batchwell.kinds.llm.backend import (
    NO_TEMPLATE,
    NO_TOKENIZER,
    RAW_EXAMPLE,
    Backend,
    ChatParams,
    Finish,
    Prompt,
    Raw,
)
from batchwell.kinds.llm.engines import process
from batchwell.kinds.llm.engines.engine import MODEL, Engine
from batchwell.kinds.llm.engines.llama_cpp import LlamaCpp
from batchwell.kinds.llm.engines.torch_engines import Sglang, Vllm
from batchwell.kinds.llm.remote import api, faults
from batchwell.kinds.llm.remote.retries import Retries
from batchwell.system import stages
from batchwell.system.ports import LOOPBACK, free_port

_ENGINES: dict[str, type[Engine]] = {"llama.cpp": LlamaCpp, "vllm": Vllm, "sglang": Sglang}
_GET_S = 30.0
_EXIT_S = 5.0


def start(kind: Kind[Any], device: str) -> Backend:
    name, extra = str(kind.settings.engine), kind.settings.engine_args
    _refuse_reserved(extra, _ENGINES[name].reserved)
    program = process.find(_ENGINES[name].program, _ENGINES[name].install)
    (path,) = kind.fetch()
    engine = _ENGINES[name](kind.settings, path.absolute(), device)
    if not engine.has_template:
        kind.example = RAW_EXAMPLE
    stages.announce(f"starting {name}")
    port, key = free_port(), secrets.token_hex(24)
    with tempfile.TemporaryDirectory(prefix="batchwell-") as private:
        arguments, variables = engine.launch(key, Path(private))
        command = [program, *arguments, *extra, "--host", LOOPBACK, "--port", str(port)]
        server = process.EngineProcess(name, command, _environment(device) | variables, key)
        server.wait_until(partial(_is_ready, engine, port, key))
    digest = "-" + hashlib.sha256(json.dumps(extra).encode()).hexdigest()[:12] if extra else ""
    client = api.Api(f"http://{LOOPBACK}:{port}", key, timeout_s=None, use_proxy=False)
    return Served(engine, server, client, f"{kind.revision}+{name}{digest}")


class Served:
    """A request has no time limit of its own: the runtime's `timeout_s` finds a hang."""

    def __init__(
        self, engine: Engine, server: process.EngineProcess, client: api.Api, revision: str
    ) -> None:
        self._engine, self._server, self._api = engine, server, client
        self._retries = Retries(self._probe, engine.settings.timeout_s)
        self.revision: str | None = revision
        self.precision = engine.precision
        self.slots, self.spare_slots = engine.slots, engine.spare_slots
        weakref.finalize(self, server.stop)

    def check(self, asked: ChatParams) -> None:
        """An engine judges a schema only with a row. This refuses what cannot even be sent."""
        self._engine.fields(asked)

    def text_limit(self, asked: ChatParams) -> TextLimit:
        raise InputError(NO_TOKENIZER)

    def complete(
        self, prompt: Prompt, asked: ChatParams, is_stream: bool
    ) -> AsyncGenerator[str | Finish, None]:
        if not (isinstance(prompt, Raw) or self._engine.has_template):
            raise InputError(NO_TEMPLATE)  # llama.cpp would guess one.
        prompt = special_tokens.defused(prompt, self._engine.special_tokens)
        return self._retries.answer(partial(self._send, prompt, asked), asked, is_stream)

    async def _send(
        self, prompt: Prompt, asked: ChatParams, streams: bool
    ) -> AsyncGenerator[str | Finish, None]:
        if self._server.ended.is_set():
            raise PredictorError(self._server.epitaph)
        body = api.request(MODEL, prompt, asked) | self._engine.fields(asked)
        stops = [] if self._engine.applies_stops else body.pop("stop", [])
        try:
            path, body = await self._engine.route(self._api, body)
            async with aclosing(self._api.complete(path, body, streams, stops)) as pieces:
                async for piece in pieces:
                    yield piece
        except faults.RefusedError as error:
            fields = failures.Fields.of(error)
            advice = self._engine.advice_on_context() * fields.is_too_long
            raise fields.put_on(faults.RefusedError(f"{error}{advice}")) from None

    async def _probe(self) -> None:
        """An engine is never away. If it fails a trivial request it is broken, and is replaced."""
        hello = Raw("Hello")
        try:
            async with asyncio.timeout(self._engine.settings.timeout_s):
                async for _ in self._send(hello, ChatParams(max_new_tokens=1), streams=False):
                    pass
        except (PredictorError, TimeoutError):
            # It may be on its way out, and its own exit status tells more.
            await asyncio.to_thread(self._server.ended.wait, _EXIT_S)
            self._server.kill()
            await asyncio.to_thread(self._server.ended.wait)


def _refuse_reserved(arguments: list[str], reserved: dict[str, str]) -> None:
    given = {each.partition("=")[0].replace("_", "-") for each in arguments}
    for flags, reason in reserved.items():
        for flag in given.intersection(flags.split()):
            raise ModelLoadError(f"Its engine_args cannot hold {flag}: {reason}.")


def _environment(device: str) -> dict[str, str]:
    """llama.cpp also takes flags from LLAMA_ARG_ variables, which no revision would show."""
    found = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    if index := int(device.partition(":")[2] or 0):  # A worker shows a predictor only its own card.
        visible = found.get("CUDA_VISIBLE_DEVICES")
        found["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
    return found


def _is_ready(engine: Engine, port: int, key: str) -> bool:
    def get(path: str) -> Any:
        with closing(http.client.HTTPConnection(LOOPBACK, port, _GET_S)) as connection:
            connection.request("GET", path, headers={"Authorization": f"Bearer {key}"})
            reply = connection.getresponse()
            if reply.status != 200:
                raise ConnectionError
            return json.loads(reply.read() or "{}")

    try:
        get("/health")
        engine.inspect(get)  # Another program may have taken the port, but not the key.
    except (OSError, ValueError, http.client.HTTPException):
        return False
    return True
