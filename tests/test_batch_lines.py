"""A file of requests is checked as a whole, before any of them runs."""

import gzip
import json

import pytest
from batch_requests import CHAT, EMBEDDINGS, encoded, line, numbered

from batchwell import InputError
from batchwell.api.faults import InvalidBatchError
from batchwell.files import plan
from batchwell.files.input.source import Source
from batchwell.files.requests import request_file
from batchwell.files.requests.request_file import RequestFile

GOOD = line("good", model="vectors", input="row 1")


def opened(tmp_path, content):
    (tmp_path / "in").write_bytes(content)
    return RequestFile(Source(plan.make(tmp_path / "in", "out.jsonl", format="openai-batch")))


def faults(tmp_path, content, endpoint=EMBEDDINGS):
    with pytest.raises(InvalidBatchError) as raised:
        opened(tmp_path, content).survey(endpoint)
    return [(each.line, each.code, each.param) for each in raised.value.faults]


def without(name):
    return {key: value for key, value in GOOD.items() if key != name} | (
        {} if name == "custom_id" else {"custom_id": "other"}
    )


@pytest.mark.parametrize(
    ("bad", "code", "param"),
    [
        ('{"custom_id": "a", ', "invalid_json_line", None),
        ("[1, 2]", "invalid_json_line", None),
        ("[" * 100_000, "invalid_json_line", None),
        (json.dumps(GOOD) * 2, "invalid_json_line", None),
        *((without(name), "missing_required_parameter", name) for name in GOOD),
        (GOOD, "duplicate_custom_id", "custom_id"),
        (GOOD | {"custom_id": 7}, "invalid_value", "custom_id"),
        (GOOD | {"custom_id": ""}, "invalid_value", "custom_id"),
        (GOOD | {"custom_id": "\ud83d"}, "invalid_value", "custom_id"),
        (GOOD | {"custom_id": "b", "method": "GET"}, "invalid_value", "method"),
        (GOOD | {"custom_id": "b", "body": "text"}, "invalid_value", "body"),
        (line("b", "/v1/responses", model="vectors"), "invalid_url", "url"),
        (line("b", "\ud83d", model="vectors"), "invalid_url", "url"),
        (line("b", CHAT, model="vectors"), "mismatched_url", "url"),
        (line("b", model="other"), "mismatched_model", "body.model"),
        (line("b"), "mismatched_model", "body.model"),
        (line("b", model=["vectors"]), "invalid_value", "body.model"),
        (line("b", model="\ud83d"), "invalid_value", "body.model"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_fault_names_its_line_as_an_editor_counts(tmp_path, bad, code, param):
    assert faults(tmp_path, encoded([GOOD, "", bad, *numbered(2)])) == [(3, code, param)]


def test_faults_of_every_kind_come_together_in_order(tmp_path):
    content = encoded([GOOD, GOOD, "oops", GOOD]) + '"é"'.encode() + b"\xff\n"
    assert [each[:2] for each in faults(tmp_path, content)] == [
        (2, "duplicate_custom_id"),
        (3, "invalid_json_line"),
        (4, "duplicate_custom_id"),
        (5, "invalid_json_line"),
    ]


@pytest.mark.parametrize("bad", ["oops", GOOD])
def test_only_the_first_hundred_faults_are_listed(tmp_path, bad):
    assert [each[0] for each in faults(tmp_path, encoded([GOOD, *[bad] * 500]))] == [*range(2, 102)]


@pytest.mark.parametrize("content", [b"", b"\n \n", b"\xef\xbb\xbf"])
def test_a_file_with_no_request_says_so(tmp_path, content):
    assert faults(tmp_path, content) == [(None, "empty_file", None)]


def test_too_many_lines_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(request_file, "MOST_LINES", 3)
    assert faults(tmp_path, encoded(numbered(4))) == [(None, "too_many_requests", None)]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode(),
        lambda text: text.rstrip().encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\n\ufeff").encode(),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_a_file_reads_alike_however_it_was_saved(tmp_path, saved):
    lines = [line(id, model="m", input=f"{id}\u2028") for id in ("é", "É", "e\u0301", "😀")]
    file = opened(tmp_path, saved("".join(f"{json.dumps(x, ensure_ascii=False)}\n" for x in lines)))
    assert file.survey() == (EMBEDDINGS, "m", 4)
    assert [each.envelope.body for each in file.lines(1)] == [each["body"] for each in lines[1:]]


@pytest.mark.parametrize("option", [{"column": "a"}, {"params": {"a": 1}}, {"prompt": "{a}"}])
def test_options_that_a_batch_would_ignore_are_refused(option):
    with pytest.raises(InputError, match="does not go with a batch"):
        plan.make("in.jsonl", "out.jsonl", format="openai-batch", **option)
