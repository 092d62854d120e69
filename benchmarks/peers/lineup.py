"""Every peer twice: as its tutorial has it, and tuned on this machine."""

import atexit
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.peers import infinity as infinity_peer
from benchmarks.peers import over_celery, over_http, over_pipe
from benchmarks.peers.over_celery import celery_app
from benchmarks.peers.peer import Entry, Peer, Started
from benchmarks.peers.recipe import CALLERS, Recipe

__all__ = ["Entry", "Peer", "celery_app", "lineup"]

_WARM_UP_ROWS = 64


def lineup(
    python: Path,
    source: str,
    device: str,
    precision: str,
    sample: list[str],
    infinity: Path | None = None,
) -> list[Entry]:
    """`python` and `infinity` are interpreters. This tunes on `sample`, so keep the cores free."""
    folder = tempfile.mkdtemp(prefix="peer-models-")
    atexit.register(shutil.rmtree, folder)
    # A peer runs in a folder of its own.
    plain = Recipe(str(Path(source).absolute()) if Path(source).exists() else source, device)
    with over_pipe.calling("tuner", python, plain) as tune:
        best, engines = tune(precision, sample, folder)

    def entry(name: str, start: Callable[[Recipe], Started], recipe: Recipe, setup: str) -> Entry:
        return Entry(name, recipe.is_best, setup, lambda: _warmed(start(recipe), sample))

    in_process = partial(over_pipe.library, "in_process", python)
    ray_data = partial(over_pipe.library, "ray_data", python)
    litserve = partial(over_http.server, "litserve_app", python)
    mosec = partial(over_http.server, "mosec_app", python)
    batching = f"{best}, dynamic batching, raw bytes"
    entries = [
        entry("sentence-transformers", in_process, plain, "`encode`"),
        entry("sentence-transformers", in_process, best, str(best)),
        entry("Celery", partial(over_celery.tutorial, python), plain, "a chord, prefork, JSON"),
        entry("Celery", partial(over_celery.best, python), best, f"{best}, solo, msgpack"),
        entry("Ray Data", ray_data, plain, "`map_batches`"),
        entry("Ray Data", ray_data, best, str(best)),
        entry("LitServe", litserve, plain, "1 process, JSON"),
        entry("LitServe", litserve, best, batching),
        entry("Mosec", mosec, plain, "1 process, JSON"),
        entry("Mosec", mosec, best, batching),
    ]
    if infinity:
        start = partial(infinity_peer.server, infinity)
        tuned = infinity_peer.tune(infinity, engines, sample)
        entries.append(entry("Infinity", start, plain, "torch, JSON"))
        entries.append(entry("Infinity", start, tuned, f"{tuned}, base64"))
    return entries


@contextmanager
def _warmed(started: Started, sample: list[str]) -> Iterator[Peer]:
    with started as peer:
        peer.job(sample[:_WARM_UP_ROWS])
        if peer.ask:
            with ThreadPoolExecutor(CALLERS) as callers:
                list(callers.map(peer.ask, sample[:CALLERS]))
        yield peer
