"""--dtype, --infer-types, and one --column for many."""

import datetime
import json
import math
import sys
from contextlib import closing
from decimal import Decimal

import datasets
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import new_site
from hypothesis import given
from hypothesis import strategies as st
from rows import beside, json_lines

from batchwell import InputError, PredictorError
from batchwell.data import wire
from batchwell.files import plan
from batchwell.files.arrow import parsing, tables
from batchwell.files.inflight import chunks
from batchwell.files.input.feed import Feed
from batchwell.files.input.source import Source

DAY = datetime.datetime(2024, 1, 2)


class Fed:
    """What a job would send and keep."""

    def __init__(self, path, rows=10**6, **options):
        to_do, self.notes = plan.make(path, "unused.parquet", **options), []
        with closing(Feed(Source(to_do, note=self.notes.append), to_do)) as feed:
            sections = list(iter(lambda: feed.take(rows, 2**30), None))
            self.total = feed.total
        self.kept = tables.join([section.kept for section in sections])
        self.faults = {s.first_row + at: why for s in sections for at, why in s.faults.items()}
        encoded = (part for s in sections for part in chunks.encode(s.inputs, len(s.sent), rows))
        self.batches = list(map(wire.loads, encoded))


@pytest.fixture
def csv(tmp_path):
    def write(*lines, name="in.csv"):
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))
        return tmp_path / name

    return write


@pytest.fixture
def column_of(csv):
    return lambda cells, **options: Fed(
        csv("text,v", *(f'a,"{cell}"' for cell in cells)), column="text", **options
    )


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", " -20 ", "", "0"], [1, -20, None, 0]),
        ([2**63 - 1], [2**63 - 1]),
        (["1", "2.5", ".5", "1e-05", "1.0E10", "-inf"], [1.0, 2.5, 0.5, 1e-5, 1e10, -math.inf]),
        (["9.50", "10.25", "3"], [9.5, 10.25, 3.0]),
        (["1.0", 1 / 3, f"{0.1:.18e}"], [1.0, 1 / 3, 0.1]),
        (["True", "false", ""], [True, False, None]),
    ],
)
def test_numbers_and_booleans_are_inferred(column_of, cells, expected):
    found = column_of(cells, infer_types=True).kept["v"]
    assert found.combine_chunks().equals(pa.array(expected))


@pytest.mark.parametrize(
    "odd",
    [
        *("00123", "01.5", "+4912345", "-0", "1e5", "12E3", "1,234", "1 234", "NA", "null", "Nan"),
        *("1" * 20, 2**63, "0." + "3" * 20, "1.0e999", "1.0e-999", "0x1F", "1_000", "٣", "5."),
        *("true", "2024-01-02", "5%"),
    ],
)
def test_one_cell_that_a_number_would_change_keeps_its_column_as_text(column_of, odd):
    fed = column_of(["7", odd], infer_types=True)
    assert fed.kept["v"].to_pylist() == ["7", str(odd)]
    assert f"v (it has {str(odd)!r})" in fed.notes[-1]


@pytest.mark.parametrize("cells", [["3.9", "3.10"], ["0.5", str(2**53 + 1)], ["nan"], ["", " "]])
def test_cells_that_fit_no_type_together_stay_text(column_of, cells):
    assert column_of(cells, infer_types=True).kept["v"].to_pylist() == cells


def test_the_last_cell_of_the_last_file_decides(csv, tmp_path):
    csv("id,n,zip,m", *["1,2,3,4"] * 300_000, name="a.csv")
    csv("ZIP,id,n,m", "00123,1,2.5,", name="b.csv")
    fed = Fed(tmp_path, 200_000, column="*", infer_types=True)
    assert fed.kept.schema.types == [pa.int64(), pa.float64(), pa.string(), pa.int64()]
    assert fed.total == len(fed.kept) == 300_001
    assert [(b["n"].dtype, b["m"].dtype, b["zip"][0]) for b in fed.batches] == [
        (float, float, "3")
    ] * 2
    assert (
        "Inferred types: int64 for id, m; float64 for n; str for zip (it has '00123')." in fed.notes
    )
    assert Fed(tmp_path, column="n", infer_types=True, limit=5).kept["zip"].to_pylist() == [3] * 5


