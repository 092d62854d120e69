"""`Client.map`: a table in memory goes in, and one of its type comes out."""

import datetime
import io
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import DESCRIBES, FILE_MODELS, new_site, until
from rows import vectors

from batchwell import CancelledError, ErrorBudgetError, InputError, UnknownModelError

PREDICTORS = """
import datetime
import numpy as np
from batchwell import Predictor

class Shapes(Predictor):
    def predict(self, batch):
        return [
            {
                "spans": [{"label": "a", "end": 1.5}] * n,
                "nothing": [],
                "tokens": np.ones((n, 2), np.int8),
                "half": np.float16([0.5]),
                "numbers": [1, 2.5, 3][n],
                "raw": bytes(n),
                "day": datetime.date(2024, 1, 2),
                "mixed": [1, "a", [2]][n],
                "inside": [["a"], [1], []][n],
            }
            for n in map(int, batch)
        ]

class Shows(Predictor):
    def predict(self, batch):
        return [repr(row) for row in batch]
"""
DAY = datetime.date(2024, 1, 2)
MAKERS = {
    "pandas": pa.Table.to_pandas,
    "polars": pl.from_arrow,
    "table": lambda table: table,
    "batch": lambda table: pa.record_batch([c.combine_chunks() for c in table], table.schema),
    "dataset": datasets.Dataset,
}
each_library = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("frames")) as site:
        site.write("mine.py", PREDICTORS)
        models = {name.lower(): f"mine:{name}" for name in ("Shapes", "Shows")}
        models |= {name.lower(): f"predictors:{name}" for name in ("Echo", "Divides")}
        more = "".join(f'[models.{name}]\npredictor = "{it}"\n' for name, it in models.items())
        site.configure(f"{FILE_MODELS}max_batch_rows = 1024{DESCRIBES}{more}")
        site.worker()
        yield site


def traces(cluster):
    kinds = ("payload:", "record:", "sections:", "file", "backlog")
    return cluster.keys(*(f"batchwell:{kind}" for kind in kinds), "celery-task-meta")


@pytest.fixture
def run(cluster):
    """`map`, which must leave nothing in Redis."""
    before = set(traces(cluster))  # The last chunk of an earlier test may be there for a moment.
    yield cluster.client.map
    until(lambda: before.issuperset(traces(cluster)), 10)


def as_arrow(table):
    if isinstance(table, pd.DataFrame):
        return pa.Table.from_pandas(table)
    return table.with_format("arrow")[:] if isinstance(table, datasets.Dataset) else pa.table(table)


def texts(count):
    return [f"row {n}" for n in range(count)]


@each_library
@pytest.mark.parametrize("model", ["vectors", "describes"])
def test_the_rows_and_columns_are_a_file_jobs(cluster, make, model, tmp_path):
    table = pa.table({"id": range(6), "body": ["row 0", None, " ", "row 3", "", "row 5 é"]})
    pq.write_table(table, tmp_path / "in.parquet")
    cluster.client.run(tmp_path / "in.parquet", tmp_path / "out.parquet", model)
    found = cluster.client.map(given := make(table), model)
    assert type(found) is type(given) and as_arrow(given).to_pylist() == table.to_pylist()
    expected = pq.read_table(tmp_path / "out.parquet")
    assert as_arrow(found).column_names == expected.column_names
    assert as_arrow(found).to_pylist() == expected.to_pylist()


@each_library
def test_many_rows_keep_their_order(run, make):
    rows = texts(34_000)  # More than one fragment.
    rows[33_000], expected = None, vectors(34_000)
    expected[33_000] = None
    found = run(make(pa.table({"text": rows})))
    assert as_arrow(found)["output"].to_pylist() == expected


@each_library
def test_a_window_bounds_the_rows_in_redis(run, make):
    seen, rows = [], [*texts(50), "bad"]
    options = {"window": 45, "on_progress": seen.append, "error_column": "error"}
    found = as_arrow(run(make(pa.table({"text": rows})), **options))
    assert found["output"].to_pylist() == [*vectors(50), None] and seen[-1].window <= 45
    assert found["error"].is_valid().to_pylist() == [False] * 50 + [True]


