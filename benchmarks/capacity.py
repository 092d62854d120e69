"""python -m benchmarks.capacity [MEASURE ...]: `load` and `tune`, against theory and at work."""

import itertools
import json
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np

from batchwell.celery_ext.app import App
from batchwell.config.profiles import Profile
from batchwell.config.split import CPU, Split
from batchwell.data import batches, wire
from batchwell.data.batches import Batch
from batchwell.launch.cluster import LocalCluster
from benchmarks.bench import Lines, print_table, serving
from benchmarks.recommenders import shapes
from client.capacity import generator, search
from client.capacity.queries import Sizes
from client.capacity.search import Found
from client.capacity.tuner import Tuner, config_lines

_WAITS = 'predictor = "benchmarks.predictors:Waits"\n'
_RECOMMENDER = 'predictor = "benchmarks.recommenders.predictor:Recommender"\n'
_SIZES = Sizes.parse("lognormal:64,0.8", 512)
_STATIC = Split(piece_rows=25)
_REPEATS = 2


def theory() -> Lines:
    """One server, random arrivals and a fixed service time: an M/D/1 queue."""
    service_s, duration_s, loads = 0.05, 150, (0.3, 0.5, 0.7)
    model = f"{_WAITS}options = {{ call_s = {service_s} }}\nmax_batch_rows = 1"

    def measure(url: str, load: float) -> dict[str, float]:
        flags = [f"--rate={load / service_s}", f"--duration={duration_s}", "--json"]
        command = [sys.executable, "-m", "client", "load", *flags]
        return json.loads(
            subprocess.check_output(command, env=os.environ | {"BATCHWELL_REDIS_URL": url})
        )

    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        urls = [stack.enter_context(serving(model)).cluster.url for _ in loads]
        measured = list(pool.map(measure, urls, loads))
    for load, found in zip(loads, measured, strict=True):
        expected = {
            "mean": service_s * (1 + load / 2 / (1 - load)),  # Pollaczek and Khinchine's.
            "p95": service_s * (1 + _wait_quantile(load, 0.95)),
        }
        for name, seconds in expected.items():
            detail = f"{found[f'{name}_ms']:.1f} ms against {seconds * 1e3:.1f}"
            share = f"{found[f'{name}_ms'] / seconds / 1e3 - 1:+.0%}"
            yield f"`load` at {load:.0%} busy: {name} against M/D/1", share, "within 15%", detail


def _wait_quantile(load: float, share: float) -> float:
    """In service times, from Erlang's distribution of the wait."""

    def below(time: float) -> float:
        terms = ((load * (k - time), k) for k in range(int(time) + 1))
        return (1 - load) * sum(x**k / math.factorial(k) * math.exp(-x) for x, k in terms)

    return next(step / 1000 for step in itertools.count() if below(step / 1000) >= share)


def exhaustive() -> Lines:
    """Four CPU workers that take 6 ms and 0.6 ms a row, and a GPU that takes 25 ms and 0.02."""
    model = f"{_WAITS}options = {{ call_s = 0.006, row_s = 0.0006 }}\nmax_batch_rows = 512"
    card = Profile(model="it", device="a slow GPU", ms_by_rows={1: 25, 512: 35})
    with _generating(model, 4, card, [1]) as queries:
        tuner, every, judge = (Tuner(queries, 0.15, 2, seed, _tell) for seed in (0, 1000, 2000))
        tuned = tuner.tune(_REPEATS, _STATIC)[0].best.split
        sample = _SIZES.draw(10_000, np.random.default_rng(0))
        grid = itertools.product(
            search.piece_sizes(sample, _STATIC), [None, *search.thresholds(sample)]
        )
        rates = {
            split: _bisect(every, split, 16, 256, 6) for split in itertools.starmap(Split, grid)
        }
        # The best of many noisy figures is too high, so the leaders are measured again.
        leaders = sorted(rates, key=rates.__getitem__)[-3:]
        judge.duration_s, top = 6, max(rates.values())
        again = {
            split: _bisect(judge, split, top / 2, top * 1.25, 5) for split in {tuned, *leaders}
        }
    assert top < 240, "the search's range is too narrow for this machine"
    best = max(leaders, key=again.__getitem__)
    detail = "; ".join(f"{_named(split)}: {again[split]:.0f} a second" for split in (tuned, best))
    detail += _behind(judge, Found(tuned, again[tuned]), Found(best, again[best]))
    yield (
        "`tune` against every split (simulated GPU, assumed table)",
        f"{again[tuned] / again[best]:.2f}x",
        ">= 0.9x",
        detail,
    )
    detail = f"{tuner.trials} against {every.trials}, for {len(rates)} splits"
    yield "Its trials", f"{tuner.trials / every.trials:.2f}x", "<= 0.33x", detail


