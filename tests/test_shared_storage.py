"""File jobs on an object store, rows that workers read, and jobs that workers drive."""

import io
import signal
from contextlib import suppress
from unittest import mock

import fsspec
import msgspec
import pandas as pd
import psutil
import pytest
from harness import DESCRIBES, FILE_MODELS, is_gone, new_site, until
from rows import beside, committed, json_lines, numbered, vectors, write_csv

from batchwell import BatchwellError, ConfigError, InputError, StorageError
from batchwell.celery_ext.app import App
from batchwell.config.roots import Roots
from batchwell.files import plan


@pytest.fixture(scope="module")
def cluster(s3, tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("storage")) as site:
        roots = 'read_roots = ["open", "s3://bucket/open"]\nwrite_roots = ["results", "s3://bucket/results"]'
        site.configure(roots + FILE_MODELS + DESCRIBES)
        (site.folder / "open").mkdir()
        site.worker()
        yield site


def test_a_job_from_s3_to_s3_resumes_after_a_kill(cluster, s3, tmp_path):
    s3.put(str(numbered(tmp_path / "in.csv", 500)), "bucket/in/a.csv")
    gate = cluster.gate()
    command = ["batchwell", "run", "s3://bucket/in/*.csv", "-o", "s3://bucket/out/v.parquet"]
    process = cluster.start(*command, "--window", "90", "--param", f"gate={gate.params['gate']}")
    until(lambda: len(s3.glob("bucket/out/v.parquet.partial/*.arrow")) > 1)
    with pytest.raises(InputError, match="Another job"):
        cluster.client.run(command[2], command[4], restart=True)
    process.kill()
    gate.open()
    assert not s3.exists("bucket/out/v.parquet")
    assert cluster.client.run(command[2], command[4], params=gate.params).resumed
    assert s3.find("bucket/out") == ["bucket/out/v.parquet", "bucket/out/v.parquet.manifest.json"]
    table = pd.read_parquet(io.BytesIO(s3.cat("bucket/out/v.parquet")))
    assert list(map(list, table["output"])) == vectors(500)
    with pytest.raises(InputError, match="--overwrite"):
        cluster.client.run(command[2], command[4])
    for limit in (9, 5):
        cluster.client.run(
            command[4], "s3://bucket/parts/", keep="id", limit=limit, column="text", overwrite=True
        )
    assert s3.find("bucket/parts/") == ["bucket/parts/part-00000.parquet"]
    assert len(pd.read_parquet(io.BytesIO(s3.cat("bucket/parts/part-00000.parquet")))) == 5


def test_a_store_that_refuses_is_a_storage_error(cluster, tmp_path):
    with pytest.raises(StorageError, match="s3://no-bucket/out"):
        cluster.client.run(numbered(tmp_path / "in.csv", 3), "s3://no-bucket/out.csv")


def test_an_outage_stops_the_job_and_fails_no_row(cluster, s3, tmp_path):
    s3.pipe("bucket/docs/a.txt", b"row 1")
    job = ("s3://bucket/docs", tmp_path / "out.jsonl")
    with (
        mock.patch.object(fsspec.filesystem("s3"), "cat_file", side_effect=TimeoutError),
        pytest.raises(StorageError),
    ):
        cluster.client.run(*job, max_errors=9)
    assert not cluster.client.run(*job).failed


def test_workers_read_references_only_under_their_roots(cluster, s3, tmp_path):
    folder, secret = cluster.folder / "open", cluster.folder / "open-not.png"
    for path in (folder / "a.png", secret):
        path.write_bytes(b"12345")
    (folder / "link.png").symlink_to(secret)
    s3.pipe({"bucket/open/b.txt": b"abc", "bucket/closed.txt": b"abc"})
    allowed = [folder / "a.png", "s3://bucket/open/b.txt"]
    refused = [
        secret,
        folder / "link.png",
        f"{folder}/../{secret.name}",
        "s3://bucket/closed.txt",
        "s3://bucket/open/../closed.txt",
    ]
    input = write_csv(
        tmp_path / "in.csv", [{"path": path} for path in [*allowed, *refused, folder / "gone"]]
    )
    cluster.client.run(input, output := tmp_path / "out.jsonl", "describes", by_reference=True)
    found = [(row["output_type"], row["output_size"]) for row in json_lines(output)]
    assert found == [("bytes", 5), ("str", 3), *[(None, None)] * 6]
    *causes, last = [error["cause"] for error in json_lines(beside(output, "errors.jsonl"))]
    assert (
        all("not under the workers' read_roots" in cause for cause in causes) and "no file" in last
    )


@pytest.mark.parametrize(
    "location", ["s3://b/opener", "s3://b/open/%2e%2e/x", "s3://b/open/x::file:///x", "/b/open/x"]
)
def test_a_root_is_more_than_a_prefix(location, tmp_path):
    roots = Roots.of("read_roots", ["s3://b/open"], tmp_path)
    assert roots.require("s3://b/open/x") == "s3://b/open/x"
    with pytest.raises(InputError):
        roots.require(location)


