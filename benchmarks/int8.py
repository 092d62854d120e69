"""A job at int8, against our other precisions and the runtimes that people quantise with."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from sentence_transformers import SentenceTransformer

from benchmarks.bench import Bench, Lines, lowest_cosine, race, ratio, serving, spread
from benchmarks.peers import over_pipe
from benchmarks.peers.recipe import Recipe

_TUNING_ROWS = 128


def int8(bench: Bench) -> Lines:
    encoder = SentenceTransformer(bench.source)
    if encoder.device.type != "cpu":
        return
    texts, sample = bench.texts[: bench.rows], bench.texts[-_TUNING_ROWS:]
    jobs: dict[str, Callable[[list[str]], Any]] = {}
    with ExitStack() as stack:
        for precision in ("int8", "auto"):
            service = stack.enter_context(serving(bench.embedding(f'precision = "{precision}"')))
            service.client.infer(texts)
            choice = service.served().choice
            assert choice
            name = f"Batchwell `{precision}`: {choice.runtime} at {choice.precision}"
            jobs[name] = service.client.infer
        if bench.peers:
            source = Path(bench.source).absolute() if Path(bench.source).exists() else bench.source
            recipe = Recipe(str(source), "cpu")
            call = stack.enter_context(over_pipe.calling("compiled", bench.peers, recipe))
            jobs |= {name: partial(call, name) for name in call(None, sample)}
        reference = encoder.encode(texts)
        cosines = {name: lowest_cosine(job(texts), reference) for name, job in jobs.items()}
        seconds = race({name: partial(job, texts) for name, job in jobs.items()}, bench.rounds)
    rates = {name: spread([len(texts) / each for each in seconds[name]]) for name in jobs}
    lines = [(name, rates[name], f"{cosines[name]:.5f}") for name in jobs]
    bench.appendix.append([("System", "Job, rows/s", "Lowest cosine"), *lines])
    ours, auto, *peers = jobs
    yield "A job at `int8`, against `auto`", ratio(seconds[auto], seconds[ours]), "", ""
    for least, target in ((0.999, ">= 1.5x"), (0, ">= 1x")):
        if fit := [name for name in peers if cosines[name] >= least]:
            best = min(fit, key=lambda name: sum(seconds[name]))
            what = f"The same, against the fastest peer with a cosine of {least} or more"
            yield what, ratio(seconds[best], seconds[ours]), target, best
