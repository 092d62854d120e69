"""OpenAI's routes for a chat model, whole and streamed."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from msgspec.structs import replace

from batchwell.api.chat import ChatCompletion, ChatRequest
from batchwell.api.completions import Completion, CompletionRequest
from batchwell.api.generation import GenerationRequest, Output, output_of
from batchwell.data.tensors import as_json
from client.gateway import replies
from client.gateway.bodies import off_the_loop
from client.gateway.replies import EVENTS, Reply
from client.gateway.routes import Call, Routes

routes = Routes("OpenAI")

_TRAITS: dict[str, Any] = {"is_work": True, "other_type": EVENTS}


@routes.add("POST", ChatRequest.path, takes=ChatRequest, gives=ChatCompletion, **_TRAITS)
async def chat_completions(call: Call) -> Reply:
    """Have a chat model answer messages.

    With `stream`, the answer is server-sent events, and the last is `[DONE]` or an error.
    """
    return await _answer(call, ChatRequest)


@routes.add("POST", CompletionRequest.path, takes=CompletionRequest, gives=Completion, **_TRAITS)
async def completions(call: Call) -> Reply:
    """Have a chat model continue texts, with no chat template.

    With `stream`, the answer is server-sent events, and the last is `[DONE]` or an error.
    """
    return await _answer(call, CompletionRequest)


async def _answer(call: Call, endpoint: type[GenerationRequest]) -> Reply:
    call.context.field_names = endpoint.field_names
    asked = await call.json(endpoint)
    rows = await off_the_loop(len(call.body), asked.rows)
    name, served = await call.context.find(asked.model)
    work = rows, name, asked.params(name, served.kind)
    if asked.stream:
        return Reply(_events(asked, name, len(rows), call.context.stream(*work)), EVENTS)
    return replies.of(asked.response(name, served.kind, await call.gateway.client.ainfer(*work)))


async def _events(
    asked: GenerationRequest, model: str, rows: int, pieces: AsyncGenerator[tuple[int, Any], None]
) -> AsyncGenerator[bytes, None]:
    """Nothing is sent before the model's first piece, so that a refusal still has its status."""
    chunk = asked.envelope(asked.chunk_object, model)
    if counts_tokens := bool(asked.stream_options and asked.stream_options.include_usage):
        chunk.usage = None
    begun, outputs = set[int](), dict[int, Output]()
    async with aclosing(pieces):
        async for row, piece in pieces:
            if isinstance(piece, str):
                text, reason = piece, None
            else:
                outputs[row] = output_of(piece, model)
                text, reason = "", outputs[row].finish_reason
            for choice in asked.chunk_choices(row, text, reason, is_first=row not in begun):
                yield _event(replace(chunk, choices=[choice]))
            begun.add(row)
    # It raises if a row has had no output, so that such a stream never ends as if it were whole.
    usage = asked.usage([output_of(outputs.get(row), model) for row in range(rows)])
    if counts_tokens:
        yield _event(replace(chunk, usage=usage))
    yield b"data: [DONE]\n\n"


def _event(chunk: Any) -> bytes:
    return b"data: %b\n\n" % as_json(chunk)
