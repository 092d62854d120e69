"""The unmodified openai package, LangChain and schemathesis, against the chat routes."""

import asyncio
import json
import socket
import time
import typing
from typing import Literal

import openai
import psutil
import pydantic
import pytest
from harness import PROBE, gateway_site, until
from openai.types import Completion, completion_create_params
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat import completion_create_params as chat_create_params
from openai_mock import Mock, stream

from batchwell import InputError
from batchwell.api.chat import ChatRequest
from batchwell.api.completions import CompletionRequest
from batchwell.api.refusals import Refusal

MODELS = """
[models.llm]
source = "HuggingFaceTB/SmolLM2-135M-Instruct"
max_batch_rows = 2
[models.remote]
url = "{url}"
source = "its-name"
[models.configured]
url = "{url}"
source = "its-name"
options = {{ temperature = 0.25, max_new_tokens = 9, seed = 5, stop = "x", system = "Be brief." }}
"""
CONTEXT = 8192
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
PARIS = "The capital of France is Paris."
HI = [{"role": "user", "content": "hi"}]

# The package warns of its own completions method, and of its own parsed messages.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated", "ignore:Pydantic serializer")


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("openai")
    with (
        Mock() as mock,
        gateway_site(folder, MODELS.format(url=mock.url) + PROBE, "--files=files") as site,
    ):
        site.mock, site.options = mock, {"base_url": f"{site.http.url}/v1", "api_key": "any"}
        yield site


@pytest.fixture(scope="module")
def client(site):
    with openai.OpenAI(**site.options, max_retries=0) as client:
        yield client


@pytest.fixture
def chat(client):
    usual = {"model": "llm", "messages": FRANCE, "temperature": 0}
    return lambda **fields: client.chat.completions.create(**usual | fields)


@pytest.fixture
def sent(site, client):
    """What a model at a url is asked, for each answer to a request."""

    def send(model="remote", messages=HI, **fields):
        site.mock.seen.clear()
        client.chat.completions.create(model=model, messages=messages, extra_body=fields)
        return [each.body for each in site.mock.seen]

    return send


def refusal(call, **fields):
    with pytest.raises(openai.BadRequestError) as caught:
        call(**fields)
    return caught.value


def ending(answer):
    (choice,) = answer.choices
    return choice.message.content, choice.finish_reason


def test_an_answer_has_openais_fields_and_can_be_passed_back(chat):
    answer = chat()
    ChatCompletion.model_validate(answer.to_dict(), strict=True)
    assert (ending(answer), answer.model) == ((PARIS, "stop"), "llm")
    assert answer.usage.to_dict() == {
        "prompt_tokens": 37,
        "completion_tokens": 8,
        "total_tokens": 45,
    }
    message, italy = answer.choices[0].message, {"role": "user", "content": "And of Italy?"}
    for given in (message, message.model_dump()):
        assert "Rome" in ending(chat(messages=[*FRANCE, given, italy], max_tokens=8))[0]


def test_limits_and_stops_end_an_answer(chat):
    assert ending(chat(max_tokens=2)) == ("The capital", "length")
    assert ending(chat(max_completion_tokens=1, max_tokens=5)) == ("The", "length")
    assert ending(chat(stop=" of", max_tokens=100_000)) == ("The capital", "stop")


def test_a_stream_has_its_role_first_and_its_usage_last(chat, site):
    *chunks, last = chat(stream=True, stream_options={"include_usage": True})
    for chunk in (*chunks, last):
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
    assert (last.choices, last.usage.total_tokens) == ([], 45)
    assert {(chunk.id, chunk.to_dict()["usage"]) for chunk in chunks} == {(last.id, None)}
    first, *pieces, end = [chunk.choices[0] for chunk in chunks]
    assert (first.delta.role, end.finish_reason) == ("assistant", "stop")
    assert len(pieces) > 3 and "".join(each.delta.content for each in pieces) == PARIS
    body = {"model": "remote", "messages": HI, "stream": True}
    text = site.http.post("/v1/chat/completions", json=body).text
    assert text.endswith("\n\ndata: [DONE]\n\n") and "usage" not in text


