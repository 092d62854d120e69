"""A worker that is certain to be dead gives up its work at once, and no other does."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile

import pytest
from harness import PROBE, column, until

from batchwell.celery_ext.app import App
from batchwell.launch import life_locks

# No lease lapses within a test, so only a hand-over can finish the work.
ENDLESS_LEASES = f"lease_s = 3600\n{PROBE}"
ROWS = list(range(40))

HOLDER = """
import sys
from batchwell.celery_ext.app import App
from batchwell.launch import life_locks

store = App("batchwell", sys.argv[1]).store
with life_locks.held(store, "abc"):
    print(len(store.queues.take(["gpu0"], 1, 3600, holder="abc")), flush=True)
    input()
"""


def test_a_worker_that_comes_back_has_its_name_and_its_work(site):
    site.configure(ENDLESS_LEASES)
    killed, gate = site.worker(app="tasks"), site.gate()
    name = site.report(killed).name
    jobs = [site.client.submit(rows, params=gate.params) for rows in (ROWS, ["one"])]
    until(lambda: site.redis.zcard("batchwell:leases") == 3)
    killed.kill()
    killed.wait()
    gate.open()
    assert site.report(site.worker()).name == name
    assert [column(job.get(60)) for job in jobs] == [ROWS, ["one"]]


def test_a_neighbour_takes_a_dead_workers_work_and_not_a_frozen_ones(site):
    site.configure(ENDLESS_LEASES)
    first, gate = site.worker(), site.gate()
    name, job = site.report(first).name, site.client.submit(["one"], params=gate.params)
    gate.await_arrival()
    held = site.redis.hkeys("batchwell:leased")
    first.send_signal(signal.SIGSTOP)
    second = site.worker("gpu0", "-n", name)  # Its queue, host and name are the same.
    with App("test", site.url) as app:
        life_locks.hand_over_from_the_dead(app.store)
    assert site.redis.hkeys("batchwell:leased") == held
    first.kill()
    gate.open()
    assert column(job.get(60)) == ["one"]
    assert site.report(second).name == name


def test_a_dead_workers_report_stays_but_no_longer_counts(site):
    (worker := site.worker()).kill()
    worker.wait()
    with App("test", site.url) as app:
        life_locks.hand_over_from_the_dead(app.store)
    assert site.reports() == []
    assert site.redis.hkeys("batchwell:workers") == [f"gpu0@{socket.gethostname()}".encode()]


@pytest.fixture
def holder(site, tmp_path, monkeypatch):
    """A process with one lease. Another lease names no holder, as in release 0.1."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    site.redis.lpush("gpu0", "{}", "{}")
    command, pipe = [sys.executable, "-c", HOLDER, site.url], subprocess.PIPE
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    with (
        subprocess.Popen(command, stdin=pipe, stdout=pipe, env=variables) as process,
        App("test", site.url) as app,
    ):
        assert process.stdout.readline() == b"1\n"
        assert app.store.queues.take(["gpu0"], 1, 3600)
        (process.lock,) = tmp_path.glob("batchwell.workers.*/*")
        process.look = lambda: life_locks.hand_over_from_the_dead(app.store)
        yield process
        process.kill()


def test_only_the_dead_workers_messages_go_back_and_each_counts_a_death(site, holder):
    holder.kill()
    holder.wait()
    holder.look()
    assert site.redis.lrange("gpu0", 0, -1) == [b'{"lapses": 1, }']
    assert site.redis.zcard("batchwell:leases") == 1 and not holder.lock.exists()


def test_a_copy_of_a_live_workers_file_proves_nothing(site, holder):
    """As in a container whose image was made from a running one."""
    shutil.copy(holder.lock, site.folder / "copy").replace(holder.lock)
    holder.look()
    assert site.redis.zcard("batchwell:leases") == 2


def test_a_free_lock_from_another_machine_proves_nothing(site, holder, monkeypatch):
    holder.kill()
    holder.wait()
    monkeypatch.setattr(life_locks, "machine", lambda: "another")
    holder.look()
    assert site.redis.zcard("batchwell:leases") == 2


def test_a_damaged_file_proves_nothing_and_stops_nothing(site, holder):
    holder.lock.with_name(f"{holder.lock.name}d").write_bytes(b"\xff")
    holder.kill()
    holder.wait()
    holder.look()
    assert site.redis.zcard("batchwell:leases") == 1
