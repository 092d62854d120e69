"""The files that callers upload, and those that batches write.

files/<id>.data    the content, which is written first
files/<id>.json    its `FileRecord`, which never changes. The file exists from when this does
"""

import time
from typing import BinaryIO

from batchwell.batch_api import records
from batchwell.batch_api.records import FILE, FILE_PREFIX, FileRecord
from batchwell.errors import WireError
from batchwell.storage.places import Place


class Files:
    def __init__(self, root: Place) -> None:
        self.folder = root / "files"
        self._records = records.Cache(self._load)

    def content(self, id: str) -> Place:
        return self.folder / f"{id}.data"

    def reader(self, record: FileRecord) -> BinaryIO:
        """The size is checked first, as a download that has begun can no longer give an error."""
        content = self.content(record.id)
        if (info := content.info()) and (size := info["size"]) != record.bytes:
            raise WireError(f"{content} is damaged: it has {size:,} bytes, not {record.bytes:,}.")
        return content.reader()

    def publish(self, record: FileRecord) -> None:
        """Its content is whole."""
        records.save(self._place(record.id), record)

    def withdraw(self, id: str) -> None:
        """Undo `publish`, which may or may not have taken effect. The content stays."""
        self._place(id).remove()

    def get(self, id: str) -> FileRecord | None:
        record = self._load(id) if records.is_id(id, FILE_PREFIX) else None
        return record if record and record.expires_at > time.time() else None

    def ids(self) -> list[str]:
        """Oldest first, with those that have expired and are yet to be removed."""
        found = sorted(_ids(self.folder.names(), ".json"))
        self._records.keep_only(found)
        return found

    def orphans(self) -> set[str]:
        """The ids of content that has no record."""
        names = self.folder.names()
        return _ids(names, ".data") - _ids(names, ".json")

    def read(self, ids: list[str]) -> list[FileRecord]:
        """Of files that have just been listed."""
        return self._records.of(ids)

    def _load(self, id: str) -> FileRecord | None:
        return records.load(self._place(id), FILE)

    def _place(self, id: str) -> Place:
        return self.folder / f"{id}.json"


def _ids(names: list[str], suffix: str) -> set[str]:
    stems = (name.removesuffix(suffix) for name in names if name.endswith(suffix))
    return {stem for stem in stems if records.is_id(stem, FILE_PREFIX)}
