"""A value that passes through a file job comes out as it went in, or the job says why not."""

import datetime
import json
import re
import sys
import zipfile
from contextlib import closing
from decimal import Decimal
from functools import partial
from unittest import mock

import duckdb
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import FILE_MODELS, new_site
from release import extract
from rows import beside, committed, json_lines, read, vectors

from batchwell import InputError
from batchwell.data import wire
from batchwell.files import plan
from batchwell.files.inflight import chunks
from batchwell.files.input.feed import Feed
from batchwell.files.input.source import Source
from batchwell.storage import text
from batchwell.storage.places import Place

FAR_DATES = [datetime.datetime(9999, 12, 31), datetime.datetime(1500, 3, 1)]
BIG = 2**53 + 1


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("values")) as site:
        site.configure(f'{FILE_MODELS}[models.echo]\npredictor = "predictors:Echo"')
        site.worker()
        yield site


@pytest.fixture
def run(cluster, tmp_path):
    """Returns the output's columns, the job's notes, and the cause for each failed row."""

    def run(input, name="out.parquet", column="text", **options):
        output = tmp_path / name
        report = cluster.client.run(input, output, "echo", column=column, overwrite=True, **options)
        errors = json_lines(beside(output, "errors.jsonl")) if report.failed else []
        found = output.read_text() if ".jsonl" in name else pq.read_table(output)
        return found, " ".join(report.notes), {error["row"]: error["cause"] for error in errors}

    return run


def saved(path, values, **options):
    """A Parquet file with the values in its column v."""
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"text": ["a"] * len(values), "v": values}), path, **options)
    return path


def as_lines(folder, *values):
    """JSON Lines with these texts as the values of v."""
    (path := folder / "in.jsonl").write_text("".join(f'{{"text":"a","v":{v}}}\n' for v in values))
    return path


as_spark_saves = partial(saved, use_deprecated_int96_timestamps=True, store_schema=False)


def test_sparks_far_dates_stay_the_same(run, tmp_path):
    as_spark_saves(tmp_path / "in/0.parquet", [[datetime.datetime(2024, 2, 1)]])
    as_spark_saves(tmp_path / "in/1.parquet", [FAR_DATES])
    assert run(tmp_path / "in")[0]["v"].to_pylist() == [[datetime.datetime(2024, 2, 1)], FAR_DATES]
    assert [row["v"] for row in read(as_spark_saves(tmp_path / "a", FAR_DATES))] == FAR_DATES


def test_sparks_nanoseconds_are_kept_unless_far_dates_need_the_room(run, tmp_path):
    fine, path = pa.array([1, -1], pa.timestamp("ns")), tmp_path / "in.parquet"
    assert run(as_spark_saves(path, fine))[0]["v"].chunks == [fine]
    as_spark_saves(path, pa.StructArray.from_arrays([fine, FAR_DATES], ["fine", "far"]))
    table, notes, _ = run(path)
    assert [row["far"] for row in table["v"].to_pylist()] == FAR_DATES
    assert "'v.fine' was cut to microseconds" in notes


@pytest.mark.parametrize(
    ("version", "more", "is_noted"),
    [
        ("2.4.8", {}, True),
        ("3.5.1", {"org.apache.spark.legacyINT96": ""}, True),
        ("3.5.1", {}, False),
    ],
)
def test_sparks_legacy_calendar_has_a_note(run, tmp_path, version, more, is_noted):
    footer = {"org.apache.spark.version": version} | more
    table = pa.table({"text": ["a", "b"], "v": FAR_DATES}, metadata=footer)
    pq.write_table(table, path := tmp_path / "in.parquet")
    assert ("column 'v' in its legacy calendar" in run(path)[1]) == is_noted


