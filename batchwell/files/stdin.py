"""Standard input, which can be read once, and so is known by the bytes that it has given so far."""

import hashlib
import io
import sys
import tempfile
from typing import Any, BinaryIO

from batchwell.errors import InputError
from batchwell.files.readers.file import Chained

_BLOCK_BYTES = 2**20


class Stdin(io.RawIOBase):
    def __init__(self) -> None:
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("The input is -, but nothing is piped in.")
        self._digest, self._size = hashlib.sha256(), 0
        self._read_ahead: BinaryIO = io.BytesIO()

    @property
    def fingerprint(self) -> str:
        return f"stdin:{self._size}:{self._digest.hexdigest()}"

    def catch_up(self, fingerprint: str) -> None:
        """Read as far as an earlier run did, for the two fingerprints to be compared."""
        kind, size, *_ = fingerprint.split(":")
        self._read_ahead = tempfile.TemporaryFile()  # noqa: SIM115
        while kind == "stdin" and (data := self.read(min(int(size) - self._size, _BLOCK_BYTES))):
            self._read_ahead.write(data)
        self._read_ahead.seek(0)

    def reader(self) -> BinaryIO:
        return io.BufferedReader(Chained(self._read_ahead, self))

    def readinto(self, buffer: Any) -> int:
        size = sys.stdin.buffer.readinto(buffer)  # type: ignore[union-attr]
        self._digest.update(memoryview(buffer)[:size])
        self._size += size
        return size

    def close(self) -> None:
        super().close()
        if read_ahead := getattr(self, "_read_ahead", None):
            read_ahead.close()
