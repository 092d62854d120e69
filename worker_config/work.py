"""What a task hands to the worker's models."""

from collections.abc import Sequence
from typing import NamedTuple

from batchwell.runtime.scheduler import Lane
from batchwell.wire import Buffer


class Work(NamedTuple):
    """A request or a chunk. The worker passes its rows on without decoding them."""

    lane: Lane
    rows: int
    first_row: int
    params: bytes
    body: Sequence[Buffer]


class Abandoned(Exception):
    """This worker will not run the work. Another may."""
