"""A peer as the measures see it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

Job = Callable[[list[str]], np.ndarray]


class Peer(NamedTuple):
    """`job` gives float32 rows in order. `ask` takes one text, from any number of threads."""

    job: Job
    ask: Callable[[str], np.ndarray] | None = None


Started = AbstractContextManager[Peer]


class Entry(NamedTuple):
    """`start` gives a peer that is loaded and warm, and leaves no process behind."""

    name: str
    is_best: bool
    setup: str
    start: Callable[[], Started]
