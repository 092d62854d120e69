"""Plain Celery, on a Redis of its own."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from celery import Celery, chord

from batchwell.launch.redis_server import private_redis
from batchwell.system.ports import LOOPBACK, free_port
from benchmarks.peers import pieces
from benchmarks.peers.launch import Launched, launch, program
from benchmarks.peers.peer import Peer
from benchmarks.peers.programs.celery_tasks import make_app
from benchmarks.peers.recipe import Recipe

_SOLO = ["-P", "solo", "--without-gossip", "--without-mingle", "--without-heartbeat"]
_TIMEOUT_S = 600


@contextmanager
def celery_app(python: Path, solo: bool) -> Iterator[Celery]:
    """One worker, for the tasks that need no model."""
    with _cluster(python, [_SOLO if solo else []], {}) as (app, _):
        yield app


@contextmanager
def tutorial(python: Path, recipe: Recipe) -> Iterator[Peer]:
    # Celery's default is a process for each core, which on a GPU is a model for each core.
    with _cluster(python, [[]], recipe.variables()) as (app, launched):
        embed, join = app.tasks["embed"], app.tasks["join"]

        def job(texts: list[str]) -> np.ndarray:
            parts = [embed.s(piece) for piece in pieces.cut(texts, pieces.TUTORIAL_ROWS)]
            return np.array(chord(parts, app=app)(join.s()).get(_TIMEOUT_S), np.float32)

        def ask(text: str) -> np.ndarray:
            return np.array(embed.delay([text]).get(_TIMEOUT_S)[0], np.float32)

        (stats,) = app.control.inspect(limit=1, timeout=_TIMEOUT_S).stats().values()
        processes = stats["pool"]["max-concurrency"]
        # Each process loads on its first task, and is busy while the others take theirs.
        for result in [embed.delay(["load"]) for _ in range(2 * processes)]:
            result.get(_TIMEOUT_S)
        launched.wait_for_models(processes)
        yield Peer(job, ask)


@contextmanager
def best(python: Path, recipe: Recipe) -> Iterator[Peer]:
    workers = [[*_SOLO, "-n", f"solo{number}@peer"] for number in range(recipe.processes)]
    with _cluster(python, workers, recipe.variables(), is_best=True) as (app, launched):
        embed = app.tasks["embed_bytes"]

        def run(parts: list[list[str]]) -> Iterator[np.ndarray]:
            # A chord's callback would only send every vector through Redis once more.
            sent = [(embed.delay(part), len(part)) for part in parts]
            return (pieces.from_bytes(result.get(_TIMEOUT_S), rows) for result, rows in sent)

        launched.wait_for_models(recipe.processes)
        yield Peer(
            lambda texts: pieces.as_tasks(run, texts, recipe),
            lambda text: next(run([[text]]))[0],
        )


@contextmanager
def _cluster(
    python: Path, workers: list[list[str]], variables: dict[str, str], is_best: bool = False
) -> Iterator[tuple[Celery, Launched]]:
    port = free_port()
    url = f"redis://{LOOPBACK}:{port}/0"
    way = "best" if is_best else "defaults"
    commands = [program(python, "celery_tasks", url, way, *flags) for flags in workers]
    # Celery refuses to accept pickle as root without this.
    variables = variables | {"C_FORCE_ROOT": "1"}
    with (
        private_redis(port),
        launch(commands, variables) as launched,
        make_app(url, is_best) as app,
    ):
        launched.wait_until(lambda: len(app.control.ping(limit=len(workers))) == len(workers))
        try:
            yield app, launched
        finally:
            gc.collect()  # A result that outlives its Redis prints a traceback.
