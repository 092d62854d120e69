"""The protocol over gRPC: its methods, and the key and limits around each call."""

import asyncio
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from typing import Any, NoReturn

import grpc
import msgspec
from google.protobuf.descriptor import Descriptor
from grpc.aio import ServicerContext
from tritonclient.grpc import service_pb2 as pb

from batchwell import UnknownModelError
from batchwell.api.refusals import HUNG_UP, Refusal
from client.gateway import compression
from client.gateway.bodies import off_the_loop
from client.gateway.catalog import LiveModel
from client.gateway.gateway import STOPPING, Gateway, RequestContext
from client.gateway.oip import health, inference, messages, metadata

_SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
_METHODS = {**_SERVICE.methods_by_name, **health.SERVICE.methods_by_name}
_OPEN = ("ServerLive", "ServerReady", "Check")
_UNARY = ["ServerLive", "ServerReady", "ServerMetadata", "RepositoryIndex"]
_UNARY += ["ModelReady", "ModelMetadata", "ModelConfig", "ModelInfer"]
# Further requests on a stream are not read, so flow control holds their caller back.
_AT_ONCE_IN_A_STREAM = 64
# Our deadline fires this long before gRPC's, whose expiry would look like a caller hanging up.
_HEAD_START_S = 0.002
# A status is percent-encoded, to three times its bytes, and clients may refuse one above 8 KiB.
_LONGEST_STATUS_BYTES = 2400
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    405: grpc.StatusCode.UNIMPLEMENTED,
    409: grpc.StatusCode.ABORTED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HUNG_UP: grpc.StatusCode.CANCELLED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}


def server(gateway: Gateway) -> grpc.aio.Server:
    # A unary method is declared as client-streaming, which is the same on the wire. Its message
    # is then read only after the key and the concurrency limit have been checked.
    handlers = {
        name: grpc.stream_unary_rpc_method_handler(partial(_unary, gateway, name))
        for name in _UNARY
    }
    handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(partial(_stream, gateway))
    of_health = {
        "Check": grpc.stream_unary_rpc_method_handler(partial(_unary, gateway, "Check")),
        "Watch": grpc.stream_stream_rpc_method_handler(partial(_watch, gateway)),
    }
    return grpc.aio.server(
        handlers=[
            grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers),
            grpc.method_handlers_generic_handler(health.SERVICE.full_name, of_health),
        ],
        options=[
            ("grpc.max_receive_message_length", gateway.options.max_body_bytes),
            # gRPC would inflate every message in full before it could be counted.
            ("grpc.per_message_decompression", 0),
        ],
    )


async def _unary(gateway: Gateway, name: str, _: object, call: ServicerContext) -> bytes:
    headers = dict(call.invocation_metadata())
    context = RequestContext(gateway, name, headers.get("x-request-id"))
    call.set_trailing_metadata([("x-request-id", context.id)])
    try:
        async with context.running(is_quiet=name in (*_OPEN, "ModelReady")):
            if name not in _OPEN:
                gateway.access.require_key(headers.get("authorization", ""))
            if name == "ModelInfer":
                context.acquire_slot()
            if (left_s := call.time_remaining()) is not None:
                context.shorten_deadline(left_s - _HEAD_START_S)
            return await _respond(name, call, context)
    except Refusal as refusal:
        refusal.drop_frames()
        await _abort(call, context, refusal)


async def _respond(name: str, call: ServicerContext, context: RequestContext) -> bytes:
    request = await _only_request(name, call, context)
    if name == "ModelInfer":
        model = await metadata.find(context, request.model_name, request.model_version)
        return (await _infer(context, model, request)).SerializeToString()
    fields = msgspec.to_builtins(await _describe(name, context, request))
    return messages.written(fields, _METHODS[name].output_type)


async def _only_request(name: str, call: ServicerContext, context: RequestContext) -> Any:
    if (data := await call.read()) is grpc.aio.EOF:
        raise Refusal(413, "The call's message is too large, or missing.")
    context.reserve_bytes(len(data))
    if await call.read() is not grpc.aio.EOF:
        raise Refusal(405, f"{name} takes one message, and got more.")
    return await _parse(data, _METHODS[name].input_type, context)


async def _parse(data: bytes, kind: Descriptor, context: RequestContext) -> Any:
    is_compressed = compression.is_compressed(data)
    plain = await compression.inflate(data, context, "grpc-encoding") if is_compressed else data
    return await off_the_loop(len(plain), messages.parse, plain, kind)


async def _abort(call: ServicerContext, context: RequestContext, refusal: Refusal) -> NoReturn:  # type: ignore[misc]
    code = _CODES.get(refusal.status, grpc.StatusCode.INTERNAL)
    message = refusal.message.encode()[:_LONGEST_STATUS_BYTES].decode(errors="ignore")
    with _cancel_if_ended():
        await call.abort(code, message, (("x-request-id", context.id), *refusal.headers.items()))


@contextmanager
def _cancel_if_ended() -> Iterator[None]:
    """Sending on a call that has ended fails, at times before gRPC has cancelled its handler."""
    try:
        yield
    except grpc.aio.InternalError:
        raise asyncio.CancelledError from None