def test_a_resumed_job_chooses_from_the_rows_that_are_done_too(csv):
    path = csv("zip,n", "00123,1.5", "45678,2")
    to_do = plan.make(path, "unused.parquet", column="n", infer_types=True)
    with closing(Feed(Source(to_do), to_do)) as feed:
        feed.skip(1, feed.schema, lambda: None)
        assert feed.take(9, 2**20).kept.equals(pa.table({"zip": ["45678"], "n": [2.0]}))


def test_standard_input_is_inferred_whole_and_resumes_only_with_the_same_types(csv, monkeypatch):
    with csv("id,n", *["1,2"] * 600_000, "1,2.5").open() as piped:
        monkeypatch.setattr(sys, "stdin", piped)
        found = Fed("-", column="id,n", infer_types=True).kept["n"]
        assert found.to_pylist() == [2.0] * 600_000 + [2.5]
        piped.seek(0)
        to_do = plan.make("-", "unused.parquet", column="n", infer_types=True)
        with (
            closing(Feed(Source(to_do), to_do)) as feed,
            pytest.raises(InputError, match="'n' as int64, and it is now float64"),
        ):
            feed.skip(1, pa.schema({"n": pa.int64()}), lambda: None)


@pytest.mark.parametrize(
    ("kind", "fits", "misfits"),
    [
        (
            int,
            {"007": 7, "+5": 5, "3.0": 3, "1e3": 1000, " ": None, -(2**63): -(2**63)},
            ["1.5", "NA", "nan", "1,234", "1.000", "0x10", "1_0", 2**63, "1e9999"],
        ),
        ("uint8", {"255": 255}, ["256", "-1"]),
        ("float", {"1e5": 1e5, "5.": 5.0, "INF": math.inf}, [2**53 + 1, "1e999", "1e-999", "1,5"]),
        (np.float32, {"0.5": 0.5, "16777216": 2.0**24}, ["16777217", "0.123456789", "1e39"]),
        (bool, {"Yes": True, "0": False, "": None}, ["2", "maybe"]),
        (datetime.date, {"2024-02-29": datetime.date(2024, 2, 29)}, ["2023-02-29", "1/2/2024"]),
        (
            "datetime",
            {"2024-01-02 03:04": datetime.datetime(2024, 1, 2, 3, 4)},
            ["2024-01-02T03:04:05+02:00", "2024-01-02T03:04:05.123456789"],
        ),
    ],
)
def test_a_cell_fits_its_dtype_exactly_or_fails_its_row(column_of, kind, fits, misfits):
    fed = column_of([*fits, *misfits], dtype={"V": kind})
    assert fed.kept["v"].to_pylist() == [*fits.values(), *[None] * len(misfits)]
    assert {row: why.partition(", which")[0] for row, why in fed.faults.items()} == {
        row: f"Column 'v' has {str(cell)!r}" for row, cell in enumerate(misfits, len(fits))
    }


@given(st.lists(st.from_regex(r"-?[0-9]{1,20}(\.[0-9]{1,20})?", fullmatch=True), max_size=9))
def test_no_numeral_is_rounded(texts):
    for kind in (pa.int64(), pa.int16(), pa.float32(), pa.float64()):
        values, misfits = parsing.parse(pa.array(texts, pa.string()), kind)
        for at, (text, value) in enumerate(zip(texts, values.to_pylist(), strict=True)):
            assert (value is None) == (at in misfits)
            if value is not None:
                decimals = len(text.partition(".")[2])
                shortest = str(kind.to_pandas_dtype()(value))
                assert Decimal(text) in (
                    Decimal(f"{Decimal(value):.{decimals}f}"),
                    Decimal(shortest),
                )


def test_dtype_outranks_inference_and_spares_unused_columns(csv):
    path = csv("id,zip,n,note", "1,12345,2,x", "a,b,c,d,e")
    fed = Fed(path, column="n", keep="zip", dtype=["*=float", "zip=str"], infer_types=True)
    assert fed.kept["zip"].to_pylist() == ["12345", "b"]
    assert list(fed.faults) == [1]
    assert "has 5 cells" in fed.faults[1]
    assert fed.faults[1].endswith("Column 'n' has 'c', which does not fit float64.")


