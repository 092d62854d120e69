"""Decides which waiting rows make the next micro-batch. It does no I/O and never waits."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from batchwell.data.work import Lane

Owner = TypeVar("Owner", bound=Hashable)
Numbers = NDArray[np.intp]

BULK_SHARE = 0.1
"""The least part of the model's time that chunks get while requests keep coming."""

# Padding worth more than this part of the budget costs more than another call of the model.
_PADDING_SHARE = 1 / 8
# Bounds the work of one cut, however much is waiting.
_LOOKAHEAD_ROWS = 4096


@dataclass(frozen=True)
class Budget:
    rows: int
    tokens: int
    """Rows times the longest row's cost. A row that exceeds it alone runs alone."""
    is_padded: bool = True
    """If not, `tokens` bounds the sum of the rows' costs."""


@dataclass(frozen=True)
class BulkSlots:
    """How many micro-batches of chunks may be in the model at once."""

    least: int = 1
    """While requests wait too."""
    most: float = math.inf
    gap: int = 0
    """How many micro-batches of waiting requests begin between two of chunks, at the least."""


@dataclass
class _Waiting:
    """What is left of one request or chunk, costliest row first."""

    key: Hashable
    indices: Numbers
    costs: Numbers


class Scheduler(Generic[Owner]):
    def __init__(
        self, budget: Budget, clock: Callable[[], float], bulk_slots: BulkSlots | None = None
    ) -> None:
        self._budget, self._bulk_slots = budget, bulk_slots or BulkSlots()
        self._clock = clock
        self._lanes: dict[Lane, dict[Owner, _Waiting]] = {lane: {} for lane in Lane}
        self._bulk_running = self._passed_over = 0
        self._bulk_pause_s = 1.0
        self._bulk_waits_since = 0.0

    def add(self, owner: Owner, lane: Lane, key: Hashable, costs: Numbers) -> None:
        """Queue an owner's rows, one for each cost. Only rows with equal keys are merged."""
        if lane is Lane.BULK and not self._lanes[lane]:
            self._bulk_waits_since = self._clock()
        order = np.argsort(-costs, kind="stable")
        self._lanes[lane][owner] = _Waiting(key, order, np.maximum(costs[order], 1))

    @property
    def is_empty(self) -> bool:
        """Whether no row waits that may run now."""
        return not (self._lanes[Lane.INTERACTIVE] or self._has_bulk)

    @property
    def _has_bulk(self) -> bool:
        return bool(self._lanes[Lane.BULK]) and self._bulk_running < self._bulk_slots.most

    def drop(self, owner: Owner) -> None:
        for waiting in self._lanes.values():
            waiting.pop(owner, None)

    def shrink(self, tokens: int) -> int:
        """Lower the budget, and return its tokens."""
        self._budget = replace(self._budget, tokens=max(1, min(tokens, self._budget.tokens)))
        return self._budget.tokens

    def cut(self) -> list[tuple[Owner, Numbers]]:
        """The next micro-batch, as each owner's row indices. Call it when the model is free.

        After a micro-batch from the bulk lane has run, call `end_bulk`.
        """
        lane = self._lanes[self._next_lane()]
        if not lane:
            return []
        oldest, waiting = next(iter(lane.items()))
        most, own = self._budget.rows, waiting.costs
        if len(lane) == len(own) == 1:
            return [(oldest, _remove(lane, oldest, 0, 1))]
        if most <= len(own) and own[most - 1] == own[0] <= self._budget.tokens // most:
            return [(oldest, _remove(lane, oldest, 0, most))]  # No other rows could do better.
        owners = list(_mergeable(lane))
        costs = [lane[owner].costs[:_LOOKAHEAD_ROWS] for owner in owners]
        chosen = self._group(np.concatenate(costs), oldest=len(costs[0]))
        starts = np.cumsum([0, *map(len, costs)])
        shares = np.split(chosen, np.searchsorted(chosen, starts[1:-1]))
        return [
            (owner, _remove(lane, owner, share[0] - start, share[-1] - start + 1))
            for owner, share, start in zip(owners, shares, starts, strict=False)
            if len(share)
        ]

    def end_bulk(self, seconds: float, part: float = 1.0) -> None:
        """A micro-batch of chunks has had this `part` of the device, for so long."""
        self._bulk_running -= 1
        self._bulk_waits_since = self._clock()
        self._bulk_pause_s = seconds * (part / BULK_SHARE - 1)

    def _next_lane(self) -> Lane:
        if not self._has_bulk:
            return Lane.INTERACTIVE
        is_due = (
            self._clock() - self._bulk_waits_since >= self._bulk_pause_s
            and self._bulk_running < self._bulk_slots.least
            and self._passed_over >= self._bulk_slots.gap
        )
        if self._lanes[Lane.INTERACTIVE] and not is_due:
            self._passed_over += 1
            return Lane.INTERACTIVE
        self._bulk_running, self._passed_over = self._bulk_running + 1, 0
        return Lane.BULK

    def _group(self, costs: Numbers, oldest: int) -> Numbers:
        """Group rows of like cost, and return the first group that has one of the `oldest` rows."""
        order = np.argsort(-costs, kind="stable")
        while True:
            run = order[: self._run_length(costs[order[: self._budget.rows]])]
            if run.min() < oldest:
                return np.sort(run)
            order = order[len(run) :]

    def _run_length(self, costs: Numbers) -> int:
        """How many of these rows, costliest first, fit in one micro-batch."""
        tokens = self._budget.tokens
        if not self._budget.is_padded:
            return max(1, int(np.searchsorted(costs.cumsum(), tokens, "right")))
        padding = np.cumsum(costs[0] - costs[: max(1, tokens // costs[0])])
        return int(np.searchsorted(padding, tokens * _PADDING_SHARE, "right"))


def _mergeable(lane: dict[Owner, _Waiting]) -> Iterator[Owner]:
    """The oldest owner, and then those whose rows may join its rows."""
    key, rows = next(iter(lane.values())).key, 0
    for owner, waiting in lane.items():
        if waiting.key == key:
            yield owner
            rows += len(waiting.costs)
            if rows >= _LOOKAHEAD_ROWS:
                return


def _remove(lane: dict[Owner, _Waiting], owner: Owner, first: int, end: int) -> Numbers:
    # Runs are cut from a stable sort of sorted costs, so an owner's places are consecutive.
    waiting = lane[owner]
    taken = waiting.indices[first:end].copy()
    if len(taken) == len(waiting.indices):
        del lane[owner]
        return taken
    # Close the gap from the front, which is short, and leave the long tail where it is.
    for array in (waiting.indices, waiting.costs):
        array[end - first : end] = array[:first]
    waiting.indices, waiting.costs = waiting.indices[end - first :], waiting.costs[end - first :]
    return taken
