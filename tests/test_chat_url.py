"""A chat model at a `url`, on a mock that fails on request. test_chat_engine.py has a real one."""

import asyncio
import json
import sys
import time
import traceback

import jsonschema
import pytest
from harness import until
from openai_mock import USAGE, Mock, answer, hang_up, spent_quota, status, stream
from rows import json_lines

from batchwell import ConfigError, InputError, ModelLoadError, PredictorError
from batchwell.data.failures import Fields
from batchwell.kinds.llm.remote import retries
from batchwell.system.ports import free_port
from batchwell.testing import InProcess

KEY = "sk-a-very-secret-key"


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE_S", 0.0002)
    monkeypatch.setenv("ITS_KEY", f"{KEY}\n")
    with Mock() as mock:
        yield mock


def load(mock, name="its-name", **settings):
    return InProcess(name, **{"url": mock.url, "api_key_env": "ITS_KEY"} | settings)


def test_parameters_and_details_travel_in_openais_words(mock):
    params = {"system": "Be brief.", "max_new_tokens": 9, "temperature": 0.5, "top_p": 0.9}
    params |= {"top_k": 4, "seed": 0, "stop": "\n", "details": True}
    mock.script["hi"] = [answer("HI", "length")]
    assert load(mock).infer(["hi"], params) == [{"answer": "HI", "finish_reason": "length"} | USAGE]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]
    assert mock.seen[-1].headers["authorization"] == f"Bearer {KEY}"
    assert mock.seen[-1].body == {
        **{"model": "its-name", "messages": messages, "max_tokens": 9, "temperature": 0.5},
        **{"top_p": 0.9, "top_k": 4, "seed": 0, "stop": ["\n"]},
    }


def test_a_server_of_a_base_model_loads_and_continues_texts(mock):
    mock.script["Say OK."] = [status(400, "No chat template")]
    assert load(mock).infer([{"prompt": "a<|im_end|>"}]) == ["A<|IM_END|>"]


@pytest.mark.parametrize(
    ("error", "blame"),
    [
        ({"code": "context_length_exceeded", "param": "messages"}, (None, True)),
        ({"code": 400, "param": "input_tokens"}, (None, True)),
        ({"param": "max_tokens"}, ("max_new_tokens", False)),
        ({"message": "The context length is exceeded"}, (None, False)),
    ],
)
def test_the_fields_of_a_servers_refusal_tell_its_cause(mock, error, blame):
    mock.script["hi"] = [lambda request: request.send(400, json.dumps({"error": error}))]
    with pytest.raises(InputError) as caught:
        load(mock).infer(["hi"])
    fields = Fields.of(caught.value)
    assert (fields.param, fields.is_too_long) == blame


def test_it_has_an_example_which_loading_does_not_send(mock):
    example = load(mock).predictor.example
    assert example and example not in str(mock.seen)


def test_nothing_from_openais_variables_is_sent(mock, monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "secret")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: secret\nX-Token: secret")
    assert load(mock, api_key_env=None).infer(["hi"]) == ["HI"]
    assert "secret" not in str(mock.seen)


def test_the_revision_names_the_model_and_the_server(mock):
    models = [load(mock), load(mock, "other"), load(mock, url=f"{mock.url}/other")]
    assert len({model.predictor.revision for model in models}) == 3
    assert load(mock, api_key_env=None).predictor.revision == models[0].predictor.revision


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (status(401, f"Wrong key {KEY[:12]}***"), "refused the key"),
        (status(403, f"{KEY} may not"), r"\[the key\] may not"),
        (status(404, "No such model"), "No such model. Check that source"),
        (status(400, "Invalid model name"), "Invalid model name"),
        (status(308, location="/elsewhere"), "usually ends in /v1"),
        (lambda request: request.send(200, "<html>", content_type="text/html"), "not OpenAI's"),
    ],
)
def test_wrong_settings_fail_the_load_and_never_show_the_key(mock, reply, message):
    mock.always = reply
    with pytest.raises(ModelLoadError, match=message) as caught:
        load(mock)
    assert KEY[:12] not in "".join(traceback.format_exception(caught.value))
    assert len(mock.asked("Say OK.")) == 1


def test_a_missing_key_or_the_wrong_scheme_fails_the_load(mock, monkeypatch):
    with pytest.raises(ModelLoadError, match="TLS with the server failed"):
        load(mock, url=mock.url.replace("http", "https"))
    with pytest.raises(ModelLoadError, match="NO_SUCH_KEY, which is not set"):
        load(mock, api_key_env="NO_SUCH_KEY")
    monkeypatch.setenv("ITS_KEY", "two\nlines")
    with pytest.raises(ModelLoadError, match="The key in ITS_KEY has a space"):
        load(mock)


