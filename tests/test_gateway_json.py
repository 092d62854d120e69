"""The gateway's plain JSON: answers, streams, jobs, bad input, and callers who leave."""

import base64
import gzip
import http.client
import json
import zlib
from contextlib import closing

import pytest
from harness import DESCRIBES, PROBE, column, gateway_site, until

MODELS = f"""
default_model = "echo"
[models.echo]
predictor = "predictors:Echo"
[models.sums]
predictor = "predictors:Sums"
[models.counts]
predictor = "predictors:Counts"
[models.twice]
kind = "pipeline"
steps = ["echo", "describes"]
[models.elsewhere]
predictor = "predictors:Echo"
queues = ["gpu7"]
{PROBE}{DESCRIBES}"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with gateway_site(tmp_path_factory.mktemp("gateway"), MODELS) as site:
        yield site


@pytest.fixture
def api(site):
    return site.http


def events(reply):
    assert (reply.status_code, reply.headers["content-type"]) == (200, "text/event-stream")
    lines = filter(None, reply.iter_lines())
    for name, data in zip(lines, lines, strict=True):
        yield name.removeprefix(b"event: ").decode(), json.loads(data.removeprefix(b"data: "))


def problem(reply):
    return reply.status_code, reply.json()["error"]["param"]


def test_rows_of_any_form_come_back_in_order(api):
    rows = ["é", 1, 2.5, None, [1, [2]], {"a": {"b": True}}]
    assert api.infer(rows).json() == {"outputs": rows}
    assert api.infer([]).json() == {"outputs": []}
    assert api.infer({"a": [1, 2], "b": ["x", "y"]}).json()["outputs"][1] == {"a": 2, "b": "y"}
    assert api.infer(list(range(5000))).json()["outputs"] == list(range(5000))
    assert api.infer(["abc"], "twice").json()["outputs"] == [{"type": "str", "size": 3}]


def test_a_model_whose_example_is_an_array_gets_one(api):
    assert api.infer([[1, 2.5]], "sums").json()["outputs"] == [{"sum": 3.5, "dtype": "float32"}]
    for row in ([3], ["1", "2"], [1e300, 0], None):
        assert problem(api.infer([[1, 2], [1, 2], row, [1, 2]], "sums")) == (400, "inputs[2]")


def test_bytes_travel_in_base64(api):
    row = {"b64": base64.encodebytes(bytes(100)).decode()}
    assert api.infer([row], "describes").json()["outputs"] == [{"type": "bytes", "size": 100}]
    assert api.infer([{"image": {"b64": "/w=="}}]).json()["outputs"] == [{"image": "/w=="}]
    assert problem(api.infer(["a", {"b64": "!"}])) == (400, "inputs[1]")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_is_read_as_curl_sends_a_saved_file(api, encoding):
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    reply = api.post("/v1/infer", data='{"inputs": ["é"]}\r\n'.encode(encoding), headers=headers)
    assert reply.json() == {"outputs": ["é"]}


def test_a_body_may_be_compressed(api):
    def send(data, encoding):
        return api.post("/v1/infer", data=data, headers={"Content-Encoding": encoding})

    body = json.dumps({"inputs": ["a" * 3_000_000]}).encode()
    two_members = gzip.compress(body[:9]) + gzip.compress(body[9:])
    for data, encoding in ((two_members, "gzip"), (zlib.compress(body), "deflate")):
        assert len(send(data, encoding).json()["outputs"][0]) == 3_000_000
    assert problem(send(two_members[:-4], "gzip")) == (400, "Content-Encoding")
    assert problem(send(body, "br")) == (415, "Content-Encoding")


@pytest.mark.parametrize(
    ("body", "status", "field"),
    [
        (b"", 400, "body"),
        (b'{"inputs": ["\xff"]}', 400, "body"),
        (b'{"inputs": ["\\ud800"', 400, "body"),
        (b'{"inputs": ["\\ud800", NaN]}', 400, "body"),
        (b'{"inputs": ["\\ud800", 1e999]}', 400, "inputs[0]"),
        (b'{"inputs": [1, [-1e999]]}', 400, "inputs[1]"),
        (b'{"inputs": [1], "params": {"a": 1e999}}', 400, "params"),
        (b'{"inputs": ["\\ud800", "\xff"]}', 400, "body"),
        (b'{"inputs": ["\\ud800"], "partial": 1}', 400, "partial"),
        (b'{"inputs": [1], "\\ud800": 1}', 400, "body"),
        (b'{"inputs": [1], "model": "\\ud800"}', 404, "model"),
        (b'{"inputs": {"\\ud800": [{"b64": "!"}]}}', 400, "inputs.\\ud800[0]"),
        (b'{"inputs": ' + b"[" * 100_000, 400, "body"),
        (b"{}", 400, "inputs"),
        (b'{"inputs": "one"}', 400, "inputs"),
        (b'{"inputs": [1], "modle": "a"}', 400, "modle"),
        (b'{"inputs": [1], "params": 3}', 400, "params"),
        (b'{"inputs": [1], "params": {"no": 1}}', 400, "params"),
        (b'{"inputs": {"a": [1], "b": []}}', 400, "inputs"),
        (b'{"inputs": [1], "model": "/etc/passwd"}', 404, "model"),
        (b'{"inputs": [1, "refuse"], "model": "probe"}', 400, "inputs[1]"),
        (b'{"inputs": [1, 2, "raise"], "model": "probe"}', 422, "inputs[2]"),
        (b'{"inputs": [1, "odd shape"], "model": "probe"}', 422, "inputs[1]"),
        (b'{"inputs": [1, "no key"], "model": "probe"}', 500, None),
        (b'{"inputs": [1, 2], "model": "sums"}', 422, "inputs[0]"),
        (b'{"inputs": [1], "model": "probe", "params": {"returns": "none"}}', 500, None),
        (b'{"inputs": [1], "model": "elsewhere"}', 503, None),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_refusal_has_its_status_and_names_its_field(api, body, status, field):
    assert problem(api.post("/v1/infer", data=body)) == (status, field)


CUT = "cut \ud83d"


def tensor(*texts):
    return [{"name": "input", "datatype": "BYTES", "shape": [len(texts)], "data": list(texts)}]


def test_half_an_emoji_is_its_rows_own_error(api):
    rows = ["whole \U0001f600", CUT, "\\ud83d"]
    for path in ("/v1/infer", "/v1/stream", "/v1/jobs"):
        assert problem(api.infer(rows, path=path)) == (400, "inputs[1]")
    assert problem(api.post("/v1/embeddings", json={"input": rows})) == (400, "input[1]")
    job = api.infer(rows, path="/v1/jobs", partial=True).headers["location"]
    for reply in (api.infer(rows, partial=True), api.get(f"{job}/result")):
        found = reply.json()
        assert (found["outputs"], column(found["errors"])) == ([rows[0], rows[2]], [1])
    assert api.delete(job).ok
    reply = api.post("/v2/models/echo/infer", json={"inputs": tensor(*rows)})
    assert reply.status_code == 400 and "row 1" in reply.json()["error"].lower()


@pytest.mark.parametrize(
    "value",
    [
        '"\\udc00"',
        '{"\\ud83d": 1}',
        "1e999",
        "9" * 30,
        pytest.param("9" * 5000, id="5000 digits"),
        '{"b64": "!"}',
    ],
)
@pytest.mark.parametrize("form", ["[1, %s, 0.1]", '{"a": [1, %s, 0.1], "b": [1, 2, 3]}'])
def test_one_bad_value_costs_one_row(api, form, value):
    found = api.post("/v1/infer", data=f'{{"partial": true, "inputs": {form % value}}}').json()
    first, _, last = api.infer(json.loads(form % 0)).json()["outputs"]
    assert (found["outputs"], found["rows"]) == ([first, last], [0, 2])
    assert column(found["errors"]) == [1] and "row 1" in found["errors"][0]["message"]


@pytest.mark.parametrize("data", [[1, 2, 3, 4, 5, 300], [[1, 2], [3, 4], [5, None]]])
def test_a_tensors_bad_value_names_its_row(api, data):
    inputs = [{"name": "x", "datatype": "INT8", "shape": [3, 2], "data": data}]
    assert "row 2 " in api.post("/v2/models/echo/infer", json={"inputs": inputs}).json()["error"]


def test_half_an_emoji_outside_the_rows_breaks_no_reply(api):
    path = "/v2/models/echo/infer"
    for more in (
        {"id": CUT},
        {"outputs": [{"name": CUT}]},
        {"parameters": {CUT: CUT}},
        {"inputs": [tensor("a")[0] | {"datatype": CUT}]},
        {"inputs": [*tensor("a"), tensor("b")[0] | {"name": CUT}]},
    ):
        assert api.post(path, json={"inputs": tensor("a")} | more).status_code == 400
    assert (
        api.post("/v1/embeddings", json={"input": "a", "encoding_format": CUT}).status_code == 400
    )
    assert api.infer([1], params={CUT: CUT}).status_code == 400


def test_unknown_routes_and_methods(api):
    assert api.get("/v1/nothing").json()["error"]["code"] == "not_found"
    assert api.get("/pages/%2e%2e/server.py").status_code == 404
    assert (reply := api.get("/v1/infer")).status_code == 405 and reply.headers["allow"] == "POST"
    assert api.head("/v2/health/live").status_code == 200


def test_timings_come_when_asked_for(api):
    found = api.infer([1], "probe", params={"sleep": 0.05}, timings=True).json()["timings"]
    assert found["model_s"] >= 0.05 and found["devices"] == ["cpu"]


def test_partial_gives_the_good_rows(api):
    found = api.infer([1, "raise", 3], "probe", partial=True).json()
    assert (column(found["outputs"]), found["rows"]) == ([1, 3], [0, 2])
    assert column(found["errors"]) == [1]


def test_a_stream_ends_with_done_or_its_error(api):
    *pieces, last = events(api.infer([2, 1], "counts", "/v1/stream"))
    assert [(each["row"], each["piece"]) for _, each in pieces] == [(0, 0), (1, 0), (0, 1)]
    assert last == ("done", {})
    *pieces, (name, last) = events(api.infer([-2], "counts", "/v1/stream"))
    assert (len(pieces), name, "a negative row" in last["error"]["message"]) == (2, "error", True)
    assert next(events(api.infer(["a\n\nb"], path="/v1/stream")))[1]["piece"] == "a\n\nb"
    assert problem(api.infer([1], "counts", "/v1/stream", params={"no": 1})) == (400, "params")


def test_a_stream_blames_a_row_that_it_cannot_use(api):
    assert problem(api.infer(["a"], "counts", "/v1/stream")) == (422, "inputs")


def test_a_caller_who_offers_an_upgrade_is_answered_without_one(api):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    with closing(http.client.HTTPConnection(api.address)) as caller:
        for row in (1, 2):
            caller.request("POST", "/v1/infer", json.dumps({"inputs": [row]}), offer)
            assert json.load(caller.getresponse()) == {"outputs": [row]}


def test_deadlines_that_fall_as_the_answer_comes_leave_nothing(site, api):
    timeout_s, statuses = 0.01, set()
    for _ in range(200):
        statuses.add(status := api.infer([1], headers={"X-Timeout": str(timeout_s)}).status_code)
        timeout_s *= 0.85 if status == 200 else 1.1
    assert statuses == {200, 504}
    until(lambda: not site.keys())


@pytest.mark.parametrize("rows", [1, 20])
def test_a_job_is_submitted_listed_watched_fetched_and_forgotten(site, api, rows):
    gate = site.gate()
    accepted = api.infer(list(range(rows)), "probe", "/v1/jobs", params=gate.params)
    job, path = accepted.json(), accepted.headers["location"]
    assert (accepted.status_code, job["state"], job["total"]) == (202, "pending", rows)
    assert api.get("/v1/jobs").json() == {"jobs": [job]} == {"jobs": [api.get(path).json()]}
    assert api.get(f"{path}/result", headers={"X-Timeout": "0.1"}).status_code == 504
    watched = events(api.get(f"{path}/events", stream=True))
    assert next(watched) == ("progress", job)
    gate.open()
    assert list(watched)[-1] == ("done", job | {"state": "done", "done": rows})
    assert api.get("/v1/jobs").json() == {"jobs": []}
    assert column(api.get(f"{path}/result").json()["outputs"]) == list(range(rows))
    assert api.post(f"{path}/cancel").status_code == 409
    assert api.delete(path).status_code == 204
    assert {api.get(path + end).status_code for end in ("", "/result", "/events")} == {404}


def test_a_job_of_no_rows_is_answered(api):
    path = api.infer([], "probe", "/v1/jobs").headers["location"]
    assert api.get(f"{path}/result").json()["outputs"] == []
    assert api.delete(path).status_code == 204


def test_a_job_may_be_cancelled_or_fail(site, api):
    gate = site.gate()
    path = api.infer([1] * 20, "probe", "/v1/jobs", params=gate.params).headers["location"]
    assert api.post(f"{path}/cancel").json()["state"] == "cancelled"
    gate.open()
    assert api.get(f"{path}/result").status_code == 409
    failing = api.infer([*range(20), "raise"], "probe", "/v1/jobs").headers["location"]
    assert problem(api.get(f"{failing}/result")) == (422, "inputs[20]")
    assert "row 20" in api.get(failing).json()["error"]
    assert [api.delete(each).status_code for each in (path, failing)] == [204, 204]


@pytest.mark.parametrize("path", ["/v1/infer", "/v1/stream"])
def test_hanging_up_cancels_the_work(site, api, path):
    gate, log = site.gate(), site.log()
    caller = http.client.HTTPConnection(api.address)
    body = {"inputs": list(range(400)), "model": "probe", "params": gate.params | log.params}
    caller.request("POST", path, json.dumps(body))
    gate.await_arrival()
    caller.close()
    until(lambda: not site.keys("batchwell:record:"))
    gate.open()
    assert api.infer([1], "probe").ok and len(log.rows()) <= 16


def test_hanging_up_stops_a_models_stream(site, api):
    params = {"log": str(log := site.folder / "streamed"), "pause": 0.01}
    with api.infer([10**6], "counts", "/v1/stream", stream=True, params=params) as reply:
        next(events(reply))
    until(log.with_suffix(".closed").exists)


def test_a_deadline_is_504_and_drops_the_work(site, api):
    gate = site.gate()
    reply = api.infer([1], "probe", headers={"X-Timeout": "0.2"}, params=gate.params)
    assert reply.status_code == 504 and until(lambda: not site.keys("batchwell:record:"))
    gate.open()
    assert problem(api.infer([1], headers={"X-Timeout": "nan"})) == (400, "X-Timeout")


def test_the_log_has_the_id_and_nothing_of_the_callers(api):
    reply = api.infer(["raise"], "probe", headers={"X-Request-Id": "mine-1"})
    assert reply.headers["x-request-id"] == "mine-1" and "secret" in reply.text
    api.infer(["secret"], "secret", "/v1/infer?secret")
    made = api.get("/secret", headers={"X-Request-Id": "a secret"}).headers["x-request-id"]
    until(lambda: f"id={made} route=unknown" in api.process.log())
    assert "id=mine-1 route=POST:/v1/infer model=probe status=422" in api.process.log()
    assert "secret" not in api.process.log()