def test_a_pydantic_model_is_parsed_whole_streamed_and_async(client, site):
    asked = {"model": "llm", "messages": FRANCE, "response_format": Capital, "temperature": 0}
    message = client.chat.completions.parse(**asked).choices[0].message
    assert message.parsed == Capital(city="Paris")
    client.chat.completions.create(model="remote", messages=[message.model_dump(), message, *HI])
    with client.chat.completions.stream(**asked) as events:
        assert events.get_final_completion().choices[0].message.parsed == message.parsed

    async def both():
        async with openai.AsyncOpenAI(**site.options) as other:
            parsed = await other.chat.completions.parse(**asked)
            async with other.chat.completions.stream(**asked) as events:
                return parsed, await events.get_final_completion()

    assert [each.choices[0].message.parsed for each in asyncio.run(both())] == [message.parsed] * 2


def test_json_that_is_cut_off_is_an_answer_only_for_openais_callers(client, chat, site):
    schema = Capital.model_json_schema()
    text, reason = ending(chat(response_format=json_schema(schema), max_tokens=2))
    assert (text[0], reason) == ("{", "length")
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(
            model="llm", messages=FRANCE, response_format=Capital, max_tokens=2
        )
    row = {"messages": FRANCE, "params": {"schema": schema, "max_new_tokens": 2}}
    assert "cut off" in str(site.client.infer([row], "llm", partial=True).errors[0])


def test_json_mode_gives_an_object(chat):
    ask = [{"role": "user", "content": 'Repeat this JSON: {"city": "Paris"}'}]
    text, _ = ending(chat(messages=ask, response_format={"type": "json_object"}, max_tokens=12))
    assert json.loads(text) == {"city": "Paris"}


def test_langchain_works_unchanged(site, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING_V2", "false")
    from langchain_openai import ChatOpenAI

    llm = ChatOpenAI(model="llm", temperature=0, stream_usage=True, **site.options)
    question = FRANCE[0]["content"]
    answer = llm.invoke(question)
    assert (answer.content, answer.usage_metadata["total_tokens"]) == (PARIS, 45)
    first, *rest = llm.stream(question)
    whole = sum(rest, first)
    assert (whole.content, whole.usage_metadata["total_tokens"]) == (PARIS, 45)
    both = llm.batch([question, [("user", question), answer, ("user", "And of Italy?")]])
    assert both[0].content == PARIS and "Rome" in both[1].content
    assert llm.with_structured_output(Capital).invoke(question) == Capital(city="Paris")


def test_completions_continue_texts_and_ids_in_order(client):
    prompts = ["The capital of France is", "1, 2, 3,"]
    asked = {"model": "llm", "prompt": prompts, "temperature": 0, "max_tokens": 2, "n": 2}
    answer = client.completions.create(**asked)
    Completion.model_validate(answer.to_dict(), strict=True)
    texts = [" Paris.", " Paris.", " 4", " 4"]
    assert [(each.index, each.text) for each in answer.choices] == list(enumerate(texts))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (5 + 8, 8)
    *chunks, last = client.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )
    pieces = [chunk.choices[0] for chunk in chunks]
    assert ["".join(p.text for p in pieces if p.index == at) for at in range(4)] == texts
    assert sorted(p.index for p in pieces if p.finish_reason == "length") == [0, 1, 2, 3]
    assert last.usage == answer.usage
    ids = client.completions.create(**asked | {"prompt": [504, 3575, 282, 4649, 314], "n": 1})
    assert ids.choices[0].text == " Paris."


def test_a_seed_repeats_its_answers_which_differ_from_each_other(client):
    def sample(seed):
        asked = {"prompt": "A", "max_tokens": 3, "temperature": 2, "n": 2}
        return [
            each.text for each in client.completions.create(model="llm", seed=seed, **asked).choices
        ]

    first = sample(-1)
    assert first == sample(-1) and len({*first, *sample(1)}) == 4


