"""Prometheus metrics. Every label comes from the config, a worker's name or a fixed list."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily, Metric

from batchwell.batch_api.overview import Overview
from batchwell.data.usage import ROWS, SECONDS, Histogram
from batchwell.store.registry import ServedModel, WorkerReport
from client.gateway import snapshots
from client.gateway.gateway import Gateway
from client.gateway.replies import Reply
from client.gateway.routes import Call, Routes
from client.gateway.snapshots import Snapshot

routes = Routes("Operating")

_Samples = dict[Any, Any]
"""A metric's values, keyed by tuples of label values."""

# For each metric: its type, the field of a worker's report that it shows, and its help text.
_OF_A_MODEL: dict[str, tuple[type, str, str]] = {
    "model_ready": (Gauge, "ready", "1 if the model is loaded."),
    "rows": (Counter, "rows", "Rows that have been through the model."),
    "rows_per_second": (Gauge, "rows_per_s", "Over the last ten seconds."),
    "errors": (Counter, "failures", "Requests and chunks that failed or were withdrawn."),
    "restarts": (Counter, "restarts", "Predictor processes that crashed or hung."),
}
_OF_ITS_USAGE: dict[str, tuple[type, str, str]] = {
    "model_busy_seconds": (Counter, "busy_s", "Time in the model, averaged over its replicas."),
    "model_busy_ratio": (Gauge, "busy_share", "That time's share of the last ten seconds."),
    "tokens": (Counter, "tokens", "The cost of the micro-batches, with their padding."),
    "padding_tokens": (Counter, "padding", "The padding in them."),
    "padding_ratio": (Gauge, "padding_share", "Its share of the latest micro-batches."),
}


class _Families(NamedTuple):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


@routes.add("GET", "/metrics", content_type="text/plain", is_polled=True)
async def metrics(call: Call) -> Reply:
    """Metrics for Prometheus, of the cluster and of this gateway."""
    gateway = call.gateway
    now = await snapshots.take(gateway.app, gateway.catalog)
    own = list(_of_the_gateway(gateway, now))
    if gateway.batch_service:
        own += _of_the_batches(await gateway.batch_service.overview())

    def written() -> bytes:
        return generate_latest(_Families([*own, *_of_the_cluster(now)]))

    return Reply(await asyncio.to_thread(written), CONTENT_TYPE_PLAIN_0_0_4)


def _of_the_gateway(gateway: Gateway, now: Snapshot) -> Iterator[Metric]:
    yield _family(Gauge, "redis_up", "1 if Redis answers.", "", {(): not now.redis_error})
    in_flight = {(): len(gateway.in_flight)}
    yield _family(Gauge, "gateway_in_flight", "Requests within --max-concurrency.", "", in_flight)
    answered = {tuple(map(str, key)): count for key, count in gateway.answered.items()}
    yield _family(
        Counter, "gateway_requests", "By HTTP status, for gRPC too.", "route model status", answered
    )
    durations = {(route,): each for route, each in gateway.durations.items()}
    yield _histograms("gateway_request_seconds", "Of those that succeeded.", "route", durations)


def _of_the_batches(now: Overview | None) -> Iterator[Metric]:
    yield _family(Gauge, "store_up", "1 if the store of files answers.", "", {(): now is not None})
    if now is None:
        return
    batches = {(status,): count for status, count in now.by_status().items()}
    yield _family(Gauge, "batches", "Those in the store of files.", "status", batches)
    lines = {(state,): count for state, count in now.lines().items()}
    yield _family(Gauge, "batch_lines", "The lines of those batches.", "state", lines)
    yield _family(Gauge, "store_used_bytes", "Files and checkpoints.", "", {(): now.used_bytes})
    yield _family(Gauge, "store_limit_bytes", "--max-store-bytes.", "", {(): now.max_bytes})


def _of_the_cluster(now: Snapshot) -> Iterator[Metric]:
    depths = {(q.name, q.lane.value): q.depth for q in now.queues}
    yield _family(Gauge, "queue_depth", "Requests and chunks in Redis.", "queue lane", depths)
    waits = {(q.name, q.lane.value): q.longest_wait_s for q in now.queues}
    yield _family(Gauge, "queue_oldest_wait_seconds", "The age of the oldest.", "queue lane", waits)
    yield from _of_the_workers(now.workers)
    served = {(w.name, w.queue, name): each for w in now.workers for name, each in w.models.items()}
    yield from _of_the_models(served)


def _of_the_workers(workers: list[WorkerReport]) -> Iterator[Metric]:
    def gauge(name: str, help: str, read: Callable[[WorkerReport], Any]) -> Metric:
        samples = {(w.name, w.queue, w.device): read(w) for w in workers}
        return _family(Gauge, name, help, "worker queue device", samples)

    yield gauge("worker_ready", "0 while it loads or stops.", lambda w: w.state == "ready")
    yield gauge("worker_wait_seconds", "What a new request would wait there.", lambda w: w.wait_s)
    yield gauge("gpu_memory_used_bytes", "By any process.", lambda w: w.memory and w.memory.used)
    yield gauge("gpu_memory_total_bytes", "The card's.", lambda w: w.memory and w.memory.total)


def _of_the_models(served: dict[Any, ServedModel]) -> Iterator[Metric]:
    labels = "worker queue model"
    usages = {key: each.usage for key, each in served.items() if each.usage}

    def field(owners: _Samples, name: str) -> _Samples:
        return {key: getattr(owner, name) for key, owner in owners.items()}

    def by_lane(name: str) -> _Samples:
        lanes = field(usages, name).items()
        return {(*key, lane): value for key, each in lanes for lane, value in each.items()}

    for owners, table in ((served, _OF_A_MODEL), (usages, _OF_ITS_USAGE)):
        for name, (kind, source, help) in table.items():
            yield _family(kind, name, help, labels, field(owners, source))
    sizes, durations = field(usages, "micro_batch_rows"), field(usages, "micro_batch_s")
    yield _histograms("micro_batch_rows", "Rows in a call of the model.", labels, sizes, ROWS)
    yield _histograms("model_seconds", "The time of such a call.", labels, durations)
    labels += " lane"
    yield _histograms("wait_seconds", "From sending to the model.", labels, by_lane("waited_s"))
    yield _family(
        Gauge, "held_rows", "Off the queues, and unanswered.", labels, by_lane("held_rows")
    )


def _family(kind: type, name: str, help: str, labels: str, samples: _Samples) -> Metric:
    family = kind(f"batchwell_{name}", help, labels=labels.split())
    for key, value in samples.items():
        if value is not None:
            family.add_metric(key, float(value))
    return family


def _histograms(
    name: str,
    help: str,
    labels: str,
    samples: dict[Any, Histogram],
    bounds: Sequence[float] = SECONDS,
) -> Metric:
    family = HistogramMetricFamily(f"batchwell_{name}", help, labels=labels.split())
    for key, histogram in samples.items():
        buckets = [(str(float(bound)), histogram.up_to(bound)) for bound in bounds]
        family.add_metric(key, [*buckets, ("+Inf", histogram.count)], histogram.sum)
    return family
