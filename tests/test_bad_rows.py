"""One row raises, crashes or hangs the predictor, and nobody else suffers."""

import os
import re
import signal

import numpy as np
import psutil
import pytest
from harness import column, is_gone, new_site, until

from batchwell import InputError, PartialResult, PredictorError
from tasks import infer

MODELS = """
    [models.probe]
    predictor = "predictors:Probe"
    chunk_rows = 64
    timeout_s = 3
    [models.prepares]
    predictor = "predictors:Prepares"
    chunk_rows = 64
    timeout_s = 3
"""
CARD = '[models.card]\npredictor = "predictors:Card"'


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("rows")) as site:
        site.configure(MODELS)
        site.worker()
        yield site


def with_bad(rows, bad):
    return [bad.get(row, row) for row in range(rows)]


@pytest.mark.parametrize("model", ["probe", "prepares"])
@pytest.mark.parametrize("rows", [10, 200])
def test_on_request_the_good_rows_come_back_with_the_errors(busy, model, rows):
    bad = {0: "raise", 4: "refuse", rows - 1: "raise"}
    got = busy.client.infer(with_bad(rows, bad), model, partial=True, timeout=60)
    good = [row for row in range(rows) if row not in bad]
    assert column(got.outputs) == got.rows.tolist() == good
    assert {row: type(error) for row, error in got.errors.items()} == {
        0: PredictorError,
        4: InputError,
        rows - 1: PredictorError,
    }
    assert f"row {rows - 1}: ValueError: cannot read" in str(got.errors[rows - 1])


def test_a_partial_result_keeps_its_form_when_a_whole_chunk_fails(shared):
    rows = [*range(256), *["text"] * 256, 7]
    got = infer.delay(rows, "second", partial=True).get(timeout=60)
    np.testing.assert_array_equal(got.outputs, np.array([*range(256), 7]) * 2.0, strict=True)
    assert list(got.errors) == list(range(256, 512))
    whole = infer.delay([1], "second", partial=True).get(timeout=60)
    assert (type(whole), whole.errors) == (PartialResult, {})


@pytest.mark.parametrize("model", ["probe", "prepares"])
def test_many_bad_rows_at_the_start_do_not_stop_a_partial_job(busy, model):
    got = busy.client.infer(["raise"] * 40 + [1] * 100, model, partial=True, timeout=60)
    assert (len(got.errors), len(got.outputs)) == (40, 100)


@pytest.mark.parametrize("partial", [False, True])
def test_a_job_whose_rows_all_fail_stops_early(busy, partial):
    log = busy.log()
    with pytest.raises(PredictorError, match="cannot read a secret row"):
        busy.client.infer(["raise"] * 4000, "probe", log.params, partial=partial, timeout=60)
    assert len(log.calls()) < 1000
    until(lambda: not busy.keys("batchwell:payload:", "batchwell:backlog:"))


@pytest.mark.parametrize("model", ["probe", "prepares"])
@pytest.mark.parametrize(
    ("bad", "cause"), [("segfault", "signal 11"), ("oom-kill", "signal 9"), ("hang", "timeout_s")]
)
def test_a_row_that_kills_or_hangs_the_process_fails_alone(busy, model, bad, cause):
    def restarts():
        return busy.reports()[0].models[model].restarts

    before = restarts()
    job = busy.client.submit(list(range(300)), model, {"sleep": 0.001})
    sent = [["a", "b"], ["c", bad, "d"], ["e"]]
    first, guilty, last = (busy.client.submit(rows, model, {"sleep": 0.001}) for rows in sent)
    with pytest.raises(PredictorError, match=f"crashed on row 1: .*{cause}"):
        guilty.get(80)
    assert column(first.get(60) + last.get(60)) == ["a", "b", "e"]
    assert column(job.get(60)) == list(range(300))
    assert 2 <= until(lambda: busy.reports()[0].serves(model) and restarts() - before) <= 5


def test_a_partial_job_outlives_rows_that_crash(busy):
    bad = {3: "segfault", 70: "segfault", 71: "raise"}
    got = busy.client.infer(with_bad(130, bad), "probe", partial=True, timeout=80)
    assert list(got.errors) == [3, 70, 71]
    assert column(got.outputs) == [row for row in range(130) if row not in bad]


def test_attempts_are_bounded_when_every_row_crashes(busy):
    with pytest.raises(PredictorError, match="So have 8 rows"):
        busy.client.infer(["segfault"] * 60, "probe", partial=True, timeout=80)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_predictor_stopped_from_outside_costs_no_row(busy, number):
    os.kill(busy.client.infer([1], "probe", timeout=60)[0]["pid"], number)
    assert column(busy.client.infer(list(range(100)), "probe", timeout=60)) == list(range(100))


def test_a_model_that_is_slow_to_load_recovers_and_is_not_ready_meanwhile(site):
    site.configure('[models.slow]\npredictor = "predictors:SlowToLoad"')
    worker = site.worker()
    site.write("slow", "")
    psutil.Process(worker.pid).children()[0].kill()
    until(lambda: not site.report(worker).serves("slow"))
    job = site.client.submit([1])
    assert "gpu0 is loading" in site.run("batchwell", "ready", "gpu0").stderr
    site.write("loaded", "")
    assert column(job.get(60)) == [1]


def test_a_worker_whose_model_will_not_load_again_exits_and_gives_its_work_back(site):
    site.configure('[models.slow]\npredictor = "predictors:SlowToLoad"')
    worker, gate = site.worker(), site.gate()
    job = site.client.submit([1], params=gate.params)
    gate.await_arrival()
    site.write("unloadable", "")
    psutil.Process(worker.pid).children()[0].kill()
    assert worker.wait(80) == 1
    assert re.search(r"CRITICAL/\S+ Model 'slow' failed to load", worker.log())
    (site.folder / "unloadable").unlink()
    gate.open()
    site.worker("gpu1")
    assert column(job.get(60)) == [1]


def test_a_device_side_assert_replaces_the_process(site):
    site.configure(CARD)
    site.worker()
    pid = site.client.infer([1], timeout=60)[0]["pid"]
    with pytest.raises(PredictorError, match=r"row 1: .*device-side assert"):
        site.client.infer([0, "assert", 2], timeout=60)
    assert is_gone(pid)
    assert column(site.client.infer([1, 2], timeout=60)) == [1, 2]


def test_running_out_of_memory_halves_the_budget_for_good(site):
    site.configure(CARD)
    worker = site.worker()

    def sizes(rows, **options):
        log = site.log()
        site.client.infer(rows, params=log.params, timeout=60, **options)
        return list(map(len, log.calls()))

    assert sizes([1, 2, 3, "huge"], partial=True) == [4, 2, 2, 1, 1]
    assert sizes([1] * 16) == [16, 8, 4, 4, 8, 4, 4], "one huge row is no reason to shrink"
    assert sizes([1] * 16) == [4] * 4
    psutil.Process(worker.pid).children()[0].kill()
    until(lambda: site.report(worker).models["card"].restarts)
    assert sizes([1] * 16) == [4] * 4
