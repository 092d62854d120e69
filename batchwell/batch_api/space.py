"""How many bytes the store holds, and whether there is room for more.

uploads/<id>.<bytes>    an empty file: the claim of an upload under way, for other gateways to count
"""

import math
import re
import threading
import time

from batchwell.batch_api import records
from batchwell.batch_api.records import BATCH_PREFIX, FILE_PREFIX
from batchwell.errors import LimitError
from batchwell.storage.places import Place

# Measuring lists the whole store. So a measure stands for a while, until this gateway has claimed
# its share of what was free.
_FRESH_S, _SHARES = 30, 16
_FOLDERS = {"files": FILE_PREFIX, "running": BATCH_PREFIX, "batches": BATCH_PREFIX}


class FullError(LimitError):
    """The store has no room."""


class Space:
    def __init__(self, root: Place, max_bytes: int) -> None:
        self._root, self.max_bytes = root, max_bytes
        self.folder = root / "uploads"
        self._lock = threading.Lock()
        self._measured, self._claimed_since, self._measured_at = 0, 0, -math.inf

    def claim(self, id: str, size: int, before: int) -> None:
        """Raise an upload's claim. It is written before the measure, so that no two miss it."""
        with self._lock:
            self.claim_of(id, size).writer().close()
            self._claimed_since += size - before
            try:
                if (used := self._used_near_the_limit()) > self.max_bytes:
                    raise self._full(used - size, f"{size:,} more bytes")
            except BaseException:
                self.release(id, size)
                self._measured_at = -math.inf
                raise
        if before != size:
            self.release(id, before)

    def release(self, id: str, size: int) -> None:
        self.claim_of(id, size).remove()

    def require_room(self) -> None:
        with self._lock:
            if (used := self._used_near_the_limit()) >= self.max_bytes:
                raise self._full(used, "a new batch")

    def used_bytes(self) -> int:
        with self._lock:
            return self._used()

    def claim_of(self, id: str, size: int) -> Place:
        return self.folder / f"{id}.{size}"

    def claims(self) -> list[tuple[str, int]]:
        parts = (name.partition(".") for name in self.folder.names())
        return [
            (id, int(size))
            for id, _, size in parts
            if records.is_id(id, FILE_PREFIX) and re.fullmatch("[0-9]+", size)
        ]

    def _used_near_the_limit(self) -> int:
        if self._claimed_since * _SHARES >= self.max_bytes - self._measured:
            self._measured_at = -math.inf
        return self._used()

    def _used(self) -> int:
        if time.monotonic() - self._measured_at > _FRESH_S:
            self._measured, self._claimed_since = self._measure(), 0
            self._measured_at = time.monotonic()
        return self._measured + self._claimed_since

    def _measure(self) -> int:
        # Claims come first, as an upload gives up its claim only once its content is there.
        sizes = {f"files/{id}.data": size for id, size in sorted(self.claims())}
        for folder, prefix in _FOLDERS.items():
            for path, size in (self._root / folder).sizes().items():
                if records.is_id(re.split("[./]", path)[0], prefix):
                    key = f"{folder}/{path}"
                    sizes[key] = max(size, sizes.get(key, 0))
        return sum(sizes.values())

    def _full(self, used: int, wanted: str) -> FullError:
        return FullError(
            f"The store has no room for {wanted}: it holds {used:,} bytes, and may hold "
            f"{self.max_bytes:,}. Delete some files, or raise --max-store-bytes."
        )