@each_library
def test_limit_keep_and_the_outputs_name(run, make):
    table = make(pa.table({"output": [7, 8, 9], "text": texts(3), "id": [1, 2, 3]}))
    assert as_arrow(run(table, keep=["id", "TEXT"], limit=1)).to_pylist() == [
        {"id": 1, "text": "row 0", "output": [0, 0]}
    ]
    assert as_arrow(run(table, keep=[])).to_pydict() == {"output": vectors(3)}
    assert as_arrow(run(table, output_column="v")).column_names == ["output", "text", "id", "v"]
    assert len(run(table, keep="id", limit=0)) == 0
    with pytest.raises(InputError, match="has a column 'output' too"):
        run(table)
    with pytest.raises(InputError, match="has a column 'output_size' too"):
        run(make(pa.table({"text": texts(3), "output_size": [1, 2, 3]})), "describes")


@each_library
def test_a_table_with_no_rows(run, make):
    table = make(pa.table({"a": ["x y"], "b": ["y z"]})[:0])
    for options in ({}, {"column": "b"}):
        found = run(table, **options, error_column="error")
        assert (type(found), len(found)) == (type(table), 0)
        assert as_arrow(found).column_names == ["a", "b", "output", "error"]
    with pytest.raises(InputError, match="no column 'c'"):
        run(table, column="c")


def test_a_frame_with_no_columns(run):
    assert list(run(pd.DataFrame()).columns) == run(pl.DataFrame()).columns == ["output"]
    with pytest.raises(InputError, match="no columns"):
        run(pd.DataFrame(index=[1]))


@each_library
def test_nan_is_missing(run, make):
    seen, table = [], pa.table({"a": [1.5, np.nan, None, np.nan], "b": ["x", " ", None, "y"]})
    found = as_arrow(run(make(table), "shows", column="a", on_progress=seen.append))
    assert found["output"].is_null().to_pylist() == [False, True, True, True]
    found = as_arrow(run(make(table), "echo", column=["a", "b"], on_progress=seen.append))
    assert found["output_b"].to_pylist() == ["x", None, None, "y"]
    assert [report.empty for report in seen if report.has_ended] == [3, 2]


@each_library
def test_types_and_lists_of_columns_are_as_in_a_file_job(run, make):
    table = pa.table({"id": ["x", "y"], "a": ["6", "7"], "b": [1.5, np.nan]})
    for options in ({"dtype": {"a": int}}, {"infer_types": True}):
        found = as_arrow(run(make(table), "echo", column="*,-id", **options))
        assert found.column_names == ["id", "a", "b", "output_a", "output_b"]
        assert (found["a"].to_pylist(), found["output_a"].to_pylist()) == (["6", "7"], [6, 7])


def test_a_column_of_mixed_objects_takes_a_dtype(run):
    frame = pd.DataFrame({0: [1, "2", None, "x"]})
    found = run(frame, "echo", dtype={0: "int"}, error_column="error")
    assert found["output"].tolist() == [1, 2, pd.NA, pd.NA] and "'x'" in found["error"][3]


