"""New versions of a model, loaded while the old one serves."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from harness import until
from rows import committed, json_lines

from batchwell import LostError
from batchwell.launch import children

WEIGHTED = '[models.m]\npredictor = "predictors:Weighted"\nchunk_rows = 10\n'
SOURCED = f'{WEIGHTED}source = "model"\n'


def weigh(site, weight):
    (site.folder / "model").mkdir(exist_ok=True)
    site.write("model/weight", str(weight))


def answer(site, model="m"):
    return site.client.infer([0], model, timeout=60)[0]


def test_no_request_fails_through_a_reload_and_a_broken_version_changes_nothing(site):
    weigh(site, 1)
    site.configure(SOURCED)
    workers, is_over = site.workers("gpu0", "gpu1"), threading.Event()

    def call():
        return {answer(site) for _ in iter(is_over.is_set, True)}

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(call) for _ in range(2)]
        try:
            weigh(site, "half of a fi")
            broken = site.run("batchwell", "reload")
            assert broken.returncode == 1 and "invalid literal" in broken.stderr
            assert "did not reload" in site.run("batchwell", "status").stdout
            assert answer(site) == 1
            weigh(site, 2)
            assert site.run("batchwell", "reload", "m").returncode == 0
            assert answer(site) == 2 and not any(r.reload_errors for r in site.reports())
        finally:
            is_over.set()
        assert set.union(*(caller.result() for caller in callers)) == {1, 2}
    until(lambda: all(len(psutil.Process(worker.pid).children()) == 1 for worker in workers))


def test_jobs_keep_to_the_version_that_they_began_with(site):
    weigh(site, 1)
    # No `source`, so that both versions claim one revision.
    line = '[models.line]\nkind = "pipeline"\nsteps = ["m"]\nchunk_rows = 10\n'
    site.configure(f'{WEIGHTED}options = {{ weights = "model/weight" }}\n{line}')
    worker, output, slow = site.worker(), site.folder / "out.jsonl", {"slow_while": "hold"}
    site.write("in.json", str(rows := list(range(300))))
    site.write("hold", "")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(
            site.client.run, site.folder / "in.json", output, "m", slow, window=30
        )
        jobs = [site.client.submit(rows, "line", {"m": slow}), site.client.submit(rows, "m", slow)]
        until(lambda: committed(output) and all(job.progress().done for job in jobs))
        weigh(site, 2)
        assert site.run("batchwell", "reload").returncode == 0
        assert answer(site) == 2 and site.reports()[0].models["m"].older
        assert not running.done() and {job.progress().state for job in jobs} == {"pending"}
        (site.folder / "hold").unlink()
        running.result(60)
    assert [job.get(60) for job in jobs] == [[1] * 300] * 2
    assert [row["output"] for row in json_lines(output)] == [1] * 300
    assert site.client.infer(rows, "m", timeout=60) == [2] * 300
    until(lambda: len(psutil.Process(worker.pid).children()) == 1)


def test_a_job_fails_rather_than_go_on_with_a_restarted_workers_version(site):
    weigh(site, 1)
    site.configure(SOURCED)
    worker = site.worker()
    job = site.client.submit(list(range(2000)), "m", {"row_s": 0.01})
    until(lambda: job.progress().done)
    children.stop([worker])
    weigh(site, 2)
    site.worker()
    with pytest.raises(LostError, match="which no worker holds"):
        job.get(60)


def test_a_watched_folder_and_config_are_followed(site):
    weigh(site, 1)
    site.configure(f"watch = true\n{SOURCED}")
    site.worker()
    weigh(site, 2)
    until(lambda: answer(site) == 2)
    site.configure("watch = tr")
    until(lambda: "TOML" in site.reports()[0].reload_errors.get("config", ""))
    site.configure(
        f'watch = true\nlease_s = 9\n{SOURCED}[models.new]\nkind = "pipeline"\nsteps = ["m"]'
    )
    until(lambda: "new" in site.reports()[0].models)
    time.sleep(0.06)  # The age at which a caller renews its view of the workers.
    assert answer(site, "new") == 2 and site.client.infer([0] * 300, "new", timeout=60) == [2] * 300
    assert "restart: lease_s" in site.reports()[0].reload_errors["config"]


def test_a_pipeline_switches_only_once_its_new_step_is_served(site):
    weigh(site, 1)
    site.configure(f'[models.line]\nkind = "pipeline"\nsteps = ["m"]\n{SOURCED}')
    site.worker()
    new = f'[models.line]\nkind = "pipeline"\nsteps = ["echo"]\n{SOURCED}[models.echo]\n'
    site.configure(new + 'predictor = "predictors:FailsToLoad"')
    assert "needs 'echo'" in site.run("batchwell", "reload", "line").stderr
    assert answer(site, "line") == 1
    site.configure(new.replace("echo", "mended") + 'predictor = "predictors:Echo"')
    assert site.run("batchwell", "reload", "line").returncode == 0
    assert answer(site, "line") == 0 and not site.reports()[0].reload_errors
