"""The gateway: against other HTTP servers, and at twice the load that it can carry."""

import asyncio
import base64
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import closing
from typing import Any

import aiohttp
import msgspec
import numpy as np
import psutil
from sentence_transformers import SentenceTransformer

from batchwell.system.ports import LOOPBACK, free_port
from benchmarks import rivals
from benchmarks.bench import Bench, Lines, lowest_cosine, ratio, serving, spread
from benchmarks.peers.lineup import Entry, lineup
from benchmarks.peers.over_http import Endpoint
from benchmarks.peers.recipe import CALLERS

_PATH = "/v1/embeddings"
_OVERLOAD_S, _WINDOW_S = 60, 10
# Enough to keep the model full, and within the default concurrency limit.
_SATURATING_CALLERS = 128


def http(bench: Bench) -> Lines:
    if bench.peers is None:
        return
    texts, port = bench.texts[: bench.rows // 2], free_port()
    reference = SentenceTransformer(bench.source).encode(texts)
    rates: dict[Entry, list[tuple[float, float]]] = defaultdict(list)
    with serving(bench.embedding()) as service, closing(Endpoint(port, _PATH)) as endpoint:
        service.cluster.start_gateway(port)
        precision = service.served().precision or "fp32"
        every = lineup(bench.peers, bench.source, service.device, precision, bench.texts[-256:])

        def rate(ask: Callable[[str], Any]) -> float:
            rivals.crowd(ask, texts[: 2 * CALLERS], reference)
            return rivals.crowd(ask, texts, reference).per_s

        for entry in [e for e in every if e.name in ("LitServe", "Mosec")] * bench.rounds:
            with entry.start() as peer:
                assert peer.ask
                theirs = rate(peer.ask)
            rates[entry].append((rate(lambda text: _vector(endpoint.post(_body(text)))), theirs))
    for entry, pairs in rates.items():
        ours, others = map(list, zip(*pairs, strict=True))
        detail = f"requests/s: Batchwell {spread(ours)}, {entry.setup} {spread(others)}"
        what = f"{CALLERS} HTTP callers at {precision}, against {rivals.name_of(entry)}"
        yield what, ratio(ours, others), ">= 1.3x", detail


def overload(bench: Bench) -> Lines:
    texts, port = list(dict.fromkeys(bench.texts))[: bench.rows], free_port()
    with serving(bench.embedding()) as service:
        reference = service.client.infer(texts)
        process = psutil.Process(service.cluster.start_gateway(port).pid)
        with closing(Endpoint(port, _PATH)) as endpoint:

            def ask(text: str) -> Any:
                return _vector(endpoint.post(_body(text)))

            capacity = rivals.crowd(ask, texts, reference, _SATURATING_CALLERS).per_s
        answers, memory, took = asyncio.run(_flood(port, texts, 2 * capacity, process))
    statuses = Counter(status for _, status, _ in answers)
    assert statuses.keys() <= {200, 429}, statuses
    rows, vectors = zip(
        *((row, vector) for row, status, vector in answers if status == 200), strict=True
    )
    detail = f"{len(answers) / took:,.0f} requests/s for {took:.0f} s; capacity {capacity:,.0f}"
    yield (
        "At twice its capacity: shed with 429",
        f"{statuses[429] / len(answers):.0%}",
        "the excess",
        detail,
    )
    cosine = lowest_cosine(vectors, reference[list(rows)])
    detail = f"{statuses[200]:,} answers, {statuses[200] / took:,.0f} a second"
    yield "The accepted requests' lowest cosine", f"{cosine:.6f}", ">= 0.999", detail
    early, late = np.mean(memory[_WINDOW_S : 2 * _WINDOW_S]), np.mean(memory[-_WINDOW_S:])
    detail = f"MB: {early / 1e6:.1f} and {late / 1e6:.1f}"
    yield (
        "The gateway's memory: the last 10 s against the second",
        f"{late / early:.2f}x",
        "flat",
        detail,
    )


async def _flood(
    port: int, texts: list[str], per_s: float, process: psutil.Process
) -> tuple[list[tuple[int, int, Any]], list[int], float]:
    """Each request's row, status and vector; the memory at each second; and the time of sending."""

    async def ask(row: int) -> tuple[int, int, Any]:
        async with session.post(
            f"http://{LOOPBACK}:{port}{_PATH}", json=_body(texts[row])
        ) as reply:
            body = await reply.read()
            return row, reply.status, _vector(body) if reply.ok else None

    asked, memory, began = [], list[int](), time.monotonic()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        for number in range(int(per_s * _OVERLOAD_S)):
            await asyncio.sleep(began + number / per_s - time.monotonic())
            asked.append(asyncio.create_task(ask(number % len(texts))))
            if number / per_s >= len(memory):
                memory.append(process.memory_info().rss)
        took = time.monotonic() - began
        return await asyncio.gather(*asked), memory, took


def _body(text: str) -> dict[str, str]:
    return {"input": text, "encoding_format": "base64"}


def _vector(reply: bytes) -> Any:
    packed = msgspec.json.decode(reply)["data"][0]["embedding"]
    return np.frombuffer(base64.b64decode(packed), np.float32)
