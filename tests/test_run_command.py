"""`batchwell run` and `batchwell jobs`, as a user or a script meets them."""

import json
import os
import pty
import subprocess
from contextlib import suppress
from unittest import mock

import psutil
import pytest
import redis
from harness import BIN, FILE_MODELS, is_gone, until
from rows import committed, json_lines, numbered, vectors

from batchwell.config import address
from batchwell.launch import private
from batchwell.system.ports import free_port

RUN = ("batchwell", "run", "in.csv", "-o", "out.jsonl")


@pytest.fixture
def site(site):
    site.configure(
        FILE_MODELS + '[models.broken]\npredictor = "predictors:FailsToLoad"\nqueues = ["cpu"]'
    )
    numbered(site.folder / "in.csv", 500)
    return site


def test_the_exit_status_tells_the_outcome(site):
    assert "No worker" in site.run(*RUN).stderr
    site.worker()
    sample = site.run(*RUN, "--limit", "100")
    assert sample.returncode == 0 and "Wrote 100 rows" in sample.stdout
    assert site.run(*RUN).returncode == 1
    site.write("in.csv", 'text\nrow 1\nbad\n""\nrow 2 goes on and on and on\n')
    some = site.run(*RUN, "--overwrite")
    assert some.returncode == 3 and "1 failed, 1 empty, 1 truncated" in some.stdout
    many = site.run(*RUN, "--overwrite", "--max-errors", "0", "--json")
    assert (many.returncode, json.loads(many.stdout)["state"]) == (4, "failed")
    states = [
        job["state"]
        for job in json.loads(
            site.run("batchwell", "jobs", "--json", TMPDIR=str(site.folder)).stdout
        )
    ]
    assert sorted(states) == ["done", "done", "failed", "failed", "failed"]


def test_a_configured_cluster_that_is_unreachable_is_an_error(site):
    done = site.run(*RUN, BATCHWELL_REDIS_URL=f"redis://127.0.0.1:{free_port()}/0")
    assert done.returncode == 5 and "Cannot use Redis" in done.stderr
    assert not list(site.folder.glob("out*"))


def test_a_cluster_is_private_unless_one_is_configured_or_at_the_default_address(site, monkeypatch):
    assert not private.is_needed()
    monkeypatch.delenv("BATCHWELL_REDIS_URL")
    with mock.patch.object(address, "DEFAULT_URL", site.url):
        assert private.is_needed()
        site.worker()
        assert not private.is_needed()
        redis.Redis.from_url(site.url).shutdown(nosave=True)
        assert private.is_needed()


def test_a_private_cluster_is_listed_resumes_and_leaves_nothing(site):
    gate, output = site.gate(), site.folder / "out.jsonl"
    command = (*RUN, "--private", "--window", "90", "--param", f"gate={gate.params['gate']}")
    (scratch := site.folder / "scratch").mkdir()
    for victim, status in (("redis-server", 5), ("batchwell", -9)):
        process = site.start(BIN / command[0], *command[1:], TMPDIR=str(scratch))
        until(lambda: "rows/s" in process.log() and committed(output))  # noqa: B023
        assert "running" in site.run("batchwell", "jobs", TMPDIR=str(scratch)).stdout
        family = [me := psutil.Process(process.pid), *me.children(recursive=True)]
        next(member for member in family if member.name() == victim).kill()
        assert process.wait(60) == status
        until(lambda: all(is_gone(member.pid) for member in family))  # noqa: B023
    gate.open()
    assert "No job" in site.run("batchwell", "jobs", TMPDIR=str(scratch)).stdout
    done = site.run(*command, "--json", TMPDIR=str(scratch))
    assert json.loads(done.stdout)["resumed"]
    assert [row["output"] for row in json_lines(output)] == vectors(500)
    assert not list(scratch.glob("batchwell-*.url"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "broken"], "weights.bin is missing"),
        (["--model", "vector"], "Did you mean 'vectors'"),
        (["--column", "\x1b[2Jbody"], "no column"),
    ],
)
def test_a_private_cluster_says_why_it_did_not_start(site, flags, cause):
    done = site.run(*RUN, "--private", *flags)
    assert done.returncode == 1 and cause in done.stderr and "\x1b" not in done.stderr
    assert not list(site.folder.glob("out*"))


def test_a_terminal_gets_a_bar_with_the_rate_and_the_time_left(site):
    site.worker()
    ours, theirs = pty.openpty()
    variables = site.variables(TERM="xterm", COLUMNS="100", CI=None)
    with subprocess.Popen(
        [*RUN, "--param", "row_s=0.005"], cwd=site.folder, env=variables, stderr=theirs
    ):
        os.close(theirs)
        screen = b""
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:  # noqa: PTH123
            while data := terminal.read(4096):
                screen += data
    assert all(part in screen.decode() for part in ("━", " of 500 rows", "rows/s", "left"))
