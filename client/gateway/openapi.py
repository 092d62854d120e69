"""The OpenAPI document, made from the routes' declarations."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from batchwell import __version__
from batchwell.api.refusals import Error
from client.gateway import http, replies
from client.gateway.routes import Call, Route, Routes

_ABOUT = """\
Run the workers' models over HTTP. gRPC is on the same port.

With any request, the header `X-Timeout` shortens the deadline, in seconds, and `X-Request-Id` \
names it in the log. A body may be compressed with gzip or deflate. Hanging up cancels the work."""

_ERRORS = {
    "400": "A field is wrong, and the message names it.",
    "401": "The key is missing or wrong.",
    "403": "A page of another site sent the request.",
    "404": "There is no such model, job, file or batch.",
    "409": "The work was cancelled, or has ended already.",
    "413": "The body or the batch is too large, or the store of files is full.",
    "415": "The body's compression is not supported.",
    "422": "The model raised an error about a row's value.",
    "429": "The gateway or the queue is full. Wait for `Retry-After` seconds.",
    "500": "The model failed.",
    "503": "No live worker serves the model, or Redis or the store of files is away.",
    "504": "The deadline passed.",
}
_ONLY_WITH_A_BODY = ("413", "415")
_ONLY_FOR_WORK = ("409", "422", "429", "500")


def routes(groups: Sequence[Routes]) -> Routes:
    found, reply = Routes("OpenAPI"), replies.of(document(groups))

    @found.add("GET", "/openapi.json")
    async def openapi(call: Call) -> replies.Reply:
        return reply

    return found


def document(groups: Sequence[Routes]) -> dict[str, Any]:
    every = [route for group in groups for route in group]
    types = [Error, http.OipError, *(t for r in every for t in (r.takes, r.form, r.gives) if t)]
    made, components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    schemas = dict(zip(types, made, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for group in groups:
        for route in group:
            operation = {"tags": [group.title], **_operation(route, schemas)}
            paths.setdefault(route.path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Batchwell", "version": __version__, "description": _ABOUT},
        "security": [{"key": []}, {}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, schemas: dict[Any, Any]) -> dict[str, Any]:
    def content(kind: Any, content_type: str = replies.JSON) -> dict[str, Any]:
        return {"content": {content_type: {"schema": schemas[kind]} if kind else {}}}

    summary, _, description = (inspect.getdoc(route.handler) or "").partition("\n\n")
    success = content(route.gives, route.content_type) if route.status != 204 else {}
    if route.other_type:
        success["content"][route.other_type] = {}
    responses = {str(route.status): {"description": "Success.", **success}}
    if route.is_open:
        responses["503"] = {"description": "It is not ready.", **success}
    for status, meaning in _ERRORS.items():
        if _may_give(route, status):
            responses[status] = {"description": meaning, **content(http.error_type(route.path))}
    names = re.findall(r"{(\w+)}", route.path)
    body = content(route.form, "multipart/form-data") if route.form else content(route.takes)
    return {
        "operationId": route.handler.__name__ + "_at_version" * ("version" in names),
        "summary": summary,
        "description": description,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in names
        ]
        + _query_parameters(route),
        "responses": responses,
        **({"requestBody": {"required": True, **body}} if route.takes or route.form else {}),
        **({"security": []} if route.is_open else {}),
    }


def _query_parameters(route: Route) -> list[dict[str, Any]]:
    if route.query is None:
        return []
    fields = msgspec.json.schema(route.query)["$defs"][route.query.__name__]["properties"]
    return [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]


def _may_give(route: Route, status: str) -> bool:
    if status in _ONLY_WITH_A_BODY and (route.takes or route.form):
        return True
    if status in (*_ONLY_WITH_A_BODY, *_ONLY_FOR_WORK):
        return route.is_work or (status == "409" and "{id}" in route.path)
    return not route.is_open
