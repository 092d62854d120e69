import datetime
import time

import ml_dtypes
import numpy as np
import pytest
import torch
from harness import column, until

import batchwell
from tasks import infer

pytestmark = pytest.mark.usefixtures("shared")


def ask(*arguments, **options):
    return infer.delay(*arguments, **options).get(timeout=60)


@pytest.mark.parametrize("code", [*np.typecodes["AllInteger"], *np.typecodes["AllFloat"], "?"])
def test_every_numeric_dtype_arrives_intact(code):
    array = np.arange(24).reshape(4, 3, 2).astype(code)
    for sent in (array, array[::-1, :, 0], np.asfortranarray(array), array[:0], array[:, :0]):
        np.testing.assert_array_equal(ask(sent), sent, strict=True)
    swapped = array.astype(array.dtype.newbyteorder(">"))
    np.testing.assert_array_equal(ask(swapped), array, strict=True)


def test_odd_floats_keep_their_bits():
    sent = np.array([np.nan, np.inf, -0.0, 6e-8], np.float16)
    assert ask(sent).tobytes() == sent.tobytes()


@pytest.mark.parametrize(
    "rows",
    [
        [],
        ["", "naïve 🙂", "a\0b"],
        [b"\xff\x00", b""],
        [{"id": 1, "tags": ["a"], "on": datetime.date(2020, 1, 2), "note": None}],
        [1, "mixed", 2.5, None],
    ],
)
def test_lists_arrive_intact(rows):
    assert ask(rows) == rows


def test_tensors_come_back_as_arrays():
    tensor = torch.arange(6.0, requires_grad=True).reshape(2, 3).T
    expected = tensor.detach().numpy()
    for sent in (tensor, tensor.bfloat16(), expected.astype(ml_dtypes.bfloat16)):
        np.testing.assert_array_equal(ask(sent), expected, strict=True)


@pytest.mark.parametrize("rows", [2, 600])
def test_named_columns_keep_their_forms(rows):
    texts = [str(row) for row in range(rows)]
    got = ask(
        {"text": texts, "ids": torch.arange(rows), "ragged": [np.ones(n) for n in range(rows)]}
    )
    assert got["text"] == texts
    np.testing.assert_array_equal(got["ids"], np.arange(rows), strict=True)
    assert [len(row) for row in got["ragged"]] == list(range(rows))


def test_a_large_array_travels_by_reference_and_is_freed(shared):
    sent = np.random.default_rng(0).random((32, 3, 224, 224), np.float32)
    before = set(shared.keys("batchwell:payload:"))
    result = infer.delay(sent)
    np.testing.assert_array_equal(result.get(timeout=60), sent, strict=True)
    assert shared.redis.strlen(f"celery-task-meta-{result.id}") < 1000
    until(lambda: len(set(shared.keys("batchwell:payload:")) - before) == 1)
    assert all(shared.redis.ttl(key) > 0 for key in shared.keys())  # noqa: SIM118
    result.forget()
    assert set(shared.keys("batchwell:payload:")) <= before


def test_options_and_params_reach_the_predictor():
    assert ask(np.ones(2), model="second", params={"offset": 1}).tolist() == [3, 3]


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        (([1], "prob"), batchwell.UnknownModelError, "Did you mean 'probe'"),
        (([1], "os:system"), batchwell.UnknownModelError, "Choose from: echo, probe, second"),
        (({"a": [1], "b": [1, 2]},), batchwell.InputError, "'a' has 1, 'b' has 2"),
        (("one text",), batchwell.InputError, "Wrap a single row in a list"),
        (([object()],), batchwell.InputError, "type object"),
        (([0] * 600 + [object()],), batchwell.InputError, "type object"),
        (([1], "echo", [1]), batchwell.InputError, "params must be a dict"),
        ((), batchwell.InputError, "missing.*'batch'"),
    ],
)
def test_bad_input_is_refused_before_it_is_sent(shared, arguments, kind, message):
    before = set(shared.keys())
    with pytest.raises(kind, match=message):
        infer.delay(*arguments)
    assert set(shared.keys()) <= before


@pytest.mark.parametrize(
    ("rows", "params", "kind", "message"),
    [
        ([1, 2], {"returns": "too few"}, batchwell.PredictorError, "returned 1 for 2 rows"),
        ([1], {"returns": "none"}, batchwell.PredictorError, "one output per row.*NoneType"),
        ([1], {"returns": "objects"}, batchwell.PredictorError, "bad output.*type object"),
        ([1], {"lable": 1}, batchwell.InputError, "Did you mean 'label'"),
        (["a", "raise"], {}, batchwell.PredictorError, r"row 1: ValueError.*predictors\.py, line"),
        (["refuse"], {}, batchwell.InputError, "row 0: this row is too long"),
        (["a"] * 30 + ["raise"] + ["a"] * 9, {}, batchwell.PredictorError, "row 30: ValueError"),
    ],
)
def test_a_predictors_failure_names_its_cause(rows, params, kind, message):
    with pytest.raises(kind, match=message):
        ask(rows, "probe", params)
    assert column(ask(["well"], "probe")) == ["well"]


def test_a_direct_call_says_what_to_do():
    with pytest.raises(batchwell.BatchwellError, match=r"infer\.delay"):
        infer([1])


def test_work_past_its_deadline_is_not_run():
    late = infer.apply_async(([1],), expires=0.01, countdown=0.3)
    time.sleep(0.1)
    with pytest.raises(batchwell.DeadlineError):
        late.get(timeout=30)
    assert infer.apply_async(([1],), expires=60).get(timeout=30) == [1]


def test_callers_never_import_torch_and_leave_in_silence(shared):
    script = """
        import sys, batchwell, client, tasks
        kept = [tasks.infer.delay([row]) for row in range(5)] + [tasks.infer.delay([0] * 600)]
        print(kept[0].get(timeout=30), {"torch", "transformers"} & set(sys.modules))
    """
    assert shared.python(script) == "[0] set()"


def test_a_plain_celery_app_can_send_by_name(shared):
    from celery import Celery

    with Celery(broker=shared.url, set_as_current=False) as plain:
        sent = plain.send_task("batchwell.infer", [list(range(20)), "probe"], queue="gpu1")
    got = infer.AsyncResult(sent.id).get(timeout=60)
    assert (column(got), set(column(got, "tag"))) == (list(range(20)), {"gpu1"})
