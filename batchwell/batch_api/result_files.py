"""Writes a batch's output and error files from its checkpoint."""

import time
from contextlib import suppress
from typing import BinaryIO, Self

from batchwell.batch_api import records
from batchwell.batch_api.batches import Batches
from batchwell.batch_api.records import FILE_PREFIX, BatchRecord, FileRecord
from batchwell.errors import StorageError
from batchwell.storage import multipart, places


class ResultFile:
    """It has an id of its own, so no two drivers of one batch ever write the same file."""

    def __init__(self, batches: Batches, batch: BatchRecord, name: str) -> None:
        self._batch, self._name, self._id = batch, name, records.new_id(FILE_PREFIX)
        self._place = batches.staged(batch.id, self._id)
        self._file: BinaryIO | None = None
        self.lines = self._bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        """After an error it goes, as what failed attempts left would keep a full disk full."""
        if error and self._file:
            with suppress(StorageError):
                if self._file.closed:
                    multipart.abort(self._place)  # Closing it may have failed halfway.
                else:
                    places.abandon(self._file)
                self._place.remove()

    def write(self, lines: list[bytes]) -> None:
        if lines:
            self._file = self._file or self._place.writer()
            self._bytes += self._file.write(b"".join(lines))
            self.lines += len(lines)

    def finish(self) -> FileRecord | None:
        """None if it has no line."""
        if self._file is None:
            return None
        self._file.close()
        now = int(time.time())
        return FileRecord(
            id=self._id,
            bytes=self._bytes,
            created_at=now,
            expires_at=now + self._batch.keeps_output_s,
            filename=f"{self._batch.id}_{self._name}.jsonl",
            purpose="batch_output",
        )