def test_each_library_gets_vectors_in_its_own_form(run):
    table = pa.table({"text": ["row 1", None]})
    first, missing = run(table.to_pandas())["output"]
    np.testing.assert_array_equal(first, np.float32([1, 2]), strict=True)
    assert missing is None and first.flags.writeable
    assert run(pl.from_arrow(table)).schema["output"] == pl.Array(pl.Float32, 2)
    assert run(table)["output"].type == pa.list_(pa.float32(), 2)
    found = run(datasets.Dataset(table))
    assert found.features["output"] == datasets.List(datasets.Value("float32"), length=2)
    assert found[:]["output"] == [[1, 2], None]


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([7, 7, 1], name="id"),
        pd.MultiIndex.from_tuples([("b", 1), ("b", 1), ("a", None)], names=["x", "output"]),
        pd.to_datetime(["2024-03-01", None, "2020-01-01"], utc=True),
    ],
)
def test_pandas_keeps_its_index_and_dtypes(run, index):
    frame = pd.DataFrame(
        {
            "text": pd.Categorical(["row 2", None, "row 1"], ["row 2", "row 1", "no"], True),
            0: pd.array([1, None, 2**62 + 1], "Int64"),
            "things": [threading.Lock(), {1}, 2j],
            "month": pd.period_range("2024-01", periods=3, freq="M"),
            "sparse": pd.arrays.SparseArray([0, 0, 1]),
        }
    ).set_axis(index)
    frame = pd.concat([frame, frame[[0]]], axis=1)
    frame.attrs["origin"], frame.columns.name = "test", "fields"
    before = frame.copy()
    found = run(frame)
    pd.testing.assert_frame_equal(found.iloc[:, :-1], before)
    assert [v if v is None else v.tolist() for v in found["output"]] == [[2, 4], None, [1, 2]]
    assert found.attrs == frame.attrs
    found.iloc[0, 1] = 5
    pd.testing.assert_frame_equal(frame, before)
    with pytest.raises(InputError, match="2 columns named '0'"):
        run(frame, column=0)


def test_labels_need_not_be_text(run):
    frame = pd.DataFrame([[6, 3, "row 1"]])
    assert run(frame, column=2)["output"][0].tolist() == [1, 2]
    assert run(frame, "divides", column={"a": 0, "b": 1}, keep=[1]).to_dict("list") == {
        1: [3],
        "output": [2],
    }
    assert run(frame, "echo", column=frame.columns[:2], keep=[]).to_numpy().tolist() == [[6, 3]]
    frame.columns = pd.MultiIndex.from_tuples([("n", "a"), ("n", "b"), ("output", "text")])
    found = run(frame, "echo", column=("n", "b"))
    assert list(found.columns) == [*frame.columns, ("output", "")] and found.iloc[0, -1] == 3


@pytest.mark.parametrize(
    ("column", "shown"),
    [
        (pd.Series(["a", None, np.nan, pd.NA, pd.NaT], dtype=object), "'a'"),
        (pd.Series(["a", None], dtype="string"), "'a'"),
        (pd.Series([7, None], dtype="Int64"), "np.int64(7)"),
        (pd.Series([7, None, pd.NA], dtype=object), "np.int64(7)"),
        (pd.Series([0.5, None], dtype="float16"), "np.float16(0.5)"),
        (pd.Series([0.5, None], dtype="Float32"), "np.float32(0.5)"),
        (pd.Series([7, None], dtype="category"), "np.int64(7)"),
        (pd.Series([True, None], dtype="boolean"), "np.True_"),
        (pd.to_datetime(["2024-01-02", None]), "datetime.datetime(2024, 1, 2, 0, 0)"),
        (pd.Series([b"a", None, b""]), "b'a'"),
        (pd.Series([np.float32([1, 2]), None, np.nan]), "array([1., 2.], dtype=float32)"),
        (pd.Series([{"a": b"b"}, pd.NA, " "]), "{'a': b'b'}"),
        (pd.Series([Path("a.txt"), None]), "'a.txt'"),
    ],
)
def test_whatever_pandas_calls_missing_is_an_empty_row(run, column, shown):
    first, *others = run(pd.DataFrame({"it": column}), "shows")["output"]
    assert first == shown and pd.isna(others).all()


def test_a_period_is_not_sent_as_the_number_that_stores_it(run):
    months = pd.Series(pd.period_range("2024-01", periods=1, freq="M"))
    for column in (months, months.astype("category")):
        with pytest.raises(ErrorBudgetError, match="type Period cannot be sent"):
            run(pd.DataFrame({"x": [0.5], "it": column}), "echo", column=["x", "it"])