def test_dtype_converts_columns_that_have_a_type(tmp_path):
    table = pa.table({"a": [1.0, math.nan, 1.5], "b": [1, None, 2**53 + 1], "c": [7, 8, None]})
    pq.write_table(table, path := tmp_path / "in.parquet")
    fed = Fed(path, column="a", dtype={"a": int, "b": float, "c": str})
    expected = {"a": [1, None, None], "b": [1.0, None, None], "c": ["7", "8", None]}
    assert fed.kept.to_pydict() == expected
    assert "'1.5'" in fed.faults[2]
    assert "'9007199254740993'" in fed.faults[2]
    pq.write_table(pa.table({"v": [b"\xff"]}), path)
    with pytest.raises(InputError, match="'v' is binary, and cannot be str"):
        Fed(path, dtype="v=str")
    path.write_text('{"v": 1}\n{"v": "2"}\n{"v": [3]}\n{"v": null}\n')
    fed = Fed(path, format="jsonl", dtype="v=int")
    assert (fed.kept["v"].to_pylist(), list(fed.faults)) == ([1, 2, None, None], [2])


@pytest.mark.parametrize(
    ("column", "kind", "expected"),
    [
        ([123456789012.0, math.nan, 0.5, 1e22], str, ["123456789012", None, "0.5", "1e+22"]),
        (np.float16([2, 0.5]), float, [2.0, 0.5]),
        ([True, False], float, [1.0, 0.0]),
        ([True], str, ["true"]),
        (np.array(["2024-01-02", "2024-01-02T00:01"], "M8[ns]"), "date", [DAY.date(), None]),
        (
            np.datetime64(DAY, "ns") + np.array([0, 1, 1000, 10**10]),
            "datetime",
            [DAY, None, DAY.replace(microsecond=1), DAY.replace(second=10)],
        ),
    ],
)
def test_a_typed_value_fits_any_type_that_holds_it(tmp_path, column, kind, expected):
    pq.write_table(pa.table({"v": column}), path := tmp_path / "in.parquet")
    assert Fed(path, dtype={"v": kind}).kept["v"].to_pylist() == expected


def test_a_missing_number_is_nan_beside_other_inputs_and_an_empty_row_alone(csv):
    path = csv("age,id,big", f"30,1,{2**53 + 1}", ",2,")
    (batch,) = Fed(path, column="*", dtype="*=int").batches
    np.testing.assert_array_equal(batch["age"], np.array([30, np.nan]), strict=True)
    assert batch["big"] == [2**53 + 1, None]
    (batch,) = Fed(path, column="age", infer_types=True).batches
    np.testing.assert_array_equal(batch, np.array([30]), strict=True)


@pytest.mark.parametrize(
    ("dtype", "message"),
    [("age", "COLUMN=TYPE"), ("age=number", "The types are"), ("agee=int", "no column 'agee'")],
)
def test_a_bad_dtype_is_refused(csv, dtype, message):
    with pytest.raises(InputError, match=message):
        Fed(csv("age", "1"), dtype=dtype)


def test_only_a_plan_with_types_is_one_that_the_release_refuses():
    def stored(**options):
        return json.loads(msgspec.json.encode(plan.make("/in.csv", "/out.csv", **options)))

    before = {"version": 1, "input": ["/in.csv"], "output": "/out.csv"}
    assert stored() == stored(dtype=(), infer_types=False) == stored(dtype=None) == before
    assert stored(infer_types=True)["version"] == 2
    typed = before | {"version": 2, "dtype": ["a=b=int64"]}
    assert stored(dtype={"a=b": int}) == stored(dtype=("a=b=Int64",)) == typed


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("c, A", ["c", "A"]),
        ("*", ["id", "a", "b", "c"]),
        ("*,-id,-b", ["a", "c"]),
        ("-id", ["a", "b", "c"]),
        ("c,*", ["c", "id", "a", "b"]),
        (["q=b", "*", "-id"], ["q", "a", "c"]),
        ("*,-id,-a,-b", ["c"]),
    ],
)
def test_one_column_option_names_many(csv, tmp_path, asked, expected):
    pq.write_table(pa.table({name: ["*"] for name in ("id", "a", "b", "c")}), tmp_path / "in.pq")
    for path in (csv("id;a;b;c", "1;*;3;4", "5;6;7;8"), tmp_path / "in.pq"):
        (batch,) = Fed(path, column=asked, keep=[]).batches
        assert list(batch) == expected
        assert all(values[0] for values in batch.values())


