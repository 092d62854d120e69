import time
from collections import Counter

import pytest
from harness import PROBE, column, until

from batchwell import InputError, ResultTimeoutError, UnknownModelError
from tasks import infer


@pytest.mark.parametrize("queue", ["gpu0", "gpu1"])
@pytest.mark.parametrize("rows", [1, 100])
def test_a_queue_pins_requests_and_jobs(shared, queue, rows):
    result = infer.apply_async((list(range(rows)),), {"model": "probe"}, queue=queue)
    assert set(column(result.get(timeout=60), "tag")) == {queue}


def test_a_model_is_sent_only_where_it_is_served(shared):
    for _ in range(10):
        assert shared.client.infer([1], "second", timeout=60).tolist() == [2]
    with pytest.raises(InputError, match="'gpu0' does not serve model 'second'"):
        shared.client.infer([1], "second", queue="gpu0")


@pytest.mark.parametrize(("busy", "free"), [("gpu0", "gpu1"), ("gpu1", "gpu0")])
def test_requests_avoid_the_queue_with_the_longer_wait(site, busy, free):
    worker, _ = site.workers(busy, free)
    gate = site.gate()
    held = [site.client.submit([1] * 8, params=gate.params, queue=busy) for _ in range(40)]
    until(lambda: site.report(worker).wait_s > 3)
    time.sleep(0.06)
    assert {site.client.infer([1], timeout=20)[0]["tag"] for _ in range(10)} == {free}
    gate.open()
    assert {job.get(60)[0]["tag"] for job in held} == {busy}


def test_a_job_is_spread_in_proportion_to_speed(site):
    fast = site.start_worker("gpu0", PROBE_ROW_S="0.01")
    site.worker("gpu1", PROBE_ROW_S="0.04")
    site.await_ready(fast)
    got = site.client.infer(list(range(480)), timeout=60)
    assert column(got) == list(range(480))
    shares = Counter(column(got, "tag"))
    assert shares["gpu0"] > 2 * shares["gpu1"] > 0


def test_work_sent_before_any_worker_is_done_once_one_starts(site):
    request, job = site.client.submit([1]), site.client.submit(list(range(50)), "probe")
    pinned, unknown = site.client.submit([2], queue="gpu1"), site.client.submit([3], "nope")
    with pytest.raises(ResultTimeoutError, match=r"No live worker serves model 'probe'.*-Q gpu0"):
        job.get(0.1)
    site.worker("gpu0")
    assert column(request.get(60)) == [1]
    assert column(job.get(60)) == list(range(50))
    assert max(column(job.get(), "size")) < 50
    with pytest.raises(UnknownModelError):
        unknown.get(60)
    with pytest.raises(ResultTimeoutError, match=r"No live worker serves .* on queue 'gpu1'"):
        pinned.get(0.1)
    site.worker("gpu1")
    assert column(pinned.get(60), "tag") == ["gpu1"]


def test_work_waits_for_the_one_worker_that_serves_its_model(site):
    site.configure(f'{PROBE}queues = ["gpu1"]\n[models.echo]\npredictor = "predictors:Echo"')
    site.worker("gpu0")
    request, job = site.client.submit([1], "probe"), site.client.submit([2] * 20, "probe")
    with pytest.raises(ResultTimeoutError, match="No live worker serves model 'probe'"):
        request.get(0.1)
    with pytest.raises(UnknownModelError, match="set default_model"):
        site.client.infer([1])
    site.worker("gpu1")
    assert column(request.get(60) + job.get(60)) == [1] + [2] * 20
