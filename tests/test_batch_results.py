"""What a batch's lines come to, on the gateway and with `batchwell run`."""

import base64
import json
import threading

import numpy as np
import openai_mock
import pytest
from batch_requests import (
    CHAT,
    COMPLETIONS,
    HELD,
    Caller,
    encoded,
    line,
    numbered,
    require_numbered,
    vectors_of,
)
from harness import gateway_site, until
from openai.types import Batch, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from rows import json_lines

from batchwell import InputError

MIXED = [
    line("one", input="row 1"),
    line("several", input=["row 2", "row 3", "row 4"]),
    line("the model fails", input=["row 5", "bad 6", "bad 7"]),
    line("packed", input="row 8", encoding_format="base64"),
    line("no input"),
    line("shorter", input="row 9", dimensions=1),
    line("too long", input="row 10", dimensions=3),
    line("half an emoji", input=["row 11", "row 12 \ud83d"]),
    line("unknown field", input="row 13", colour="red"),
    line("too many", input=["row 14"] * 2049),
    line('=last"\n', input="row 15"),
]


@pytest.fixture(scope="module")
def mock():
    with openai_mock.Mock() as server:
        yield server


@pytest.fixture(scope="module")
def cluster(mock, tmp_path_factory):
    config = (
        f'{HELD}[models.llm]\nkind = "chat"\nurl = "{mock.url}"\nsource = "mock"\nchunk_rows = 8'
    )
    folder = tmp_path_factory.mktemp("batches")
    with gateway_site(folder, config, "--files", "store") as site:
        yield site


@pytest.fixture
def caller(cluster):
    with Caller(cluster.http) as caller:
        yield caller


def ask(id, text, **body):
    return line(id, CHAT, model="llm", messages=[{"role": "user", "content": text}], **body)


def release(cluster):
    """Let the model `held` finish what it has begun, and close its gate again."""
    (cluster.folder / "open").touch()
    until(lambda: not cluster.keys("batchwell:record:"))
    cluster.client.infer(["row 1"] * 64, "held")  # A job, which runs behind the earlier chunks.
    for name in ("open", "open.reached"):
        (cluster.folder / name).unlink()


def require_mixed(outputs, errors):
    assert {each["error"] for each in outputs + errors} == {None}
    assert len({each["id"] for each in outputs + errors}) == len(MIXED)
    assert {each["custom_id"]: vectors_of(each) for each in outputs} == {
        "one": [[1, 2]],
        "several": [[2, 4], [3, 6], [4, 8]],
        "packed": [base64.b64encode(np.float32([8, 16]).tobytes()).decode()],
        "shorter": [[1]],
        '=last"\n': [[15, 30]],
    }
    assert [
        (each["custom_id"], (got := each["response"])["status_code"], got["body"]["error"]["param"])
        for each in errors
    ] == [
        ("the model fails", 422, "input[1]"),
        ("no input", 400, "input"),
        ("too long", 400, "dimensions"),
        ("half an emoji", 400, "input[1]"),
        ("unknown field", 400, "colour"),
        ("too many", 400, "input"),
    ]


def test_each_line_has_its_own_answer_or_fails_alone(caller):
    batch, outputs, errors = caller.ended(caller.start(MIXED))
    require_mixed(outputs, errors)
    Batch.model_validate(batch.to_dict())
    CreateEmbeddingResponse.model_validate(outputs[1]["response"]["body"])
    assert (batch.status, batch.model, batch.errors) == ("completed", "vectors", None)
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at


