"""A job, cut up for a peer's processes and put together again."""

from collections.abc import Callable, Iterable

import numpy as np

from benchmarks.peers.recipe import Recipe

TUTORIAL_ROWS = 256

_TASKS_A_PROCESS = 16

Run = Callable[[list[list[str]]], Iterable[np.ndarray]]


def cut(texts: list[str], rows: int) -> list[list[str]]:
    return [texts[at : at + rows] for at in range(0, len(texts), rows)]


def as_given(run: Run, texts: list[str], rows: int = TUTORIAL_ROWS) -> np.ndarray:
    return np.concatenate(list(run(cut(texts, rows))))


def longest_first(run: Run, texts: list[str], rows: int) -> np.ndarray:
    """Like rows need little padding, and the processes end together on the cheapest pieces."""
    order = np.argsort([-len(text) for text in texts])
    return as_given(run, [texts[at] for at in order], rows)[np.argsort(order)]


def as_tasks(run: Run, texts: list[str], recipe: Recipe) -> np.ndarray:
    """Few enough tasks to hide their cost, and enough to share the long rows out."""
    rows = len(texts) // (_TASKS_A_PROCESS * recipe.processes)
    return longest_first(run, texts, max(1, rows // recipe.job_batch) * recipe.job_batch)


def from_bytes(reply: bytes, rows: int) -> np.ndarray:
    return np.frombuffer(reply, np.float32).reshape(rows, -1)
