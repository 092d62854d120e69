"""Infinity, which has its own engines and batching, and so its own tuning."""

import base64
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from batchwell.launch.children import is_listening
from batchwell.system.ports import LOOPBACK, free_port
from benchmarks.peers import pieces
from benchmarks.peers.launch import launch
from benchmarks.peers.over_http import Endpoint
from benchmarks.peers.peer import Peer
from benchmarks.peers.recipe import CALLERS, DTYPES, Recipe

_CPU_BATCHES, _GPU_BATCHES = (2, 4, 8), (32, 128, 256)
_IN_FLIGHT = 4


def tune(python: Path, engines: Sequence[Recipe], sample: list[str]) -> Recipe:
    """One server holds every candidate, as a start takes longer than a trial."""
    sizes = _CPU_BATCHES if engines[0].is_on_cpu else _GPU_BATCHES
    candidates = [replace(engine, job_batch=size) for engine in engines for size in sizes]
    with _serving(python, candidates) as peers, ThreadPoolExecutor(CALLERS) as callers:

        def seconds(peer: Peer) -> float:
            # One batch size must do for both a job and single requests.
            assert peer.ask
            peer.job(sample[:8])
            started = time.perf_counter()
            peer.job(sample)
            list(callers.map(peer.ask, sample[: len(sample) // 2]))
            return time.perf_counter() - started

        return candidates[np.argmin([seconds(peer) for peer in peers])]


@contextmanager
def server(python: Path, recipe: Recipe) -> Iterator[Peer]:
    with _serving(python, [recipe]) as (peer,):
        yield peer


@contextmanager
def _serving(python: Path, recipes: Sequence[Recipe]) -> Iterator[list[Peer]]:
    port = free_port()
    command = [str(python.absolute().with_name("infinity_emb")), "v2"]
    command += ["--host", LOOPBACK, "--port", str(port)]
    if recipes[0].is_best:
        command += ["--log-level", "warning"]
    for number, recipe in enumerate(recipes):
        command += ["--served-model-name", str(number), *_flags(recipe)]
    # With Optimum 2 it finds a local ONNX file only in the folder where it runs.
    place = next(({"cwd": recipe.source} for recipe in recipes if recipe.onnx_file), {})
    with (
        launch([command], {"INFINITY_HOME": "."}, **place) as launched,
        closing(Endpoint(port, "/embeddings")) as endpoint,
        ThreadPoolExecutor(_IN_FLIGHT) as senders,
    ):
        launched.wait_until(partial(is_listening, port))
        yield [_peer(endpoint, senders, str(n), r.is_best) for n, r in enumerate(recipes)]


def _flags(recipe: Recipe) -> list[str]:
    source = "." if recipe.onnx_file else recipe.source
    # Its own warm-up is a benchmark that takes many seconds, and every peer is warmed anyway.
    flags = ["--model-id", source, "--no-model-warmup"]
    flags += ["--device", recipe.device.partition(":")[0]]
    if recipe.is_best:
        flags += ["--engine", "optimum" if recipe.onnx_file else "torch"]
        flags += ["--dtype", DTYPES[recipe.precision], "--batch-size", str(recipe.job_batch)]
        # The tuner has chosen how far to optimise the graph.
        flags += ["--pooling-method", "mean", "--onnx-disable-optimize"]
    return flags


def _peer(endpoint: Endpoint, senders: ThreadPoolExecutor, model: str, is_best: bool) -> Peer:
    def embed(texts: list[str]) -> np.ndarray:
        form = "base64" if is_best else "float"
        reply = endpoint.post({"model": model, "input": texts, "encoding_format": form})
        rows = [row["embedding"] for row in msgspec.json.decode(reply)["data"]]
        if is_best:
            return pieces.from_bytes(b"".join(map(base64.b64decode, rows)), len(rows))
        return np.array(rows, np.float32)

    send = pieces.longest_first if is_best else pieces.as_given
    job = partial(send, partial(senders.map, embed), rows=pieces.TUTORIAL_ROWS)
    return Peer(job, lambda text: embed([text])[0])
