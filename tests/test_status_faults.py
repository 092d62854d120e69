"""What the status page and the commands say when workers, the gateway or Redis have gone."""

import json
import signal
import time
from contextlib import ExitStack

import msgspec
import pytest
from harness import PROBE, new_site, until
from playwright.sync_api import expect
from screens import opened
from stored_work import revive_workers

from batchwell import JobReport
from batchwell.launch.redis_server import private_redis
from batchwell.results import job_list
from batchwell.store.registry import LOST_S, Registry
from batchwell.store.reports import Reports
from batchwell.system.ports import free_port
from client import queue_depths
from client.gateway.history import History

MODELS = f"""{PROBE}queues = ["gpu0"]
[models.echo]
predictor = "predictors:Echo"
queues = ["gpu1"]
"""


def status(site):
    return json.loads(site.run("batchwell", "status", "--json").stdout)


def test_a_killed_worker_is_lost_until_it_comes_back(site, browser):
    site.configure(MODELS)
    _, second = site.workers("gpu0", "gpu1")
    name, model = site.report(second).name, '#models tr[data-key="echo"]'
    site.client.infer([1] * 7, "echo")
    with opened(browser, site.gateway().url) as screens:
        screens.show(f'{model} [data-label="Rows"]', "7")
        second.kill()
        screens.show(f'#workers tr[data-key="{name}"]', "lost")
        screens.show("#figures", "1 of 2", "1 lost")
        screens.show(model, "unserved", "0 of 1")
        screens.show(f'{model} [data-label="Rows"]', "7")
        screens.require_fit()
        printed = site.run("batchwell", "status").stdout
        assert f"{name} is lost" in printed and "No worker serves echo." in printed

        second = site.worker("gpu1")
        site.client.infer([1] * 2, "echo")
        screens.show("#figures", "2 of 2")
        screens.show(f'{model} [data-label="Rows"]', "9")

        second.send_signal(signal.SIGTERM)
        screens.show("#figures", "1 of 1")
        screens.show(model, "unserved")
        assert status(site)["lost"] == []


def test_a_job_waits_for_a_worker_and_an_outage_leaves_the_last_state(tmp_path, browser):
    port, redis = free_port(), ExitStack()
    redis.enter_context(private_redis(port))
    with redis, new_site(tmp_path, f"redis://127.0.0.1:{port}/0") as site:
        worker = site.worker()
        job = site.client.submit([1] * 248, "probe", queue="gpu3")
        site.client.submit([1] * 4000, "probe", {"sleep": 0.2})
        worker.send_signal(signal.SIGTERM)
        worker.wait()
        http = site.gateway()  # It has never seen a worker.
        found = status(site)
        assert found["queues"]["batchwell.bulk.probe@gpu3"] == 31
        assert found["unserved_queues"] == ["batchwell.bulk.probe", "batchwell.bulk.probe@gpu3"]
        assert "probe@gpu3 is waiting for a worker" in site.run("batchwell", "status").stdout
        assert [each.state for each in site.client.jobs()] == ["waiting"] * 2
        assert "Waiting for a worker" in site.run("batchwell", "jobs").stdout

        def show_the_job(screens):
            screens.show(f'#jobs [data-key="{job.id}"] .badge', "waiting for a worker")
            screens.show('#queues [data-key$="@gpu3"]', "waiting for a worker", "31")
            screens.show('#models [data-key="probe"]', "unserved")
            screens.require_fit()

        with opened(browser, http.url) as screens:
            show_the_job(screens)
            assert not any(page.locator(".good").count() for page in screens)
            redis.close()
            screens.show("#trouble", "Cannot use Redis", "These figures are old")
            screens[1].reload()  # The gateway remembers, and not only the page.
            show_the_job(screens)
            screens.show("body.old #workers", "No worker was up")
        with opened(browser, site.gateway().url) as screens:
            screens.show("#trouble", "Nothing is known")
            screens.show("#jobs", "Not known")
            screens.require_fit()
            screens[0].get_by_role("link", name="API").click()
            expect(screens[0].locator("#models")).to_have_text("Not known.")


@pytest.mark.parametrize("state", ["queued", "running", "interrupted"])
def test_a_detached_job_waits_for_a_worker_too(site, state):
    report = JobReport(id="file-1", state=state, model="probe", detached=True)
    Reports(site.redis).publish(report, "driver", ttl=60)
    assert [(each.state, each.ended) for each in site.client.jobs()] == [("waiting", None)]


def test_a_report_of_release_0_1_is_listed_without_its_messages(site):
    said = "Row 0: Model 'probe' failed: ValueError: a secret"
    spent = (
        f"1,920 of 1,920 rows have failed, and --max-errors is 10%. They are listed in e. {said}"
    )
    for id, error in enumerate([spent, said]):
        report = JobReport(id=str(id), state="failed", error=error, notes=[said])
        Reports(site.redis).publish(report, "driver", ttl=60)
    assert [each.error for each in site.client.jobs()] == [spent, said]
    listed = job_list.for_anyone(site.client._app.store)
    assert [(each.failed, each.error, each.notes) for each in listed] == [
        (1920, "1,920 of 1,920 rows have failed. ValueError on row 0.", []),
        (0, "It failed.", []),
    ]


def test_a_survey_of_the_queues_does_not_read_every_job(site):
    revive_workers(site)
    for _ in range(200):
        site.client.submit([1] * 80, "doubles")

    def reads():
        return site.redis.statistics("commandstats").get("cmdstat_hmget", {"calls": 0})["calls"]

    before, queues = reads(), queue_depths.survey(site.client._app, [])
    assert reads() - before == 50
    assert [queue.name for queue in queues if queue.depth] == ["batchwell.bulk.doubles"]


def test_a_lost_worker_is_set_aside_and_then_forgotten(site):
    revive_workers(site)
    registry, (cpu, gpu) = Registry(site.redis), site.reports()

    def age(report, seconds, **changes):
        old = msgspec.structs.replace(report, seen=time.time() - seconds, **changes)
        site.redis.hset("batchwell:workers", report.name, msgspec.json.encode(old))
        registry.read()
        return [each.name for each in registry.lost()]

    assert age(cpu, 10, state="stopping") == []
    assert age(gpu, 10) == age(gpu, 100) == [gpu.name]
    assert not site.redis.hexists("batchwell:workers", gpu.name)
    assert age(gpu, 0) == []
    registry.withdraw(gpu)
    assert registry.lost() == [] and registry.former_models() >= set(gpu.models)
    assert age(gpu, LOST_S + 1) == [] and not site.redis.exists("batchwell:lost")


def test_a_models_total_outlives_reloads_and_restarts(site):
    revive_workers(site)
    worker, history = until(site.reports)[1], History()
    totals = []
    for pid, rows in [(1, 10), (1, 15), (1, 2), (2, 4), (1, 2)]:
        worker.pid, worker.models["doubles"].rows = pid, rows
        history.count(0, [worker])
        totals.append(history.totals["doubles"]["rows"])
    assert totals == [10, 15, 17, 21, 21]
