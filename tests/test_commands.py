import json
import signal
import socket

import psutil
import pytest
from harness import Http, column, is_gone, until

import batchwell
from batchwell.launch import children
from batchwell.system.ports import free_port


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_up_runs_everything_and_leaves_nothing(site, number):
    site.write("tasks.py", "raise SystemExit('the application has its own tasks.py')")
    redis_port, flower_port, port = (free_port() for _ in range(3))
    ports = [f"--redis-port={redis_port}", f"--flower-port={flower_port}", f"--port={port}"]
    here = {"TMPDIR": str(site.folder), "XDG_DATA_HOME": str(site.folder / "data")}
    up = site.start("batchwell", "up", *ports, BATCHWELL_REDIS_URL=None, **here)
    until(lambda: up.require_running() or "Gateway: http" in up.log())
    shown = Http(up, port, "http").get("/pages/status.json").json()
    assert (len(shown["workers"]), shown["flower_url"]) == (1, f"http://127.0.0.1:{flower_port}")
    assert shown["store"]["batches"] == []
    assert (files := site.folder / f"data/batchwell/files-{port}").is_dir()
    assert f"Files: {files}" in up.log()
    url = f"redis://127.0.0.1:{redis_port}/0"
    assert f"export BATCHWELL_REDIS_URL={url}" in up.log()
    assert children.is_listening(flower_port)
    with batchwell.Client(url) as client:
        assert column(client.infer([1] * 20, timeout=60)) == [1] * 20
    family = psutil.Process(up.pid).children(recursive=True)
    assert len(family) == 6
    sockets = [found for process in family for found in process.net_connections()]
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    up.send_signal(number)
    if number == signal.SIGKILL:
        until(lambda: all(is_gone(process.pid) for process in family))
        return
    assert up.wait(60) == 0
    assert all(is_gone(process.pid) for process in family)
    assert not list(site.folder.glob("batchwell-*/"))
    assert "Traceback" not in up.log()


def test_up_uses_the_configured_redis_and_leaves_it_running(site):
    up = site.start("batchwell", "up", "--no-flower", "--no-gateway", "-Q", "gpu0,cpu")
    until(lambda: up.require_running() or "Ready:" in up.log())
    assert {report.queue for report in site.reports()} == {"gpu0", "cpu"}
    children.stop([up])
    assert site.reports() == []


def test_up_starts_without_a_store_where_the_home_cannot_be_written(site):
    port, data = free_port(), site.folder / "batchwell.toml"
    up = site.start("batchwell", "up", "--no-flower", f"--port={port}", XDG_DATA_HOME=str(data))
    until(lambda: up.require_running() or "Gateway: http" in up.log())
    assert f"Files: off, as {data}/batchwell/files-{port} cannot be written" in up.log()
    assert Http(up, port, "http").get("/v1/files").json()["error"]["code"] == "files_off"
    children.stop([up])


def test_up_ends_with_a_worker_that_cannot_load(site):
    site.configure('[models.broken]\npredictor = "predictors:FailsToLoad"')
    done = site.run("batchwell", "up", "--no-flower")
    assert done.returncode == 1
    assert "weights.bin is missing" in done.stderr
    assert "Error: The worker for gpu0 ended with exit status 1." in done.stderr


@pytest.mark.parametrize("command", ["up --flower-port", "up --port", "serve --port"])
def test_a_port_in_use_is_refused(site, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = site.run("batchwell", *command.split(), str(port))
    assert (done.returncode, done.stderr) == (1, f"Error: Port {port} is in use. Choose another.\n")


def test_status_and_doctor_describe_the_cluster(site):
    assert "No worker is up" in site.run("batchwell", "status").stdout
    worker = site.worker("gpu0", "-n", "[red]one@here")
    site.client.infer([1] * 20, timeout=60)
    site.client.infer([1], timeout=60)
    site.client.submit([1], queue="gpu3")
    until(lambda: site.report(worker).models["probe"].requests)

    status = json.loads(site.run("batchwell", "status", "--json").stdout)
    (found,) = status["workers"]
    assert (found["state"], found["device"]) == ("ready", "cpu")
    assert found["versions"]["batchwell"] == batchwell.__version__
    model = found["models"]["probe"]
    assert (model["rows"], model["requests"], model["chunks"]) == (21, 1, 3)
    assert status["queues"] == {"gpu0": 0, "gpu3": 1}
    assert "[red]one@here  ready  gpu0" in site.run("batchwell", "status").stdout
    # The rate is of the last seconds, so work must go on for however long the command takes.
    job = site.client.submit([1] * 8000, params={"sleep": 0.1})
    until(lambda: job.progress().done)
    (found,) = json.loads(site.run("batchwell", "status", "--json").stdout)["workers"]
    assert found["models"]["probe"]["rows_per_s"] > 0
    job.forget()

    site.redis.config_set("maxmemory-policy", "allkeys-lru")
    doctor = site.run("batchwell", "doctor")
    assert doctor.returncode == 0
    for finding in (
        "is ready with probe",
        "No worker reads gpu3",
        "allkeys-lru",
        "appendonly is off",
    ):
        assert finding in doctor.stdout
    site.configure("default_modle = 'x'")
    doctor = site.run("batchwell", "doctor")
    assert (doctor.returncode, "Did you mean 'default_model'" in doctor.stdout) == (1, True)
