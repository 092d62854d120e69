"""Running jobs from the status page, and what the lists of jobs may say."""

import json
import re
import sys
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import PATIENCE_S, PROBE, new_site, until
from playwright.sync_api import expect
from screens import opened
from stores import stored_batch

from batchwell import ErrorBudgetError, JobReport
from batchwell.batch_api.records import Fault
from batchwell.batch_api.store import BatchStore
from batchwell.results import job_list
from batchwell.storage.places import Place

MODELS = f"""
[models.vectors]
predictor = "predictors:Vectors"
chunk_rows = 50
{PROBE}"""
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("page")) as site:
        site.configure(MODELS)
        worker = site.start_worker("gpu0", "-n", f'gpu0@"{MARKUP}')
        flags = ["--flower-url=http://127.0.0.1:1/flower", "--files=store"]
        site.http = site.gateway(*flags, BATCHWELL_API_KEY="key")
        site.http.headers["authorization"] = "Bearer key"
        site.await_ready(worker)
        yield site


@pytest.fixture(scope="module")
def screens(site, browser):
    with opened(browser, site.http.url, "key") as screens:
        yield screens


def job(id):
    return f'#jobs details[data-key="{id}"]'


def fact(id, name):
    return f'{job(id)} [data-key="{name}"] dd'


def start_file_job(site, output, rows):
    """Its rows from 100 on wait at the gate."""
    gate = site.gate()
    site.write("in.txt", "".join(f"{row}\n" for row in rows))
    script = f"""import batchwell
batchwell.Client().run("in.txt", {output!r}, "vectors", {gate.params}, window=50)"""
    site.start(sys.executable, "-c", script)
    path = str(site.folder / output)
    (report,) = until(lambda: [each for each in site.client.jobs() if each.output == path])
    return report.id, gate


def test_a_file_job_opens_and_is_cancelled(site, screens):
    rows = [f"{'bad' if number in (7, 30) else 'row'} {number}" for number in range(600)]
    id, gate = start_file_job(site, f"{MARKUP}.csv", rows)
    screens.click(f"{job(id)} summary")
    screens.show(f"{job(id)} summary", f"{MARKUP}.csv", "running", "of 600")
    for name, value in {
        "Id": id,
        "Model": "vectors",
        "Input": str(site.folder / "in.txt"),
        "Output": str(site.folder / f"{MARKUP}.csv"),
        "Started": re.compile(r"\d:\d\d:\d\d"),
        "Ended": "not yet",
        "Rate": re.compile(r"[1-9].* rows a second"),
        "Time left": re.compile(r"\d (s|min)"),
        "Failed rows": "ValueError: 2 rows, first on row 7",
    }.items():
        screens.show(fact(id, name), value)
    screens.show("#workers", MARKUP)
    screens.require_fit()
    for page in screens:
        assert 0 < page.locator(f"{job(id)} progress").evaluate("bar => bar.position") <= 1 / 6
        assert page.locator("img").count() == 0
        flower = page.get_by_role("link", name="Flower")
        expect(flower).to_have_attribute("href", "http://127.0.0.1:1/flower")

    with screens[1].expect_response("**/cancel") as answer:
        screens[1].locator(job(id)).get_by_role("button", name="Cancel job").click()
    assert answer.value.json()["state"] == "cancelled"
    gate.open()
    screens.show(f"{job(id)} .badge", "cancelled")
    screens.show(fact(id, "Ended"), re.compile(r"\d:\d\d:\d\d"))
    for page in screens:  # Only its count of failed rows is red.
        assert page.locator(job(id)).locator(".bad:not(.failed), button").count() == 0
    screens.require_fit()


def test_a_job_sent_over_http_has_its_failures_and_time_left(site, screens):
    rows = [*range(4000)]
    rows[3], rows[9], rows[20] = "raise", "no key", "raise"
    sent = site.http.infer(rows, "probe", "/v1/jobs", partial=True, params={"sleep": 0.2})
    id = sent.json()["id"]
    screens.click(f"{job(id)} summary")
    causes = "ValueError: 2 rows, first on row 3", "ApiKeyError: 1 row, first on row 9"
    screens.show(fact(id, "Failed rows"), *causes)
    screens.show(f"{job(id)} .failed", "3")
    screens.show(f"{job(id)} .left", re.compile(r"\d (s|min)"))
    screens.require_fit()

    # The page goes on while its reader selects an id, and keeps the selection.
    page, rows_done = screens[0], screens[0].locator(f"{job(id)} .bar")
    page.locator(fact(id, "Id")).select_text()
    expect(rows_done).not_to_have_text(rows_done.inner_text())
    assert page.evaluate("getSelection().toString().trim()") == id

    page.locator(job(id)).get_by_role("button", name="Cancel job").click()
    screens.show(f"{job(id)} .badge", "cancelled")
    report = job_list.find(site.client._app.store, id)
    assert (report.state, report.failed) == ("cancelled", 3)
    assert report.rows_per_s == pytest.approx(report.done / (report.ended - report.started))
    assert 0 < time.time() - report.started < 600


