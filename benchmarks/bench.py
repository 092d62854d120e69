"""What the measures share: a running service, the way in which they time, and their tables."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from batchwell import Client
from batchwell.celery_ext.app import App
from batchwell.launch.cluster import LocalCluster
from batchwell.store.registry import ServedModel

Lines = Iterator[tuple[str, str, str, str]]
"""What a measure yields, once it has checked its answers: (what, figure, target, detail)."""


@dataclass
class Bench:
    texts: list[str]
    source: str
    """The embedding model's."""
    folder: Path
    rounds: int
    rows: int
    peers: Path | None
    infinity: Path | None
    chart: Path | None
    appendix: list[list[tuple[str, ...]]] = field(default_factory=list)
    """Tables to print at the end."""

    def embedding(self, settings: str = "") -> str:
        return f'kind = "embed"\nsource = "{self.source}"\n{settings}'


class Service:
    def __init__(self, cluster: LocalCluster, client: Client, app: App) -> None:
        self.cluster = cluster
        self.client, self.redis, self._router = client, app.store.redis, app.store.view
        self.device = self._router.cluster().workers[0].device

    def served(self) -> ServedModel:
        time.sleep(0.2)  # For the worker's next report.
        return self._router.cluster().workers[0].models["it"]


@contextmanager
def serving(model: str, workers: int = 1, queue: str | None = None) -> Iterator[Service]:
    """A private cluster with one model, given as its config. Several workers use no GPU."""
    queues = [queue or f"gpu{number}" for number in range(workers)]
    with tempfile.TemporaryDirectory(prefix="batchwell-") as folder:
        (config := Path(folder, "batchwell.toml")).write_text(f"[models.it]\n{model}")
        os.environ.update(BATCHWELL_CONFIG=str(config), BATCHWELL_DEVICE="cpu" * (workers > 1))
        with (
            LocalCluster(queues=queues, model="it") as cluster,
            Client(cluster.url) as client,
            App("bench", cluster.url) as app,
        ):
            yield Service(cluster, client, app)


def parser(module: str, measures: Collection[str]) -> argparse.ArgumentParser:
    def known(name: str) -> str:
        if name not in measures:
            raise argparse.ArgumentTypeError(f"no such measure: {name}")
        return name

    found = argparse.ArgumentParser(prog=f"python -m {module}")
    found.add_argument("texts", type=Path, nargs="?", help='JSON Lines, with a "text" in each')
    found.add_argument("measures", nargs="*", type=known, help=f"default: {' '.join(measures)}")
    found.add_argument("--rounds", type=int, default=3)
    return found


def print_table(
    lines: Iterable[Sequence[str]], head: Sequence[str] = ("Measure", "Figure", "Target", "Detail")
) -> None:
    print(f"| {' | '.join(head)} |\n{'|---' * len(head)}|")
    for line in lines:
        print(f"| {' | '.join(line)} |", flush=True)


def timed(run: Callable[..., object], /, *arguments: Any, **named: Any) -> float:
    """The seconds that one call takes."""
    started = time.perf_counter()
    run(*arguments, **named)
    return time.perf_counter() - started


def race(runners: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    """Each runner's seconds. They take turns, so that a noisy minute falls on them alike."""
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            seconds[name].append(timed(run))
    return seconds


def ratio(above: list[float], below: list[float]) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def rates(amount: float, seconds: dict[str, list[float]], unit: str) -> str:
    medians = (f"{name} {amount / statistics.median(s):,.0f}" for name, s in seconds.items())
    return f"{unit}: {', '.join(medians)}"


def spread(values: Sequence[float]) -> str:
    """The median, and the range."""
    middle = statistics.median(values)
    shown = (f"{value:,.{int(middle < 30)}f}" for value in (middle, min(values), max(values)))
    return "{} ({} to {})".format(*shown)


def lowest_cosine(first: Any, second: Any) -> float:
    a, b = np.asarray(first, np.float64), np.asarray(second, np.float64)
    return float(np.min((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)))
