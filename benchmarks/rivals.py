"""Batchwell and its peers in turn, on the same rows: a job, 32 callers, and one caller."""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sentence_transformers import SentenceTransformer

from benchmarks import ceiling, chart
from benchmarks.bench import Bench, Lines, lowest_cosine, ratio, serving, spread
from benchmarks.peers.lineup import Entry, Peer, lineup
from benchmarks.peers.recipe import CALLERS

_TUNING_ROWS, _SINGLES = 256, 80
_LOWEST_COSINE = 0.999


class Turn(NamedTuple):
    job: float
    """Rows a second."""
    callers: float
    """Requests a second. The three figures for requests are NaN for a library."""
    p95_ms: float
    alone_ms: float
    cosine: float


class Crowd(NamedTuple):
    per_s: float
    seconds: tuple[float, ...]
    """Each request's."""
    cosine: float


class Duel(NamedTuple):
    """Speeds drift on a shared machine, so a peer is compared with our turn next to its own."""

    ours: Turn
    theirs: Turn


def peers(bench: Bench) -> Lines:
    texts, encoder = bench.texts[: bench.rows], SentenceTransformer(bench.source)
    reference, work = encoder.encode(texts), ceiling.operations(bench.source, texts) / len(texts)
    duels: dict[Entry, list[Duel]] = defaultdict(list)
    turns, ceilings = [], []
    with serving(bench.embedding()) as service:
        infer, choice = service.client.infer, service.served().choice
        assert choice
        ours = Peer(infer, lambda text: infer([text])[0])
        entries = _entries(bench, encoder, service.device, choice.precision)
        for entry in entries * bench.rounds:
            with entry.start() as peer:
                peer.job(texts[:_TUNING_ROWS])
                theirs = _take_turn(peer, texts, reference)
            if entry.is_best or entry is entries[0]:  # The others' defaults decide no target.
                ours.job(texts[:_TUNING_ROWS])
                turns.append(_take_turn(ours, texts, reference))
                ceilings.append(ceiling.operations_per_s(service.device, choice.precision) / work)
            duels[entry].append(Duel(turns[-1], theirs))
            print(name_of(entry), duels[entry][-1], file=sys.stderr)
    setup = f"{choice.runtime}, {choice.precision}, {choice.batch_tokens} tokens"
    everyone = {("Batchwell", setup): turns}
    everyone |= {(name_of(e), e.setup): [duel.theirs for duel in each] for e, each in duels.items()}
    bench.appendix.append(_table(everyone))
    if bench.chart:
        bench.chart.write_text(_chart(everyone, statistics.median(ceilings)))

    yield (
        "A job, against `encode` with defaults",
        _lead(duels[entries[0]], "job"),
        ">= 4x with bf16",
        "",
    )
    detail = f"{statistics.median(ceilings):,.0f} rows/s, of {work / 1e9:.2f} GFLOP each"
    shares = [100 * turn.job / most for turn, most in zip(turns, ceilings, strict=True)]
    yield "A job, as a share of the ceiling, %", spread(shares), ">= 75 with bf16", detail
    shares = [100 * turn.callers / turn.job for turn in turns]
    yield f"{CALLERS} callers, as a share of a job's rate, %", spread(shares), ">= 80", ""
    yield from _against_the_fastest(duels)


def _against_the_fastest(duels: dict[Entry, list[Duel]]) -> Lines:
    def fastest(figure: str, best: Callable[..., Any] = max) -> Entry | None:
        medians = {
            entry: statistics.median(getattr(duel.theirs, figure) for duel in each)
            for entry, each in duels.items()
        }
        return best((e for e in duels if not np.isnan(medians[e])), key=medians.get, default=None)

    if (entry := fastest("job")) and len(duels) > 1:
        yield (
            "A job, against the fastest peer",
            _lead(duels[entry], "job"),
            ">= 1.5x",
            name_of(entry),
        )
    if entry := fastest("callers"):
        what = f"{CALLERS} callers, against the fastest peer"
        yield f"{what}: rate", _lead(duels[entry], "callers"), ">= 2.5x", name_of(entry)
        yield f"{what}: p95", _lead(duels[entry], "p95_ms"), "< 1x", name_of(entry)
    if entry := fastest("alone_ms", min):
        what = "One caller's median latency, against the fastest peer's"
        yield what, _lead(duels[entry], "alone_ms"), "<= 1x", name_of(entry)


def _entries(bench: Bench, encoder: Any, device: str, precision: str) -> list[Entry]:
    if bench.peers is None:
        alone = Peer(encoder.encode)
        return [Entry("sentence-transformers", False, "`encode`", lambda: nullcontext(alone))]
    sample = bench.texts[-_TUNING_ROWS:]
    return lineup(bench.peers, bench.source, device, precision, sample, bench.infinity)


def _take_turn(peer: Peer, texts: list[str], reference: np.ndarray) -> Turn:
    seconds, vectors = _timed(peer.job, texts)
    turn = Turn(len(texts) / seconds, np.nan, np.nan, np.nan, _checked(vectors, reference))
    if ask := peer.ask:
        many = crowd(ask, texts[: len(texts) // 2], reference)
        alone = crowd(ask, texts[:_SINGLES], reference, callers=1)
        turn = turn._replace(
            callers=many.per_s,
            p95_ms=1e3 * float(np.percentile(many.seconds, 95)),
            alone_ms=1e3 * statistics.median(alone.seconds),
            cosine=min(turn.cosine, many.cosine, alone.cosine),
        )
    return turn


def crowd(
    ask: Callable[[str], Any], texts: list[str], reference: np.ndarray, callers: int = CALLERS
) -> Crowd:
    with ThreadPoolExecutor(callers) as pool:
        took, answers = _timed(lambda rows: list(pool.map(partial(_timed, ask), rows)), texts)
    seconds, vectors = zip(*answers, strict=True)
    return Crowd(len(texts) / took, seconds, _checked(vectors, reference))


def _checked(vectors: Any, reference: np.ndarray) -> float:
    cosine = lowest_cosine(vectors, reference[: len(vectors)])
    assert cosine >= _LOWEST_COSINE, f"a row's cosine to fp32 is {cosine}"
    return cosine


def _timed(run: Callable[[Any], Any], given: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    found = run(given)
    return time.perf_counter() - started, found


def name_of(entry: Entry) -> str:
    return f"{entry.name}, {'best' if entry.is_best else 'defaults'}"


def _lead(duels: list[Duel], figure: str) -> str:
    return ratio(*([getattr(turn, figure) for turn in side] for side in zip(*duels, strict=True)))


def _table(everyone: dict[tuple[str, str], list[Turn]]) -> list[tuple[str, ...]]:
    heads = ("Job, rows/s", f"{CALLERS} callers, requests/s", "Their p95, ms", "One caller, ms")
    table: list[tuple[str, ...]] = [("System", "Setup", *heads, "Lowest cosine")]
    for names, turns in everyone.items():
        *figures, cosines = zip(*turns, strict=True)
        cells = ("" if np.isnan(values[0]) else spread(values) for values in figures)
        table.append((*names, *cells, f"{min(cosines):.6f}"))
    return table


def _chart(everyone: dict[tuple[str, str], list[Turn]], most: float) -> str:
    def medians(figure: str) -> list[float]:
        return [statistics.median(getattr(t, figure) for t in turns) for turns in everyone.values()]

    panels = {"A job, rows/s": medians("job"), f"{CALLERS} callers, requests/s": medians("callers")}
    return chart.bars([name for name, _ in everyone], panels, most)
