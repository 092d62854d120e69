"""File jobs and `map` on a chat model. Its server answers each row with the row's own prompt."""

import csv
import datetime
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest
from harness import new_site, until
from rows import beside, json_lines, numbered, write_csv

from batchwell import CancelledError, InputError, JobReport
from batchwell.files.frames import progress

PROMPT_TOKENS, COMPLETION_TOKENS = 7, 3
SCHEMA = {
    "type": "object",
    "properties": {
        "why": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "count": {"type": "integer", "minimum": 0},
        "due": {"type": "string", "format": "date"},
        "items": {"type": "array", "items": {"$ref": "#/$defs/Item"}},
        "any": {},
    },
    "$defs": {"Item": {"properties": {"price": {"type": "number"}, "tag": {}}}},
}
COLUMNS = {
    "output_why": pa.string(),
    "output_count": pa.int64(),
    "output_due": pa.date32(),
    "output_items": pa.list_(pa.struct({"price": pa.float64(), "tag": pa.json_()})),
    "output_any": pa.json_(),
}
OWN = """
import json, batchwell

class Own(batchwell.Predictor):
    async def predict_row(self, row, schema=None, choices=None):
        return json.loads(row)
"""


class Parrot(BaseHTTPRequestHandler):
    """A prompt that ends in ... is cut off there."""

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append(asked)
        text = asked["messages"][-1]["content"]
        schema = asked.get("response_format", {}).get("json_schema", {}).get("schema", {})
        if "enum" in schema.get("properties", {}).get("answer", {}):
            text = json.dumps({"answer": text})
        reason = "length" if text.endswith("...") else "stop"
        usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": COMPLETION_TOKENS}
        choice = {"message": {"content": text}, "finish_reason": reason}
        body = json.dumps({"choices": [choice], "usage": usage}).encode()
        if text == "hold":
            self.server.is_open.wait(90)
        is_away = self.server.is_away
        self.send_response(503 if is_away else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(b'{"error": {"message": "Back soon"}}' if is_away else body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    is_away = False


@pytest.fixture(scope="module")
def server():
    with Server(("127.0.0.1", 0), Parrot) as server:
        server.asked, server.is_open = [], threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def site(server, tmp_path_factory):
    chat = f'kind = "chat"\nsource = "parrot"\nurl = "http://127.0.0.1:{server.server_port}/v1"'
    root = tmp_path_factory.getbasetemp()
    with new_site(tmp_path_factory.mktemp("chat")) as site:
        site.configure(
            f'default_model = "llm"\nread_roots = ["{root}"]\nwrite_roots = ["{root}"]\n'
            f"[models.llm]\n{chat}\n[models.configured]\n{chat}\n"
            'options = { details = true, schema = { type = "object" } }\n'
            '[models.own]\npredictor = "own:Own"\n'
            '[models.echo]\npredictor = "predictors:Echo"\n'
            '[models.piped]\nkind = "pipeline"\nsteps = ["echo"]\n'
        )
        site.write("own.py", OWN)
        site.worker()
        yield site


@pytest.fixture
def run(site, tmp_path):
    """A job whose model gives these answers. Returns its report, and its output's path."""

    def run(answers, name="out.parquet", **options):
        pq.write_table(pa.table({"text": pa.array(answers, pa.string())}), tmp_path / "in.parquet")
        options = {"max_errors": "100%", "overwrite": True} | options
        return site.client.run(tmp_path / "in.parquet", tmp_path / name, **options), tmp_path / name

    return run


def errors(output):
    return json_lines(beside(output, "errors.jsonl"))


def test_a_cut_off_answer_fails_with_its_whole_text_and_one_cause(run):
    cut = [f'it\'s "{word}" {"long " * 200}...' for word in ("this", "that's", "other")]
    report, output = run(["whole", *cut, " "])
    assert pq.read_table(output)["output"].to_pylist() == ["whole", None, None, None, None]
    assert [each["answer"] for each in errors(output)] == cut
    assert (report.failed, report.empty) == (3, 1)
    assert "The cause (3 rows" in (note := report.notes[-1]) and "long" not in note
    assert "max_new_tokens" in note and "details=true" in note
    assert (report.prompt_tokens, report.completion_tokens) == (4 * 7, 4 * 3)
    assert report.tokens_per_s == pytest.approx(40 / report.seconds)


def test_an_answer_that_the_model_fails_has_advice_and_its_tokens_count(run):
    report, output = run(["{}", "{...", "[]"], schema=SCHEMA, params={"max_new_tokens": 3})
    assert "max_new_tokens = 3. Raise that parameter" in errors(output)[0]["cause"]
    assert (report.failed, report.prompt_tokens, report.completion_tokens) == (2, 3 * 7, 3 * 3)


def test_details_keep_a_cut_off_text_and_add_columns(run):
    _, output = run(["cut..."], "out.jsonl", params={"details": True})
    details = {"output_prompt_tokens": 7, "output_completion_tokens": 3}
    assert json_lines(output) == [
        {"text": "cut...", "output": "cut...", "output_finish_reason": "length"} | details
    ]
    _, output = run(['{"count": 1}', "{..."], schema=SCHEMA, params={"details": True})
    found = pq.read_table(output)
    assert found.column_names == ["text", *COLUMNS, "output_finish_reason", *details]
    assert found["output_count"].to_pylist() == [1, None]


def test_choices_and_the_system_message(run, server):
    _, output = run(["b", "c"], prompt="{text}", choices="a, b", system="Be {brief}.")
    assert pq.read_table(output)["output"].to_pylist() == ["b", None]
    assert server.asked[-1]["messages"][0] == {"role": "system", "content": "Be {brief}."}
    assert "not one of the choices" in errors(output)[0]["cause"]


def test_fields_are_typed_columns_and_an_invalid_answer_fails_alone(run, server):
    whole = {"count": 2.0, "due": "2024-03-01", "items": [{"price": 1, "tag": [1]}], "any": "=1"}
    bad = ['{"count": -1}', '{"count": -2}', f'{{"count": {10**30}}}', '{"count": 1e30}', "{", "[]"]
    bad.append(json.dumps({"items": [{"price": 2**53 + 1}]}))
    answers = ["{}"] * 20 + [json.dumps(whole | {"other": 1}), *bad]
    report, output = run(answers, schema=SCHEMA, window=9)
    assert pq.read_table(output).to_pylist()[20] == {
        "text": answers[20],
        "output_why": None,
        "output_count": 2,
        "output_due": datetime.date(2024, 3, 1),
        "output_items": [{"price": 1.0, "tag": "[1]"}],
        "output_any": '"=1"',
    }
    assert [each["row"] for each in errors(output)] == list(range(21, 28))
    assert errors(output)[2]["answer"] == bad[2]
    assert "(2 rows, such as row 21)" in report.notes[-1] and "minimum" in report.notes[-1]
    assert any("'$.other'" in note for note in report.notes)
    sent = server.asked[-1]["response_format"]["json_schema"]["schema"]
    assert list(sent["properties"]) == list(SCHEMA["properties"])
    _, output = run(answers[20:21], "out.csv", schema=SCHEMA)
    (row,) = csv.DictReader(output.read_text().splitlines())
    assert (row["output_count"], row["output_any"]) == ("2", "'=1")


@pytest.mark.parametrize("answers", [[], [""], ["{}"], ["{..."]])
def test_the_columns_are_the_same_with_no_values(site, run, answers):
    for options in ({"schema": SCHEMA}, {"params": {"schema": SCHEMA}}):
        found = pq.read_schema(run(answers, **options)[1])
        assert dict(zip(found.names[1:], found.types[1:], strict=True)) == COLUMNS
    assert pq.read_schema(run(answers)[1]).field("output").type == pa.string()
    table = pa.table({"text": pa.array(answers, pa.string())})
    options = {"schema": SCHEMA, "max_errors": "100%", "error_column": "error"}
    assert site.client.map(table, **options).schema.types[1:-1] == list(COLUMNS.values())
    for frame in (table.to_pandas(), pl.from_arrow(table)):
        assert list(site.client.map(frame, **options).columns) == ["text", *COLUMNS, "error"]


def test_a_top_level_that_is_no_object_is_one_column(run):
    _, output = run(['{"answer": [1, 2]}'], schema={"type": "array", "items": {"type": "integer"}})
    assert pq.read_table(output)["output"].to_pylist() == [[1, 2]]


def test_options_in_the_models_config_give_no_wrong_result(run):
    _, output = run(['{"a": 1}', "{..."], "out.jsonl", model="configured")
    assert [row["output_a"] for row in json_lines(output)] == [1, None]
    _, output = run(["a"], "out.jsonl", model="configured", choices="a,b")
    assert json_lines(output) == [{"text": "a", "output": "a"}]


def test_the_answers_of_a_users_own_predictor_are_checked_too(run):
    _, output = run(['{"count": 1}', '{"count": "1"}'], model="own", schema=SCHEMA)
    assert pq.read_table(output)["output_count"].to_pylist() == [1, None]
    _, output = run(['"a"', '["a"]'], model="own", choices="a,b")
    assert pq.read_table(output)["output"].to_pylist() == ["a", None]
    _, output = run(["1"], model="own", params={"schema": "public"})  # It may mean anything there.
    assert pq.read_table(output)["output"].to_pylist() == [1]


class Triage(pydantic.BaseModel):
    team: Literal["cards", "other"] = "other"
    code: str

    @pydantic.field_validator("code")
    @classmethod
    def _known(cls, code):
        if code == "none":
            raise ValueError("no such code")
        return {"a": "A", "c": "\ud800"}[code]


def test_a_pydantic_class_validates_and_fills_in_defaults(site):
    frame = pd.DataFrame({"The Code": ["a", "none", "b", "c"]}, index=[5, 5, 2, 0])
    options = {"prompt": '{{"code": "{the code}"}}', "error_column": "error"}
    found = site.client.map(frame, schema=Triage, **options)
    assert found.iloc[0, 1:3].tolist() == ["other", "A"] and list(found.index) == [5, 5, 2, 0]
    assert found.error.iloc[1].endswith('no such code. It reads: {"code":"none"}')
    assert "KeyError" in found.error.iloc[2] and "surrogate" in found.error.iloc[3]
    assert site.client.map(frame, params={"schema": Triage}, **options).equals(found)
    assert site.client.infer(['{"code": "b"}'], params={"schema": Triage}) == [{"code": "b"}]
    with pytest.raises(InputError, match="is not JSON") as raised:
        site.client.infer(["{"], params={"schema": Triage})
    assert raised.value.answer == "{"


def test_a_prompt_over_a_frame_for_any_model(site):
    frame = pd.DataFrame({"n": [3, None], 0: ["a", datetime.date(2024, 3, 1)], "x": [object(), 1]})
    found = site.client.map(frame, "echo", prompt="{n}|{0}")
    assert list(found.output) == ["3|a", "|2024-03-01"]
    with pytest.raises(InputError, match="no column 'm'"):
        site.client.map(frame, "echo", prompt="{m}")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "piped", "choices": "a,b"}, "--choices is for a chat model"),
        ({"model": "echo", "system": "a"}, "no parameter 'system'"),
        ({"column": ["text", "b=text"]}, "put several in a --prompt"),
        ({"system": "a", "params": {"system": "b"}}, "given twice"),
        ({"params": {"details": "yes"}}, "true or false"),
        (
            {"schema": {"properties": {"finish_reason": {}}}, "params": {"details": True}},
            "so have its details",
        ),
    ],
)
def test_what_a_model_cannot_take_is_refused(run, options, cause):
    with pytest.raises(InputError, match=cause):
        run(["a"], **options)


