"""The service by itself, around predictors that compute nothing."""

import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np
from redis import Redis

from benchmarks.bench import Bench, Lines, Service, race, rates, ratio, serving, spread
from benchmarks.peers.lineup import celery_app
from benchmarks.peers.recipe import CALLERS

_FREE_ROWS, _FREE_CALLS = 200_000, 4000
_ROW_S, _ROWS_A_WORKER = 0.001, 10_000
_OURS = "Batchwell"
_MIB = 2**20


def free(bench: Bench) -> Lines:
    texts = _repeated(bench, _FREE_ROWS)
    with serving(_model("Vectors")) as service:
        _embed(service, texts[:20_000])
        data = ("".join(texts).encode(), bytes(len(texts) * 384 * 4))
        before = _spent(service)
        _embed(service, texts)
        commands, size, cpu_s = (_spent(service) - before) / len(texts)
        runners = {
            _OURS: partial(_embed, service, texts),
            "raw Redis": partial(_move, service.redis, data),
        }
        seconds = race(runners, bench.rounds)
    speed = spread([len(texts) / each for each in seconds[_OURS]])
    yield "A predictor that costs nothing, rows/s", speed, ">= 100,000", ""
    against = ratio(seconds["raw Redis"], seconds[_OURS])
    yield "The same, against raw Redis", against, ">= 0.5x", rates(len(texts), seconds, "rows/s")
    detail = f"{commands:.3f} commands and {size:,.0f} bytes a row"
    yield "Redis's processor time for a row of a job", f"{cpu_s * 1e6:.1f} µs", "", detail


def calls(bench: Bench) -> Lines:
    singles = [[text] for text in _repeated(bench, _FREE_CALLS)]
    with serving(_model("Vectors")) as service, ThreadPoolExecutor(CALLERS) as pool:
        ask = partial(_embed, service)
        for what, each, rows in (
            ("One caller", map, singles[:500]),
            (f"{CALLERS} callers", pool.map, singles),
        ):
            before = _spent(service)
            seconds = race({what: lambda: list(each(ask, rows))}, bench.rounds)[what]  # noqa: B023
            commands, size, cpu_s = (_spent(service) - before) / len(rows) / bench.rounds
            detail = f"each: {commands:.0f} commands, {size:,.0f} bytes, {cpu_s * 1e6:,.0f} µs"
            speed = spread([len(rows) / took for took in seconds])
            yield f"{what} and a predictor that costs nothing, requests/s", speed, "", detail


def scaling(bench: Bench) -> Lines:
    seconds = {}
    for workers in (1, 4, 16):
        texts = _repeated(bench, workers * _ROWS_A_WORKER)
        with serving(_model("Vectors", f"options.row_s = {_ROW_S}"), workers) as service:
            _embed(service, texts[: len(texts) // 10])
            seconds[workers] = race({"": partial(_embed, service, texts)}, bench.rounds)[""]
        if workers > 1:
            shares = [100 * statistics.median(seconds[1]) / each for each in seconds[workers]]
            speeds = (n * _ROWS_A_WORKER / statistics.median(seconds[n]) for n in (workers, 1))
            detail = "{:,.0f} rows/s, and one worker {:,.0f}".format(*speeds)
            yield f"{workers} workers that wait, % of linear", spread(shares), ">= 90", detail


def array(bench: Bench) -> Lines:
    if bench.peers is None:
        return
    images, times = np.random.default_rng(0).random((32, 3, 224, 224), np.float32), 5

    def repeat(send: Any) -> None:
        for _ in range(times):
            np.testing.assert_array_equal(send(images), images[:, -1, -1, -1])

    with serving(_model("Corners")) as service, celery_app(bench.peers, solo=True) as plain:
        sends = {
            _OURS: service.client.infer,
            "pickle": lambda rows: plain.tasks["corners"].delay(rows).get(),
        }
        runners = {name: partial(repeat, send) for name, send in sends.items()}
        race(runners, 1)
        seconds = race(runners, bench.rounds)
    detail = rates(times * images.nbytes / 1e6, seconds, "MB/s")
    against = ratio(seconds["pickle"], seconds[_OURS])
    yield "A 19 MB array, against pickle in plain Celery", against, ">= 10x", detail


def chunks(bench: Bench) -> Lines:
    commands: dict[int, list[float]] = {200: [], 2000: []}

    def run(count: int) -> None:
        rows, before = np.arange(count * 8), _spent(service)
        np.testing.assert_array_equal(service.client.infer(rows), rows)
        commands[count].append((_spent(service) - before)[0])

    with serving(_model("Echo", "chunk_rows = 8")) as service:
        service.client.infer(np.arange(800))
        seconds = race({str(count): partial(run, count) for count in commands}, bench.rounds)
    pace = f"{2000 / statistics.median(seconds['2000']):,.0f} chunks/s"
    each = f"{statistics.median(commands[2000]) / 2000:.0f} commands a chunk"
    yield "2,000 chunks against 200, time", ratio(seconds["2000"], seconds["200"]), "<= 12x", pace
    yield "2,000 chunks against 200, commands", ratio(commands[2000], commands[200]), "<= 12x", each


def _model(predictor: str, settings: str = "") -> str:
    return f'predictor = "benchmarks.predictors:{predictor}"\n{settings}'


def _repeated(bench: Bench, rows: int) -> list[str]:
    return list(islice(cycle(bench.texts), rows))


def _embed(service: Service, texts: list[str]) -> None:
    vectors = service.client.infer(texts)
    assert vectors.shape[1] == 384 and vectors[:, 0].tolist() == list(map(len, texts))


def _move(redis: Redis, data: tuple[bytes, ...]) -> None:
    """Each in and out again, in values of 1 MiB, from one client that keeps none of it."""
    for view in (memoryview(each) for each in data):
        starts = range(0, len(view), _MIB)
        for at in starts:
            redis.set(f"raw:{at}", view[at : at + _MIB])
        assert sum(len(redis.getdel(f"raw:{at}") or b"") for at in starts) == len(view)


def _spent(service: Service) -> np.ndarray:
    """Redis's own counts of commands, bytes and processor seconds."""
    info: Any = service.redis.info()
    size = info["total_net_input_bytes"] + info["total_net_output_bytes"]
    cpu_s = info["used_cpu_sys"] + info["used_cpu_user"]
    return np.array([info["total_commands_processed"], size, cpu_s])