def test_a_period_that_arrow_holds_is_sent_as_its_text(run):
    table = pa.table(pd.DataFrame({"it": pd.period_range("2024-01", periods=2, freq="M")}))
    marks = {"ARROW:extension:name": "pandas.period", "ARROW:extension:metadata": '{"freq": "M"}'}
    undefined = pa.table([[648, 649]], pa.schema([pa.field("it", pa.int64(), metadata=marks)]))
    for each in (
        table,
        undefined,
        pl.from_arrow(table),
        table.to_pandas(types_mapper=pd.ArrowDtype),
    ):
        assert list(map(str, run(each, "echo", keep=[])["output"])) == ["2024-01", "2024-02"]


def test_mixed_objects_reach_the_model_unchanged_or_fail_alone(run):
    values = ["a", b"a", 1, 1.5, True, DAY, [1, "b"], np.int8([1]), {1: 2}]
    unsendable = [object(), "\ud83d", 2**70]
    given = pd.Series([*values, *unsendable], dtype=object)
    for frame in (pd.DataFrame({"it": given}), pl.Series("it", list(given), pl.Object).to_frame()):
        found = run(frame, "shows", error_column="error")
        assert list(found["output"])[:-3] == list(map(repr, values))
        assert all("column 'it' cannot be sent" in cause for cause in list(found["error"])[-3:])


def test_outputs_have_pandas_types_that_lose_nothing(run):
    def echoed(*values):
        found = run(pd.DataFrame({"it": pd.Series(values, dtype=object)}), "echo")
        return found.iloc[:, 1]

    assert echoed(1, 2).dtype == np.int64
    pd.testing.assert_extension_array_equal(
        echoed(2**62 + 1, None).array, pd.array([2**62 + 1, None], "Int64")
    )
    assert echoed(True, None).dtype == "boolean"
    assert echoed(1, 2.5).tolist() == [1.0, 2.5]
    assert echoed(1, "a", None).tolist() == [1, "a", None]
    spans = [[{"label": "a", "start": 1}], [], None]
    assert echoed(*spans).tolist() == spans
    assert [row.tolist() for row in echoed([1], [2, 3], [])] == [[1], [2, 3], []]


@each_library
def test_outputs_of_every_shape(run, make):
    table = make(pa.table({"n": [0, None, 1, 2]}))
    found = run(table, "shapes", keep=[])
    as_json = {"mixed": ["1", None, '"a"', "[2]"], "inside": [['"a"'], None, ["1"], []]}
    expected = {
        "spans": [[], None, *[[{"label": "a", "end": 1.5}] * n for n in (1, 2)]],
        "nothing": [[], None, [], []],
        "tokens": [[], None, [[1, 1]], [[1, 1], [1, 1]]],
        "half": [[0.5], None, [0.5], [0.5]],
        "numbers": [1, None, 2.5, 3],
        "raw": [b"", None, b"\0", b"\0\0"],
        "day": [DAY, None, DAY, DAY],
        "mixed": [1, None, "a", [2]],
        "inside": [["a"], None, [1], []],
    }
    if isinstance(found, pd.DataFrame):
        found = found.astype(object).where(found.notna(), None)
        found = found.map(lambda v: v.tolist() if isinstance(v, np.ndarray) else v)
        columns = found.astype(object).where(found.notna(), None).to_dict("list")
    elif isinstance(found, datasets.Dataset):
        columns = found[:]
    else:
        columns, expected = pa.table(found).to_pydict(), expected | as_json
    assert {name.removeprefix("output_"): column for name, column in columns.items()} == expected


