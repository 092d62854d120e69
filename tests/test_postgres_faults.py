"""Jobs with Postgres that are stopped, in every way, and run again."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
import pytest
from harness import FILE_MODELS, new_site, until
from rows import json_lines

from batchwell import CancelledError, InputError
from batchwell.celery_ext.app import App
from batchwell.config.roots import Roots
from batchwell.files import job, plan


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("postgres_faults")) as site:
        site.configure(FILE_MODELS)
        site.worker()
        yield site


def fill(database, rows):
    database.run("CREATE TABLE docs (id integer PRIMARY KEY, text text)")
    database.run("INSERT INTO docs SELECT n, 'row ' || n FROM generate_series(1, %s::int) n", rows)


def progress(database):
    """The pass, and its committed rows."""
    with suppress(psycopg.errors.UndefinedTable):
        state = database.value("SELECT state FROM batchwell_out__output_job")
        return state["number"], state["manifest"]["counts"]["rows"]
    return 0, 0


def is_right(database):
    expected = "SELECT id, text, ARRAY[n, 2 * n] FROM docs, CAST(substr(text, 5) AS real) n"
    found = database.run("SELECT id, text, output::real[] FROM out ORDER BY id")
    return found == database.run(f"{expected} ORDER BY id")


def stop_halfway(site, input, output, **options):
    """Returns the options with which it goes on."""
    gate = site.gate()
    options |= {"params": gate.params, "window": 30}

    def stop(report):
        if report.committed and not report.has_ended:
            raise CancelledError

    with pytest.raises(CancelledError):
        site.client.run(input, output, on_progress=stop, **options)
    gate.open()
    return options


def test_kills_during_a_run_and_an_update_change_nothing(cluster, database):
    fill(database, 2500)
    ends = [database.url, "-o", database.url, "--from-table=docs", "--table=out", "--key=id"]
    command = ["batchwell", "run", *ends, "--window=90", "--param=row_s=0.0005"]
    chance = random.Random(0)
    for flags, kills in (([], 2), (["--update"], 4)):
        for _ in range(kills):
            before, process = progress(database), cluster.start(*command, *flags)
            until(lambda: progress(database) > before or process.require_running())  # noqa: B023
            time.sleep(chance.uniform(0, 0.02))
            process.kill()
            assert process.wait(60) in (-signal.SIGKILL, 0)  # An update may end, and another begin.
        assert cluster.run(*command, *flags).returncode == 0
        assert is_right(database)
        database.run("DELETE FROM docs WHERE id % 7 = 0")
        database.run("INSERT INTO docs SELECT min(id) - 1, 'row 1' FROM docs")
        database.run("UPDATE docs SET text = 'row ' || id + 5000 WHERE id % 2 = 0")


def test_a_resume_goes_by_key_in_a_table_that_has_changed(cluster, database, tmp_path):
    fill(database, 150)
    output = tmp_path / "out.jsonl"
    options = stop_halfway(cluster, database.url, output, table="docs", key="id")
    database.run("DELETE FROM docs WHERE id IN (1, 140); INSERT INTO docs VALUES (200, 'row 200')")
    assert cluster.client.run(database.url, output, **options).resumed
    assert [(row["id"], row["output"][0]) for row in json_lines(output)] == [
        (n, n) for n in [*range(1, 140), *range(141, 151), 200]
    ]


def test_a_stopped_update_resumes_only_if_its_input_is_as_it_was(cluster, database):
    fill(database, 150)
    ends, names = (database.url, database.url), {"from_table": "docs", "table": "out", "key": "id"}
    options = stop_halfway(cluster, *ends, update=True, **names)
    assert cluster.client.run(*ends, **options).resumed
    database.run("DROP TABLE out")
    options = stop_halfway(cluster, *ends, update=True, **names)
    database.run("UPDATE docs SET text = 'row 77' WHERE id = 1; DELETE FROM docs WHERE id = 2")
    database.run("UPDATE docs SET id = 0 WHERE id = 150")
    report = cluster.client.run(*ends, **options)
    assert "the input has changed" in report.notes[0] and report.reused > 1
    assert is_right(database)


def test_without_a_key_a_resume_is_refused(cluster, database, tmp_path):
    fill(database, 150)
    options = stop_halfway(cluster, database.url, tmp_path / "out.csv", table="docs")
    with pytest.raises(InputError, match="--key"):
        cluster.client.run(database.url, tmp_path / "out.csv", **options)
    assert (
        cluster.client.run(database.url, tmp_path / "out.csv", restart=True, **options).done == 150
    )


@pytest.mark.parametrize(
    "change", ["TRUNCATE out", "DROP TABLE out", "UPDATE out SET output = NULL"]
)
def test_a_table_that_lost_its_rows_is_not_resumed(cluster, database, change):
    fill(database, 150)
    ends = database.url, database.url
    options = stop_halfway(cluster, *ends, from_table="docs", table="out", key="id")
    with pytest.raises(InputError, match=r"Cannot resume.*keep was not set"):
        cluster.client.run(*ends, keep=[], **options)
    database.run(change)
    assert cluster.client.run(*ends, **options).resumed == 0
    assert is_right(database)


def test_one_writer_reads_one_snapshot_and_keeps_what_others_write(cluster, database):
    fill(database, 400)
    database.run("CREATE EXTENSION vector; ALTER TABLE docs ADD output vector(2)")
    gate, ends = cluster.gate(), (database.url, database.url)
    options = {"from_table": "docs", "table": "docs", "key": "id", "column": "text"}
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(cluster.client.run, *ends, params=gate.params, window=30, **options)
        gate.await_arrival()
        database.run(
            "UPDATE docs SET text = 'row 7' WHERE id = 399; DELETE FROM docs WHERE id = 400"
        )
        try:
            with pytest.raises(InputError, match="Another job is writing"):
                cluster.client.run(*ends, update=True, **options)
        finally:
            gate.open()
        assert first.result().done == 400
    assert database.run("SELECT text, output::text FROM docs WHERE id > 398") == [
        ("row 7", "[399,798]")
    ]


def test_a_lost_connection_stops_the_command_and_the_same_one_resumes(cluster, database):
    fill(database, 300)
    gate = cluster.gate()
    ends = [database.url, "-o", database.url, "--from-table=docs", "--table=out", "--key=id"]
    command = ["batchwell", "run", *ends, "--window=30", f"--param=gate={gate.params['gate']}"]
    process = cluster.start(*command)
    gate.await_arrival()
    database.run(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
        " WHERE application_name = 'batchwell'"
    )
    gate.open()
    assert process.wait(60) == 5 and "The same command goes on" in process.log()
    assert "Resuming after" in cluster.run(*command).stderr
    assert is_right(database)


def test_a_worker_that_is_sent_such_a_job_does_not_connect(cluster, database, tmp_path):
    fill(database, 1)
    roots = Roots.of("roots", ["/", "postgresql://"], tmp_path)
    to_do = plan.make(database.url, tmp_path / "out.csv", table="docs")
    with (
        App("batchwell", cluster.url) as app,
        pytest.raises(InputError, match="cannot be detached"),
    ):
        job.run(app, to_do, access=job.Access(roots, roots))
