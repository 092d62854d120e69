"""The files that callers upload, and those that batches write.

files/<id>.data    the content, which is written first
files/<id>.json    its `FileRecord`, which never changes. The file exists from when this does
"""

import time

from batchwell.batch_api import records
from batchwell.batch_api.records import FILE, FILE_PREFIX, FileRecord
from batchwell.storage.places import Place


class Files:
    def __init__(self, root: Place) -> None:
        self.folder = root / "files"
        self._records = records.Cache(self._load)

    def content(self, id: str) -> Place:
        return self.folder / f"{id}.data"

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
        names = (name for name in self.folder.names() if name.endswith(".json"))
        ids = (name.removesuffix(".json") for name in names)
        found = sorted(id for id in ids if records.is_id(id, FILE_PREFIX))
        self._records.keep_only(found)
        return found

    def read(self, ids: list[str]) -> list[FileRecord]:
        """Of files that have just been listed."""
        return self._records.of(ids)

    def _load(self, id: str) -> FileRecord | None:
        return records.load(self._place(id), FILE)

    def _place(self, id: str) -> Place:
        return self.folder / f"{id}.json"
