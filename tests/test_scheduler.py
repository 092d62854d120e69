import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchwell.data.work import Lane
from batchwell.runtime.cores import Cores, Slots
from batchwell.runtime.scheduler import BULK_SHARE, Budget, Scheduler


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def scheduler_with(rows=64, tokens=1024, is_padded=True):
    clock = Clock()
    return Scheduler(Budget(rows, tokens, is_padded), clock), clock


def add(scheduler, owner, costs, lane=Lane.INTERACTIVE, key=None):
    scheduler.add(owner, lane, key, np.array(costs, np.intp))


def cut(scheduler):
    return {owner: sorted(rows.tolist()) for owner, rows in scheduler.cut()}


OWNERS = st.tuples(
    st.sampled_from(Lane), st.integers(0, 2), st.lists(st.integers(0, 300), min_size=1, max_size=40)
)


@given(
    st.lists(OWNERS | st.none(), max_size=25),
    st.integers(1, 20),
    st.integers(1, 600),
    st.booleans(),
)
def test_every_row_runs_once_within_the_budget_among_its_like(steps, max_rows, max_tokens, pads):
    scheduler, clock = scheduler_with(max_rows, max_tokens, pads)
    ran = []

    def run_one():
        clock.now += 1
        rows = [(owner, row) for owner, taken in cut(scheduler).items() for row in taken]
        costs = [steps[owner][2][row] for owner, row in rows]
        assert len(rows) <= max_rows
        assert (
            len(rows) == 1
            or (len(rows) * max(costs, default=0) if pads else sum(costs)) <= max_tokens
        )
        assert len({steps[owner][:2] for owner, _ in rows}) <= 1
        ran.extend(rows)
        return rows

    for owner, step in enumerate(steps):
        if step:
            add(scheduler, owner, step[2], step[0], step[1])
        else:
            run_one()
    while run_one():
        pass
    sent = [(owner, row) for owner, step in enumerate(steps) if step for row in range(len(step[2]))]
    assert sorted(ran) == sent


def test_rows_of_like_length_share_a_micro_batch():
    scheduler, _ = scheduler_with()
    add(scheduler, "a", [200, 5, 5])
    add(scheduler, "b", [6, 199])
    assert cut(scheduler) == {"a": [0], "b": [1]}
    assert cut(scheduler) == {"a": [1, 2], "b": [0]}


def test_the_oldest_request_is_in_every_micro_batch():
    scheduler, _ = scheduler_with()
    add(scheduler, "old", [5])
    add(scheduler, "new", [250] * 20)
    assert cut(scheduler) == {"old": [0]}


def test_a_request_overtakes_a_chunk_that_has_begun():
    scheduler, clock = scheduler_with(rows=2)
    add(scheduler, "chunk", [1] * 6, Lane.BULK)
    assert cut(scheduler) == {"chunk": [0, 1]}
    clock.now += 1
    scheduler.end_bulk(1)
    add(scheduler, "request", [1])
    assert cut(scheduler) == {"request": [0]}
    assert cut(scheduler) == {"chunk": [2, 3]}


@pytest.mark.parametrize("at_once", [1, 2, 4])
def test_chunks_keep_their_share_under_endless_requests(at_once):
    scheduler, clock = scheduler_with(rows=1)
    add(scheduler, "chunk", [1] * 1000, Lane.BULK)
    add(scheduler, "request", [1] * 4000)
    turns = 0
    for _ in range(1000):
        chunks = sum("chunk" in cut(scheduler) for _ in range(at_once))
        clock.now += 1
        turns += chunks
        for _ in range(chunks):
            scheduler.end_bulk(1, part=1 / at_once)
    assert abs(turns / 1000 / at_once - BULK_SHARE) < 0.02


def test_with_no_padding_rows_of_any_length_fill_the_budget():
    scheduler, _ = scheduler_with(tokens=300, is_padded=False)
    add(scheduler, "a", [200, 5, 5])
    add(scheduler, "b", [90, 4])
    assert cut(scheduler) == {"a": [0, 1, 2], "b": [0]}


@pytest.mark.parametrize(
    ("threads", "shares"), [(1, [1]), (2, [1, 1]), (6, [2] * 3), (16, [4] * 4)]
)
def test_busy_cores_are_shared_out_and_a_lone_request_gets_them_all(threads, shares):
    cores = Cores(overlaps=True, is_cpu=True)
    cores.threads = threads
    lone = cores.take(is_lone=True)
    assert (lone.threads, cores.has_room(0)) == (threads, False)
    cores.give_back(lone)
    taken = [cores.take(is_lone=False)]
    while cores.has_room(0):
        taken.append(cores.take(is_lone=True))
    assert [share.threads for share in taken] == shares


@pytest.mark.parametrize(("overlaps", "is_cpu", "at_once"), [(False, True, 1), (True, False, 2)])
def test_only_a_predictor_that_allows_it_is_called_twice_at_once(overlaps, is_cpu, at_once):
    cores = Cores(overlaps, is_cpu)
    cores.threads = 8
    assert cores.at_once == at_once


def test_dropped_rows_never_run():
    scheduler, _ = scheduler_with()
    add(scheduler, "a", [1])
    add(scheduler, "b", [1])
    scheduler.drop("a")
    assert [cut(scheduler), cut(scheduler)] == [{"b": [0]}, {}]


def rows_scheduler(slots, spare=0, is_rate_limited=False):
    bulk_slots = Slots(slots, spare, is_rate_limited).bulk_slots
    scheduler = Scheduler(Budget(1, 1), Clock(), bulk_slots)
    add(scheduler, "job", [1] * 100, Lane.BULK)
    return scheduler


def owners(scheduler, most):
    """Who gets each of the next slots, while no row ends."""
    return [owner for _ in range(most) if not scheduler.is_empty for owner in cut(scheduler)]


@pytest.mark.parametrize(("slots", "spare", "for_jobs"), [(8, 0, 8), (8, 2, 6), (2, 4, 1)])
def test_a_job_leaves_the_spare_slots_to_requests(slots, spare, for_jobs):
    scheduler = rows_scheduler(slots, spare)
    assert owners(scheduler, slots) == ["job"] * for_jobs
    add(scheduler, "live", [1, 1])
    assert owners(scheduler, 2) == ["live"] * 2
    scheduler.end_bulk(1, 1 / slots)
    assert owners(scheduler, 1) == ["job"]


def test_a_job_keeps_a_tenth_of_the_slots_however_many_requests_wait():
    scheduler = rows_scheduler(40)
    owners(scheduler, 1)
    scheduler.end_bulk(1, 1 / 40)
    add(scheduler, "live", [1] * 100)
    assert owners(scheduler, 40).count("job") == 4


def test_under_a_rate_limit_a_job_gets_one_turn_in_ten_though_the_slots_stand_empty():
    scheduler, turns = rows_scheduler(64, is_rate_limited=True), []
    for turn in range(31):
        if turn == 1:
            add(scheduler, "live", [1] * 100)
        turns += owners(scheduler, 1)
        if turns[-1] == "job":
            scheduler.end_bulk(0.01, 1 / 64)
    assert turns == ["job"] + (["live"] * 9 + ["job"]) * 3
