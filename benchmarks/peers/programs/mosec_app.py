"""Mosec around sentence-transformers."""

import sys
from typing import Any

from mosec import Server, Worker

from benchmarks.peers.programs import encoder
from benchmarks.peers.recipe import Recipe

_WAIT_MS = 2
# Its default of 3 s fails a job's requests while they queue.
_TIMEOUT_MS = 300_000


class _Worker(Worker):
    def __init__(self) -> None:
        super().__init__()
        self.recipe = Recipe.inherited()
        encoder.load(self.recipe)


class Tutorial(_Worker):
    def forward(self, request: Any) -> Any:
        return {"vectors": encoder.encode(self.recipe, request["texts"]).tolist()}


class Best(_Worker):
    resp_mime_type = "application/octet-stream"

    def forward(self, requests: list[Any]) -> list[bytes]:
        return encoder.encode_requests(self.recipe, [request["texts"] for request in requests])

    def serialize(self, vectors: bytes) -> bytes:
        return vectors


def main(host: str, port: str) -> None:
    recipe = Recipe.inherited()
    # Mosec takes its settings from the command line.
    sys.argv[1:] = ["--address", host, "--port", port, "--timeout", str(_TIMEOUT_MS)]
    server = Server()
    if recipe.is_best:
        server.append_worker(Best, recipe.processes, recipe.group, _WAIT_MS, route="/embed")
    else:
        server.append_worker(Tutorial, route="/embed")
    server.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
