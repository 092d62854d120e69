"""How a route is declared. The OpenAPI document is made from the same declarations."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from starlette.requests import Request

from batchwell.api import decoding
from client.gateway import bodies
from client.gateway.gateway import Gateway, RequestContext
from client.gateway.replies import JSON, Reply

T = TypeVar("T")


class Call(NamedTuple):
    context: RequestContext
    request: Request
    body: bytearray

    @property
    def gateway(self) -> Gateway:
        return self.context.gateway

    async def json(self, kind: type[T]) -> T:
        return await bodies.off_the_loop(len(self.body), decoding.decode, self.body, kind)

    def query(self, kind: type[T]) -> T:
        return decoding.from_texts(dict(self.request.query_params), kind)


Handler = Callable[[Call], Awaitable[Reply]]


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Handler
    """The handler's docstring is the route's description."""
    takes: type | None = None
    form: type | None = None
    """A multipart body, in place of `takes`. The handler reads it as it comes."""
    query: type | None = None
    gives: Any = None
    content_type: str = JSON
    other_type: str | None = None
    """The content type of its answer if the request asks for another form."""
    status: int = 200
    is_work: bool = False
    """Whether its requests count towards the concurrency limit."""
    is_polled: bool = False
    """Whether to keep its routine answers, 200 and 503, out of the log."""
    is_open: bool = False
    """Whether it answers without an API key."""
    is_for_page: bool = False
    """Whether our own pages may call it with a browser's password, which otherwise only reads."""

    @property
    def name(self) -> str:
        return f"{self.method}:{self.path}"


class Routes(list[Route]):
    def __init__(self, title: str) -> None:
        self.title = title

    def add(self, method: str, *paths: str, **traits: Any) -> Callable[[Handler], Handler]:
        def declare(handler: Handler) -> Handler:
            self.extend(Route(method, path, handler, **traits) for path in paths)
            return handler

        return declare