@pytest.mark.parametrize("ids", [range(101, 104), range(3), range(9, 0, -3)], ids=str)
def test_a_named_range_index_is_a_column(run, tmp_path, ids):
    frame = pd.DataFrame({"n": [7, 8, 9]}, pd.RangeIndex.from_range(ids, name="doc_id"))
    frame.to_parquet(path := tmp_path / "in.parquet", row_group_size=2)
    expected = {"n": [7, 8, 9], "doc_id": list(ids), "output": [7, 8, 9]}
    assert run(path, column=None)[0].to_pydict() == expected


PERIODS = "Y Y-JUN Q Q-MAR M 3M W W-WED W-SAT B D h min s ms us ns".split()  # noqa: SIM905


def pandas_own_types():
    """A frame, and the values that it stands for."""
    times = pd.DatetimeIndex(["1901-02-05 04:05:06.789", None, "2020-12-31 23:59:59.000000001"])
    frame = pd.DataFrame({name: times.to_period(name) for name in PERIODS})
    expected = {name: [str(frame[name][0]), None, str(frame[name][2])] for name in PERIODS}
    frame["span"] = pd.arrays.IntervalArray.from_tuples([(0, 1.5), None, (2, 3)], closed="left")
    first, last = ({"left": a, "right": b, "closed": "left"} for a, b in [(0, 1.5), (2, 3)])
    return frame.assign(text="a"), expected | {"span": [first, None, last]}


@pytest.mark.filterwarnings("ignore:.*(BDay|PeriodDtype.B.)")
@pytest.mark.parametrize("suffix", ["parquet", "feather"])
def test_periods_and_intervals_keep_their_meaning(run, tmp_path, suffix):
    frame, expected = pandas_own_types()
    getattr(frame, f"to_{suffix}")(path := tmp_path / f"in.{suffix}")
    assert run(path)[0].select(list(expected)).to_pydict() == expected


@pytest.mark.filterwarnings("ignore:.*(BDay|PeriodDtype.B.)")
@pytest.mark.parametrize("suffix", ["parquet", "feather"])
def test_periods_are_read_where_pandas_has_not_defined_them(cluster, suffix):
    frame, expected = pandas_own_types()
    if suffix == "feather":
        frame["kind"], expected["kind"] = frame["M"].astype("category"), expected["M"]
    getattr(frame, f"to_{suffix}")(path := cluster.folder / f"in.{suffix}")
    flags = "--column=text", "--model=echo", "--overwrite"
    done = cluster.run("batchwell", "run", path, "-o", "out.jsonl", *flags)
    assert done.returncode == 0, done.stderr
    rows = json_lines(cluster.folder / "out.jsonl")
    assert {name: [row[name] for row in rows] for name in expected} == expected


def test_what_only_another_library_can_read_gets_a_note(run, tmp_path):
    months = pd.period_range("2020-01", periods=2, freq="M")
    pd.DataFrame({"text": "a", "v": months}, range(5, 7)).to_parquet(path := tmp_path / "in.pq")
    _, notes, _ = run(path)
    assert "index has no name" in notes and "'v' has the type pandas.period" in notes
    duckdb.sql(f"copy (select 'a' as text, interval 1 day as v) to '{path}' (format parquet)")
    assert "'v' has the type interval" in run(path)[1]
    pl.DataFrame({"v": pl.Series([1], dtype=pl.Int128)}).write_parquet(path)
    with pytest.raises(InputError, match="a type or an encoding that Arrow cannot read"):
        run(path)


def test_a_column_that_arrow_cannot_read_is_named_and_can_be_left_out(run, tmp_path):
    rows = "values ('a', [1, 2, 3]::int[3]), ('b', null)"
    duckdb.sql(f"copy (from ({rows}) t(text, v)) to '{(path := tmp_path / 'in.parquet')}'")
    with pytest.raises(InputError, match=r"its column 'v'.*--keep"):
        run(path)
    assert run(path, keep=[])[0].to_pydict() == {"output": ["a", "b"]}
    with pytest.raises(InputError, match="Did you mean 'text'"):
        run(path, column="txet", keep=[])


