"""The files that callers upload, and those that batches write.

files/<id>.data    the content, which is written first
files/<id>.json    its `FileRecord`. The file exists from when this does
"""

import msgspec

from batchwell.batch_api.records import FileRecord
from batchwell.storage.places import Place


class Files:
    def __init__(self, root: Place) -> None:
        self._folder = root / "files"

    def content(self, id: str) -> Place:
        return self._folder / f"{id}.data"

    def publish(self, record: FileRecord) -> None:
        """Its content is whole."""
        (self._folder / f"{record.id}.json").put(msgspec.json.encode(record))
