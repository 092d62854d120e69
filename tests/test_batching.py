"""The scheduler's promises, as a caller sees them through a real worker."""

import time

import pytest
from harness import column, new_site, until

from batchwell import PredictorError


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("batching")) as site:
        site.configure(
            """
            [models.probe]
            predictor = "predictors:Probe"
            max_batch_rows = 16
            chunk_rows = 64
            [models.padded]
            predictor = "predictors:Padded"
            max_batch_tokens = 400
            """
        )
        site.worker()
        yield site


def while_held(site, model, send):
    """Send while the model is busy, so that all of it is waiting when the model comes free."""
    gate = site.gate()
    holder = site.client.submit(["hold"], model, gate.params)
    gate.await_arrival()
    jobs = send()
    until(lambda: not site.redis.llen("gpu0"))
    time.sleep(1)  # From the worker to its predictor, which nothing outside can see.
    gate.open()
    holder.get(60)
    return jobs


def test_waiting_requests_merge_unless_their_params_differ(site):
    def send():
        return [site.client.submit([row], "probe", {"label": row % 2}) for row in range(40)]

    got = [job.get(60)[0] for job in while_held(site, "probe", send)]
    assert [(out["row"], out["label"]) for out in got] == [(row, row % 2) for row in range(40)]
    assert set(column(got, "size")) == {16, 4}


def test_a_bad_row_fails_only_its_own_request(site):
    def send():
        return [site.client.submit([row], "probe") for row in ("a", "raise", "b")]

    first, bad, last = while_held(site, "probe", send)
    assert column(first.get(60) + last.get(60)) == ["a", "b"]
    with pytest.raises(PredictorError):
        bad.get(60)


def test_rows_are_grouped_by_length_within_the_budget(site):
    rows = ["x" * 100, "y"] * 10
    got = site.client.infer(rows, "padded", timeout=60)
    assert column(got) == [row.upper() for row in rows]
    assert max(column(got[0::2], "size")) == 4
    assert not set(column(got[0::2], "call")) & set(column(got[1::2], "call"))


def test_the_model_runs_while_other_rows_are_prepared(site):
    gate = site.gate()
    slow = site.client.submit([gate.params["gate"]], "padded")
    gate.await_arrival()
    assert column(site.client.infer(["quick"], "padded", timeout=60)) == ["QUICK"]
    gate.open()
    assert len(slow.get(60)) == 1


def test_a_request_overtakes_a_job_at_the_next_micro_batch(site):
    gate = site.gate()
    job = site.client.submit(list(range(640)), "probe", gate.params)
    gate.await_arrival()
    request = site.client.submit(["urgent"], "probe")
    time.sleep(1)
    assert site.depth("batchwell.bulk.probe") == 8, "a worker holds two chunks and no more"
    gate.open()
    assert request.get(60)[0]["call"] == min(column(job.get(60), "call")) + 1
