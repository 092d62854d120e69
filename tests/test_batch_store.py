"""The store of files and batches, with no gateway: its clean-up, its limit and its formats."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import msgspec
import pytest
from harness import ROOT
from stores import new_id, stored_batch, stored_file

from batchwell import LimitError, WireError
from batchwell.batch_api import cleanup, records, uploads
from batchwell.batch_api.overview import Overview
from batchwell.batch_api.records import BATCH_PREFIX, FILE_PREFIX, KEPT_S
from batchwell.batch_api.space import FullError
from batchwell.batch_api.store import BatchStore
from batchwell.batch_api.uploads import Upload
from batchwell.storage.places import Place

HOUR = 3600


@pytest.fixture
def folder(tmp_path):
    store = BatchStore(Place.at(str(tmp_path)))
    store.prepare()
    return store


@pytest.fixture(params=["folder", "s3"])
def store(request, folder):
    if request.param == "folder":
        return folder
    request.getfixturevalue("s3")
    return BatchStore(Place.at(f"s3://bucket/{time.monotonic_ns()}"))


def clean(store, in_s=0):
    with mock.patch.object(cleanup, "time") as clock:
        clock.time.return_value = time.time() + in_s
        cleanup.clean(store)


def write(store, path, data=b"x"):
    (place := store.root / path).parent.make_folder()
    place.put(data)
    return path


def paths(store):
    return set(store.root.sizes())


def test_what_is_left_over_goes_once_it_is_old_and_nothing_else_does(store):
    file, batch = new_id(FILE_PREFIX), new_id(BATCH_PREFIX)
    stored_file(store)
    stored_batch(store, status="completed", ended_at=int(time.time()))
    for theirs in (
        *("notes.txt", "files/a.data", "files/file-1.data", "files/a.json.0a.draft", "uploads/a.1"),
        *(f"files/{file}.data.bak", f"files/old/{file}.data", "running/a/b", "batches/a.json"),
    ):
        write(store, theirs)
    kept = paths(store)
    write(store, f"files/{file}.data")
    write(store, f"files/{file}.json.0a1b2c3d.draft")
    write(store, f"batches/{batch}.json.0a1b2c3d.draft")
    write(store, f"running/{batch}/job.partial/manifest.json")
    write(store, f"uploads/{new_id(FILE_PREFIX)}.500")
    everything = paths(store)
    clean(store, HOUR - 60)
    assert paths(store) == everything
    gateways = [BatchStore(store.root) for _ in range(3)]
    with mock.patch.object(cleanup, "time") as clock, ThreadPoolExecutor() as threads:
        clock.time.return_value = time.time() + HOUR + 60
        list(threads.map(cleanup.clean, gateways))
    assert paths(store) == kept


def test_files_and_records_expire_but_a_running_batch_keeps_what_it_needs(store):
    expired, read, deleted = (stored_file(store, expires_in_s=each) for each in (-1, -1, HOUR))
    readers = [stored_batch(store, input_file_id=each.id) for each in (read, deleted)]
    unpublished = write(store, f"files/{new_id(FILE_PREFIX)}.data")
    old = stored_batch(store, status="failed", ended_at=int(time.time()) - KEPT_S - 1)
    store.delete_file(deleted.id)
    assert store.files.get(expired.id) is None
    clean(store, 2 * HOUR)
    assert (store.files.ids(), store.batches.get(old.id)) == ([], None)
    content = {path for path in paths(store) if path.startswith("files/")}
    assert content == {f"files/{read.id}.data", f"files/{deleted.id}.data", unpublished}
    for batch in readers:
        store.batches.withdraw(batch.id)
    clean(store, 2 * HOUR)
    assert paths(store) == set()


def test_a_later_releases_records_hide_no_others_and_keep_their_content(folder):
    known, later = stored_file(folder), stored_file(folder)
    folder.files.publish(msgspec.structs.replace(later, version=2))
    with mock.patch.object(records, "_READS_QUEUED", 1):
        assert folder.files.read(folder.files.ids()[::-1]) == [known]
    with pytest.raises(WireError, match="Upgrade"):
        folder.files.get(later.id)
    stored_batch(folder, version=2, input_file_id=known.id)
    folder.delete_file(known.id)
    with pytest.raises(WireError, match="Upgrade"):
        clean(folder, 2 * HOUR)
    assert all(folder.files.content(each.id).info() for each in (known, later))


def test_a_batch_sees_that_its_file_was_deleted_as_it_was_made(folder):
    file = stored_file(folder)
    folder.delete_file(file.id)
    assert not folder.create_batch(stored_batch(folder, input_file_id=file.id))


def test_a_file_frees_its_room_as_soon_as_its_batch_is_seen_to_have_ended(folder):
    file = stored_file(folder)
    batch = stored_batch(folder, input_file_id=file.id)
    stored_batch(folder, id=batch.id, input_file_id=file.id, status="completed", ended_at=1)
    folder.delete_file(file.id)
    assert folder.files.content(file.id).info() is None


def test_the_parts_of_a_killed_upload_are_dropped(s3):
    store = BatchStore(Place.at("s3://bucket/killed"))
    upload = Upload(store.files, store.space)
    upload.begin(10 * 2**20)
    upload.write(bytes(9 * 2**20))
    ((id, _),) = store.space.claims()

    def unfinished():
        key = f"killed/files/{id}.data"
        return s3.call_s3("list_multipart_uploads", Bucket="bucket", Prefix=key).get("Uploads")

    clean(store)
    assert unfinished()
    clean(store, 2 * HOUR)
    assert not unfinished() and not paths(store)
    upload.discard()


def test_gateways_count_each_others_uploads_and_what_batches_hold(store):
    one, other = (BatchStore(store.root, 10_000) for _ in range(2))
    write(store, "files/theirs.bin", bytes(20_000))
    write(store, f"running/{new_id(BATCH_PREFIX)}/job.partial/part", bytes(3000))
    stored_file(store, bytes(2000))
    assert 5000 < one.space.used_bytes() == other.space.used_bytes() < 5500
    first, second = Upload(one.files, one.space), Upload(other.files, other.space)
    first.begin(3000)
    with pytest.raises(FullError, match=r"no room for 3,000 more bytes.*10,000"):
        second.begin(3000)
    first.discard()
    second.begin(3000)
    second.discard()


def test_an_upload_that_does_not_say_its_size_meets_both_limits(folder):
    small = BatchStore(folder.root, 10_000)
    upload = Upload(small.files, small.space)
    upload.begin(0)
    with pytest.raises(FullError):
        for _ in range(126):
            upload.write(bytes(100))
    upload.discard()
    upload = Upload(folder.files, folder.space)
    upload.begin(0)
    with mock.patch.object(uploads, "MAX_BYTES", 99), pytest.raises(LimitError, match="99 bytes"):
        upload.write(bytes(100))
    upload.discard()
    assert not paths(folder)


def test_many_may_cancel_at_once_and_no_reader_sees_half_a_record(folder):
    batch = stored_batch(folder)

    def cancel(_):
        folder.batches.cancel(batch)
        return folder.batches.get(batch.id).status

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(cancel, range(80))) == {"cancelling"}
    assert sorted(folder.batches.folder(batch.id).names()) == ["cancel.json", "created.json"]


def test_an_overview_reads_the_record_of_an_ended_batch_once(folder):
    stored_batch(folder, status="completed", ended_at=1, total=5, completed=4, failed=1)
    stored_batch(folder, status="in_progress", total=10, completed=2, failed=1)
    assert Overview.of(folder).lines() == {"waiting": 7, "completed": 6, "failed": 2}
    with mock.patch.object(records, "load", wraps=records.load) as load:
        assert Overview.of(folder).by_status()["completed"] == 1
    assert {call.args[0].parent.parent.name for call in load.call_args_list} == {"running"}


def test_a_store_of_version_1_opens(tmp_path):
    shutil.copytree(ROOT / "tests/stored/batch-store-1", tmp_path / "store")
    store = BatchStore(Place.at(str(tmp_path / "store")))
    given, output = store.files.read(store.files.ids())
    assert (given.filename, given.purpose, given.bytes) == ("données.jsonl", "batch", 101)
    assert store.files.content(given.id).read().startswith(b'{"custom_id"')
    done, failed, cancelling = map(store.batches.get, store.batches.ids())
    assert (done.status, done.output_file, done.metadata) == ("completed", output, {"run": "7"})
    assert (done.total, done.completed, done.input_tokens, done.ended_at) == (1, 1, 3, 1798000009)
    assert (failed.status, failed.errors[0].line) == ("failed", 1)
    assert (cancelling.status, cancelling.cancelling_at) == ("cancelling", 1798000005)
    assert store.space.claims()[0][1] == 4096