def _bisect(tuner: Tuner, split: Split | None, low: float, high: float, steps: int) -> float:
    for step in range(steps):
        rate = math.sqrt(low * high)
        low, high = (rate, high) if tuner.meets(split, rate, step) else (low, rate)
    return low


def recommenders() -> Lines:
    """Two CPU workers. A model's target is twice the static split's p95 with no load."""
    gains = []
    for name in shapes.SHAPES:
        model = f'{_RECOMMENDER}options = {{ name = "{name}" }}\nmax_batch_rows = 1024'
        rows = shapes.rows(name, 4096, seed=0)
        with _generating(model, 2, _assumed_gpu(name, rows), rows) as queries:
            queries.one_by_one(10, 0, _STATIC)
            idle_s = np.percentile(queries.one_by_one(100, 0, _STATIC).latency_s, 95)
            for times in (2, 3, 4):  # There is no gain to state over a rate of 0.
                tuner = Tuner(queries, round(times * idle_s, 2), 3, tell=_tell)
                (static, cpu_only, best), _ = tuner.tune(_REPEATS, _STATIC)
                if static.rate:
                    break
            assert cpu_only and static.rate
            cpu_only = search.Search(tuner, tuner.target_s, _REPEATS, 1000).measure_again(cpu_only)
        gains.append((cpu_only.rate / static.rate, best.rate / static.rate))
        limit = _behind(tuner, static, cpu_only, best)
        yield (
            f"`{name}`, queries/s: static; tuned CPUs; with a simulated, assumed GPU",
            f"{static.rate:.1f}; {cpu_only.rate:.1f}; {best.rate:.1f}",
            f"p95 <= {tuner.target_s * 1e3:.0f} ms",
            f"{_named(cpu_only.split)}; {_named(best.split)}{limit}",
        )
    for what, each in zip(
        ("Tuned CPUs", "With a simulated, assumed GPU"), zip(*gains, strict=True), strict=True
    ):
        yield (
            f"{what}, against static: geometric mean",
            f"{statistics.geometric_mean(each):.2f}x",
            ">= 2x",
            "",
        )


def _assumed_gpu(name: str, rows: Batch) -> Profile:
    """10 µs an operator, 10 TFLOP/s, 300 GB/s for lookups, and 10 GB/s for copying rows in."""
    shape, sent = shapes.SHAPES[name], len(wire.dumps(rows)) / batches.count(rows)
    row_ms = shape.flops_per_row / 1e10 + shape.bytes_per_row / 3e8 + sent / 1e7
    times = {size: 0.5 + shape.kernels * 0.01 + size * row_ms for size in (1, 1024)}
    return Profile(model="it", device="a mid-range GPU", ms_by_rows=times)


@contextmanager
def _generating(model: str, cpus: int, card: Profile, rows: Batch) -> Iterator[generator.Generator]:
    with (
        serving(model, cpus, CPU) as service,
        LocalCluster(service.cluster.url, ["simulated0"], profiles=[card]),
        App("capacity", service.cluster.url) as app,
    ):
        yield generator.Generator(app, generator.find_model(app, "it", True), rows, _SIZES)


def _behind(tuner: Tuner, *found: Found) -> str:
    splits = dict.fromkeys(_named(each.split) for each in found if not tuner.kept_up(each))
    return "".join(f"; the generator fell behind at {split}" for split in splits)


def _named(split: Split | None) -> str:
    return ", ".join(config_lines(split))


def _tell(line: str) -> None:
    print(line, file=sys.stderr)


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (theory, exhaustive, recommenders)}
    asked = sys.argv[1:] or list(measures)
    if not set(asked) <= measures.keys():
        sys.exit(f"The measures are: {' '.join(measures)}")
    print_table(line for name in asked for line in measures[name]())
