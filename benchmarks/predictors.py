"""Models that cost nothing, for measuring the service around them."""

import asyncio
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchwell import Predictor
from benchmarks.cheap import cheap_vectors


class Corners(Predictor):
    def predict(self, batch: Any, **params: Any) -> Any:
        return batch[:, -1, -1, -1]


class Echo(Predictor):
    def predict(self, batch: Any, **params: Any) -> Any:
        return batch


class Known(Predictor):
    """Each row is an integer, and its output tells which. A negative one is an error."""

    def predict(self, batch: Any, row_s: float = 0.0, **params: Any) -> Any:
        time.sleep(row_s * len(batch))
        if min(batch) < 0:
            raise ValueError("a negative row")
        return known_answers(batch)

    def stream(self, batch: Any, **params: Any) -> Any:
        for piece in known_pieces(batch):
            time.sleep(0.01)
            yield piece


class KnownTexts(Predictor):
    """As `Known`, for the text of an integer."""

    def predict(self, batch: Any, **params: Any) -> Any:
        return Known().predict(list(map(int, batch)), row_s=0.002)[:, :2]


def known_answers(rows: Any) -> Any:
    """Wide enough that a request's outputs travel inline or by reference, depending on its size."""
    return np.asarray(rows)[:, None] * np.arange(1, 257)


def known_pieces(rows: Any) -> Iterator[tuple[int, str]]:
    return ((place, f"{row}/{step}") for step in range(8) for place, row in enumerate(rows))


class Cheap(Predictor):
    def predict(self, batch: Any, **params: Any) -> Any:
        return cheap_vectors(batch)


class Vectors(Predictor):
    """Text in and 384 floats out. The first is the text's length, by which a caller checks."""

    def __init__(self, row_s: float = 0.0) -> None:
        self._row_s = row_s

    def predict(self, batch: Any, **params: Any) -> Any:
        vectors = np.zeros((len(batch), 384), np.float32)
        vectors[:, 0] = list(map(len, batch))
        if self._row_s:
            time.sleep(self._row_s * len(batch))
        return vectors


class Sleeps(Predictor):
    """Each row is the seconds that it takes."""

    async def predict_row(self, row: Any, **params: Any) -> Any:
        await asyncio.sleep(row)
        return row


class Waits(Predictor):
    """Its service time is known."""

    example = 1

    def __init__(self, call_s: float, row_s: float = 0.0) -> None:
        self._call_s, self._row_s = call_s, row_s

    def predict(self, batch: Any, **params: Any) -> Any:
        time.sleep(self._call_s + self._row_s * len(batch))
        return batch
