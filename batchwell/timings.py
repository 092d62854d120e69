"""Where a result's time went."""

from collections.abc import Sequence
from typing import Self

import msgspec


class Timings(msgspec.Struct, frozen=True, kw_only=True):
    """Every moment is taken by Redis's clock, so the hosts' own clocks need not agree."""

    arrived: float
    """When it was sent, in seconds since 1970."""
    queued_s: float
    """From then until the model began on it."""
    model_s: float
    """In micro-batches that held its rows, summed over its pieces."""
    total_s: float
    """From its arrival until its result was ready."""
    workers: list[str]
    devices: list[str]
    """One for each of the workers."""
    pieces: int = 1
    simulated: bool = False

    @classmethod
    def of_pieces(cls, pieces: Sequence[Self], ended: float) -> Self:
        places = sorted(
            {p for each in pieces for p in zip(each.workers, each.devices, strict=True)}
        )
        return cls(
            arrived=pieces[0].arrived,
            queued_s=min(each.queued_s for each in pieces),
            model_s=sum(each.model_s for each in pieces),
            total_s=max(ended - pieces[0].arrived, *(each.total_s for each in pieces)),
            workers=[worker for worker, _ in places],
            devices=[device for _, device in places],
            pieces=len(pieces),
        )
