"""Compares what came back with what should have."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.predictors import known_answers

WRONG = ("lost", "duplicated", "misplaced", "hung")
PATIENCE_S = 240
"""Work that makes no progress for this long has hung."""


class Refused(Exception):
    """The caller was told to try again, as it may be while Redis, a model or a gateway is away."""


def judge(rows: Any, outputs: Any) -> Counter[str]:
    """What is wrong with these outputs of the `Known` model, in rows."""
    return compare(_hashable(known_answers(rows)), _hashable(outputs))


def compare(expected: Sequence[Any], got: Sequence[Any]) -> Counter[str]:
    """No two of the `expected` items may be equal."""
    return Counter(
        lost=len(set(expected) - set(got)),
        duplicated=len(got) - len(set(got)),
        misplaced=sum(a != b for a, b in zip(expected, got, strict=False)),
    )


def _hashable(vectors: Any) -> list[bytes]:
    return [row.tobytes() for row in np.asarray(vectors, np.float64)]
