"""A predictor's traceback: who gets it, who does not, and what it costs."""

import asyncio
import pickle
import traceback

import msgspec
import pytest
from harness import PROBE, gateway_site

from batchwell import PredictorError
from batchwell.data import failures
from batchwell.runtime import tracebacks

FAULTY = """
from batchwell import InputError, Predictor

def parse(row):
    if row == "refuse":
        raise InputError("not this one")
    try:
        return {"good": 1}[row]
    except KeyError as error:
        raise ValueError(f"cannot parse {row}") from error

class Predicts(Predictor):
    def predict(self, batch):
        return [1 / 0 if row == "zero" else parse(row) for row in batch]

    def stream(self, batch):
        yield 0, parse(batch[0])

class Alone(Predictor):
    def predict(self, batch):
        assert len(batch) == 1
        return batch

class Prepares(Predictor):
    def prepare(self, batch):
        return [parse(row) for row in batch]

    def predict(self, batch):
        return batch
"""
CONFIG = """
default_model = "predicts"
[models.predicts]
predictor = "faulty:Predicts"
chunk_rows = 100
[models.prepares]
predictor = "faulty:Prepares"
[models.piped]
kind = "pipeline"
steps = ["predicts"]
"""


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    (folder / "faulty.py").write_text(FAULTY)
    with gateway_site(folder, CONFIG) as site:
        yield site


def assert_whole(error, method, row="secret"):
    lines = error.traceback.splitlines()
    assert lines[-1] == f"ValueError: cannot parse {row}"
    assert f"KeyError: {row!r}" in lines
    assert f", in {method}\n" in error.traceback
    assert "batchwell/runtime" not in error.traceback
    assert "".join(traceback.format_exception(error)).count(error.traceback) == 1
    assert "Traceback" not in str(error)


@pytest.mark.parametrize("before", [1, 150], ids=["a request", "a job"])
@pytest.mark.parametrize(
    ("model", "method"), [("predicts", "predict"), ("prepares", "prepare"), ("piped", "predict")]
)
def test_it_goes_with_the_error(faulty, before, model, method):
    batch = ["good"] * before + ["secret"]
    with pytest.raises(PredictorError) as raised:
        faulty.client.infer(batch, model, timeout=60)
    partial = faulty.client.infer(batch, model, timeout=60, partial=True)
    for error in (raised.value, partial.errors[before], pickle.loads(pickle.dumps(raised.value))):
        assert_whole(error, method)


def test_callers_who_share_a_request_each_get_their_own(faulty):
    async def call_all():
        calls = (faulty.client.ainfer([f"secret {n}."], timeout=60) for n in range(60))
        return await asyncio.gather(*calls, return_exceptions=True)

    for n, error in enumerate(asyncio.run(call_all())):
        assert ", in parse\n" in error.traceback and error.traceback in error.__notes__
        assert f"secret {n}." in error.traceback or "secret" not in error.traceback


def test_it_ends_a_stream(faulty):
    with pytest.raises(PredictorError) as raised:
        list(faulty.client.stream(["secret"], timeout=60))
    assert_whole(raised.value, "stream")


def test_a_script_that_does_not_catch_the_error_prints_it(faulty):
    script = "from tasks import infer; infer.delay(['secret']).get(60)"
    printed = faulty.run("python", "-c", script).stderr
    ours, theirs = printed.split("In the predictor's process:")
    assert "PredictorError: Model 'predicts' failed on row 0" in ours
    assert 'return {"good": 1}[row]' in theirs


