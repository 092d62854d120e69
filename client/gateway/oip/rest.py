"""The protocol over HTTP, with the binary tensor extension."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from batchwell.api import decoding
from batchwell.api.refusals import Refusal, wrong
from batchwell.data.failures import encodable
from batchwell.data.tensors import as_json
from client.gateway import bodies, replies
from client.gateway.catalog import LiveModel
from client.gateway.oip import datatypes, inference, metadata
from client.gateway.oip.datatypes import Given
from client.gateway.replies import Reply
from client.gateway.routes import Call, Routes

routes = Routes("Open Inference Protocol")

_JSON_LENGTH = "Inference-Header-Content-Length"
_EXAMPLE = [{"name": "input", "datatype": "BYTES", "shape": [1], "data": ["a sentence"]}]


class OipInput(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    datatype: Literal[datatypes.NAMES]  # type: ignore[valid-type]
    shape: list[int]
    data: list[Any] | None = None
    parameters: dict[str, Any] | None = None


class OipRequestedOutput(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    parameters: dict[str, Any] | None = None


class OipRequest(msgspec.Struct, forbid_unknown_fields=True):
    inputs: Annotated[list[OipInput], Meta(examples=[_EXAMPLE])]
    outputs: list[OipRequestedOutput] | None = None
    id: str | None = None
    model_name: Annotated[str | None, Meta(description="Ignored: the path names it.")] = None
    parameters: Annotated[
        dict[str, Any] | None, Meta(description="The model's own, and `timeout` in microseconds.")
    ] = None


class OipOutput(msgspec.Struct, omit_defaults=True):
    name: str
    datatype: str
    shape: list[int]
    data: list[Any] | None = None
    parameters: dict[str, Any] | None = None


class OipResponse(msgspec.Struct, omit_defaults=True):
    model_name: str
    model_version: str
    outputs: list[OipOutput]
    id: str | None = None


class IndexRequest(msgspec.Struct):
    ready: Annotated[bool | None, Meta(description="List only those that have a worker.")] = None


def _of_a_model(ending: str = "") -> tuple[str, str]:
    return "/v2/models/{model}" + ending, "/v2/models/{model}/versions/{version}" + ending


@routes.add("GET", "/v2/health/live", gives=dict[str, bool], is_open=True, is_polled=True)
async def server_live(call: Call) -> Reply:
    """Is the gateway running?"""
    return replies.of({"live": True})


@routes.add("GET", "/v2/health/ready", gives=dict[str, bool], is_open=True, is_polled=True)
async def server_ready(call: Call) -> Reply:
    """Does any model have a worker? It is 503 if none has."""
    is_ready = await metadata.is_ready(call.gateway.catalog)
    return replies.of({"ready": is_ready}, 200 if is_ready else 503)


@routes.add("GET", "/v2", gives=metadata.ServerMetadata)
async def server_metadata(call: Call) -> Reply:
    """Describe the server."""
    return replies.of(metadata.SERVER)


@routes.add("POST", "/v2/repository/index", takes=IndexRequest, gives=list[metadata.IndexEntry])
async def repository_index(call: Call) -> Reply:
    """List the models. The body may be empty."""
    asked = await call.json(IndexRequest) if call.body else IndexRequest()
    return replies.of(await metadata.index(call.gateway.catalog, bool(asked.ready)))


@routes.add("GET", *_of_a_model(), gives=metadata.ModelMetadata)
async def model_metadata(call: Call) -> Reply:
    """Describe a model's inputs and outputs, as far as they are known."""
    return replies.of(metadata.of(await _model(call)))


@routes.add("GET", *_of_a_model("/config"), gives=dict[str, Any])
async def model_config(call: Call) -> Reply:
    """Describe a model in Triton's form."""
    return replies.of(metadata.config(await _model(call)))


@routes.add("GET", *_of_a_model("/ready"), gives=dict[str, Any], is_polled=True)
async def model_ready(call: Call) -> Reply:
    """Does this model have a worker? It is 503 if it has none."""
    try:
        return replies.of({"name": (await _model(call)).name, "ready": True})
    except Refusal as refusal:
        fields = {"name": call.request.path_params["model"], "ready": False}
        return replies.of(fields | {"error": refusal.message}, refusal.status, refusal.headers)


