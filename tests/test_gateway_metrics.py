"""The metrics."""

import time

import pytest
from harness import PROBE, new_site, until
from prometheus_client.parser import text_string_to_metric_families
from stores import stored_batch

from batchwell.batch_api.records import Fault
from batchwell.batch_api.store import BatchStore
from batchwell.storage.places import Place

MODELS = f"""
default_model = "probe"
[models.padded]
predictor = "predictors:Padded"
{PROBE}"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("views")) as site:
        site.configure(MODELS)
        worker = site.start_worker("gpu0", "-n", 'gpu0@"<host>')
        flags = ["--files=store"]
        site.http = site.gateway(*flags, BATCHWELL_API_KEY="key")
        site.http.headers["authorization"] = "Bearer key"
        site.await_ready(worker)
        yield site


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


def test_batches_are_counted(site):
    store = BatchStore(Place.at(str(site.folder / "store")))
    stored_batch(store, status="completed", ended_at=int(time.time()), total=9, completed=9)
    fault = Fault("invalid_json_line", "No.")
    stored_batch(store, status="failed", ended_at=int(time.time()), errors=[fault])
    assert [metric(site, "batches", status=each) for each in ("failed", "expired")] == [1, 0]
    assert metric(site, "batch_lines", state="completed") == 9
    before = metric(site, "store_used_bytes")
    site.http.post("/v1/files", data={"purpose": "batch"}, files={"file": bytes(9000)})
    assert 9000 <= metric(site, "store_used_bytes") - before < 11_000
