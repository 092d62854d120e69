"""Runs a model on its replicas: picks one for each request or chunk, and retries after a crash."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from batchwell.config.split import CPU
from batchwell.data.work import Lane
from batchwell.errors import BatchwellError
from batchwell.runtime.protocol import Ended, Load, Run
from batchwell.store import names
from batchwell.store.cluster import UNMEASURED_S_PER_ROW
from batchwell.store.rates import Rates
from batchwell.store.registry import ServedModel
from worker_config.models.crashes import Crash, CrashHistory
from worker_config.models.meter import Meter
from worker_config.models.replica import Replica
from worker_config.runner import CHUNKS_PER_REPLICA, Outputs, Prefetch, Runner, Status, Work

_SAMPLING = ("temperature", "do_sample", "seed")


class ReplicaSet(Runner):
    def __init__(
        self, load: Load, variables: dict[str, str], on_change: Callable[[], None], rates: Rates
    ) -> None:
        self._model, self._on_change, self._rates = load.model, on_change, rates
        self.settings, self.processes = load.settings, load.settings.replicas
        self._lock = threading.Lock()
        self._meter = Meter()
        self._output_bytes = 0.0
        self._tickets = itertools.count()
        self._replicas = [
            Replica(load, variables, self._on_ran, on_change, self._await_turn)
            for _ in range(self.processes)
        ]
        self._held_rows: dict[Lane, Counter[Replica]] = {lane: Counter() for lane in Lane}

    @property
    def status(self) -> Status:
        with self._lock:
            requests, chunks = (
                self._held_rows[lane].total() for lane in (Lane.INTERACTIVE, Lane.BULK)
            )
            # A new request waits behind all the others, and one micro-batch of chunks.
            wait_s = requests * (self._seconds_per_row or UNMEASURED_S_PER_ROW) / self.processes
            wait_s += self._meter.micro_batch_s if chunks else 0.0
        ready = [replica.is_ready for replica in self._replicas]
        return Status(
            revisions=[replica.loaded.revision for replica in self._replicas],
            is_ready=any(ready),
            is_loaded=all(ready),
            load_error=next(filter(None, (replica.load_error for replica in self._replicas)), None),
            is_busy=bool(requests or chunks),
            wait_s=wait_s,
            example=self._replicas[0].loaded.example,
        )

    def prefetches(self, own_queue: str) -> list[Prefetch]:
        bulk = Prefetch(
            names.bulk_queues(own_queue, self._model), CHUNKS_PER_REPLICA * self.processes
        )
        # A CPU worker takes no more of a query's pieces than it can begin, so they spread out.
        pieces = Prefetch([names.piece_queue(self._model)], self.processes)
        requests = Prefetch.of_requests(
            names.request_queue(self._model), names.request_queue(self._model, own_queue)
        )
        return [requests, bulk, pieces] if own_queue == CPU else [requests, bulk]

    def run(self, work: Work, threads: int | None) -> Outputs:
        with self._lock:
            replica = min(self._replicas, key=lambda replica: self._burden(replica, work))
            self._hold(replica, work.kind.lane, work.rows)
        outcome = "requests" if work.kind.lane is Lane.INTERACTIVE else "chunks"
        try:
            outputs = self._run_through_crashes(replica, work, threads)
            if outputs.started:  # Otherwise the body is no model's output, and may be a tokenizer.
                row_bytes = len(outputs.body) / (work.rows or 1)
                self._output_bytes = max(row_bytes, self._output_bytes / 2)
            if work.sent and outputs.started:
                with self._lock:
                    self._meter.add_answer(work.kind.lane, work.sent, outputs.started)
            return outputs
        except BatchwellError:
            outcome = "failures"
            raise
        finally:
            with self._lock:
                self._meter.counts[outcome] += 1
                self._hold(replica, work.kind.lane, -work.rows)

    def drain(self) -> None:
        for replica in self._replicas:
            replica.drain()

    def start(self) -> None:
        for replica in self._replicas:
            replica.start()

    def stop(self) -> None:
        for replica in self._replicas:
            replica.stop()

    def report(self) -> ServedModel:
        counted = ("rows", "requests", "chunks", "failures", "micro_batches")
        loaded, status = self._replicas[0].loaded, self.status
        with self._lock:
            held_rows = {lane.value: held.total() for lane, held in self._held_rows.items()}
            return ServedModel(
                kind=loaded.kind or self.settings.kind,
                stage=self._replicas[0].stage,
                slots=loaded.slots,
                waiting=next(filter(None, (replica.waiting for replica in self._replicas)), None),
                sketch=loaded.sketch,
                split=self.settings.split,
                takes_pieces=True,
                sampling={n: v for n, v in self.settings.options.items() if n in _SAMPLING},
                usage=self._meter.usage(self.processes, held_rows),
                ready=status.is_ready,
                restarts=sum(replica.restarts for replica in self._replicas),
                replicas=self.processes,
                precision=loaded.precision,
                revision=status.revision,
                streams=loaded.streams,
                signature=loaded.signature,
                choice=loaded.choice,
                sets_chunk_rows=self.settings.chunk_rows is not None,
                shared_rows=loaded.shared_rows,
                prepare_s_per_row=self._meter.prepare_s_per_row,
                output_bytes=self._output_bytes,
                seconds_per_row=self._seconds_per_row,
                rows_per_s=self._meter.rows_per_s,
                **{name: self._meter.counts[name] for name in counted},  # type: ignore[arg-type]
            )

    @property
    def _seconds_per_row(self) -> float | None:
        """Under a rate limit, no less than that allows."""
        limit = self.settings.max_rows_per_s
        return max(self._meter.seconds_per_row or 0, self.processes / limit if limit else 0) or None

    def _await_turn(self, rows: int) -> None:
        """Block until these rows may begin, under the limit that all workers share."""
        limit = self.settings.max_rows_per_s
        assert limit
        seconds = rows / limit
        # Only a worker that is stopping gives up on Redis. It then keeps to the limit alone.
        with suppress(BatchwellError):
            seconds = self._rates.reserve(self._model, rows, limit)
        time.sleep(seconds)

    def _hold(self, replica: Replica, lane: Lane, rows: int) -> None:
        """Callers are told at once if it changes how long a request would wait."""
        held = self._held_rows[lane]
        held[replica] += rows
        if lane is Lane.INTERACTIVE or held.total() in (0, rows):
            self._on_change()

    def _run_through_crashes(self, replica: Replica, work: Work, threads: int | None) -> Outputs:
        history = CrashHistory(self._model, work)
        while True:
            run = Run(
                ticket=next(self._tickets),
                kind=work.kind,
                rows=work.rows,
                params=work.params,
                first_row=work.first_row,
                threads=threads,
                deadline=work.deadline,
                is_partial=work.is_partial,
                is_careful=history.needs_care,
                errors=history.errors,
            )
            try:
                return replica.run(run, work)
            except Crash as crash:
                history.add(crash, run.ticket, by_row=bool(replica.loaded.slots))

    def _burden(self, replica: Replica, work: Work) -> tuple[bool, bool, int, int]:
        is_other = bool(work.pin and work.pin.revision != replica.loaded.revision)
        in_all = sum(held[replica] for held in self._held_rows.values())
        return is_other, not replica.is_ready, self._held_rows[work.kind.lane][replica], in_all

    def _on_ran(self, ran: Ended) -> None:
        with self._lock:
            self._meter.add(ran)
