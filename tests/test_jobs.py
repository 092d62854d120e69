import numpy as np
import pytest
from celery import chain, chord, group
from harness import column, until

from batchwell import PredictorError, Progress, UnknownIdError
from tasks import infer

OWN_TASKS = """
    import numpy as np
    from tasks import app, infer

    @app.task
    def numbers(count):
        return np.arange(count)

    @app.task
    def total(outputs):
        return int(sum(np.sum(part) for part in outputs))
"""
ECHO = '[models.echo]\npredictor = "predictors:Echo"\nchunk_rows = 8'


@pytest.mark.parametrize("rows", [256, 257, 5000])
def test_a_batch_of_any_size_is_one_result_in_row_order(shared, rows):
    sent = np.arange(rows * 3).reshape(rows, 3)
    np.testing.assert_array_equal(infer.delay(sent).get(timeout=60), sent, strict=True)


def test_another_process_finds_it_by_id(shared):
    id = infer.delay(list(range(1000))).id
    script = f"""
        from celery.result import AsyncResult
        from batchwell import Client
        from tasks import infer
        for result in infer.AsyncResult({id!r}), Client().job({id!r}), AsyncResult({id!r}):
            print(sum(result.get(timeout=60)))
    """
    assert shared.python(script).split() == ["499500"] * 3
    with pytest.raises(UnknownIdError):
        shared.client.job("never-sent")


def test_it_is_a_real_chord_with_progress_and_leaves_nothing(site):
    site.worker()
    gate = site.gate()
    job = site.client.submit(list(range(200)), params=gate.params | {"sleep": 0.1})
    gate.await_arrival()
    assert job.progress() == Progress(0, 200, "pending")
    (size,) = site.redis.keys("celery-taskset-meta-*.s")
    assert site.redis.get(size) == b"25"
    gate.open()
    seen = set()
    until(lambda: seen.add(job.progress().done) or job.progress().state == "done")
    assert seen - {0, 200}
    assert column(job.get(60)) == list(range(200))
    job.forget()
    until(lambda: not site.keys())


def test_a_failed_job_frees_its_rows(site):
    site.worker()
    job = site.client.submit(["a"] * 50 + ["raise"] + ["a"] * 50)
    with pytest.raises(PredictorError, match="row 50"):
        job.get(60)
    assert job.progress().state == "failed"
    until(lambda: not site.keys("batchwell:payload:"))


@pytest.mark.parametrize("rows", [3, 600])
def test_infer_composes_with_itself(shared, rows):
    sent = np.arange(rows)
    twice = chain(infer.s(sent, "second"), infer.s(model="second"))
    np.testing.assert_array_equal(twice.delay().get(timeout=60), sent * 4)
    both = group(infer.s(sent), infer.s(["x"])).delay().get(timeout=60)
    assert [list(part) for part in both] == [list(sent), ["x"]]
    joined = chord([infer.s(sent), infer.s(sent + 1)], infer.s()).delay().get(timeout=60)
    np.testing.assert_array_equal(joined, [sent, sent + 1])


@pytest.mark.parametrize("rows", [["raise"], ["a"] * 20 + ["raise"]])
def test_a_failure_reaches_the_end_of_a_chain_or_chord(shared, rows):
    failing = infer.s(rows, "probe")
    for canvas in (chain(failing.clone(), infer.s()), chord([failing, infer.s([1])], infer.s())):
        with pytest.raises(Exception, match="cannot read a secret row"):
            infer.AsyncResult(canvas.delay().id).get(timeout=60)


@pytest.mark.parametrize("rows", [3, 600])
def test_a_group_may_follow_in_a_chain(shared, rows):
    sent = list(range(rows))
    fan_out = chain(infer.s(sent), group(infer.s(), infer.s()))
    assert fan_out.delay().get(timeout=60) == [sent, sent]
    assert (fan_out | infer.s()).delay().get(timeout=60) == [sent, sent]
    assert group(infer.s(sent), infer.s([1])).delay().join_native(timeout=60) == [sent, [1]]
    failing = chain(infer.s([*sent, "raise"], "probe"), group(infer.s(), infer.s()))
    with pytest.raises(PredictorError):
        failing.delay().get(timeout=60)


def test_a_jobs_chunks_do_not_carry_the_arguments_of_later_steps(shared):
    gate, later = shared.gate(), np.zeros((10, 10_000))
    last = (infer.si([1] * 800, "probe", gate.params) | infer.si(later)).delay()
    (backlog,) = shared.keys("batchwell:backlog:")
    assert len(shared.redis.lindex(backlog, 0)) < 5000
    gate.open()
    np.testing.assert_array_equal(last.get(timeout=60), later)


@pytest.mark.parametrize("rows", [1, 9])
def test_an_id_that_is_forgotten_and_sent_again_gets_the_new_answer(shared, rows):
    gate, id = shared.gate(), f"again-{rows}"
    first = infer.apply_async((["old"] * rows, "probe", gate.params), task_id=id, queue="gpu0")
    gate.await_arrival()
    infer.apply_async((["ignored"], "probe"), task_id=id)
    assert first.progress().total == rows
    first.forget()
    second = infer.apply_async((["new"] * rows, "probe"), task_id=id, queue="gpu0")
    gate.open()
    assert column(second.get(timeout=60)) == ["new"] * rows


CANVASES = """
    from celery import chord
    from own import infer, numbers, total
    for rows in 5, 100:
        print((numbers.s(rows) | infer.s() | total.s()).delay().get(timeout=60))
        parts = [infer.s(list(range(rows))), infer.s([1000])]
        print(chord(parts, total.s()).delay().get(timeout=60))
"""


def test_it_works_among_the_users_own_tasks_on_one_worker(site):
    site.configure(ECHO)
    site.write("own.py", OWN_TASKS)
    site.worker(app="own")
    assert site.python(CANVASES).split() == ["10", "1010", "4950", "5950"]


def test_the_users_own_tasks_may_have_a_worker_of_their_own(site):
    site.configure(ECHO)
    site.write("own.py", OWN_TASKS)
    site.start("celery", "-A", "own", "worker", "-c", "1")
    site.worker()
    assert site.python(CANVASES).split() == ["10", "1010", "4950", "5950"]


def test_a_chain_goes_on_to_the_users_own_celery_app(site):
    site.configure(ECHO)
    site.write(
        "theirs.py",
        f"""
        from celery import Celery
        app = Celery("theirs", broker={site.url!r}, backend={site.url!r})

        @app.task
        def total(outputs):
            return sum(outputs)
        """,
    )
    site.start("celery", "-A", "theirs", "worker", "-P", "solo")
    site.worker()
    script = """
        import numpy as np
        from theirs import total
        from tasks import infer
        for rows in 5, 100:
            print((infer.s(np.arange(rows)) | total.s()).delay().get(timeout=60))
    """
    assert site.python(script).split() == ["10", "4950"]
