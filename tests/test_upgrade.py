"""In a rolling upgrade, the release's callers meet today's workers, and the other way round."""

import json
import sys
from contextlib import suppress

import pytest
from harness import ROOT, new_site, until
from release import caller_on, extract, raised, start_workers
from stored_work import NEGATIVE, TOO_LARGE, failed, install

from batchwell import BatchwellError

CONFIG = """
read_roots = ["."]
write_roots = ["."]
[models.doubles]
predictor = "doubles:Doubles"
chunk_rows = 8
"""
JOB = list(range(20))


@pytest.fixture(scope="module", params=["old caller, new worker", "new caller, old worker"])
def site(request, tmp_path_factory):
    release = extract(tmp_path_factory.getbasetemp())
    callers, workers = (release, ROOT) if request.param.startswith("old") else (ROOT, release)
    with new_site(tmp_path_factory.mktemp("upgrade")) as site:
        install(site)
        site.configure(CONFIG)
        with caller_on(site, callers) as site.caller:
            start_workers(site, gpu0=workers)
            site.callers_source = callers
            yield site


@pytest.fixture
def caller(site):
    return site.caller


def test_a_request_is_answered(caller):
    assert caller.infer([1, 2, 3], "doubles", {"plus": 1}) == [3, 5, 7]
    assert caller.infer([4], queue="gpu0") == [8]


def test_celerys_own_calls_are_answered(caller):
    got = caller.delay(batch=[1, 2], model="doubles", params={"plus": 1}, partial=True)
    assert got == {"outputs": [3, 5], "rows": [0, 1], "errors": {}, "truncated": []}
    assert caller.delay(batch=[1, -1]) == raised("PredictorError", failed(1, NEGATIVE))
    assert caller.chain(JOB) == [4 * n for n in JOB]


@pytest.mark.parametrize("shape", [(2, 3), (4, 100_000), (20, 5000)])
def test_arrays_travel_inline_and_by_reference(caller, shape):
    assert caller.infer_array(shape) == {"dtype": "float32", "is_doubled": True}


def test_a_job_is_answered_whole_and_in_chunks(caller):
    id, doubled = caller.submit(JOB), [2 * n for n in JOB]
    assert caller.chunks(id) == [[0, doubled[:8]], [8, doubled[8:16]], [16, doubled[16:]]]
    assert caller.get(id) == doubled
    assert caller.progress(id) == {"done": 20, "total": 20, "state": "done"}


@pytest.mark.parametrize("before", [1, 17], ids=["request", "job"])
def test_an_error_keeps_its_class_and_names_its_row(caller, before):
    assert caller.infer([1] * before + [-1]) == raised("PredictorError", failed(before, NEGATIVE))
    assert caller.infer([1] * before + [1000]) == raised("InputError", failed(before, TOO_LARGE))


def test_an_unknown_parameter_is_refused(caller):
    message = (
        "Model 'doubles' has no parameter 'plu'. Did you mean 'plus'? Choose from: gate, plus."
    )
    assert caller.infer([1], params={"plu": 1}) == raised("InputError", message)


@pytest.mark.parametrize("before", [1, 17], ids=["request", "job"])
def test_a_partial_result_places_its_errors(caller, before):
    assert caller.infer([1] * before + [-1, 99, 1000], partial=True) == {
        "outputs": [2] * before + [198],
        "rows": [*range(before), before + 1],
        "errors": {
            str(before): raised("PredictorError", failed(before, NEGATIVE)),
            str(before + 2): raised("InputError", failed(before + 2, TOO_LARGE)),
        },
        "truncated": [before + 1],
    }


