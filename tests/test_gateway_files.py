"""OpenAI's Files and Batches through the `openai` package, with no worker and no Redis."""

import asyncio
import json
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import openai
import psutil
import pytest
from harness import is_gone, new_site, until
from stores import new_id, stored_batch, stored_file

from batchwell.batch_api import cleanup
from batchwell.batch_api.records import FILE_PREFIX, KEPT_S, Fault
from batchwell.batch_api.store import BatchStore
from batchwell.launch import children
from batchwell.storage.places import Place
from batchwell.system.ports import free_port
from client.gateway import creating

MIB = 2**20
LINE = b'{"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": {"input": "a"}}\n'
ASKED = {"endpoint": "/v1/embeddings", "completion_window": "24h"}
FORM = {"content-type": "multipart/form-data; boundary=b"}
PURPOSE = b'--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
FILE = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
END = b"--b--\r\n"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    nowhere = f"redis://127.0.0.1:{free_port()}/0"
    with new_site(tmp_path_factory.mktemp("files"), nowhere) as site:
        yield site


def serve(site, location, *flags):
    http = site.gateway(f"--files={location}", "--max-body-bytes=100000", *flags)
    http.store = BatchStore(Place.at(str(location)))
    http.openai = openai.OpenAI(
        base_url=f"{http.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True
    )
    return http


@pytest.fixture(scope="module")
def on_folder(site):
    yield (http := serve(site, site.folder / "store", f"--max-store-bytes={200 * MIB}"))
    assert "Traceback" not in (log := http.process.log()) and "error=" not in log


@pytest.fixture(scope="module")
def on_s3(site, s3):
    yield (http := serve(site, "s3://bucket/a [1]*", f"--max-store-bytes={200 * MIB}"))
    assert "Traceback" not in (log := http.process.log()) and "error=" not in log


@pytest.fixture(params=["on_folder", "on_s3"])
def http(request):
    return request.getfixturevalue(request.param)


def upload(http, data=LINE, name="a.jsonl", purpose="batch", **fields):
    return http.openai.files.create(file=(name, data), purpose=purpose, **fields)


def content(http):
    return {path for each in ("files", "uploads") for path in (http.store.root / each).sizes()}


def begin_upload(http, size, sent, headers=""):
    caller = socket.create_connection(("127.0.0.1", http.port), timeout=60)
    head = f"POST /v1/files HTTP/1.1\r\nHost: localhost\r\nContent-Type: {FORM['content-type']}\r\n"
    caller.sendall(f"{head}{headers}Content-Length: {size}\r\n\r\n".encode() + sent)
    return caller


def refused(call, *arguments, **fields):
    with pytest.raises(openai.APIStatusError) as caught:
        call(*arguments, **fields)
    return caught.value


@pytest.mark.parametrize("size", [0, 9 * MIB])
def test_a_file_comes_back_as_it_was_sent_until_it_is_deleted(http, size):
    files, before, data = http.openai.files, content(http), random.Random(0).randbytes(size)
    made = upload(http, data, "../é;.jsonl")
    assert (made.bytes, made.filename, made.purpose) == (size, "../é;.jsonl", "batch")
    assert made.expires_at == made.created_at + KEPT_S
    assert files.wait_for_processing(made.id) == made
    assert content(http) - before == {f"{made.id}.data", f"{made.id}.json"}
    reply = files.content(made.id).response
    assert (reply.content == data, reply.headers["content-length"]) == (True, str(size))
    assert reply.headers["content-disposition"].endswith("UTF-8''..%2F%C3%A9%3B.jsonl")
    assert http.head(f"/v1/files/{made.id}/content").headers["content-length"] == str(size)
    assert files.delete(made.id).to_dict() == {"id": made.id, "object": "file", "deleted": True}
    for call in (files.retrieve, files.content, files.delete):
        assert refused(call, made.id).status_code == 404
    assert content(http) == before


def test_content_that_was_cut_short_in_the_store_is_refused_with_the_cause(http):
    id = upload(http).id
    http.store.files.content(id).put(LINE[:10])
    assert "damaged: it has 10 bytes" in refused(http.openai.files.content, id).message
    http.openai.files.delete(id)