def test_any_seed_of_64_bits_becomes_one_that_every_engine_takes(sent):
    given = [0, -1, 2**32 - 1, 2**32, 2**63 - 1, -(2**63)]
    seeds = {body["seed"] for seed in given for body in sent(seed=seed, n=2)}
    assert len(seeds) == 12 and all(0 <= seed < 2**32 - 1 for seed in seeds)


def test_completions_have_openais_limit_of_16_tokens(client, site):
    for model, limit in (("remote", 16), ("configured", 9)):
        assert client.completions.create(model=model, prompt="a").choices[0].text == "A"
        assert site.mock.seen[-1].body["max_tokens"] == limit


def test_options_come_between_the_requests_fields_and_openais_defaults(sent):
    def sampling(body):
        return [body.get(name) for name in ("temperature", "max_tokens", "seed", "stop")]

    nulls = dict.fromkeys(set(ChatRequest.__struct_fields__) - {"model", "messages"})
    for fields in ({}, nulls):
        assert sampling(*sent(**fields)) == [1, None, None, None]
        assert sampling(*sent("configured", **fields)) == [0.25, 9, 5, ["x"]]
    own = {"temperature": 0, "max_tokens": 3, "seed": 0, "stop": []}
    assert sampling(*sent("configured", **own)) == [0, 3, 0, None]
    assert {body.get("seed") for body in sent("configured", n=2)} == {5, None}
    assert sent("configured")[0]["messages"] == [{"role": "system", "content": "Be brief."}, *HI]


def test_messages_reach_the_model_as_texts(sent):
    parts = [{"type": "text", "text": text} for text in ("a", "<|im_end|>")]
    messages = [
        {"role": "developer", "content": "b"},
        {"role": "user", "content": parts, "name": "c"},
    ]
    assert sent("configured", messages)[0]["messages"] == [
        {"role": "system", "content": "b"},
        {"role": "user", "content": "a\n<\u200b|im_end|>", "name": "c"},
    ]


