"""Runs each item in a process of its own, as a CUDA error breaks the process that meets it."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from batchwell.launch.children import Child
from batchwell.system.processes import how_it_ended
from benchmarks.bench import print_table
from benchmarks.verdicts import FAILED

Line = tuple[str, ...]


class Item(NamedTuple):
    function: str
    is_timed: bool = True
    """If so, it has the host to itself."""


# In the order of their worth, as the last are left out if time runs short.
ITEMS = {
    "host": Item("benchmarks.checklist.host:describe"),
    "checks": Item("benchmarks.checklist.embedding:runtimes"),
    "worker": Item("benchmarks.checklist.worker:worker", is_timed=False),
    "faults": Item("benchmarks.checklist.faults:faults", is_timed=False),
    "kinds": Item("benchmarks.checklist.kinds:kinds", is_timed=False),
    "small": Item("benchmarks.checklist.embedding:small"),
    "base": Item("benchmarks.checklist.embedding:base"),
    "chat": Item("benchmarks.checklist.decoding:chat"),
    "generate": Item("benchmarks.checklist.decoding:generate"),
    "cudnn": Item("benchmarks.checklist.embedding:cudnn"),
}
_ALL_S, _ITEM_S = 460.0, 150.0
_CORES_AN_ITEM = 4


def run(names: list[str], logs: Path, items: Mapping[str, Item] = ITEMS) -> bool:
    """Whether every item ran to its end with no failure."""
    logs.mkdir(parents=True, exist_ok=True)
    (log := logs / "checklist.log").write_text("")
    started, found = time.monotonic(), list[Line]()

    def one(name: str) -> list[Line]:
        if (left_s := started + _ALL_S - time.monotonic()) <= 0:
            return [(name, "The whole item", FAILED, "", "no time was left to start it")]
        return [(name, *line) for line in _lines(items[name], min(_ITEM_S, left_s), log)]

    def report(lines: list[Line]) -> list[Line]:
        found.extend(lines)
        return lines

    with ThreadPoolExecutor(max((os.cpu_count() or 1) // _CORES_AN_ITEM, 1)) as pool:
        results = chain.from_iterable(pool.map(one, group) for group in _groups(names, items))
        head = ("Item", "Measure", "Figure", "Target", "Detail")
        print_table(chain.from_iterable(map(report, results)), head)
    failures = sum(FAILED in line for line in found)
    print(f"\n{failures} failed, in {time.monotonic() - started:.0f} s. The log is {log}.")
    return not failures


def _groups(names: list[str], items: Mapping[str, Item]) -> list[list[str]]:
    """Neighbours that time nothing may run at once."""
    groups: list[list[str]] = []
    for name in names:
        if groups and not (items[name].is_timed or items[groups[-1][0]].is_timed):
            groups[-1].append(name)
        else:
            groups.append([name])
    return groups


def _lines(item: Item, seconds: float, log: Path) -> list[Line]:
    """What the item reported, even if it then crashed or hung."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="batchwell-", ignore_cleanup_errors=True) as name:
        output, results = Path(name, "output"), Path(name, "results")
        results.touch()
        # Speeds that are measured beside other items must not decide a later item's runtime.
        variables = os.environ | {"BATCHWELL_CACHE": name, "TMPDIR": name, "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-u", "-m", __package__, item.function, str(results)]
        with output.open("wb") as file:
            child = Child(item.function, command, env=variables, stdout=file, stderr=file)
        try:
            status = child.wait(seconds)
            last = output.read_text(errors="replace").strip().rpartition("\n")[2][:200]
            fault = f"{how_it_ended(status)}: {last}" if status else None
        except subprocess.TimeoutExpired:
            child.send_signal(signal.SIGUSR1)  # It prints its threads' stacks.
            time.sleep(0.5)
            child.kill()
            child.wait()
            fault = f"stopped after {seconds:.0f} s"
        said = output.read_text(errors="replace")
        lines = [tuple(json.loads(line)) for line in results.read_text().splitlines()]
    with log.open("a") as whole:
        whole.write(f"==== {item.function}: {time.monotonic() - started:.0f} s\n{said}\n")
    if fault:
        lines.append(("The rest of the item", FAILED, "", fault))
    return lines
