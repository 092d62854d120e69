"""The metrics, and the pages in a real browser."""

import sys
import time

import pytest
from harness import PROBE, new_site, program, until
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families
from stores import stored_batch

from batchwell import JobReport
from batchwell.batch_api.records import Fault
from batchwell.batch_api.store import BatchStore
from batchwell.storage.places import Place

MODELS = f"""
default_model = "probe"
[models.padded]
predictor = "predictors:Padded"
[models.vectors]
predictor = "predictors:Vectors"
chunk_rows = 50
{PROBE}"""
MARKUP = "<img src=x onerror=alert(1)>"
# Chromium would otherwise call its maker's hosts.
QUIET = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("views")) as site:
        site.configure(MODELS)
        worker = site.start_worker("gpu0", "-n", f'gpu0@"{MARKUP}')
        flags = ["--flower-url=http://127.0.0.1:1/flower", "--files=store"]
        site.http = site.gateway(*flags, BATCHWELL_API_KEY="key")
        site.http.headers["authorization"] = "Bearer key"
        site.await_ready(worker)
        yield site


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


@pytest.fixture
def page(site, browser):
    page = browser.new_page(http_credentials={"username": "", "password": "key"})
    addresses, errors = [], []
    page.on("request", lambda request: addresses.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: errors.append(dialog))
    expect.set_options(timeout=60_000)
    yield page
    page.close()
    assert not errors and all(address.startswith(site.http.url) for address in addresses)


