"""`batchwell profile` times a real device, and `batchwell simulate` plays such a table back."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from batchwell.celery_ext.app import App
from batchwell.config import address, profiles
from batchwell.config.split import CPU, MOST_QUERY_ROWS, Split
from batchwell.errors import ConfigError, InputError
from batchwell.launch.cluster import LocalCluster
from batchwell.store.registry import WorkerReport
from client import terminal
from client.capacity import options
from client.capacity.generator import Generator
from client.capacity.queries import Sizes

_WARM_UPS = 2


def profile(
    context: typer.Context,
    output: Annotated[Path, typer.Option("--output", "-o", help="A JSON file to write.")],
    model: options.Model = None,
    queue: Annotated[str | None, typer.Option(help="Default: the first GPU's.")] = None,
    max_size: Annotated[int, typer.Option(min=1, max=MOST_QUERY_ROWS, help="Rows.")] = 1024,
    repeats: Annotated[int, typer.Option(min=1, help="Batches of each size.")] = 7,
    rows: options.Rows = None,
    column: options.Column = None,
    param: options.Param = None,
) -> None:
    """Record a model's time against the size of a batch, on an idle worker."""
    options.require_writable(output)
    console, times = terminal.console(), {}
    with options.generating(context.params) as generator:
        worker = _worker(generator, queue)
        console.print(terminal.printable(f"{generator.model} on {worker.device_name}:"))
        for size in sorted({2**power for power in range(max_size.bit_length())} | {max_size}):
            sizes = Sizes.parse(str(size), size)
            fixed = replace(generator, sizes=sizes, queue=worker.queue, timeout_s=600)
            # An empty split keeps a large batch whole.
            model_s = fixed.one_by_one(_WARM_UPS + repeats, 0, Split()).model_s[_WARM_UPS:]
            if np.isnan(model_s).any():
                raise ConfigError(f"{worker.name} gives no timings. Upgrade Batchwell there.")
            times[size] = round(float(np.median(model_s)) * 1e3, 3)
            console.print(f"{size:>6,} rows {times[size]:>12,.3f} ms")
        generator.settle()
        served = _worker(generator, worker.queue).models[generator.model]
    found = profiles.Profile(
        model=generator.model,
        device=worker.device_name,
        measured=True,
        output_bytes=round(served.output_bytes),
        ms_by_rows=times,
    )
    options.write(output, found.dumps())


def _worker(generator: Generator, queue: str | None) -> WorkerReport:
    if generator.cluster.steps(generator.model):
        raise InputError(f"{generator.model!r} is a pipeline. Profile its steps.")
    there = [worker for worker in generator.workers if queue in (None, worker.queue)]
    if not there:
        raise ConfigError(f"No worker on queue {queue!r} has {generator.model!r} ready.")
    first = min(there, key=lambda worker: (worker.queue == CPU, worker.queue))
    if len({worker.device_name for worker in there if worker.queue == first.queue}) > 1:
        raise ConfigError(f"The workers on {first.queue!r} have different devices. Stop some.")
    return first


def simulate(
    files: Annotated[list[Path], typer.Argument(metavar="PROFILE...", help="One for each model.")],
    count: Annotated[int, typer.Option(min=1, max=64, help="Of accelerators.")] = 1,
) -> None:
    """Run simulated accelerators, for `load --simulate` and `tune --simulate` alone."""
    loaded = list(map(profiles.load, files))
    profiles.settings(loaded)
    url = address.configured_redis_url() or address.DEFAULT_URL
    with App("batchwell", url) as app:
        taken = {worker.queue for worker in app.store.registry.read(with_simulated=True)[1]}
    names = (f"simulated{number}" for number in range(count + len(taken)))
    queues = [name for name in names if name not in taken][:count]
    terminal.stop_as_by_ctrl_c()
    with suppress(KeyboardInterrupt), LocalCluster(url, queues, profiles=loaded) as cluster:
        models = ", ".join(f"{each.model} ({each.description})" for each in loaded)
        terminal.console().print(terminal.printable(f"Simulating {count} x {models}."))
        cluster.watch()
