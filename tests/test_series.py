"""A column of pandas, Polars, Arrow or `datasets` is a batch."""

import datetime
import subprocess
import sys

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import tasks
from batchwell import InputError
from batchwell.data import batches, wire

BIG = 2**53 + 1
NOON = datetime.datetime(2024, 1, 2, 12)


def shuffled(values):
    return datasets.Dataset.from_dict({"v": values[::-1]}).select(range(len(values))[::-1])


COLUMNS = {
    "pandas": lambda values: pd.Series(pd.array(values), index=[7] * len(values)),
    "pandas array": pd.array,
    "pandas index": lambda values: pd.Index(pd.array(values)),
    "pandas category": lambda values: pd.Series(pd.array(values)).astype("category"),
    "pandas on Arrow": lambda values: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values))),
    "Polars": pl.Series,
    "Arrow": lambda values: pa.array([None, *values])[1:],
    "Arrow dictionary": lambda values: pa.array(values).dictionary_encode(),
    "Arrow chunks": lambda values: pa.chunked_array([pa.array(values)[:1], pa.array(values)[1:]]),
    "Dataset": lambda values: shuffled(values)["v"],
    "Dataset for NumPy": lambda values: shuffled(values).with_format("numpy")["v"],
    "Dataset field": lambda values: shuffled([{"k": value} for value in values])["v"]["k"],
}


def sent(column):
    return wire.loads(wire.dumps_from_caller(batches.as_batch(column)))


@pytest.mark.parametrize("make", COLUMNS.values(), ids=COLUMNS)
def test_values_are_exact_and_a_missing_one_is_none_or_nan(make):
    for values in (["a", None, "nan"], ["a", "b"], [BIG, None], [True, None], [NOON, None]):
        found = sent(make(values))
        assert (found, list(map(type, found))) == (values, list(map(type, values)))
    for values in ([BIG, 1], [True, False], [0.1, 2.5]):
        np.testing.assert_array_equal(sent(make(values)), np.array(values), strict=True)
    np.testing.assert_array_equal(sent(make([0.1, None])), np.array([0.1, np.nan]), strict=True)


def test_every_mark_of_a_missing_text_is_none():
    assert sent(pd.Series(["a", np.nan, pd.NA, pd.NaT, None], dtype=object)) == ["a", *[None] * 4]
    assert sent(pd.Series(["a", np.nan])) == sent(pl.Series(["a", None], dtype=pl.Categorical))
    assert sent(pd.Series([], dtype=object)) == sent(pa.chunked_array([], pa.string())) == []


def test_vectors_are_one_array_unless_one_is_missing():
    rows, kind = [[1, 2], [3, BIG]], pa.list_(pa.int64(), 2)
    for column in (pa.chunked_array([rows[:1], rows[1:]], kind), pl.Series(np.array(rows))):
        np.testing.assert_array_equal(sent(column), np.array(rows), strict=True)
    for holed in ([[1, None], [3, BIG]], [None, [3, BIG]]):
        assert sent(pa.array(holed, kind)) == sent(pl.Series(pa.array(holed, kind))) == holed
    assert sent(pd.Series(rows)) == sent(shuffled(rows)["v"]) == rows


def test_a_dataset_gives_its_files_bytes_and_what_its_transform_makes(tmp_path):
    (path := tmp_path / "a.png").write_bytes(b"on disk")
    rows = [{"bytes": b"held", "path": None}, {"bytes": None, "path": str(path)}, None]
    assert sent(shuffled(rows).cast_column("v", datasets.Image())["v"]) == [
        b"held",
        b"on disk",
        None,
    ]
    doubled = shuffled(["a"]).with_transform(lambda rows: {"v": [v * 2 for v in rows["v"]]})
    assert sent(doubled["v"]) == ["aa"]


def test_a_whole_table_is_refused_with_advice():
    for table in (pd.DataFrame({"a": [1]}), pl.DataFrame({"a": [1]}), pa.table({"a": [1]})):
        with pytest.raises(InputError, match="one of its columns"):
            batches.as_batch(table)


def test_no_library_is_imported_to_look_for_its_columns():
    code = (
        "import sys, numpy; from batchwell.data import series; series.plain(object());"
        "assert not {'pandas', 'polars', 'pyarrow', 'datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_each_way_to_call_takes_a_series(shared):
    texts, expected = pd.Series(["a", None], index=[9, 3]), ["a", None]
    assert shared.client.infer(texts) == shared.client.submit(texts).get(30) == expected
    assert shared.client.infer({"q": texts, "d": pl.Series(expected)}) == {
        "q": expected,
        "d": expected,
    }
    assert tasks.infer.delay(texts).get(30) == expected
    assert (tasks.infer.s(texts) | tasks.infer.si(texts)).delay().get(30) == expected
