"""A batch's attempts, made in this process, so that a fault can fall between any two writes."""

import errno
import json
import time
from contextlib import suppress
from itertools import count
from types import SimpleNamespace

import pytest
from batch_requests import EMBEDDINGS, HELD, encoded, numbered, require_numbered
from harness import new_site

from batchwell.batch_api import progress, records
from batchwell.batch_api.attempt import Attempt
from batchwell.batch_api.store import BatchStore
from batchwell.errors import ResultTimeoutError, StorageError
from batchwell.files.inflight.window import Window
from batchwell.storage import places


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("attempts")) as site:
        site.configure(HELD)
        site.await_ready(site.start_worker())
        yield site.client._app


class Stored:
    """A store with one batch."""

    def __init__(self, app, folder, lines):
        self.app, self.folder, self.store = app, folder, BatchStore(places.Place.at(str(folder)))
        self.store.prepare()
        self.batch = records.BatchRecord(
            id=records.new_id(records.BATCH_PREFIX),
            endpoint=EMBEDDINGS,
            input_file_id=records.new_id(records.FILE_PREFIX),
            completion_window="24h",
            created_at=int(time.time()),
            expires_at=int(time.time()) + 3600,
            keeps_output_s=3600,
        )
        self.store.files.content(self.batch.input_file_id).put(encoded(lines))
        self.store.batches.create(self.batch)

    def attempt(self):
        with suppress(StorageError):
            Attempt(self.app, self.store, self.batch).make(may_run=True)

    def ended(self):
        """The batch, its output and its errors."""
        self.attempt()
        batch = self.store.batches.get_ended(self.batch.id)
        assert not self.store.batches.running_ids()
        return batch, *map(self._lines, (batch.output_file, batch.error_file))

    def _lines(self, file):
        content = self.store.files.content(self.store.files.get(file.id).id).read() if file else b""
        return list(map(json.loads, content.splitlines()))


def fill_disk(monkeypatch, is_full):
    write = places._File.write

    def limited(file, data):
        with file._place.reaching("write"):
            if is_full(file._place.name):
                raise OSError(errno.ENOSPC, "No space left on device")
        return write(file, data)

    monkeypatch.setattr(places._File, "write", limited)


def test_a_batch_is_whole_whichever_write_fails(app, tmp_path, monkeypatch):
    lines = numbered(6)
    lines[5]["body"]["input"] = "bad"
    for failing in count():
        stored, writes = Stored(app, tmp_path / str(failing), lines), count()
        with monkeypatch.context() as patch:
            fill_disk(patch, lambda name: next(writes) == failing)  # noqa: B023
            stored.attempt()
        batch, outputs, errors = stored.ended()
        require_numbered(outputs, range(5))
        assert (batch.status, [each["custom_id"] for each in errors]) == ("completed", ["id-5"])
        assert len(stored.store.files.folder.names()) == 5  # The input, and two with records.
        if next(writes) <= failing:
            break
    assert failing > 10


@pytest.mark.parametrize("written", [".data", "progress.json"])
def test_attempts_on_a_full_disk_leave_nothing_that_would_keep_it_full(
    app, tmp_path, monkeypatch, written
):
    stored = Stored(app, tmp_path, numbered(3))
    with monkeypatch.context() as patch:
        fill_disk(patch, lambda name: written in name)
        stored.attempt()
    left = {each.name for each in tmp_path.glob("running/*/*")}
    assert left - {"progress.json"} == {"created.json", "job.partial"}
    require_numbered(stored.ended()[1], range(3))


def test_a_batch_that_expired_with_its_last_lines_in_flight_ends_so_at_any_attempt(
    app, tmp_path, monkeypatch
):
    stored = Stored(app, tmp_path, numbered(3))
    later = SimpleNamespace(time=lambda: stored.batch.expires_at)

    def never_answered(window, entry):
        monkeypatch.setattr(progress, "time", later)
        raise ResultTimeoutError("No worker has taken it.")

    with monkeypatch.context() as patch:
        patch.setattr(Window, "_send", never_answered)
        fill_disk(patch, lambda name: name.endswith(".data"))
        stored.attempt()
    batch, _, errors = stored.ended()
    assert {each["error"]["code"] for each in errors} == {"batch_expired"}
    assert (batch.status, batch.finalizing_at) == ("expired", None)


@pytest.mark.parametrize("lines", [numbered(3), ["oops"]])
def test_a_cancel_counts_though_the_batch_ends_before_its_driver_next_looks(
    app, tmp_path, monkeypatch, lines
):
    stored, advance = Stored(app, tmp_path, lines), Attempt._advance

    def cancel_first(attempt, may_run):
        stored.store.batches.cancel(stored.batch)
        return advance(attempt, may_run)

    monkeypatch.setattr(Attempt, "_advance", cancel_first)
    batch, _, _ = stored.ended()
    assert batch.status == "cancelled" and batch.cancelling_at
