"""Each measure checks its answers, and yields lines of (what, figure, target, detail)."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from celery import Celery, chord
from sentence_transformers import SentenceTransformer

from batchwell import batches, settings
from batchwell.runtime.model import Model
from batchwell.runtime.protocol import Load
from batchwell.runtime.scheduler import Lane, Scheduler
from benchmarks.bench import FOLDER, Bench, race, rates, ratio

Lines = Iterator[tuple[str, str, str, str]]
_Runner = Callable[[list[str]], Any]

_JOB_ROWS, _SINGLES, _CALLERS, _PLAIN_CHUNK_ROWS = 2048, 640, 32, 256
_WARM_UP_ROWS = 300
_OURS = "Batchwell"


def accuracy(bench: Bench) -> Lines:
    reference = SentenceTransformer(settings.DEFAULT_SOURCE, device="cpu").encode(bench.texts)
    for model, target in (("minilm", ">= 0.999"), ("minilm-fp32", ">= 0.99999")):
        lowest = _lowest_cosine(bench.client.infer(bench.texts, model), reference)
        detail = f"{len(reference):,} rows at {_served(bench, model).precision}"
        yield f"Lowest cosine to sentence-transformers, {model}", f"{lowest:.7f}", target, detail


def job(bench: Bench) -> Lines:
    texts = bench.texts[:_JOB_ROWS]
    (worker,) = bench.app.link.router.cluster().workers
    chosen = settings.load(FOLDER / "batchwell.toml").models["minilm"]
    model = Model(Load("minilm", chosen, worker.device, str(FOLDER)))
    encoder = SentenceTransformer(settings.DEFAULT_SOURCE)
    runners: dict[str, _Runner] = {
        _OURS: bench.client.infer,
        "in process": partial(_in_process, model),
        "encode": encoder.encode,
    }
    runners |= {name: partial(_plain_chord, app) for name, app in bench.peers.items()}
    seconds = _race(bench, runners, texts)
    yield (
        "A job, against the same predictor in process",
        ratio(seconds["in process"], seconds[_OURS]),
        ">= 0.9x",
        rates(len(texts), seconds, "rows/s"),
    )
    yield "A job, against `encode` in process", ratio(seconds["encode"], seconds[_OURS]), "", ""
    yield from _against_peers(bench, "A job, against a plain chord", seconds, ">= 2.5x", "")


def callers(bench: Bench) -> Lines:
    texts = bench.texts[:_SINGLES]
    asks = {_OURS: lambda text: bench.client.infer([text])[0]}
    asks |= {name: partial(_plain_request, app) for name, app in bench.peers.items()}
    with ThreadPoolExecutor(_CALLERS) as pool:

        def ask_all(ask: Callable[[str], Any], rows: list[str]) -> list[Any]:
            return list(pool.map(ask, rows))

        seconds = _race(bench, {name: partial(ask_all, ask) for name, ask in asks.items()}, texts)
    detail = rates(len(texts), seconds, "requests/s")
    yield from _against_peers(bench, "32 callers, against plain Celery", seconds, ">= 2x", detail)


def array(bench: Bench) -> Lines:
    images = np.random.default_rng(0).random((32, 3, 224, 224), np.float32)
    times = 5

    def repeat(send: Callable[[], Any]) -> None:
        for _ in range(times):
            np.testing.assert_array_equal(send(), images[:, -1, -1, -1])

    def pickled(app: Celery) -> Any:
        return app.tasks["corners"].delay(images).get()

    sends = {_OURS: partial(bench.client.infer, images, "corners")}
    sends |= {name: partial(pickled, app) for name, app in bench.peers.items()}
    for send in sends.values():
        send()
    seconds = race({name: partial(repeat, send) for name, send in sends.items()}, bench.rounds)
    detail = rates(times * images.nbytes / 1e6, seconds, "MB/s")
    yield from _against_peers(bench, "A 19 MB array, against pickle", seconds, ">= 10x", detail)


def latency(bench: Bench) -> Lines:
    texts = bench.texts[:_SINGLES]
    idle: list[float] = []
    busy: list[float] = []
    before, started = _served(bench, "minilm").micro_batches, time.perf_counter()
    bench.client.infer(bench.texts[:_JOB_ROWS])
    micro_batch_s = time.perf_counter() - started
    micro_batch_s /= _served(bench, "minilm").micro_batches - before
    for turn in range(bench.rounds):
        sample = texts[turn :: bench.rounds][:100]
        idle += _one_by_one(bench, sample)
        filler = bench.client.submit(list(itertools.islice(itertools.cycle(texts), 100_000)))
        while not filler.progress().done:
            time.sleep(0.05)
        busy += _one_by_one(bench, sample)
        assert filler.progress().state == "pending", "the job ended too soon to fill the worker"
        filler.forget()
        bench.client.infer(texts[:300])  # A job behind it, so the worker is idle after this.
    idle_ms, busy_ms = (np.percentile(seconds, 95) * 1e3 for seconds in (idle, busy))
    yield (
        "A request's p95 while a job fills the worker",
        f"{busy_ms:.0f} ms",
        f"<= {idle_ms + 2e3 * micro_batch_s:.0f} ms",
        f"idle p95 {idle_ms:.0f} ms, mean micro-batch {micro_batch_s * 1e3:.0f} ms",
    )


def chunks(bench: Bench) -> Lines:
    commands: dict[int, list[float]] = {200: [], 2000: []}

    def run(count: int) -> None:
        rows, before = np.arange(count * 8), _commands(bench)
        np.testing.assert_array_equal(bench.client.infer(rows, "echo"), rows)
        commands[count].append(_commands(bench) - before)

    seconds = race({str(count): partial(run, count) for count in commands}, bench.rounds)
    pace = f"{2000 / statistics.median(seconds['2000']):,.0f} chunks/s"
    each = f"{statistics.median(commands[2000]) / 2000:.0f} commands a chunk"
    yield "2,000 chunks against 200, time", ratio(seconds["2000"], seconds["200"]), "<= 12x", pace
    yield "2,000 chunks against 200, commands", ratio(commands[2000], commands[200]), "<= 12x", each


ALL = {f.__name__: f for f in (accuracy, job, callers, array, latency, chunks)}


def _against_peers(
    bench: Bench, what: str, seconds: dict[str, list[float]], target: str, detail: str
) -> Lines:
    for name in bench.peers:
        yield f"{what} ({name})", ratio(seconds[name], seconds[_OURS]), target, detail
        target = detail = ""


def _in_process(model: Model, texts: list[str]) -> Any:
    """The predictor at its best: every row tokenised at once and sorted by length."""
    rows, costs = model.prepare(texts, {})
    scheduler: Scheduler[int] = Scheduler(model.budget, time.monotonic)
    scheduler.add(0, Lane.BULK, None, costs)
    places = [cut[0][1] for cut in iter(scheduler.cut, [])]
    outputs = batches.join([model.predict(batches.take(rows, which), {}) for which in places])
    return batches.take(outputs, np.argsort(np.concatenate(places)))


def _plain_chord(app: Celery, texts: list[str]) -> Any:
    starts = range(0, len(texts), _PLAIN_CHUNK_ROWS)
    parts = [app.tasks["embed"].s(texts[at : at + _PLAIN_CHUNK_ROWS]) for at in starts]
    return chord(parts, app=app)(app.tasks["join"].s()).get()


def _plain_request(app: Celery, text: str) -> Any:
    return app.tasks["embed"].delay([text]).get()[0]


def _one_by_one(bench: Bench, texts: list[str]) -> Iterator[float]:
    # Random gaps, or each request would arrive at the same point of a micro-batch.
    for text, gap in zip(texts, np.random.default_rng(0).uniform(0, 0.1, len(texts)), strict=True):
        time.sleep(gap)
        started = time.perf_counter()
        bench.client.infer([text])
        yield time.perf_counter() - started


def _race(bench: Bench, runners: dict[str, _Runner], texts: list[str]) -> dict[str, list[float]]:
    """After a short run that warms each of them, and checks that their answers agree."""
    ours, *others = (run(texts[:_WARM_UP_ROWS]) for run in runners.values())
    assert all(_lowest_cosine(ours, theirs) >= 0.999 for theirs in others)
    return race({name: partial(run, texts) for name, run in runners.items()}, bench.rounds)


def _lowest_cosine(first: Any, second: Any) -> float:
    a, b = np.asarray(first, np.float64), np.asarray(second, np.float64)
    return float(np.min((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)))


def _served(bench: Bench, model: str) -> Any:
    time.sleep(0.2)  # For the worker's next report.
    return bench.app.link.router.cluster().workers[0].models[model]


def _commands(bench: Bench) -> int:
    stats: Any = bench.app.link.redis.info("stats")
    return int(stats["total_commands_processed"])
