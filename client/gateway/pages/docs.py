"""The data of the API's page: the models with their examples, and the reader's own key."""

import asyncio
from typing import Any

from batchwell.store.registry import Registry, ServedModel
from client.gateway import access, replies
from client.gateway.pages import examples
from client.gateway.replies import Reply
from client.gateway.routes import Call, Routes

routes = Routes("Pages")


@routes.add("GET", "/pages/docs.json", is_polled=True)
async def docs(call: Call) -> Reply:
    gateway, headers = call.gateway, call.request.headers
    await (catalog := gateway.catalog).refresh()
    # A script cannot read what was typed into the browser's prompt, so it is handed back. A bearer
    # key is not: a proxy may have added it, for a reader who is not to know it.
    is_given_back = gateway.access.has_key and access.is_from_our_page(headers)
    typed = access.password(headers.get("authorization", "")) if is_given_back else b""
    return replies.of(
        {
            "needs_key": gateway.access.has_key,
            "key": typed.decode() or None,
            "trouble": catalog.redis_error,
            "models": await asyncio.to_thread(_models, gateway.app.store.registry, catalog.models),
        }
    )


def _models(registry: Registry, models: dict[str, ServedModel | None]) -> list[dict[str, Any]]:
    return [
        {"name": name, "kind": served and (served.kind or "predictor"), "ready": bool(served)}
        | examples.of_model(registry, name, models)._asdict()
        for name, served in models.items()
    ]