def test_polars_and_arrow_keep_their_types(run):
    frame = pl.DataFrame(
        [
            pl.Series("text", ["row 1", "row 2"], pl.Enum(["row 2", "row 1"])),
            pl.Series("wide", [2**100, None], pl.Int128),
            pl.Series("things", [object(), 1], pl.Object),
        ]
    )
    assert run(frame).schema == {**frame.schema, "output": pl.Array(pl.Float32, 2)}
    field = pa.field("text", pa.string_view(), nullable=False, metadata={"unit": "line"})
    table = pa.concat_tables([pa.table([texts(2)], pa.schema([field], {"by": "me"}))] * 2)
    found = run(table[1:])
    assert found.drop_columns("output").equals(table[1:], check_metadata=True)
    assert found["output"].to_pylist() == [[1, 2], [0, 0], [1, 2]]


def test_a_dataset_keeps_its_features_selection_and_format(run, capfd):
    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["a", "b"])}
    rows = {"text": texts(4), "label": [0, 1, 0, 1]}
    whole = datasets.Dataset.from_dict(rows, datasets.Features(features), split="train")
    chosen = whole.select([3, 0, 3]).with_format("numpy", ["label"])
    found = run(chosen)
    assert (found.features["label"], found.split) == (features["label"], "train")
    assert {name: column.tolist() for name, column in found[:].items()} == {
        "label": [1, 0, 1],
        "output": [[3, 6], [0, 0], [3, 6]],
    }
    assert chosen.column_names == whole.column_names == ["text", "label"]
    shouting = whole.with_transform(lambda batch: {"text": [t.upper() for t in batch["text"]]})
    assert run(shouting)[1] == {"text": "ROW 1"}
    assert capfd.readouterr() == ("", "") and datasets.is_progress_bar_enabled()


def test_files_reach_the_model_as_their_bytes(run, tmp_path, monkeypatch):
    (path := tmp_path / "a.png").write_bytes(b"\x89PNG")
    stored = [{"bytes": b"abc", "path": None}, None]
    stored += [{"bytes": None, "path": str(each)} for each in (path, tmp_path / "gone.png")]
    images = datasets.Dataset(pa.table({"image": stored})).cast_column("image", datasets.Image())
    found = run(images, "describes", error_column="error")
    assert found.features["image"] == datasets.Image()
    assert list(found["output_size"]) == [3, None, 4, None] and "no file" in found["error"][3]
    monkeypatch.chdir(tmp_path)
    found = run(pd.DataFrame({"file": [path, "a.png"]}), "describes", paths=True)
    assert found["output_size"].tolist() == [4, 4]


def test_texts_beyond_two_gibibytes_into_their_buffer(run):
    data = np.zeros(2**31 + 5, np.uint8)  # Its pages are never touched.
    data[-5:] = list(b"row 4")
    buffers = [None, pa.py_buffer(np.array([2**31, len(data)])), pa.py_buffer(data)]
    table = pa.table({"text": pa.Array.from_buffers(pa.large_string(), 1, buffers)})
    assert run(table)["output"].to_pylist() == [[4, 8]]


@each_library
def test_failed_rows_are_in_a_warning_or_a_column(run, make, recwarn):
    table = make(pa.table({"text": ["row 0", "bad", None, "bad too"]}))
    with pytest.warns(RuntimeWarning, match="2 of 4 rows.*1, 3.*ValueError: a bad text") as seen:
        assert as_arrow(run(table))["output"].to_pylist() == [[0, 0], None, None, None]
    assert seen[0].filename == __file__
    found = as_arrow(run(table, error_column="why"))["why"].to_pylist()
    assert [cause and "ValueError: a bad text" in cause for cause in found] == [None, True] * 2
    assert not [each for each in recwarn if each.category is RuntimeWarning]


def test_a_hopeless_table_is_given_up_early(run):
    run(pd.DataFrame({"text": texts(500)}))
    with pytest.raises(ErrorBudgetError) as raised:
        run(pd.DataFrame({"text": ["bad"] * 3000}))
    assert int(str(raised.value).split()[0].replace(",", "")) < 1000


