"""The models' sizes, and random rows for them. Callers import this, so it imports no torch.

The sizes are those of DeepRecSys (Gupta et al., ISCA 2020; models/configs in its repository),
with these differences:

- Tables keep their proportions, and are scaled down to `TABLE_BYTES` a model.
- A list's length varies from half to one and a half times the fixed one there.
- A history's events share one table, and do not have one each.
- `mtwnd` has two tasks, and every model ends in one probability a task.
- `din` weighs each event with a small network, and `dien` has GRUs in place of plain RNNs.

A row has these columns:

    dense      float32 [Shape.dense]    unless the model has no dense features
    ids        int32 [any]              the first table's ids, then the second's, and so on
    lengths    int32 [tables]           how many are each table's; unless each always has one
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np

TABLE_BYTES = 128 * 2**20
ATTENTION_UNITS = 36
STATE_WIDTH = 64
CANDIDATE = 1
"""The table of the item that a history is compared with."""

# A prime, so that multiplying by it shuffles a table's ids.
_SCATTER = 2_654_435_761


@dataclass(frozen=True, kw_only=True)
class Shape:
    full_tables: tuple[int, ...]
    """Each table's rows, before scaling."""
    lookups: tuple[int, ...]
    """Each table's mean number of ids in a row, or of events if it is a history."""
    width: int = 32
    dense: int = 0
    bottom: tuple[int, ...] = ()
    """The layers that the dense features pass before they meet the embeddings."""
    top: tuple[int, ...]
    tower: tuple[int, ...] = ()
    """The layers that each task has to itself."""
    tasks: int = 1
    history: Literal["attention", "gru"] | None = None
    """How the last table's ids are read, if they are a sequence and not a bag."""
    ids_per_event: int = 1

    @cached_property
    def tables(self) -> tuple[int, ...]:
        """Each table's rows."""
        all_rows, full_rows = TABLE_BYTES // (4 * self.width), sum(self.full_tables)
        return tuple(rows * all_rows // full_rows for rows in self.full_tables)

    @property
    def is_ragged(self) -> bool:
        return max(self.lookups) > 1

    @property
    def joined_width(self) -> int:
        """Of the top layers' input."""
        last = STATE_WIDTH if self.history == "gru" else self.width
        return (self.dense, *self.bottom)[-1] + (len(self.tables) - 1) * self.width + last

    @property
    def ids_per_row(self) -> int:
        return sum(self.lookups[:-1]) + self.lookups[-1] * self.ids_per_event

    @property
    def bytes_per_row(self) -> int:
        """Of embeddings gathered, on average."""
        return self.ids_per_row * self.width * 4

    @property
    def flops_per_row(self) -> int:
        """In matrix multiplies, on average. Pooling is counted in `bytes_per_row`."""
        per_event = 0
        if self.history == "attention":
            per_event = _weights(3 * self.width, ATTENTION_UNITS, 1)
        elif self.history == "gru":
            per_event = 3 * STATE_WIDTH * (self.width + 3 * STATE_WIDTH)
        return 2 * (
            _weights(self.dense, *self.bottom)
            + _weights(self.joined_width, *self.top)
            + _weights(self.top[-1], *self.tower, 1) * self.tasks
            + per_event * self.lookups[-1]
            + (self.width * STATE_WIDTH if self.history == "gru" else 0)
        )

    @property
    def kernels(self) -> int:
        """About how many operators a forward pass runs in turn. One gathers from every table."""
        layers = len(self.bottom) + len(self.top) + self.tasks * (len(self.tower) + 1)
        # Each GRU takes a step for every event of the longest history in the micro-batch.
        steps = 2 * _bounds(self.lookups[-1])[1]
        return 5 + 2 * layers + {None: 0, "attention": 14, "gru": 30 + 7 * steps}[self.history]


def _weights(*widths: int) -> int:
    return sum(inputs * outputs for inputs, outputs in pairwise(widths))


def _bounds(mean: int) -> tuple[int, int]:
    return mean - mean // 2, mean + mean // 2


SHAPES: dict[str, Shape] = {
    "wnd": Shape(full_tables=(1_000_000,) * 27, lookups=(1,) * 27, dense=512, top=(1024, 512, 256)),
    "mtwnd": Shape(
        full_tables=(500_000,) * 41 + (5_000_000,) * 2,
        lookups=(1,) * 43,
        dense=512,
        top=(1024, 512),
        tower=(256, 128),
        tasks=2,
    ),
    "rm1": Shape(
        full_tables=(4_000_000,) * 8, lookups=(80,) * 8, dense=128, bottom=(64, 32), top=(256, 64)
    ),
    "rm2": Shape(
        full_tables=(500_000,) * 32,
        lookups=(120,) * 32,
        width=64,
        dense=256,
        bottom=(128, 64),
        top=(128, 64),
    ),
    "rm3": Shape(
        full_tables=(2_000_000,) * 10,
        lookups=(20,) * 10,
        dense=2560,
        bottom=(1024, 256, 32),
        top=(512, 256),
    ),
    # The tables of these two are the user, the candidate, the context and the history.
    "din": Shape(
        full_tables=(1_000_000, 10_000_000, 10_000_000, 250 * 100_000),
        lookups=(3, 3, 3, 250),
        top=(200, 80),
        history="attention",
        ids_per_event=3,
    ),
    "dien": Shape(
        full_tables=(500_000, 5_000_000, 5_000_000, 40 * 500_000),
        lookups=(1, 1, 1, 40),
        top=(200, 80),
        history="gru",
    ),
}


def rows(name: str, count: int, seed: int) -> dict[str, Any]:
    """Columns for a model. A tenth of each table's ids get nearly half of its lookups."""
    shape, random = SHAPES[name], np.random.default_rng(seed)
    fewest, most = np.transpose([_bounds(mean) for mean in shape.lookups])
    lengths = random.integers(fewest, most, (count, len(shape.tables)), np.int32, endpoint=True)
    lengths[:, -1] *= shape.ids_per_event
    sizes = np.repeat(np.tile(shape.tables, count), lengths.ravel())
    ranks = (random.random(len(sizes)) ** 3 * sizes).astype(np.int64)
    ids = (ranks * _SCATTER % sizes).astype(np.int32)
    columns: dict[str, Any] = {}
    if shape.dense:
        columns["dense"] = random.standard_normal((count, shape.dense), np.float32)
    if not shape.is_ragged:
        return columns | {"ids": ids.reshape(lengths.shape)}
    return columns | {"lengths": lengths, "ids": np.split(ids, lengths.sum(1).cumsum())[:-1]}
