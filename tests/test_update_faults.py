"""--update, when it is stopped or killed."""

import json
import random
import shutil
import signal
import subprocess
import time
from collections import Counter
from unittest import mock

import pyarrow.parquet as pq
import pytest
from harness import until
from rows import committed, write_csv
from updates import Jobs, logging_site, texts, vectors

from batchwell import CancelledError
from batchwell.storage.places import Place


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with logging_site(tmp_path_factory) as site:
        yield site


@pytest.fixture
def jobs(cluster, tmp_path):
    return Jobs(cluster, tmp_path)


def test_kills_leave_the_old_output_until_the_new_one_is_whole(cluster, jobs, tmp_path):
    output, params = tmp_path / "out.parquet", {"row_s": 0.002}
    jobs.run(texts(*range(500)), params=params)
    old, chance = output.read_bytes(), random.Random(0)
    numbers = chance.choices(range(2000), k=3000)
    input = write_csv(tmp_path / "new.csv", [{"text": text} for text in texts(*numbers)])
    command = ["batchwell", "run", input, "-o", output, "--update", "--window", "120"]
    command += [f"--param={name}={value}" for name, value in (jobs.log.params | params).items()]
    for _ in range(3):
        before, process = committed(output), cluster.start(*command)
        until(lambda: committed(output) > before)  # noqa: B023
        time.sleep(chance.uniform(0, 0.1))
        process.send_signal(signal.SIGKILL)
        assert process.wait(60) == -9 and output.read_bytes() == old
    new = {n for n in numbers if n >= 500}
    assert f"{3000 - len(new):,} of them were reused" in cluster.run(*command).stdout
    assert jobs.column() == vectors(*numbers)
    runs = Counter(jobs.log.rows()[500:])
    assert runs.keys() == new and runs.total() - len(new) <= 3 * 120


def stop_halfway(jobs, rows, gate):
    def stop(report):
        if report.committed and not report.has_ended:
            raise CancelledError

    with pytest.raises(CancelledError):
        jobs.update(rows, params=gate.params, window=90, on_progress=stop)
    gate.open()
    return committed(jobs.folder / "out.parquet")


def test_a_stopped_update_goes_on_with_an_input_that_has_changed(cluster, jobs):
    done = stop_halfway(jobs, texts(*range(300)), gate := cluster.gate())
    report = jobs.update(texts(*range(299, -1, -1)), params=gate.params)
    assert "starts again, as the input has changed" in " ".join(report.notes)
    assert (report.reused, jobs.column()) == (done, vectors(*range(299, -1, -1)))


def test_a_stopped_update_starts_again_with_another_revision(cluster, jobs, tmp_path):
    stop_halfway(jobs, texts(*range(300)), gate := cluster.gate())
    manifest = tmp_path / "out.parquet.partial/manifest.json"
    assert json.loads(manifest.read_text())["version"] == 2  # The release cannot read its parts.
    manifest.write_text(manifest.read_text().replace('"code-', '"other-'))
    report = jobs.update(tmp_path / "in.parquet", params=gate.params)
    assert (report.resumed, report.reused, report.done) == (0, 0, 300)
    assert jobs.column() == vectors(*range(300))


@pytest.mark.parametrize("name", ["out.parquet", "parts"])
def test_a_crash_at_each_step_on_the_disk_is_mended_by_the_next_update(jobs, tmp_path, name):
    class Crash(BaseException):
        pass

    def or_crash(method):
        def call(*arguments):
            if next(steps, None) is None:
                raise Crash
            return method(*arguments)

        return call

    jobs.run(texts(1, 2), f"first/{name}", keep="id")
    for step in range(100):
        shutil.copytree(tmp_path / "first", tmp_path / str(step))
        steps, changes = (
            iter(range(step)),
            {n: or_crash(getattr(Place, n)) for n in ("move_to", "remove")},
        )
        try:
            with mock.patch.multiple(Place, **changes):
                jobs.update(texts(2, 3), f"{step}/{name}", keep="id")
            break
        except Crash:
            jobs.update(texts(4, 2), f"{step}/{name}", keep="id")
        found = pq.read_table(tmp_path / str(step) / name)["output"].to_pylist()
        assert found == vectors(4, 2) and 2 not in jobs.seen
    assert 5 < step < 99


def test_a_stopped_update_goes_on_with_other_standard_input(cluster, jobs, tmp_path):
    done = stop_halfway(jobs, texts(*range(300)), gate := cluster.gate())
    command = ["batchwell", "run", "-", "--format=lines", "--update"]
    command += [f"--param={name}={v}" for name, v in (jobs.log.params | gate.params).items()]
    ended = subprocess.run(
        [*command, "-o", tmp_path / "out.parquet"],
        input="\n".join(texts(*range(299, -1, -1))),
        env=cluster.variables(),
        cwd=cluster.folder,
        capture_output=True,
        text=True,
    )
    assert f"{done} of them were reused" in ended.stdout, ended.stderr
    assert jobs.column() == vectors(*range(299, -1, -1))
