"""A check that fails becomes a line of the table, so that the checks after it still run."""

import traceback
from collections.abc import Callable
from typing import Any

from benchmarks.bench import lowest_cosine

Verdict = tuple[str, str]
"""A figure and its detail."""

FAILED = "FAILED"
_LOWEST_COSINE = 0.999
COSINE = f">= {_LOWEST_COSINE}"


def attempt(what: str, check: Callable[[], Verdict], target: str = "") -> tuple[str, str, str, str]:
    try:
        figure, detail = check()
    except Exception as error:
        traceback.print_exc()
        figure, detail = FAILED, f"{type(error).__name__}: {error}".partition("\n")[0][:200]
    return what, figure, target, detail


def agreement(vectors: Any, reference: Any) -> str:
    cosine = lowest_cosine(vectors, reference)
    assert cosine >= _LOWEST_COSINE, f"a row's cosine is {cosine:.6f}"
    return f"{cosine:.6f}"
