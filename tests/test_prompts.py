"""Prompts, choices and schemas as people give them, up to the texts that a model is sent."""

import datetime
import json
from contextlib import closing
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwell import InputError
from batchwell.data import answer_schemas
from batchwell.files import plan
from batchwell.files.arrow import answer_types, cells
from batchwell.files.arrow.cells import JSON
from batchwell.files.input.feed import Feed
from batchwell.files.input.source import Source


def make(**options):
    return plan.make("in.csv", "out.csv", **options)


def filled(path, prompt, **options):
    """Each row's prompt or fault, and None for an empty row."""
    to_do = plan.make(path, "unused.parquet", prompt=prompt, **options)
    with closing(Feed(Source(to_do), to_do)) as feed:
        section = feed.take(1000, 2**20)
    found = dict(zip(section.sent, section.inputs[None], strict=True)) | section.faults
    return [found.get(row) for row in range(section.rows)]


@pytest.fixture
def tickets(tmp_path):
    path = tmp_path / "in.csv"
    path.write_text('Export of May\n\nid,First Name,"a,b"\n00123,{id} {{x}},1\n7,,2\n, ,3\n')
    return path


def test_names_match_as_columns_do_and_a_cell_is_only_text(tickets):
    found = filled(tickets, '{{"n": {ID}}}: { first  name }, {id}')
    assert found == ['{"n": 00123}: {id} {{x}}, 00123', '{"n": 7}: , 7', None]
    assert filled(tickets, "{a,b}", column="a,b", keep=[]) == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("{frist name}", {}, "no column 'frist name'.*First Name, a,b, id"),
        ('{id} as in {"team": "cards"}', {}, "looks like JSON.*twice"),
        ('{id}\n{"a": {"b": 1}}', {}, "Line 2.*JSON example"),
        ("{id} {}", {}, "no column's name"),
        ("{id}}", {}, "no column's name"),
        ("{id:>5}", {}, "no format"),
        ("{id.__class__}", {}, "attribute"),
        ("Hello {{id}}", {}, "names no column"),
        ("", {}, "names no column"),
        ("{id}", {"column": "First Name"}, "leave --column out"),
        ("{id}", {"column": "x=id"}, "leave --column out"),
        ("{id} {a,b}", {"paths": True}, "which of the prompt's columns"),
        ("{id}", {"by_reference": True}, "by-reference"),
    ],
)
def test_a_prompt_that_cannot_be_filled_is_refused(tickets, prompt, options, cause):
    with pytest.raises(InputError, match=cause):
        filled(tickets, prompt, header_line=3, **options)


@pytest.mark.parametrize(
    ("values", "texts"),
    [
        ([3, None, 2**62 + 1], ["3", "", "4611686018427387905"]),
        ([3.0, float("nan"), 2.5], ["3", "", "2.5"]),
        (pa.array([0.1], pa.float32()), ["0.1"]),
        ([Decimal("9.0")], ["9.0"]),
        ([False], ["false"]),
        ([datetime.date(2024, 3, 1)], ["2024-03-01"]),
        ([datetime.datetime(2024, 3, 1, 9, 30)], ["2024-03-01T09:30:00"]),
        ([datetime.time(9, 30, 0, 5000)], ["09:30:00.005000"]),
        ([["é", None], []], ['["é",null]', "[]"]),
        ([{"a": 1}], ['{"a":1}']),
        (["é".encode(), None], ["é", ""]),
        (pa.array(["null", "3.0"]).dictionary_encode(), ["null", "3.0"]),
    ],
)
def test_how_cells_read(tmp_path, values, texts):
    pq.write_table(
        pa.table({"v": values, "k": ["k"] * len(values)}), path := tmp_path / "in.parquet"
    )
    assert filled(path, "{k}{v}") == [f"k{text}" for text in texts]


