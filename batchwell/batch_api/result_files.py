"""Writes a batch's output and error files from its checkpoint."""

import time
from contextlib import ExitStack
from typing import BinaryIO

from batchwell.batch_api import records
from batchwell.batch_api.batches import Batches
from batchwell.batch_api.records import FILE_PREFIX, BatchRecord, FileRecord


class ResultFile(ExitStack):
    """It has an id of its own, so no two drivers of one batch ever write the same file."""

    def __init__(self, batches: Batches, batch: BatchRecord, name: str) -> None:
        super().__init__()
        self._batch, self._name, self._id = batch, name, records.new_id(FILE_PREFIX)
        self._place = batches.staged(batch.id, self._id)
        self._file: BinaryIO | None = None
        self.lines = self._bytes = 0

    def write(self, lines: list[bytes]) -> None:
        if lines:
            self._file = self._file or self.enter_context(self._place.writer())
            self._bytes += self._file.write(b"".join(lines))
            self.lines += len(lines)

    def record(self) -> FileRecord | None:
        """None if it has no line."""
        if not self.lines:
            return None
        now = int(time.time())
        return FileRecord(
            id=self._id,
            bytes=self._bytes,
            created_at=now,
            expires_at=now + self._batch.keeps_output_s,
            filename=f"{self._batch.id}_{self._name}.jsonl",
            purpose="batch_output",
        )
