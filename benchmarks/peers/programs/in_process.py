"""sentence-transformers with no server around it."""

import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from benchmarks.peers import pieces
from benchmarks.peers.programs import encoder, pipe
from benchmarks.peers.recipe import Recipe


class Encoders(ProcessPoolExecutor):
    """The library's own pool cannot hand an ONNX session to a process.

    A recipe for one process runs in this one, and starts no other.
    """

    def __init__(self, processes: int) -> None:
        super().__init__(processes, multiprocessing.get_context("spawn"))

    def load(self, recipe: Recipe) -> None:
        if recipe.processes == 1:
            _load(recipe)
            return
        loaded: set[int] = set()
        while len(loaded) < recipe.processes:
            loaded.update(self.map(_load, [recipe] * recipe.processes))

    def each(self, recipe: Recipe, parts: list[list[str]]) -> Iterator[np.ndarray]:
        encode = partial(encoder.encode, recipe)
        return map(encode, parts) if recipe.processes == 1 else self.map(encode, parts)

    def job(self, recipe: Recipe, texts: list[str]) -> np.ndarray:
        if recipe.processes == 1:
            return encoder.encode(recipe, texts)
        return pieces.as_tasks(partial(self.each, recipe), texts, recipe)


def _load(recipe: Recipe) -> int:
    encoder.encode(recipe, ["load"])
    return os.getpid()


def main() -> None:
    recipe = Recipe.inherited()
    with Encoders(recipe.processes) as encoders:
        encoders.load(recipe)
        pipe.answer(partial(encoders.job, recipe))


if __name__ == "__main__":
    main()
