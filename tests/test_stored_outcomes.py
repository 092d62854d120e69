"""Today's callers read the results, records and reports that the release left in Redis."""

import json

import numpy as np
import pytest
from harness import PATIENCE_S, new_site
from stored_work import NEGATIVE, TOO_LARGE, errors_of, failed, load, revive_workers

from batchwell import (
    BatchwellError,
    CancelledError,
    Client,
    InputError,
    PredictorError,
    Progress,
    UnknownModelError,
)


@pytest.fixture(scope="module")
def without_workers(tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("outcomes")) as site:
        yield site


@pytest.fixture
def site(without_workers):
    without_workers.redis.flushdb()
    return without_workers


def stored_job(site, name):
    return site.client.job(load(site, name))


def test_a_result_is_read_with_its_timings(site):
    job = stored_job(site, "result")
    assert (job.get(PATIENCE_S), job.progress()) == ([2, 4, 6], Progress(3, 3, "done"))
    timings = job.timings()
    assert (timings.workers, timings.devices, timings.pieces) == (["gpu0@host"], ["cpu"], 1)
    assert 0 < timings.model_s < timings.total_s < timings.arrived


@pytest.mark.parametrize(
    ("name", "batch"),
    [
        ("result-by-reference", np.resize(np.arange(7, dtype=np.float32), (4, 5000))),
        ("job-result", np.arange(20, dtype=np.float32)),
    ],
)
def test_a_result_by_reference_is_read_and_freed(site, name, batch):
    job = stored_job(site, name)
    np.testing.assert_array_equal(job.get(PATIENCE_S), batch * 2, strict=True)
    assert site.keys("batchwell:payload:")
    job.forget()
    assert site.keys() == []


def test_a_partial_result_has_its_errors(site):
    result = stored_job(site, "result-partial").get(PATIENCE_S)
    assert (result.outputs, result.rows.tolist(), result.truncated) == ([2, 198], [0, 2], [2])
    assert errors_of(result) == {
        1: (PredictorError, failed(1, NEGATIVE)),
        3: (InputError, failed(3, TOO_LARGE)),
    }


def test_a_jobs_partial_result_has_its_errors_whole_and_in_chunks(site):
    job = stored_job(site, "job-result-partial")
    errors = {
        3: (PredictorError, failed(3, NEGATIVE)),
        12: (InputError, failed(12, TOO_LARGE)),
        35: (PredictorError, failed(35, NEGATIVE)),
    }
    result, good = job.get(PATIENCE_S), [row for row in range(40) if row not in errors]
    assert (errors_of(result), result.rows.tolist(), result.truncated) == (errors, good, [9])
    assert result.outputs == [198 if row == 9 else 2 * row for row in good]
    by_chunk = {first: errors_of(chunk) for first, chunk in job.chunks(PATIENCE_S)}
    assert by_chunk == {0: {3: errors[3]}, 8: {4: errors[12]}, 16: {}, 24: {}, 32: {3: errors[35]}}


@pytest.mark.parametrize("has_result", [True, False], ids=["from its result", "from its record"])
@pytest.mark.parametrize(
    ("name", "kind", "message", "state"),
    [
        ("result-raised", PredictorError, failed(1, NEGATIVE), "failed"),
        ("result-refused", InputError, failed(2, TOO_LARGE), "failed"),
        ("job-failed", PredictorError, failed(17, NEGATIVE), "failed"),
        ("request-cancelled", CancelledError, "{id} was cancelled.", "cancelled"),
        ("job-cancelled", CancelledError, "{id} was cancelled.", "cancelled"),
    ],
)
def test_a_stored_error_is_raised(site, name, kind, message, state, has_result):
    id = load(site, name)
    if not has_result:  # As when its worker died between the two writes.
        assert site.redis.delete(f"celery-task-meta-{id}")
    job = site.client.job(id)
    with pytest.raises(BatchwellError) as caught:
        job.get(PATIENCE_S if has_result else 0)
    assert (type(caught.value), str(caught.value)) == (kind, message.format(id=id))
    assert job.progress().state == state


def test_a_half_done_job_is_listed_and_cancelled(site):
    job = stored_job(site, "job-half-done")
    assert job.progress() == Progress(16, 40, "pending")
    assert [(r.id, r.model, r.done, r.total) for r in site.client.jobs()] == [
        (job.id, "doubles", 16, 40)
    ]
    assert job.cancel() and job.progress().state == "cancelled"
    assert site.keys("batchwell:payload:", "batchwell:backlog:") == []


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("file-queued", {"state": "queued", "done": 0, "total": None}),
        ("file-cancelled", {"state": "cancelled"}),
        ("file-interrupted", {"state": "interrupted", "model": "doubles", "total": 12}),
        ("file-done", {"state": "done", "done": 40, "committed": 40, "failed": 3, "truncated": 1}),
    ],
)
def test_a_file_jobs_report_is_listed(site, name, fields):
    id = load(site, name)
    (report,) = site.client.jobs()
    assert {field: getattr(report, field) for field in fields} == fields
    assert (report.id, report.input, report.error) == (id, str(site.folder / "in.jsonl"), None)


def test_a_failed_file_job_says_why(site):
    id = load(site, "file-failed")
    (report,) = site.client.jobs()
    assert report.state == "failed" and not site.client.cancel(id)
    assert report.error == (
        "1 of 3 rows have failed, and --max-errors is 0. They are listed in "
        f"{site.folder}/out.jsonl.errors.jsonl. Row 1: Model 'doubles' failed: {TOO_LARGE}"
    )


def test_cancelling_an_interrupted_file_job_frees_its_sections(site):
    id = load(site, "file-interrupted")
    assert site.keys() and site.client.cancel(id)
    assert [report.state for report in site.client.jobs()] == ["cancelled"]
    assert site.keys() == []


def test_status_shows_stored_workers_and_counts_a_stored_backlog(site):
    revive_workers(site)
    load(site, "job")
    status = json.loads(site.run("batchwell", "status", "--json").stdout)
    assert status["queues"] == {"cpu": 0, "gpu0": 0, "batchwell.bulk.doubles": 3}
    cpu, gpu = status["workers"]
    assert (gpu["name"], gpu["state"], gpu["device"]) == ("gpu0@host", "ready", "cuda:0")
    doubles = gpu["models"]["doubles"]
    assert (doubles["rows"], doubles["requests"], doubles["choice"]["precision"]) == (3, 1, "fp16")
    assert gpu["models"]["twice"]["steps"] == ["doubles"]
    assert cpu["models"]["pieces"]["split"]["piece_rows"] == 2


def test_a_caller_routes_by_live_reports_and_ignores_old_ones(site):
    load(site, "workers")
    with Client(site.url) as client:
        client.submit([1])
    assert site.redis.llen("batchwell.inbox") == 1
    revive_workers(site)
    with Client(site.url) as client:
        for rows, model in ((8, None), (9, None), (2, "pieces"), (3, "pieces"), (1, "twice")):
            client.submit([1] * rows, model)
        with pytest.raises(UnknownModelError, match="Did you mean 'doubles'"):
            client.submit([1], "double")
    queues = ["gpu0", "batchwell.bulk.doubles", "cpu", "batchwell.pieces.pieces"]
    assert list(map(site.redis.llen, [*queues, "batchwell.requests.twice"])) == [1] * 5