def test_only_a_program_or_one_who_names_the_job_gets_its_whole_message(site, screens):
    site.write("raises.txt", "raise\n" * 192)
    ends = site.folder / "raises.txt", site.folder / "raises.csv"
    with pytest.raises(ErrorBudgetError, match=r"192 of 192 .* secret"):
        site.client.run(*ends, "probe", max_errors="191")
    (report,) = (each for each in site.client.jobs() if each.state == "failed")
    sent = site.http.infer([*range(20), "raise"], "probe", "/v1/jobs").json()["id"]
    site.write("some.txt", "row\nraise\n")
    some = site.client.run(site.folder / "some.txt", site.folder / "some.jsonl", "probe")
    summary = "192 of 192 rows have failed. ValueError on 192 rows, first on row 0."
    assert (report.failed, report.error_summary) == (192, summary)
    screens.show(f"{job(report.id)} .failed", "192")
    screens.show(f"{job(report.id)} summary", summary)
    screens.show(f"{job(sent)} summary", "failed", "ValueError on row 20.")
    screens.click(f"{job(report.id)} summary")
    screens.require_fit()

    printed = site.run("batchwell", "jobs", COLUMNS="250").stdout
    assert re.search(rf"{report.id} +failed .* of 192 +192 ", printed) and summary in printed
    served = site.http.get("/v1/jobs").text
    assert summary in served
    for listed in (printed, served, site.http.get("/pages/status.json").text):
        assert "secret" not in listed
    for id in (report.id, sent):
        assert "secret" in site.http.get(f"/v1/jobs/{id}").json()["error"]
    assert "secret" in site.run("batchwell", "jobs", report.id).stdout
    as_json = {
        each["id"]: each for each in json.loads(site.run("batchwell", "jobs", "--json").stdout)
    }
    assert "secret" in report.error == as_json[report.id]["error"]
    (again,) = (each for each in site.client.jobs() if each.id == some.id)
    assert "secret" in some.notes[-1] == again.notes[-1] == as_json[some.id]["notes"][-1]


def test_a_job_that_is_done_with_no_output_is_not_green(site, screens):
    none, one = (
        site.http.infer(["raise", last], "probe", "/v1/jobs", partial=True).json()["id"]
        for last in ("raise", 1)
    )
    site.write("none.txt", "raise\n\nraise\n")
    ends = site.folder / "none.txt", site.folder / "none.csv"
    file = site.client.run(*ends, "probe", max_errors="100%", keep_blank_rows=True)
    assert (file.state, file.failed, file.empty) == ("done", 2, 1)
    screens.show(f"{job(one)} .badge.good", "done")
    for id in (none, file.id):
        screens.show(f"{job(id)} .badge.bad", "all rows failed")
        assert site.http.get(f"/v1/jobs/{id}").json()["state"] == "done"
    screens.require_fit()
    printed = site.run("batchwell", "jobs", COLUMNS="250").stdout
    assert re.search(rf"{file.id} +all rows failed ", printed)


def test_a_job_is_found_with_its_tokens_reuse_and_reason_to_wait(site, screens):
    waiting = "Waiting for the model's server. It said: a secret."
    report = JobReport(id="asks", state="queued", output="asks.csv", waiting=waiting, reused=1500)
    report.prompt_tokens, report.completion_tokens, report.tokens_per_s = 1200, 30, 25.4
    (reports := site.client._app.store.reports).publish(report, "driver", ttl=3600)
    for page in screens:
        page.get_by_label("Find a job").fill("ASKS.csv")
        expect(page.locator("#jobs details")).to_have_count(1)
    screens.show(f"{job('asks')} small", re.compile(r"^Waiting for the model's server\.$"))
    screens.show(fact("asks", "Tokens"), "25 tokens/s (1,200 in, 30 out)")
    screens.show(fact("asks", "Reused"), "1,500 rows")
    for page in screens:
        page.get_by_label("Find a job").fill("")
    reports.remove("asks")


def test_batches_are_listed_without_their_messages(site, screens):
    store = BatchStore(Place.at(str(site.folder / "store")))
    stored_batch(store, status="completed", ended_at=int(time.time()), total=9, completed=9)
    none = stored_batch(store, status="completed", ended_at=int(time.time()), total=8, failed=8)
    fault = Fault("invalid_url", "The url is 'secret'.", "secret", 4)
    stored_batch(store, status="failed", ended_at=int(time.time()), errors=[fault])
    screens.show("#batches", "invalid_url on line 4.", "9 of 9", "of 100 GiB")
    screens.show(f'#batches [data-key="{none.id}"] .badge.bad', "all rows failed")
    screens.require_fit()
    listed = site.http.get("/v1/batches")
    assert "secret" not in listed.text + site.http.get("/pages/status.json").text
    assert "secret" in site.http.get(f"/v1/batches/{listed.json()['data'][0]['id']}").text


