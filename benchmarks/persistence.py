"""python -m benchmarks.persistence: what keeping Redis's data on disk costs, by fsync policy."""

import time
from collections import defaultdict

import numpy as np

from benchmarks import rig as rigs

_MODEL = '[models.vectors]\npredictor = "benchmarks.predictors:Vectors"'
_ROUNDS, _REQUESTS, _ROWS = 3, 500, 100_000
_TEXT = "a sentence of about the usual length, which is some seventy characters"


def _measure(fsync: str | None) -> tuple[float, float, float]:
    with rigs.running(1, _MODEL, fsync) as rig:
        seconds = []
        for _ in range(2 * _REQUESTS):
            started = time.perf_counter()
            rig.client.infer([_TEXT], "vectors")
            seconds.append(time.perf_counter() - started)
        started = time.perf_counter()
        assert (rig.client.infer([_TEXT] * _ROWS, "vectors")[:, 0] == len(_TEXT)).all()
        rate = _ROWS / (time.perf_counter() - started)
    p50, p99 = 1000 * np.percentile(seconds[_REQUESTS:], [50, 99])
    return p50, p99, rate


def main() -> None:
    found = defaultdict(list)
    for fsync in (None, "everysec", "always") * _ROUNDS:
        found[fsync].append(_measure(fsync))
    print("| Redis writes to disk | A request: p50 | p99 | A job |\n|---|---|---|---|")
    for fsync, rounds in found.items():
        p50, p99, rate = np.median(rounds, axis=0)
        print(f"| {fsync or 'never'} | {p50:.1f} ms | {p99:.1f} ms | {rate:,.0f} rows/s |")


if __name__ == "__main__":
    main()