def test_files_are_listed_in_pages_even_as_they_are_deleted(http):
    listed = partial(http.openai.files.list, purpose="vision")
    ids = [upload(http, purpose=each).id for each in ["vision", "batch"] * 5][::2]
    expired = stored_file(http.store, expires_in_s=0)
    assert expired.id not in [each.id for each in http.openai.files.list()]
    assert [each.id for each in listed(limit=2, order="asc")] == ids
    page = listed(limit=2, after=ids[2])
    assert (page.first_id, page.last_id, page.has_more) == (ids[1], ids[0], False)
    assert [http.openai.files.delete(each.id).id for each in listed(limit=2)] == ids[::-1]
    assert listed().data == []


def test_the_async_client_uploads_and_asks_for_an_earlier_expiry(on_folder):
    async def use():
        async with openai.AsyncOpenAI(base_url=f"{on_folder.url}/v1", api_key="none") as client:
            expiry = {"anchor": "created_at", "seconds": 3600}
            made = await client.files.create(file=LINE, purpose="batch", expires_after=expiry)
            return made, (await client.files.content(made.id)).content

    made, data = asyncio.run(use())
    assert (made.expires_at - made.created_at, data) == (3600, LINE)


def test_a_form_may_have_its_file_first_and_no_length_and_come_a_byte_at_a_time(on_folder):
    body = FILE + b"\r\n--c\r\n" + b"\r\n" + PURPOSE + END
    made = on_folder.post("/v1/files", data=(bytes([each]) for each in body), headers=FORM).json()
    assert on_folder.get(f"/v1/files/{made['id']}/content").content == b"\r\n--c\r\n"


def field(name, value):
    return PURPOSE.replace(b"purpose", name).replace(b"batch", value)


@pytest.mark.parametrize(
    ("parts", "status", "param"),
    [
        ([PURPOSE, END], 400, "file"),
        ([FILE, b"a\r\n", END], 400, "purpose"),
        ([FILE, b"a\r\n", field(b"purpose", b"batch_output"), END], 400, "purpose"),
        ([PURPOSE, field(b"file", b"a.jsonl"), END], 400, "file"),
        ([PURPOSE, FILE, b"a\r\n", FILE, b"a\r\n", END], 400, "file"),
        ([PURPOSE, FILE, b"a\r\n", field(b"colour", b"red"), END], 400, "colour"),
        ([PURPOSE, FILE, b"a\r\n", field(b"expires_after[seconds]", b"3599"), END], 400, "expires"),
        ([PURPOSE, FILE, b"cut short"], 400, "body"),
        ([b"no boundary"], 400, "body"),
        ([field(b"purpose", bytes(MIB)), END], 413, None),
    ],
)
def test_a_wrong_form_is_refused_by_name_and_leaves_nothing(on_folder, parts, status, param):
    before = content(on_folder)
    reply = on_folder.post("/v1/files", data=b"".join(parts), headers=FORM)
    named = reply.json()["error"]["param"]
    assert (reply.status_code, named and named.partition("_")[0]) == (status, param)
    assert content(on_folder) == before


def test_an_upload_that_is_cut_off_leaves_nothing(http, request):
    before = content(http)
    with begin_upload(http, 20 * MIB, PURPOSE + FILE + bytes(10 * MIB)):
        ((id, _),) = until(http.store.space.claims)
        place = http.store.files.content(id)

        def is_begun():
            if place.is_local:
                return place.info()
            key = place.path.removeprefix("bucket/")
            found = place.fs.call_s3("list_multipart_uploads", Bucket="bucket", Prefix=key)
            return found.get("Uploads")

        until(is_begun)
    until(lambda: content(http) == before)
    assert not is_begun()


def test_an_uploads_deadline_is_for_its_next_bytes(on_folder):
    before, size = content(on_folder), len(PURPOSE + FILE + END) + 8
    begin = partial(begin_upload, on_folder, size, PURPOSE + FILE, "X-Timeout: 2\r\n")
    with begin() as stalled, begin() as slow:
        for _ in range(6):
            time.sleep(0.4)
            slow.sendall(b"a")
        slow.sendall(b"\r\n" + END)
        assert (slow.recv(12), stalled.recv(12)) == (b"HTTP/1.1 200", b"HTTP/1.1 504")
    assert len(content(on_folder) - before) == 2


