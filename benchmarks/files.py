"""python -m benchmarks.files TEXTS.jsonl [MEASURE ...] [--ray PYTHON]"""

import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from batchwell import Client
from batchwell.launch.children import Child
from batchwell.launch.cluster import LocalCluster
from benchmarks import inputs, rig
from benchmarks.bench import parser, print_table, race, rates, ratio
from benchmarks.cheap import BATCH_ROWS, cheap_vectors

Lines = Iterator[tuple[str, str, str, str]]

SMALL, LARGE, _KILLS = 500_000, 5_000_000, 20
CHEAP = f'[models.cheap]\npredictor = "benchmarks.predictors:Cheap"\nmax_batch_rows = {BATCH_ROWS}'


@dataclass
class Trial:
    texts: list[str]
    rounds: int
    folder: Path
    ray: str | None

    def input(self, rows: int, suffix: str = ".csv") -> Path:
        """An id and a short text in each row, and no two texts alike."""
        path = self.folder / f"{rows}{suffix}"
        if not path.exists():
            short = itertools.cycle(" ".join(t.split()) for t in self.texts if len(t) < 100)
            texts = [f"{text} {row}" for row, text in zip(range(rows), short, strict=False)]
            table = pa.table({"id": np.arange(rows), "text": texts})
            (pyarrow.csv.write_csv if suffix == ".csv" else pq.write_table)(table, path)
        return path

    def command(self, url: str, input: Path, output: Path | str, *flags: str) -> Child:
        program = str(Path(sys.executable).with_name("batchwell"))
        usual = ["--model", "cheap", "--column", "text", "--json"]
        return Child(
            "batchwell run",
            [program, "run", str(input), "-o", str(output), *usual, *flags],
            env=os.environ | {"BATCHWELL_REDIS_URL": url},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )


def scale(trial: Trial) -> Lines:
    found: dict[str, dict[int, list[float]]] = {}
    for _, rows in itertools.product(range(trial.rounds), (SMALL, LARGE)):
        input, output = trial.input(rows), trial.folder / "scale.parquet"
        with rig.running(1, CHEAP, fsync=None) as cluster:  # Anew, as peaks never fall.
            worker = psutil.Process(cluster.workers["gpu0"].pid)
            command, command_mb = trial.command(cluster.url, input, output), 0.0
            while command.poll() is None:
                command_mb = max(command_mb, rig.peak_mb(command.pid))
                time.sleep(0.02)
            memory: Any = cluster.store.redis.info("memory")
            measured = {
                "time, s": json.loads(command.communicate()[0])["seconds"],
                "the command's peak, MB": command_mb,
                "the worker's peak, MB": sum(
                    rig.peak_mb(p.pid) for p in [worker, *worker.children()]
                ),
                "Redis's peak, MB": memory["used_memory_peak"] / 1e6,
            }
        _check(output, rows)
        output.unlink()
        for what, figure in measured.items():
            found.setdefault(what, {}).setdefault(rows, []).append(figure)
    for what, figures in found.items():
        small, large = figures[SMALL], figures[LARGE]
        target = "<= 11x" if what.startswith("time") else "<= 1.25x"
        detail = f"{median(small):.1f} and {median(large):.1f}"
        yield f"5M rows against 500k: {what}", ratio(large, small), target, detail


def ray(trial: Trial) -> Lines:
    if not trial.ray:
        yield "Against Ray Data", "not run", "", "give --ray"
        return
    with rig.running(1, CHEAP, fsync=None) as cluster, _ray_data(trial.ray) as theirs:

        def ours(input: Path, output: Path) -> float:
            started = time.perf_counter()
            cluster.client.run(input, output, "cheap", column="text")
            return time.perf_counter() - started

        ways = {"Batchwell": ours} | {way: partial(theirs, way) for way in ("tasks", "actor")}
        for suffix in (".csv", ".parquet"):
            seconds: dict[str, list[float]] = {name: [] for name in ways}
            for _, (name, run) in itertools.product(range(trial.rounds), ways.items()):
                # The first warms it, and the second tells what a run costs to start.
                _, start, whole = (_timed(run, trial, rows, suffix) for rows in (100, 100, LARGE))
                seconds[name].append(whole - start)
            detail = rates(LARGE, seconds, "rows/s")
            for way in ("tasks", "actor"):
                figure = ratio(seconds[way], seconds["Batchwell"])
                yield f"{suffix} to Parquet, against Ray Data ({way})", figure, ">= 1x", detail
                detail = ""