def test_lines_of_any_length_keep_their_answers_across_many_sections(cluster, caller):
    numbers = [range(10 * n, 10 * n + 1 + n % 7) for n in range(3000)]
    texts = [[f"{'bad' if n % 997 == 0 else 'row'} {n}" for n in each] for each in numbers]
    id = caller.start([line(str(at), input=each) for at, each in enumerate(texts)])
    _, outputs, errors = caller.ended(id)
    bad = [at for at, each in enumerate(numbers) if any(n % 997 == 0 for n in each)]
    assert [each["custom_id"] for each in errors] == list(map(str, bad))
    assert [vectors_of(each) for each in outputs] == [
        [[n, 2 * n] for n in each] for at, each in enumerate(numbers) if at not in bad
    ]
    until(lambda: not (cluster.folder / "store/running" / id).exists())
    (report,) = (each for each in cluster.client.jobs() if each.id == id)
    assert (report.state, report.done, report.failed) == ("done", 3000, len(bad))
    assert not cluster.keys()


def test_lines_whose_parameters_differ_run_side_by_side(caller, mock):
    together = threading.Barrier(12)

    def reply(request):
        together.wait(30)
        openai_mock.answer(f"{request.body['seed']} {request.body['temperature']}")(request)

    mock.script = {f"text {n}": [reply] for n in range(12)}
    lines = [ask(str(n), f"text {n}", seed=n, temperature=(n + 1) / 10) for n in range(12)]
    lines += [ask("tools", "a", presence_penalty=1), ask("stream", "a", stream=True)]
    batch, outputs, errors = caller.ended(caller.start(lines, CHAT))
    answers = [ChatCompletion.model_validate(each["response"]["body"]) for each in outputs]
    assert [each.choices[0].message.content for each in answers] == [
        f"{n} {(n + 1) / 10}" for n in range(12)
    ]
    params = [each["response"]["body"]["error"]["param"] for each in errors]
    assert params == ["presence_penalty", "stream"]
    usage = batch.usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (84, 36, 120)


def test_a_line_of_completions_may_have_several_prompts(caller):
    lines = [line("a", COMPLETIONS, model="llm", prompt=["one", "two"], n=2)]
    _, (output,), _ = caller.ended(caller.start(lines, COMPLETIONS))
    choices = output["response"]["body"]["choices"]
    assert [each["text"] for each in choices] == ["ONE", "ONE", "TWO", "TWO"]


@pytest.mark.parametrize(
    ("lines", "code", "number"),
    [
        ([*numbered(2), *numbered(1)], "duplicate_custom_id", 3),
        ([ask("a", "a")], "mismatched_url", 1),
        ([], "empty_file", None),
        (numbered(1, "gpt-4o"), "model_not_found", None),
        (numbered(1, "llm"), "model_not_supported", None),
        (["\0\0\0\0\0\0"], "invalid_file", None),
    ],
)
def test_a_batch_that_is_not_valid_fails_before_any_line_runs(cluster, caller, lines, code, number):
    batch, outputs, errors = caller.ended(caller.start(lines))
    assert [(each.code, each.line) for each in batch.errors.data] == [(code, number)]
    assert (batch.status, batch.in_progress_at, outputs, errors) == ("failed", None, [], [])
    assert batch.failed_at and str(cluster.folder) not in batch.errors.data[0].message


@pytest.mark.parametrize("by_command", [False, True])
def test_a_cancelled_batch_keeps_what_it_finished(cluster, caller, by_command):
    id = caller.start(numbered(400, "held"))
    until((cluster.folder / "open.reached").exists)
    seen = caller.when(id, lambda batch: batch.request_counts.completed).request_counts.completed
    assert id in cluster.run("batchwell", "jobs", COLUMNS="200").stdout
    if by_command:
        assert cluster.run("batchwell", "cancel", id).returncode == 0
    else:
        assert caller.batches.cancel(id).status == "cancelling"
    batch, outputs, errors = caller.ended(id)
    release(cluster)

    assert batch.status == "cancelled" and batch.cancelling_at <= batch.cancelled_at
    finished = [int(each["custom_id"][3:]) for each in outputs]
    assert seen <= len(finished) <= 100
    require_numbered(outputs, finished)
    assert [(each["custom_id"], each["response"], each["error"]["code"]) for each in errors] == [
        (f"id-{n}", None, "batch_cancelled") for n in range(400) if n not in finished
    ]