def test_mistakes_are_refused_before_any_worker_starts(site, tmp_path):
    input = write_csv(tmp_path / "in.csv", [{"text": "a", "Output_Why": "b"}])
    command = ["batchwell", "run", input, "-o", tmp_path / "out.csv", "--private"]
    for flags, cause in [
        (["--prompt", "{txet}"], "Did you mean 'text'? Choose from: Output_Why, text"),
        (["--prompt", "{text}", "--schema", json.dumps(SCHEMA)], "--output-column"),
    ]:
        done = site.run(*command, *flags)
        assert done.returncode == 1 and cause in done.stderr and "Starting" not in done.stderr


def test_a_resume_checks_what_was_asked_and_keeps_the_totals(site, server, tmp_path):
    rows = [{"text": "{}"}] * 30 + [{"text": "hold"}]
    input, output = write_csv(tmp_path / "in.csv", rows), tmp_path / "out.parquet"
    asked = {"prompt": "{text}", "system": "x" * 300, "schema": SCHEMA, "window": 9}

    def stop(report):
        if report.committed and not report.has_ended:
            raise CancelledError

    with pytest.raises(CancelledError):
        site.client.run(input, output, on_progress=stop, **asked)
    server.is_open.set()
    reordered = SCHEMA | {"properties": dict(reversed(SCHEMA["properties"].items()))}
    for change, cause in [
        ({"prompt": "{text} "}, r'prompt was "\{text\}", and is now "\{text\} "\.'),
        ({"system": "x" * 299 + "y"}, r'system was \.\.\.x{26}", and is now \.\.\.x{25}y"\.'),
        ({"schema": reordered}, "schema was"),
        ({"schema": None, "choices": "a,b"}, "choices was not set.*; schema was"),
        ({"params": {"seed": 1}}, "in params, seed was not set, and is now 1"),
    ]:
        with pytest.raises(InputError, match=cause):
            site.client.run(input, output, **asked | change)
    (tmp_path / "ask.txt").write_text("{text}\r\n")
    (tmp_path / "answer.json").write_text(json.dumps(SCHEMA, indent=2))
    files = {
        "prompt": None,
        "prompt_file": tmp_path / "ask.txt",
        "schema": tmp_path / "answer.json",
    }
    report = site.client.run(input, output, **asked | files)
    assert report.resumed and (report.failed, report.prompt_tokens) == (1, 31 * PROMPT_TOKENS)
    tokens = (31 - report.resumed) * (PROMPT_TOKENS + COMPLETION_TOKENS)
    assert report.tokens_per_s == pytest.approx(tokens / report.seconds)


