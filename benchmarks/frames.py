"""`Client.map` against `Client.infer` on the same texts: `python -m benchmarks.frames`."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

from benchmarks.bench import Lines, print_table, race, ratio, serving
from benchmarks.cheap import BATCH_ROWS, cheap_vectors

_FREE = 'predictor = "benchmarks.predictors:Cheap"'
_MODELS = {
    "default settings": _FREE,
    "large micro-batches": f"{_FREE}\nmax_batch_rows = {BATCH_ROWS}",
}
_LIBRARIES: dict[str, Callable[[dict[str, Any]], Any]] = {
    "pandas": pd.DataFrame,
    "Polars": pl.DataFrame,
    "Arrow": pa.table,
    "datasets": datasets.Dataset.from_dict,
}


def measure(setup: str, rows: int, rounds: int) -> Lines:
    texts = [f"Ticket {row}: my card was declined{' again' * (row % 7)}." for row in range(rows)]
    tables = {name: make({"id": range(rows), "text": texts}) for name, make in _LIBRARIES.items()}
    with serving(_MODELS[setup]) as service:
        runners: dict[str, Callable[[], Any]] = {
            "infer": partial(service.client.infer, texts, "it")
        }
        for name, table in tables.items():
            runners[name] = partial(
                service.client.map, table, "it", column="text", on_progress=lambda report: None
            )
        for name, run in runners.items():  # This also warms each up.
            found = run() if name == "infer" else run()["output"]
            found = found.to_numpy() if name in ("Arrow", "Polars") else found[:]
            np.testing.assert_array_equal(np.array(list(found)), cheap_vectors(texts))
        seconds = race(runners, rounds)
    milliseconds = {
        name: f"{statistics.median(each) * 1000:,.0f} ms" for name, each in seconds.items()
    }
    for name in tables:
        figure = ratio(seconds[name], seconds["infer"])
        detail = f"{milliseconds[name]} against {milliseconds['infer']}"
        yield f"map on {name} against infer, {setup}", figure, "<= 1.3x", detail


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.frames")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    print_table([line for setup in _MODELS for line in measure(setup, given.rows, given.rounds)])


if __name__ == "__main__":
    main()
