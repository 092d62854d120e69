"""`Client.run`, from the input to the output, when nothing dies."""

import csv
import datetime
import decimal
import gzip
import json
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import DESCRIBES, FILE_MODELS, PROBE, new_site, until
from rows import beside, json_lines, numbered, vectors, write_csv

from batchwell import CancelledError, ErrorBudgetError, InputError, UnknownModelError
from batchwell.files.output import destination
from batchwell.storage import text


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("files")) as site:
        site.configure(
            f'{FILE_MODELS}{DESCRIBES}{PROBE}[models.echo]\npredictor = "predictors:Echo"'
            '\n[models.divides]\npredictor = "predictors:Divides"'
        )
        site.workers("gpu0", "gpu1")
        yield site


@pytest.fixture
def run(cluster):
    yield cluster.client.run
    until(
        lambda: not cluster.keys("batchwell:payload:", "batchwell:record:", "batchwell:sections:")
    )


def texts(path, *values):
    return write_csv(path, [{"id": n, "text": value} for n, value in enumerate(values)])


def test_every_row_has_its_own_output_in_order(run, tmp_path):
    output = tmp_path / "new" / "out.parquet"
    report = run(numbered(tmp_path / "in.csv", 30_000), output)
    table = pq.read_table(output)
    assert table.schema.types == [pa.string(), pa.string(), pa.list_(pa.float32(), 2)]
    assert table["id"].to_pylist() == [f"{n:05}" for n in range(30_000)]
    assert table["output"].to_pylist() == vectors(30_000)
    assert (report.state, report.done, report.total, report.failed) == ("done", 30_000, 30_000, 0)
    assert sorted(path.name for path in output.parent.iterdir()) == [
        "out.parquet",
        "out.parquet.manifest.json",
    ]
    manifest = json.loads(beside(output, "manifest.json").read_text())
    assert (manifest["version"], manifest["state"], manifest["counts"]["rows"]) == (
        1,
        "complete",
        30_000,
    )
    assert manifest["model"]["revision"] and manifest["input"]["fingerprint"]


def test_bad_and_empty_rows_keep_their_places_in_every_format(run, tmp_path):
    input = texts(tmp_path / "in.csv", "row 1", "bad", " ", "row 4 goes on and on and on")
    expected = [[1, 2], None, None, [4, 8]]
    for name in ("out.parquet", "out.jsonl.gz", "out.csv", "out.npy"):
        report = run(input, tmp_path / name, column="text")
        assert (report.done, report.failed, report.empty, report.truncated) == (4, 1, 1, 1)
        (error,) = json_lines(beside(tmp_path / name, "errors.jsonl"))
        assert (error["row"], error["error"], error["input"]) == (1, "PredictorError", "bad")
        assert "failed: ValueError: a bad text" in error["cause"]
    assert pl.read_parquet(tmp_path / "out.parquet")["output"].to_list() == expected
    lines = gzip.decompress((tmp_path / "out.jsonl.gz").read_bytes()).splitlines()
    assert [json.loads(line)["output"] for line in lines] == expected
    cells = [
        row["output"] for row in csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    ]
    assert cells == ["[1,2]", "", "", "[4,8]"]
    array = np.load(tmp_path / "out.npy")
    assert array.dtype == np.float32
    np.testing.assert_array_equal(array, [row or [np.nan] * 2 for row in expected])
    run(texts(input, "row 1"), tmp_path / "out.npy", overwrite=True)
    assert not beside(tmp_path / "out.npy", "errors.jsonl").exists()


def test_a_row_that_kills_the_model_fails_alone(run, tmp_path):
    run(texts(tmp_path / "in.csv", "a", "segfault", "c"), output := tmp_path / "out.jsonl", "probe")
    assert [row["output_row"] for row in json_lines(output)] == ["a", None, "c"]


def test_a_folder_of_parts_reads_as_one_table(run, tmp_path):
    folder, input = tmp_path / "parts", numbered(tmp_path / "in.csv", 3000)
    with mock.patch.object(destination, "PART_BYTES", 5000):
        run(input, folder, window=300)
    assert len(list(folder.iterdir())) > 10
    assert np.stack(pd.read_parquet(folder)["output"]).tolist() == vectors(3000)
    assert pl.read_parquet(folder)["output"].to_list() == vectors(3000)
    assert [
        row for (row,) in duckdb.sql(f"select output from '{folder}/*.parquet'").fetchall()
    ] == vectors(3000)
    run(input, folder, limit=7, overwrite=True)
    assert len(pd.read_parquet(folder)) == 7


