"""Parquet, workbooks, arrays, folders and globs."""

import datetime
import gzip
import io
from unittest import mock

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from rows import read

from batchwell import InputError
from batchwell.files.arrow import selection
from batchwell.files.input.readers import arrays as array_reader


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("inputs")


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def tree(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return folder


@settings(max_examples=60)
@given(
    array=arrays.arrays(
        st.sampled_from(["<f4", ">i2", "u1", "?", "<f2"]).map(np.dtype),
        arrays.array_shapes(max_dims=3),
    ),
    order=st.sampled_from("CF"),
    form=st.sampled_from(["npy", "npz", "npy.gz"]),
)
def test_any_array_comes_back_row_for_row(scratch, array, order, form):
    buffer, array = io.BytesIO(), np.asarray(array, order=order)
    np.savez_compressed(buffer, input=array) if form == "npz" else np.save(buffer, array)
    path = scratch / f"in.{form}"
    path.write_bytes(gzip.compress(buffer.getvalue()) if "gz" in form else buffer.getvalue())
    with mock.patch.object(array_reader, "FRAGMENT_ROWS", 2):
        np.testing.assert_array_equal([row["input"] for row in read(path)], array)


def test_arrays_are_never_unpickled_or_padded(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}], object))
    with pytest.raises(InputError, match="pickled"):
        read(tmp_path / "objects.npy")
    np.save(path := tmp_path / "cut.npy", np.zeros((9, 9)))
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(InputError, match="cut short"):
        read(path)


def test_an_archives_arrays_are_its_columns(tmp_path):
    np.savez(path := tmp_path / "in.npz", x=np.eye(2), name=["a", "b"], classes=np.arange(5))
    with pytest.raises(InputError, match=r"classes has 5.*--column"):
        read(path)
    assert read(path, column="x") == [{"x": [1, 0], "name": "a"}, {"x": [0, 1], "name": "b"}]


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.none() | st.integers(0, 2**62), st.none() | st.text()), min_size=1),
    st.integers(1, 5),
)
def test_any_parquet_rows_come_back(scratch, values, group_rows):
    rows = [{"id": id, "text": text} for id, text in values]
    pq.write_table(pa.Table.from_pylist(rows), scratch / "in.data", row_group_size=group_rows)
    assert read(scratch / "in.data") == rows


@settings(max_examples=20)
@given(st.lists(st.text("ab é0\n,<&", min_size=1), min_size=1, max_size=8))
def test_any_sheet_of_texts_comes_back(scratch, texts):
    path = workbook(scratch / "in.xlsx", data=[["id", "text"], *enumerate(texts)])
    assert read(path) == [{"id": str(n), "text": text} for n, text in enumerate(texts)]


def test_a_sheet_reads_as_it_is_shown(tmp_path):
    day = datetime.datetime(2024, 2, 1)
    rows = [
        ["Orders"],
        [],
        ["zip", "Text ", "day"],
        [123, "a", day],
        [],
        ["00124", 2.5],
        [7.0, True],
    ]
    book = openpyxl.load_workbook(workbook(path := tmp_path / "in.xlsx", data=rows))
    book["data"]["A4"].number_format = "00000"
    book.save(path)
    assert [list(row.values()) for row in read(path, column="text")] == [
        ["00123", "a", "2024-02-01"],
        ["00124", "2.5", ""],
        ["7", "TRUE", ""],
    ]


def test_of_several_sheets_one_must_stand_out(tmp_path):
    path = workbook(tmp_path / "in.xlsx", notes=[["by"], ["us"]], data=[["text"], ["a"]])
    with pytest.raises(InputError, match=r"notes, data.*--sheet"):
        read(path)
    assert read(path, sheet="Data") == read(path, column="text") == [{"text": "a"}]


def test_a_folder_of_tables_is_one_table(tmp_path):
    files = {
        "lang=de/1.csv": "TEXT;id\nzwei;2\n",
        "lang=de/0.jsonl": '{"id": "1", "text": "eins"}',
        "lang=en/0.csv": "id,text\n3,three\n",
        "lang=en/empty.csv": "",
        **dict.fromkeys(["_SUCCESS", ".hidden/x.csv", "README.md"], "no rows"),
    }
    notes = []
    assert read(tree(tmp_path, files), notes) == [
        {"id": "1", "text": "eins", "lang": "de"},
        {"id": "2", "text": "zwei", "lang": "de"},
        {"id": "3", "text": "three", "lang": "en"},
    ]
    assert "README.md" in notes[0]
    assert [row["id"] for row in read(tmp_path / "*/*.csv")] == ["2", "3"]
    assert [row["id"] for row in read([tmp_path / "lang=en/0.csv", tmp_path / "lang=de"])] == [
        "3",
        "1",
        "2",
    ]


def test_images_and_documents_are_a_row_each(tmp_path):
    tree(
        tmp_path,
        dict.fromkeys(["p[1]/b.JPG", "p[1]/a/c.png", "p[1]/labels.csv", "d/a.txt"], "x\ny"),
    )
    assert read(tmp_path / "p[1]") == [{"path": "a/c.png"}, {"path": "b.JPG"}]
    assert read(tmp_path / "d") == [{"path": "a.txt"}]
    assert read(tmp_path / "d", format="lines") == [{"text": "x"}, {"text": "y"}]


@pytest.mark.parametrize(
    ("name", "cause"), [("gone.csv", "no file"), ("*.csv", "No file matches"), ("", "no files")]
)
def test_a_missing_input_is_named(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("table", "chosen"),
    [
        ({"id": ["00123"], "when": ["2024-02-01 10:00"], "word": ["cat"]}, "word"),
        ({"label": ["card_arrival"], "text": ["Where is it?"]}, "text"),
        ({"label": ["pos"], "text": ["今日は良い天気"]}, "text"),
        ({"id": [1], "pixels": [[0.5]]}, "pixels"),
        ({"n": [1]}, "n"),
    ],
)
def test_one_plausible_column_needs_no_name(table, chosen):
    assert selection.inputs([], pa.table(table)) == {None: chosen}


def test_otherwise_the_error_lists_them():
    table = pa.table({"id": [1], "title": ["A good day"], "body": ["It was fine"]})
    with pytest.raises(InputError, match=r"'title', 'body'.*--column"):
        selection.inputs([], table)
    with pytest.raises(InputError, match="Did you mean 'body'"):
        selection.inputs(["bdy"], table)
    assert selection.inputs(["query=Title", "body"], table) == {"query": "title", "body": "body"}


def test_tables_whose_types_differ_join_without_loss(tmp_path):
    first = {"kind": pa.array(["a"]).dictionary_encode(), "n": pa.array([2**63], pa.uint64())}
    pq.write_table(pa.table(first), tmp_path / "0.parquet")
    pq.write_table(pa.table({"kind": ["b"], "n": [-1]}), tmp_path / "1.parquet")
    assert read(tmp_path) == [{"kind": "a", "n": 2**63}, {"kind": "b", "n": -1}]


@pytest.mark.parametrize(
    ("other", "cause"), [("logo.png", "--format"), ("_delta_log/0.json", "Delta")]
)
def test_a_folder_that_would_be_misread_is_refused(tmp_path, other, cause):
    with pytest.raises(InputError, match=cause):
        read(tree(tmp_path, {"rows.csv": "text\na\n", other: "{}"}))