def test_redis_holds_only_a_window_of_a_batch_in_the_bulk_lane(cluster, caller):
    id = caller.start(numbered(20_000, "held"))
    until((cluster.folder / "open.reached").exists)
    orders = cluster.client._app.store.job_index.unfinished().values()
    assert {each.sent_to for each in orders} == {"batchwell.bulk.held"}
    assert sum(each.rows for each in orders) < 10_000
    caller.batches.cancel(id)
    caller.when(id, lambda batch: batch.status == "cancelled")
    release(cluster)


def test_a_cancel_keeps_the_finished_lines_behind_a_slow_one(caller, mock):
    may_end = threading.Event()
    mock.script = {"text 0": [lambda request: may_end.wait(60)]}
    id = caller.start([ask(str(n), f"text {n}") for n in range(100)], CHAT)
    caller.when(id, lambda batch: batch.request_counts.completed == 92)  # All but one chunk.
    caller.batches.cancel(id)
    batch, outputs, errors = caller.ended(id)
    may_end.set()
    assert (errors[0]["custom_id"], batch.usage.output_tokens) == ("0", 3 * len(outputs))
    assert len(outputs) == 92
    for each in outputs:
        (choice,) = each["response"]["body"]["choices"]
        assert choice["message"]["content"] == f"TEXT {each['custom_id']}"


def test_a_batch_waits_out_a_spent_quota_and_says_so(cluster, caller, mock):
    mock.script["spent"] = [openai_mock.spent_quota()] * 999
    id = caller.start([ask("a", "paid"), ask("b", "spent")], CHAT)
    said = "Model 'llm': The quota at its server is spent."
    until(lambda: any(each.for_anyone().waiting == said for each in cluster.client.jobs()))
    del mock.script["spent"]
    batch, outputs, errors = caller.ended(id)
    answers = [each["response"]["body"]["choices"][0]["message"]["content"] for each in outputs]
    assert (batch.status, answers, errors) == ("completed", ["PAID", "SPENT"], [])


def test_the_command_gives_the_same_results(cluster):
    (cluster.folder / "requests.jsonl").write_bytes(encoded(MIXED))
    command = ["batchwell", "run", "requests.jsonl", "-o", "out.jsonl", "--format=openai-batch"]
    for flags in ([], ["--overwrite", "--private"]):
        done = cluster.run(*command, *flags)
        assert done.returncode == 3, done.stderr
        assert "out.jsonl.errors.jsonl" in done.stdout
        files = (cluster.folder / name for name in ("out.jsonl", "out.jsonl.errors.jsonl"))
        answers, failures = map(json_lines, files)
        require_mixed(answers, failures)
        assert f"Wrote {len(answers)} of {len(answers) + len(failures)} rows" in done.stdout


def test_the_lines_cannot_name_code_to_run(cluster):
    (cluster.folder / "code.jsonl").write_bytes(encoded(numbered(3, "predictors:Vectors")))
    command = ["batchwell", "run", "code.jsonl", "-o", "c.jsonl", "--format=openai-batch"]
    assert "Only --model may name code" in cluster.run(*command, "--private").stderr


def test_a_job_over_requests_resumes_on_the_model_that_it_is_given(cluster, tmp_path):
    (tmp_path / "in.jsonl").write_bytes(encoded(numbered(300, "text-embedding-3-small")))
    paths, options = (tmp_path / "in.jsonl", tmp_path / "out.jsonl"), {"format": "openai-batch"}

    def stop(report):
        if report.committed and not report.has_ended:
            raise InputError("enough")

    with pytest.raises(InputError, match="enough"):
        cluster.client.run(*paths, "held", on_progress=stop, **options)
    (cluster.folder / "open").touch()
    report = cluster.client.run(*paths, "held", **options)
    assert 0 < report.resumed <= 100
    require_numbered(json_lines(paths[1]), range(300))
    assert json.loads(paths[1].read_text().splitlines()[0])["response"]["body"]["model"] == "held"
    release(cluster)
