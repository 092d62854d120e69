"""In a rolling upgrade, a worker of the release and one of today's serve the same Redis."""

import pytest
from harness import ROOT, new_site, until
from release import caller_on, extract, raised, start_workers
from stored_work import NEGATIVE, TOO_LARGE, install

from batchwell import InputError
from batchwell.results.handle import Handle

# The release's worker is on gpu0, and today's is on gpu1.
CONFIG = """
[models.both]
predictor = "doubles:Unversioned"
options = { times = 2 }
chunk_rows = 8
[models.old]
predictor = "doubles:Doubles"
queues = ["gpu0"]
[models.new]
predictor = "doubles:Doubles"
queues = ["gpu1"]
[models.from_old]
kind = "pipeline"
steps = ["old", "new"]
queues = ["gpu0"]
chunk_rows = 8
[models.from_new]
kind = "pipeline"
steps = ["new", "old"]
queues = ["gpu1"]
chunk_rows = 8
"""
each_way = pytest.mark.parametrize(("first", "second"), [("old", "new"), ("new", "old")])


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {"old": extract(tmp_path_factory.getbasetemp()), "new": ROOT}


@pytest.fixture(scope="module")
def site(sources, tmp_path_factory):
    with new_site(tmp_path_factory.mktemp("mixed")) as site:
        install(site)
        site.configure(CONFIG)
        start_workers(site, gpu0=sources["old"], gpu1=sources["new"])
        yield site


@pytest.fixture(scope="module", params=["old", "new"], ids="{} caller".format)
def caller(request, site, sources):
    with caller_on(site, sources[request.param]) as caller:
        yield caller


@pytest.fixture(scope="module")
def http(site):
    """Today's gateway."""
    return site.gateway()


def step_failed(first, step, row, cause):
    return f"Pipeline 'from_{first}', step '{step}': Model '{step}' failed on row {row}: {cause}"


def test_both_workers_take_chunks_of_one_job(site, caller):
    """They must also agree on the model's revision, which is a digest of its code and options."""
    gate, rows = site.gate(), [-1 if n % 8 == 5 else n for n in range(80)]
    id = caller.submit(rows, "both", gate.params, partial=True)
    try:
        for queue in ("gpu0", "gpu1"):
            until((site.folder / f"{gate.params['gate']}.{queue}").exists)
    finally:
        gate.open()
    assert caller.get(id) == {
        "outputs": [2 * n for n in rows if n >= 0],
        "rows": [n for n in rows if n >= 0],
        "errors": {
            str(row): raised("PredictorError", f"Model 'both' failed on row {row}: {NEGATIVE}")
            for row in range(5, 80, 8)
        },
        "truncated": [],
    }
    assert [name.partition("@")[0] for name in caller.workers_of(id)] == ["gpu0", "gpu1"]


@each_way
@pytest.mark.parametrize("before", [1, 17], ids=["request", "job"])
def test_a_pipeline_renumbers_the_row_that_the_other_worker_fails(caller, first, second, before):
    """The first step drops a row, and doubles 600 to more than the second step takes."""
    assert caller.infer([1] * before + [-1, 600, 2], f"from_{first}", partial=True) == {
        "outputs": [4] * before + [8],
        "rows": [*range(before), before + 2],
        "errors": {
            str(before): raised("PredictorError", step_failed(first, first, before, NEGATIVE)),
            str(before + 1): raised(
                "InputError", step_failed(first, second, before + 1, TOO_LARGE)
            ),
        },
        "truncated": [],
    }


@each_way
def test_a_pipelines_job_raises_with_the_row_in_the_callers_batch(caller, first, second):
    got = caller.infer([5] * 18 + [0], f"from_{first}", {first: {"plus": -1}})
    assert got == raised("PredictorError", step_failed(first, second, 18, NEGATIVE))


def test_a_caller_asks_for_its_result_while_an_old_worker_would_not_notify_it(site):
    app = site.client._app
    app.store.cluster()
    with Handle(app.backend, "id").expecting() as waiter:
        assert waiter is None


def test_a_row_that_cannot_be_sent_is_named_while_an_old_worker_is_up(site):
    with pytest.raises(InputError, match=r"on row 1: .*surrogate"):
        site.client.infer([1, "cut \ud83d"], "both", partial=True, timeout=60)


def refusal(response):
    error = response.json()["error"]
    return response.status_code, error["param"], error["message"]


@pytest.mark.parametrize(("model", "times"), [("old", 2), ("new", 2), ("from_old", 4)])
def test_the_gateways_job_of_one_chunk_is_run_and_fetched_by_either(http, caller, model, times):
    id = http.infer([3], model, "/v1/jobs").json()["id"]
    assert caller.get(id) == http.get(f"/v1/jobs/{id}/result").json()["outputs"] == [3 * times]


def test_the_gateway_names_the_row_that_an_old_worker_fails(http):
    failed = "inputs[2]: Model 'old' failed on row 2"
    assert http.infer([1, 2], "old").json()["outputs"] == [2, 4]
    assert refusal(http.infer([1, 2, -1], "old")) == (422, "inputs[2]", f"{failed}: {NEGATIVE}")
    assert refusal(http.infer([1, 2, 1000], "old")) == (400, "inputs[2]", f"{failed}: {TOO_LARGE}")


@each_way
@pytest.mark.parametrize("row", [1, 10], ids=["request", "job"])
def test_the_gateway_names_the_row_that_a_pipeline_fails(http, first, second, row):
    response = http.infer([5] * row + [0], f"from_{first}", params={first: {"plus": -1}})
    message = f"inputs[{row}]: {step_failed(first, second, row, NEGATIVE)}"
    assert refusal(response) == (422, f"inputs[{row}]", message)


@pytest.mark.parametrize(
    ("model", "start"),
    [("old", "Model 'old' has no parameter 'minus'."), ("from_old", "A pipeline's params are")],
)
def test_the_gateway_blames_params_when_an_old_worker_knows_no_such_parameter(http, model, start):
    status, field, message = refusal(http.infer([1], model, params={"minus": 1}))
    assert (status, field) == (400, "params") and message.startswith(f"params: {start}")


def test_chat_with_a_model_on_the_releases_worker_is_refused(http):
    body = {"model": "old", "messages": [{"role": "user", "content": "hi"}]}
    error = http.post("/v1/chat/completions", json=body).json()["error"]
    assert error["param"] == "model" and "release 0.1" in error["message"]