def test_calls_that_share_a_message_keep_their_own_errors_and_rows(site, caller):
    gate, before = site.gate(), set(site.keys("batchwell:record:"))
    gate.open()
    assert caller.infer([0, 0], params=gate.params) == [0, 0]  # Calls share only after one answer.
    gate.close()
    batches = [[n, -1 if n % 3 == 1 else n] for n in range(60)]
    answer = caller.begin("infer_at_once", batches, gate.params)

    def rows_by_message():
        records = set(site.keys("batchwell:record:")) - before
        rows = [json.loads(site.redis.hget(key, "order"))["rows"] for key in records]
        return sum(rows) == 120 and rows

    try:
        # Of four calls in a row, one that is not the first has a bad row.
        assert max(until(rows_by_message)) == 8
    finally:
        gate.open()
        got = answer()
    error = raised("PredictorError", failed(1, NEGATIVE))
    assert got == [error if last < 0 else [2 * first, 2 * last] for first, last in batches]


def test_a_stream_gives_its_pieces_and_then_any_error(caller):
    assert caller.stream([1, 2]) == [[0, 0], [1, 0], [1, 1]]
    error = raised("InputError", "a negative row has no pieces")
    assert caller.stream([2, -1]) == [[0, 0], [0, 1], error]


@pytest.mark.parametrize("rows", [1, 40], ids=["request", "job"])
def test_running_work_is_cancelled(site, caller, rows):
    gate, before = site.gate(), set(site.keys("batchwell:payload:"))
    id = caller.submit([1] * rows, params=gate.params)
    try:
        gate.await_arrival()
        assert caller.cancel(id) is True
    finally:
        gate.open()
    until(lambda: not site.redis.exists("batchwell:leases", "batchwell.inbox"))
    assert caller.get(id) == raised("CancelledError", f"{id} was cancelled.")
    assert caller.progress(id) == {"done": 0, "total": rows, "state": "cancelled"}
    until(lambda: set(site.keys("batchwell:payload:")) <= before)


@pytest.mark.parametrize("detach", [False, True], ids=["attached", "detached"])
def test_a_file_job_writes_its_outputs_and_errors(site, caller, detach):
    rows, output = [-1 if n == 11 else n for n in JOB], site.folder / f"{detach}.jsonl"
    site.write("in.jsonl", "".join(f'{{"n": {n}}}\n' for n in rows))
    id = caller.run("in.jsonl", output.name, column="n", detach=detach)["id"]
    until(lambda: caller.report(id)["state"] in ("done", "failed"))
    assert caller.report(id) == {"id": id, "state": "done", "done": 20, "failed": 1, "error": None}
    written = [json.loads(line) for line in output.read_text().splitlines()]
    assert [row["output"] for row in written] == [None if n < 0 else 2 * n for n in rows]
    error = json.loads(output.with_suffix(".jsonl.errors.jsonl").read_text())
    assert (error["row"], error["error"]) == (11, "PredictorError")
    assert error["cause"] == f"Model 'doubles' failed: {NEGATIVE}"


def test_the_releases_worker_does_not_run_a_job_without_its_prompt(site, caller):
    """Today's worker fills it, and this model fails a text. Either caller reads either report."""
    site.write("asked.jsonl", '{"n": 1}\n')
    input, output = site.folder / "asked.jsonl", site.folder / "answered.jsonl"
    with suppress(BatchwellError):  # It may fail while the caller still watches its start.
        site.client.run(input, output, prompt="Twice {n}?", max_errors="100%", detach=True)
    (id,) = (each.id for each in site.client.jobs() if each.output == str(output))
    until(lambda: caller.report(id)["state"] in ("done", "failed"))
    is_old_worker = site.callers_source == ROOT
    assert caller.report(id)["state"] == ("failed" if is_old_worker else "done")
    assert output.exists() != is_old_worker


def test_status_shows_the_other_releases_worker(site):
    command = [sys.executable, "-m", "client", "status", "--json"]
    done = site.run(*command, PYTHONPATH=str(site.callers_source))
    (worker,) = json.loads(done.stdout)["workers"]
    assert (worker["queue"], worker["state"], worker["device"]) == ("gpu0", "ready", "cpu")
    assert worker["models"]["doubles"]["revision"] == "doubles-1"
