"""--split, --pool and --truncated-column, through real workers."""

import json
import sys

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from harness import FILE_MODELS, new_site, until

from batchwell import CancelledError, InputError
from batchwell.data import text_limit

COLUMNS = ["passage", "passage_index", "passage_start", "passage_end"]
LONG = "\n\n".join(f"the ferry {n} leaves at dawn , é🙂 and nobody came ." for n in range(30))
TEXTS = [LONG, "", "the door", None, f"  {LONG[:300]}\n"]
DOCUMENTS = pa.table({"id": range(5), "text": TEXTS})


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with new_site(folder := tmp_path_factory.mktemp("split")) as site:
        tiny.save(folder / "model", "bert")
        roots = f'read_roots = ["{folder}"]\nwrite_roots = ["{folder}"]'
        model = '[models.it]\nkind = "embed"\nsource = "./model"\nprecision = "fp32"'
        pipeline = '[models.line]\nkind = "pipeline"\nsteps.one = { model = "it" }\noutput = "one"'
        site.configure(f"{roots}\n{FILE_MODELS}{model}\n{pipeline}")
        site.worker()
        (folder / "model").rename(folder / "gone")  # No caller can read its files.
        pq.write_table(DOCUMENTS, folder / "docs.parquet")
        yield site


def run(cluster, folder, input="docs.parquet", params=None, **options):
    output = folder / "out.parquet"
    options = {"split": 40, "overwrite": True} | options
    report = cluster.client.run(cluster.folder / input, output, "it", params, **options)
    return pq.read_table(output), report


def require_right(cluster, table, texts=TEXTS, params=None, filled=str):
    rows = table.to_pylist()
    for id, text in enumerate(texts):
        own = [row for row in rows if row["id"] == id]
        assert [row["passage_index"] for row in own] == list(range(len(own) or 1))
        if not text:
            assert [own[0][name] for name in [*COLUMNS, "output"]] == [None, 0, None, None, None]
            continue
        assert all(text[r["passage_start"] : r["passage_end"]] == r["passage"] for r in own)
        assert "".join("".join(row["passage"] for row in own).split()) == "".join(text.split())
    rows = [row for row in rows if row["passage"]]
    texts = [filled(row["passage"]) for row in rows]
    direct = cluster.client.infer(texts, "it", params, partial=True)
    assert direct.truncated == []
    np.testing.assert_allclose([row["output"] for row in rows], direct.outputs, atol=1e-5)


def test_a_row_for_each_passage_and_a_length_that_the_model_takes(cluster, tmp_path):
    table, report = run(cluster, tmp_path, params=(params := {"prefix": "query "}), split=66)
    assert table.column_names == ["id", *COLUMNS, "output"]
    require_right(cluster, table, params=params)
    assert (report.done, report.empty, report.truncated) == (len(table), 2, 0)
    assert any("tokens, and not 66" in note for note in report.notes)
    assert cluster.keys() == []
    assert cluster.reports()[0].models["it"].output_bytes < 500  # The tokenizer is no output.


def test_no_callers_parameters_fetch_the_tokenizer(cluster):
    asking = {text_limit.PARAM: True}
    with pytest.raises(InputError, match="no parameter"):
        cluster.client.infer(["a"], "it", asking)
    with pytest.raises(InputError, match="is reserved"):  # A job's steps are sent as sections.
        cluster.client.map(DOCUMENTS[:1], "line", {"one": asking}, column="text")


def test_a_prompt_is_filled_with_each_passage_and_fits_whole(cluster, tmp_path):
    prompt, filled = "the {{door}} {text} , the ferry", "the {{door}} {} , the ferry".format
    table, report = run(cluster, tmp_path, prompt=prompt, split=66)
    assert table.column_names == ["id", *COLUMNS, "output"]
    require_right(cluster, table, filled=filled)
    assert (report.empty, report.truncated) == (2, 0)
    mapped = cluster.client.map(DOCUMENTS, "it", prompt=prompt, split=66)
    assert mapped.column_names == table.column_names
    require_right(cluster, mapped, filled=filled)

    (folder := tmp_path / "docs").mkdir()
    (folder / "a.txt").write_text(LONG)
    files, _ = run(cluster, tmp_path, folder, prompt=prompt, split=66)
    assert files.column_names == ["path", *COLUMNS, "output"]
    require_right(cluster, files.append_column("id", [[0] * len(files)]), [LONG], filled=filled)
    _, report = run(
        cluster, tmp_path, folder, prompt=prompt, split=66, update=True, overwrite=False
    )
    assert report.reused == len(files)


def test_the_document_is_kept_only_by_name_and_a_limit_counts_documents(cluster, tmp_path):
    table, _ = run(cluster, tmp_path, keep=["text"], limit=3)
    assert table.column_names == ["text", *COLUMNS, "output"]
    assert table["text"].to_pylist() == [LONG] * (len(table) - 2) + TEXTS[1:3]
    assert run(cluster, tmp_path, keep=[])[0].column_names == [*COLUMNS, "output"]
    table, _ = run(cluster, tmp_path, limit=0)
    assert (len(table), table.column_names) == (0, ["id", *COLUMNS, "output"])


