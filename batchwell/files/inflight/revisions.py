"""Which model a file job runs on: its name, and the weights that the workers hold under it."""

from collections.abc import Callable
from contextlib import suppress

from batchwell.errors import ConfigError, RedisUnavailableError
from batchwell.files.output.manifest import ModelVersion
from batchwell.results.waiter import Deadline, poll
from batchwell.store.cluster import Cluster
from batchwell.store.store import Store

# Workers report every second. One that has only just started needs longer.
_FIRST_REPORT_S = 5.0
# During a reload, the workers' revisions differ until the slowest has loaded.
_RELOAD_S = 120.0


def await_model(
    store: Store, asked: str | None, check: Callable[[], None]
) -> tuple[ModelVersion, dict[str, str | None]]:
    """The model's version and its `revisions`. Waits as long as a worker is loading the model."""
    deadline, reloads, name = Deadline(_FIRST_REPORT_S), Deadline(_RELOAD_S), asked

    def look() -> tuple[ModelVersion, dict[str, str | None]] | None:
        nonlocal name
        check()
        cluster = store.cluster()
        name = cluster.resolve(asked, None) if cluster.workers else asked
        try:
            if name and (model := find(cluster, name)):
                return model, revisions(cluster, name) or {}
        except ConfigError:
            if reloads.has_passed:
                raise
        if any(name in worker.models for worker in cluster.workers):
            deadline.restart()
        return None

    def late() -> ConfigError:
        return ConfigError(
            f"No worker on {store.redis.address} serves {repr(name) if name else 'any model'}. "
            "Start one with `batchwell up` or `celery -A tasks worker -Q gpu0`."
        )

    return poll(look, deadline, late)


def find(cluster: Cluster, name: str) -> ModelVersion | None:
    """The model's version, or None until the model and all of its steps are ready."""
    if (found := revisions(cluster, name)) is None:
        return None
    served = (
        worker.models[each] for worker in cluster.workers for each in found if worker.serves(each)
    )
    precisions = sorted({model.precision for model in served if model.precision})
    steps = "".join(f", {each} {found[each]}" for each in sorted(found) if each != name)
    kind = next((each.kind for each in cluster.serving(name) if each.kind), None)
    return ModelVersion(name, found[name] and f"{found[name]}{steps}", precisions, kind)


def add_joined_precisions(store: Store, model: ModelVersion) -> None:
    """Pins fix a job's revision, but a worker with another precision may join."""
    with suppress(RedisUnavailableError, ConfigError):
        now = find(store.cluster(), model.name)
        if now and set(now.precisions) & set(model.precisions):
            model.precisions = sorted({*now.precisions, *model.precisions})


def revisions(cluster: Cluster, name: str) -> dict[str, str | None] | None:
    """The revision of the model, and of each model that it calls. None until all are ready."""
    held = {w.models[name].revision: w.name for w in cluster.workers if w.serves(name)}
    if len(held) > 1:
        listed = ", ".join(f"{worker} has {revision}" for revision, worker in held.items())
        raise ConfigError(f"The workers hold different revisions of {name!r}: {listed}.")
    steps = [revisions(cluster, step) for step in cluster.steps(name)]
    if not held or None in steps:
        return None
    return {name: held.popitem()[0]} | {n: r for step in steps for n, r in (step or {}).items()}