@routes.add("POST", *_of_a_model("/infer"), takes=OipRequest, gives=OipResponse, is_work=True)
async def model_infer(call: Call) -> Reply:
    """Run a model on tensors, whose first axis is the rows."""
    model = await _model(call)
    request, asked = await bodies.off_the_loop(len(call.body), _read, call, model)
    found = await inference.infer(call.context, model, asked)
    return await bodies.off_the_loop(inference.size_of(found), _write, request, model, found)


async def _model(call: Call) -> LiveModel:
    named = call.request.path_params
    return await metadata.find(call.context, named["model"], named.get("version", ""))


def _read(call: Call, model: LiveModel) -> tuple[OipRequest, inference.ParsedRequest]:
    body, length = call.body, call.request.headers.get(_JSON_LENGTH, str(len(call.body)))
    if not (length.isdecimal() and len(length) < 20 and 0 <= (end := int(length)) <= len(body)):
        raise wrong(_JSON_LENGTH, "it must be the length of the JSON that starts the body.")
    if body and not end:
        return _read_raw(body, model)
    request, inputs = decoding.decode(body[:end], OipRequest), []
    if request.id and request.id != encodable(request.id):
        raise wrong("id", "it holds half an emoji, so it cannot be sent back.")
    for index, tensor in enumerate(request.inputs):
        field, parameters = f"inputs[{index}]", tensor.parameters or {}
        inference.refuse_unsupported(parameters, f"{field}.parameters")
        data: Any = tensor.data
        if (data is None) == ((size := parameters.get("binary_data_size")) is None):
            raise wrong(f"{field}.data", "give either it or the parameter binary_data_size.")
        if data is None:
            if type(size) is not int or not 0 <= size <= len(body) - end:
                raise wrong(f"{field}.parameters.binary_data_size", "the body has no such part.")
            data, end = memoryview(body)[end : end + size], end + size
        inputs.append(Given(tensor.name, tensor.datatype, tensor.shape, data))
    if end != len(body):
        raise wrong("inputs", f"no binary_data_size accounts for {len(body) - end:,} bytes.")
    for index, output in enumerate(outputs := request.outputs or []):
        inference.refuse_unsupported(output.parameters or {}, f"outputs[{index}].parameters")
    names = [output.name for output in outputs]
    return request, inference.ParsedRequest(request.parameters or {}, inputs, names, len(body))


def _read_raw(body: bytearray, model: LiveModel) -> tuple[OipRequest, inference.ParsedRequest]:
    """A raw binary request has no JSON. Its body is the one input, and its outputs are binary."""
    known = model.tensors.inputs
    if len(known) != 1 or not (given := datatypes.whole_body(known[0], body)):
        problem = "0 is for a model with one input, whose rows have at most one size that varies."
        raise wrong(_JSON_LENGTH, problem)
    request = OipRequest([], parameters={"binary_data_output": True})
    return request, inference.ParsedRequest({}, [given], [], len(body))


def _write(request: OipRequest, model: LiveModel, found: inference.Arrays) -> Reply:
    is_usually_raw = (request.parameters or {}).get("binary_data_output")
    wishes = {output.name: output.parameters or {} for output in request.outputs or ()}
    response, parts = OipResponse(model.name, metadata.VERSION, [], request.id), []
    for name, array in found.items():
        output = OipOutput(name, datatypes.name_of(array.dtype.name), list(array.shape))
        if wishes.get(name, {}).get("binary_data", is_usually_raw):
            parts.append(datatypes.raw(array))
            output.parameters = {"binary_data_size": len(parts[-1])}
        else:
            output.data = datatypes.listed(array, name)
        response.outputs.append(output)
    head = as_json(response)
    if not parts:
        return Reply(head)
    headers = {_JSON_LENGTH: str(len(head))}
    return Reply(b"".join([head, *parts]), "application/octet-stream", headers=headers)
