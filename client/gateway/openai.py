"""OpenAI's routes for embeddings and models."""

import base64
from contextlib import suppress
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from batchwell.store.registry import ServedModel
from client.gateway import replies
from client.gateway.bodies import off_the_loop
from client.gateway.plain import ModelName
from client.gateway.refusals import FieldNames, Refusal, wrong
from client.gateway.replies import Reply
from client.gateway.routes import Call, Routes

routes = Routes("OpenAI")

_MAY_EMBED = (None, "embed", "embed-image", "pipeline", "torch", "onnx")
_INPUT = Meta(
    description="A text, texts, the model's own token ids, or lists of those ids.",
    examples=[["a sentence", "another"]],
)
_DIMENSIONS = Meta(description="Keep the first so many, scaled to length 1.")
_Ids = Annotated[list[int], Meta(min_length=1)]


class EmbeddingRequest(msgspec.Struct, forbid_unknown_fields=True):
    input: Annotated[str | Annotated[list[str | int | _Ids], Meta(min_length=1)], _INPUT]
    model: ModelName = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[Annotated[int, Meta(ge=1)] | None, _DIMENSIONS] = None
    user: Annotated[str | None, Meta(description="Ignored.")] = None


class Embedding(msgspec.Struct):
    object: Literal["embedding"]
    index: int
    embedding: list[float | None] | str


class TokenUsage(msgspec.Struct):
    prompt_tokens: int
    total_tokens: int


class Embeddings(msgspec.Struct):
    object: Literal["list"]
    model: str
    usage: TokenUsage
    data: list[Embedding]


class ListedModel(msgspec.Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "batchwell"
    kind: str | None
    ready: bool


class ModelList(msgspec.Struct):
    object: Literal["list"]
    data: list[ListedModel]


@routes.add("POST", "/v1/embeddings", takes=EmbeddingRequest, gives=Embeddings, is_work=True)
async def embeddings(call: Call) -> Reply:
    """Embed texts, with any model that gives one vector for each."""
    call.context.field_names = FieldNames("input", "input[{}]", "model")
    asked = await call.json(EmbeddingRequest)
    model, rows = await call.context.find(asked.model), _rows(asked.input)
    if model.served.kind not in _MAY_EMBED:
        raise _gives_no_vectors(model.name)
    params = {"count_tokens": True} if model.served.kind == "embed" else {}
    outputs, tokens = await call.gateway.client.ainfer(rows, model.name, params), 0
    if params:
        outputs, tokens = outputs["vector"], int(outputs["token_count"].sum())
    size = replies.size_of(outputs)
    vectors = await off_the_loop(size, _vectors, outputs, model.name, asked.dimensions)

    def shown(index: int, vector: Any) -> Embedding:
        is_packed = asked.encoding_format == "base64"
        value = base64.b64encode(vector.tobytes()).decode() if is_packed else vector.tolist()
        return Embedding("embedding", index, value)

    fields = {"object": "list", "model": model.name, "usage": TokenUsage(tokens, tokens)}
    return await replies.with_rows(fields, "data", vectors, shown)


@routes.add("GET", "/v1/models", gives=ModelList)
async def list_models(call: Call) -> Reply:
    """List the workers' models, of every kind."""
    await (catalog := call.gateway.catalog).refresh()
    if catalog.redis_error:
        raise catalog.unavailable(None)
    return replies.of(ModelList("list", [_listed(*each) for each in catalog.models.items()]))


@routes.add("GET", "/v1/models/{model}", gives=ListedModel)
async def get_model(call: Call) -> Reply:
    """Describe a model."""
    return replies.of(_listed(*await call.context.find(call.request.path_params["model"])))


def _listed(name: str, served: ServedModel | None) -> ListedModel:
    return ListedModel(id=name, kind=served.kind if served else None, ready=served is not None)


def _rows(given: str | list[Any]) -> list[Any]:
    if isinstance(given, str):
        return [given]
    if len(set(map(type, given))) > 1:
        raise wrong("input", "a list must be all texts, all token ids, or all lists of ids.")
    return [given] if isinstance(given[0], int) else given


def _vectors(outputs: Any, model: str, dimensions: int | None) -> NDArray[Any]:
    vectors: NDArray[Any] = np.empty(0)
    with suppress(TypeError, ValueError):
        vectors = np.asarray(outputs, "<f4")
    if vectors.ndim != 2:
        raise _gives_no_vectors(model)
    if dimensions in (None, width := vectors.shape[1]):
        return vectors
    if dimensions > width:
        raise wrong("dimensions", f"model {model!r} has only {width}.")
    kept = vectors[:, :dimensions]
    lengths = np.linalg.norm(kept, axis=1, keepdims=True)
    return kept / np.where(lengths > 0, lengths, 1)


def _gives_no_vectors(model: str) -> Refusal:
    return wrong("model", f"{model!r} does not give one vector for each text. Use /v1/infer.")
