"""python -m benchmarks.chaos: checks every row's answer while the cluster is being broken."""

import argparse
import itertools
import random
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import psutil

from batchwell import BatchwellError, RedisUnavailableError, ResultTimeoutError
from benchmarks import rig as rigs
from benchmarks.predictors import known_answers
from benchmarks.rig import CHUNK_ROWS, Rig

WRONG = ("lost", "duplicated", "misplaced", "hung")

_WORKERS, _LEASE_S, _PATIENCE_S = 3, 3, 120
# The most rows in a batch, for each caller.
_CALLERS = (1, 1, 1, 8, 8, CHUNK_ROWS, CHUNK_ROWS, 4 * CHUNK_ROWS, 30 * CHUNK_ROWS, 30 * CHUNK_ROWS)


def judge(rows: Any, outputs: Any) -> Counter[str]:
    """What is wrong with these outputs, in rows."""
    outputs = np.asarray(outputs)
    answered, both = outputs[:, 0], min(len(rows), len(outputs))
    return Counter(
        lost=len(np.setdiff1d(rows, answered)),
        duplicated=len(answered) - len(np.unique(answered)),
        misplaced=int((outputs[:both] != known_answers(rows[:both])).any(axis=1).sum()),
    )


class Callers:
    def __init__(self, rig: Rig) -> None:
        self._client = rig.client
        self._firsts = itertools.count(0, max(_CALLERS))
        self._lock = threading.Lock()
        self.stopped = threading.Event()
        self.counts: Counter[str] = Counter()
        self.longest_s = 0.0

    def keep_calling(self, most_rows: int, seed: float) -> None:
        dice = random.Random(seed)
        while not self.stopped.wait(dice.uniform(0, 0.05)):
            rows = next(self._firsts) + np.arange(dice.randint(1, most_rows))
            started, counts = time.monotonic(), self._call(rows)
            with self._lock:
                self.counts.update(counts)
                self.longest_s = max(self.longest_s, time.monotonic() - started)

    def _call(self, rows: Any) -> Counter[str]:
        try:
            job = self._client.submit(rows, params={"row_s": 0.001})
        except RedisUnavailableError:
            return Counter(refused=1)
        counts = Counter({"jobs" if len(rows) > CHUNK_ROWS else "requests": 1, "rows": len(rows)})
        try:
            counts.update(judge(rows, job.get(_PATIENCE_S)))
        except BatchwellError as error:
            print(f"{type(error).__name__}: {error}", file=sys.stderr)
            counts["hung" if isinstance(error, ResultTimeoutError) else "lost"] = len(rows)
        with suppress(RedisUnavailableError):
            job.forget()
        return counts


class Faults:
    def __init__(self, rig: Rig, dice: random.Random) -> None:
        self._rig, self._dice = rig, dice
        self._thaws: dict[str, float] = {}
        self._stopping: set[str] = set()
        self.kinds: dict[str, Callable[[str], None]] = {
            "predictor killed": self._kill_predictor,
            "worker killed": self._kill_worker,
            "worker frozen": self._freeze_worker,
            "worker stopped": self._stop_worker,
            "Redis killed": self._kill_redis,
        }

    def strike(self, kind: str) -> None:
        """At a worker that is serving, while at least one other is too."""
        while len(queues := self._serving()) < 2:
            self.mend(0.05)
        self.kinds[kind](self._dice.choice(queues))

    def mend(self, seconds: float) -> None:
        ends = time.monotonic() + seconds
        while time.monotonic() < ends:
            time.sleep(0.02)
            for queue, worker in self._rig.workers.items():
                if self._thaws.get(queue, ends + 1) < time.monotonic():
                    del self._thaws[queue]
                    worker.send_signal(signal.SIGCONT)
                if queue in self._stopping and worker.poll() is not None:
                    self._stopping.remove(queue)
                    self._rig.start_worker(queue)
                elif queue not in self._stopping:
                    worker.require_running()

    def _serving(self) -> list[str]:
        return sorted({w.queue for w in self._rig.ready()} - self._stopping - self._thaws.keys())

    def _kill_predictor(self, queue: str) -> None:
        for predictor in psutil.Process(self._rig.workers[queue].pid).children():
            with suppress(psutil.NoSuchProcess):
                predictor.kill()

    def _kill_worker(self, queue: str) -> None:
        self._stopping.add(queue)
        self._rig.workers[queue].kill()

    def _stop_worker(self, queue: str) -> None:
        self._stopping.add(queue)
        self._rig.workers[queue].terminate()

    def _freeze_worker(self, queue: str) -> None:
        self._thaws[queue] = time.monotonic() + self._dice.uniform(0.5, 2) * _LEASE_S
        self._rig.workers[queue].send_signal(signal.SIGSTOP)

    def _kill_redis(self, _: str) -> None:
        self._rig.kill_redis()
        self.mend(self._dice.uniform(0, 1.5))
        self._rig.start_redis()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos")
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="fixes the choices, not the timing")
    arguments = parser.parse_args()
    dice, started = random.Random(arguments.seed), time.monotonic()
    with rigs.running(_WORKERS, f"lease_s = {_LEASE_S}") as rig:
        callers, faults = Callers(rig), Faults(rig, dice)
        plan = list(itertools.islice(itertools.cycle(faults.kinds), arguments.faults))
        dice.shuffle(plan)
        with ThreadPoolExecutor(len(_CALLERS)) as pool:
            calls = [pool.submit(callers.keep_calling, most, dice.random()) for most in _CALLERS]
            try:
                for kind in plan:
                    faults.mend(dice.uniform(0.2, 2))
                    faults.strike(kind)
            finally:
                callers.stopped.set()
            while not all(call.done() for call in calls):
                faults.mend(0.1)
        for call in calls:
            call.result()
        counts = callers.counts
        if is_wrong := any(counts[word] for word in WRONG):
            print(rig.log.read_text()[-20_000:], file=sys.stderr)
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(plan).items())
    print(f"{len(plan)} faults in {time.monotonic() - started:.0f} s: {kinds}")
    print("Accepted:", ", ".join(f"{counts[w]:,} {w}" for w in ("requests", "jobs", "rows")))
    print(f"Refused while Redis was down: {counts['refused']:,}")
    print(f"Longest wait: {callers.longest_s:.1f} s")
    print("Rows", ", ".join(f"{word}: {counts[word]}" for word in WRONG))
    sys.exit(is_wrong)


if __name__ == "__main__":
    main()
