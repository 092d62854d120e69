"""A batch outlives its gateway, its workers and its Redis, and each line has one result."""

import json
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from uuid import uuid4

import psutil
import pytest
from batch_requests import HELD, Caller, numbered, require_numbered
from harness import ROOT, until

from batchwell.batch_api import runner
from benchmarks import batch_chaos

LINES = 400


@pytest.fixture
def site(site):
    site.configure(HELD)
    return site


def gateway(site, store="store"):
    http = site.gateway("--files", store)
    caller = Caller(http)
    caller.process = http.process
    caller.driver = until(psutil.Process(http.process.pid).children)[0]
    return caller


def held(site, caller):
    """A batch that has committed some lines, and whose model waits at line 100."""
    id = caller.start(numbered(LINES, "held"))
    until((site.folder / "open.reached").exists)
    caller.when(id, lambda batch: batch.request_counts.completed)
    return id


def calls(site):
    """How often the model has run each row."""
    log = (site.folder / "calls").read_text()
    return Counter(row for call in map(json.loads, log.splitlines()) for row in call)


def require_whole(caller, id):
    batch, outputs, errors = caller.ended(id)
    assert (batch.status, errors) == ("completed", [])
    require_numbered(outputs, range(LINES))
    return batch


def test_one_of_two_gateways_drives_a_batch_and_both_answer_for_it(site):
    site.start_worker()
    first, second = gateway(site), gateway(site)
    id = held(site, first)
    second.ended(second.start(numbered(3)))  # Its driver has looked at the store meanwhile.
    (site.folder / "open").touch()
    assert require_whole(first, id) == require_whole(second, id)
    assert calls(site) == Counter(range(LINES))


def test_it_goes_on_after_everything_is_killed_and_redis_is_empty(site):
    worker, first = site.start_worker(), gateway(site)
    id = held(site, first)
    for process in (worker, first.process):
        process.kill()
    first.driver.wait(30)
    site.redis.flushall()
    second = gateway(site)
    waiting = until(lambda: [each for each in site.client.jobs() if each.committed])
    assert (waiting[0].id, second.batches.retrieve(id).status) == (id, "in_progress")
    (site.folder / "open").touch()
    site.start_worker()
    require_whole(second, id)
    assert calls(site)[0] == 1


def test_a_driver_that_wakes_after_another_has_ended_its_batch_changes_nothing(s3, site):
    store = f"s3://bucket/{uuid4().hex}"
    site.start_worker()
    first = gateway(site, store)
    id = held(site, first)
    first.driver.send_signal(signal.SIGSTOP)
    try:
        (site.folder / "open").touch()
        ended = require_whole(second := gateway(site, store), id)
    finally:
        first.driver.send_signal(signal.SIGCONT)
    until(lambda: f"{id} waits" in first.process.log())
    assert require_whole(first, id) == ended
    assert [each.id for each in second.files.list(purpose="batch_output")] == [ended.output_file_id]


def test_a_batch_starts_again_if_its_model_changes(site):
    worker, caller = site.start_worker(), gateway(site)
    id = held(site, caller)
    worker.kill()
    site.write("revision", "10")
    (site.folder / "open").touch()
    site.start_worker()
    _, outputs, _ = caller.ended(id)
    firsts = [each["response"]["body"]["data"][0]["embedding"][0] for each in outputs]
    assert firsts == [10 * n for n in range(LINES)]


def test_batches_wait_for_a_worker_and_for_their_turn(site):
    caller = gateway(site)
    ids = [caller.start(numbered(101, "held")) for _ in range(runner.AT_ONCE + 2)]
    until(
        lambda: sum(each.waiting == "No worker is up." for each in site.client.jobs()) == len(ids)
    )
    assert caller.batches.cancel(ids[0]).status == "cancelling"
    batch, outputs, errors = caller.ended(ids[0])
    assert (batch.status, outputs, len(errors)) == ("cancelled", [], 101)

    site.start_worker()
    expected = Counter(cancelled=1, running=runner.AT_ONCE, queued=1)
    until(lambda: Counter(each.state for each in site.client.jobs()) == expected)
    assert caller.ended(caller.start(numbered(3)))[0].status == "completed"
    (site.folder / "open").touch()
    for id in ids[1:]:
        require_numbered(caller.ended(id)[1], range(101))


