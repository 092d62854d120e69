"""python -m benchmarks.chaos: checks every row's answer while the cluster is being broken."""

import argparse
import random
import shutil
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from batchwell.system.ports import free_port
from benchmarks import rig as rigs
from benchmarks.chaos.callers import Callers
from benchmarks.chaos.chat_server import ChatServer
from benchmarks.chaos.faults import LEASE_S, Faults
from benchmarks.chaos.judging import WRONG

_WORKERS = 3
_SETTINGS = """
lease_s = {lease_s}
default_model = "known"
read_roots = ["."]
write_roots = ["."]

[models.twice]
kind = "pipeline"
steps.first = {{ model = "known" }}
steps.second = {{ model = "known" }}
steps.both = {{ combine = "mean", input = ["first", "second"] }}

[models.chat]
url = "{url}"
source = "stand-in"
queues = ["gpu0", "gpu1"]
chunk_rows = 8
"""


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos")
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="fixes the choices, not the timing")
    parser.add_argument("--gap", type=float, default=0.5, help="mean seconds between faults")
    parser.add_argument("--rest", type=float, default=0.1, help="and between a caller's calls")
    parser.add_argument("--log", help="a file in which to keep the cluster's log")
    given = parser.parse_args()
    dice, started = random.Random(given.seed), time.monotonic()
    with (
        ChatServer() as chat,
        rigs.running(_WORKERS, _SETTINGS.format(lease_s=LEASE_S, url=chat.url)) as rig,
    ):
        rig.start_gateway(free_port(), files="")
        callers = Callers(rig, given.rest)
        faults = Faults(rig, chat, callers, dice)
        with ThreadPoolExecutor(len(callers.works)) as pool:
            calls = [pool.submit(callers.keep_calling, w, dice.random()) for w in callers.works]
            try:
                struck = faults.strike(given.faults, given.gap)
            finally:
                callers.stopped.set()
                while not all(call.done() for call in calls):
                    faults.mend(0.1)
        for call in calls:
            call.result()
        rows = callers.rows
        if is_wrong := any(rows[word] for word in WRONG) or faults.unbidden:
            print(rig.log.read_text()[-20_000:], *faults.unbidden, sep="\n", file=sys.stderr)
        if given.log:
            shutil.copy(rig.log, given.log)
    print(f"{struck.total():,} faults in {time.monotonic() - started:.0f} s: {_listed(struck)}")
    print(f"Answered: {_listed(callers.answered)}")
    print(f"Refused while Redis, the gateway or a model was away: {callers.refused:,}")
    print(f"Given up after five workers in turn were struck: {callers.given_up}")
    waits = sorted(callers.longest_s.items())
    print("Longest waits:", ", ".join(f"{name} {seconds:.0f} s" for name, seconds in waits))
    print(f"Processes that ended by themselves: {len(faults.unbidden)}")
    print(f"Of {rows['rows']:,} rows,", ", ".join(f"{word}: {rows[word]}" for word in WRONG))
    sys.exit(bool(is_wrong))


if __name__ == "__main__":
    main()
