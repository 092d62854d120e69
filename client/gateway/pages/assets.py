"""The pages' static files: our own, and Swagger UI's from the package that ships it."""

import asyncio
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from batchwell.api.refusals import Refusal
from client.gateway.replies import Reply
from client.gateway.routes import Call, Routes

routes = Routes("Pages")

_OURS = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
# Only its files are used. Importing it would load Flask.
_VIEWER = "flask-swagger-ui"


def _reply(file: Path, headers: Mapping[str, str] = {}) -> Reply:
    return Reply(file.read_bytes(), f"{_TYPES[file.suffix]}; charset=utf-8", headers=headers)


def _serve_ours(path: str, file: Path) -> None:
    reply = _reply(file)

    @routes.add("GET", path, is_polled=True)
    async def ours(call: Call) -> Reply:
        return reply


def _serve_viewers(name: str) -> None:
    def read() -> Reply:
        try:
            file = metadata.distribution(_VIEWER).locate_file(f"flask_swagger_ui/dist/{name}")
        except metadata.PackageNotFoundError:
            raise Refusal(404, f"The viewer is not installed: pip install {_VIEWER}") from None
        return _reply(Path(str(file)), {"cache-control": "private, max-age=3600"})

    @routes.add("GET", f"/pages/{name}", is_polled=True)
    async def viewers(call: Call) -> Reply:
        return await asyncio.to_thread(read)


_serve_ours("/", _OURS / "status.html")
_serve_ours("/docs", _OURS / "docs.html")
for _file in (*_OURS.glob("*.css"), *_OURS.glob("*.js")):
    _serve_ours(f"/pages/{_file.name}", _file)
for _name in ("swagger-ui-bundle.js", "swagger-ui.css"):
    _serve_viewers(_name)
