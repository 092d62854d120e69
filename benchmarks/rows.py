"""`predict_row` that only waits, against the least possible time: `python -m benchmarks.rows`."""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchwell import Client
from benchmarks.bench import Lines, print_table, race, ratio, serving

_ONE_IN, _TIMES_SLOWER = 16, 20
_SETUPS = [(16, 0.02, 4000), (64, 0.05, 8000), (256, 0.1, 16000)]
"""The rows in flight, a usual row's seconds, and the rows."""


def measure(slots: int, row_s: float, count: int, rounds: int) -> Lines:
    is_slow = np.random.default_rng(0).permutation(count) % _ONE_IN == 0
    rows = np.where(is_slow, row_s * _TIMES_SLOWER, row_s).tolist()
    least_s = sum(rows) / slots  # Every slot is busy from the first moment to the last.
    model = f'predictor = "benchmarks.predictors:Sleeps"\nmax_batch_rows = {slots}'
    with serving(model) as service, tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.table({"seconds": rows}), file := Path(folder, "in.parquet"))
        runners = {
            "A job": partial(_job, service.client, rows),
            "A file job": partial(_file_job, service.client, file, rows),
        }
        seconds = race(runners, rounds)
    for name, each in seconds.items():
        what = f"{name}: {slots} in flight, {row_s * 1000:g} ms a row"
        detail = f"{count:,} rows, {statistics.median(each):.1f} s against {least_s:.1f}"
        yield what, ratio(each, [least_s] * rounds), "<= 1.15x", detail


def _job(client: Client, rows: list[float]) -> None:
    assert client.infer(rows, "it") == rows


def _file_job(client: Client, file: Path, rows: list[float]) -> None:
    client.run(file, out := file.with_name("out.parquet"), "it", column="seconds", overwrite=True)
    assert pq.read_table(out)["output"].to_pylist() == rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rows")
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print_table(line for setup in _SETUPS for line in measure(*setup, rounds))


if __name__ == "__main__":
    main()
