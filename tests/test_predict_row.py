"""Predictors with `predict_row`, whose rows finish alone; and the limit on rows a second."""

import asyncio
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import row_predictors
from harness import ROOT, column, new_site, until

from batchwell import (
    CancelledError,
    DeadlineError,
    InputError,
    ModelLoadError,
    Predictor,
    PredictorError,
)
from batchwell.store.rates import Rates
from batchwell.testing import InProcess

CONFIG = """
default_model = "rows"
[models.rows]
predictor = "row_predictors:Rows"
max_batch_rows = 8
chunk_rows = 2
[models.impatient]
predictor = "row_predictors:Rows"
max_batch_rows = 4
timeout_s = 1
[models.stamps]
predictor = "row_predictors:Stamps"
[models.doubles]
predictor = "row_predictors:Doubles"
"""
LIMITED = """
[models.rows]
predictor = "row_predictors:Rows"
max_rows_per_s = {rows}
[models.probe]
predictor = "predictors:Probe"
max_rows_per_s = {probe}
"""


def configured(site, config):
    shutil.copy(ROOT / "tests/row_predictors.py", site.folder)
    site.configure(config)
    return site


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("rows")) as site:
        site.process = configured(site, CONFIG).worker()
        yield site


def events(log, kind):
    return [row for event, row in log.rows() if event == kind]


def gated(site, count, kind="gate"):
    gates = [site.gate() for _ in range(count)]
    return gates, [[kind, gate.params["gate"]] for gate in gates]


def served(site, model="rows"):
    return site.report(site.process).models[model]


def test_slow_rows_hold_up_neither_their_chunks_successors_nor_the_order(up):
    log, (gates, slow) = up.log(), gated(up, 7)
    rows = [row for each in slow for row in (each, "quick")] + list(range(60))
    job = up.client.submit(rows, params=log.params)
    until(lambda: len(events(log, "began")) == len(rows))  # All through the one free slot.
    for gate in gates:
        gate.open()
    outputs = job.get(60)
    assert column(outputs) == rows
    assert max(column(outputs, "beside")) == 8


def test_a_file_job_fills_the_slots_from_its_first_rows_on(up):
    log, (gates, slow) = up.log(), gated(up, 1)
    rows = [slow[0], *([str(n), "x"] for n in range(80))]
    up.write("in.jsonl", "".join(json.dumps({"text": row}) + "\n" for row in rows))
    ends = up.folder / "in.jsonl", up.folder / "out.jsonl"
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(up.client.run, *ends, column="text", params=log.params)
        try:
            until(lambda: len(events(log, "began")) == len(rows))
        finally:
            gates[0].open()
        assert job.result().committed == len(rows)
    assert [json.loads(line)["output_row"] for line in ends[1].open()] == rows


def test_a_request_takes_the_next_free_slot(up):
    log, (gates, rows) = up.log(), gated(up, 14)
    job = up.client.submit(rows, params=log.params)
    until(lambda: len(events(log, "began")) == 8)
    request = up.client.submit(["live"], params=log.params)
    until(lambda: served(up).usage.held_rows["interactive"])
    gates[rows.index(events(log, "began")[0])].open()
    assert column(request.get(60)) == ["live"]
    assert events(log, "began")[8] == "live"
    job.cancel()


def test_a_cancel_and_a_deadline_stop_rows_in_flight(up):
    log = up.log()
    job = up.client.submit(["hang"] * 20, params=log.params)
    until(lambda: len(events(log, "began")) == 8)
    job.cancel()
    with pytest.raises(CancelledError):
        job.get(60)
    until(lambda: not up.redis.exists("batchwell:leases"))
    until(lambda: sorted(events(log, "stopped")) == sorted(events(log, "began")))
    log = up.log()
    with pytest.raises(DeadlineError):
        up.client.submit(["hang"], params=log.params, expires=2).get(60)
    until(lambda: "hang" in events(log, "stopped"))
    assert column(up.client.infer(["alone"]), "beside") == [1]


