"""`batchwell load`, `tune`, `profile` and `simulate`, against real workers."""

import json
import signal
from xml.etree import ElementTree

import numpy as np
import pytest
from harness import PROBE, ROOT, new_site, until

from batchwell import InputError, ResultTimeoutError, WireError
from batchwell.celery_ext.app import App
from batchwell.config import profiles
from batchwell.launch import children
from batchwell.store import names
from client.capacity.queries import Queries, Sizes

MODELS = f"""
default_model = "waits"
[models.waits]
predictor = "predictors:Waits"
piece_rows = 1
[models.capped]
predictor = "predictors:Waits"
piece_rows = 1
max_batch_rows = 4
[models.serial]
predictor = "predictors:Waits"
max_batch_rows = 1
{PROBE}"""
# The command, with fewer and shorter trials. `test_search.py` checks the usual steps.
COARSELY = """
from client import cli
from client.capacity import search, tuner

search._LAST_STEP, search._CHECK_STEP, tuner._LEAST_QUERIES = 1.2, 1.4, 20
cli.main()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("capacity")) as site:
        site.configure(MODELS)
        site.worker("cpu")
        yield site


def command(site, line, status=0):
    done = site.run("batchwell", *line.split(), timeout=600)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout) if "--json" in line else done.stdout + done.stderr


def test_gaps_are_exponential_and_a_seed_fixes_everything():
    sizes = Sizes.parse("lognormal:50,0.5", 1024)
    first, again, other = (Queries.plan(sizes, 20_000, 100, seed) for seed in (1, 1, 2))
    assert all(map(np.array_equal, first, again)) and not any(map(np.array_equal, first, other))
    gaps = np.diff(first.due_s)
    assert [gaps.mean(), gaps.std(), np.median(gaps) / np.log(2)] == pytest.approx(
        [0.005] * 3, rel=0.03
    )
    assert (np.median(first.sizes), np.log(first.sizes).std()) == pytest.approx((50, 0.5), rel=0.03)
    normal = Sizes.parse("normal:10,20", 30).draw(1000, np.random.default_rng(0))
    assert (normal.min(), normal.max()) == (1, 30)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "3\n1\n2\n"),
        ("a.txt", "\ufeff3\r\n1\r\n2\r\n\r\n"),
        ("a.csv", "size\n3\n1\n2.0"),
        ("a.csv", "3\n1\n2\n"),
        ("a.json", "[3, 1, 2]"),
    ],
)
def test_sizes_are_replayed_in_order(tmp_path, name, text):
    (path := tmp_path / name).write_text(text)
    assert Sizes.parse(str(path), 1).draw(4, None).tolist() == [3, 1, 2, 3]


@pytest.mark.parametrize(
    "text", ["0", "-1", "1.5", "normal:5", "lognormal:0,1", "normal:nan,1", "no.txt"]
)
def test_a_bad_size_is_refused(text):
    with pytest.raises(InputError, match="--size"):
        Sizes.parse(text, 10)


@pytest.mark.parametrize("text", ["size,note\n3,a\n1,b\n", "3,1\n2,4\n"])
def test_a_file_of_sizes_with_a_second_column_is_refused(tmp_path, text):
    (path := tmp_path / "sizes.csv").write_text(text)
    with pytest.raises(InputError, match="sizes alone"):
        Sizes.parse(str(path), 10)


def test_load_reports_and_sends_the_same_rows_for_a_seed(cluster):
    cluster.write("rows.csv", "id,text\n" + "".join(f"{n},row {n}\n" for n in range(500)))
    logs = cluster.log(), cluster.log()
    for log in logs:
        line = f"load --rate 20 --duration 1 --rows rows.csv --param log={log.params['log']}"
        found = command(cluster, f"{line} --model probe --size normal:3,1 --plot out.svg --json")
    assert sorted(logs[0].rows()) == sorted(logs[1].rows()) and len(set(logs[0].rows())) > 30
    assert (found["queries"], found["answered"], found["errors"], found["simulated"]) == (
        20,
        20,
        0,
        False,
    )
    assert 0 < found["qps"] <= 20 and 0 < found["p50_ms"] <= found["p95_ms"] <= found["p99_ms"]
    assert len(ElementTree.parse(cluster.folder / "out.svg").findall("{*}circle")) == 20
    assert not cluster.keys()


def test_overload_shows_as_a_queue_and_as_timeouts(cluster):
    line = "load --model serial --rate 40 --duration 1 --param call_s=0.05"
    found = command(cluster, f"{line} --json")
    # Two seconds of work arrive in one. A caller who waited for each answer would see 50 ms.
    assert (
        found["p95_ms"] > 800
        and found["qps"] <= 20
        and found["queued_ms"] > 4 * 50 <= 4 * found["model_ms"]
    )
    assert "x ResultTimeoutError" in command(cluster, f"{line} --timeout 0.3")
    assert not cluster.keys()


def test_load_says_when_it_cannot_keep_up(cluster):
    said = command(cluster, "load --rate 1000000 --duration 0.0003 --timeout 0.01")
    assert "The generator did not keep up" in said


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--model probe", "no `example`"),
        ("--model wait", "Did you mean 'waits'"),
        ("--param no=1", "no parameter 'no'"),
        ("--simulate", "No simulated worker"),
        ("--plot no/a.svg", "Cannot write"),
    ],
)
def test_load_stops_at_a_mistake(cluster, line, said):
    assert said in command(cluster, f"load --rate 1 --duration 1000 {line}", status=1)


def test_tune_finds_that_a_costly_call_wants_large_pieces(cluster):
    """With no cap on a micro-batch, the search would raise the rate until the cores were full."""
    flags = "--p95-ms 200 --size 2 --param call_s=0.015 --duration 0.5 --repeats 1"
    done = cluster.run(
        "python", "-c", COARSELY, "tune", "--model=capped", *flags.split(), timeout=600
    )
    assert done.returncode == 0, done.stderr
    said = done.stdout + done.stderr
    assert "Trial 1: piece_rows = 1" in said and "\n[models.capped]\npiece_rows = 256\n" in said
    assert not cluster.keys()


def test_an_impossible_target_is_reported(cluster):
    found = command(cluster, "tune --p95-ms 5 --param call_s=0.01 --json", status=3)
    assert (found["possible"], found["qps"]) == (False, 0) and found["idle_p95_ms"] >= 10


def test_an_interrupted_tune_leaves_the_cluster_as_it_was(cluster):
    tune = cluster.start("batchwell", "tune", "--p95-ms=5000", "--size=4", "--duration=60")
    until(lambda: tune.require_running() or ("Trial 1" in tune.log() and cluster.keys()))
    tune.send_signal(signal.SIGINT)
    assert (tune.wait(60), "Traceback" in tune.log(), cluster.keys()) == (130, False, [])
    assert cluster.client.infer([1] * 4, timings=True)[1].pieces == 4


def test_a_profile_has_the_models_time_for_each_size(cluster):
    command(cluster, "profile -o waits.json --max-size 48 --repeats 3 --param row_s=0.002")
    found = profiles.load(cluster.folder / "waits.json")
    assert (found.model, found.measured, list(found.ms_by_rows)) == (
        "waits",
        True,
        [1, 2, 4, 8, 16, 32, 48],
    )
    assert all(ms >= 2 * rows for rows, ms in found.ms_by_rows.items())
    assert found.ms_by_rows[1] < found.ms_by_rows[48]


def test_a_stored_profile_opens_and_is_interpolated(tmp_path):
    stored = ROOT / "tests/stored/profile-1.json"
    assert [profiles.load(stored).seconds(rows) for rows in (1, 6, 11)] == pytest.approx(
        [0.05, 0.1, 0.15]
    )
    (newer := tmp_path / "newer.json").write_text(
        stored.read_text().replace('"version": 1', '"version": 2')
    )
    with pytest.raises(WireError, match="Upgrade"):
        profiles.load(newer)


def test_simulated_workers_serve_the_generator_and_never_a_real_caller(site):
    site.configure(MODELS.replace("piece_rows = 1", "gpu_min_rows = 5"))
    simulating = site.start(
        "batchwell", "simulate", ROOT / "tests/stored/profile-1.json", "--count=2"
    )
    cpu = site.worker("cpu")
    until(lambda: simulating.require_running() or "Simulating 2 x waits" in simulating.log())
    workers = command(site, "status --json")["workers"]
    assert [(w["device"], w["simulated"]) for w in workers] == [
        ("cpu", False),
        *[("simulated", True)] * 2,
    ]
    assert "simulated (Some GPU, assumed)" in command(site, "status")
    line = "load --rate 5 --duration 1 --size 6"
    found = command(site, f"{line} --simulate --json")
    assert (found["simulated"], found["errors"]) == (True, 0) and found["model_ms"] >= 100
    assert "SIMULATED" in command(site, f"{line} --simulate --plot out.svg")
    assert "SIMULATED" in (site.folder / "out.svg").read_text()
    assert "SIMULATED" in command(site, "tune --p95-ms 0.01 --simulate", status=3)

    assert site.client.infer([7] * 6) == [7] * 6
    with App("control", site.url) as app:
        app.control.add_consumer(names.bulk_queue("waits"), reply=True, limit=3)
    assert site.client.infer([7] * 9000) == [7] * 9000
    with pytest.raises(InputError, match="is simulated"):
        site.client.infer([7], queue="simulated0")
    with App("by name", site.url) as app, pytest.raises(InputError, match="is simulated"):
        app.send_task(names.INFER, ([7],), queue="simulated1").get(60)
    children.stop([cpu])
    for rows in (6, 9000):
        with pytest.raises(ResultTimeoutError, match="No live worker"):
            site.client.infer([7] * rows, "waits", timeout=1)
    children.stop([simulating])
    assert command(site, "status --json")["workers"] == []