@pytest.mark.parametrize("name", ["a,b", "*", "-a", "*,-a"])
def test_a_column_with_the_name_of_a_list_is_that_column(csv, name):
    path = csv("Title", f'a,b,"{name}"', "1,2,3", "4,5,6")
    assert Fed(path, column=name).batches == [["3", "6"]]
    assert Fed(path, column=f"{name}=b").batches == [{name: ["2", "5"]}]


def test_a_list_may_be_the_whole_header(csv):
    assert Fed(csv("a,b", "1,2"), column="a,b").batches == [{"a": ["1"], "b": ["2"]}]
    fed = Fed(csv("Last, first", "Doe, Jo"), column="Last, first")
    assert fed.batches == [["Doe, Jo"]]
    assert "give --delimiter" in fed.notes[0]
    assert Fed(csv("a,b", "1,2"), column="q=a,b").batches == [{"q": ["1,2"]}]
    assert Fed(csv("a,b", "1,2"), column="a,b", delimiter="tab").batches == [["1,2"]]


def test_rows_that_had_such_a_header_as_one_column_are_not_resumed(csv):
    to_do = plan.make(csv("a,b", "1,2", "3,4"), "unused.parquet", column="a,b")
    with closing(Feed(Source(to_do), to_do)) as feed, pytest.raises(InputError, match="--restart"):
        feed.skip(1, pa.schema({"a,b": pa.string()}), lambda: None)


@pytest.mark.parametrize("asked", ["a,b", "-id", "*,-id"])
def test_a_cell_that_spells_the_list_is_not_the_header(csv, asked):
    fed = Fed(csv("id,a,b", f'"{asked}",1,2', "x,3,4"), column=asked)
    assert fed.batches == [{"a": ["1", "3"], "b": ["2", "4"]}]


@pytest.mark.parametrize(
    ("asked", "message"),
    [("a,x", "no column 'x'"), ("*,-x", "no column 'x'"), ("a,a", "twice"), ("-a,-b", "none")],
)
def test_a_bad_list_is_refused(csv, asked, message):
    with pytest.raises(InputError, match=message):
        Fed(csv("a,b", "1,2"), column=asked, header_line=1)


def test_a_saved_dataset_s_images_reach_the_model_as_bytes(tmp_path):
    rows = [{"bytes": b"png", "path": "a.png"}, None]
    features = datasets.Features(image=datasets.Image(), label=datasets.Value("int64"))
    datasets.Dataset.from_dict({"image": rows, "label": [0, 1]}, features).save_to_disk(tmp_path)
    fed = Fed(tmp_path)
    assert (fed.batches, fed.kept["image"].to_pylist()) == ([[b"png"]], rows)


def test_typed_columns_reach_a_predictor_and_the_output(csv, tmp_path):
    (tmp_path / "twice.py").write_text(
        "from batchwell import Predictor\n"
        "class Twice(Predictor):\n"
        "    def predict(self, batch): return batch['age'] * 2\n"
    )
    path = csv("zip,age,pay", "00123,30,1.5", "00124,old,2", "00125,,3")
    with new_site(tmp_path) as site:
        site.configure('[models.twice]\npredictor = "twice:Twice"')
        site.worker()
        with pytest.raises(PredictorError, match=r"cells of pay as text.*--infer-types"):
            site.client.run(path, tmp_path / "out.parquet", column="age,pay")
        options = {"column": "*,-zip", "dtype": {"age": int}, "infer_types": True}
        report = site.client.run(path, output := tmp_path / "out.parquet", **options)
    table = pq.read_table(output)
    assert table.schema.types[:3] == [pa.string(), pa.int64(), pa.float64()]
    np.testing.assert_equal(table["output"].to_pylist(), [60, None, math.nan])
    assert "Inferred types: str for zip (it has '00123'); float64 for pay." in report.notes
    (failure,) = json_lines(beside(output, "errors.jsonl"))
    assert failure["row"] == 1
    assert failure["cause"] == "Column 'age' has 'old', which does not fit int64."
    assert failure["input"] == '{"age": null, "pay": 2.0}'