def test_a_row_that_raises_fails_alone_and_no_other_runs_twice(up):
    log, rows = up.log(), ["a", "raise", "refuse", "b", "cancel itself", "c", "exit"]
    found = up.client.infer(rows, params=log.params, partial=True, timeout=60)
    assert column(found.outputs) == ["a", "b", "c"]
    kinds = {row: type(error) for row, error in found.errors.items()}
    assert kinds == {1: PredictorError, 2: InputError, 4: PredictorError, 6: PredictorError}
    assert "in _obey" in found.errors[1].traceback
    assert sorted(events(log, "began")) == sorted(rows)
    with pytest.raises(PredictorError, match="on row 1: ValueError: no such row"):
        up.client.infer(["hang", "raise"], params=log.params, timeout=60)
    until(lambda: "hang" in events(log, "stopped"))


def test_a_row_that_hangs_among_others_is_stopped_in_its_process(up):
    before, rows = served(up, "impatient").restarts, ["hang", *range(120)]
    found = up.client.infer(rows, "impatient", {"sleep": 0.05}, partial=True, timeout=60)
    assert column(found.outputs) == rows[1:]
    assert "no answer within its timeout_s of 1" in str(found.errors[0])
    assert served(up, "impatient").restarts == before


def test_a_row_that_kills_the_process_takes_the_blame(up):
    found = up.client.infer(["older", "segfault", "newer"], "impatient", partial=True, timeout=80)
    assert column(found.outputs) == ["older", "newer"]
    assert "crashed on row 1" in str(found.errors[1])


def test_in_predict_a_row_that_calls_exit_takes_the_blame(up):
    found = up.client.infer(["a", "exit", "b"], "stamps", partial=True, timeout=80)
    assert (list(found.rows), list(found.errors)) == ([0, 2], [1])


def test_an_innocent_row_in_flight_is_not_blamed_for_a_blocked_loop(up):
    (gate,), (slow,) = gated(up, 1)
    before = served(up, "impatient").restarts
    job = up.client.submit([slow, "block"], "impatient", partial=True)
    until(lambda: served(up, "impatient").restarts > before)
    gate.open()
    found = job.get(80)
    assert (column(found.outputs), list(found.errors)) == ([slow], [1])


def test_after_a_kill_the_rows_run_side_by_side_again(up):
    pid = up.client.infer(["who"])[0]["pid"]
    log, (gates, rows) = up.log(), gated(up, 6)
    job = up.client.submit(rows, params=log.params)
    until(lambda: len(events(log, "began")) == 6)
    os.kill(pid, signal.SIGKILL)
    until(lambda: len(events(log, "began")) == 12)
    for gate in gates:
        gate.open()
    assert column(job.get(60)) == rows


def test_a_row_that_waits_says_why_and_is_no_hang(up):
    (gate,), rows = gated(up, 1, "away")
    job = up.client.submit(rows, "impatient")
    until(lambda: served(up, "impatient").waiting)
    assert "waits. The server is away." in " ".join(up.run("batchwell", "status").stdout.split())
    gate.open()
    assert column(job.get(60)) == rows
    until(lambda: not served(up, "impatient").waiting)


def test_prepared_columns_come_as_dicts_and_arrays_go_back_as_one(up):
    batch, expected = {"x": np.arange(300)}, np.arange(0, 600, 2).repeat(3).reshape(-1, 3)
    np.testing.assert_array_equal(up.client.infer(batch, "doubles"), expected, strict=True)
    np.testing.assert_array_equal(InProcess(row_predictors.Doubles).infer(batch), expected)
    assert up.client.infer([]) == []
    assert [(at, out["row"]) for at, out in up.client.stream(["a", "b"])] == [(0, "a"), (1, "b")]