STORED = ROOT / "tests/stored/batch-running-1"
"""A store whose gateway was killed: `held` had committed some of 120 lines."""


def restore(site, expires_in_s):
    shutil.copytree(STORED, site.folder / "store")
    (folder,) = (site.folder / "store/running").iterdir()
    for record in (*folder.glob("*.json"), *site.folder.glob("store/files/*.json")):
        expiry = {"expires_at": int(time.time()) + expires_in_s}
        record.write_text(json.dumps(json.loads(record.read_text()) | expiry))
    manifest = json.loads((folder / "job.partial/manifest.json").read_text())
    return folder, manifest["counts"]["rows"]


def test_a_stored_batch_goes_on_from_its_checkpoint(site):
    folder, committed = restore(site, 3600)
    (site.folder / "open").touch()
    site.start_worker()
    require_numbered(gateway(site).ended(folder.name)[1], range(120))
    assert 0 < committed == min(calls(site))


def test_an_expired_batch_keeps_what_it_finished(site):
    folder, committed = restore(site, -1)
    batch, outputs, errors = gateway(site).ended(folder.name)
    assert (batch.status, batch.completed_at) == ("expired", None) and batch.expired_at
    require_numbered(outputs, range(committed))
    assert [(each["custom_id"], each["error"]["code"]) for each in errors] == [
        (f"id-{n}", "batch_expired") for n in range(committed, 120)
    ]


def test_a_batch_whose_checkpoint_is_damaged_starts_again(site):
    folder, _ = restore(site, 3600)
    min(folder.glob("job.partial/*.arrow")).write_bytes(b"damaged")
    (site.folder / "open").touch()
    site.start_worker()
    require_numbered(gateway(site).ended(folder.name)[1], range(120))


def test_an_outcome_that_was_settled_is_published_by_the_next_driver(site):
    folder, committed = restore(site, -1)
    (obstacle := site.folder / "store/batches").symlink_to("nowhere")
    first = gateway(site)
    until(lambda: f"{folder.name} waits" in first.process.log())
    first.process.kill()
    first.driver.wait(30)
    obstacle.unlink()
    batch, outputs, _ = (second := gateway(site)).ended(folder.name)
    require_numbered(outputs, range(committed))
    published = {each.id for each in second.files.list(purpose="batch_output")}
    assert published == {batch.output_file_id, batch.error_file_id}


def test_a_short_run_of_random_kills():
    command = [sys.executable, "-m", "benchmarks.batch_chaos", "--kills=4", "--seed=1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "lost: 0, doubled: 0, wrong: 0, hung: 0" in done.stdout
    assert "completed: 0" not in done.stdout


def test_its_judge_sees_each_kind_of_wrong_result():
    def result(line, *inputs):
        data = [{"embedding": [n, 2 * n]} for n in inputs]
        return json.dumps({"custom_id": str(line), "response": {"body": {"data": data}}})

    def failure(line, error=None):
        return json.dumps({"custom_id": str(line), "error": error})

    def judged(outputs, errors):
        return +batch_chaos.judge(2, False, outputs, errors)

    assert judged([result(1, 3, 4)], [failure(0)]) == {}
    assert judged([], [failure(0)]) == {"lost": 1}
    assert judged([result(1, 3, 4)] * 2, [failure(0)]) == {"doubled": 1}
    assert judged([result(1, 4, 3)], [failure(0)]) == {"wrong": 1}
    assert judged([], [failure(0, {"code": "batch_cancelled"}), failure(1)]) == {"wrong": 2}
