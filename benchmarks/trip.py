"""One caller's trip with no model, against the release's: `python -m benchmarks.trip`."""

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from batchwell.launch import children
from batchwell.launch.redis_server import private_redis
from batchwell.system.ports import LOOPBACK, free_port
from benchmarks.bench import print_table, ratio

_RELEASE = "fa9945d"
_ROOT = Path(__file__).parents[1]

_PREDICTOR = """
import numpy as np
from batchwell import Predictor

class Zeros(Predictor):
    def predict(self, batch):
        return np.zeros((len(batch), 384), np.float32)
"""
# It runs on either source, and so uses only what both have.
_CALLER = """
import json, os, statistics, sys, time, redis
from batchwell import Client

calls, server = int(sys.argv[1]), redis.Redis.from_url(os.environ["BATCHWELL_REDIS_URL"])
with Client() as client:
    def call():
        began = time.perf_counter()
        assert client.infer(["a sentence"], timeout=120).shape == (1, 384)
        return time.perf_counter() - began

    for _ in range(100):
        call()
    before, seconds, after = server.info(), [call() for _ in range(calls)], server.info()

def spent(*names):
    return sum(after[name] - before[name] for name in names) / calls

print(json.dumps({
    "The median trip, ms": statistics.median(seconds) * 1e3,
    "Redis's commands, with those inside scripts": spent("total_commands_processed"),
    "Round trips to Redis": spent("total_reads_processed"),
    "Redis's processor time, µs": spent("used_cpu_user", "used_cpu_sys") * 1e6,
}))
"""


@contextmanager
def _worker(source: Path, folder: Path) -> Iterator[dict[str, str]]:
    """Yields the variables with which to call it."""
    port = free_port()
    variables = os.environ | {
        "BATCHWELL_REDIS_URL": f"redis://{LOOPBACK}:{port}/0",
        "BATCHWELL_DEVICE": "cpu",
        "PYTHONPATH": str(source),
    }
    command = [sys.executable, "-m", "celery", "-A", "tasks", "--quiet", "worker", "-Q", "gpu0"]
    with private_redis(port):
        quiet: dict[str, Any] = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
        worker = children.Child("The worker", command, env=variables, cwd=folder, **quiet)
        try:
            yield variables
        finally:
            children.stop([worker])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trip")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--calls", type=int, default=1000)
    given = parser.parse_args()
    found: dict[str, dict[Path, list[float]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory(prefix="batchwell-") as name:
        folder, release = Path(name), Path(name, "release")
        archive = subprocess.check_output(["git", "-C", _ROOT, "archive", _RELEASE])
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(release, filter="data")
        (folder / "zeros.py").write_text(_PREDICTOR)
        (folder / "batchwell.toml").write_text('[models.it]\npredictor = "zeros:Zeros"')
        for source in (_ROOT, release) * given.rounds:
            with _worker(source, folder) as variables:
                command = [sys.executable, "-c", _CALLER, str(given.calls)]
                printed = subprocess.check_output(command, env=variables, cwd=folder)
            for what, value in json.loads(printed).items():
                found[what][source].append(value)
    lines = (
        (what, *(f"{statistics.median(v):,.1f}" for v in each.values()), ratio(*each.values()))
        for what, each in found.items()
    )
    print_table(lines, ("For one request", "Now", "The release", "Ratio"))


if __name__ == "__main__":
    main()
