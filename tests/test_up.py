"""`batchwell up` starts again whatever ends, and its Redis keeps its data."""

import re
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import redis
from harness import PROBE, Http, column, is_gone, program, until

from batchwell import Client, ConfigError, RedisUnavailableError
from batchwell.launch import children, redis_folder, restarts
from batchwell.launch.children import Child
from batchwell.launch.redis_server import private_redis
from batchwell.launch.restarts import Restart
from batchwell.launch.supervisor import Service, Supervisor
from batchwell.system.ports import free_port

ALONE = ("--no-flower", "--no-gateway")


def start(site, *flags, last="Ready:"):
    """With a Redis of its own, on a new port."""
    port = free_port()
    here = {"TMPDIR": str(site.folder), "XDG_DATA_HOME": str(site.folder / "data")}
    up = site.start(
        "batchwell", "up", f"--redis-port={port}", *flags, BATCHWELL_REDIS_URL=None, **here
    )
    until(lambda: up.require_running() or last in up.log())
    up.url, up.data = f"redis://127.0.0.1:{port}/0", re.search("data: (.*)|$", up.log())[1]
    return up


def child(up, word):
    (found,) = (p for p in psutil.Process(up.pid).children() if word in " ".join(p.cmdline()))
    return found


def test_the_waits_grow_to_a_minute_and_a_steady_run_is_forgiven():
    seen = [restart := restarts.after(Restart(), 0)]
    seen += [restart := restarts.after(restart, 59) for _ in range(8)]
    assert [each.wait_s for each in seen] == [0, 1, 2, 4, 8, 16, 32, 60, 60]
    assert [each.keeps_failing for each in seen].index(True) == 4
    assert restarts.after(restart, 60) == Restart(1, 0)


def test_one_that_keeps_failing_is_reported_and_the_rest_go_on(monkeypatch):
    monkeypatch.setattr(restarts, "LONGEST_WAIT_S", 0.01)
    said = []
    broken = Service("One", lambda: Child("", ["false"]), lambda _: False)
    missing = Service("Two", lambda: Child("", ["/no/such/program"]), lambda _: False)
    slow = Service(
        "Three", lambda: Child("", ["sleep", "60"]), lambda _: broken.restart.failures > 4
    )
    Supervisor(said.append).start(broken, missing, slow, needs_one=True)
    assert slow.child.poll() is None
    children.stop([slow.child])
    assert "One ended with exit status 1. It starts again now." in said
    assert "One ended with exit status 1. It keeps failing, 5 times in a row." in "".join(said)
    assert said[0].startswith("Two could not be started")


def test_every_part_comes_back_and_no_work_is_lost(site):
    site.configure(f"lease_s = 3600\n{PROBE}")
    port, flower_port, gate = free_port(), free_port(), site.gate()
    up = start(site, f"--port={port}", f"--flower-port={flower_port}", last="Gateway: http")
    with Client(up.url) as client:
        job = client.submit(list(range(40)), params=gate.params)
        gate.await_arrival()
        parts = [child(up, word) for word in ("-server ", "worker -Q", " flower ", " serve ")]
        for part in parts:
            part.kill()
        until(lambda: up.require_running() or up.log().count(" is back.") == 4)
        gate.open()
        assert column(job.get(60)) == list(range(40))
    assert "The worker for gpu0 ended with signal 9, Killed. It starts again now." in up.log()
    assert column(Http(up, port, "http").infer([7]).json()["outputs"]) == [7]
    assert children.is_listening(flower_port)
    family = psutil.Process(up.pid).children(recursive=True)
    children.stop([up])
    assert up.returncode == 0 and all(is_gone(each.pid) for each in family)


