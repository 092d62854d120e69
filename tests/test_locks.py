"""Every lock is a plain flock, so that different releases on one machine exclude each other."""

import errno
import fcntl
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from batchwell import StorageError
from batchwell.files.output.checkpoint import Checkpoint
from batchwell.launch import private
from batchwell.storage.places import Place
from worker_config.node import node_name

URL = "redis://127.0.0.1:1/0"


@pytest.fixture(autouse=True)
def temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def is_held(path):
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def test_a_checkpoint_is_locked_until_it_is_closed_on_any_thread(tmp_path):
    folder = Place.at(str(tmp_path))
    with Checkpoint(folder) as first, Checkpoint(folder) as second, ThreadPoolExecutor() as pool:
        assert pool.submit(first.try_lock).result()
        assert is_held(tmp_path / "lock") and not second.try_lock()
    assert not is_held(tmp_path / "lock")


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_job_runs_on_a_file_system_without_locks(tmp_path, code):
    with (
        mock.patch.object(fcntl, "flock", side_effect=OSError(code, "No locks")),
        Checkpoint(Place.at(str(tmp_path))) as checkpoint,
    ):
        assert checkpoint.try_lock()


def test_a_lock_file_that_cannot_be_opened_stops_the_job(tmp_path):
    (tmp_path / "lock").mkdir()
    with pytest.raises(StorageError, match="Cannot write in"):
        Checkpoint(Place.at(str(tmp_path))).try_lock()


def test_a_node_name_is_taken_until_its_worker_is_killed(tmp_path):
    script = f"import {node_name.__name__} as n; print(n.claim('gpu0', {URL!r})); input()"
    command, pipe = [sys.executable, "-c", script], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as worker:
        assert worker.stdout.readline().startswith("gpu0@")
        assert is_held(*tmp_path.glob("*.lock"))
        assert node_name.claim("gpu0", URL).startswith("gpu0-2@")
        worker.kill()
    assert node_name.claim("gpu0", URL).startswith("gpu0@")


def test_a_private_cluster_is_listed_while_its_file_is_locked(tmp_path):
    abandoned = tmp_path / "batchwell-killed.url"
    abandoned.write_text(URL)
    with private.redis() as (url, _):
        assert list(private.running()) == [url] and not abandoned.exists()
        assert is_held(*tmp_path.glob("*.url"))
    assert not list(private.running())