def test_parquet_columns_keep_their_types(run, tmp_path):
    table = pa.table(
        {
            "text": pa.array(["row 1", "row 2"], pa.large_string()),
            "big": pa.array([2**63 + 1, None], pa.uint64()),
            "at": pa.array([1_700_000_000_000_000_001, None], pa.timestamp("ns", "UTC")),
            "day": [datetime.date(2024, 2, 1), None],
            "price": [decimal.Decimal("1.10"), None],
            "kind": pa.array(["a", "a"]).dictionary_encode(),
            "tags": [[{"k": "v"}], []],
            "raw": [b"\xff", None],
        }
    )
    pq.write_table(table, input := tmp_path / "in.parquet")
    for name in ("out.parquet", "out.jsonl", "out.csv"):
        run(input, tmp_path / name)
    expected = pq.read_table(input).set_column(5, "kind", [["a", "a"]])
    assert pq.read_table(tmp_path / "out.parquet").drop_columns("output").equals(expected)
    kept = '{"text":"row 1","big":9223372036854775809,"at":"2023-11-14T22:13:20.000000001Z",'
    kept += '"day":"2024-02-01","price":1.10,'
    assert (
        (tmp_path / "out.jsonl")
        .read_text()
        .startswith(kept + '"kind":"a","tags":[{"k":"v"}],"raw":"/w==",')
    )
    assert '"2024-02-01","1.10","a"' in (tmp_path / "out.csv").read_text()


def test_json_columns_that_change_on_the_way_lose_nothing(run, tmp_path):
    rows = [{"text": f"row {n}", "price": n, "code": n, "late": None} for n in range(400)]
    rows[-1] |= {"price": 0.5, "code": "007", "late": [1]}
    (input := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with mock.patch.object(text, "_BLOCK_BYTES", 512):
        run(input, tmp_path / "out.jsonl")
        run(input, tmp_path / "out.parquet", keep=["code", "PRICE"], output_column="vector")
    found = json_lines(tmp_path / "out.jsonl")
    assert [row.pop("output") for row in found] == vectors(400)
    assert json.dumps(found) == json.dumps(rows)
    table = pq.read_table(tmp_path / "out.parquet")
    assert table.slice(398).to_pylist() == [
        {"code": "398", "price": 398.0, "vector": [398, 796]},
        {"code": '"007"', "price": 0.5, "vector": [399, 798]},
    ]


def test_texts_cannot_run_as_formulas_unless_asked(run, tmp_path):
    risky, safe = (
        ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\t=1", "  =1"],
        ["-5", "+1.5", "a=b", "00123", "a;=1"],
    )
    input = write_csv(tmp_path / "in.csv", [{"=name": value} for value in risky + safe])

    def written(**options):
        run(input, tmp_path / "out.csv", "echo", header_line=1, overwrite=True, **options)
        return list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))

    assert written() == [
        ["'=name", "output"],
        *([f"'{v}"] * 2 for v in risky),
        *([v, v] for v in safe),
    ]
    assert written(exact_csv=True) == [["=name", "output"], *([v, v] for v in risky + safe)]


def test_several_columns_feed_named_inputs(run, tmp_path):
    np.savez(input := tmp_path / "in.npz", pixels=np.eye(2, dtype=np.uint8), name=["a", "b"])
    run(
        input,
        output := tmp_path / "out.jsonl",
        "echo",
        column={"x": "Pixels", "y": "name"},
        keep=[],
    )
    assert json_lines(output) == [
        {"output_x": [1, 0], "output_y": "a"},
        {"output_x": [0, 1], "output_y": "b"},
    ]


def test_an_array_keeps_its_shape_and_dtype(run, tmp_path):
    array = np.arange(240, dtype=np.int16).reshape(20, 3, 4)
    np.save(tmp_path / "in.npy", array)
    run(tmp_path / "in.npy", tmp_path / "out.npy", "echo")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), array, strict=True)


def test_files_reach_the_model_as_bytes_or_text(run, tmp_path):
    (tmp_path / "a.png").write_bytes(b"\x89PNG")
    (tmp_path / "b.txt").write_bytes("café".encode("utf-16"))
    input, output = (
        texts(tmp_path / "list.csv", "a.png", "b.txt", "gone.png", ""),
        tmp_path / "out.jsonl",
    )
    report = run(input, output, "describes", paths=True)
    found = [(row["output_type"], row["output_size"]) for row in json_lines(output)]
    assert (found, report.failed, report.empty) == (
        [("bytes", 4), ("str", 4), *[(None, None)] * 2],
        1,
        1,
    )
    run(tmp_path / "*.png", output, "describes", overwrite=True)
    assert json_lines(output) == [{"path": "a.png", "output_type": "bytes", "output_size": 4}]


@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl", "out.csv", "out.npy", "out"])
def test_no_rows_give_an_output_with_none(run, tmp_path, name):
    (tmp_path / "in.csv").write_text("id,text\n")
    assert run(tmp_path / "in.csv", tmp_path / name, column="text").done == 0
    assert (tmp_path / name).exists()