def as_excel_saves(path, *stored):
    """A sheet whose cells are shared texts, each stored as it is given."""
    main = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    rows = "".join(f'<row><c t="s"><v>{at}</v></c></row>' for at in range(len(stored)))
    texts = "".join(f"<si><t>{each}</t></si>" for each in stored)
    openpyxl.Workbook().save(path)
    with zipfile.ZipFile(path) as book:
        parts = {name: book.read(name).decode() for name in book.namelist()}
    listed = f'<Override PartName="/xl/texts.xml" ContentType="{kind}"/>'
    parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace("<Ov", f"{listed}<Ov", 1)
    parts["docProps/app.xml"] = parts["docProps/app.xml"].replace("Openpyxl", "")
    parts["xl/texts.xml"] = f'<sst xmlns="{main}">{texts}</sst>'
    sheet = f'<worksheet xmlns="{main}"><sheetData>{rows}</sheetData></worksheet>'
    with zipfile.ZipFile(path, "w") as book:
        for name, xml in (parts | {"xl/worksheets/sheet1.xml": sheet}).items():
            book.writestr(name, xml)
    return path


def test_a_sheets_texts_are_unescaped_once(run, tmp_path):
    shown = {
        "banner_x005F_x1080_final.png": "banner_x1080_final.png",
        "banner_x1080_final.png": "banner_x1080_final.png",  # As pandas saves it.
        "a_x005F_x000D_b_x000D_c": "a_x000D_b\rc",
        "box005F_a": "box005F_a",
        "_xD83D__xDE00_": "😀",
    }
    table, _, _ = run(as_excel_saves(tmp_path / "in.xlsx", "text", *shown))
    assert table["text"].to_pylist() == table["output"].to_pylist() == list(shown.values())


def test_a_number_that_is_too_large_for_its_date_format_stays_a_number(tmp_path):
    book = openpyxl.Workbook()
    for value in ("text", 20240201, 45323):
        book.active.append([value])
    book.active["A2"].number_format = book.active["A3"].number_format = "yyyy-mm-dd"
    book.save(path := tmp_path / "in.xlsx")
    assert read(path) == [{"text": "20240201"}, {"text": "2024-02-01"}]


def test_a_formula_with_no_saved_value_gets_a_note(tmp_path):
    pd.DataFrame({"id": [1, 2], "text": ["a", "=) thanks"]}).to_excel(
        tmp_path / "in.xlsx", index=False
    )
    assert read(tmp_path / "in.xlsx", notes := [])[1] == {"id": "2", "text": ""}
    assert "no saved value, first in B3" in notes[0]


def test_a_formula_that_xlsxwriter_left_at_0_gets_a_note(tmp_path):
    pd.DataFrame({"text": ["a", "=1+1"]}).to_excel(path := tmp_path / "in.xlsx", index=False)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    sheet = re.sub(rb"<v ?/>|<v></v>", b"<v>0</v>", parts[name := "xl/worksheets/sheet1.xml"])
    prefixed = re.sub(rb"<(/?)(?=[a-z])", rb"<\1x:", sheet).replace(b"xmlns=", b"xmlns:x=")
    with zipfile.ZipFile(path, "w") as archive:
        for part in (parts | {name: prefixed}).items():
            archive.writestr(*part)
    assert read(path, notes := [])[1] == {"text": "0"} and "first in A3" in notes[0]


def test_a_sheet_that_pandas_saved_has_no_escapes(tmp_path):
    rows = [{"text": "tile_x0001_y0002.png"}, {"text": "a_x005F_b"}]
    pd.DataFrame(rows).to_excel(tmp_path / "in.xlsx", index=False)
    assert read(tmp_path / "in.xlsx") == rows


@pytest.mark.parametrize("huge", [2**128 + 5, 2**128 - 5, "1e40", "-3.5e+38"])
def test_a_number_beyond_a_decimal_keeps_its_digits(run, tmp_path, huge):
    found = run(as_lines(tmp_path, huge, BIG))[0]["v"].to_pylist()
    assert list(map(Decimal, found)) == [Decimal(huge), BIG]


