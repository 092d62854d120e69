"""Inference in the canvases of an application that has its own tasks.py, app and worker."""

import importlib.util
import json

import celery
import numpy as np
import pytest
from celery import chain, chord, group
from harness import PROBE, new_site, until
from kombu.exceptions import EncodeError

from batchwell import (
    CancelledError,
    Client,
    ConfigError,
    DeadlineError,
    InputError,
    PredictorError,
    UnknownModelError,
    infer_signature,
)

TASKS = """
import json
from pathlib import Path

import batchwell
from celery import Celery, group

app = Celery("shop", broker={url!r}, backend={url!r}, set_as_current=False)
app.conf.task_default_queue = "shop"

@app.task(name="fetch")
def fetch(rows):
    return rows

@app.task(name="save")
def save(outputs):
    return {{"saved": outputs}}

@app.task(name="fan_out", bind=True)
def fan_out(self, rows):
    return self.replace(group(batchwell.infer_signature([row], app=app) for row in rows))

@app.task(name="on_error")
def on_error(request, exc, traceback, path):
    Path(path).write_text(json.dumps([request.id, type(exc).__name__, str(exc)]))

@app.task(name="on_error_by_id")
def on_error_by_id(id):
    Path(id).write_text(app.AsyncResult(id).state)
"""
CONFIG = f"""
default_model = "double"
[models.double]
predictor = "predictors:Scaled"
options = {{ scale = 2 }}
chunk_rows = 8
[models.complex]
predictor = "complexes:Complexes"
{PROBE}
"""
COMPLEXES = """
import numpy as np
from batchwell import Predictor

class Complexes(Predictor):
    def predict(self, batch):
        return np.array(batch, complex)
"""
SIZES = pytest.mark.parametrize("size", [3, 20], ids=["a request", "a job"])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("shop")) as site:
        site.configure(CONFIG)
        site.write("complexes.py", COMPLEXES)
        site.write("tasks.py", TASKS.format(url=site.url))
        site.start(
            "python", "-m", "celery", "-A", "tasks", "worker", "-P", "solo", "--without-mingle"
        )
        site.ours = site.worker("gpu0", "-l", "info")
        yield site


@pytest.fixture(scope="module")
def shop(site):
    spec = importlib.util.spec_from_file_location("shop", site.folder / "tasks.py")
    spec.loader.exec_module(shop := importlib.util.module_from_spec(spec))
    shop.infer = lambda *args, **kwargs: infer_signature(*args, **kwargs, app=shop.app)
    with shop.app:
        yield shop


def get(canvas):
    return canvas.delay().get(timeout=60)


def doubled(rows):
    return [2 * row for row in rows]


@SIZES
def test_it_may_come_anywhere_in_a_chain(shop, size):
    rows = list(range(size))
    twice = doubled(rows)
    assert get(chain(shop.fetch.s(rows), shop.infer(), shop.save.s())) == {"saved": twice}
    assert get(chain(shop.infer(rows), shop.save.s())) == {"saved": twice}
    assert get(chain(shop.fetch.s(rows), shop.infer(), shop.infer())) == doubled(twice)
    assert get(shop.infer(rows, "double", {"offset": 1})) == [row + 1 for row in twice]


@SIZES
def test_it_works_in_groups_and_chords(shop, size):
    rows = list(range(size))
    twice, saved = doubled(rows), {"saved": doubled(rows)}
    assert get(group(shop.infer(rows), shop.infer([1]))) == [twice, [2]]
    assert get(chord([shop.infer(rows), shop.fetch.s(1)], shop.save.s())) == {"saved": [twice, 1]}
    late = shop.infer(rows) | shop.fetch.s()  # Their worker joins this one.
    assert get(chord([shop.infer(rows), late], shop.save.s())) == {"saved": [twice, twice]}
    assert get(chord(map(shop.fetch.s, rows), shop.infer())) == twice
    fan_out = shop.infer(rows) | group(shop.save.s(), shop.infer())
    assert get(fan_out | shop.fetch.s()) == [saved, doubled(twice)]


def test_a_batch_of_its_own_may_be_an_array_and_may_follow_another_step(shop):
    step = shop.infer(np.arange(3), params={"offset": np.int64(1)})
    assert get(shop.fetch.s([7]) | step | shop.save.s()) == {"saved": [1, 3, 5]}
    with pytest.raises(InputError, match="A batch is"):
        get(shop.infer())


def test_celerys_own_tasks_run_on_their_app(shop):
    assert get(shop.fan_out.s([1, 2]) | shop.save.s()) == {"saved": [[2], [4]]}
    assert get(shop.infer([1]) | shop.save.map([5])) == [{"saved": 5}]


def test_an_output_that_json_cannot_hold_fails_the_step(shop):
    with pytest.raises(EncodeError, match="complex"):
        get(shop.infer([1], "complex"))


@SIZES
def test_a_failure_reaches_the_result_and_the_errbacks(site, shop, size, tmp_path):
    rows, told = [1] * size + ["raise"], tmp_path / "told"
    steps = chain(shop.fetch.s(rows), shop.infer(model="probe"), shop.save.s())
    steps.link_error(shop.on_error.s(str(told)))
    steps.link_error(shop.on_error_by_id.s())
    result = steps.delay()
    for each in (result, shop.app.AsyncResult(result.id), result.parent):
        with pytest.raises(PredictorError, match=f"failed on row {size}"):
            each.get(timeout=60)
    assert "in _misbehave" in result.traceback
    id, kind, message = json.loads(until(lambda: told.exists() and told.read_text()))
    assert (id, kind, message) == (result.parent.id, "PredictorError", str(result.result))
    by_id = site.folder / id
    assert until(lambda: by_id.exists() and by_id.read_text()) == "FAILURE"


