"""Redis restarts, vanishes, forgets and fills up, while callers wait in `get`."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from uuid import UUID

import pytest
from harness import PROBE, column, new_site, until
from relay import Relay

from batchwell import LostError, OverloadedError
from batchwell.launch.redis_server import private_redis
from batchwell.store import queues
from batchwell.system.ports import free_port

BATCHES = [["one"], list(range(80))]


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def callers():
    pool = ThreadPoolExecutor()
    yield pool
    pool.shutdown(wait=False)


def url(port):
    return f"redis://127.0.0.1:{port}/0"


def begin(site, callers):
    """A request and a job that are held in the model, with their callers waiting."""
    log, gate = site.log(), site.gate()
    jobs = [site.client.submit(rows, params=log.params | gate.params) for rows in BATCHES]
    gate.await_arrival()
    until(lambda: site.redis.zcard("batchwell:leases") >= 3)
    return log, gate, [callers.submit(job.get, 80) for job in jobs]


def require_whole(site, log, waits):
    assert [column(wait.result()) for wait in waits] == BATCHES
    assert set(Counter(log.rows()).values()) == {1}, "finished model work is kept"
    assert column(site.client.infer(["later"], timeout=60)) == ["later"]
    until(lambda: site.run("celery", "-A", "tasks", "inspect", "ping").returncode == 0)


def test_a_restart_with_persistence_loses_nothing(tmp_path, port, callers):
    flags = ("--dir", str(tmp_path), "--appendonly", "yes", "--appendfsync", "always")
    with private_redis(port, *flags) as first, new_site(tmp_path, url(port)) as site:
        site.configure(f"lease_s = 2\n{PROBE}")
        site.workers("gpu0", "gpu1")
        log, gate, waits = begin(site, callers)
        first.kill()
        gate.open()
        time.sleep(5)  # Longer than the leases, and the model finishes meanwhile.
        with private_redis(port, *flags):
            require_whole(site, log, waits)


@pytest.mark.parametrize("mode", ["reset", "silence"])
def test_connections_that_drop_for_20_s_lose_nothing(tmp_path, port, callers, mode):
    with ExitStack() as stack:
        stack.enter_context(private_redis(port))
        relay = stack.enter_context(closing(Relay(port)))
        site = stack.enter_context(new_site(tmp_path, url(relay.port)))
        site.worker()
        log, gate, waits = begin(site, callers)
        relay.cut(mode)
        gate.open()
        time.sleep(20)
        relay.mend()
        require_whole(site, log, waits)


def test_a_redis_that_comes_back_empty_is_an_error_and_not_a_hang(tmp_path, port, callers):
    with private_redis(port) as first, new_site(tmp_path, url(port)) as site:
        site.worker()
        _, gate, waits = begin(site, callers)
        script = f"""if True:
            import time
            from tasks import infer
            result = infer.delay([1], params={gate.params})
            print("sent", flush=True)
            while True:
                try:
                    if result.ready(): break
                except ConnectionError:
                    pass
                time.sleep(0.1)
            print(repr(result.result))
        """
        poller = site.start("python", "-c", script)
        until(lambda: "sent" in poller.log())
        first.kill()
        first.wait()
        with private_redis(port):
            for wait in waits:
                with pytest.raises(LostError, match="restarted without persistence"):
                    wait.result()
            assert (poller.wait(60), "LostError" in poller.log()) == (0, True)
            gate.open()
            assert column(site.client.infer(["later"], timeout=60)) == ["later"]
            until(lambda: not site.keys())


@pytest.mark.parametrize(
    "evicted",
    ["batchwell:payload:*", "batchwell:backlog:*", "batchwell.bulk.*", "batchwell:lease*"],
)
def test_whatever_is_evicted_a_job_ends_with_an_error(site, evicted):
    site.worker()
    gate = site.gate()
    job = site.client.submit(list(range(80)), params=gate.params)
    until(lambda: site.redis.zcard("batchwell:leases") == 2)
    assert site.redis.delete(*site.redis.keys(evicted))
    gate.open()
    with pytest.raises(LostError, match="evicted"):
        job.get(60)


def test_a_job_outlives_the_eviction_of_its_chord(site):
    site.configure(f"lease_s = 2\n{PROBE}")
    site.worker()
    gate = site.gate()
    job = site.client.submit(list(range(80)), params=gate.params)
    assert site.redis.delete(*site.redis.keys("celery-taskset-meta-*"))
    gate.open()
    assert column(job.get(60)) == list(range(80))


def test_a_request_whose_queue_is_evicted_ends_though_no_worker_is_up(site):
    job = site.client.submit([1], queue="gpu0")
    site.redis.delete("gpu0")
    with pytest.raises(LostError, match="on no queue"):
        job.get(60)


def test_a_take_that_is_repeated_after_a_lost_reply_keeps_both_messages(site, monkeypatch):
    monkeypatch.setattr(queues, "uuid4", lambda: UUID(int=0))  # The same call, twice.
    site.redis.lpush("gpu0", "first", "second")
    for _ in range(2):
        queues.Queues(site.redis).take(["gpu0"], 1, 15)
    assert sorted(site.redis.hvals("batchwell:leased")) == [b"gpu0\nfirst", b"gpu0\nsecond"]


def test_a_group_hears_that_redis_was_emptied(site):
    script = """
        from celery import group
        from tasks import app, infer
        results = group(infer.s([1]), infer.s([2])).delay()
        app.store.redis.flushall()
        print([type(error).__name__ for error in results.get(60, propagate=False)])
    """
    assert site.python(script) == "['LostError', 'LostError']"


def test_a_full_redis_refuses_new_work_and_ends_what_it_accepted(site):
    site.configure('[models.echo]\npredictor = "predictors:Echo"\nchunk_rows = 8')
    worker = site.worker()
    small = site.client.submit([1], queue="gpu1")
    large = site.client.submit([bytes(100_000)] * 20, queue="gpu1")
    site.redis.config_set("maxmemory", 1)
    with pytest.raises(OverloadedError, match=r"Redis .* Try again in 5 s"):
        site.client.submit([1])
    site.worker("gpu1")
    assert small.get(60) == [1]
    with pytest.raises(OverloadedError, match="is full"):
        large.get(60)
    until(lambda: not site.keys("batchwell:payload:"))
    assert "of its maxmemory" in site.run("batchwell", "doctor").stdout
    site.redis.config_set("maxmemory", 0)
    assert site.client.infer([1] * 20, queue="gpu0", timeout=60) == [1] * 20
    worker.require_running()