def test_the_error_budget(run):
    frame = pd.DataFrame({"text": ["bad", "bad", "row 2"]})
    for table, options in ((frame[:2], {}), (frame, {"max_errors": 1})):
        with pytest.raises(ErrorBudgetError, match=r"2 rows, such as row 0.*a bad text"):
            run(table, **options)
    assert run(frame[:2], max_errors="100%", error_column="error")["error"].notna().all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({name: True}, f"'{name}' is for files") for name in ("overwrite", "restart", "detach")),
        *(({name: "x"}, f"'{name}' is for files") for name in ("format", "sheet", "output")),
        ({"encoding": "cp1251"}, "'encoding'"),
        ({"colum": "text"}, "Did you mean 'column'"),
        ({"column": "txt"}, "Did you mean 'text'"),
        ({"keep": ["txt"]}, "Did you mean 'text'"),
        ({"params": {"scal": 1}}, "Did you mean 'scale'"),
        ({"error_column": "Text"}, "another error_column"),
        ({"error_column": True}, "error_column"),
        ({"limit": -1}, "limit"),
    ],
)
def test_a_mistake_is_named(run, options, cause):
    with pytest.raises(InputError, match=cause):
        run(pd.DataFrame({"text": texts(2)}), **options)


def test_what_is_not_a_table_is_told_where_to_go(cluster, tmp_path):
    run = cluster.client.map
    frame = pl.DataFrame({"text": texts(2)})
    for given, advice in [(frame.lazy(), "collect"), (frame["text"], "infer"), ("a.csv", "run")]:
        with pytest.raises(InputError, match=advice):
            run(given)
    with pytest.raises(UnknownModelError):
        run(frame, "other")
    for make in MAKERS.values():
        with pytest.raises(InputError, match=r"client\.map"):
            cluster.client.run(make(frame.to_arrow()), tmp_path / "out.csv")
    assert not list(tmp_path.iterdir())
    frame.write_csv(path := tmp_path / "in.csv")
    assert cluster.client.run(pd.Series([path]), tmp_path / "out.csv").done == 2


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Cell(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize("stream", [Terminal, Cell, io.StringIO])
def test_progress_shows_only_where_someone_watches(run, monkeypatch, stream):
    monkeypatch.setattr(sys, "stderr", stderr := stream())
    run(pd.DataFrame({"text": []}))
    run(pd.DataFrame({"id": [1, 2], "body": ["row 1", None]}))
    if stream is io.StringIO:
        assert not stderr.getvalue()
    else:
        parts = ("gets the column 'body'", "2 of 2 rows", "1 empty")
        assert all(part in stderr.getvalue() for part in parts)


def test_ctrl_c_leaves_nothing(cluster, run):
    gate, main = cluster.gate(), threading.get_ident()

    def interrupt():
        gate.await_arrival()
        signal.pthread_kill(main, signal.SIGINT)

    with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt)
        run(pd.DataFrame({"text": texts(5000)}), params=gate.params)
    assert not cluster.keys("batchwell:record:", "batchwell:sections:")
    gate.open()


def test_it_is_listed_while_it_runs_and_can_be_cancelled(cluster, run):
    gate, client = cluster.gate(), cluster.client
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, pd.DataFrame({"text": texts(5000)}), params=gate.params)
        try:
            gate.await_arrival()
            (job,) = [job for job in client.jobs() if not job.has_ended]
            assert (job.input, job.total) == ("a DataFrame", 5000) and client.cancel(job.id)
            with pytest.raises(CancelledError):
                running.result(60)
        finally:
            gate.open()


def test_only_the_tables_own_library_is_needed(cluster):
    script = """
        import sys
        class Refuses:
            def find_spec(self, name, *_):
                if name in ("pandas", "polars", "datasets"):
                    raise ModuleNotFoundError(name)
        sys.meta_path.insert(0, Refuses())
        import batchwell, pyarrow
        print(batchwell.Client().map(pyarrow.table({"text": ["row 1"]}))["output"].to_pylist())
    """
    assert cluster.python(script) == "[[1.0, 2.0]]"
