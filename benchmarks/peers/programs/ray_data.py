"""Ray Data's `map_batches`.

It runs tasks, whose workers keep the model from one job to the next. A pool of actors would load
it again for every job, inside the timing.
"""

import logging
import os
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.peers import pieces
from benchmarks.peers.programs import encoder, pipe
from benchmarks.peers.recipe import Recipe, cores

# Ray reads these on import. Without the first it listens on the machine's outward address.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
# A task that asks for a GPU gets a new worker each time, so ours use it without asking.
os.environ["RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"] = "0"

import ray

_Batch = dict[str, np.ndarray]


def _embed(recipe: Recipe, batch: _Batch) -> _Batch:
    return {"row": batch["row"], "vector": encoder.encode(recipe, batch["text"].tolist())}


def _load(recipe: Recipe) -> int:
    encoder.load(recipe)
    return os.getpid()


def _job(recipe: Recipe, cpus: int, texts: list[str]) -> np.ndarray:
    items: list[dict[str, Any]] = [{"row": row, "text": text} for row, text in enumerate(texts)]
    if recipe.is_best:
        # A task is dear, so there is one for each process, dealt rows of every length in turn.
        items.sort(key=lambda item: len(item["text"]))
        hands = [items[first :: recipe.processes] for first in range(recipe.processes)]
        dataset = ray.data.from_arrow([pa.Table.from_pylist(hand) for hand in hands if hand])
    else:
        dataset = ray.data.from_items(items)
    size = None if recipe.is_best else pieces.TUTORIAL_ROWS
    dataset = dataset.map_batches(partial(_embed, recipe), batch_size=size, num_cpus=cpus)
    found = dataset.take_batch(len(texts))
    return found["vector"][np.argsort(found["row"])]


def main() -> None:
    recipe = Recipe.inherited()
    cpus = 1 if recipe.is_on_cpu and not recipe.is_best else recipe.threads
    ray.init(
        address="local",
        num_cpus=cores(),
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
        _node_ip_address="127.0.0.1",
        _system_config={"kill_idle_workers_interval_ms": 0},
    )
    ray.data.DataContext.get_current().enable_progress_bars = False
    # First, or Ray Data's own actors would take over workers that hold the model.
    ray.data.range(1).map_batches(lambda batch: batch, batch_size=None).take_all()
    load = ray.remote(num_cpus=cpus)(_load)
    workers, loaded = cores() // cpus, set[int]()
    while len(loaded) < workers:
        loaded.update(ray.get([load.remote(recipe) for _ in range(workers)]))
    pipe.answer(partial(_job, recipe, cpus))


if __name__ == "__main__":
    main()
