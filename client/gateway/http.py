"""Takes an HTTP request through its route: the key, the limits, the handler, and the reply."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import aclosing, nullcontext, suppress
from typing import Any

import msgspec
from starlette import routing
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from batchwell.api.refusals import Error, Refusal, wrong
from client.gateway import bodies, replies
from client.gateway.access import is_from_our_page
from client.gateway.gateway import Gateway, RequestContext
from client.gateway.replies import Reply
from client.gateway.routes import Call, Route

_SLICE_BYTES = 2**20
_ERROR_REPLY_S = 2.0
_COMMON_HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": (
        "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
}
# What a browser shows if its prompt for the password is dismissed.
_ASK_AGAIN = b"""<!doctype html><html lang="en"><title>Batchwell needs a key</title>
<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">
<p>This gateway needs a key. Give it as the password, with any user name. <a href="">Try again</a>
"""


class OipError(msgspec.Struct):
    error: str


def error_type(path: str) -> type:
    return OipError if path.startswith("/v2") else Error


def application(gateway: Gateway, routes: Iterable[Route]) -> ASGIApp:
    by_path: dict[str, dict[str, Route]] = {}
    for route in routes:
        by_path.setdefault(route.path, {})[route.method] = route
    found = [routing.Route(path, _Endpoint(gateway, each)) for path, each in by_path.items()]
    return routing.Router(found, redirect_slashes=False, default=_Endpoint(gateway, {}))


class _Endpoint:
    def __init__(self, gateway: Gateway, methods: dict[str, Route]) -> None:
        self._gateway = gateway
        self._methods = methods | ({"HEAD": methods["GET"]} if "GET" in methods else {})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        route = self._methods.get(request.method)
        name = route.name if route else "unknown"
        context = RequestContext(self._gateway, name, request.headers.get("x-request-id"))
        writer = _ResponseWriter(context, send)
        try:
            async with context.running(is_quiet=bool(route and route.is_polled)):
                await _answer(self._admit(request, route, context), request, context, writer)
        except Refusal as refusal:
            refusal.drop_frames()
            with suppress(TimeoutError):
                await asyncio.wait_for(writer.refuse(refusal, request), _ERROR_REPLY_S)

    def _admit(self, request: Request, route: Route | None, context: RequestContext) -> Route:
        headers, access = request.headers, self._gateway.access
        if not (route and route.is_open):
            access.refuse_other_sites(headers)
            may_act = bool(route and route.is_for_page) and is_from_our_page(headers)
            access.require_key(headers.get("authorization", ""), request.method == "GET" or may_act)
        if not self._methods:
            raise Refusal(404, "There is no such route. /docs lists them.")
        if route is None:
            refusal = Refusal(405, f"This route takes {' or '.join(self._methods)}.")
            refusal.headers["allow"] = ", ".join(self._methods)
            raise refusal
        if (timeout := headers.get("x-timeout")) is not None:
            context.shorten_deadline(_seconds(timeout))
        if route.is_work:
            context.acquire_slot()
        return route


async def _answer(
    route: Route, request: Request, context: RequestContext, writer: "_ResponseWriter"
) -> None:
    body = await bodies.read(request, context) if route.takes else bytearray()
    # Watching for a hang-up would take a form's bytes from its handler.
    async with nullcontext() if route.form else bodies.until_hang_up(request, context):
        await writer.reply(await route.handler(Call(context, request, body)))


def _seconds(header: str) -> float:
    with suppress(ValueError):
        if (seconds := float(header)) > 0:
            return seconds
    raise wrong("X-Timeout", "it must be a number of seconds above 0.")


class _ResponseWriter:
    def __init__(self, context: RequestContext, send: Send) -> None:
        self._context, self._send = context, send
        self._begun: Reply | None = None

    async def reply(self, reply: Reply) -> None:
        if isinstance(reply.body, bytes):
            await self._begin(reply, {"content-length": str(len(reply.body))})
            # Written in slices, so that the deadline also ends a reply that is never read.
            for start in range(0, len(reply.body) or 1, _SLICE_BYTES):
                end = start + _SLICE_BYTES
                await self._write(reply.body[start:end], is_last=end >= len(reply.body))
            return
        async with aclosing(reply.body) as blocks:
            async for block in blocks:
                if not self._begun:
                    await self._begin(reply, {"x-accel-buffering": "no"})  # For nginx.
                await self._write(block)
                self._context.renew_deadline()
        await self._write(b"", is_last=True)

    async def refuse(self, refusal: Refusal, request: Request) -> None:
        """Send the error. Once a reply has begun, only an event stream can still carry one."""
        error = _error(refusal, request.scope["path"])
        reply = replies.of(error, refusal.status, refusal.headers)
        if refusal.status == 401:
            is_page = "text/html" in request.headers.get("accept", "")
            scheme = "Basic" if is_page else "Bearer"
            refusal.headers["www-authenticate"] = f'{scheme} realm="Batchwell"'
            if is_page and request.method == "GET":
                reply = reply._replace(body=_ASK_AGAIN, content_type="text/html; charset=utf-8")
        if not self._begun:
            await self.reply(reply)
        elif self._begun.content_type == replies.EVENTS:
            await self._write(replies.event("error", error), is_last=True)

    async def _begin(self, reply: Reply, more: Mapping[str, str]) -> None:
        self._begun, self._context.status = reply, reply.status
        own = {"content-type": reply.content_type, "x-request-id": self._context.id}
        headers = {**_COMMON_HEADERS, **own, **reply.headers, **more}
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": reply.status, "headers": pairs})

    async def _write(self, data: bytes, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})


def _error(refusal: Refusal, path: str) -> Any:
    return OipError(refusal.message) if error_type(path) is OipError else refusal.body
