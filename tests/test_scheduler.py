import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from batchwell.runtime.scheduler import BULK_SHARE, Budget, Lane, Scheduler


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def scheduler_with(rows=64, tokens=1024):
    clock = Clock()
    return Scheduler(Budget(rows, tokens), clock), clock


def add(scheduler, owner, costs, lane=Lane.INTERACTIVE, key=None):
    scheduler.add(owner, lane, key, np.array(costs, np.intp))


def cut(scheduler):
    return {owner: sorted(rows.tolist()) for owner, rows in scheduler.cut()}


OWNERS = st.tuples(
    st.sampled_from(Lane), st.integers(0, 2), st.lists(st.integers(0, 300), min_size=1, max_size=40)
)


@given(st.lists(OWNERS | st.none(), max_size=25), st.integers(1, 20), st.integers(1, 600))
def test_every_row_runs_once_within_the_budget_among_its_like(steps, max_rows, max_tokens):
    scheduler, clock = scheduler_with(max_rows, max_tokens)
    ran = []

    def run_one():
        clock.now += 1
        rows = [(owner, row) for owner, taken in cut(scheduler).items() for row in taken]
        widest = max((steps[owner][2][row] for owner, row in rows), default=0)
        assert len(rows) <= max_rows
        assert len(rows) == 1 or len(rows) * widest <= max_tokens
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
    add(scheduler, "request", [1])
    assert cut(scheduler) == {"request": [0]}
    assert cut(scheduler) == {"chunk": [2, 3]}


def test_chunks_keep_their_share_under_endless_requests():
    scheduler, clock = scheduler_with(rows=1)
    add(scheduler, "chunk", [1] * 1000, Lane.BULK)
    add(scheduler, "request", [1] * 1000)
    turns = 0
    for _ in range(1000):
        turns += "chunk" in cut(scheduler)
        clock.now += 1
    assert abs(turns / 1000 - BULK_SHARE) < 0.01


def test_dropped_rows_never_run():
    scheduler, _ = scheduler_with()
    add(scheduler, "a", [1])
    add(scheduler, "b", [1])
    scheduler.drop("a")
    assert [cut(scheduler), cut(scheduler)] == [{"b": [0]}, {}]
