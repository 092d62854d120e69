"""The batches in the store. Any gateway reads them, and only a batch's driver changes one.

running/<id>/created.json     the `BatchRecord` as it was made. The batch exists from when this does
running/<id>/cancel.json      the same, as it stood when a caller cancelled it
running/<id>/progress.json    the same, as its driver last wrote it
running/<id>/outcome.json     the same, ended. The first one to be written stands
running/<id>/job.partial/     the file job's checkpoint
running/<id>/<file id>.data   an output or error file, until it is published
batches/<id>.json             the outcome, once its files are published. Then running/<id> goes
"""

import time
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from batchwell.batch_api import records
from batchwell.batch_api.files import Files
from batchwell.batch_api.records import BATCH, BATCH_PREFIX, BatchRecord
from batchwell.errors import CancelledError, WireError
from batchwell.storage.places import Place


class Batches:
    def __init__(self, root: Place) -> None:
        self._running, self._ended = root / "running", root / "batches"

    def create(self, batch: BatchRecord) -> None:
        self.folder(batch.id).make_folder()
        self._write(batch, "created")

    def withdraw(self, id: str) -> None:
        """Undo `create`, which may or may not have taken effect."""
        self._place(id, "created").remove()
        self.folder(id).remove()

    def get(self, id: str) -> BatchRecord | None:
        if not records.is_id(id, BATCH_PREFIX):
            return None
        running = self.get_running(id)  # First, as a batch that ends moves from here to there.
        return self.get_ended(id) or running

    def cancel(self, batch: BatchRecord) -> BatchRecord:
        """Ask its driver to stop. The batch must be validating or in progress."""
        batch = replace(batch, status="cancelling", cancelling_at=int(time.time()))
        self._write(batch, "cancel")
        return batch

    def ids(self) -> list[str]:
        """Oldest first. `get` finds nothing for one that is being created."""
        running = self.running_ids()
        return sorted({*running, *self.ended_ids()})

    def running_ids(self) -> list[str]:
        return _ids(self._running)

    def ended_ids(self) -> list[str]:
        return _ids(self._ended)

    def running(self) -> list[BatchRecord]:
        found = []
        for id in self.running_ids():
            with suppress(WireError):  # One batch of a later release must not hide the others.
                found.append(self.get_running(id))
        return list(filter(None, found))

    def forget(self, id: str) -> None:
        """Delete the record of a batch that has ended."""
        (self._ended / f"{id}.json").remove()

    def save_progress(self, batch: BatchRecord) -> None:
        self._write(batch, "progress")

    def settle(self, outcome: BatchRecord) -> BatchRecord:
        """The outcome that stands. It is another's only if a driver has lost its lock unawares."""
        self._place(outcome.id, "outcome").put_first(msgspec.json.encode(outcome))
        if (standing := self.outcome(outcome.id)) is None or self.get_ended(outcome.id):
            raise CancelledError(f"Another driver has ended {outcome.id}.")
        return standing

    def outcome(self, id: str) -> BatchRecord | None:
        return self._read(id, "outcome")

    def publish(self, outcome: BatchRecord, files: Files) -> None:
        """Safe to repeat after a crash at any step."""
        for file in filter(None, (outcome.output_file, outcome.error_file)):
            if (staged := self.staged(outcome.id, file.id)).info():
                staged.move_to(files.content(file.id))
            files.publish(file)
        self._ended.make_folder()
        records.save(self._ended / f"{outcome.id}.json", outcome)

    def checkpoint(self, id: str) -> Place:
        return self.folder(id) / "job.partial"

    def staged(self, id: str, file_id: str) -> Place:
        return self.folder(id) / f"{file_id}.data"

    def get_ended(self, id: str) -> BatchRecord | None:
        return records.load(self._ended / f"{id}.json", BATCH)

    def folder(self, id: str) -> Place:
        return self._running / id

    def get_running(self, id: str) -> BatchRecord | None:
        if (created := self._read(id, "created")) is None:
            return None
        batch = self._read(id, "progress") or created
        if cancel := self._read(id, "cancel"):
            return replace(batch, status="cancelling", cancelling_at=cancel.cancelling_at)
        return batch

    def _read(self, id: str, name: str) -> BatchRecord | None:
        return records.load(self._place(id, name), BATCH)

    def _write(self, batch: BatchRecord, name: str) -> None:
        records.save(self._place(batch.id, name), batch)

    def _place(self, id: str, name: str) -> Place:
        return self.folder(id) / f"{name}.json"


def _ids(folder: Place) -> list[str]:
    names = (name.removesuffix(".json") for name in folder.names())
    return sorted(name for name in names if records.is_id(name, BATCH_PREFIX))
