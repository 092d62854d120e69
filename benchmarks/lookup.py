"""A table's cost in Redis, and the error of 8-bit codes: `python -m benchmarks.lookup`."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from batchwell.config.address import Address
from batchwell.launch.redis_server import private_redis
from batchwell.store.server import Server
from batchwell.store.tables import Tables
from batchwell.system.ports import LOOPBACK, free_port

ROWS, FETCHED, TRIALS = 1_000_000, 10_000, 15


def measure(file: Path, is_int8: bool) -> str:
    url = f"redis://{LOOPBACK}:{(port := free_port())}/0"
    load = [sys.executable, "-m", "client", "table", "load", "t", str(file), *["--int8"] * is_int8]
    with private_redis(port):
        server = Server(Address.parse(url))
        before, started = used_memory(server), time.monotonic()
        variables = os.environ | {"BATCHWELL_REDIS_URL": url}
        subprocess.run(load, env=variables, check=True, stdout=subprocess.DEVNULL)
        load_s, size = time.monotonic() - started, used_memory(server) - before
        tables, random, seconds = Tables(server), np.random.default_rng(1), []
        for _ in range(TRIALS):
            ids = random.choice(ROWS, FETCHED, replace=False)
            started = time.monotonic()
            found = tables.fetch("t", list(map(str, ids.tolist()))).vectors
            seconds.append(time.monotonic() - started)
    exact = np.load(file, mmap_mode="r")[ids].astype(float)
    lengths = np.linalg.norm(exact, axis=1)
    errors = np.linalg.norm(found - exact, axis=1) / lengths
    cosines = (found * exact).sum(1) / lengths / np.linalg.norm(found.astype(float), axis=1)
    return (
        f"| {exact.shape[1]} | {'int8' if is_int8 else 'float32'} | {size / ROWS:.0f} "
        f"| {errors.mean():.2%} | {cosines.min():.5f} | {load_s:.1f} "
        f"| {np.median(seconds) * 1000:.0f} |"
    )


def used_memory(server: Server) -> int:
    info: Any = server.info("memory")
    return info["used_memory"]


def main() -> None:
    print("| Width | Stored as | Bytes a row | Mean error | Worst cosine | Load, s | Fetch, ms |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "table.npy")
        for width in (32, 128):
            np.save(file, np.random.default_rng(0).standard_normal((ROWS, width), np.float32))
            for is_int8 in (False, True):
                print(measure(file, is_int8), flush=True)


if __name__ == "__main__":
    main()
