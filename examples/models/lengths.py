"""The smallest model of your own: the length of each text."""

from typing import Any

from batchwell import Predictor


class Lengths(Predictor):
    example = "one valid row"

    def __init__(self, scale: float = 1.0) -> None:
        self.scale = scale

    def predict(self, batch: list[str], **params: Any) -> list[float]:
        return [len(text) * self.scale for text in batch]
