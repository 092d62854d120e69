"""Models that cost nothing, for measuring the service around them."""

from typing import Any

from batchwell import Predictor


class Corners(Predictor):
    def predict(self, batch: Any, **params: Any) -> Any:
        return batch[:, -1, -1, -1]


class Echo(Predictor):
    def predict(self, batch: Any, **params: Any) -> Any:
        return batch