def test_a_large_file_passes_through_without_being_held(on_folder):
    gateway = psutil.Process(on_folder.process.pid)
    before, peak = gateway.memory_info().rss, [0]

    def watched(blocks):
        for block in blocks:
            peak[0] = max(peak[0], gateway.memory_info().rss)
            yield block

    body = watched([PURPOSE, FILE, *[bytes(MIB)] * 128, b"\r\n", END])
    id = on_folder.post("/v1/files", data=body, headers=FORM).json()["id"]
    reply = on_folder.get(f"/v1/files/{id}/content", stream=True)
    assert sum(map(len, watched(reply.iter_content(MIB)))) == 128 * MIB
    assert peak[0] - before < 48 * MIB
    on_folder.openai.files.delete(id)


def test_the_limits_refuse_at_once_and_count_uploads_under_way(on_folder):
    with begin_upload(on_folder, 2**30 + MIB, b"") as caller:
        assert caller.recv(12) == b"HTTP/1.1 413"
    with begin_upload(on_folder, 195 * MIB, b""):
        until(on_folder.store.space.claims)
        error = refused(upload, on_folder, bytes(6 * MIB))
        assert (error.status_code, error.code) == (413, "store_full")
    until(lambda: not on_folder.store.space.claims())
    on_folder.openai.files.delete(upload(on_folder, bytes(6 * MIB)).id)


def test_a_batch_is_made_read_and_cancelled_twice_without_redis(http):
    batches, file = http.openai.batches, upload(http)
    metadata = {f"{number:64}": "é" * 512 for number in range(16)}
    expiry = {"anchor": "created_at", "seconds": 7200}
    made = batches.create(
        input_file_id=file.id, **ASKED, metadata=metadata, output_expires_after=expiry
    )
    assert (made.status, made.metadata, made.errors) == ("validating", metadata, None)
    assert (made.expires_at - made.created_at, made.request_counts.total) == (86400, 0)
    assert (batches.retrieve(made.id), http.store.batches.get(made.id).keeps_output_s) == (
        made,
        7200,
    )
    http.openai.files.delete(file.id)
    assert http.store.files.content(file.id).read() == LINE
    first = batches.cancel(made.id)
    assert first.status == "cancelling" and first.cancelling_at >= made.created_at
    assert batches.cancel(made.id) == first == batches.list(limit=1).data[0]


@pytest.mark.parametrize("status", ["completed", "failed", "expired", "cancelled"])
def test_a_batch_that_has_ended_has_its_figures_and_is_cancelled_no_more(on_folder, status):
    batches, output, now = on_folder.openai.batches, stored_file(on_folder.store), int(time.time())
    counts = {"total": 5, "completed": 3, "failed": 2}
    figures = {
        "input_tokens": 30,
        "output_tokens": 4,
        "output_file": output,
        "model": "m",
        **counts,
    }
    fault = Fault("code", "message", "param", 7)
    id = stored_batch(on_folder.store, status=status, ended_at=now, errors=[fault], **figures).id
    batch = batches.retrieve(id)
    ends = {each: getattr(batch, f"{each}_at") for each in ("completed", "failed", "expired")}
    ends["cancelled"] = batch.cancelled_at
    assert ends == dict.fromkeys(ends) | {status: now}
    assert (batch.request_counts.to_dict(), batch.usage.total_tokens) == (counts, 34)
    assert (batch.output_file_id, batch.error_file_id, batch.model) == (output.id, None, "m")
    assert (batch.errors.object, batch.errors.data[0].line) == ("list", 7)
    if status == "cancelled":
        assert batches.cancel(id) == batch
    else:
        error = refused(batches.cancel, id)
        assert (error.status_code, error.response.headers["x-should-retry"]) == (409, "false")
        assert f"Cannot cancel a batch with status '{status}'" in error.message


