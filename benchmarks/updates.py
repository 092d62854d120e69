"""What --update costs: python -m benchmarks.updates TEXTS.jsonl [MEASURE ...]"""

import itertools
import json
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import psycopg
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from batchwell.config.settings import DEFAULT_SOURCE
from batchwell.launch.children import Child
from benchmarks import inputs, rig
from benchmarks.bench import Lines, lowest_cosine, parser, print_table, ratio, serving, timed
from benchmarks.cheap import cheap_vectors
from benchmarks.files import CHEAP, LARGE, SMALL, Trial
from benchmarks.postgres_server import private_postgres

_KILLS, _KILLED_ROWS = 20, 200_000


def changed(trial: Trial) -> Lines:
    texts = list(dict.fromkeys(trial.texts))
    old, output = trial.folder / "texts.parquet", trial.folder / "vectors.parquet"
    pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), old)
    new, first, again, seen = _edited(old, 100), [], [], set()
    with serving(f'source = "{DEFAULT_SOURCE}"') as service:
        run = partial(service.client.run, output=output, column="text")
        reference = service.client.infer(pq.read_table(new)["text"].to_pylist())
        for _ in range(trial.rounds):
            first.append(timed(run, old, overwrite=True))
            time.sleep(1.5)  # For the worker's count of rows.
            before = service.served().rows
            again.append(timed(run, new, update=True))
            time.sleep(1.5)
            seen.add(service.served().rows - before)
    assert lowest_cosine(np.stack(pq.read_table(output)["output"].to_numpy()), reference) > 0.9999
    shares = [100 * a / b for a, b in zip(again, first, strict=True)]
    figure = f"{median(shares):.1f}% ({min(shares):.1f} to {max(shares):.1f})"
    detail = f"{len(texts):,} rows, {median(again):.2f} s against {median(first):.1f}"
    yield "1% changed, against the first run", figure, "<= 5%", detail
    yield "Rows that the model saw", ", ".join(map(str, seen)), str(-(-len(texts) // 100)), ""


def scale(trial: Trial) -> Lines:
    seconds: dict[int, list[float]] = {SMALL: [], LARGE: []}
    peaks: dict[int, list[float]] = {SMALL: [], LARGE: []}
    output = trial.folder / "scale.parquet"
    with rig.running(1, CHEAP, fsync=None) as cluster:
        for _, rows in itertools.product(range(trial.rounds), seconds):
            old = trial.input(rows, ".parquet")
            cluster.client.run(old, output, "cheap", column="text", overwrite=True)
            new = _edited(old, 100)
            started, peak = time.perf_counter(), 0.0
            command = trial.command(cluster.url, new, output, "--update")
            while command.poll() is None:
                peak = max(peak, rig.peak_mb(command.pid))
                time.sleep(0.02)
            seconds[rows].append(time.perf_counter() - started)
            peaks[rows].append(peak)
            assert json.loads(command.communicate()[0])["reused"] == rows - rows // 100
            _require_right(pq.read_table(output), new)
    for what, figures, target in (("time, s", seconds, "<= 12x"), ("peak, MB", peaks, "<= 1.5x")):
        detail = f"{median(figures[SMALL]):.1f} and {median(figures[LARGE]):.1f}"
        yield f"5M rows against 500k: {what}", ratio(figures[LARGE], figures[SMALL]), target, detail


def kills(trial: Trial) -> Lines:
    old = trial.input(_KILLED_ROWS, ".parquet")
    new = _edited(old, 2, dropped=_KILLED_ROWS // 10)
    with rig.running(1, CHEAP, fsync=None) as cluster, private_postgres() as url:

        def to_file(name: str) -> tuple[list[str], Callable[[], pa.Table]]:
            path = trial.folder / f"{name}.parquet"
            return [str(path)], partial(pq.read_table, path)

        def to_postgres(name: str) -> tuple[list[str], Callable[[], pa.Table]]:
            return [url, "--table", name, "--key", "id"], partial(_table, url, name)

        for what, ends in (("a file", to_file), ("Postgres", to_postgres)):
            (whole, read_whole), (killed, read_killed) = ends("whole"), ends("killed")
            for input, flags in ((old, whole), (old, killed), (new, whole)):
                _finish(trial.command(cluster.url, input, *flags, "--update"))
            flags = [*killed, "--update", "--window", "9000"]
            _kill_often(cluster, partial(trial.command, cluster.url, new, *flags))
            _require_right(read_killed(), new)
            verdict = "same" if read_killed().equals(read_whole()) else "DIFFERS"
            yield (
                f"{_KILLS} kills of an update to {what}",
                verdict,
                "same",
                f"{_KILLED_ROWS:,} rows",
            )


def _kill_often(cluster: rig.Rig, start: Callable[[], Child]) -> None:
    """Each kill comes at a random moment after the model has got rows of that run."""
    chance, reports = random.Random(0), cluster.store.reports
    for _ in range(_KILLS):
        earlier, command = {report.id for report in reports.all()}, start()
        while not any(r.id not in earlier and reports.sections(r.id) for r in reports.all()):
            command.require_running()
            time.sleep(0.005)
        time.sleep(chance.uniform(0, 0.25))
        command.require_running()
        command.kill()
        command.communicate()
    assert _finish(start())["resumed"], "no killed run had committed a row"


def _edited(old: Path, one_in: int, dropped: int = 0) -> Path:
    """The rows in a random order, with some texts changed."""
    table = pq.read_table(old)
    table = table.take(np.random.default_rng(0).permutation(len(table)))[dropped:]
    is_changed = np.arange(len(table)) % one_in == 0
    texts = pc.if_else(
        is_changed, pc.binary_join_element_wise("New:", table["text"], " "), table["text"]
    )
    pq.write_table(pa.table({"id": table["id"], "text": texts}), new := old.with_stem("new"))
    return new


def _finish(command: Child) -> dict[str, int]:
    report = json.loads(command.communicate()[0])
    assert command.returncode == 0, report["error"]
    return report


def _table(url: str, name: str) -> pa.Table:
    with psycopg.connect(url) as connection:
        rows = connection.execute(f"SELECT id, text, output::real[] FROM {name} ORDER BY id")
        return pa.table(list(map(list, zip(*rows, strict=True))), ["id", "text", "output"])


def _require_right(output: pa.Table, input: Path) -> None:
    output, asked = output.sort_by("id"), pq.read_table(input).sort_by("id")
    assert output.select(["id", "text"]).equals(asked)
    found = pc.list_flatten(output["output"]).to_numpy().reshape(len(output), -1)
    np.testing.assert_array_equal(found, cheap_vectors(asked["text"].to_pylist()))


def main() -> None:
    measures = {measure.__name__: measure for measure in (changed, scale, kills)}
    arguments = parser("benchmarks.updates", measures).parse_args()
    with tempfile.TemporaryDirectory(prefix="batchwell-") as folder:
        trial = Trial(inputs.texts(arguments.texts), arguments.rounds, Path(folder), None)
        names = arguments.measures or measures
        print_table(line for name in names for line in measures[name](trial))


if __name__ == "__main__":
    main()