def test_the_charts_have_rows_latency_depth_and_busy_devices(site, screens):
    gate, began = site.gate(), time.monotonic()
    site.client.infer(["row 1"], "vectors", {"row_s": 0.3})
    took_s = time.monotonic() - began
    held = site.client.submit([1] * 80, "probe", gate.params)
    screens.show("#chart-depth .legend", "chunks8")
    screens.show("#chart-rows .legend", "probe", "vectors")
    screens.show("#chart-latency .legend", "vectors")
    screens.show("#chart-busy .legend", MARKUP)
    screens.require_fit()
    charts = site.http.get("/pages/status.json").json()["charts"]
    assert 0.3 <= charts["latency"]["vectors"][-1][1] <= took_s + 0.01
    for lines in (charts["rows"], charts["busy"]):
        assert all(any(value for _, value in points) for points in lines.values())
    for page in screens:
        expect(page.locator("#chart-rows path").first).to_have_attribute("d", re.compile("M.*L"))
    gate.open()
    held.get(60)


@contextmanager
def another_site(folder):
    (folder / "index.html").write_text('<form method="post"></form>')
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.mark.parametrize("key", ["key", None])
def test_only_our_own_page_can_cancel(site, browser, tmp_path, key):
    http, gate = site.http if key else site.gateway(), site.gate()
    sent = site.client.submit([1] * 20, "probe", gate.params)
    url = f"{http.url}/v1/jobs/{sent.id}/cancel"
    user = browser.new_context(http_credentials=key and {"username": "", "password": key})
    user.set_default_timeout(PATIENCE_S * 1000)
    with another_site(tmp_path) as elsewhere, user:
        ours, page = user.new_page(), user.new_page()
        ours.goto(http.url)  # From here on the browser remembers the password.
        page.goto(elsewhere)
        send = "([url, options]) => fetch(url, options).then(() => 'sent', () => 'refused')"
        options = {"method": "POST", "credentials": "include"}
        assert page.evaluate(send, [url, options | {"mode": "no-cors"}]) == "sent"
        marked = options | {"headers": {"x-batchwell-page": "1"}}
        assert page.evaluate(send, [url, marked]) == "refused"
        with page.expect_response(url) as answer:
            page.evaluate("url => Object.assign(document.forms[0], {action: url}).submit()", url)
        assert answer.value.status == 403
        assert sent.progress().state == "pending"
        ours.on("dialog", lambda dialog: dialog.accept())
        ours.locator(f"{job(sent.id)} summary").click()
        ours.locator(job(sent.id)).get_by_role("button", name="Cancel job").click()
        until(lambda: sent.progress().state == "cancelled")
    gate.open()


def test_a_browsers_password_acts_only_with_the_pages_header_and_only_to_cancel(site):
    def post(path, **headers):
        return site.http.post(path, auth=("", "key"), headers=headers, json={}).status_code

    ours = {"x-batchwell-page": "1"}
    assert post("/v1/jobs/none/cancel", **ours) == 404
    assert post("/v1/jobs/none/cancel") == post("/v1/infer", **ours) == 401
    assert post("/v1/jobs/none/cancel", **ours, **{"sec-fetch-site": "same-site"}) == 401


def test_the_browser_asks_again_for_a_wrong_password(site, browser):
    page, answers = browser.new_page(), ["key", "wrong"]
    tools = page.context.new_cdp_session(page)

    def answer(asked):
        typed = {"response": "ProvideCredentials", "username": "", "password": answers.pop()}
        given = {"requestId": asked["requestId"], "authChallengeResponse": typed}
        tools.send("Fetch.continueWithAuth", given)

    def go_on(paused):
        tools.send("Fetch.continueRequest", {"requestId": paused["requestId"]})

    tools.on("Fetch.authRequired", answer)
    tools.on("Fetch.requestPaused", go_on)
    tools.send("Fetch.enable", {"handleAuthRequests": True, "patterns": [{"urlPattern": "*/"}]})
    page.goto(site.http.url)
    expect(page.locator("#figures")).to_contain_text("1 of 1")
    page.close()
    dismissed = site.http.get("/", auth=("", "wrong"), headers={"accept": "text/html"})
    assert answers == [] and (dismissed.status_code, "Try again" in dismissed.text) == (401, True)


def test_an_open_page_asks_for_a_key_that_has_changed(site, screens):
    site.http.process.kill()
    site.http.process.wait()
    screens.show("#trouble", "The gateway does not answer. These figures are old")
    site.start("batchwell", "serve", f"--port={site.http.port}", BATCHWELL_API_KEY="new")
    screens.show("#trouble", "does not take this key")
    screens.require_fit()
    for page in screens:
        for key, status in (("wrong", 401), ("new", 200)):
            page.get_by_label("Key").fill(key)
            with page.expect_response(partial(was_sent_with, key)) as answer:
                page.get_by_role("button", name="Use this key").click()
            assert answer.value.status == status
        expect(page.locator("#trouble, #key").locator("visible=true")).to_have_count(0)


def was_sent_with(key, response):
    return response.request.headers.get("authorization") == f"Bearer {key}"
