"""Work that is withdrawn, by a cancel or by its deadline."""

import time

import pytest
from harness import column, new_site, until

from batchwell import CancelledError, DeadlineError, UnknownIdError

STOCK_APP = "import os, celery; celery.Celery(broker=os.environ['BATCHWELL_REDIS_URL'])"
WAYS = {
    "job": lambda site, id: site.client.job(id).cancel(),
    "command": lambda site, id: site.run("batchwell", "cancel", id).check_returncode(),
    "revoke": lambda site, id: site.python(
        f"from tasks import infer; infer.AsyncResult({id!r}).revoke()"
    ),
}
WAYS_THAT_NEED_A_WORKER = {
    "stock revoke": lambda site, id: site.python(f"{STOCK_APP}.control.revoke({id!r})"),
    "stock terminate": lambda site, id: site.python(f"{STOCK_APP}.control.terminate({id!r})"),
}


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("cancel")) as site:
        site.worker()
        yield site


def require_cancelled(site, job):
    with pytest.raises(CancelledError):
        job.get(60)
    assert job.progress().state == "cancelled"
    until(lambda: not site.keys("batchwell:payload:", "batchwell:backlog:"))


@pytest.mark.parametrize("way", WAYS | WAYS_THAT_NEED_A_WORKER)
@pytest.mark.parametrize("rows", [[bytes(100_000).hex()], list(range(800))], ids=["request", "job"])
def test_a_cancel_stops_running_work(up, way, rows):
    log, gate = up.log(), up.gate()
    job = up.client.submit(rows, params=log.params | gate.params)
    gate.await_arrival()
    (WAYS | WAYS_THAT_NEED_A_WORKER)[way](up, job.id)
    require_cancelled(up, job)
    until(lambda: not up.redis.exists("batchwell:leases"))
    gate.open()
    assert column(up.client.infer(list(range(20)), timeout=60)) == list(range(20))
    assert len(log.calls()) == 1
    require_cancelled(up, job)


@pytest.mark.parametrize("way", WAYS)
def test_a_cancel_needs_no_worker(site, way):
    log = site.log()
    job = site.client.submit(["x" * 1000] * 100, params=log.params)
    WAYS[way](site, job.id)
    require_cancelled(site, job)
    site.worker()
    site.client.infer([1] * 20, timeout=60)
    assert log.calls() == []


def test_a_revoke_of_one_chunk_cancels_its_job(up):
    gate = up.gate()
    job = up.client.submit(list(range(800)), params=gate.params)
    gate.await_arrival()
    up.python("""
        from tasks import app
        (active,) = app.control.inspect(timeout=60, limit=1).active().values()
        app.control.terminate(active[0]["id"])
    """)
    require_cancelled(up, job)
    gate.open()


def test_a_cancel_reaches_the_end_of_a_users_chain(up):
    gate = up.gate()
    script = f"""
        from batchwell import CancelledError
        from tasks import infer
        for rows in 1, 80:
            last = (infer.s([1] * rows, params={gate.params}) | infer.s()).delay()
            last.parent.revoke()
            print(repr(infer.AsyncResult(last.id).get(60, propagate=False)).split("(")[0])
    """
    assert up.python(script).split() == ["CancelledError"] * 2
    gate.open()


def test_finished_work_stays_finished_and_an_unknown_id_is_named(up):
    job = up.client.submit([1])
    job.get(60)
    assert (job.cancel(), column(job.get(60))) == (False, [1])
    assert "has ended already: it is done" in up.run("batchwell", "cancel", job.id).stderr
    assert "No batch was sent under the id 'typo'" in up.run("batchwell", "cancel", "typo").stderr
    job.forget()
    with pytest.raises(UnknownIdError):
        up.client.job(job.id)


@pytest.mark.parametrize("rows", [1, 80])
def test_expired_work_never_reaches_the_model(up, rows):
    log, gate = up.log(), up.gate()
    holder = up.client.submit(["hold"], params=gate.params)
    gate.await_arrival()
    job = up.client.submit([1] * rows, params=log.params, expires=0.2)
    time.sleep(0.25)
    gate.open()
    holder.get(60)
    with pytest.raises(DeadlineError):
        job.get(60)
    require_cancelled(up, job)
    assert log.calls() == []


def test_a_deadline_passes_with_no_worker_up(site):
    job = site.client.submit([bytes(100_000)], expires=0.5)
    with pytest.raises(DeadlineError):
        job.get(60)
    require_cancelled(site, job)


@pytest.mark.parametrize("rows", [1, 80])
def test_a_countdown_holds_up_no_other_work(up, rows):
    script = f"""
        import time
        from tasks import infer
        later = infer.apply_async(([1] * {rows},), countdown=3600)
        sent, soon = time.monotonic(), infer.apply_async(([1] * {rows},), countdown=1)
        print(len(soon.get(60)), time.monotonic() - sent >= 1, later.progress().done)
        later.revoke()
    """
    assert up.python(script) == f"{rows} True 0"
    until(lambda: not up.redis.exists("batchwell:leases"))
