"""`batchwell status`: the workers, their models, and what waits in the queues."""

import time
from typing import Any

import msgspec
from rich.console import Console

from batchwell.celery_ext.app import App
from batchwell.store.registry import ServedModel
from client import queue_depths, terminal
from worker_config.node.host import installed_versions

_WORKER_KEYS = ["name", "queue", "state", "host", "pid", "device", "device_name", "versions"]
_WORKER_KEYS += ["reload_errors", "simulated"]
_MODEL_NUMBERS = {
    "Replicas": "replicas",
    "Rows/s": "rows_per_s",
    "Rows": "rows",
    "Requests": "requests",
    "Chunks": "chunks",
    "Failed": "failures",
    "Restarts": "restarts",
}


def collect(app: App) -> dict[str, Any]:
    """What `--json` prints. Its keys are public."""
    workers = sorted(app.store.registry.read(with_simulated=True)[1], key=lambda w: w.simulated)
    queues = queue_depths.survey(app, workers)
    served, lost = {worker.queue for worker in workers}, app.store.registry.lost()
    read = queue_depths.read_by([worker for worker in workers if worker.state == "ready"])
    return {
        "redis": str(app.addresses.broker),
        "versions": installed_versions(),
        "workers": [
            {key: getattr(worker, key) for key in _WORKER_KEYS}
            | {"memory": msgspec.to_builtins(worker.memory)}
            | {"models": {name: _public(model) for name, model in worker.models.items()}}
            for worker in workers
        ],
        "queues": {q.name: q.depth for q in queues if q.depth or q.name in served},
        "lost": [
            {"name": worker.name, "seen": worker.seen, "models": list(worker.models)}
            for worker in lost
        ],
        "unserved_models": sorted(
            {name for worker in (*workers, *lost) for name in worker.chunk_rows}.difference(
                *(worker.models for worker in workers)
            )
        ),
        "unserved_queues": [q.name for q in queues if q.depth and q.name not in read],
    }


def _public(model: ServedModel) -> dict[str, Any]:
    found = msgspec.to_builtins(model)
    return {key: value for key, value in found.items() if key not in ("sketch", "usage")}


def show(status: dict[str, Any], console: Console) -> None:
    console.print(f"Redis: {status['redis']}")
    if all(worker["simulated"] for worker in status["workers"]):
        console.print("No worker is up. Start one with `celery -A tasks worker -Q gpu0`.")
    workers = terminal.table("Worker", "State", "Queue", "Device", "Versions")
    models = terminal.table(
        "Model", "Worker", "Precision", "Revision", numbers=tuple(_MODEL_NUMBERS)
    )
    choices = terminal.table("Model", "Worker", "Runtime", numbers=("Batch tokens", "Error"))
    for worker in status["workers"]:
        device = f"{worker['device']} ({worker['device_name']})"
        if memory := worker["memory"]:
            device += f", {memory['used'] / 2**30:.1f} of {memory['total'] / 2**30:.1f} GiB"
        installed = ", ".join(map(" ".join, worker["versions"].items()))
        workers.add_row(worker["name"], worker["state"], worker["queue"], device, installed)
        for name, model in worker["models"].items():
            numbers = (f"{model[key]:,.0f}" for key in _MODEL_NUMBERS.values())
            precision = (model["precision"] or "-") if model["ready"] else "loading"
            older = f" and {len(model['older'])} older" if model["older"] else ""
            revision = terminal.printable((model["revision"] or "-")[:18] + older)
            models.add_row(name, worker["name"], precision, revision, *numbers)
            if choice := model["choice"]:
                error = "-" if choice["error"] is None else f"{choice['error']:.1e}"
                tokens = "-" if choice["batch_tokens"] is None else f"{choice['batch_tokens']:,}"
                choices.add_row(name, worker["name"], choice["runtime"], tokens, error)
    queues = terminal.table("Queue", numbers=("Waiting",))
    for queue, depth in status["queues"].items():
        queues.add_row(queue, f"{depth:,}")
    for table in (workers, models, choices, queues):
        if table.row_count:
            console.print()
            console.print(table)
    if trouble := _trouble(status):
        console.print(terminal.printable("\n" + "\n".join(trouble)), soft_wrap=True)
    for worker in status["workers"]:
        for name, model in worker["models"].items():
            if why := model["waiting"]:
                console.print(terminal.printable(f"\n{name} on {worker['name']} waits. {why}"))
        for error in worker["reload_errors"].values():
            console.print(terminal.printable(f"\n{worker['name']} did not reload: {error}"))


def _trouble(status: dict[str, Any]) -> list[str]:
    lost = [
        f"{worker['name']} is lost. Its last report was at "
        f"{time.strftime('%H:%M:%S', time.localtime(worker['seen']))}."
        for worker in status["lost"]
    ]
    models = [f"No worker serves {name}." for name in status["unserved_models"]]
    queues = [f"The work in {name} is waiting for a worker." for name in status["unserved_queues"]]
    return lost + models + queues
