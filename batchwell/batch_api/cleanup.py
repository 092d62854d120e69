"""Removes what has expired, and what a process that was killed left behind.

Any number of gateways may do this at once. The store may hold other files, so only names that
are made from our ids are touched.
"""

import re
import time

from batchwell.batch_api import records
from batchwell.batch_api.records import BATCH_PREFIX, FILE_PREFIX, KEPT_S
from batchwell.batch_api.store import BatchStore
from batchwell.storage import multipart
from batchwell.storage.places import Place

_ABANDONED_S = 3600
"""Whatever is being written is touched more often than this."""
_DRAFT = re.compile(r"(.+)\.json\.[0-9a-f]+\.draft")


def clean(store: BatchStore) -> None:
    now = time.time()
    long_ago = now - _ABANDONED_S
    _forget_batches(store, now - KEPT_S)
    _remove_folders(store, long_ago)
    _remove_drafts(store.files.folder, FILE_PREFIX, long_ago)
    _remove_drafts(store.root / "batches", BATCH_PREFIX, long_ago)
    uploading = _release_claims(store, long_ago)
    expired = {file.id for file in store.files.read(store.files.ids()) if file.expires_at <= now}
    for id in expired:
        store.files.withdraw(id)
    _remove_content(store, expired, uploading, now)


def _forget_batches(store: BatchStore, ended_before: float) -> None:
    # While its folder is there, a batch without its last record would seem to be running.
    running = set(store.batches.running_ids())
    for batch in store.ended():
        if batch.id not in running and batch.ended_at and batch.ended_at < ended_before:
            store.batches.forget(batch.id)


def _remove_folders(store: BatchStore, long_ago: float) -> None:
    for id in store.batches.running_ids():
        folder = store.batches.folder(id)
        if records.made_at(id) < long_ago and (folder / "created.json").info() is None:
            folder.remove()


def _remove_drafts(folder: Place, prefix: str, long_ago: float) -> None:
    for draft in filter(None, map(_DRAFT.fullmatch, folder.names())):
        if records.is_id(draft[1], prefix) and _is_older(folder / draft[0], long_ago):
            (folder / draft[0]).remove()


def _release_claims(store: BatchStore, long_ago: float) -> set[str]:
    """Returns the ids of the uploads that are still under way."""
    claims = store.space.claims()
    uploading = {
        id for id, size in claims if not _is_older(store.space.claim_of(id, size), long_ago)
    }
    for id, size in claims:
        if id not in uploading:
            multipart.abort(store.files.content(id))
            store.space.release(id, size)
    return uploading


def _remove_content(store: BatchStore, expired: set[str], uploading: set[str], now: float) -> None:
    # Batches are read on both sides of the listing, as one may end and another begin meanwhile.
    batches = store.running()
    orphans = store.files.orphans() - uploading
    batches += store.running()
    # A batch writes its output's content before its record, and may then stand still for days.
    long_ago = min([now, *(batch.created_at for batch in batches)]) - _ABANDONED_S
    for id in orphans - {batch.input_file_id for batch in batches}:
        if id in expired or _is_older(store.files.content(id), long_ago):
            store.files.content(id).remove()


def _is_older(place: Place, than: float) -> bool:
    return (modified_at := place.modified_at()) is not None and modified_at < than
