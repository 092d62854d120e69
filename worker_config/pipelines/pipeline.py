"""A pipeline is a caller too: a worker's thread sends each step to its model, and waits for it.

Its requests are prefetched apart from all others. They would otherwise fill the worker, and leave
no room for the steps that they are waiting for.
"""

import hashlib
import math
import threading
from collections import Counter
from concurrent import futures
from typing import Any
from uuid import uuid4

import msgspec
import numpy as np

from batchwell.celery_ext.app import App
from batchwell.config.graph import INPUT, Graph
from batchwell.config.settings import ModelSettings
from batchwell.data import batches, failures, text_limit, unsendable, wire
from batchwell.data.failures import RowError
from batchwell.data.work import Lane
from batchwell.errors import (
    BatchwellError,
    LostError,
    PredictorError,
    suggest,
)
from batchwell.partial import PartialResult
from batchwell.results.handle import Handle
from batchwell.store import names
from batchwell.store.records import Order
from batchwell.store.registry import ServedModel
from batchwell.submit import dispatch
from batchwell.timings import Timings
from worker_config.pipelines import combining
from worker_config.pipelines.combining import Rows
from worker_config.runner import (
    CHUNKS_PER_REPLICA,
    Outputs,
    Prefetch,
    Requeue,
    Runner,
    Status,
    Work,
)

_CHECK_EVERY_S = 0.5
_REQUESTS = 64


class PipelineRunner(Runner):
    def __init__(self, app: App, name: str, settings: ModelSettings) -> None:
        self.app, self.name, self.settings, self.graph = app, name, settings, settings.graph
        digest = hashlib.sha256(msgspec.json.encode(self.graph)).hexdigest()
        self._revision = f"steps-{digest[:12]}"
        self.is_stopping = False
        self._counts: Counter[str] = Counter()

    @property
    def status(self) -> Status:
        return Status([self._revision])

    def prefetches(self, own_queue: str) -> list[Prefetch]:
        chunks = CHUNKS_PER_REPLICA * len(self.graph.steps)
        requests = Prefetch([names.request_queue(self.name)], _REQUESTS)
        return [Prefetch(names.bulk_queues(own_queue, self.name), chunks), requests]

    def takes(self, order: Order) -> bool:
        return order.sent_to == names.request_queue(self.name)

    def run(self, work: Work, threads: int | None) -> Outputs:
        try:
            outputs = _Execution(self, work).outputs()
        except BatchwellError:
            self._counts["failures"] += 1
            raise
        self._counts.update(
            {"chunks" if work.kind.lane is Lane.BULK else "requests": 1, "rows": work.rows}
        )
        return outputs

    def drain(self) -> None:
        """Requeue all of its work, whose steps may need this worker, which takes no more."""
        self.is_stopping = True

    def report(self) -> ServedModel:
        counted = ("rows", "requests", "chunks", "failures", "micro_batches", "restarts")
        return ServedModel(
            kind=self.settings.kind,
            ready=True,
            replicas=1,
            precision=None,
            revision=self._revision,
            seconds_per_row=None,
            rows_per_s=0.0,
            steps=self.graph.models,
            first_step=self.graph.first_model,
            **{name: self._counts[name] for name in counted},  # type: ignore[arg-type]
        )


