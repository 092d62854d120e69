"""Cohere's and Jina's route for ranking documents by a query."""

from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from batchwell.api.endpoint import ModelName
from batchwell.api.refusals import FieldNames, wrong
from batchwell.data.failures import encodable
from client.gateway import replies
from client.gateway.bodies import off_the_loop
from client.gateway.replies import Reply
from client.gateway.routes import Call, Routes

routes = Routes("Rerank")

_Count = Annotated[int, Meta(ge=1)]
_Document = str | dict[str, Any]
_DOCUMENTS = Meta(
    min_length=1,
    description="Texts, or objects with `text`.",
    examples=[["Paris is in France.", "Cats sleep a lot."]],
)


class RerankRequest(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    model: ModelName = None
    query: Annotated[str, Meta(examples=["Where is Paris?"])]
    documents: Annotated[list[_Document], _DOCUMENTS]
    top_n: Annotated[_Count | None, Meta(description="Default: all of them.")] = None
    return_documents: bool | None = None
    rank_fields: Annotated[list[str] | None, Meta(description='Only ["text"].')] = None
    max_chunks_per_doc: Annotated[_Count | None, Meta(description="Only 1.")] = None
    max_tokens_per_doc: Annotated[_Count | None, Meta(description="Not supported.")] = None
    priority: Annotated[int | None, Meta(description="Ignored.")] = None


class RerankResult(msgspec.Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: dict[str, Any] | None = None


class Ranking(msgspec.Struct):
    id: str
    model: str
    results: list[RerankResult]


@routes.add("POST", "/v1/rerank", takes=RerankRequest, gives=Ranking, is_work=True)
async def rerank(call: Call) -> Reply:
    """Rank documents by their relevance to a query, best first."""
    call.context.field_names = FieldNames("documents", "documents[{}]", "model")
    asked = await call.json(RerankRequest)
    _refuse_unsupported(asked)
    model = await call.context.find(asked.model)
    if model.served.kind != "rerank":
        raise wrong("model", f'{model.name!r} is not of the kind "rerank".')
    _reserve_the_querys_copies(call, asked)
    pairs = await off_the_loop(len(call.body), _pairs, asked)
    scores = np.asarray(await call.gateway.client.ainfer(pairs, model.name, {"normalize": True}))
    results = await off_the_loop(len(call.body), _best_first, asked, scores)
    return replies.of(Ranking(call.context.id, model.name, results))


@routes.add("POST", "/v2/rerank", takes=RerankRequest, gives=Ranking, is_work=True)
async def rerank_v2(call: Call) -> Reply:
    """The same, where Cohere's ClientV2 looks for it."""
    return await rerank(call)


def _refuse_unsupported(asked: RerankRequest) -> None:
    if asked.rank_fields not in (None, ["text"]):
        raise wrong("rank_fields", "only a document's `text` is ranked. Join the fields in it.")
    if asked.max_chunks_per_doc not in (None, 1):
        raise wrong("max_chunks_per_doc", "a long document is cut short, and never split.")
    if asked.max_tokens_per_doc:
        raise wrong("max_tokens_per_doc", "a document is cut only at the model's own limit.")


def _reserve_the_querys_copies(call: Call, asked: RerankRequest) -> None:
    size = len(call.body) + len(encodable(asked.query).encode()) * (len(asked.documents) - 1)
    if size > (most := call.gateway.options.max_body_bytes):
        problem = f"with a copy for each document, the body is above {most:,} bytes"
        raise wrong("query", f"{problem} (--max-body-bytes). Send fewer documents.", 413)
    call.context.reserve_bytes(size)


def _pairs(asked: RerankRequest) -> list[list[str]]:
    """Each row has the query, so that requests with different queries share a micro-batch."""
    if asked.query != encodable(asked.query):
        raise wrong("query", "it holds half an emoji.")
    pairs = []
    for index, document in enumerate(asked.documents):
        if not isinstance(text := _as_object(document).get("text"), str):
            raise wrong(f"documents[{index}].text", "it must be a text.")
        if asked.return_documents and isinstance(document, dict):
            _require_json(document, f"documents[{index}]")
        pairs.append([asked.query, text])
    return pairs


def _require_json(document: dict[str, Any], field: str) -> None:
    try:
        msgspec.json.encode(document)
    except (TypeError, UnicodeEncodeError):
        raise wrong(field, "half an emoji, or a number such as 1e999, cannot come back.") from None


def _best_first(asked: RerankRequest, scores: NDArray[Any]) -> list[RerankResult]:
    return [
        RerankResult(
            index,
            float(scores[index]),
            _as_object(asked.documents[index]) if asked.return_documents else None,
        )
        for index in np.argsort(-scores, kind="stable")[: asked.top_n].tolist()
    ]


def _as_object(document: _Document) -> dict[str, Any]:
    return {"text": document} if isinstance(document, str) else document
