"""python -m benchmarks.leaks: what is left after each wave of work has ended and expired."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import psutil

from batchwell import BatchwellError
from benchmarks import rig as rigs
from benchmarks.rig import CHUNK_ROWS, Rig

_WAVES, _REQUESTS, _JOBS, _RETENTION_S = 4, 10_000, 100, 20
# Celery keeps a finished chord's mark for this long, which is the longest expiry here.
_CHORD_MARK_S = 300


def _send(rig: Rig, number: int) -> None:
    """In turn: collected, failed, cancelled, never collected."""
    is_job = number % (_REQUESTS // _JOBS + 1) == 0
    rows = np.arange(8 * CHUNK_ROWS if is_job else 40 if number % 7 == 0 else 1)
    rows[-1] = -1 if number % 4 == 1 else 1
    job = rig.client.submit(rows)
    if number % 4 == 2:
        job.cancel()
    if number % 4 != 3:
        with suppress(BatchwellError):
            job.get(120)


def _report(rig: Rig, when: str) -> None:
    gc.collect()
    worker, redis = psutil.Process(rig.workers["gpu0"].pid), rig.store.redis
    info: Any = redis.info()
    sizes = [p.memory_info().rss for p in (worker, worker.children()[0], psutil.Process())]
    megabytes = " | ".join(f"{size / 1e6:.1f}" for size in (*sizes, info["used_memory"]))
    subscriptions = info["pubsub_channels"] + info["pubsub_patterns"]
    print(f"| {when} | {megabytes} | {redis.dbsize()} | {subscriptions} |", flush=True)


def main() -> None:
    print("| After | Worker MB | Predictor MB | Caller MB | Redis MB | Keys | Subscriptions |")
    print("|---|---|---|---|---|---|---|")
    with rigs.running(1, f"retention_s = {_RETENTION_S}", fsync=None) as rig:
        _report(rig, "Starting")
        for wave in range(1, _WAVES + 1):
            with ThreadPoolExecutor(16) as pool:
                list(pool.map(partial(_send, rig), range(_REQUESTS + _JOBS)))
            time.sleep(_RETENTION_S + 5)
            _report(rig, f"{wave * _REQUESTS:,} requests, {wave * _JOBS} jobs")
        time.sleep(_CHORD_MARK_S - _RETENTION_S)
        _report(rig, "Five more minutes")


if __name__ == "__main__":
    main()