def test_a_failure_in_a_chords_header_reaches_its_body(shop, tmp_path):
    body = shop.save.s().on_error(shop.on_error.s(str(told := tmp_path / "told")))
    with pytest.raises((PredictorError, celery.exceptions.ChordError), match="failed on row 0"):
        get(chord([shop.infer(["raise"], "probe"), shop.infer([1])], body))
    assert "failed on row 0" in until(lambda: told.exists() and told.read_text())


def test_work_that_is_refused_or_too_late_fails_its_chain(shop):
    for first, step, kind in [
        ([1], shop.infer(model="dubble"), UnknownModelError),
        ("no list", shop.infer(), InputError),
        ([1], shop.infer().set(expires=0.001), DeadlineError),
    ]:
        last = chain(shop.fetch.s(first), step, shop.save.s()).delay()
        with pytest.raises(kind):
            shop.app.AsyncResult(last.id).get(timeout=60)


@SIZES
def test_their_revoke_cancels_it(site, shop, size):
    gate = site.gate()
    last = (shop.infer([1] * size, "probe", gate.params) | shop.save.s()).delay()
    gate.await_arrival()
    assert site.client.job(last.parent.id).progress().total == size
    last.parent.revoke()
    with pytest.raises(CancelledError):
        shop.app.AsyncResult(last.id).get(timeout=60)
    gate.open()


@SIZES
def test_a_revoke_that_comes_before_the_step_is_routed_cancels_it(site, shop, size):
    steps = shop.infer([1] * size, "probe", (log := site.log()).params) | shop.save.s()
    last = steps.freeze()
    last.parent.revoke()
    until(lambda: f"revoked: {last.parent.id}" in site.ours.log())
    steps.delay()
    with pytest.raises(CancelledError):
        shop.app.AsyncResult(last.id).get(timeout=60)
    assert log.calls() == []


def test_a_step_may_name_its_queue(site, shop):
    (shop.infer([1]).set(queue="gpu0") | shop.save.s().set(queue="io")).delay()
    until(lambda: site.redis.llen("io") == 1)


def test_a_partial_result_is_a_dict(shop):
    result = get(shop.infer(["raise", 1], "probe", partial=True))
    assert (result["rows"], list(result["errors"]), len(result["outputs"])) == ([1], ["0"], 1)


def test_the_outputs_are_stored_once(site, shop):
    before = set(site.keys("batchwell:payload:"))
    assert len(get(shop.infer([1] * 50))) == 50
    until(lambda: set(site.keys("batchwell:payload:")) <= before)


def test_the_task_may_be_sent_by_name(shop):
    sent = shop.app.send_task("batchwell.infer_json", [[1, 2]], queue="batchwell.inbox")
    assert sent.get(timeout=60) == [2, 4]


def test_the_workers_log_has_no_row(site, shop):
    get(shop.fetch.s(["private"]) | shop.infer(model="probe", params={"label": "private"}))
    with pytest.raises(PredictorError, match="private"):
        get(shop.infer([["quote", "private"]], "probe"))
    with pytest.raises(Exception, match="private"):
        get(chord([shop.infer([["quote", "private"]], "probe") for _ in "ab"], shop.save.s()))
    until(lambda: "Chord" in site.ours.log() and "raised expected" in site.ours.log())
    assert "private" not in site.ours.log()


def test_the_results_may_be_extended_and_have_a_prefix_and_a_database(site, monkeypatch):
    results = site.url.removesuffix("0") + "1"
    site.write("extended.py", "result_extended = True")
    site.start_worker(
        "gpu1",
        CELERY_CONFIG_MODULE="extended",
        BATCHWELL_REDIS_URL=f"{site.url}?prefix=ml",
        CELERY_RESULT_BACKEND=f"{results}?prefix=ml",
    )
    with celery.Celery(broker=site.url, backend=results, set_as_current=False) as app:
        prefix = {"global_keyprefix": "ml:"}
        app.conf.update(broker_transport_options=prefix, result_backend_transport_options=prefix)
        steps = infer_signature([1] * 20, app=app) | infer_signature(model="probe", app=app)
        assert {(output["row"], output["tag"]) for output in get(steps)} == {(2, "gpu1")}
    monkeypatch.setenv("CELERY_RESULT_BACKEND", f"{results}?prefix=ml")
    with Client(f"{site.url}?prefix=ml") as client, pytest.raises(PredictorError):
        client.infer(["raise"], "probe", timeout=60)


def test_it_needs_nothing_from_our_tasks(site):
    script = """
        import sys, tasks
        from batchwell import infer_signature
        tasks.app.set_current()
        steps = tasks.fetch.s([1, 2]) | infer_signature() | tasks.save.s()
        print(steps.delay().get(timeout=60), "worker_config" in sys.modules)
    """
    assert site.python(script, BATCHWELL_REDIS_URL=None) == "{'saved': [2, 4]} False"


@pytest.mark.parametrize(
    "wrong", [{"broker_url": "amqp://"}, {"result_backend": None}, {"result_serializer": "pickle"}]
)
def test_an_app_that_would_wait_for_ever_is_refused(wrong):
    app = celery.Celery(set_as_current=False)
    app.conf.update({"broker_url": "redis://", "result_backend": "redis://"} | wrong)
    with pytest.raises(ConfigError, match=next(iter(wrong))):
        infer_signature(app=app)
