"""For each model, requests that work as they stand. They are made from its predictor's example."""

import base64
from typing import Any, NamedTuple

import numpy as np

from batchwell.data import batches, tensors, wire
from batchwell.data.batches import Batch
from batchwell.store.registry import Registry, ServedModel
from client.gateway.oip import datatypes

OIP_PATHS = ("/v2/models/{model}/infer", "/v2/models/{model}/versions/{version}/infer")

_PARAMS: dict[str | None, dict[str, Any]] = {
    "chat": {"max_new_tokens": 8},
    "generate": {"max_new_tokens": 8},
    "zero-shot": {"labels": ["travel", "food"]},
}
_RERANK = {"query": "Where is Paris?", "documents": ["Paris is in France.", "Cats sleep a lot."]}
# By kind, the routes that only it can serve.
_OWN_ROUTES: dict[str | None, dict[str, dict[str, Any]]] = {
    "embed": {"/v1/embeddings": {"input": ["a sentence", "another"]}},
    "rerank": {"/v1/rerank": _RERANK, "/v2/rerank": _RERANK},
    "chat": {
        "/v1/chat/completions": {
            "messages": [{"role": "user", "content": "Name a colour."}],
            "max_tokens": 8,
        },
        "/v1/completions": {"prompt": "The capital of France is", "max_tokens": 8},
    },
}


class Examples(NamedTuple):
    bodies: dict[str, dict[str, Any]]
    """By the route's path."""
    is_guess: bool
    """True if the model has no example, and so a text stands in for a row."""


def of_model(registry: Registry, name: str, models: dict[str, ServedModel | None]) -> Examples:
    own = first = models[name]
    source = name
    while first and first.first_step:
        source, first = first.first_step, models.get(first.first_step)
    stored, kind = registry.example(source), own.kind if own else None
    batch: Batch = wire.loads(stored) if stored else ["a sentence"]
    params = _PARAMS.get(kind)
    plain = {"model": name, "inputs": _as_json(batch)} | ({"params": params} if params else {})
    bodies = dict.fromkeys(("/v1/infer", "/v1/jobs", "/v1/stream"), plain)
    bodies |= {path: {"model": name} | body for path, body in _OWN_ROUTES.get(kind, {}).items()}
    # Labels fit no parameter of that protocol, and a pipeline does not say what tensors it takes.
    if kind not in ("zero-shot", "pipeline") and (inputs := _as_tensors(batch)):
        oip = {"inputs": inputs} | ({"parameters": params} if params else {})
        bodies |= dict.fromkeys(OIP_PATHS, oip)
    return Examples(bodies, is_guess=not stored)


def _as_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"b64": base64.b64encode(value).decode()}
    if isinstance(value, dict):
        return {key: _as_json(each) for key, each in value.items()}
    if isinstance(value, np.ndarray):
        return _as_json(value.tolist())
    return list(map(_as_json, value)) if isinstance(value, list | tuple) else value


def _as_tensors(batch: Batch) -> list[dict[str, Any]] | None:
    """None unless it is all numbers and texts, which are all that JSON tensors can hold."""
    columns, first = tensors.named(batch, tensors.INPUT), next(batches.rows(batch))
    cells = first.values() if isinstance(first, dict) else [first]
    found = []
    for (name, array), cell in zip(columns.items(), cells, strict=False):
        if array.dtype == object and not isinstance(cell, str):
            return None
        datatype = datatypes.BYTES if array.dtype == object else datatypes.name_of(array.dtype.name)
        data = array.ravel().tolist()
        found.append({"name": name, "datatype": datatype, "shape": array.shape, "data": data})
    return found