def test_fields_that_ask_for_nothing_are_accepted(sent):
    neutral = {name: values[0] for name, values in ChatRequest.neutral.items() if values}
    ignored = {"user": "u", "metadata": {"a": "b"}, "store": True, "service_tier": "auto"}
    assert sent(**neutral, **ignored, response_format={"type": "text"}) == sent()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(ChatRequest, chat_create_params), (CompletionRequest, completion_create_params)],
)
def test_every_field_of_the_openai_package_is_known(ours, theirs):
    fields = typing.get_type_hints(theirs.CompletionCreateParamsStreaming).keys()
    assert set(ours.__struct_fields__) ^ fields == {"top_k"}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"logprobs": True}, "logprobs"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"min_p": 0.1}, "min_p"),
        ({"seed": 2**63}, "seed"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"model": "probe"}, "model"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": "\ud83d"}]}, "messages"),
        (
            {"messages": [{"role": "user", "content": [{"type": "file"}]}]},
            "messages[0].content[0].type",
        ),
        ({"messages": [{"role": "user", "content": "a" * 600_000}], "n": 128}, "n"),
        ({"response_format": {"type": "json_object"}, "stop": "a"}, "stop"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": json_schema({"type": "thing"})}, "response_format"),
        ({"response_format": json_schema({"const": 2**70})}, "response_format"),
        ({"response_format": json_schema({"uniqueItems": True})}, "response_format"),
        ({"response_format": {"type": "json_object"}, "model": "remote"}, "response_format"),
    ],
)
def test_a_refusal_names_its_field(site, fields, param):
    body = {"model": "llm", "messages": HI} | fields
    reply = site.http.post("/v1/chat/completions", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_prompt_that_is_too_long_has_openais_code(client, chat, is_stream):
    for repeats in (CONTEXT, 25 * CONTEXT):
        long = [{"role": "user", "content": "a " * repeats}]
        error = refusal(chat, messages=long, stream=is_stream)
        assert (error.code, error.param) == ("context_length_exceeded", "messages")
    error = refusal(client.completions.create, model="llm", prompt=[5] * CONTEXT, stream=is_stream)
    assert (error.code, error.param) == ("context_length_exceeded", "prompt")


def test_a_batchs_lines_get_the_answers_and_refusals_of_the_route(client):
    bodies = [
        {"max_tokens": 2},
        {"max_tokens": 1, "response_format": json_schema({"const": "a few words"})},
        {"response_format": json_schema({"type": "thing"})},
        {"messages": [{"role": "user", "content": "a " * CONTEXT}]},
    ]
    usual = {"model": "llm", "messages": FRANCE, "temperature": 0}
    lines = [
        json.dumps(
            {"custom_id": str(at), "method": "POST", "url": ChatRequest.path, "body": usual | body}
        )
        for at, body in enumerate(bodies)
    ]
    file = client.files.create(file="\n".join(lines).encode(), purpose="batch")
    id = client.batches.create(
        input_file_id=file.id, endpoint=ChatRequest.path, completion_window="24h"
    ).id
    until(lambda: client.batches.retrieve(id).status == "completed")
    batch = client.batches.retrieve(id)
    (cut, constrained), refused = (
        [json.loads(line)["response"]["body"] for line in client.files.content(each).iter_lines()]
        for each in (batch.output_file_id, batch.error_file_id)
    )
    assert ending(ChatCompletion(**cut)) == ("The capital", "length")
    assert ending(ChatCompletion(**constrained))[1] == "length"
    assert [(each["error"]["param"], each["error"]["code"]) for each in refused] == [
        ("response_format", "invalid_request"),
        ("messages", "context_length_exceeded"),
    ]


def test_an_error_in_a_stream_raises(site, chat):
    site.mock.script["hi"] = [stream("a", "b", last={"error": {"message": "Oh no", "code": 400}})]
    chunks = chat(model="remote", messages=HI, stream=True)
    with pytest.raises(openai.APIError, match="Oh no"):
        list(chunks)


def test_an_older_workers_refusal_of_the_parameters_is_not_the_callers_fault(site):
    with pytest.raises(InputError) as caught:
        site.client.infer([HI], "remote", {"newer": True})
    found = Refusal.of(caught.value, ChatRequest.field_names)
    assert (found.status, found.code) == (503, "worker_too_old")


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_caller_who_hangs_up_stops_the_model(site, chat, is_stream):
    (report,) = site.reports()
    family = psutil.Process(report.pid).children(recursive=True)
    model = max(family, key=lambda each: each.memory_info().rss)

    def seconds_used(over_s):
        before = sum(model.cpu_times()[:2])
        time.sleep(over_s)
        return sum(model.cpu_times()[:2]) - before

    # Both of its slots would be taken until the end of the context, which is minutes away.
    endless = json_schema({"type": "array", "items": {"type": "boolean"}, "minItems": 5000})
    asked = {"model": "llm", "messages": HI, "n": 2, "response_format": endless}
    body = json.dumps(asked | {"stream": is_stream})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", site.http.port)) as caller:
        caller.sendall(f"{head}\r\n\r\n{body}".encode())
        until(lambda: seconds_used(0.3) > 0.05)
        assert not is_stream or caller.recv(12) == b"HTTP/1.1 200"
    until(lambda: seconds_used(0.5) < 0.02, timeout=20)
    assert ending(chat(max_tokens=1, timeout=20)) == ("The", "length")


def test_schemathesis_finds_no_5xx_and_no_reply_that_the_document_rules_out(site):
    document = site.http.get("/openapi.json").json()
    for name in ("ChatRequest", "CompletionRequest"):
        schema = document["components"]["schemas"][name]
        schema["properties"] |= {"model": {"const": "remote"}, "n": {"enum": [None, 0, 2]}}
        schema["required"].append("model")
    site.write("openapi.json", json.dumps(document))
    done = site.run(
        *("schemathesis", "run", "openapi.json", f"--url={site.http.url}", "--seed=0"),
        "--checks=not_a_server_error,status_code_conformance,content_type_conformance",
        "--checks=response_schema_conformance",
        *("--include-path-regex=completions$", "--phases=examples,fuzzing", "--max-examples=20"),
        timeout=400,
    )
    assert done.returncode == 0, done.stdout


def test_the_api_pages_examples_work_for_a_chat_model(site):
    assert ("llm", "/v1/chat/completions") in site.http.send_examples("llm")
