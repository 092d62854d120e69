"""Serves one of the shapes: `options = { name = "rm1" }`."""

from typing import Any

import torch

from batchwell import Predictor
from batchwell.errors import ModelLoadError, suggest
from benchmarks.recommenders import features
from benchmarks.recommenders.network import Network
from benchmarks.recommenders.shapes import SHAPES, rows


class Recommender(Predictor):
    precision = "fp32"

    def __init__(self, name: str, seed: int = 0) -> None:
        if name not in SHAPES:
            raise ModelLoadError(f"Unknown recommender {name!r}. {suggest(name, SHAPES)}")
        self._shape, self._seed = SHAPES[name], seed
        self.example = {column: values[0] for column, values in rows(name, 1, seed).items()}

    def load(self, device: str) -> None:
        self._device = device
        self.network = Network(self._shape, self._seed).to(device)

    def predict(self, batch: Any, **params: Any) -> Any:
        arrays = features.of(batch, self._shape)
        with torch.inference_mode():
            inputs = (torch.from_numpy(array).to(self._device) for array in arrays)
            return self.network(*inputs).numpy(force=True)
