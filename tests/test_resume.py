"""A file job that is stopped, in every way, and run again."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from harness import FILE_MODELS, ROOT, new_site, until
from rows import beside, committed, json_lines, numbered, vectors

from batchwell import CancelledError, InputError, RedisUnavailableError, WireError
from batchwell.files.inflight import window
from batchwell.files.output.destination import Destination
from batchwell.launch import children
from batchwell.launch.redis_server import private_redis
from batchwell.storage.places import Place
from batchwell.system.ports import free_port


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("resume")) as site:
        site.configure(FILE_MODELS)
        site.worker()
        yield site


def outputs(path):
    return [row["output"] for row in json_lines(path)]


def stop_halfway(site, input, output):
    """Returns the params with which it goes on."""
    gate = site.gate()

    def stop(report):
        if report.committed and not report.has_ended:
            raise CancelledError

    with pytest.raises(CancelledError):
        site.client.run(input, output, params=gate.params, window=90, on_progress=stop)
    gate.open()
    return gate.params


def test_kills_at_random_moments_change_nothing_and_redo_a_window_at_most(cluster, tmp_path):
    input, output, log = numbered(tmp_path / "in.csv", 4000), tmp_path / "out.jsonl", cluster.log()
    params = ["--param", f"log={log.params['log']}", "--param", "row_s=0.001"]
    command = ["batchwell", "run", input, "-o", output, "--window", "120", *params]
    chance, signals = random.Random(0), [signal.SIGKILL] * 4 + [signal.SIGTERM, signal.SIGINT]
    for number in signals:
        before, process = committed(output), cluster.start(*command)
        until(lambda: committed(output) > before)  # noqa: B023
        time.sleep(chance.uniform(0, 0.2))
        process.send_signal(number)
        assert process.wait(60) == (-9 if number == signal.SIGKILL else 130)
        assert not output.exists()
    assert "The same command goes on" in process.log()
    assert "Resuming after" in cluster.run(*command).stderr
    assert outputs(output) == vectors(4000)
    runs = Counter(log.rows())
    assert 0 < runs.total() - 4000 <= 120 * len(signals)
    until(lambda: not cluster.keys("batchwell:payload:", "batchwell:record:"))


@pytest.mark.parametrize("name", ["out.jsonl", "parts"])
def test_a_crash_at_each_step_on_the_disk_is_mended_by_the_next_run(cluster, tmp_path, name):
    input = numbered(tmp_path / "in.csv", 20)
    input.write_text(input.read_text().replace("row 3", "bad"))

    def contents(output):
        files = sorted(output.iterdir()) if output.is_dir() else [output]
        return [file.read_bytes() for file in files]

    cluster.client.run(input, whole := tmp_path / name)
    for step in range(1000):
        output = tmp_path / str(step) / name
        cluster.client.run(input, output, limit=1)
        old, steps = contents(output), iter(range(step))

        def or_crash(method, steps=steps):
            def call(*arguments):
                if next(steps, None) is None:
                    raise SystemExit  # And again at each step of tidying up, as the dead do none.
                return method(*arguments)

            return call

        try:
            with mock.patch.multiple(
                Place, move_to=or_crash(Place.move_to), remove=or_crash(Place.remove)
            ):
                cluster.client.run(input, output, overwrite=True)
            break
        except SystemExit:
            assert not output.exists() or contents(output) in (old, contents(whole))
        cluster.client.run(input, output, overwrite=True)
        assert contents(output) == contents(whole)
        assert (
            len(json_lines(beside(output, "errors.jsonl"))) == 1
            and len(list(output.parent.iterdir())) == 3
        )
    assert step > 10


def test_a_finished_draft_replaces_nothing_unasked(cluster, tmp_path):
    input, output = numbered(tmp_path / "in.csv", 20), tmp_path / "out.jsonl"
    with (
        mock.patch.object(Destination, "publish", side_effect=SystemExit),
        pytest.raises(SystemExit),
    ):
        cluster.client.run(input, output)
    output.write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        cluster.client.run(input, output)
    output.unlink()
    (beside(output, "partial") / "output").unlink()
    assert cluster.client.run(input, output).resumed == 20 and outputs(output) == vectors(20)


def test_a_full_disk_stops_it_until_there_is_room(cluster, tmp_path):
    input, output = numbered(tmp_path / "in.csv", 5000), tmp_path / "out.jsonl"
    command = f"batchwell run {input} -o {output} --window 300"
    # A limit on a file's size makes the system refuse a write, and needs no root.
    full = cluster.run("bash", "-c", f"ulimit -f 64; {command}")
    assert full.returncode == 5 and "Cannot write" in full.stderr and "Traceback" not in full.stderr
    assert committed(output) and not output.exists()
    assert cluster.run(*command.split()).returncode == 0
    assert outputs(output) == vectors(5000)


def test_the_loss_of_redis_is_waited_out_or_else_resumed(tmp_path):
    port = free_port()
    input, output = numbered(tmp_path / "in.csv", 3000), tmp_path / "out.jsonl"
    with new_site(tmp_path, f"redis://127.0.0.1:{port}/0") as site, ThreadPoolExecutor() as pool:
        site.configure(FILE_MODELS)
        job = (site.client.run, input, output, None, {"row_s": 0.002})
        with mock.patch.object(window, "PATIENCE_S", 1):
            with private_redis(port) as redis:
                site.worker()
                running = pool.submit(*job, window=90)
                until(lambda: committed(output))
                redis.kill()
            with pytest.raises(RedisUnavailableError):
                running.result(60)
        with private_redis(port) as redis:
            until(site.reports)
            before, running = committed(output), pool.submit(*job, window=90)
            until(lambda: committed(output) > before)
            redis.kill()
        with private_redis(port):
            assert running.result(90).resumed == before
    assert outputs(output) == vectors(3000)


def test_it_refuses_to_resume_with_another_input_or_other_options(cluster, tmp_path):
    input, output = numbered(tmp_path / "in.csv", 500), tmp_path / "out.jsonl"
    params, text, times = stop_halfway(cluster, input, output), input.read_bytes(), input.stat()
    for options, cause in [
        ({"params": params | {"scale": 2}}, "in params, scale was"),
        ({"params": params, "limit": 400}, "limit was"),
    ]:
        with pytest.raises(InputError, match=f"Cannot resume.*{cause}.*--restart"):
            cluster.client.run(input, output, **options)
    input.write_bytes(text.replace(b"row 499", b"row 999"))
    os.utime(input, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(InputError, match="the input has changed"):
        cluster.client.run(input, output, params=params)
    shutil.copytree(beside(output, "partial"), tmp_path / "again.jsonl.partial")
    assert cluster.client.run(input, tmp_path / "again.jsonl", restart=True).resumed == 0
    (renamed := tmp_path / "in.txt").write_bytes(text)
    with pytest.raises(InputError, match="the input has changed"):
        cluster.client.run(renamed, output, params=params)
    (copy := tmp_path / "downloaded again.csv").write_bytes(text)
    assert cluster.client.run(copy, output, params=params).resumed
    assert outputs(output) == vectors(500)


def test_it_refuses_to_resume_with_another_model(site):
    input, output = numbered(site.folder / "in.csv", 500), site.folder / "out.jsonl"
    site.configure(FILE_MODELS)
    worker = site.worker()
    params = stop_halfway(site, input, output)
    manifest = beside(output, "partial") / "manifest.json"
    saved = manifest.read_text()
    manifest.write_text(saved.replace('"vectors"', '"another"'))
    with pytest.raises(InputError, match="the model was another"):
        site.client.run(input, output, params=params)
    manifest.write_text(saved)
    site.configure(FILE_MODELS + 'options = { precision = "fp16" }')
    children.stop([worker])
    site.worker()
    with pytest.raises(
        InputError, match=r"is now vectors \(revision code-\w+\+options-\w+, fp16\)"
    ):
        site.client.run(input, output, params=params)


def test_standard_input_resumes_if_the_same_bytes_come_again(cluster, tmp_path):
    output, gate = tmp_path / "out.jsonl", cluster.gate()
    text = numbered(tmp_path / "in.csv", 500).read_text()
    command = [
        sys.executable,
        "-c",
        "from client.cli import main; main()",
        "run",
        "-",
        "-o",
        output,
    ]
    command += ["--window", "90", "--param", f"gate={gate.params['gate']}"]
    options = {"env": cluster.variables(), "text": True}
    with subprocess.Popen(command, stdin=subprocess.PIPE, **options) as first:
        first.stdin.write(text)
        first.stdin.close()
        until(lambda: committed(output))
        first.kill()
    gate.open()
    other = subprocess.run(
        command, input=text.replace("row 1\n", "row 2\n"), capture_output=True, **options
    )
    assert other.returncode == 1 and "the input has changed" in other.stderr
    assert "Resuming" in subprocess.run(command, input=text, capture_output=True, **options).stderr
    assert outputs(output) == vectors(500)


def test_a_damaged_or_newer_checkpoint_is_refused(cluster, tmp_path):
    input, output = numbered(tmp_path / "in.csv", 500), tmp_path / "out.jsonl"
    params, folder = stop_halfway(cluster, input, output), beside(output, "partial")
    part = min(folder.glob("*.arrow"))
    part.write_bytes(part.read_bytes()[:-40])
    with pytest.raises(WireError, match=r"damaged.*--restart"):
        cluster.client.run(input, output, params=params)
    (folder / "manifest.json").write_text('{"version": 3}')
    with pytest.raises(WireError, match="Upgrade"):
        cluster.client.run(input, output, params=params)
    assert cluster.client.run(input, output, restart=True).done == 500


def test_a_checkpoint_of_version_1_resumes(cluster, tmp_path):
    shutil.copytree(ROOT / "tests/stored/checkpoint-1", folder := tmp_path / "out.jsonl.partial")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["model"]["revision"] = cluster.reports()[0].models["vectors"].revision
    (folder / "manifest.json").write_text(json.dumps(manifest))
    report = cluster.client.run(
        numbered(tmp_path / "in.csv", 40), tmp_path / "out.jsonl", column="text"
    )
    assert report.resumed == 16 and outputs(tmp_path / "out.jsonl") == vectors(40)