def kills(trial: Trial) -> Lines:
    input, chance, redone, window = trial.input(LARGE), random.Random(0), [], 0
    whole, resumed = trial.folder / "whole.parquet", trial.folder / "resumed.parquet"
    with rig.running(1, CHEAP, fsync=None) as cluster:
        report = json.loads(trial.command(cluster.url, input, whole).communicate()[0])
        ran, committed, window = _rows_run(cluster), 0, report["window"]
        # One at a random row of each twentieth, and then up to a commit's time later.
        for kill in range(_KILLS):
            row = (kill + chance.random()) * (LARGE - 2 * window) / _KILLS
            command = trial.command(cluster.url, input, resumed)
            while _committed(resumed) <= max(row, committed):
                command.require_running()
                time.sleep(0.005)
            time.sleep(chance.uniform(0, 0.1))
            command.kill()
            command.communicate()
            now_ran, now_committed = _rows_run(cluster), _committed(resumed)
            redone.append((now_ran - ran) - (now_committed - committed))
            ran, committed = now_ran, now_committed
        window = max(
            window,
            json.loads(trial.command(cluster.url, input, resumed).communicate()[0])["window"],
        )
    _check(resumed, LARGE)
    is_same = pq.read_table(resumed).equals(pq.read_table(whole))
    yield (
        f"{_KILLS} kills: the output",
        "same" if is_same else "DIFFERS",
        "same",
        f"{LARGE:,} rows",
    )
    detail = f"median {median(redone):,.0f}"
    yield f"{_KILLS} kills: most rows redone", f"{max(redone):,}", f"<= {window:,}", detail


def model(trial: Trial) -> Lines:
    input, output = trial.folder / "texts.jsonl", trial.folder / "vectors.parquet"
    input.write_text("".join(json.dumps({"text": text}) + "\n" for text in trial.texts))
    with LocalCluster(model="minilm") as cluster, Client(cluster.url) as client:
        reference = client.infer(trial.texts)
        runners = {
            "file": partial(client.run, input, output, overwrite=True),
            "in memory": partial(client.infer, trial.texts),
        }
        seconds = race(runners, trial.rounds)
    np.testing.assert_allclose(
        np.stack(pq.read_table(output)["output"].to_numpy()), reference, atol=1e-2
    )
    figure, detail = (
        ratio(seconds["in memory"], seconds["file"]),
        rates(len(reference), seconds, "rows/s"),
    )
    yield "all-MiniLM-L6-v2: a file job against one in memory", figure, ">= 0.95x", detail


@contextmanager
def _ray_data(python: str) -> Iterator[Any]:
    command = [python, "-m", "benchmarks.ray_data"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        def seconds(way: str, input: Path, output: Path) -> float:
            assert peer.stdin and peer.stdout
            print(json.dumps([way, str(input), str(output)]), file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        yield seconds


def _timed(run: Any, trial: Trial, rows: int, suffix: str) -> float:
    output = trial.folder / "parts"
    seconds = run(trial.input(rows, suffix), output)
    _check(output, rows)
    shutil.rmtree(output)
    return seconds


def _check(output: Path, rows: int) -> None:
    table = pq.read_table(output)
    assert len(table) == rows
    sample = table.take(np.linspace(0, rows - 1, 100, dtype=int)).to_pydict()
    np.testing.assert_array_equal(np.array(sample["output"]), cheap_vectors(sample["text"]))


def _committed(output: Path) -> int:
    with suppress(FileNotFoundError):
        return json.loads(Path(f"{output}.partial/manifest.json").read_text())["counts"]["rows"]
    return 0


def _rows_run(cluster: rig.Rig) -> int:
    """By the model, once it has finished what was sent."""
    time.sleep(1.5)
    return cluster.ready()[0].models["cheap"].rows


def main() -> None:
    measures = {measure.__name__: measure for measure in (scale, ray, kills, model)}
    flags = parser("benchmarks.files", measures)
    flags.add_argument("--ray", help="the Python of an environment that has ray[data]")
    arguments = flags.parse_args()
    with tempfile.TemporaryDirectory(prefix="batchwell-") as folder:
        trial = Trial(inputs.texts(arguments.texts), arguments.rounds, Path(folder), arguments.ray)
        print_table(
            line for name in arguments.measures or measures for line in measures[name](trial)
        )


if __name__ == "__main__":
    main()