@pytest.mark.parametrize("form", ["{}", "[{}, 2]"])
def test_numbers_of_mixed_types_reach_the_model_as_an_array(tmp_path, form):
    def sent(*numerals):
        job = plan.make(as_lines(tmp_path, *map(form.format, numerals)), "o.jsonl", column="v")
        source = Source(job, Place.at(job.output), None, print, lambda: None)
        with closing(Feed(source, job)) as feed:
            return wire.loads(next(chunks.encode(feed.take(9, 2**20).inputs, len(numerals), 9)))

    expected = np.array([json.loads(form.format(number)) for number in (1 / 3, 1.0)])
    np.testing.assert_array_equal(sent("0." + "3" * 20, 1), expected, strict=True)
    assert sent(0.5, BIG) == [json.loads(form.format(number)) for number in (0.5, BIG)]


def test_odd_values_stop_no_job(run, cluster, tmp_path):
    deep = '{"k":' * 600 + "null" + "}" * 600
    assert run(as_lines(tmp_path, deep), keep=[])[0].to_pydict() == {"output": ["a"]}
    np.savez(path := tmp_path / "in.npz", text=["a"], z=[1j], day=np.array([2**33], "M8[D]"))
    assert run(path, keep=["day"])[0]["day"].cast("i8").to_pylist()[0] // 1000 == 2**33 * 86_400
    table = pa.table({"text": ["a"]}, metadata={"pandas": '{"index_columns": null}'})
    pq.write_table(table, path := tmp_path / "in.parquet")
    assert read(path) == [{"text": "a"}]
    saved(path, pa.array([r'"cut \ud83d"'], pa.json_()))
    cluster.client.run(path, tmp_path / "out.csv", "echo", column="text")
    assert "cut \ufffd" in (tmp_path / "out.csv").read_text()


def test_an_arrays_unit_of_time_keeps_its_multiple(tmp_path):
    np.save(path := tmp_path / "in.npy", np.array([3], "m8[10ms]"))
    assert read(path) == [{"input": datetime.timedelta(milliseconds=30)}]


def at_noon(zone, unit="ms"):
    return pa.array([43_200], pa.timestamp("s", zone)).cast(pa.timestamp(unit, zone))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([BIG], [2.0, None], pa.array([BIG, 2, None])),
        ([1], [0.5], pa.array([1, 0.5])),
        ([BIG], [0.5], pa.array([str(BIG), "0.5"], pa.json_())),
        ([[BIG]], [[2.0]], pa.array([[BIG], [2]])),
        (pa.array([2**64 - 1], "u8"), [1], pa.array([2**64 - 1, 1], "u8")),
        (pa.array([2**64 - 1], "u8"), [-1], pa.array([2**64 - 1, -1], pa.decimal128(38))),
        (pa.nulls(1, pa.timestamp("ns")), FAR_DATES, pa.array([None, *FAR_DATES])),
        ([float("nan")], ["a"], pa.array([None, "a"])),
        (pa.nulls(1, pa.int32()), ["a"], pa.array([None, "a"])),
        (at_noon("Asia/Tokyo"), at_noon("UTC", "us"), pa.concat_arrays([at_noon("UTC", "us")] * 2)),
        (
            pa.array([1], "duration[ms]"),
            pa.array([1], "duration[us]"),
            pa.array([1000, 1], "duration[us]"),
        ),
    ],
)
def test_parts_whose_types_differ_keep_their_values(run, tmp_path, first, second, expected):
    saved(tmp_path / "in/0.parquet", first)
    saved(tmp_path / "in/1.parquet", second)
    for options in ({}, {"name": "parts", "window": 1}):
        table, notes, _ = run(tmp_path / "in", **options)
        assert table["v"].combine_chunks() == expected
        assert ("'v' holds JSON text" in notes) == (expected.type == pa.json_())


