"""A request's trip through Redis: few steps, each of which is safe to repeat."""

import pytest
from harness import until

from batchwell import CancelledError
from batchwell.results.handle import Handle
from batchwell.store.records import Record
from batchwell.submit.sharing import Call
from batchwell.timings import Timings


def test_a_request_is_told_of_its_result_without_asking_for_it(site):
    site.worker()
    store, handle = site.client._app.store, Handle(site.client._app.backend, "early")
    site.client.infer([1])  # The caller subscribes.
    with handle.expecting():
        Call([7], None, None, None, False, None).send(site.client._app, "early")
        until(lambda: not store.notifier.waiter(b"celery-task-meta-early"))
        assert not site.redis.exists("batchwell:leased")
        site.redis.flushall()
        assert handle.get(30)[0]["row"] == 7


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