def test_what_may_pass_is_tried_again(mock):
    model = load(mock, timeout_s=1)
    mock.script = {
        "a": [status(500), status(502), hang_up, status(408)],
        "b": [status(429)] * 9 + [spent_quota(retry_after="0.01")],
        "c": [status(503)] * 12,
        "d": [answer("half", "abort"), answer("half", "error"), answer("half", None)],
        "e": [lambda _: time.sleep(1)],
    }
    assert model.infer(list("abcde"), {"max_new_tokens": 2}) == list("ABCDE")


@pytest.mark.parametrize(
    ("reply", "error", "message", "tries"),
    [
        (status(400, "It has 9000 tokens"), InputError, "400: It has 9000 tokens", 1),
        (status(429, "Request too large for it"), InputError, "too large", 1),
        (answer("Well", "content_filter"), InputError, "content_filter", 1),
        (answer(None, refusal="I will not"), InputError, "declined to answer: I will not", 1),
        (status(401), PredictorError, "refused the key", 1),
        (spent_quota(), ConfigError, "is spent. .* 429: You exceeded your current quota", 1),
        (status(402, "No balance"), ConfigError, "is spent. .* 402: No balance", 1),
        (status(500), PredictorError, "keeps failing this one. .* 500: Oh no", 8),
        (status(500, retry_after="0.01"), PredictorError, "keeps failing", 8),
        (hang_up, PredictorError, "keeps failing", 8),
    ],
)
def test_what_will_not_pass_fails_its_row(mock, reply, error, message, tries):
    model, mock.script["bad"] = load(mock), [reply] * 99
    with pytest.raises(error, match=message):
        model.infer(["bad"])
    assert len(mock.asked("bad")) == tries
    assert model.infer(["good"]) == ["GOOD"]


@pytest.mark.parametrize(
    "headers",
    [
        {"retry_after": "1"},
        {"retry_after": "Wed, 21 Oct 2015 07:28:01 GMT", "date": "Wed, 21 Oct 2015 07:28:00 GMT"},
    ],
)
def test_retry_after_holds_back_every_row(mock, headers):
    chat, mock.script["first"] = load(mock).predictor, [status(429, **headers)]

    async def both():
        is_held = asyncio.Event()
        retries.progress.listener.set(lambda waiting: waiting and is_held.set())
        first = asyncio.create_task(chat.predict_row("first"))
        await is_held.wait()
        return await chat.predict_row("second"), await first

    assert asyncio.run(both()) == ("SECOND", "FIRST")
    refused, *later = mock.seen[1:]
    assert [each.at - refused.at >= 1 for each in later] == [True, True]


def test_every_report_of_waiting_gives_the_cause(mock):
    chat, mock.script["hi"], said = load(mock).predictor, [status(502)] * 2, set()

    async def ask():
        retries.progress.listener.set(said.add)
        return await chat.predict_row("hi")

    assert asyncio.run(ask()) == "HI"
    assert said == {None, "Waiting for the model's server. The server answered 502: Oh no."}


@pytest.mark.parametrize(
    "broken",
    [
        stream("Hel"),
        stream("He", "l", content_length=9999),
        stream("Hel", last={"error": {"message": "Oh no", "code": 500}}),
        stream("Hel", reason="abort"),
    ],
)
def test_a_broken_stream_is_never_doubled_or_cut(mock, broken):
    model = load(mock)
    mock.script["hi"] = [broken, stream("H"), answer("Hello")]
    assert "".join(piece for _, piece in model.stream(["hi"])) == "Hello"
    mock.script["hi"] = [broken, answer("Good day")]
    assert model.infer(["hi"], {"max_new_tokens": 9999}) == ["Good day"]
    assert mock.seen[-1].body["stream"]
    for other in ("Good day", "He"):
        mock.script["hi"] = [broken, answer(other)]
        with pytest.raises(PredictorError, match="began differently"):
            list(model.stream(["hi"]))


NUMBER = {"type": "integer"}
PAIR = {"type": "object", "properties": {"a": NUMBER, "enum": NUMBER}, "required": ["a", "enum"]}
TREE = {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"$ref": "#/$defs/leaf"}]}}


@pytest.mark.parametrize(
    ("params", "said", "unfit", "expected", "is_strict"),
    [
        ({"choices": ["a", 'é"']}, {"answer": 'é"'}, {"answer": "b"}, 'é"', True),
        ({"schema": PAIR}, {"a": 1, "enum": 2}, {"a": 1}, {"a": 1, "enum": 2}, True),
        ({"schema": PAIR | {"required": []}}, {}, {"a": "1"}, {}, False),
        ({"schema": NUMBER | {"not": {"const": 1}}}, {"answer": 2}, {"answer": 1}, 2, False),
        ({"schema": NUMBER | {"x": {"properties": [], "$ref": 3}}}, {"answer": 2}, {}, 2, False),
        (
            {"schema": TREE | {"$defs": {"leaf": NUMBER}}},
            *({"answer": [1, [2]]}, {"answer": [{"answer": []}]}, [1, [2]], True),
        ),
    ],
)
def test_a_constraint_is_sent_as_an_object(mock, params, said, unfit, expected, is_strict):
    model, mock.script["hi"] = load(mock), [answer(json.dumps(each)) for each in (said, unfit)]
    assert model.infer(["hi"], params) == [expected]
    sent = mock.seen[-1].body["response_format"]["json_schema"]
    assert (sent["schema"]["type"], sent["strict"]) == ("object", is_strict)
    assert not is_strict or sent["schema"]["additionalProperties"] is False
    validator = jsonschema.Draft202012Validator(sent["schema"])
    assert validator.is_valid(said) and not validator.is_valid(unfit)
    with pytest.raises(InputError, match="The answer"):
        model.infer(["hi"], params)


