"""A request's trip through Redis: few steps, each of which is safe to repeat."""

import time
from concurrent.futures import Future
from types import SimpleNamespace
from uuid import uuid4

import pytest
import redis
from harness import until

from batchwell import CancelledError, OverloadedError, RedisUnavailableError
from batchwell.store.queues import PIECES, list_of
from batchwell.store.records import Record
from batchwell.submit.sharing import Call
from batchwell.timings import Timings
from worker_config.intake.attempt import Attempt
from worker_config.intake.fetchers import Fetcher


@pytest.fixture
def calling(shared):
    """A client that has subscribed, and has seen that the workers notify a record's waiter."""
    for _ in range(2):
        shared.client.infer([1])
    return shared


@pytest.mark.parametrize(
    ("rows", "status"),
    [([7], "SUCCESS"), ([7] * 20, "SUCCESS"), (["raise"], "FAILURE")],
    ids=["a request", "a job", "an error"],
)
def test_a_sender_is_told_of_the_outcome_without_asking_for_it(calling, rows, status):
    app, id, told = calling.client._app, str(uuid4()), Future()
    waiter = app.store.notifier.expect(app.backend.get_key_for_task(id), told)
    Call(rows, "probe", None, None, False, None).send(app, id, waiter)
    assert app.backend.decode(told.result(30))["status"] == status
    app.backend.forget(id)


def test_a_call_costs_redis_under_30_commands_and_leaves_nothing(calling):
    def commands():
        before = calling.redis.info("stats")["total_commands_processed"]
        assert calling.client.infer([7], queue="gpu0") == [7]
        return calling.redis.info("stats")["total_commands_processed"] - before - 1

    keys = calling.keys()
    # The workers' own commands fall among some calls'. And a call that follows a pause first
    # renews the client's view of the workers, so the calls must come in a row.
    until(lambda: min(commands() for _ in range(10)) < 30)
    assert set(calling.keys()) <= set(keys)


@pytest.fixture
def taken(site):
    """A request under a lease, as a worker would hold it, and a way to finish it."""
    store, job = site.client._app.store, site.client.submit([1], queue="gpu0")
    (message,) = store.queues.take(["gpu0"], 8, 15)
    assert Record.of(message.record) == store.records.get(job.id)

    def finish(value=b"result", at=1.0):
        timings = Timings(arrived=at, queued_s=0, model_s=0, total_s=0, workers=[], devices=[])
        return store.records.finish(job.id, message.lease, timings, (b"key", value), 60)

    return job, message.lease, finish


def test_a_finish_that_is_repeated_after_a_lost_reply_is_still_the_one_that_stands(site, taken):
    *_, finish = taken
    assert finish() and finish() and not finish(b"another worker's", at=2.0)
    assert site.redis.get("key") == b"result" and not site.redis.exists("batchwell:leases")


def test_nothing_is_finished_under_a_lost_lease(site, taken):
    job, lease, finish = taken
    site.client._app.store.queues.give_back(lease)
    assert (finish(), site.redis.get("key"), job.progress().state) == (False, None, "pending")


def test_nothing_is_finished_after_a_cancel(site, taken):
    job, _, finish = taken
    job.cancel()
    assert (finish(), site.redis.get("key")) == (False, None)
    with pytest.raises(CancelledError):
        job.get(30)


def test_a_worker_that_froze_as_it_took_a_request_hears_of_a_cancel(site):
    app, job, delivered = site.client._app, site.client.submit([1], queue="gpu0"), []

    def take_and_freeze(*arguments):
        taken = app.store.queues.take(*arguments)
        job.cancel()
        time.sleep(0.1)
        return taken

    fetcher = Fetcher(SimpleNamespace(take=take_and_freeze), "", 15, 1, 1)
    fetcher.fill(lambda: ["gpu0"], lambda message, *_: delivered.append(message))
    with pytest.raises(CancelledError):
        Attempt(app, None, None, SimpleNamespace(id=job.id, **delivered[0]), ()).check()


def test_a_finish_whose_reply_is_lost_leaves_the_outputs_and_frees_the_inputs(site):
    site.write(
        "deaf.py",
        """
        from batchwell import RedisUnavailableError
        from batchwell.store.records import Records
        from tasks import app

        def finish(*arguments, finish=Records.finish):
            assert finish(*arguments)
            raise RedisUnavailableError("The reply was lost.")

        Records.finish = finish
        """,
    )
    site.configure('[models.echo]\npredictor = "predictors:Echo"')
    worker = site.worker(app="deaf")
    job = site.client.submit(rows := [bytes(100_000)])
    until(lambda: site.keys("celery-task-meta-"))
    worker.terminate()  # It ends once it has done all that it will for the request.
    worker.wait(60)
    assert job.get(30) == rows
    job.forget()
    assert site.keys() == []


def test_a_script_runs_though_redis_forgets_its_scripts_before_every_command(site, monkeypatch):
    send, admin = redis.Connection.send_packed_command, redis.Redis.from_url(site.url)
    store, _ = site.client._app.store, site.client.submit([1], queue="gpu0")

    def send_after_a_restart(connection, packed, *rest, **options):
        if b"EVAL" in packed[0]:
            admin.script_flush()
        send(connection, packed, *rest, **options)

    monkeypatch.setattr(redis.Connection, "send_packed_command", send_after_a_restart)
    assert len(store.queues.take(["gpu0"], 8, 15, wait_s=1)) == 1


def test_an_unread_reply_reaches_no_later_command(site, monkeypatch):
    lua = site.redis.lua()
    assert lua("return ARGV[1]", "first") == b"first"
    with pytest.raises(RedisUnavailableError, match="wrong number"):
        lua("return ARGV[1]", "slow", after=("BRPOP",))
    assert lua("return ARGV[1]", "second") == b"second"

    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(redis.Connection, "read_response", interrupt)
    with pytest.raises(KeyboardInterrupt):
        lua("return ARGV[1]", "interrupted", after=("BRPOP", "nothing", 0.05))
    assert lua("return ARGV[1]", "third") == b"third"


def test_a_refusal_by_a_full_redis_costs_no_connection(site):
    site.redis.config_set("maxmemory", 1)
    connection = site.redis.client_id()
    with pytest.raises(OverloadedError):
        site.redis.lua()("redis.call('SET', 'key', 1)")
    assert site.redis.client_id() == connection


def test_jobs_take_turns_and_queries_do_not_however_many_messages_are_taken_at_once(site):
    queues = site.client._app.store.queues
    for queue, expected in (("bulk", "a1 b1 x a2 b2 a3"), (PIECES + "m", "a1 a2 a3 b1 b2 x")):
        queues.add_to_backlog("a", ["a1", "a2", "a3"], 60)
        queues.add_to_backlog("b", ["b1", "b2"], 60)
        site.redis.lpush(queue, "batchwell:backlog:a", "batchwell:backlog:b", "x")
        site.redis.lpush(list_of(queue, 9), "last")
        taken = [each for most in (5, 5) for each in queues.take([queue], most, 15)]
        assert [each.message.decode() for each in taken] == [*expected.split(), "last"]


def test_an_outage_while_a_job_is_staged_is_batchwells_error_and_not_kombus(calling):
    def fail(_):
        raise RedisUnavailableError("It is away.")

    app = calling.client._app
    with pytest.raises(RedisUnavailableError, match="It is away"), app.outbox(fail):
        app.send_task("batchwell.chunk", queue="gpu0")
