"""The running systems that the measures compare, and the way in which they are timed."""

import argparse
import gc
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from celery import Celery

from batchwell import Client
from batchwell.broker.app import App
from benchmarks import plain_celery
from client import children
from client.local import LocalCluster, private_redis

FOLDER = Path(__file__).parent

# Celery's default is a process for each core. One process is what its users tune to for a model.
PEERS = {"defaults": [], "-P solo": ["-P", "solo"]}


@dataclass
class Bench:
    texts: list[str]
    rounds: int
    client: Client
    app: App
    peers: dict[str, Celery]


def parser(module: str, measures: Collection[str]) -> argparse.ArgumentParser:
    def known(name: str) -> str:
        if name not in measures:
            raise argparse.ArgumentTypeError(f"no such measure: {name}")
        return name

    found = argparse.ArgumentParser(prog=f"python -m {module}")
    found.add_argument("texts", type=Path, help='JSON Lines, with a "text" in each')
    found.add_argument("measures", nargs="*", type=known, help=f"default: {' '.join(measures)}")
    found.add_argument("--rounds", type=int, default=3)
    return found


def read_texts(path: Path) -> list[str]:
    return [json.loads(line)["text"] for line in path.read_bytes().splitlines() if line.strip()]


def print_table(lines: Iterable[tuple[str, ...]]) -> None:
    print("| Measure | Figure | Target | Detail |\n|---|---|---|---|")
    for line in lines:
        print(f"| {' | '.join(line)} |", flush=True)


def race(runners: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    """Each runner's seconds. They take turns, so that a noisy minute falls on them alike."""
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            started = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - started)
    return seconds


def ratio(above: list[float], below: list[float]) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def rates(amount: float, seconds: dict[str, list[float]], unit: str) -> str:
    medians = (f"{name} {amount / statistics.median(s):,.0f}" for name, s in seconds.items())
    return f"{unit}: {', '.join(medians)}"


@contextmanager
def running(texts: list[str], rounds: int) -> Iterator[Bench]:
    os.environ["BATCHWELL_CONFIG"] = str(FOLDER / "batchwell.toml")
    with ExitStack() as stack:
        cluster = stack.enter_context(LocalCluster(queues=["gpu0"]))
        peers = {name: stack.enter_context(_peer(flags)) for name, flags in PEERS.items()}
        client = stack.enter_context(Client(cluster.url))
        yield Bench(texts, rounds, client, stack.enter_context(App("bench", cluster.url)), peers)


@contextmanager
def _peer(flags: list[str]) -> Iterator[Celery]:
    port = children.free_port()
    url = f"redis://{children.LOOPBACK}:{port}/0"
    command = [sys.executable, "-m", plain_celery.__name__, "--quiet", "worker", *flags]
    # Celery refuses to accept pickle as root without the second.
    variables = os.environ | {"PLAIN_CELERY_URL": url, "C_FORCE_ROOT": "1", "TQDM_DISABLE": "1"}
    with private_redis(port):
        worker = children.Child("Plain Celery", command, env=variables, cwd=FOLDER.parent)
        try:
            app = plain_celery.make_app(url)
            children.wait_until(app.control.ping, [worker])
            _warm(app)
            yield app
        finally:
            gc.collect()  # A stock result that outlives its Redis prints a traceback.
            children.stop([worker])


def _warm(app: Celery) -> None:
    """Enough at once for every process of the pool to load its model before the timing."""
    for _ in range(3):
        for result in [app.send_task("embed", [["warm up"] * 32]) for _ in range(32)]:
            result.get(timeout=120)
