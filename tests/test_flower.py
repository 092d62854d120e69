"""A real Flower, started as the README says and used through Chromium."""

import inspect
import re
from unittest import mock

import predictors
import psutil
import pytest
import requests
from harness import PROBE, Http, new_site, program, until
from playwright.sync_api import expect, sync_playwright

from batchwell import CancelledError
from batchwell.launch import children
from batchwell.system.ports import free_port

CONFIG = f"""
default_model = "probe"
read_roots = ["."]
write_roots = ["."]
[models.vectors]
predictor = "predictors:Vectors"
chunk_rows = 50
{PROBE}"""
# Chromium would otherwise call its maker's hosts. other.test stands for somebody else's site.
FLAGS = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP other.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
SEGFAULT = "its process ended with signal 11, Segmentation fault"
LOGIN = "This needs a login. Start Flower with --basic-auth=USER:PASSWORD."


class Flower(Http):
    def __init__(self, site, *flags, auth=None):
        port = free_port()
        command = ["celery", "-A", "tasks", "flower", f"--port={port}", *flags]
        super().__init__(site.start(*command), port, "http")
        self.auth = auth

    def await_workers(self):
        until(lambda: children.is_listening(self.port))
        until(lambda: any(w.get("status") for w in self.get("/workers?json=1").json()["data"]))

    def request(self, *arguments, **options):
        reply = super().request(*arguments, **options)
        assert "secret" not in reply.text
        return reply

    def tasks(self, search=""):
        query = {"draw": 1, "start": 0, "length": 999, "search[value]": search}
        query |= {"order[0][column]": 0, "columns[0][data]": "received"}
        return self.get("/tasks/datatable", params=query).json()["data"]

    def task(self, id, state):
        return until(lambda: [t for t in self.tasks(f"state:{state}") if t["uuid"] == id])[0]

    def chunks(self, job, state):
        return self.tasks(f"name:batchwell.chunk state:{state} {job}")

    def await_rest(self):
        until(lambda: {t["state"] for t in self.tasks()} <= {"SUCCESS", "FAILURE", "REVOKED"})


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("flower")) as site:
        site.configure(CONFIG)
        site.name = site.report(site.worker()).name
        site.flower = Flower(site)
        site.guarded = Flower(site, "--basic-auth=me:word", auth=("me", "word"))
        site.flower.await_workers()
        site.guarded.await_workers()
        yield site


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        expect.set_options(timeout=60_000)
        yield playwright.chromium.launch(executable_path=program("chromium"), args=FLAGS)


@pytest.fixture
def page(browser):
    with browser.new_page(http_credentials={"username": "me", "password": "word"}) as page:
        yield page


def line_with(code):
    lines = inspect.getsource(predictors).splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if code in line)
    return f"predictors.py, line {number}"


def detach(site, name, texts, **options):
    site.write(f"{name}.csv", "\n".join(["text", *texts]))
    files = site.folder / f"{name}.csv", site.folder / f"{name}.jsonl"
    with mock.patch("batchwell.files.detached._WATCH_S", 0):
        return site.client.run(*files, "vectors", detach=True, **options).id


def test_it_shows_busy_workers_queues_and_each_chunks_job(up, page):
    flower, gate = up.guarded, up.gate()
    sockets = psutil.Process(up.flower.process.pid).net_connections()
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}

    job = up.client.submit(["secret"] * 36, params=gate.params | {"label": "secret"})
    gate.await_arrival()
    refresh = f"/api/workers?refresh=1&workername={up.name}"
    until(lambda: flower.get(refresh).json()[up.name].get("active"))
    queues = flower.get("/api/queues/length").json()["active_queues"]
    depths = {queue["name"]: queue["messages"] for queue in queues}
    assert (depths["gpu0"], depths["batchwell.bulk.probe"]) == (0, 1), "a job counts once"
    assert up.name in flower.get(f"/worker/{up.name}").text
    gate.open()
    job.get(60)

    whole = flower.task(job.id, "SUCCESS")
    assert (whole["args"], whole["result"]) == ("36 rows, probe", "36 rows")
    until(lambda: len(flower.chunks(job.id, "SUCCESS")) == 5)
    chunks = flower.chunks(job.id, "SUCCESS")
    assert {(chunk["args"], chunk["result"]) for chunk in chunks} == {
        (f"{rows} rows, probe, from row {row} of {job.id}", f"{rows} rows")
        for row, rows in {0: 8, 8: 8, 16: 8, 24: 8, 32: 4}.items()
    }
    page.goto(f"{flower.url}/task/{chunks[0]['uuid']}")
    page.locator(".detail-row", has_text="Parent id").get_by_role("link").click()
    expect(page.locator(".task-uuid-value")).to_contain_text(job.id)
    expect(page.locator(".detail-row", has_text="Children").get_by_role("link")).to_have_count(5)
    assert flower.get(f"/api/task/result/{job.id}").status_code == 403