def test_a_detached_job_touches_only_what_is_under_the_roots(cluster, s3, tmp_path):
    inside, outside = numbered(cluster.folder / "open/in.csv", 5), numbered(tmp_path / "in.csv", 5)
    (cluster.folder / "open/links").mkdir()
    (cluster.folder / "open/links/in.csv").symlink_to(outside)
    results = cluster.folder / "results"
    for input, output, setting in [
        (outside, results / "out.csv", "read_roots"),
        (cluster.folder / "open/links", results / "out.csv", "read_roots"),
        (inside, cluster.folder / "open/out.csv", "write_roots"),
    ]:
        with pytest.raises(BatchwellError, match=setting):
            cluster.client.run(input, output, detach=True)
    cluster.client.run(inside, "s3://bucket/results/out.jsonl", detach=True)
    until(lambda: s3.exists("bucket/results/out.jsonl.manifest.json"))


def test_a_detached_jobs_plan_may_be_larger_than_a_pipe(cluster):
    paths = [cluster.folder / f"open/{n:0200}.csv" for n in range(400)]
    for n, path in enumerate(paths):
        path.write_text(f"text\nrow {n}\n")
    cluster.client.run(paths, output := cluster.folder / "results/many.jsonl", detach=True)
    until(beside(output, "manifest.json").exists)
    assert [row["output"] for row in json_lines(output)] == vectors(400)


def test_a_detached_job_outlasts_its_command_its_process_and_its_workers(site):
    input, output = numbered(site.folder / "in.csv", 1500), site.folder / "out.jsonl"
    site.configure(FILE_MODELS)
    workers = [site.worker("cpu")]
    with pytest.raises(ConfigError, match="write_roots"):
        site.client.run(input, output, detach=True)
    site.configure('lease_s = 2\nread_roots = ["."]\nwrite_roots = ["."]' + FILE_MODELS)
    workers = site.workers("gpu0", "gpu1", "gpu2")
    started = site.run(
        "batchwell",
        "run",
        "in.csv",
        "-o",
        "out.jsonl",
        "--detach",
        "--restart",
        "--window",
        "9",
        "--param",
        "row_s=0.01",
    )

    def drivers():
        with suppress(psutil.Error):
            found = [
                p for w in workers if w.poll() is None for p in psutil.Process(w.pid).children()
            ]
            return [process for process in found if "batchwell.files" in process.cmdline()]

    for strike in (
        psutil.Process.kill,
        lambda p: p.parent().terminate(),
        lambda p: p.parent().kill(),
    ):
        (driver,) = until(drivers)
        strike(driver)
        until(lambda: drivers() and drivers() != [driver])  # noqa: B023
        before = committed(output)
        until(lambda: committed(output) > before)  # noqa: B023
    id = started.stdout.strip()
    assert "running" in site.run("batchwell", "jobs", id).stdout
    assert site.run("batchwell", "cancel", id).returncode == 0
    until(lambda: not drivers())
    assert [job.resumed > 0 for job in site.client.jobs() if job.id == id] == [True]
    site.client.run(input, output, params={"row_s": 0.01}, detach=True)
    until(output.exists)
    assert [row["output"] for row in json_lines(output)] == vectors(1500)


def test_a_detached_job_whose_worker_died_just_after_finishing_it_is_done(cluster):
    input, output = numbered(cluster.folder / "open/late.csv", 5), cluster.folder / "results/l.csv"
    id = cluster.client.run(input, output, detach=True).id
    with App("test", cluster.url) as app:
        reports = app.store.reports
        until(lambda: reports.get(id).has_ended)
        written = output.stat().st_mtime_ns
        reports.publish(msgspec.structs.replace(reports.get(id), state="writing"), "", 60, True)
        app.send_file_job(id, msgspec.json.encode(plan.make(input, output)).decode())
        until(lambda: reports.get(id).has_ended)
        report = reports.get(id)
    assert (report.state, report.done, output.stat().st_mtime_ns) == ("done", 5, written)


def test_a_detached_jobs_process_dies_with_its_worker_before_it_has_imported_anything(site):
    site.configure('read_roots = ["."]\nwrite_roots = ["."]' + FILE_MODELS)
    (site.folder / "slow").mkdir()
    hang = """
        import os, pathlib, sys, time

        if "batchwell.files" in sys.orig_argv:
            pathlib.Path(f"driver-{os.getpid()}").touch()
            time.sleep(120)
    """
    site.write("slow/sitecustomize.py", hang)
    worker = site.worker(PYTHONPATH=str(site.folder / "slow"))
    numbered(site.folder / "in.csv", 5)
    site.start("batchwell", "run", "in.csv", "-o", "out.jsonl", "--detach")
    (mark,) = until(lambda: list(site.folder.glob("driver-*")))
    worker.kill()
    until(lambda: is_gone(int(mark.name.removeprefix("driver-"))), 30)


def test_a_worker_that_wakes_does_not_take_its_detached_job_back(site):
    def drivers(worker):
        with suppress(psutil.Error):
            return [
                p for p in psutil.Process(worker.pid).children() if "batchwell.files" in p.cmdline()
            ]

    site.configure('lease_s = 2\nread_roots = ["."]\nwrite_roots = ["."]' + FILE_MODELS)
    input, output = numbered(site.folder / "in.csv", 600), site.folder / "out.jsonl"
    frozen = site.worker("gpu0")
    site.client.run(input, output, params={"row_s": 0.01}, window=9, detach=True)
    frozen.send_signal(signal.SIGSTOP)
    other = site.worker("gpu1")
    (driver,) = until(lambda: drivers(other))
    frozen.send_signal(signal.SIGCONT)
    until(lambda: not driver.is_running())
    assert [job.state for job in site.client.jobs() if job.output] == ["done"]
    assert [row["output"] for row in json_lines(output)] == vectors(600)
