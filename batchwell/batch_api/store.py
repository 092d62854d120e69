"""The folder or bucket that `--files` names, and the rules that join its files to its batches.

A file's content stays while a batch reads it. A batch is written and then looks for its file, and
a file is withdrawn and then looks for batches, so if both happen at once, one sees the other.
"""

import sys
from contextlib import suppress

from batchwell.batch_api import records
from batchwell.batch_api.batches import Batches
from batchwell.batch_api.files import Files
from batchwell.batch_api.records import FILE_PREFIX, BatchRecord
from batchwell.batch_api.space import Space
from batchwell.errors import StorageError, WireError
from batchwell.storage.places import Place


class BatchStore:
    def __init__(self, root: Place, max_bytes: int = sys.maxsize) -> None:
        # fsspec would answer from an old listing, which misses what other gateways have written.
        root.fs.dircache.use_listings_cache = False
        self.root, self.files, self.batches = root, Files(root), Batches(root)
        self.space = Space(root, max_bytes)
        self._ended = records.Cache(self.batches.get)

    def prepare(self) -> None:
        """Make its folders, and check that it can be written."""
        self.files.folder.make_folder()
        self.space.folder.make_folder()
        probe = self.space.claim_of(records.new_id(FILE_PREFIX), 0)
        probe.writer().close()
        probe.remove()

    def create_batch(self, batch: BatchRecord) -> bool:
        """False if its file has just been deleted. The batch must then be withdrawn."""
        self.batches.create(batch)
        return self.files.get(batch.input_file_id) is not None

    def delete_file(self, id: str) -> None:
        self.files.withdraw(id)
        with suppress(StorageError, WireError):  # The clean-up removes what is left.
            if id not in {batch.input_file_id for batch in self.running()}:
                self.files.content(id).remove()

    def running(self) -> list[BatchRecord]:
        """Raises if one cannot be read, as nobody can then tell which content it needs."""
        found = map(self.batches.get, self.batches.running_ids())
        return [batch for batch in found if batch and not batch.has_ended]

    def ended(self) -> list[BatchRecord]:
        self._ended.keep_only(ids := self.batches.ended_ids())
        return self._ended.of(ids)