def test_a_worker_that_cannot_load_leaves_the_others_up_and_joins_once_mended(site):
    config = f'{PROBE}queues = ["gpu0"]\n[models.other]\nqueues = ["cpu"]\npredictor = '
    site.configure(config + '"predictors:FailsToLoad"')
    up = site.start("batchwell", "up", *ALONE)
    until(lambda: up.require_running() or "Ready: gpu0 on" in up.log())
    assert "The worker for cpu ended with exit status 1." in up.log()
    assert column(site.client.infer([1], "probe", timeout=60)) == [1]
    site.configure(config + '"predictors:Probe"')
    until(lambda: up.require_running() or "The worker for cpu is back." in up.log())
    assert column(site.client.infer([2], "other", timeout=60)) == [2]


def test_results_and_queued_work_outlive_ctrl_c_sigkill_and_a_torn_write(site):
    first = start(site, *ALONE)
    with Client(first.url) as client:
        assert column((done := client.submit([1])).get(60)) == [1]
    first.send_signal(signal.SIGINT)
    assert first.wait(60) == 0
    second = start(site, *ALONE)
    with Client(second.url) as client:
        queued = client.submit(list(range(40)), queue="cpu")
    server = child(second, "-server ")
    second.kill()
    until(lambda: is_gone(server.pid))
    tear(folder := Path(second.data))
    (unfinished := folder / "temp-rewriteaof-bg-7.aof").touch()
    third = start(site, *ALONE, "-Q", "cpu")
    assert first.data == second.data == third.data and "torn write" in third.log()
    assert not unfinished.exists()
    assert {file.stat().st_mode & 0o777 for file in folder.rglob("*.aof")} == {0o600}
    with Client(third.url) as client:
        assert column(client.job(done.id).get(60)) == [1]
        assert column(client.job(queued.id).get(60)) == list(range(40))


def test_no_persist_writes_nothing(site):
    up = start(site, *ALONE, "--no-persist")
    assert up.data is None and not (site.folder / "data").exists()
    child(up, "-server ").kill()
    until(lambda: "What it held is lost." in up.log() and "Redis is back." in up.log())

    def answer():
        with suppress(RedisUnavailableError), Client(up.url) as client:
            return column(client.infer([1], timeout=60))

    assert until(answer) == [1]


def test_two_clusters_never_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    usual, claim = redis_folder.usual, redis_folder.claim
    with claim(usual(None)) as first, claim(usual(None)) as second:
        assert second.name == f"{first.name}-2" and first.stat().st_mode & 0o777 == 0o700
        with pytest.raises(ConfigError, match="Another `batchwell up`"), claim(iter([first])):
            pass
    with claim(usual(None)) as again:
        assert again == first
    assert len({first, next(usual("a-model")), next(usual("a-model", "embed"))}) == 3
    monkeypatch.setenv("BATCHWELL_CONFIG", "another.toml")
    assert next(usual(None)) != first


def tear(folder):
    """A power cut can leave part of a command, and then blocks that were never written."""
    file = max(folder.glob("*/*.incr.aof"), default=folder / "appendonly.aof")
    with file.open("ab") as data:
        data.write(b"*1\r\n$5\r\nMULTI\r\n*3\r\n$3\r\nSET\r\n$4\r\nto" + bytes(4096))


@pytest.mark.parametrize("server", ["redis-server", "redis-server-6.2", "valkey-server"])
def test_each_server_loads_a_torn_file_once_it_is_repaired(tmp_path, server):
    port, flags, server = free_port(), redis_folder.flags(tmp_path), program(server)
    with private_redis(port, *flags, program=server), redis.Redis("127.0.0.1", port) as store:
        store.set("before", 1)
        store.bgrewriteaof()
        until(lambda: not store.info()["aof_rewrite_in_progress"])
        store.set("after", 2)
    assert redis_folder.repair(tmp_path, server) is None
    tear(tmp_path)
    assert "4,130 bytes were dropped" in redis_folder.repair(tmp_path, server)
    with private_redis(port, *flags, program=server), redis.Redis("127.0.0.1", port) as store:
        assert store.mget("before", "after") == [b"1", b"2"]
