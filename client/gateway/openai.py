"""OpenAI's routes for embeddings and models."""

from typing import Literal

import msgspec

from batchwell.api.embeddings import EmbeddingRequest, Embeddings
from batchwell.store.registry import ServedModel
from client.gateway import replies
from client.gateway.bodies import off_the_loop
from client.gateway.replies import Reply
from client.gateway.routes import Call, Routes

routes = Routes("OpenAI")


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
    call.context.field_names = EmbeddingRequest.field_names
    asked = await call.json(EmbeddingRequest)
    model, rows = await call.context.find(asked.model), asked.rows()
    name, kind = model.name, model.served.kind
    outputs = await call.gateway.client.ainfer(rows, name, asked.params(name, kind))
    vectors, usage = await off_the_loop(
        replies.size_of(outputs), asked.vectors, name, kind, outputs
    )
    fields = {"object": "list", "model": name, "usage": usage}
    return await replies.with_rows(fields, "data", vectors, asked.shown)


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