@pytest.mark.parametrize(
    ("row", "shown"),
    [
        ("raise", f"ValueError on row 1 ({line_with('a secret row')})"),
        (
            ["say", '\n  File "secret", line 1'],
            f"RuntimeError on row 1 ({line_with('join(words')})",
        ),
        ("refuse", f"InputError on row 1 ({line_with('is too long')})"),
        ("segfault", f"PredictorError on row 1 (the model crashed: {SEGFAULT})"),
    ],
)
def test_an_error_shows_its_type_row_and_place_and_no_message(up, page, row, shown):
    request = up.client.submit(["secret", row])
    assert up.flower.task(request.id, "FAILURE")["exception"] == shown
    page.goto(f"{up.flower.url}/task/{request.id}")
    expect(page.locator(".detail-row", has_text="Exception")).to_contain_text(shown)


def test_failed_rows_of_a_partial_result_are_counted(up):
    cause = f"The first: ValueError on row {{}} ({line_with('a secret row')})"
    some = up.client.submit([1] * 8 + ["raise"] * 9 + [1], partial=True)
    assert up.flower.task(some.id, "SUCCESS")["result"] == f"18 rows, 9 failed. {cause.format(8)}"
    (chunk,) = until(lambda: up.flower.chunks(some.id, "FAILURE"))
    assert chunk["exception"] == f"8 rows, 8 failed. {cause.format(8)}"
    every = up.client.submit(["raise"], partial=True)
    assert up.flower.task(every.id, "FAILURE")["exception"] == f"1 row, 1 failed. {cause.format(0)}"


def test_rows_sent_by_plain_celery_are_not_shown(up):
    id = up.python("""
        import os, celery
        app = celery.Celery(broker=os.environ["BATCHWELL_REDIS_URL"])
        arguments = [["secret"]], {"params": {"label": "secret"}}
        print(app.send_task("batchwell.infer", *arguments, queue="gpu0").id)
    """)
    until(lambda: up.flower.tasks() and up.flower.task(id, "SUCCESS"))


def test_a_file_job_ends_as_its_report_does(up):
    good = detach(up, "good", [f"row {n}" for n in range(9)] + ["bad secret"], max_errors=1)
    assert up.flower.task(good, "SUCCESS")["result"] == "10 rows, 1 failed"
    allowed = detach(up, "allowed", ["bad secret"] * 10, max_errors=10)
    assert up.flower.task(allowed, "FAILURE")["exception"] == "10 rows, 10 failed"
    bad = detach(up, "bad", ["bad secret"] * 192)
    shown = up.flower.task(bad, "FAILURE")["exception"]
    assert shown == "192 of 192 rows have failed. ValueError on 192 rows, first on row 0."
    assert not up.flower.chunks(bad, "SUCCESS")
    assert line_with("a bad text") in up.flower.chunks(bad, "FAILURE")[0]["exception"]
    up.flower.await_rest()


def terminate(page, flower, id):
    page.goto(f"{flower.url}/task/{id}")
    page.get_by_role("button", name="Terminate").click()
    return page.locator(".toast-body")


