"""What the runtime has given a row in flight, for a kind that schedules its own rows further."""

from contextvars import ContextVar
from typing import NamedTuple


class Allotment(NamedTuple):
    is_live: bool = True
    """Whether a caller waits for the row. If not, it is a job's."""
    threads: int = 0
    """The cores that this process should use just now. 0 leaves it to torch."""


_ALONE = Allotment()
current: ContextVar[Allotment] = ContextVar("allotment", default=_ALONE)
