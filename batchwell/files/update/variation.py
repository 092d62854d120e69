"""Whether a model may give equal inputs different outputs."""

from collections.abc import Iterator
from typing import Any

from batchwell.store.cluster import Cluster
from batchwell.store.registry import ServedModel

_MAY_SAMPLE = ("generate", "chat")


def samples(cluster: Cluster, model: str, params: dict[str, Any]) -> bool:
    """Whether it samples with no seed. Where that cannot be told, a language model is taken to."""
    if any(step.kind in _MAY_SAMPLE for step in _steps(cluster, model)):
        return True  # The pipeline's config has parameters of its own for each step.
    defaults = [_defaults(served) for served in cluster.serving(model)] or [{}]
    return any(
        (asked.get("temperature") or asked.get("do_sample")) and asked.get("seed") is None
        for asked in (each | params for each in defaults)
    )


def reads_a_table(cluster: Cluster, model: str) -> bool:
    """A lookup's table may change while its revision stays."""
    return any(each.kind == "lookup" for each in (*cluster.serving(model), *_steps(cluster, model)))


def _defaults(served: ServedModel) -> dict[str, Any]:
    unknown = {"do_sample": True} if served.kind in _MAY_SAMPLE else {}
    return unknown if served.sampling is None else served.sampling


def _steps(cluster: Cluster, model: str) -> Iterator[ServedModel]:
    for step in cluster.steps(model):
        yield from cluster.serving(step)
        yield from _steps(cluster, step)