def test_a_streamed_choice_comes_without_its_wrapper(mock):
    mock.always = answer('{"answer": "yes"}')
    assert list(load(mock).stream(["hi"], {"choices": ["yes", "no"]})) == [(0, "yes")]


def test_the_limit_takes_the_name_that_the_server_wants(mock):
    refuse = status(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead")
    mock.always = lambda it: (refuse if "max_tokens" in it.body else answer("Yes"))(it)
    assert load(mock).infer(["a", "b"], {"max_new_tokens": 5}) == ["Yes", "Yes"]
    assert mock.seen[-1].body["max_completion_tokens"] == 5


def test_only_special_tokens_are_changed(mock):
    tokens = ["<|im_end|>", "<end_of_turn>", "</s>", "[/INST]", "<\uff5cUser\uff5c>", "<turn|>"]
    plain = "a <b>bold</b> [link] x <| y |> z"
    load(mock).infer([plain + "".join(tokens)])
    assert mock.seen[-1].text == plain + "".join(f"{each[0]}\u200b{each[1:]}" for each in tokens)


def test_a_job_waits_for_a_server_that_is_away_and_says_so(site):
    def waiting():
        return site.report(worker).models["it"].waiting or ""

    port, rows = free_port(), [f"row {number}" for number in range(40)]
    site.configure(
        f"""watch = true
        [models.it]
        url = "http://127.0.0.1:{port}/v1"
        source = "."
        api_key_env = "ITS_KEY"
        timeout_s = 2"""
    )
    worker = site.worker(ITS_KEY=KEY)
    job = site.client.submit(rows)
    until(lambda: "The connection to the server failed" in waiting())
    time.sleep(3.5)  # Longer than a hang may last.
    with Mock(port) as mock:
        assert job.get(60) == [row.upper() for row in rows]
        assert [len(mock.asked(row)) for row in rows] == [1] * 40
        mock.always = status(502, f"Bad gateway for {KEY}")
        job = site.client.submit(rows)
        until(lambda: "502: Bad gateway for [the key]" in waiting())
        mock.always = None
        assert job.get(60) == [row.upper() for row in rows]
    until(lambda: not waiting())
    assert not site.report(worker).models["it"].restarts
    assert KEY not in worker.log() and "now at revision" not in worker.log()


def test_a_quota_that_is_found_spent_after_an_outage_ends_the_wait(mock):
    model, mock.always = load(mock), spent_quota()
    mock.script["hi"] = [status(502)] * 2
    with pytest.raises(ConfigError, match="is spent"):
        model.infer(["hi"])
    assert len(mock.asked("Say OK.")) == 2


def test_a_spent_quota_stops_a_job_and_fails_none_of_its_rows(site, mock):
    rows = [f"row {number}" for number in range(40)]
    site.write("in.txt", "\n".join(rows))
    site.configure(f'[models.it]\nurl = "{mock.url}"\nsource = "its-name"')
    mock.always = spent_quota()
    site.worker()
    with pytest.raises(ConfigError, match="'it': The quota at its server is spent") as caught:
        site.client.infer(["hi"], partial=True, timeout=60)
    assert caught.value.cause_type == "QuotaError"

    # One failed row in forty would be within --max-errors, and would stay failed.
    mock.always, mock.script["row 35"] = None, [spent_quota()]
    command = "batchwell", "run", "in.txt", "-o", "out.jsonl", "--window=10"
    stopped = site.run(*command)
    assert stopped.returncode == 5 and "You exceeded your current quota" in stopped.stderr
    assert "rows are kept. The same command goes on" in stopped.stderr
    assert site.run(*command).returncode == 0
    assert [each["output"] for each in json_lines(site.folder / "out.jsonl")] == [
        row.upper() for row in rows
    ]
    assert [len(mock.asked(row)) for row in rows[:25]] == [1] * 25


def test_neither_form_imports_torch(site):
    imports = "import sys, batchwell.kinds.chat, batchwell.kinds.llm.engines"
    script = f"{imports}; print({{'torch', 'transformers'}} & sys.modules.keys())"
    assert site.run(sys.executable, "-c", script).stdout.strip() == "set()"
