"""The peers that are HTTP servers, behind a client that takes little of the CPU from them."""

import http.client
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from batchwell.launch.children import is_listening
from batchwell.system.ports import LOOPBACK, free_port
from benchmarks.peers import pieces
from benchmarks.peers.launch import launch, program
from benchmarks.peers.peer import Peer
from benchmarks.peers.recipe import CALLERS, Recipe

_TIMEOUT_S = 300
_TUTORIAL_IN_FLIGHT = 4
_CPU_REQUEST_ROWS = 8


class Endpoint:
    """A lasting connection for each thread. http.client sets TCP_NODELAY by itself."""

    def __init__(self, port: int, path: str) -> None:
        self._port, self._path = port, path
        self._connections: dict[int, http.client.HTTPConnection] = {}

    def post(self, body: object) -> bytes:
        thread = threading.get_ident()
        if thread not in self._connections:
            self._connections[thread] = http.client.HTTPConnection(LOOPBACK, self._port, _TIMEOUT_S)
        connection = self._connections[thread]
        try:
            return self._exchange(connection, body)
        except ConnectionError:  # Servers hang up on a connection that has been idle.
            connection.close()
            return self._exchange(connection, body)

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    def _exchange(self, connection: http.client.HTTPConnection, body: object) -> bytes:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", self._path, msgspec.json.encode(body), headers)
        response = connection.getresponse()
        reply = response.read()
        if response.status != http.HTTPStatus.OK:
            raise RuntimeError(f"{self._path} answered {response.status}: {reply[:200]!r}")
        return reply


@contextmanager
def server(name: str, python: Path, recipe: Recipe) -> Iterator[Peer]:
    port = free_port()
    # Twice what the processes can batch, so that each finds its next batch waiting.
    in_flight = 2 * CALLERS if recipe.is_best else _TUTORIAL_IN_FLIGHT
    with (
        launch([program(python, name, LOOPBACK, port)], recipe.variables()) as launched,
        closing(Endpoint(port, "/embed")) as endpoint,
        ThreadPoolExecutor(in_flight) as senders,
    ):

        def embed(texts: list[str]) -> np.ndarray:
            reply = endpoint.post({"texts": texts})
            if recipe.is_best:
                return pieces.from_bytes(reply, len(texts))
            return np.array(msgspec.json.decode(reply)["vectors"], np.float32)

        def job(texts: list[str]) -> np.ndarray:
            run = partial(senders.map, embed)
            if not recipe.is_best:
                return pieces.as_given(run, texts)
            # The server joins requests, and a few large ones would all go to one process.
            rows = _CPU_REQUEST_ROWS if recipe.is_on_cpu else recipe.job_batch
            return pieces.longest_first(run, texts, rows)

        launched.wait_for_models(recipe.processes)
        launched.wait_until(partial(is_listening, port))
        yield Peer(job, lambda text: embed([text])[0])