@pytest.mark.parametrize("model", ["predicts", "piped"])
def test_many_bad_rows_share_theirs_and_none_quotes_another_row(faulty, model):
    batch = [row for n in range(150) for row in ("good", "zero", f"secret {n}.", "refuse")]
    job = faulty.client.submit(batch, model, partial=True)
    errors = job.get(60).errors
    assert len(errors) == 450
    for first_row, chunk in job.chunks(60):
        assert all(e.traceback == errors[first_row + n].traceback for n, e in chunk.errors.items())
    for row, error in errors.items():
        if batch[row] == "refuse":
            assert error.traceback is None
        elif batch[row] == "zero":
            assert error.traceback.endswith("ZeroDivisionError: division by zero")
        else:
            assert ", in parse\n" in error.traceback
            assert batch[row] in error.traceback or "secret" not in error.traceback
    stored = faulty.redis.get(f"celery-task-meta-{job.id}")
    assert 0 < stored.count(b", in predict\n") < 10


def test_the_log_has_each_outline_once_and_no_row(site):
    site.write("faulty.py", FAULTY)
    site.configure(f'{CONFIG}{PROBE}[models.alone]\npredictor = "faulty:Alone"')
    worker = site.worker("gpu0", "-l", "info")
    batch = [row for n in range(30) for row in ("good", f"secret {n}", "refuse")]
    assert len(site.client.infer(batch, timeout=60, partial=True).errors) == 60
    for call in (site.client.infer, site.client.stream):
        with pytest.raises(PredictorError):
            list(call(["secret"], timeout=60))
    assert site.client.infer([], timeout=60) == []
    assert site.client.infer(["a", "b"], "alone", timeout=60) == ["a", "b"]
    with pytest.raises(PredictorError):
        site.client.infer(["segfault"], "probe", timeout=60)
    log = worker.log()
    assert "secret" not in log and "not this one" not in log
    assert log.count("Model 'predicts' raised") == log.count("\nValueError\n") == 2
    assert "Model 'alone' raised" in log and "assert len(batch) == 1" in log
    assert " in _misbehave" in log


def test_the_log_has_the_traceback_of_a_failed_load(site):
    site.configure('[models.it]\npredictor = "predictors:FailsToLoad"')
    site.start_worker("gpu0", "--logfile=it.log").wait()
    log = (site.folder / "it.log").read_text()
    assert ", in load\n" in log and "\nFileNotFoundError: weights.bin is missing" in log


def test_the_gateway_hands_out_none(faulty):
    row = {"name": "input", "datatype": "BYTES", "shape": [1], "data": ["secret"]}
    replies = [
        faulty.http.infer(["secret"]),
        faulty.http.infer(["good", "secret"], partial=True),
        faulty.http.post("/v1/embeddings", json={"model": "predicts", "input": "secret"}),
        faulty.http.post("/v2/models/predicts/infer", json={"inputs": [row]}),
    ]
    for reply in replies:
        assert "cannot parse secret" in reply.text
        assert "Traceback" not in reply.text and str(faulty.folder) not in reply.text


def caught(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return error


def test_its_size_is_bounded_and_it_keeps_both_ends():
    def ping(depth):
        return pong(depth - 1)

    def pong(depth):
        if not depth:
            raise ValueError("half an emoji \ud83d" + "x" * 10**6)
        return ping(depth - 1)

    text = tracebacks.whole(caught(ping, 301))
    assert len(text) <= tracebacks.MAX_CHARACTERS
    assert ", in caught\n" in text and "ValueError: half an emoji \\ud83dxxx" in text


def test_an_outline_has_every_type_and_no_message():
    def fail(row):
        error = KeyError(row)
        error.add_note(row)
        raise ExceptionGroup(row, [caught(int, row)]) from error

    text = tracebacks.outline(caught(fail, "hid" + "den"))
    assert {"ExceptionGroup", "KeyError", "ValueError"} <= set(text.splitlines())
    assert "hidden" not in text


def test_a_shared_traceback_costs_a_row_a_few_bytes():
    def size(text):
        errors = [
            failures.on_row(PredictorError, "It failed", n, "", None, text) for n in range(99)
        ]
        return len(msgspec.msgpack.encode(failures.packed(map(failures.RowError.of, errors))))

    assert size("x" * 2000) - size(None) <= 2000 + 99 * 10
