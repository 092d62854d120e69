"""What is stored of a file and of a batch, and the ids that they are stored under.

Times are whole seconds since 1970. Each record has OpenAI's names for what OpenAI has too.
"""

import re
import secrets
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Generic, Literal, TypeVar

import msgspec

from batchwell.api.faults import Fault
from batchwell.data.formats import Format
from batchwell.errors import StorageError, WireError
from batchwell.storage.places import Place

_T = TypeVar("_T")
_READS_AT_ONCE = 10  # As many connections as s3fs keeps.
_READS_QUEUED = 200

FILE_PREFIX, BATCH_PREFIX = "file-", "batch_"
KEPT_S = 30 * 86400
"""How long a file is kept unless its caller asks for less, and a batch's record after its end."""

Status = Literal[
    "validating",
    "in_progress",
    "finalizing",
    "cancelling",
    "completed",
    "failed",
    "expired",
    "cancelled",
]


class FileRecord(msgspec.Struct, kw_only=True):
    version: int = 1
    id: str
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    """Only a label."""
    purpose: str


class BatchRecord(msgspec.Struct, kw_only=True):
    version: int = 1
    id: str
    endpoint: str
    input_file_id: str
    completion_window: str
    metadata: dict[str, str] | None = None
    created_at: int
    expires_at: int
    keeps_output_s: int
    """How long its output and error files are kept."""

    status: Status = "validating"
    model: str | None = None
    total: int = 0
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    errors: list[Fault] = []
    output_file: FileRecord | None = None
    error_file: FileRecord | None = None
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    cancelling_at: int | None = None
    ended_at: int | None = None

    @property
    def has_ended(self) -> bool:
        return self.ended_at is not None


FILE = Format("file's record", 1, FileRecord)
BATCH = Format("batch's record", 1, BatchRecord)


def new_id(prefix: str) -> str:
    """Ids sort by the time at which they were made."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"


def made_at(id: str) -> float:
    return int(id[-32:-18], 16) / 1e6


def is_id(text: str, prefix: str) -> bool:
    """Nothing else may become part of a path."""
    return re.fullmatch(rf"{prefix}[0-9a-f]{{32}}", text) is not None


def load(place: Place, format: Format[_T]) -> _T | None:
    """None if there is no such record."""
    try:
        data = place.read(start=0)  # Without a start, s3fs makes a request for the size first.
    except StorageError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            return None
        raise
    return format.load(data, lambda cause: WireError(f"{place} is damaged ({cause})."))


def save(place: Place, record: FileRecord | BatchRecord) -> None:
    place.put(msgspec.json.encode(record), is_shared=True)


def read_each(read: Callable[[str], _T | None], ids: Iterable[str]) -> dict[str, _T]:
    """Many at once, as an object store is slow to answer. What has gone is left out."""

    def readable(id: str) -> _T | None:
        with suppress(WireError):  # One record of a later release must not hide the others.
            return read(id)
        return None

    found: dict[str, _T | None] = {}
    left = iter(ids)
    with ThreadPoolExecutor(_READS_AT_ONCE) as threads:
        # In slices, as Python does not exit until every read that is queued has been made.
        while some := list(islice(left, _READS_QUEUED)):
            found.update(zip(some, threads.map(readable, some), strict=True))
    return {id: record for id, record in found.items() if record is not None}


class Cache(Generic[_T]):
    """Records that never change, so that each is read once. Threads may share it."""

    def __init__(self, read: Callable[[str], _T | None]) -> None:
        self._read = read
        self._known: dict[str, _T] = {}

    def of(self, ids: list[str]) -> list[_T]:
        found = {id: record for id in ids if (record := self._known.get(id)) is not None}
        found |= read_each(self._remembered, (id for id in ids if id not in found))
        return [found[id] for id in ids if id in found]

    def keep_only(self, ids: Iterable[str]) -> None:
        for id in set(self._known).difference(ids):
            self._known.pop(id, None)

    def _remembered(self, id: str) -> _T | None:
        # Another thread may have read it meanwhile.
        if (record := self._known.get(id) or self._read(id)) is not None:
            self._known[id] = record
        return record
