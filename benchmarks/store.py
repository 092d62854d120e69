"""python -m benchmarks.store FOLDER_OR_URL: a gateway's uploads, downloads and long lists.

It needs no Redis. It works in a new folder below the one that is named, and removes that.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from uuid import uuid4

import openai

from batchwell.batch_api import records
from batchwell.batch_api.records import FILE_PREFIX, KEPT_S, FileRecord
from batchwell.batch_api.store import BatchStore
from batchwell.launch import children
from batchwell.storage.places import Place
from batchwell.system.ports import LOOPBACK, free_port

_FILES, _MIB = 10_000, 2**20


def main(root: Place) -> None:
    store, port = BatchStore(root), free_port()
    store.prepare()
    flags = [f"--port={port}", f"--files={root.location}", "--no-access-log"]
    gateway = children.Child("The gateway", [sys.executable, "-m", "client", "serve", *flags])
    try:
        children.wait_until(lambda: children.is_listening(port), [gateway])
        client = openai.OpenAI(base_url=f"http://{LOOPBACK}:{port}/v1", api_key="none")
        for size in (100 * _MIB, 1024 * _MIB):
            _transfer(client, gateway.pid, size)
        _fill(store)
        _timed(f"List {_FILES:,} files, at first", lambda: client.files.list())
        _timed("Again", lambda: client.files.list())
        _timed("A page of 100", lambda: client.files.list(limit=100))
        for what in ("Upload a small file, which measures the store", "Another"):
            _timed(what, lambda: client.files.create(file=b"a", purpose="batch"))
    finally:
        children.stop([gateway])
        root.fs.rm(root.path, recursive=True)


def _transfer(client: openai.OpenAI, pid: int, size: int) -> None:
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(size)
        began = time.monotonic()
        id = client.files.create(file=file.file, purpose="batch").id
    uploaded = time.monotonic()
    with client.files.with_streaming_response.content(id) as reply:
        assert sum(map(len, reply.iter_bytes())) == size
    up, down = (size / _MIB / each for each in (uploaded - began, time.monotonic() - uploaded))
    client.files.delete(id)
    peak = int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) // 1024
    print(f"{size // _MIB:,} MiB: up {up:.0f} MiB/s, down {down:.0f} MiB/s, peak {peak} MiB")


def _fill(store: BatchStore) -> None:
    def add(_: int) -> None:
        id, now = records.new_id(FILE_PREFIX), int(time.time())
        store.files.content(id).put(b"a")
        times = {"created_at": now, "expires_at": now + KEPT_S}
        store.files.publish(FileRecord(id=id, bytes=1, filename="a", purpose="batch", **times))

    with ThreadPoolExecutor(10) as threads:
        list(threads.map(add, range(_FILES)))


def _timed(what: str, work: Callable[[], object]) -> None:
    began = time.monotonic()
    work()
    print(f"{what}: {time.monotonic() - began:.2f} s", flush=True)


main(Place.at(sys.argv[1]) / uuid4().hex)
