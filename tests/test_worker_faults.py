"""Workers and senders that die or freeze, at any moment and at the worst ones."""

import signal
import time
from collections import Counter

import psutil
import pytest
from harness import PROBE, QUICK_LEASES, column, is_gone, until

from batchwell import LostError

ROWS = list(range(80))

# A worker, or a sender, that is killed as it reaches the function named by DIE_AT.
DOOMED = """
    import os, pkgutil, signal
    from tasks import app, infer

    if target := os.environ.get("DIE_AT"):
        owner, _, name = target.rpartition(".")
        def die(*args, **kwargs):
            os.kill(os.getpid(), signal.SIGKILL)
        setattr(pkgutil.resolve_name(owner), name, die)
"""


@pytest.fixture
def quick(site):
    site.configure(QUICK_LEASES)
    site.write("doomed.py", DOOMED)
    return site


def test_by_default_others_finish_a_killed_workers_job_within_30_s(site):
    doomed, gate = site.worker("gpu0"), site.gate()
    (predictor,) = psutil.Process(doomed.pid).children()
    job = site.client.submit(ROWS, params=gate.params)
    gate.await_arrival()
    site.worker("gpu1")
    doomed.kill()
    until(lambda: is_gone(predictor.pid))
    gate.open()
    assert column(job.get(30)) == ROWS


def test_unpinned_requests_leave_a_dead_workers_queue_and_pinned_ones_wait(quick):
    doomed, gate = quick.worker("gpu0"), quick.gate()
    jobs = [quick.client.submit([row], params=gate.params) for row in range(200)]
    pinned = quick.client.submit(["pinned"], queue="gpu0")
    until(lambda: quick.depth("gpu0") == 201 - 128)
    doomed.kill()
    gate.open()
    quick.worker("gpu1")
    assert [column(job.get(60)) for job in jobs] == [[row] for row in range(200)]
    assert (pinned.progress().state, quick.depth("gpu0")) == ("pending", 1)
    quick.worker("gpu0")
    assert column(pinned.get(60), "tag") == ["gpu0"]


def test_a_micro_batch_that_outlasts_the_lease_runs_once(quick):
    quick.workers("gpu0", "gpu1")
    log, gate = quick.log(), quick.gate()
    jobs = [quick.client.submit(r, params=log.params | gate.params) for r in (["one"], ROWS[:16])]
    gate.await_arrival()
    time.sleep(8)  # Four leases.
    gate.open()
    assert [len(job.get(60)) for job in jobs] == [1, 16]
    assert set(Counter(log.rows()).values()) == {1}


@pytest.mark.parametrize("rows", [["one"], ROWS[:16]])
def test_a_frozen_worker_that_wakes_changes_nothing(quick, rows):
    frozen, gate = quick.worker("gpu0"), quick.gate()
    job = quick.client.submit(rows, params=gate.params | {"sleep": 3})
    gate.await_arrival()
    until(lambda: quick.redis.zcard("batchwell:leases") == min(len(rows), 2))
    held = set(quick.redis.hkeys("batchwell:leased"))
    frozen.send_signal(signal.SIGSTOP)
    gate.open()
    second = quick.worker("gpu1")

    # Its writes and acks come while another holds the work, and that other then dies.
    until(lambda: len(set(quick.redis.hkeys("batchwell:leased")) - held) == len(held))
    second.send_signal(signal.SIGSTOP)
    frozen.terminate()
    frozen.send_signal(signal.SIGCONT)
    assert frozen.wait(60) == 0
    assert (job.progress().state, job.progress().done) == ("pending", 0)
    second.kill()
    quick.worker("gpu2")
    got = job.get(60)
    assert (column(got), set(column(got, "tag"))) == (rows, {"gpu2"})
    job.forget()
    until(lambda: not quick.keys())


@pytest.mark.parametrize(
    "moment",
    [
        "batchwell.store.records:Records.add_receipt",
        "celery.backends.redis:RedisBackend.on_chord_part_return",
        "celery.backends.redis:RedisBackend._unpack_chord_result",
        "batchwell.store.payloads:Payloads.keep",
        "batchwell.store.notifications:Notifier.store",
    ],
    ids=["before a receipt", "before the chord", "joining", "gathering", "before the result"],
)
def test_a_job_outlives_a_kill_at_each_step_of_its_chord(quick, moment):
    doomed = quick.worker(app="doomed", DIE_AT=moment)
    job = quick.client.submit(ROWS[:16])
    assert doomed.wait(60) == -signal.SIGKILL
    quick.worker("gpu1")
    assert column(job.get(30)) == ROWS[:16]
    until(lambda: not quick.redis.exists("batchwell:leased"))
    assert -1 not in map(quick.redis.ttl, quick.keys()), "what the dead worker left expires"


def test_a_request_outlives_a_kill_just_before_it_is_finished(quick):
    doomed = quick.worker(app="doomed", DIE_AT="batchwell.store.records:Records.finish")
    job = quick.client.submit([7])
    assert doomed.wait(60) == -signal.SIGKILL
    quick.worker("gpu1")
    assert column(job.get(60)) == [7]


def test_a_job_is_sent_again_if_the_worker_that_plans_it_dies(quick):
    job = quick.client.submit(ROWS)
    doomed = quick.start_worker(app="doomed", DIE_AT="batchwell.store.records:Records.commit")
    assert doomed.wait(60) == -signal.SIGKILL
    quick.worker("gpu1")  # By the time it reclaims anything, the spare gather has lapsed too.
    assert column(job.get(60)) == ROWS