def test_a_trial_shows_prompts_answers_and_failures_as_text(site, tmp_path):
    rows = [{"id": "1", "text": text} for text in ("=1+1\x1b[2J[red]", "", "cut...", "later")]
    input, output = write_csv(tmp_path / "in.csv", rows), tmp_path / "out.csv"
    command = ["batchwell", "run", input, "-o", output, "--prompt", "{text}"]
    done = site.run(*command, "--limit", "3")
    shown = "Row 0\n  Prompt: =1+1\\x1b[2J[red]\n  Answer: =1+1\\x1b[2J[red]\n\nRow 1 is empty.\n\n"
    shown += "Row 2\n  Prompt: cut...\n  Answer: cut...\n  Failed: The answer was cut off."
    assert done.returncode == 3 and shown in done.stderr and "--overwrite" in done.stderr
    assert "tokens/s (14 in, 6 out)" in done.stdout
    assert next(csv.DictReader(output.open()))["output"].startswith("'=1+1")
    failed = site.run(*command, "--limit", "1", "--overwrite", "--choices", "a", "--choices", "b")
    assert failed.returncode == 4 and "Failed: Model 'llm' failed: The answer is" in failed.stderr
    assert "Wrote 4 rows" in site.run(*command, "--overwrite").stdout


def test_a_job_says_why_it_waits_for_a_server(site, server, tmp_path):
    server.is_away = True
    try:
        input = numbered(tmp_path / "in.csv", 5)
        process = site.start("batchwell", "run", input, "-o", tmp_path / "out.csv")
        until(lambda: "rows/s, Waiting for the model's server" in process.log())
        (report,) = until(lambda: [r for r in site.client.jobs() if "soon" in (r.waiting or "")])
        assert report.state == "waiting"
        assert "Back soon" in site.run("batchwell", "jobs", report.id).stdout
    finally:
        server.is_away = False
    assert process.wait(60) == 0
    assert "tokens/s (35 in, 15 out)" in site.run("batchwell", "jobs", report.id).stdout