def test_mixed_values_read_alike_and_bytes_fail_their_row(tmp_path):
    (path := tmp_path / "in.jsonl").write_text('{"v": 3}\n{"v": 2.5}\n{"v": "00123"}\n{"w": 1}\n')
    assert filled(path, "{v}") == ["3", "2.5", "00123", None]
    pq.write_table(pa.table({"v": [b"\xff", b"ok"]}), path := tmp_path / "in.parquet")
    fault, good = filled(path, "{v}")
    assert "not UTF-8" in fault and good == "ok"


def test_files_stand_in_a_prompt_by_their_contents(tmp_path):
    (folder := tmp_path / "notes").mkdir()
    for name, text in {"a.txt": "One {path}", "b.txt": "\n", "c.md": "Three"}.items():
        (folder / name).write_text(text, "utf-16")
    assert filled(folder, "{path}: {text}") == ["a.txt: One {path}", None, "c.md: Three"]
    with pytest.raises(InputError, match=r"Put \{text\}"):
        filled(folder, "Summarise {path}")
    (path := tmp_path / "in.csv").write_text("title,file\nC,notes/c.md\nD,notes/d.md\n")
    good, fault = filled(path, "{title}: {file}", paths=True, column="file")
    assert good == "C: Three" and "no file" in fault


def test_a_long_prompt_counts_toward_the_size_of_a_section(tmp_path):
    (path := tmp_path / "in.csv").write_text("text\n" + "a\n" * 100)
    assert len(filled(path, "{text}" + "x" * 2**18)) == 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_prompt_and_schema_files_as_people_save_them(tmp_path, encoding, end):
    (prompt := tmp_path / "ask.txt").write_text("Café {text}\n\nWhy?\n", encoding, newline=end)
    (schema := tmp_path / "a.json").write_text('{\n"enum": ["café"]}\n', encoding, newline=end)
    found = make(prompt_file=prompt, schema=schema)
    assert (found.prompt, found.schema) == ("Café {text}\n\nWhy?", {"enum": ["café"]})


@pytest.mark.parametrize(
    ("given", "choices"),
    [
        ("a , b c,a", ["a", "b c"]),
        ('no, "yes, in full"', ["no", "yes, in full"]),
        ('["a,b", " c"]', ["a,b", " c"]),
        ("[a],[b]", ["[a]", "[b]"]),
        ("a\r\nb\n", ["a", "b"]),
        ({"b", "a"}, ["a", "b"]),
        (("b,c", "a"), ["b,c", "a"]),
        (np.unique(["b", "a"]), ["a", "b"]),
        ("(a) yes,'tis so,no (b)", ["(a) yes", "'tis so", "no (b)"]),
    ],
)
def test_choices(given, choices):
    assert make(choices=given).choices == choices


