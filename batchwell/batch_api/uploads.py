"""A file on its way into the store. One thread at a time may use it."""

import time
from contextlib import suppress
from typing import BinaryIO

from batchwell.batch_api import records
from batchwell.batch_api.files import Files
from batchwell.batch_api.records import FILE_PREFIX, FileRecord
from batchwell.batch_api.space import Space
from batchwell.errors import LimitError, StorageError
from batchwell.storage import multipart, places

MAX_BYTES = 2**30

# An upload that does not say its size claims room again each time it has grown by this factor.
_GROWTH = 1.25
# The clean-up takes an old claim for that of a gateway that was killed.
_RENEW_EVERY_S = 60


class Upload:
    def __init__(self, files: Files, space: Space) -> None:
        self._files, self._space = files, space
        self._id, self._created_at = records.new_id(FILE_PREFIX), int(time.time())
        self._content = files.content(self._id)
        self._writer: BinaryIO | None = None
        self._size, self._claimed, self._claimed_at = 0, 0, 0.0

    def begin(self, expected_bytes: int) -> None:
        self._claim(expected_bytes)
        self._writer = self._content.writer()

    def write(self, data: bytes) -> None:
        assert self._writer
        self._size += len(data)
        require_size(self._size)
        if self._size > self._claimed * _GROWTH:
            self._claim(self._size)
        elif time.monotonic() - self._claimed_at > _RENEW_EVERY_S:
            self._claim(self._claimed)
        self._writer.write(data)

    def finish(self, filename: str, purpose: str, kept_s: int) -> FileRecord:
        """The record to publish."""
        assert self._writer
        if self._size > self._claimed:
            self._claim(self._size)
        self._writer.close()
        if (info := self._content.info()) is None or info["size"] != self._size:
            raise StorageError("The upload stalled for so long that it was cleaned up.")
        return FileRecord(
            id=self._id,
            bytes=self._size,
            created_at=self._created_at,
            expires_at=self._created_at + kept_s,
            filename=filename,
            purpose=purpose,
        )

    def publish(self, record: FileRecord) -> None:
        """The claim goes last, as it keeps the clean-up from content that has no record yet."""
        self._files.publish(record)
        with suppress(StorageError):  # The clean-up releases it.
            self._space.release(self._id, self._claimed)

    def discard(self) -> None:
        """Undo whatever was done. The claim goes last, as it leads the clean-up to the rest."""
        if self._writer and self._writer.closed:
            self._files.withdraw(self._id)
            multipart.abort(self._content)  # Closing it may have failed halfway.
        elif self._writer:
            places.abandon(self._writer)
        self._content.remove()
        self._space.release(self._id, self._claimed)

    def _claim(self, size: int) -> None:
        self._space.claim(self._id, size, self._claimed)
        self._claimed, self._claimed_at = size, time.monotonic()


def require_size(size: float) -> None:
    if size > MAX_BYTES:
        raise LimitError(f"A file may have {MAX_BYTES:,} bytes. Split this one.")