def test_parts_that_no_type_fits_are_refused_by_name(run, tmp_path):
    saved(tmp_path / "in/0.parquet", FAR_DATES)
    saved(tmp_path / "in/1.parquet", pa.array([1], pa.timestamp("ns")))
    with pytest.raises(InputError, match="Column 'v'"):
        run(tmp_path / "in")


@pytest.mark.parametrize("value", ["red fox", True, [1, 2], {"a": 1}])
def test_nan_among_other_values_is_a_missing_one(run, tmp_path, value):
    path = as_lines(tmp_path, json.dumps(value), "NaN", "NaN", json.dumps(value))
    for block_bytes in (2**20, 24):
        with mock.patch.object(text, "_BLOCK_BYTES", block_bytes):
            table, _, errors = run(path, column="v")
        assert table["v"].to_pylist() == [value, None, None, value] and not errors
        assert table.column(2).is_null().to_pylist() == [False, True, True, False]


@pytest.mark.parametrize(
    "numeral",
    [
        "0.1234567890123456789012",
        "1700000000.123456789",
        "98765432109876.543",
        f"{BIG}.0",
        f"[1,{10**30}]",
        "1e999",
        "1E-999",
    ],
)
def test_a_json_number_keeps_the_digits_that_a_float_lacks(run, tmp_path, numeral):
    path = as_lines(tmp_path, numeral)
    assert f'"v":{numeral},' in run(path, "out.jsonl")[0]
    (found,) = run(path)[0]["v"].to_pylist()
    exact = json.loads(numeral, parse_float=Decimal)
    assert (Decimal(found) if isinstance(found, str) else found) == exact


def test_nan_among_numbers_stays_in_parquet_and_gets_a_note_in_json(run, tmp_path):
    path = as_lines(tmp_path, 1, "NaN", "-Infinity")
    assert str(run(path)[0]["v"].to_pylist()) == "[1.0, nan, -inf]"
    assert "'v' has NaN or infinity" in run(path, "out.jsonl")[1]


def test_no_column_is_lost_for_its_name(run, tmp_path):
    row = {"text": "a", "id": 1, "ID": 2, "batchwell:note": 3, chr(0xD83D): 4, chr(0xD83E): 5}
    (path := tmp_path / "in.jsonl").write_text(json.dumps(row))
    assert list(json.loads(run(path, "out.jsonl")[0]).values()) == [*row.values(), "a"]


def test_an_array_refuses_integers_that_its_floats_would_change(cluster, tmp_path):
    with pytest.raises(InputError, match="integers beyond"):
        path = saved(tmp_path / "in.parquet", [BIG, None])
        cluster.client.run(path, tmp_path / "out.npy", "echo", column="v")


def test_a_csv_that_escapes_a_formula_says_so(cluster, tmp_path):
    path = as_lines(tmp_path, '"=1"')
    (note,) = cluster.client.run(path, tmp_path / "out.csv", "echo", column="text").notes
    assert "--exact-csv" in note


def not_utf8(folder, form):
    data = b"caf\xc3\xa9,a\ncut \xff,a\n\xc3\xa9,a\n"
    texts = pa.array([b"a", b"cut \xff", b"c"]).view(pa.string())
    match form:
        case "csv":
            (folder / "in.csv").write_bytes(b"v,text\n" + data)
        case "npz":
            np.savez(folder / "in.npz", text=["a"] * 3, v=["a", "cut \ud83d", "c"])
        case "jsonl":
            as_lines(folder, '"a"', r'"cut \ud83d"', '"c"')
        case "json":
            rows = [{"text": "a", "v": {"k": [v]}} for v in ("a", "cut \ud83d", "c")]
            (folder / "in.json").write_text(json.dumps(rows))
        case "parquet":
            saved(folder / "in.parquet", texts)
        case "map.parquet":
            saved(folder / "in.map.parquet", pa.MapArray.from_arrays(range(4), ["k"] * 3, texts))
        case "json.parquet":
            saved(folder / "in.json.parquet", pa.array(["1", "{cut", "3"], pa.json_()))
    return folder / f"in.{form}"


