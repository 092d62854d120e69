"""A section that is with the workers, and how much of it they have finished."""

from dataclasses import dataclass

import numpy as np

from batchwell.data import failures
from batchwell.data.batches import Indices
from batchwell.data.wire import Parcel
from batchwell.errors import BatchwellError
from batchwell.files.input.section import Section
from batchwell.partial import PartialResult
from batchwell.results.handle import Handle
from batchwell.store.records import Receipt


@dataclass
class InFlight:
    section: Section
    chunk_rows: int
    job: Handle | None = None

    def inputs_done(self) -> int:
        record = (job := self.job) and job.backend.store.records.get(job.id)
        return record.done if record else 0

    def rows_done(self) -> int:
        """An estimate, if a row has several inputs."""
        done = self.inputs_done()
        return done and min(done, done * self.section.rows // len(self.section.sent))

    def rows_succeeded(self) -> int:
        """Those that have an output for each of their inputs."""
        sent = self.section.sent
        lacking = np.delete(sent, self._answered(self._receipts()))
        return len(np.setdiff1d(sent, lacking))

    def result_so_far(self, unfinished: BatchwellError) -> PartialResult:
        """The outputs of its finished chunks. The inputs of the others get this error."""
        receipts = self._receipts()
        answered, outputs = self._answered(receipts), []
        if receipts and self.job:
            parcel = Parcel(len(answered), [each.outputs for each in receipts.values()])
            outputs = self.job.backend.store.payloads.open(parcel)
        lacking = np.delete(np.arange(len(self.section.sent)), answered)
        errors = dict.fromkeys(lacking.tolist(), unfinished)
        errors |= failures.unpacked(error for each in receipts.values() for error in each.errors)
        truncated = [row for each in receipts.values() for row in each.truncated]
        return PartialResult(outputs, answered, errors, truncated)

    def _receipts(self) -> dict[int, Receipt]:
        """By the index of each finished chunk's first input."""
        if (job := self.job) is None:
            return {}
        starts = range(0, len(self.section.sent), self.chunk_rows)
        found = job.backend.store.records.receipts(job.id, range(len(starts)))
        return {start: receipt for start, receipt in zip(starts, found, strict=True) if receipt}

    def _answered(self, receipts: dict[int, Receipt]) -> Indices:
        has_output = np.zeros(len(self.section.sent), bool)
        for start, receipt in receipts.items():
            has_output[start : start + receipt.rows] = True
            has_output[[error.row for error in receipt.errors]] = False
        return np.flatnonzero(has_output)