def test_a_job_keeps_its_version_through_a_reload(up):
    log, (gates, rows) = up.log(), gated(up, 30)
    job = up.client.submit(rows, params=log.params)
    until(lambda: len(events(log, "began")) == 8)
    with (up.folder / "row_predictors.py").open("a") as file:
        print("# Changed.", file=file)
    up.run("batchwell", "reload", "rows").check_returncode()
    new = up.client.infer(["who"], timeout=60)[0]["pid"]
    for gate in gates:
        gate.open()
    (old,) = set(column(job.get(60), "pid"))
    assert old != new


def test_workers_share_a_limit_on_rows_a_second(site):
    model = '[models.{0}]\npredictor = "row_predictors:{0}"\nmax_rows_per_s = 20\nchunk_rows = 5\n'
    models = model.format("Rows") + model.format("Stamps")
    workers = configured(site, models).workers("gpu0", "gpu1")
    jobs = [site.client.submit(list(range(60)), name) for name in ("Rows", "Stamps")]
    for job in jobs:
        # Only a lower bound, which a slow machine cannot break: it may delay the first rows.
        assert job.get(60) and job.timings().total_s > (60 - 20) / 20
    assert all(site.report(worker).models["Rows"].rows for worker in workers)


def test_under_a_limit_requests_go_first_and_cancelled_rows_never_begin(site):
    configured(site, LIMITED.format(rows=20, probe=0.5)).worker()
    log = site.log()
    job = site.client.submit(list(range(5000)), "rows", log.params)
    until(log.rows)
    assert column(site.client.infer(["live"], "rows", timeout=60)) == ["live"]
    job.cancel()

    log = site.log()
    job = site.client.submit([0, 1, 2], "probe", log.params)
    until(log.rows)
    job.cancel()
    until(lambda: not site.redis.exists("batchwell:leases"))
    begun = log.rows()
    site.client.infer(["after"], "probe", log.params, timeout=60)
    assert log.rows() == [*begun, "after"]


def test_a_higher_limit_holds_at_once(site):
    rates = Rates(site.redis)
    assert rates.reserve("it", 2, 0.001) == 0
    assert 1900 < rates.reserve("it", 1, 0.001) <= 2000
    assert rates.reserve("it", 1, 100) <= 0.03


def test_a_stopping_worker_gives_back_rows_that_wait_for_a_server_or_the_limit(site):
    worker = configured(site, LIMITED.format(rows=1000, probe=0.001)).worker()
    log, ((gate,), rows) = site.log(), gated(site, 1, "away")
    away, limited = (
        site.client.submit(rows, "rows"),
        site.client.submit([0, 1], "probe", log.params),
    )
    until(lambda: log.rows() and site.report(worker).models["rows"].waiting)
    worker.terminate()
    assert worker.wait(60) == 0
    gate.open()
    configured(site, LIMITED.format(rows=1000, probe=1000)).worker()
    assert (column(away.get(60)), column(limited.get(60))) == (rows, [0, 1])


def test_in_process_it_runs_inside_another_loop_and_raises_the_rows_own_error():
    async def as_in_a_notebook():
        model = InProcess(row_predictors.Rows, max_batch_rows=3)
        assert max(column(model.infer(list(range(7)), {"sleep": 0.01}), "beside")) == 3
        with pytest.raises(ValueError, match="no such row"):
            model.infer(["hang", "raise"])
        assert column(model.infer(["after"]), "beside") == [1]

    asyncio.run(as_in_a_notebook())


def test_a_class_needs_predict_or_an_async_predict_row():
    class Blocking(Predictor):
        def predict_row(self, row):
            return row

    class WithHelper(Blocking):
        def predict(self, batch):
            return list(map(self.predict_row, batch))

    assert InProcess(WithHelper).infer([1, 2]) == [1, 2]
    with pytest.raises(ModelLoadError, match="with `async def`"):
        InProcess(Blocking)
    with pytest.raises(ModelLoadError, match="needs a method predict, or"):
        InProcess(type("Empty", (Predictor,), {}))
