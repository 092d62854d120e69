"""What the protocol says of the server and its models. gRPC's messages have the same fields."""

from typing import Any

import msgspec

from batchwell import UnknownModelError, __version__
from batchwell.data.signature import Tensor
from client.gateway.catalog import Catalog, LiveModel
from client.gateway.gateway import RequestContext
from client.gateway.oip import datatypes

VERSION = "1"
"""Every model's version. The workers decide which revision answers."""


class ServerMetadata(msgspec.Struct):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(msgspec.Struct):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class IndexEntry(msgspec.Struct):
    name: str
    version: str
    state: str
    reason: str


_EXTENSIONS = ["binary_tensor_data", "model_configuration", "parameters"]
SERVER = ServerMetadata("batchwell", __version__, _EXTENSIONS)


async def find(context: RequestContext, name: str, version: str) -> LiveModel:
    model = await context.find(name[:256])
    if version not in ("", VERSION):
        raise UnknownModelError(f"Model {model.name!r} has only the version {VERSION}.")
    return model


async def is_ready(catalog: Catalog) -> bool:
    """Whether any model is served. One that is down must not cut off the others' callers."""
    if not any(catalog.models.values()):
        await catalog.refresh()
    return any(catalog.models.values())


def of(model: LiveModel) -> ModelMetadata:
    def described(tensors: list[Tensor]) -> list[TensorMetadata]:
        return [
            TensorMetadata(t.name, datatypes.name_of(t.dtype), t.shape or [-1]) for t in tensors
        ]

    inputs, outputs = described(model.tensors.inputs), described(model.tensors.outputs)
    return ModelMetadata(model.name, [VERSION], model.served.kind or "predictor", inputs, outputs)


def config(model: LiveModel) -> dict[str, Any]:
    """The config in Triton's form. A `max_batch_size` of 0 says that shapes include the rows."""

    def described(tensors: list[TensorMetadata]) -> list[dict[str, Any]]:
        return [
            {
                "name": t.name,
                "data_type": f"TYPE_{t.datatype}".replace("BYTES", "STRING"),
                "dims": t.shape,
            }
            for t in tensors
        ]

    found = of(model)
    return {
        "name": found.name,
        "platform": found.platform,
        "max_batch_size": 0,
        "input": described(found.inputs),
        "output": described(found.outputs),
        "model_transaction_policy": {"decoupled": model.served.streams},
    }


async def index(catalog: Catalog, only_ready: bool) -> list[IndexEntry]:
    await catalog.refresh()
    if catalog.redis_error:  # An empty list would say that there are no models.
        raise catalog.unavailable(None)
    return [
        IndexEntry(name, VERSION, "READY", "")
        if served
        else IndexEntry(name, VERSION, "UNAVAILABLE", catalog.unavailable(name).message)
        for name, served in catalog.models.items()
        if served or not only_ready
    ]