def samples(site):
    families = text_string_to_metric_families(site.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def metric(site, name, **labels):
    found = (s for s in samples(site) if s.name == f"batchwell_{name}")
    (sample,) = (s for s in found if labels.items() <= s.labels.items())
    return sample.value


def test_a_models_rows_padding_and_times_are_counted(site):
    site.client.infer(["a" * 10, "a" * 6, "a" * 8], "padded", {"sleep": 0.06})

    def padded(name, **labels):
        return metric(site, name, model="padded", **labels)

    until(lambda: padded("wait_seconds_count", lane="interactive") == 1)
    assert [padded(f"{name}_total") for name in ("rows", "tokens", "padding_tokens")] == [3, 30, 6]
    assert padded("padding_ratio") == pytest.approx(0.2)
    assert [padded("micro_batch_rows_bucket", le=le) for le in ("2.0", "4.0", "+Inf")] == [0, 1, 1]
    assert (padded("model_seconds_bucket", le="0.05"), padded("model_seconds_count")) == (0, 1)
    assert padded("model_busy_seconds_total") == padded("model_seconds_sum") >= 0.06


def test_errors_and_restarts_are_counted(site):
    assert site.http.infer(["segfault"]).status_code == 500
    until(lambda: metric(site, "errors_total", model="probe") == 1)
    assert metric(site, "restarts_total", model="probe") >= 1
    assert metric(site, "gateway_requests_total", model="probe", status="500") == 1


def test_a_queues_depth_and_oldest_wait_rise_and_fall(site):
    gate, began = site.gate(), time.monotonic()
    first = site.client.submit([1] * 80, "probe", gate.params)
    stranded = site.client.submit([1], "probe", queue="gpu3")
    time.sleep(0.5)
    second = site.client.submit([1] * 80, "probe", gate.params)
    bulk = {"queue": "batchwell.bulk.probe", "lane": "bulk"}
    until(lambda: metric(site, "held_rows", model="probe", lane="bulk") == 16)
    assert metric(site, "queue_depth", **bulk) == 18
    for labels in (bulk, {"queue": "gpu3", "lane": "interactive"}):
        assert (
            0.49
            <= metric(site, "queue_oldest_wait_seconds", **labels)
            <= time.monotonic() - began + 0.1
        )
    gate.open()
    first.get(60), second.get(60), stranded.cancel()
    assert (
        metric(site, "queue_depth", **bulk)
        == metric(site, "queue_oldest_wait_seconds", **bulk)
        == 0
    )
    until(lambda: metric(site, "wait_seconds_count", model="probe", lane="bulk") == 20)
    assert metric(site, "wait_seconds_sum", model="probe", lane="bulk") >= 8 * 0.49
    assert (
        metric(site, "rows_per_second", model="probe")
        > 0
        < metric(site, "model_busy_ratio", model="probe")
    )


def test_callers_cannot_add_labels(site):
    def series_after(word):
        site.http.infer([1], word)
        (
            site.http.get(f"/{word}"),
            site.http.get(f"/v1/jobs/{word}"),
            site.http.get(f"/v2/models/{word}"),
        )
        samples(site)
        return {(sample.name, str(sample.labels)) for sample in samples(site)}

    assert series_after("one") == series_after("other")


def test_the_status_page_follows_a_job_and_keeps_names_as_text(site, page):
    gate = site.gate()
    site.write("in.txt", "".join(f"row {number}\n" for number in range(600)))
    script = f"""import batchwell
batchwell.Client().run("in.txt", "{MARKUP}.csv", "vectors", {gate.params})"""
    site.start(sys.executable, "-c", script)
    page.goto(site.http.url)
    job = page.locator("#jobs tbody tr", has_text=f"{MARKUP}.csv")
    expect(job).to_contain_text("of 600")
    assert job.locator("progress").evaluate("bar => bar.position") < 1
    expect(page.locator("#queues")).to_contain_text("batchwell.bulk.vectors")
    gate.open()
    expect(job).to_contain_text("done600 of 600")
    assert job.locator("progress").evaluate("bar => bar.position") == 1
    expect(page.locator("#workers td").first).to_contain_text(MARKUP)
    expect(page.locator("#models tbody tr", has_text="vectors")).to_contain_text("600")
    expect(page.locator("#throughput polyline")).to_have_count(3)
    expect(page.get_by_role("link", name="Flower")).to_have_attribute(
        "href", "http://127.0.0.1:1/flower"
    )
    assert page.locator("img, form, button, input").count() == 0
    page.route("**/status.json", lambda route: route.abort())
    expect(page.get_by_role("alert")).to_contain_text("These figures are old")


def test_the_status_page_has_a_jobs_tokens_and_why_it_waits(site, page):
    report = JobReport(id="asks", state="waiting", output="asks.csv", waiting=MARKUP)
    report.prompt_tokens, report.completion_tokens, report.tokens_per_s = 1200, 30, 25.4
    page.goto(site.http.url)
    site.client._app.store.reports.publish(report, "driver", ttl=60)
    notes = page.locator("#jobs tbody tr", has_text="asks.csv").locator("small")
    expect(notes).to_have_text(["25 tokens/s (1,200 in, 30 out)", MARKUP])


def test_batches_are_counted_and_shown(site, page):
    store = BatchStore(Place.at(str(site.folder / "store")))
    stored_batch(store, status="completed", ended_at=int(time.time()), total=9, completed=9)
    fault = Fault("invalid_json_line", MARKUP)
    stored_batch(store, status="failed", ended_at=int(time.time()), errors=[fault])
    assert [metric(site, "batches", status=each) for each in ("failed", "expired")] == [1, 0]
    assert metric(site, "batch_lines", state="completed") == 9
    before = metric(site, "store_used_bytes")
    site.http.post("/v1/files", data={"purpose": "batch"}, files={"file": bytes(9000)})
    assert 9000 <= metric(site, "store_used_bytes") - before < 11_000
    page.goto(site.http.url)
    rows = page.locator("#batches tbody tr")
    expect(rows).to_contain_text([MARKUP, "completed9 of 9"])
    expect(page.locator("#batches")).to_contain_text("of 100 GiB")


def test_the_openapi_page_has_a_command_that_works(site, page):
    page.goto(f"{site.http.url}/docs")
    page.get_by_text("POST /v1/infer").click()
    command = page.locator("details[open] pre").inner_text()
    done = site.run("sh", "-c", f"{command} -H 'Authorization: Bearer key'")
    assert '"row":"another"' in done.stdout
    page.get_by_text("POST /v1/files").click()
    command = page.locator("details[open] pre", has_text="/v1/files").inner_text()
    site.write("FILE", "four")
    done = site.run("sh", "-c", f"{command} -H 'Authorization: Bearer key'")
    assert '"bytes":4' in done.stdout