async def _watch(gateway: Gateway, _: object, call: ServicerContext) -> None:
    context = RequestContext(gateway, "Watch", None)
    try:
        async with context.running(is_quiet=True):
            service = (await _only_request("Watch", call, context)).service[:256]
    except Refusal as refusal:
        await _abort(call, context, refusal)
    async for status in health.changes(gateway, service):
        with _cancel_if_ended():
            await call.write(messages.written({"status": status}, _METHODS["Watch"].output_type))
    await _abort(call, context, Refusal(503, STOPPING))


async def _stream(gateway: Gateway, _: object, call: ServicerContext) -> None:
    headers = dict(call.invocation_metadata())
    opening = RequestContext(gateway, "ModelStreamInfer:open", headers.get("x-request-id"))
    try:
        async with opening.running():
            gateway.access.require_key(headers.get("authorization", ""))
    except Refusal as refusal:
        await _abort(call, opening, refusal)
    await _Stream(gateway, call, opening.id).answer_all()
    if gateway.stopping.is_set():
        await _abort(call, opening, Refusal(503, STOPPING))


class _Stream:
    """Runs a stream's requests at once. Pieces go out as made, and final responses in order."""

    def __init__(self, gateway: Gateway, call: ServicerContext, id: str) -> None:
        self._gateway, self._call, self._id = gateway, call, id
        self._slots = asyncio.Semaphore(min(_AT_ONCE_IN_A_STREAM, gateway.options.max_concurrency))
        self._writing = asyncio.Lock()

    async def answer_all(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            reading = tasks.create_task(self._read_all(tasks))
            stopping = tasks.create_task(self._gateway.stopping.wait())
            _, rest = await asyncio.wait([reading, stopping], return_when=asyncio.FIRST_COMPLETED)
            for task in rest:
                task.cancel()

    async def _read_all(self, tasks: asyncio.TaskGroup) -> None:
        before: asyncio.Task[None] | None = None
        while await self._slots.acquire():
            if (data := await self._call.read()) is grpc.aio.EOF:
                return
            before = tasks.create_task(self._answer(data, before))
            del data  # An idle stream would keep its last message.

    async def _answer(self, data: bytes, before: asyncio.Task[None] | None) -> None:
        context = RequestContext(self._gateway, "ModelStreamInfer", self._id)
        request = pb.ModelInferRequest()
        try:
            async with context.running():
                request = await _parse(data, request.DESCRIPTOR, context)
                context.acquire_slot()
                context.reserve_bytes(len(data))
                last = await self._run(context, request)
                context.reset_deadline()
                await _after(before)  # A waiting response still counts against the limits.
        except Refusal as refusal:
            refusal.drop_frames()
            last = messages.in_stream(messages.response(request, {}), True, refusal.message)
        del data, request
        await _after(before)
        if last:
            await self._write(last)
        self._slots.release()

    async def _run(self, context: RequestContext, request: Any) -> bytes | None:
        """Write the request's pieces, and return its final response if it has one."""
        model = await metadata.find(context, request.model_name, request.model_version)
        if not model.served.streams:
            return messages.in_stream(await _infer(context, model, request), is_last=True)
        asked = messages.inference_request(request)
        async with aclosing(inference.stream(context, model, asked)) as pieces:
            async for piece in pieces:
                # gRPC would end the stream if a write began while a cancelled one was pending.
                written = self._write(messages.in_stream(messages.response(request, piece), False))
                await asyncio.shield(written)
                context.renew_deadline()
        is_wanted = asked.parameters.get(inference.EMPTY_FINAL_RESPONSE)
        return messages.in_stream(messages.response(request, {}), True) if is_wanted else None

    async def _write(self, data: bytes) -> None:
        async with self._writing:
            with _cancel_if_ended():
                await self._call.write(data)


async def _after(task: asyncio.Task[None] | None) -> None:
    if task and not task.done():
        await asyncio.wait([task])


async def _infer(context: RequestContext, model: LiveModel, request: Any) -> Any:
    found = await inference.infer(context, model, messages.inference_request(request))
    return await off_the_loop(inference.size_of(found), messages.response, request, found)


async def _describe(method: str, context: RequestContext, request: Any) -> Any:
    """The fields of the response to a health or metadata method."""
    match method:
        case "ServerLive":
            return {"live": True}
        case "ServerReady":
            return {"ready": await metadata.is_ready(context.gateway.catalog)}
        case "Check":
            if (status := await health.status(context.gateway, request.service)) == health.UNKNOWN:
                raise Refusal(404, f"There is no such service. Give none, or {_SERVICE.full_name}.")
            return {"status": status}
        case "ServerMetadata":
            return metadata.SERVER
        case "RepositoryIndex":
            return {"models": await metadata.index(context.gateway.catalog, request.ready)}
        case "ModelReady":
            try:
                return {"ready": bool(await metadata.find(context, request.name, request.version))}
            except (Refusal, UnknownModelError):
                return {"ready": False}
        case "ModelMetadata":
            return metadata.of(await metadata.find(context, request.name, request.version))
        case "ModelConfig":
            model = await metadata.find(context, request.name, request.version)
            return {"config": metadata.config(model)}