def fields(**properties):
    return {"type": "object", "properties": properties}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"choices": "a,,b"}, "is empty"),
        ({"choices": "a;b"}, "two or more"),
        ({"choices": [1, 2]}, "is a text"),
        *(
            ({"choices": given}, "those brackets or quotes")
            for given in ("['a', 'b']", "[a,b]", '["a","b",]', "{a,b}", "('a', 'b')", "'a','b'")
        ),
        ({"choices": "a,b", "schema": {}}, "not both"),
        ({"prompt": "{a}", "prompt_file": "a"}, "not both"),
        ({"prompt_file": "none.txt"}, "Cannot read the prompt file"),
        ({"schema": '{"type": "object",}'}, "not JSON.*line 1"),
        ({"schema": [1]}, "JSON object"),
        ({"schema": {"team": "string"}}, "any answer would fit"),
        ({"schema": fields(a={"type": "text"})}, r"wrong at \$.properties.a.type.*'string'"),
        ({"schema": fields(a={"pattern": "("})}, "regex"),
        ({"schema": {"$schema": []}}, "draft"),
        ({"schema": {"properties": []}}, r"wrong at \$.properties: \[\] is not of type 'object'"),
        ({"schema": fields(a={"$defs": 3})}, "wrong at .*defs.*3 is not of type 'object'"),
        *(
            (
                {"schema": {"$schema": f"http://json-schema.org/{draft}/schema#", key: 3}},
                "is an object of schemas",
            )
            for draft, key in (("draft-07", "$defs"), ("draft-03", "definitions"))
        ),
        ({"schema": {"maximum": 2**70}}, "64 bits"),
        ({"schema": fields(a={"$ref": "#/$defs/A"})}, "names nothing"),
        ({"schema": fields(a={"$ref": "other.json"})}, "names nothing"),
        ({"schema": {"$ref": "#/x", "x": {"items": {"$ref": "#/y"}}}}, "names nothing"),
        ({"schema": {"$ref": "#/x", "x": {"type": 1}}}, "is wrong"),
        ({"schema": {"anyOf": [{"type": "null"}, {"$ref": "#"}]}}, "back to itself"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        make(**options)


def test_a_reference_to_a_file_that_exists_is_not_followed(tmp_path):
    (path := tmp_path / "other.json").write_text('{"type": "string"}')
    with pytest.raises(InputError, match="No file or address is fetched"):
        make(schema={"$ref": path.as_uri()})


def test_only_a_plan_with_these_options_has_their_version():
    assert make(params={"schema": 1, "system": 2}).version == 1
    asked = [{"prompt": "{a}"}, {"system": ""}, {"choices": "a,b"}, {"schema": {}}]
    assert {make(**options).version for options in asked} == {3}


TEXT, INTEGER = {"type": "string"}, {"type": "integer"}


@pytest.mark.parametrize(
    ("schema", "kind", "value"),
    [
        ({"anyOf": [INTEGER, {"type": "null"}]}, pa.int64(), 3.0),
        ({"type": ["integer", "number", "null"]}, pa.float64(), 3),
        ({"enum": [1, 2, None]}, pa.int64(), 2),
        ({"const": True}, pa.bool_(), True),
        ({"enum": ["a", 1]}, JSON, "a"),
        ({"oneOf": [TEXT, INTEGER]}, JSON, 1),
        ({}, JSON, [1, "a"]),
        ({"type": "array"}, JSON, [1]),
        ({"items": {"$ref": "#/$defs/A"}, "$defs": {"A": TEXT}}, pa.list_(pa.string()), []),
        ({"type": "array", "prefixItems": [TEXT], "items": INTEGER}, JSON, ["a", 1]),
        (
            {"allOf": [fields(b=TEXT, a={}), fields(a=INTEGER)]},
            pa.struct({"b": pa.string(), "a": pa.int64()}),
            {"b": "x", "a": 1},
        ),
        (
            {"type": "object", "oneOf": [fields(k={"const": "a"}), fields(k=TEXT, n=INTEGER)]},
            pa.struct({"k": pa.string(), "n": pa.int64()}),
            {"k": "a", "n": None},
        ),
        (
            fields(a=fields(b=TEXT) | {"additionalProperties": True}, next={"$ref": "#"}),
            pa.struct({"a": JSON, "next": JSON}),
            {"a": {"c": 1}, "next": {"a": {}}},
        ),
    ],
)
def test_a_type_comes_from_the_schema_and_holds_its_values(schema, kind, value):
    assert answer_types.of(make(schema=schema).schema) == kind
    column = answer_types.column([answer_types.fitted(value, kind, pytest.fail), None], kind)
    assert (column.type, cells.values(column)) == (kind, [value, None])


@pytest.mark.parametrize(
    ("part", "value", "fault"),
    [
        ({"minimum": 0}, -1, "$.a is less than the minimum of 0"),
        ({"enum": ["x"]}, "it's", "$.a is not one of ['x']"),
        ({"required": ["b"]}, {}, "in $.a, 'b' is a required property"),
        ({"format": "date"}, "2023-02-30", "$.a is not a 'date'"),
        ({}, [2**63], "$.a[0] is an integer beyond 64 bits"),
        ({}, json.loads("[" * 99 + "]" * 99), "it is nested more than 64 deep"),
    ],
)
def test_a_fault_names_the_place_and_the_rule(part, value, fault):
    assert answer_schemas.fault(fields(a=part), {"a": value}).startswith(fault)
