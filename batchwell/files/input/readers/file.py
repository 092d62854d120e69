"""One input file while it is read: its bytes, unpacked, and how far along they are."""

import io
import mmap
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from batchwell.files.arrow import selection
from batchwell.files.plan import Plan
from batchwell.storage.text import Text

FRAGMENT_BYTES = 2**21
FRAGMENT_ROWS = 2**15

_PACKED = {"gzip": (b"\x1f\x8b",), "zstd": (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")}
_START_BYTES = 8


class File(ExitStack):
    def __init__(
        self,
        raw: BinaryIO,
        suffix: str,
        plan: Plan,
        note: Callable[[str], None],
        path: str | None = None,
    ) -> None:
        """`path` is given if the file is on a local disk."""
        super().__init__()
        self._raw, self._path = self.enter_context(raw), path
        self.suffix, self.plan, self.note = suffix, plan, note
        self.rows: int | None = None
        """Set by a reader whose format tells."""
        self._look(raw)
        self._is_packed = False
        for codec, marks in _PACKED.items():
            if self.start.startswith(marks):
                self._is_packed = True
                self._look(self.enter_context(pa.CompressedInputStream(self.stream, codec)))

    def used(self, names: list[str]) -> list[str]:
        """Those of its columns that the job may send or keep."""
        if self.plan.keep is None or not self.plan.asked_columns:
            return names
        return selection.reach((*self.plan.asked_columns, *self.plan.keep), names)

    @property
    def bytes_read(self) -> int:
        return self._raw.tell() if self._raw.seekable() else 0

    @cached_property
    def text(self) -> Text:
        return Text(self.stream, self.plan.encoding, self.note)

    @cached_property
    def seekable(self) -> BinaryIO:
        """For formats whose index is at the end. A pipe or a packed file is copied to disk."""
        if self._raw.seekable() and not self._is_packed:
            self._raw.seek(0)
            return self._raw
        return self._copy()

    @cached_property
    def mapped(self) -> mmap.mmap:
        """It stays mapped for as long as an array points into it."""
        path = None if self._is_packed else self._path
        with Path(path).open("rb") if path else self._copy() as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def _copy(self) -> BinaryIO:
        copy = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(self.stream, copy)
        copy.seek(0)
        return copy

    def _look(self, stream: BinaryIO) -> None:
        self.start = stream.read(_START_BYTES)
        self.stream: BinaryIO = io.BufferedReader(Chained(io.BytesIO(self.start), stream))


class Chained(io.RawIOBase):
    """One stream after another."""

    def __init__(self, *streams: Any) -> None:
        self._streams = list(streams)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while self._streams:
            if size := self._streams[0].readinto(buffer):
                return size
            del self._streams[0]
        return 0