class _Execution:
    """One request or chunk. Each step has a thread, which waits for the steps that it reads."""

    def __init__(self, pipeline: PipelineRunner, work: Work) -> None:
        self._pipeline, self._app, self._work = pipeline, pipeline.app, work
        self._graph: Graph = pipeline.graph
        self._params = wire.loads(work.params)
        self._made: dict[str, futures.Future[Rows]] = {}
        self._errors: dict[int, RowError] = {}
        self._truncated: set[int] = set()
        self._timings: list[Timings] = []
        self._is_over = threading.Event()

    def outputs(self) -> Outputs:
        self._check_params()
        batch = batches.as_batch(wire.loads(bytearray().join(self._work.body)))
        places, unsent = unsendable.separate(batch, self._work.first_row)
        for error in unsent:
            self._add_error(error)
        batch = batches.take(batch, places) if unsent else batch
        self._work.begin()
        with futures.ThreadPoolExecutor(1 + len(self._graph.steps)) as threads:
            self._made[INPUT] = threads.submit(Rows, places, batch)
            for name in self._graph.steps:
                self._made[name] = threads.submit(self._step, name)
            try:
                self._await_all()
            finally:
                self._is_over.set()
        made = {name: rows.result() for name, rows in self._made.items()}
        places, outputs = combining.gather(self._graph.output, made)
        # A row may have failed in a step that the output does not read.
        is_good = ~np.isin(places + self._work.first_row, list(self._errors))
        body = wire.dumps(batches.take(outputs, np.flatnonzero(is_good)))
        truncated = sorted(self._truncated - self._errors.keys())
        return Outputs(
            body,
            failures.packed(self._errors[row] for row in sorted(self._errors)),
            truncated,
            steps=self._timings,
        )

    def _check_params(self) -> None:
        steps = [name for name, step in self._graph.steps.items() if step.model]
        for name, value in self._params.items():
            if name not in steps or not isinstance(value, dict):
                raise failures.of_params(
                    f"A pipeline's params are a dict for each step, and {name!r} is none. "
                    + suggest(name, steps)
                )
            text_limit.require_not_asked(value)

    def _await_all(self) -> None:
        while True:
            done, left = futures.wait(self._made.values(), _CHECK_EVERY_S, futures.FIRST_EXCEPTION)
            for step in done:
                step.result()
            if not left:
                return
            self._work.check()
            if self._pipeline.is_stopping:
                raise Requeue

    def _step(self, name: str) -> Rows:
        step = self._graph.steps[name]
        made = {read: self._made[read].result() for read in step.reads}
        where = f"Pipeline {self._pipeline.name!r}, step {name!r}"
        try:
            places, batch = rows = combining.gather(step.input, made)
            if not len(places):
                return Rows(places, [])
            if step.combine:
                members = list(batch.values())  # type: ignore[union-attr]
                return Rows(places, getattr(combining, step.combine)(members))
            result = self._call(step.model or "", rows, step.params | self._params.get(name, {}))
        except BatchwellError as error:
            raise failures.prefixed(f"{where}: ", error) from None
        except (TypeError, ValueError, KeyError) as error:
            raise PredictorError(f"{where}: its inputs do not fit together: {error}") from None
        absolute = (places + self._work.first_row).tolist()
        self._truncated.update(absolute[row] for row in result.truncated)
        for row, failure in result.errors.items():
            failure = failures.renumbered(failure, absolute[row])
            self._add_error(failures.prefixed(f"{where}: ", failure))
        return Rows(places[result.rows], result.outputs)

    def _add_error(self, error: BatchwellError) -> None:
        if not self._work.is_partial:
            raise error
        failed = RowError.of(error)
        self._errors[failed.row] = failed

    def _call(self, model: str, rows: Rows, params: dict[str, Any]) -> PartialResult:
        app, id = self._app, str(uuid4())
        if self._work.owner is None:
            dispatch.send(app, rows.batch, model, params, partial=True, task_id=id)
        else:  # A chunk's steps are bulk work too, and keep to its job's versions.
            size = app.store.cluster().chunk_rows.get(model, len(rows.places))
            chunks = map(wire.dumps, batches.split(rows.batch, size))
            try:
                dispatch.send_section(
                    app,
                    id,
                    chunks,
                    rows=len(rows.places),
                    chunk_rows=size,
                    model=model,
                    params=params,
                    owner=self._work.owner,
                )
            except LostError:  # This worker stalled as it sent them. No caller could send again.
                raise Requeue from None
        handle = Handle(app.backend, id)
        try:
            result = handle.get(math.inf, self._require_running)
            self._timings.extend(filter(None, [handle.timings()]))
            return result
        finally:
            app.backend.forget(id)

    def _require_running(self) -> None:
        if self._is_over.is_set():
            raise Requeue