def test_nothing_is_overwritten_unasked(run, tmp_path):
    input = numbered(tmp_path / "in.csv", 3)
    (output := tmp_path / "out.csv").write_text("mine")
    (folder := tmp_path / "folder").mkdir()
    (folder / "mine").touch()
    for target, options, cause in [
        (output, {}, "--overwrite"),
        (input, {"overwrite": True}, "both the input and the output"),
        (tmp_path / "folder", {"overwrite": True}, "no job made"),
    ]:
        with pytest.raises(InputError, match=cause):
            run(input, target, **options)
    assert (output.read_text(), sorted(tmp_path.iterdir())) == ("mine", [folder, input, output])


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("out.xlsx", {}, r"\.parquet"),
        ("out.npy", {"model": "describes"}, "numbers of one shape"),
        ("out.csv", {"output_column": "ID"}, "--output-column"),
        ("out.csv", {"params": {"scal": 1}}, "Did you mean 'scale'"),
        ("out.csv", {"colum": "text"}, "Did you mean 'column'"),
        ("out.csv", {"max_errors": "few"}, "--max-errors"),
        ("out.csv", {"encoding": "base64"}, "--encoding"),
        ("out.csv", {"limit": -1}, "limit"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(run, tmp_path, name, options, cause):
    with pytest.raises(InputError, match=cause):
        run(input := numbered(tmp_path / "in.csv", 300), tmp_path / name, **options)
    assert list(tmp_path.iterdir()) == [input]


def test_a_cluster_runs_only_its_own_models(run, tmp_path):
    with pytest.raises(UnknownModelError):
        run(numbered(tmp_path / "in.csv", 3), tmp_path / "out.csv", "some/hub-model")


def test_the_error_budget_stops_a_hopeless_job_and_can_be_raised(run, tmp_path):
    input = texts(tmp_path / "in.csv", *["bad"] * 400, *[f"row {n}" for n in range(400, 5000)])
    output = tmp_path / "out.jsonl"
    with pytest.raises(ErrorBudgetError, match=r"--max-errors is 10%.*a bad text"):
        run(input, output, window=200)
    assert not output.exists() and 100 < len(json_lines(beside(output, "errors.jsonl"))) <= 300
    assert not beside(output, "partial").exists()
    with pytest.raises(ErrorBudgetError):
        run(input, output, max_errors=399)
    assert run(input, output, max_errors=400).failed == 400
    assert [row["output"] for row in json_lines(output)] == [None] * 400 + vectors(5000)[400:]
    assert [error["row"] for error in json_lines(beside(output, "errors.jsonl"))] == list(
        range(400)
    )


def test_the_rows_before_a_run_of_failures_are_kept(run, tmp_path):
    input = texts(tmp_path / "in.csv", *[f"row {n}" for n in range(200)], *["bad"] * 200)
    with pytest.raises(ErrorBudgetError):
        run(input, tmp_path / "out.csv", window=45, max_errors=100)
    assert 170 < run(input, tmp_path / "out.csv", max_errors="100%").resumed < 210


@pytest.mark.parametrize(
    "name", ["out.partial/output notes", "out.manifest.json", "out.errors.jsonl"]
)
def test_a_users_file_beside_the_output_is_left_alone(run, tmp_path, name):
    (mine := tmp_path / name).parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    with pytest.raises(InputError, match="in the way"):
        run(numbered(tmp_path / "in.csv", 3), tmp_path / "out", overwrite=True)
    assert mine.read_text() == "mine"


def test_links_are_followed(run, tmp_path):
    (tmp_path / "disk/empty").mkdir(parents=True)
    (link := tmp_path / "link").symlink_to(tmp_path / "disk/empty")
    numbered(tmp_path / "disk/in.csv", 3)
    run(link / "../in.csv", link)
    assert link.is_symlink() and len(pd.read_parquet(tmp_path / "disk/empty")) == 3
    with pytest.raises(InputError, match="both the input and the output"):
        run(link / "part-00000.parquet", link, overwrite=True)


def test_a_small_file_whose_every_row_fails_is_hopeless_too(run, tmp_path):
    with pytest.raises(ErrorBudgetError):
        run(texts(tmp_path / "in.csv", "bad", "bad"), tmp_path / "out.csv")


def pairs(path, rows):
    pq.write_table(pa.table(list(zip(*rows, strict=True)), ["a", "b"]), path)
    return path


def test_the_commonest_cause_is_named(run, tmp_path):
    bad = [(1, 0), (-1, 1), (-2, 1), (-3, 1), (-2, 1), (2, 0)]
    cause = r"commonest cause \(4 rows, such as row 2\).*ValueError: cannot take minus minus one"
    arguments = {"output": tmp_path / "out.csv", "model": "divides", "column": ["a", "b"]}
    with pytest.raises(ErrorBudgetError, match=cause) as raised:
        run(pairs(tmp_path / "in.parquet", bad), **arguments)
    assert "raise ValueError" in raised.value.traceback
    (note,) = run(pairs(tmp_path / "in.parquet", [*bad, (4, 2)]), **arguments).notes
    assert re.match(f"6 of 7 rows failed. The {cause}", note)


def test_rows_that_cannot_be_read_share_a_cause_whatever_they_quote(run, tmp_path):
    (input := tmp_path / "in.csv").write_text("a,b\n1,0\nx,1\ny,1\nz,1\n2,0\n4,2\n")
    report = run(input, tmp_path / "out.csv", "divides", column=["a", "b"], dtype="a=int")
    assert "(3 rows, such as row 1): Column 'a' has 'x'" in report.notes[-1]


def test_each_cause_has_one_traceback_even_after_a_resume(run, tmp_path):
    rows = [{3: (-1 - n // 10, 1), 7: (n, 0)}.get(n % 10, (n, 1)) for n in range(100)]
    arguments = (pairs(tmp_path / "in.parquet", rows), output := tmp_path / "out.csv", "divides")
    with pytest.raises(ErrorBudgetError):
        run(*arguments, column=["a", "b"], window=45, max_errors=10)
    report = run(*arguments, column=["a", "b"], max_errors=20)
    assert report.resumed > 10 and "(10 rows, such as row 3)" in report.notes[-1]
    first, second, *others = json_lines(beside(output, "errors.jsonl"))
    assert "raise ValueError" in first["traceback"] and "a // b" in second["traceback"]
    assert [(each.get("traceback"), each["same_as"]) for each in others] == [
        (None, 3),
        (None, 7),
    ] * 9
    assert [each["cause_type"] for each in others[:2]] == ["ValueError", "ZeroDivisionError"]


@pytest.mark.parametrize(
    ("columns", "shown"),
    [
        ({"a": [None, 1.5], "b": [None, 0]}, '{"a": 1.5, "b": 0}'),
        ({"a": [None, None], "b": [None, "é"]}, '{"a": null, "b": "é"}'),
        ({"a": [None, "1"], "b": [None, 0]}, "1"),
        ({"a": [None, 41]}, "41"),
        ({"a": [None, bytes(1200)]}, "1,200 bytes"),
        ({"a": [None, datetime.date(2024, 1, 2)]}, '"2024-01-02"'),
        ({"a": [None, [0] * 500]}, json.dumps([0] * 500)[:200]),
    ],
)
def test_the_error_file_shows_inputs_of_any_type(run, tmp_path, columns, shown):
    pq.write_table(pa.table(columns), input := tmp_path / "in.parquet")
    model = "divides" if len(columns) > 1 else "vectors"
    run(input, output := tmp_path / "out.csv", model, column=list(columns), max_errors=1)
    (error,) = json_lines(beside(output, "errors.jsonl"))
    assert (error["row"], error["input"]) == (1, shown)


def test_a_job_is_bounded_listed_alone_on_its_output_and_cancelled(cluster, run, tmp_path):
    gate, seen, client = cluster.gate(), [], cluster.client
    arguments = (numbered(tmp_path / "in.csv", 5000), tmp_path / "out.csv", None, gate.params)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, *arguments, window=90, on_progress=seen.append)
        try:
            gate.await_arrival()
            until(lambda: seen and seen[-1].committed > 50)
            (job,) = [job for job in client.jobs() if not job.has_ended]
            assert (job.state, job.model, job.id) == ("running", "vectors", seen[-1].id)
            assert seen[-1].total == 5000 and seen[-1].window <= 90 and seen[-1].committed <= 100
            with pytest.raises(InputError, match="Another job"):
                run(*arguments)
            assert client.cancel(job.id)
            with pytest.raises(CancelledError):
                running.result(60)
        finally:
            gate.open()
    assert seen[-1].state == "cancelled" and not arguments[1].exists()
    report = run(*arguments)
    assert (report.resumed, report.done) == (seen[-1].committed, 5000)
    assert not client.cancel(report.id)


def test_a_batch_from_memory_is_listed_until_it_ends(cluster):
    gate = cluster.gate()
    job = cluster.client.submit(list(range(20)), "probe", gate.params)
    assert [(j.done, j.total) for j in cluster.client.jobs() if j.id == job.id] == [(0, 20)]
    gate.open()
    job.get(60)
    assert job.id not in [j.id for j in cluster.client.jobs()]
    job.forget()


def test_a_partial_result_names_the_truncated_rows(cluster):
    rows = [f"row {n}" + " and more" * 3 * (n in (1, 299)) for n in range(300)]
    assert cluster.client.infer(rows, partial=True, timeout=60).truncated == [1, 299]
    assert cluster.client.infer(rows[:3], partial=True, timeout=60).truncated == [1]
