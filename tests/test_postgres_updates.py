"""Jobs that run again on a Postgres table: what they reuse, replace, delete and resume."""

import json
import os
from unittest import mock

import pyarrow.parquet as pq
import pytest
import tiny
from harness import DESCRIBES, FILE_MODELS, new_site
from postgres import runner, stored
from rows import vectors

from batchwell import InputError
from batchwell.errors import ErrorBudgetError
from batchwell.files.postgres.sink import PostgresSink


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("postgres_updates")) as site:
        tiny.save(site.folder / "model", "bert")
        bert = '[models.bert]\nkind = "embed"\nsource = "./model"\nprecision = "fp32"'
        site.configure(FILE_MODELS + DESCRIBES + bert)
        site.worker()
        yield site


@pytest.fixture
def run(cluster, database):
    return runner(cluster.client, database)


def test_the_files_of_a_folder_that_cannot_be_read_are_not_gone(run, database, tmp_path):
    for n, name in enumerate(["open", "shut"]):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.txt").write_text(f"row {n}")
    options, scandir = {"key": "path", "column": None, "update": True}, os.scandir
    run(tmp_path, **options)

    def refusing(path):  # Root reads a folder whatever its mode.
        if str(path).endswith("shut"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    for input in (tmp_path, tmp_path / "**/*.txt"):
        with mock.patch("os.scandir", refusing), pytest.raises(InputError, match="Cannot list"):
            run(input, **options)
    assert database.run("SELECT path FROM out ORDER BY 1") == [("open/a.txt",), ("shut/a.txt",)]


def test_an_update_after_a_plain_run_writes_only_what_changed(run, cluster, database):
    params = (log := cluster.log()).params
    run(params=params)
    with pytest.raises(InputError, match="give --update"):
        run(params=params)
    versions = dict(database.run("SELECT id, xmin::text FROM out"))
    database.run("UPDATE docs SET text = 'row 77' WHERE id = 7; DELETE FROM docs WHERE id = 2")
    database.run("INSERT INTO docs VALUES (20, 'row 2')")
    assert "no row is deleted" in run(params=params, update=True, limit=3).notes[-1]
    assert 2 in stored(database)
    report = run(params=params, update=True)
    assert (report.reused, log.rows()[10:]) == (9, [77])
    assert stored(database) == {
        n: [t, 2 * t] for n, t in database.run("SELECT id, substr(text, 5)::int FROM docs")
    }
    now = database.run("SELECT id, xmin::text FROM out ORDER BY id")
    assert [id for id, version in now if versions.get(id) != version] == [7, 20]


def test_a_document_that_became_shorter_loses_its_later_passages(run, database, tmp_path):
    paragraphs = [f"the ferry {n} leaves at dawn and nobody came ." for n in range(12)]
    database.run("UPDATE docs SET text = %s WHERE id < 3", "\n\n".join(paragraphs))
    options = {"model": "bert", "split": 40}
    before = run(**options).done
    database.run("UPDATE docs SET text = %s WHERE id = 0", "\n\n".join(paragraphs[:4]))
    database.run("UPDATE docs SET text = '' WHERE id = 1")
    assert run(update=True, limit=3, **options).reused  # With --limit, the end deletes nothing.
    assert run(output=tmp_path / "fresh.parquet", **options).done < before
    fresh = pq.read_table(tmp_path / "fresh.parquet").to_pydict()
    found = database.run(
        "SELECT id, passage_index, passage, passage_end, output::real[] FROM out ORDER BY 1, 2"
    )
    for name, values in zip(
        ["id", "passage_index", "passage", "passage_end"], zip(*found, strict=True), strict=False
    ):
        assert list(values) == fresh[name]
    for row, expected in zip(found, fresh["output"], strict=True):
        assert row[-1] == (expected and pytest.approx(expected, abs=1e-5))
    with pytest.raises(InputError, match=r"made it with the key \(id, passage_index\).*Drop"):
        run(update=True, pool="mean", **options)
    run(table="pooled", pool="mean", **options)
    assert len(stored(database, "pooled")) == 10
    database.run("CREATE TABLE words (id int PRIMARY KEY, output text)")
    with pytest.raises(InputError, match="the model gives vectors"):
        run(table="words", model="bert")


def stop_after_a_section(run, **options):
    commit = PostgresSink.commit

    def commit_and_stop(*arguments):
        commit(*arguments)
        raise KeyboardInterrupt

    with (
        mock.patch.object(PostgresSink, "commit", commit_and_stop),
        pytest.raises(KeyboardInterrupt),
    ):
        run(**options)


def test_a_job_that_splits_resumes_after_its_last_whole_document(run, database):
    database.run("UPDATE docs SET text = repeat(text || ' leaves at dawn . ', 40)")
    options = {"model": "bert", "split": 40, "window": 20}
    rows = "SELECT id, passage_index, passage FROM {} ORDER BY 1, 2"
    run(table="whole", **options)
    for _ in range(3):
        stop_after_a_section(run, **options)
        done = database.run(rows.format("out"))
        assert done == database.run(rows.format(f"whole WHERE id <= {done[-1][0]}"))
    assert run(**options).resumed == len(done)
    assert database.run(rows.format("out")) == database.run(rows.format("whole"))


def test_an_update_of_passages_that_is_stopped_leaves_only_whole_documents(run, database):
    database.run("UPDATE docs SET text = repeat(text || ' leaves at dawn . ', 30)")
    options = {"model": "bert", "split": 40, "window": 10}

    def documents(table):
        passages = "array_agg((passage, output IS NULL)::text ORDER BY passage_index)"
        return dict(database.run(f"SELECT id, {passages} FROM {table} GROUP BY id"))

    run(**options)
    old = documents("out")
    database.run("UPDATE docs SET text = repeat('nobody came ' || id || ' . ', 12 * id)")
    database.run("DELETE FROM docs WHERE id = 4")
    run(table="fresh", **options)
    new = documents("fresh")
    for _ in range(3):
        stop_after_a_section(run, update=True, **options)
        assert all(documents("out")[id] in (old[id], new.get(id)) for id in old)
    assert run(update=True, **options).resumed and documents("out") == new
    pairs = "out o JOIN fresh f USING (id, passage_index)"
    assert database.value(f"SELECT max(o.output <-> f.output) FROM {pairs}") < 1e-4


def test_nothing_is_reused_from_other_parameters_even_after_a_partial_run(run, database):
    run()
    report = run(params={"scale": 2}, update=True, limit=4)
    assert report.reused == 0 and "Nothing is reused" in report.notes[0]
    assert run(params={"scale": 2}, update=True).reused == 4
    assert stored(database) == {n: [2 * n, 4 * n] for n in range(10)}


@pytest.mark.parametrize(
    ("change", "reused"),
    [
        ("DROP TABLE out", 0),
        ("TRUNCATE out; INSERT INTO out SELECT *, '[5,5]' FROM docs", 0),
        ("DROP TABLE out; CREATE TABLE out (id int PRIMARY KEY, output vector(2))", 0),
        ("UPDATE out SET output = '[5,5]' WHERE id = 1; DELETE FROM out WHERE id = 2", 8),
        ("DROP TABLE batchwell_out__output_rows", 0),
        ("ALTER TABLE out DROP output", 0),
        ("VACUUM FULL out", 10),
    ],
)
def test_what_others_have_changed_is_not_reused(run, database, change, reused):
    run()
    database.run(change)
    assert run(update=True).reused == reused
    assert list(stored(database).values()) == vectors(10)


def test_a_table_that_a_job_made_can_be_read_and_written_at_once(run, database):
    run()
    database.run("UPDATE out SET text = 'row 5' WHERE id = 0")
    run(from_table="out", update=True)
    assert database.run("SELECT text, output::text FROM out WHERE id = 0") == [("row 5", "[5,10]")]


def test_only_a_table_that_is_owned_loses_rows(run, database):
    database.run("CREATE EXTENSION vector; CREATE TABLE out (id bigint UNIQUE, output halfvec(2))")
    database.run("INSERT INTO out VALUES (99, NULL)")
    assert "no column 'text'" in run().notes[0]
    database.run("DELETE FROM docs WHERE id = 9")
    for options in ({"update": True}, {"overwrite": True}):
        assert "They were left" in run(**options).notes[-1]
        assert len(stored(database)) == 11
    assert run(update=True, own_table=True).reused == 9
    assert stored(database) == dict(enumerate(vectors(9)))


def test_overwrite_replaces_its_own_table_with_another_models_rows(run, database):
    run()
    database.run("DELETE FROM docs WHERE id > 0")
    run(model="describes", overwrite=True, keep=[])
    assert database.run("TABLE out") == [(0, None, None, "str", 5)]


def test_a_job_that_gives_up_lists_its_failures_and_tries_them_again(run, database):
    database.run("INSERT INTO docs SELECT n, 'bad' FROM generate_series(10, 59) n")
    with pytest.raises(ErrorBudgetError, match="batchwell_out__output_rows"):
        run(max_errors=20, window=9)
    errors = "SELECT count(batchwell_error) FROM batchwell_out__output_rows"
    assert database.value(errors) > 20
    database.run("UPDATE docs SET text = 'row ' || id")
    report = run()
    assert report.resumed and not report.failed and not database.value(errors)
    assert list(stored(database).values()) == vectors(60)


def test_an_empty_input_makes_an_empty_table_but_only_overwrite_empties_one(run, database):
    assert run(update=True, limit=0).done == 0 and database.run("TABLE out") == []
    assert run(update=True).done == 10
    database.run("ALTER TABLE docs RENAME TO away; CREATE TABLE docs (LIKE away)")
    with pytest.raises(InputError, match="The input has no rows"):
        run(update=True, own_table=True)
    assert list(stored(database).values()) == vectors(10)
    assert run(update=True, from_table="away").reused == 10
    assert run(overwrite=True).done == 0 and database.run("TABLE out") == []
    assert run(update=True).done == run(update=True, table="new").done == 0


def test_a_job_does_not_delete_all_that_another_input_has_written(run, database):
    run(query="SELECT * FROM docs WHERE id < 5")
    other = "SELECT * FROM docs WHERE id >= 5"
    for _ in range(2):
        with pytest.raises(InputError, match="none of its 5 rows"):
            run(query=other, update=True)
        assert list(stored(database).values()) == vectors(10)
    assert run(query=other, overwrite=True).resumed == 5
    assert list(stored(database)) == [5, 6, 7, 8, 9]
    run(query="SELECT * FROM docs WHERE id IN (4, 5)", update=True)
    assert list(stored(database)) == [4, 5]


def test_a_table_that_a_job_made_follows_its_input_to_wider_types(run, database, tmp_path):
    database.run("ALTER TABLE docs ALTER text TYPE varchar(5), ADD price numeric(3,1) DEFAULT 1")
    run()
    database.run(
        "ALTER TABLE docs ALTER id TYPE bigint, ALTER text TYPE varchar(9),"
        " ALTER price TYPE numeric(5,3); INSERT INTO docs VALUES (2^40, 'row 1000', 1.234)"
    )
    assert run(update=True).reused == 10
    rows = "SELECT id, text, price FROM {} ORDER BY id"
    assert database.run(rows.format("out")) == database.run(rows.format("docs"))
    for price in (1, 1.5):
        (tmp_path / "in.jsonl").write_text(json.dumps({"id": 1, "text": "row 1", "price": price}))
        run(tmp_path / "in.jsonl", table="priced", update=True)
        assert database.value("SELECT price FROM priced") == price
