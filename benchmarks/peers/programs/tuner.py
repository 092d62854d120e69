"""The fastest recipe on this machine, found one setting at a time."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.peers import pieces
from benchmarks.peers.programs import encoder, export, pipe
from benchmarks.peers.programs.in_process import Encoders
from benchmarks.peers.recipe import Recipe, cores

_CPU_BATCHES, _GPU_BATCHES = (1, 2, 4, 8, 16, 32), (16, 32, 64, 128, 256, 512)
_LOWEST_COSINE = 0.999
_FINALISTS, _FINAL_ROUNDS = 3, 2


def tune(precision: str, sample: list[str], folder: str) -> tuple[Recipe, list[Recipe]]:
    """The best recipe, and for Infinity to try, the torch one and the best ONNX one."""
    plain = Recipe.inherited()
    sizes = _CPU_BATCHES if plain.is_on_cpu else _GPU_BATCHES
    base = replace(plain, is_best=True, precision=precision, job_batch=sizes[3])
    in_torch, *in_onnx = export.backends(base, Path(folder))
    reference = encoder.encode(plain, sample)
    in_onnx = [recipe for recipe in in_onnx if _agree(encoder.encode(recipe, sample), reference)]
    # On a GPU a second process tokenises while the first computes.
    most = cores() if plain.is_on_cpu else min(2, cores())
    with Encoders(most) as encoders:

        def job(recipe: Recipe) -> object:
            return encoders.job(recipe, sample)

        def groups(recipe: Recipe) -> object:
            return list(encoders.each(recipe, pieces.cut(sample, recipe.group)))

        def ranked(run: Callable[[Recipe], object], recipes: Sequence[Recipe]) -> list[Recipe]:
            for recipe in recipes:
                encoders.load(recipe)
            return _ranked(run, recipes)

        layouts = [replace(r, processes=n) for r in (in_torch, *in_onnx) for n in {1, most}]
        order = ranked(job, layouts)
        batched = [replace(order[0], job_batch=size) for size in sizes]
        best = ranked(job, batched)[0]
        grouped = ranked(groups, [r for r in batched if r.job_batch <= best.group])[0]
    engines = [in_torch, *[replace(r, processes=1) for r in order if r.onnx_file][:1]]
    engines = [export.for_infinity(engine, Path(folder, "infinity")) for engine in engines]
    return replace(best, group_batch=grouped.job_batch), engines


def _ranked(run: Callable[[Recipe], object], recipes: Sequence[Recipe]) -> list[Recipe]:
    """By their shortest time, as noise only adds. The leaders are timed again."""

    def seconds(recipe: Recipe) -> float:
        started = time.perf_counter()
        run(recipe)
        return time.perf_counter() - started

    shortest = {recipe: seconds(recipe) for recipe in recipes}
    for recipe in sorted(recipes, key=shortest.__getitem__)[:_FINALISTS] * _FINAL_ROUNDS:
        shortest[recipe] = min(shortest[recipe], seconds(recipe))
    return sorted(recipes, key=shortest.__getitem__)


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return bool(np.min((first * second).sum(1) / lengths) >= _LOWEST_COSINE)


if __name__ == "__main__":
    pipe.answer(tune)