@pytest.mark.parametrize("normalize", [False, True])
def test_a_pooled_vector_is_the_mean_of_the_passages(cluster, tmp_path, normalize):
    params = {"normalize": normalize}
    rows = run(cluster, tmp_path, params=params, overlap=8)[0].to_pylist()
    table, report = run(cluster, tmp_path, params=params, overlap=8, pool="mean", window=9)
    assert table.drop_columns("output").equals(DOCUMENTS)
    assert (report.done, report.empty) == (5, 2)
    for id in (0, 2, 4):
        mean = np.mean([row["output"] for row in rows if row["id"] == id], axis=0)
        mean /= np.linalg.norm(mean) if normalize else 1
        np.testing.assert_allclose(table["output"][id].as_py(), mean, atol=1e-5)


@pytest.mark.parametrize("pool", [None, "mean"])
def test_it_resumes(cluster, tmp_path, pool):
    from batchwell.files import job, plan

    texts = [LONG[: n * 37 % 400] for n in range(60)]
    pq.write_table(pa.table({"id": range(60), "text": texts}), file := tmp_path / "in.parquet")
    whole, _ = run(cluster, tmp_path, file, pool=pool)

    def stop(done):
        if done.section.first_row:
            raise CancelledError("stop")

    to_do = plan.make(file, tmp_path / "out.parquet", model="it", split=40, pool=pool, window=18)
    (tmp_path / "out.parquet").unlink()
    with pytest.raises(CancelledError):
        job.run(cluster.client._app, to_do, on_commit=stop)
    with pytest.raises(InputError, match="split was 40, and is now 30"):
        run(cluster, tmp_path, file, pool=pool, split=30)
    table, report = run(cluster, tmp_path, file, pool=pool)
    assert 0 < report.resumed < len(table)
    assert table.drop_columns("output").equals(whole.drop_columns("output"))
    ours, theirs = (each["output"].drop_null().to_pylist() for each in (table, whole))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("pool", [None, "mean"])
def test_an_update_gives_what_a_fresh_run_does_and_reuses_the_rest(cluster, tmp_path, pool):
    first, _ = run(cluster, tmp_path, pool=pool)
    edited = DOCUMENTS.set_column(1, "text", [[LONG.replace("20", "99"), *TEXTS[1:]]])
    pq.write_table(edited, file := tmp_path / "in.parquet")
    table, report = run(cluster, tmp_path, file, pool=pool, update=True, overwrite=False)
    fresh, _ = run(cluster, tmp_path, file, pool=pool)
    assert table.drop_columns("output").equals(fresh.drop_columns("output"))
    ours, theirs = (each["output"].drop_null().to_pylist() for each in (table, fresh))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    sent = "text" if pool else "passage"
    changed = set(table[sent].to_pylist()) - set(first[sent].to_pylist())
    assert 0 < len(ours) - report.reused == len(changed) < len(ours) / 2


def test_files_keep_their_paths_and_one_that_is_not_text_fails_alone(cluster, tmp_path):
    (folder := tmp_path / "docs").mkdir()
    for name, text in {"a.txt": LONG, "b.md": ""}.items():
        (folder / name).write_text(text)
    table, _ = run(cluster, tmp_path, folder)
    assert table.column_names == ["path", *COLUMNS, "output"]
    assert table["path"].to_pylist() == ["a.txt"] * (len(table) - 1) + ["b.md"]

    (folder / "c.bin").write_bytes(b"\0\1")
    (file := tmp_path / "in.csv").write_text("id,at\n0,docs/a.txt\n1,docs/c.bin\n2,no.txt\n")
    listed, report = run(cluster, tmp_path, file, column="at", paths=True, max_errors=2)
    assert listed["passage"].to_pylist() == [*table["passage"].to_pylist(), None]
    lines = (tmp_path / "out.parquet.errors.jsonl").read_text().splitlines()
    failed = [(each["row"], each["input"]) for each in map(json.loads, lines)]
    assert failed == [(len(listed) - 2, "docs/c.bin"), (len(listed) - 1, "no.txt")]
    assert report.failed == 2 and "takes text, not bytes" in lines[0]


def test_the_command_splits_standard_input_without_torch(cluster):
    cluster.write("in.jsonl", "".join(json.dumps(row) + "\n" for row in DOCUMENTS.to_pylist()))
    cluster.write(
        "lean.py",
        """
        import sys
        sys.modules.update(torch=None, transformers=None)
        from client.cli import main
        main()
        """,
    )
    flags = "- --format jsonl -o piped.parquet --model it --column text --split 40"
    done = cluster.run("sh", "-c", f"{sys.executable} lean.py run {flags} < in.jsonl")
    assert done.returncode == 0, done.stderr
    require_right(cluster, pq.read_table(cluster.folder / "piped.parquet"))


