"""Which model a file job runs on: its name, and the weights that the workers hold under it."""

import time
from collections.abc import Callable

from batchwell.broker.link import Link
from batchwell.broker.routing import Cluster
from batchwell.errors import ConfigError
from batchwell.files.manifest import Model

# Workers report every second. One that was started with the command needs a moment more.
_FIRST_REPORT_S = 5.0


def await_model(link: Link, asked: str | None, check: Callable[[], None]) -> Model:
    """Waits for as long as a worker is loading it."""
    gives_up = time.monotonic() + _FIRST_REPORT_S
    while True:
        check()
        with link.reaching():
            cluster = link.router.cluster()
        name = cluster.resolve(asked, None) if cluster.workers else asked
        if name and (model := find(cluster, name)):
            return model
        if any(name in worker.models for worker in cluster.workers):
            gives_up = time.monotonic() + _FIRST_REPORT_S
        elif time.monotonic() > gives_up:
            raise ConfigError(
                f"No worker on {link.redis.address} serves {repr(name) if name else 'any model'}. "
                "Start one with `batchwell up` or `celery -A tasks worker -Q gpu0`."
            )
        time.sleep(0.1)


def find(cluster: Cluster, name: str) -> Model | None:
    """None while no worker is ready with it."""
    served = {w.name: w.models[name] for w in cluster.workers if w.serves(name)}
    revisions = {model.revision: worker for worker, model in served.items()}
    if len(revisions) > 1:
        listed = ", ".join(f"{worker} has {revision}" for revision, worker in revisions.items())
        raise ConfigError(f"The workers hold different revisions of {name!r}: {listed}.")
    precisions = sorted({model.precision for model in served.values() if model.precision})
    return Model(name, revisions.popitem()[0], precisions) if served else None