def test_a_users_chord_fires_though_a_worker_dies_joining_it(quick):
    moment = "celery.backends.redis:RedisBackend._unpack_chord_result"
    doomed = quick.worker(app="doomed", DIE_AT=moment)
    script = """
        from celery import chord
        from tasks import infer
        print(chord([infer.s([1]), infer.s([2])], infer.s()).delay().id)
    """
    id = quick.python(script)
    doomed.wait(60)
    quick.worker("gpu1")
    script = f"from tasks import infer; print(len(infer.AsyncResult({id!r}).get(30)))"
    assert quick.python(script) == "2"


@pytest.mark.parametrize(
    "moment",
    ["store.payloads:Payloads.put_all", "store.records:Records.commit"],
    ids=["early", "late"],
)
def test_a_job_whose_sender_dies_fails_with_that_cause(quick, moment):
    quick.worker()
    log = quick.log()
    script = f"""if True:
        from doomed import infer
        infer.apply_async((list(range(80)), None, {log.params}), task_id="half")
    """
    assert quick.run("python", "-c", script, DIE_AT=f"batchwell.{moment}").returncode == -9
    with pytest.raises(LostError, match="sender died"):
        quick.client.job("half").get(30)
    until(lambda: not quick.keys("batchwell:payload:", "batchwell:backlog:", "celery-taskset"))
    assert log.rows() == []


def test_work_that_kills_every_worker_is_given_up(quick):
    survivor = quick.worker("cpu")
    job = quick.client.submit([1], queue="gpu0")
    for _ in range(5):
        doomed = quick.start_worker(app="doomed", DIE_AT="worker_config.node.host:Host.run")
        assert doomed.wait(60) == -signal.SIGKILL
    quick.worker(app="doomed", DIE_AT="worker_config.node.host:Host.run")
    with pytest.raises(LostError, match="5 workers in turn died"):
        job.get(30)
    survivor.require_running()


def test_sigterm_finishes_running_work_and_gives_back_the_rest(site):
    worker, gate = site.worker("gpu0"), site.gate()
    running = site.client.submit(["running"], params=gate.params)
    gate.await_arrival()
    waiting = [site.client.submit(rows) for rows in (["a"], ["b"], ROWS)]
    until(lambda: site.redis.zcard("batchwell:leases") == 5)
    worker.terminate()
    until(lambda: site.redis.zcard("batchwell:leases") == 1)
    site.worker("gpu1")
    assert {tag for job in waiting for tag in column(job.get(60), "tag")} == {"gpu1"}
    gate.open()
    assert (column(running.get(60), "tag"), worker.wait(60)) == (["gpu0"], 0)
    assert "Traceback" not in worker.log()


def test_requests_leave_a_dead_workers_queue_for_its_second_model_too(site):
    site.configure(QUICK_LEASES + PROBE.replace("probe]", "second]"))
    doomed, gate = site.worker("gpu0"), site.gate()
    jobs = [site.client.submit([row], "second", gate.params) for row in range(140)]
    until(lambda: site.depth("batchwell.requests.second@gpu0") == 140 - 128)
    doomed.kill()
    gate.open()
    site.worker("gpu1")
    assert [column(job.get(60)) for job in jobs] == [[row] for row in range(140)]


def test_chunks_that_are_delivered_twice_do_not_fail_their_job(site):
    site.worker("gpu0")
    job = site.client.submit(ROWS, queue="gpu1")
    (backlog,) = site.redis.keys("batchwell:backlog:*")
    first, *rest = reversed(site.redis.lrange(backlog, 0, -1))
    site.redis.delete(backlog)
    site.redis.lpush(backlog, first, *rest[:5], first, *rest[5:])
    site.worker("gpu1")
    assert column(job.get(60)) == ROWS


# A worker that cannot start a process while the file "full" exists.
CROWDED = """
    import errno, os, subprocess
    from tasks import app

    class Popen(subprocess.Popen):
        def __init__(self, *args, **kwargs):
            if os.path.exists("full"):
                raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
            super().__init__(*args, **kwargs)

    subprocess.Popen = Popen
"""


def test_a_predictor_that_cannot_be_spawned_is_tried_again(site):
    site.write("crowded.py", CROWDED)
    worker = site.worker(app="crowded")
    site.write("full", "")
    psutil.Process(worker.pid).children()[0].kill()
    until(lambda: worker.require_running() or "could not be started" in worker.log())
    (site.folder / "full").unlink()
    assert column(site.client.infer([1], timeout=60)) == [1]


def test_a_predictor_that_starts_while_celery_reconnects_can_wait_for_work(site):
    """Celery sets a default timeout just then, which made the predictor's socket non-blocking."""
    site.write("hasty.py", "import socket, tasks; app = tasks.app; socket.setdefaulttimeout(30)")
    worker = site.worker(app="hasty")
    assert column(site.client.infer([1], timeout=60)) == [1]
    assert "crashed" not in worker.log()


# The first job that this worker sends is dropped, as if it had stalled for a whole lease.
STALLS = """
    from batchwell.store.records import Records
    from tasks import app

    commit, stalls = Records.commit, [True]
    Records.commit = lambda *arguments: not (stalls and stalls.pop()) and commit(*arguments)
"""


def test_a_pipelines_job_outlives_a_stall_while_a_step_is_sent(site):
    site.write("stalls.py", STALLS)
    site.configure(f'{PROBE}[models.line]\nkind = "pipeline"\nsteps = ["probe"]\nchunk_rows = 8')
    site.worker(app="stalls")
    assert column(site.client.infer(ROWS[:16], "line", timeout=60)) == ROWS[:16]


def test_a_job_is_planned_again_if_the_worker_that_plans_it_stalls(site):
    site.write("stalls.py", STALLS)
    job = site.client.submit(ROWS)
    site.worker(app="stalls")
    assert column(job.get(60)) == ROWS
    job.forget()
    until(lambda: not site.keys("batchwell:payload:", "batchwell:backlog:"))