def test_a_notebooks_bar_has_slow_rates_tokens_and_the_wait(capsys):
    report = JobReport(id="a", state="waiting", total=9, rows_per_s=0.42, waiting="Away\x1b.")
    report.prompt_tokens, report.completion_tokens, report.tokens_per_s = 1200, 30, 25.4
    progress.Bar().show(report)
    assert "0.4 rows/s, 25 tokens/s (1,200 in, 30 out), Away" in (shown := capsys.readouterr().err)
    assert "Away\x1b" not in shown


def test_a_detached_job_has_the_same_columns(site, run):
    with pytest.warns(RuntimeWarning, match="not its validators"):
        report, output = run(["b"], prompt='{{"code": "{text}"}}', schema=Triage, detach=True)
    until(lambda: next(each for each in site.client.jobs() if each.id == report.id).has_ended)
    assert pq.read_table(output).to_pylist() == [
        {"text": "b", "output_team": None, "output_code": "b"}
    ]


@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl", "out.csv"])
@pytest.mark.parametrize("details", [False, True])
def test_typed_answers_are_updated_as_if_all_were_asked(run, server, name, details):
    def contents(path):
        if name.endswith(".csv"):
            return list(csv.reader(path.read_text().splitlines()))
        return pq.read_table(path) if name.endswith(".parquet") else path.read_text()

    items = [{"price": 2, "tag": {"a": [1]}}]
    full = json.dumps({"why": "007", "count": 3, "due": "2024-03-01", "items": items, "any": "1"})
    sparse, new = '{"items": []}', '{"why": "", "count": 4, "any": [null]}'
    options = {"schema": SCHEMA, "params": {"details": details, "temperature": 0}}
    run([full, "no JSON", sparse], name, **options)
    answers = [sparse, new, "no JSON", full, new]
    fresh = contents(run(answers, f"fresh-{name}", **options)[1])
    for expected in ({new, "no JSON"}, {"no JSON"}):
        server.asked.clear()
        report, output = run(answers, name, overwrite=False, update=True, **options)
        assert {each["messages"][-1]["content"] for each in server.asked} == expected
        assert (report.failed, contents(output)) == (1, fresh)
