"""python -m benchmarks.recovery: how long a fault delays a job, at the default settings."""

import statistics
import time
from collections.abc import Callable

import numpy as np
import psutil

from benchmarks import rig as rigs
from benchmarks.predictors import known_answers
from benchmarks.rig import CHUNK_ROWS, Rig

_ROUNDS = 3


def _kill_predictor(rig: Rig) -> None:
    psutil.Process(rig.workers["gpu0"].pid).children()[0].kill()


def _restart_workers(rig: Rig) -> None:
    for worker in rig.workers.values():
        worker.kill()
    for queue, worker in list(rig.workers.items()):
        worker.wait()
        rig.start_worker(queue)


def _restart_redis(rig: Rig) -> None:
    rig.kill_redis()
    time.sleep(20)
    rig.start_redis()


_FAULTS: dict[str, Callable[[Rig], None]] = {
    "None": lambda rig: None,
    "A predictor is killed": _kill_predictor,
    "A worker gets SIGTERM": lambda rig: rig.workers["gpu0"].terminate(),
    "A worker is killed beside another": lambda rig: rig.workers["gpu0"].kill(),
    "Both workers are killed, and started again at once": _restart_workers,
    "A worker's host is lost": lambda rig: rig.lose_host(rig.workers["gpu0"]),
    "Redis is killed, and started 20 s later": _restart_redis,
}


def _seconds_to_finish(fault: Callable[[Rig], None]) -> float:
    rows = np.arange(16 * CHUNK_ROWS)
    with rigs.running(2) as rig:
        time.sleep(4)  # A worker that has only just started recovers nobody's work yet.
        job = rig.client.submit(rows, params={"row_s": 0.002})
        while not job.progress().done:
            time.sleep(0.01)
        fault(rig)
        started = time.monotonic()
        np.testing.assert_array_equal(job.get(120), known_answers(rows))
        return time.monotonic() - started


def main() -> None:
    print("| Fault | From the fault's end to the job's result |\n|---|---|")
    for name, fault in _FAULTS.items():
        seconds = [_seconds_to_finish(fault) for _ in range(_ROUNDS)]
        spread = f"{min(seconds):.1f} to {max(seconds):.1f}"
        print(f"| {name} | {statistics.median(seconds):.1f} s ({spread}) |", flush=True)


if __name__ == "__main__":
    main()