def test_batches_are_listed_newest_first_and_twenty_at_a_time(http):
    ids = [
        stored_batch(http.store, status="failed", ended_at=int(time.time())).id for _ in range(22)
    ]
    page = http.openai.batches.list()
    assert (len(page.data), page.has_more, page.last_id) == (20, True, ids[2])
    assert [each.id for each in page][:22] == ids[::-1]


@pytest.mark.parametrize(
    ("name", "value", "status"),
    [
        ("input_file_id", new_id(FILE_PREFIX), 404),
        ("input_file_id", "../files/a", 404),
        ("input_file_id", "\ud83d", 404),
        ("endpoint", "/v1/moderations", 400),
        ("completion_window", "1h", 400),
        ("metadata", dict.fromkeys("abcdefghijklmnopq", "a"), 400),
        ("metadata", {"a" * 65: "a"}, 400),
        ("metadata", {"a": "a" * 513}, 400),
        ("metadata", {"a": "\ud83d"}, 400),
        ("output_expires_after", {"anchor": "created_at", "seconds": KEPT_S + 1}, 400),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_wrong_batch_is_refused_by_name(on_folder, name, value, status):
    asked = {"input_file_id": upload(on_folder).id, **ASKED, name: value}
    before, reply = on_folder.store.batches.ids(), on_folder.post("/v1/batches", json=asked)
    assert (reply.status_code, reply.json()["error"]["param"][: len(name)]) == (status, name)
    assert on_folder.store.batches.ids() == before


def test_a_wrong_purpose_id_or_page_is_refused_by_name(on_folder):
    client, other = on_folder.openai, upload(on_folder, purpose="user_data")
    errors = [
        refused(client.batches.create, input_file_id=other.id, **ASKED),
        refused(client.batches.retrieve, other.id),
        refused(client.batches.list, limit=101),
        refused(client.batches.list, after=other.id),
        refused(client.files.list, limit=10_001),
        refused(client.files.list, order="up"),
    ]
    assert [each.status_code for each in errors] == [400, 404, 400, 400, 400, 400]
    params = ["input_file_id", "batch_id", "limit", "after", "limit", "order"]
    assert [each.param for each in errors] == params


def test_no_deadline_leaves_a_file_or_a_batch_behind(http):
    asked = {"input_file_id": upload(http).id, **ASKED}
    creates = [
        (http.store.batches.ids, partial(http.post, "/v1/batches", json=asked)),
        (
            http.store.files.ids,
            partial(http.post, "/v1/files", data=PURPOSE + FILE + b"\r\n" + END),
        ),
    ]
    for ids, create in creates:
        before, timeout = set(ids()), 0.0001
        while (reply := create(headers=FORM | {"x-timeout": str(timeout)})).status_code == 504:
            timeout *= 1.5
        assert set(ids()) - before == {reply.json()["id"]}


@pytest.mark.parametrize(
    ("is_in_time", "has_hung_up", "expected"),
    [(True, False, "answer"), (False, False, "undo"), (True, True, "undo")],
)
def test_a_write_that_outlasts_its_deadline_is_answered_or_else_undone(
    is_in_time, has_hung_up, expected, monkeypatch
):
    context = SimpleNamespace(may_retry=True, has_hung_up=has_hung_up)
    steps, begun, written = [], threading.Event(), threading.Event()
    monkeypatch.setattr(creating, "_GRACE_S", 60 if is_in_time else 0.01)

    def write():
        begun.set()
        written.wait(0.1 if is_in_time else 60)
        steps.append("write")

    async def create():
        async with (
            asyncio.timeout(0),
            creating.Creation(context, partial(steps.append, "undo")) as creation,
        ):
            asyncio.get_running_loop().call_soon(begun.wait)
            await creation.commit(write)
        steps.append("answer")

    with suppress(TimeoutError):
        asyncio.run(create())
    written.set()
    until(lambda: len(steps) == 2)
    assert (steps, context.may_retry) == (["write", expected], False)


def test_a_store_that_fails_or_is_full_and_a_child_that_is_killed(site):
    http = serve(site, site.folder / "small", "--max-store-bytes=2000")
    create = partial(http.openai.batches.create, input_file_id=upload(http).id, **ASKED)
    (site.folder / "small/running").symlink_to("nowhere")
    error = refused(create)
    assert (error.status_code, error.response.headers["x-should-retry"]) == (503, "false")
    (site.folder / "small/running").unlink()
    output = stored_file(http.store, bytes(2000))
    assert [refused(call).code for call in (partial(upload, http), create)] == ["store_full"] * 2
    http.openai.files.delete(output.id)
    with ThreadPoolExecutor(4) as threads:
        cancelled = threads.map(http.openai.batches.cancel, [create().id] * 4)
        assert [each.status for each in cancelled] == ["cancelling"] * 4

    gateway = psutil.Process(http.process.pid)
    (first,) = gateway.children()
    assert "small" not in " ".join(first.cmdline())
    first.kill()
    (second,) = until(lambda: [each for each in gateway.children() if each.pid != first.pid])
    assert "ended with signal 9" in http.process.log()
    http.process.send_signal(signal.SIGTERM)
    assert (http.process.wait(60), is_gone(second.pid)) == (0, True)


def test_a_gateway_that_stops_finishes_an_upload_and_one_that_is_killed_makes_no_file(
    site, monkeypatch
):
    stopped, killed = (serve(site, site.folder / "shared") for _ in range(2))
    store, first, rest = killed.store, PURPOSE + FILE + bytes(2 * MIB), b"a\r\n" + END
    begin = partial(begin_upload, size=len(first + rest), sent=first)
    with begin(stopped) as caller, begin(killed):
        until(lambda: sum(map(bool, store.files.folder.sizes().values())) == 2)
        (child,) = until(psutil.Process(killed.process.pid).children)
        killed.process.kill()
        stopped.process.send_signal(signal.SIGTERM)
        until(lambda: not children.is_listening(stopped.port))
        caller.sendall(rest)
        assert caller.recv(12) == b"HTTP/1.1 200"
    assert stopped.process.wait(60) == 0
    until(lambda: is_gone(child.pid))
    (file,) = store.files.read(store.files.ids())
    assert store.files.content(file.id).read() == bytes(2 * MIB) + b"a"
    assert len(store.space.claims()) == len(store.files.orphans()) == 1
    monkeypatch.setattr(cleanup, "_ABANDONED_S", -60)
    cleanup.clean(store)
    assert content(killed) == {f"{file.id}.data", f"{file.id}.json"}


def test_a_store_that_cannot_be_written_stops_the_start(site, s3):
    site.write("a-file", "")
    for location in ("a-file", "s3://no-bucket/files"):
        done = site.run("batchwell", "serve", f"--port={free_port()}", "--files", location)
        assert (done.returncode, f"--files {location} cannot be used" in done.stderr) == (1, True)


def test_schemathesis_finds_no_5xx_and_no_reply_that_the_document_rules_out(site, on_folder):
    document, file = on_folder.get("/openapi.json").json(), upload(on_folder)
    batch = on_folder.openai.batches.create(input_file_id=file.id, **ASKED)
    paths = {
        path: operations
        for path, operations in document["paths"].items()
        if path.startswith(("/v1/files", "/v1/batches"))
    }
    # Ids that it made up would all end in 404.
    schemas, known = document["components"]["schemas"], {"file_id": file.id, "id": batch.id}
    schemas["BatchRequest"]["properties"]["input_file_id"] = {"enum": [upload(on_folder).id]}
    for operation in (each for path in paths.values() for each in path.values()):
        for parameter in operation["parameters"]:
            if parameter["in"] == "path":
                parameter["schema"] = {"enum": [known[parameter["name"]]]}
    site.write("openapi.json", json.dumps(document | {"paths": paths}))
    parts = ("status_code", "content_type", "response_schema")
    checks = ",".join(["not_a_server_error", *(f"{part}_conformance" for part in parts)])
    flags = [f"--url={on_folder.url}", f"--checks={checks}", "--seed=0", "--max-examples=12"]
    done = site.run("schemathesis", "run", "openapi.json", *flags, "--phases=coverage,fuzzing")
    assert done.returncode == 0, done.stdout
