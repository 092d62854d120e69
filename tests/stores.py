"""Puts files and batches straight into a store, as a gateway or a driver would have."""

import time
from unittest import mock

from batchwell.batch_api import records
from batchwell.batch_api.records import BATCH_PREFIX, FILE_PREFIX, BatchRecord, FileRecord


def new_id(prefix, age_s=0):
    with mock.patch.object(records, "time") as clock:
        clock.time_ns.return_value = time.time_ns() - age_s * 10**9
        return records.new_id(prefix)


def stored_file(store, data=b"data", expires_in_s=10**6):
    now = int(time.time())
    record = FileRecord(
        id=new_id(FILE_PREFIX),
        bytes=len(data),
        created_at=now,
        expires_at=now + expires_in_s,
        filename="stored.jsonl",
        purpose="batch",
    )
    store.files.content(record.id).put(data)
    store.files.publish(record)
    return record


def stored_batch(store, **fields):
    now = int(time.time())
    usual = {
        "id": new_id(BATCH_PREFIX),
        "endpoint": "/v1/embeddings",
        "input_file_id": new_id(FILE_PREFIX),
        "completion_window": "24h",
        "created_at": now,
        "expires_at": now + 86400,
        "keeps_output_s": 3600,
    }
    batch = BatchRecord(**usual | fields)
    if batch.has_ended:
        (store.root / "batches").make_folder()
        records.save(store.root / f"batches/{batch.id}.json", batch)
    else:
        store.batches.create(batch)
    return batch