@pytest.mark.parametrize(
    "form", ["csv", "npz", "jsonl", "json", "parquet", "map.parquet", "json.parquet"]
)
def test_bad_text_costs_its_row_only_if_its_column_is_sent_or_kept(run, tmp_path, form):
    path = not_utf8(tmp_path, form)
    assert run(path, keep=["text"])[::2] == (pa.table({"text": ["a"] * 3, "output": ["a"] * 3}), {})
    for options in ({}, {"column": "v", "keep": []}):
        lines, _, errors = run(path, "out.jsonl", **options)
        assert list(errors) == [1] and "Column 'v'" in errors[1]
        outputs = [json.loads(line).popitem()[1] for line in lines.splitlines()]
        assert [output is None for output in outputs] == [False, True, False]


@pytest.mark.parametrize(
    "values",
    [
        pa.array(["1", str(2**64), "3"], pa.json_()),
        pa.array(["1", "[" * 150 + "]" * 150, "3"], pa.json_()),
        pa.array(["1", r'"cut \ud83d"', "3"], pa.json_()),
        pa.array([1, 2**30, 3], pa.date32()),
    ],
    ids=["a huge integer", "deep nesting", "half an emoji", "a far date"],
)
def test_a_value_that_cannot_be_sent_costs_one_row_and_is_kept(run, tmp_path, values):
    table, _, errors = run(path := saved(tmp_path / "in.parquet", values), column="v")
    assert table["v"].combine_chunks() == values
    assert table["output"].is_null().to_pylist() == [False, True, False]
    assert list(errors) == [1] and "column 'v' cannot be sent" in errors[1]
    assert not run(path)[2]


def test_types_that_differ_in_a_column_that_is_not_kept_cost_nothing(run, tmp_path):
    saved(tmp_path / "in/0.parquet", FAR_DATES)
    saved(tmp_path / "in/1.parquet", pa.array([1], pa.timestamp("ns")))
    assert run(tmp_path / "in", column=None, keep=[])[0]["output"].to_pylist() == ["a"] * 3


_STOP_HALFWAY = """
import contextlib, json, sys, batchwell
def stop(report):
    if report.committed and not report.has_ended:
        raise batchwell.CancelledError
with batchwell.Client() as client, contextlib.suppress(batchwell.CancelledError):
    client.run(*sys.argv[1:3], params=json.loads(sys.argv[3]), window=90, on_progress=stop)
"""


@pytest.mark.parametrize("year", [2024, 9999])
def test_a_job_that_the_release_began_goes_on_unless_it_changed_a_value(
    cluster, tmp_path_factory, tmp_path, year
):
    days = pd.date_range(f"{year}-02-01", periods=200, unit="us")
    frame = pd.DataFrame({"text": [f"row {n}" for n in range(200)], "at": days})
    input, output, gate = tmp_path / "in.parquet", tmp_path / "out.parquet", cluster.gate()
    frame.rename_axis("id").to_parquet(input, use_deprecated_int96_timestamps=True)
    command = [sys.executable, "-P", "-c", _STOP_HALFWAY, input, output, json.dumps(gate.params)]
    cluster.run(*command, PYTHONPATH=str(extract(tmp_path_factory.getbasetemp())))
    gate.open()
    assert 0 < committed(output) < 200
    if year == 9999:
        with pytest.raises(InputError, match=r"column 'at' .* --restart"):
            cluster.client.run(input, output, params=gate.params)
        return
    report = cluster.client.run(input, output, params=gate.params)
    expected = frame.to_dict("list") | {"output": vectors(200)}
    assert report.resumed and pq.read_table(output).to_pydict() == expected
    assert any("index 'id' is left out" in note for note in report.notes)
