"""When a process that has ended is started again."""

from typing import NamedTuple

STEADY_S = 60.0
"""A process that has served for this long is forgiven its earlier failures."""
LONGEST_WAIT_S = 60.0
FAILING_AFTER = 5


class Restart(NamedTuple):
    failures: int = 0
    """In a row, with no steady run between them."""
    wait_s: float = 0.0

    @property
    def keeps_failing(self) -> bool:
        return self.failures >= FAILING_AFTER


def after(last: Restart, served_s: float) -> Restart:
    """At once the first time, and then after 1, 2, 4 and more seconds. It never gives up."""
    if not last.failures or served_s >= STEADY_S:
        return Restart(1, 0.0)
    return Restart(last.failures + 1, min(2 * last.wait_s or 1.0, LONGEST_WAIT_S))
