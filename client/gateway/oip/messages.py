"""The protocol's gRPC messages for inference, read and written."""

from typing import Any

from google.protobuf.descriptor import Descriptor
from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from tritonclient.grpc import service_pb2 as pb

from batchwell.api.refusals import wrong
from client.gateway.oip import datatypes, inference, metadata
from client.gateway.oip.datatypes import Given


def parse(data: bytes | bytearray, kind: Descriptor) -> Any:
    try:
        return GetMessageClass(kind).FromString(memoryview(data))
    except DecodeError:
        raise wrong("body", f"it is not a {kind.name}.") from None


def written(fields: dict[str, Any], kind: Descriptor) -> bytes:
    return ParseDict(fields, GetMessageClass(kind)()).SerializeToString()


def inference_request(request: Any) -> inference.ParsedRequest:
    raws, inputs = list(request.raw_input_contents), []
    if raws and len(raws) != len(request.inputs):
        raise wrong("raw_input_contents", "there must be one for each input, or none.")
    for field in ("inputs", "outputs"):
        for index, tensor in enumerate(getattr(request, field)):
            inference.refuse_unsupported(_values(tensor), f"{field}[{index}].parameters")
    for index, tensor in enumerate(request.inputs):
        lists = [values for _, values in tensor.contents.ListFields()]
        if len(lists) + bool(raws) > 1:
            raise wrong(f"inputs[{index}].contents", "its values must be in one place.")
        data = raws[index] if raws else list(*lists)
        inputs.append(Given(tensor.name, tensor.datatype, list(tensor.shape), data))
    size = sum(len(tensor.data) for tensor in inputs)
    return inference.ParsedRequest(
        _values(request), inputs, [each.name for each in request.outputs], size
    )


def _values(owner: Any) -> dict[str, Any]:
    parameters = owner.parameters.items()
    return {name: value for name, choice in parameters for _, value in choice.ListFields()}


def response(request: Any, found: inference.Arrays) -> Any:
    made = pb.ModelInferResponse(
        model_name=request.model_name, model_version=metadata.VERSION, id=request.id
    )
    for name, array in found.items():
        made.outputs.add(name=name, datatype=datatypes.name_of(array.dtype.name), shape=array.shape)
        made.raw_output_contents.append(datatypes.raw(array))
    return made


def in_stream(made: Any, is_last: bool, error: str = "") -> bytes:
    made.parameters["triton_final_response"].bool_param = is_last
    return pb.ModelStreamInferResponse(error_message=error, infer_response=made).SerializeToString()