def test_a_detached_job_splits(cluster):
    output = cluster.folder / "detached.parquet"
    cluster.client.run(cluster.folder / "docs.parquet", output, "it", split=40, detach=True)
    until(output.with_suffix(".parquet.manifest.json").exists)
    require_right(cluster, pq.read_table(output))


@pytest.mark.parametrize(
    ("make", "back"),
    [
        (pa.Table.to_pandas, lambda frame: pa.Table.from_pandas(frame, preserve_index=False)),
        (pl.from_arrow, pl.DataFrame.to_arrow),
        (pa.table, pa.table),
        (lambda table: table.to_batches()[0], pa.table),
        (datasets.Dataset, lambda dataset: dataset.with_format("arrow")[:]),
    ],
)
def test_map_gives_a_row_for_each_passage(cluster, make, back):
    given = make(DOCUMENTS)
    found = cluster.client.map(given, "it", split=40)
    assert type(found) is type(given)
    assert back(found).column_names == ["id", *COLUMNS, "output"]
    require_right(cluster, back(found))
    alone = back(cluster.client.map(given, "it", split=40, keep=[], limit=3))
    assert alone.column_names == [*COLUMNS, "output"]
    assert alone["passage"].to_pylist() == back(found)["passage"].to_pylist()[: len(alone)]
    assert len(cluster.client.map(given, "it", split=40, pool="mean")) == 5
    assert len(cluster.client.map(given, "it", split=40, limit=0)) == 0


def test_map_repeats_the_index_and_columns_of_any_type(cluster):
    frame = pd.DataFrame({"text": [LONG, "a", 7], "any": [print, {}, 1]}, index=["x", "y", "x"])
    found = cluster.client.map(
        frame, "it", column="text", split=40, error_column="why", max_errors=1
    )
    assert found.index.tolist() == ["x"] * (len(found) - 2) + ["y", "x"]
    assert found["any"].tolist() == [print] * (len(found) - 2) + [{}, 1]
    assert found["why"].dropna().tolist() == ["--split takes text, not int."]
    table = pa.table({"text": [LONG, "a"], "view": pa.array(["p", "q"], pa.string_view())})
    found = cluster.client.map(table, "it", column="text", split=40)
    assert found["view"].to_pylist() == ["p"] * (len(found) - 1) + ["q"]


def test_without_split_it_says_that_rows_were_cut_and_marks_them(cluster, tmp_path):
    table, report = run(cluster, tmp_path, split=None)
    assert "2 of 5 rows were too long" in (note := report.notes[-1])
    assert "--split" in note and "--truncated-column" in note
    table, _ = run(cluster, tmp_path, split=None, truncated_column="cut")
    assert table["cut"].to_pylist() == [True, False, False, False, True]
    assert not any(run(cluster, tmp_path, truncated_column="cut")[0]["cut"].to_pylist())
    with pytest.warns(RuntimeWarning, match="2 of 5 rows were too long"):
        cluster.client.map(DOCUMENTS, "it")
    marked = cluster.client.map(DOCUMENTS, "it", truncated_column="cut")
    assert marked["cut"].equals(table["cut"])


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"split": None, "overlap": 4}, "--overlap is for passages"),
        ({"split": None, "pool": "mean"}, "--pool is for passages"),
        ({"overlap": 40}, "must be below --split"),
        ({"split": 500, "overlap": 100}, "below the 64 tokens"),
        ({"prompt": "{id}: {text}"}, "This one has 2: id, text"),
        ({"prompt": "{text} {text}"}, "one place, for the passage"),
        ({"prompt": LONG + "{text}"}, "no room for a passage"),
        ({"split": None, "params": {text_limit.PARAM: True}}, "is reserved"),
        ({"by_reference": True}, "give --paths"),
        ({"column": ["id", "text"]}, "one column of text"),
        ({"model": "vectors"}, "'vectors' is of no built-in kind"),
        ({"params": {"prefix": LONG}}, "no room for a passage"),
        ({"params": {"prefx": "a"}}, "no parameter 'prefx'"),
        ({"pool": "mean", "params": {"pooling": "none"}}, "one vector of floats"),
        ({"pool": "mean", "params": {"precision": "binary"}}, "one vector of floats"),
        ({"truncated_column": "passage"}, "column 'passage' already"),
        ({"update": True}, "client.run"),
    ],
)
def test_what_cannot_be_split_is_refused(cluster, options, said):
    with pytest.raises(InputError, match=said):
        cluster.client.map(DOCUMENTS, **{"model": "it", "split": 40} | options)


def test_a_column_of_the_same_name_is_refused_unless_it_is_the_document(cluster, tmp_path):
    pq.write_table(pa.table({"passage": [LONG], "text": ["a"]}), file := tmp_path / "in.parquet")
    with pytest.raises(InputError, match="has a column 'passage'"):
        run(cluster, tmp_path, file, column="text")
    assert run(cluster, tmp_path, file, column="passage")[0].column_names[:2] == ["text", "passage"]
    with pytest.raises(InputError, match="give --pool mean"):
        cluster.client.run(file, tmp_path / "out.npy", "it", split=40)
