"""Ray Data on a file job's work. It runs in Ray's own environment, and is asked through a pipe."""

import json
import logging
import os
import sys
import time
from typing import Any

import ray

from benchmarks.cheap import BATCH_ROWS, cheap_vectors


def _add_vectors(batch: dict[str, Any]) -> dict[str, Any]:
    return batch | {"output": cheap_vectors(batch["text"])}


class _Model:
    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return _add_vectors(batch)


def _seconds(way: str, input: str, output: str) -> float:
    started = time.perf_counter()
    rows = ray.data.read_parquet(input) if input.endswith(".parquet") else ray.data.read_csv(input)
    if way == "tasks":
        rows = rows.map_batches(_add_vectors, batch_size=BATCH_ROWS)
    else:
        pool = ray.data.ActorPoolStrategy(size=1)
        rows = rows.map_batches(_Model, batch_size=BATCH_ROWS, compute=pool)
    rows.write_parquet(output)
    return time.perf_counter() - started


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Ray prints too.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", logging_level=logging.ERROR)
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    ray.data.DataContext.get_current().enable_progress_bars = False
    for line in sys.stdin:
        print(_seconds(*json.loads(line)), file=answers, flush=True)


if __name__ == "__main__":
    main()