@pytest.mark.parametrize("which", ["flower", "guarded"])
def test_terminate_on_a_chunk_cancels_its_job_and_refresh_works(up, page, which):
    flower, gate = getattr(up, which), up.gate()
    job = up.client.submit(list(range(800)), params=gate.params)
    gate.await_arrival()
    chunk = until(lambda: flower.chunks(job.id, "STARTED"))[0]["uuid"]
    expect(terminate(page, flower, chunk)).to_have_text(f"Cancelled {job.id}.")
    gate.open()
    with pytest.raises(CancelledError):
        job.get(60)
    shown = flower.task(chunk, "REVOKED")
    assert (shown["exception"], shown["traceback"]) == (None, None)
    flower.task(job.id, "REVOKED")
    flower.await_rest()
    page.goto(f"{flower.url}/worker/{up.name}")
    page.locator("#worker-refresh").dispatch_event("click")
    expect(page.locator(".toast-body")).to_have_text("Successfully refreshed")


def test_terminate_says_so_if_it_comes_too_late(up, page):
    gate = up.gate()
    request = up.client.submit([1], params=gate.params)
    up.flower.task(request.id, "STARTED")
    page.goto(f"{up.flower.url}/task/{request.id}")
    gate.open()
    request.get(60)
    page.get_by_role("button", name="Terminate").click()
    expect(page.locator(".toast-body")).to_have_text(f"{request.id} has ended already.")


@pytest.mark.parametrize("way", ["its own button", "a chunk's button", "stock revoke"])
def test_a_cancelled_file_job_leaves_nothing_started(up, page, way):
    gate, texts = up.gate(), [f"row {n}" for n in range(100, 400)]
    id = detach(up, re.sub(r"\W", "", way), texts, params=gate.params)
    gate.await_arrival()
    chunk = until(lambda: up.flower.chunks(id, "STARTED"))[0]["uuid"]
    if way == "stock revoke":
        app = "import os, celery; celery.Celery(broker=os.environ['BATCHWELL_REDIS_URL'])"
        up.python(f"{app}.control.terminate({id!r})")
    else:
        task = id if way == "its own button" else chunk
        expect(terminate(page, up.flower, task)).to_have_text(f"Cancelled {id}.")
    up.flower.task(id, "REVOKED")
    gate.open()
    up.flower.task(chunk, "REVOKED")
    up.flower.await_rest()
    assert [report.state for report in up.client.jobs() if report.id == id] == ["cancelled"]


def test_without_a_login_only_its_own_pages_on_this_machine_may_cancel(up, page):
    flower, gate = up.flower, up.gate()
    request = up.client.submit([1], params=gate.params)
    flower.task(request.id, "STARTED")
    path, other = f"/api/task/revoke/{request.id}", f"http://other.test:{flower.port}"

    page.goto(f"{other}/task/{request.id}")
    page.get_by_role("button", name="Terminate").click()
    expect(page.locator(".toast-body")).to_have_text(LOGIN)
    with page.expect_response(flower.url + path) as reply:
        page.evaluate("url => fetch(url, {method: 'POST', mode: 'no-cors'})", flower.url + path)
    assert reply.value.status == 401

    own = {"Sec-Fetch-Site": "same-origin", "Referer": f"{flower.url}/"}
    host = {"Host": f"other.test:{flower.port}", "Referer": f"{other}/"}
    for change in (
        {"Sec-Fetch-Site": None},
        {"Sec-Fetch-Site": "same-site"},
        {"Referer": "https://proxy.test/"},
        {"X-Forwarded-For": "192.0.2.1"},
        host,
    ):
        reply = flower.post(path, headers=own | change)
        assert (reply.status_code, reply.text) == (401, LOGIN)
        assert "Access-Control-Allow-Origin" not in reply.headers
    for route in (f"worker/shutdown/{up.name}", "task/send-task/batchwell.infer"):
        assert flower.post(f"/api/{route}", headers=own).status_code == 401
    assert flower.get(f"/task/{request.id}").headers["X-Frame-Options"] == "SAMEORIGIN"
    own["Referer"] = f"{up.guarded.url}/"
    assert requests.post(up.guarded.url + path, headers=own).status_code == 401
    gate.open()
    assert len(request.get(60)) == 1
