"""A job at int8, against our other precisions and the runtimes that people quantise with."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from sentence_transformers import SentenceTransformer

from benchmarks.bench import Bench, Lines, lowest_cosine, race, ratio, serving, spread
from benchmarks.peers import over_pipe
from benchmarks.peers.recipe import CALLERS, Recipe
from benchmarks.rivals import crowd

_TUNING_ROWS = 128


def int8(bench: Bench) -> Lines:
    encoder = SentenceTransformer(bench.source)
    if encoder.device.type != "cpu":
        return
    texts, sample = bench.texts[: bench.rows], bench.texts[-_TUNING_ROWS:]
    jobs: dict[str, Callable[[list[str]], Any]] = {}
    services: dict[str, Callable[[list[str]], Any]] = {}
    with ExitStack() as stack:
        for precision in ("int8", "auto"):
            service = stack.enter_context(serving(bench.embedding(f'precision = "{precision}"')))
            service.client.infer(texts)
            choice = service.served().choice
            assert choice
            name = f"Batchwell `{precision}`: {choice.runtime} at {choice.precision}"
            jobs[name] = services[name] = service.client.infer
        if bench.peers:
            source = Path(bench.source).absolute() if Path(bench.source).exists() else bench.source
            recipe = Recipe(str(source), "cpu")
            call = stack.enter_context(over_pipe.calling("compiled", bench.peers, recipe))
            jobs |= {name: partial(call, name) for name in call(None, sample)}
        reference = encoder.encode(texts)
        cosines = {name: lowest_cosine(job(texts), reference) for name, job in jobs.items()}
        seconds = race({name: partial(job, texts) for name, job in jobs.items()}, bench.rounds)
        live = {name: _live(job, texts, reference, bench.rounds) for name, job in services.items()}
    rates = {name: spread([len(texts) / each for each in seconds[name]]) for name in jobs}
    lines = [
        (name, rates[name], f"{cosines[name]:.5f}", *live.get(name, ("", ""))) for name in jobs
    ]
    heads = ("Job, rows/s", "Lowest cosine", f"{CALLERS} callers, requests/s", "One caller, ms")
    bench.appendix.append([("System", *heads), *lines])
    ours, auto, *peers = jobs
    yield "A job at `int8`, against `auto`", ratio(seconds[auto], seconds[ours]), "", ""
    for least, target in ((0.999, ">= 1.5x"), (0, ">= 1x")):
        if fit := [name for name in peers if cosines[name] >= least]:
            best = min(fit, key=lambda name: sum(seconds[name]))
            what = f"The same, against the fastest peer with a cosine of {least} or more"
            yield what, ratio(seconds[best], seconds[ours]), target, best


def _live(
    infer: Callable[[list[str]], Any], texts: list[str], reference: Any, rounds: int
) -> tuple[str, str]:
    def ask(text: str) -> Any:
        return infer([text])[0]

    many = [crowd(ask, texts, reference).per_s for _ in range(rounds)]
    alone = [crowd(ask, texts[:80], reference, callers=1).seconds for _ in range(rounds)]
    return spread(many), spread([1e3 * median(each) for each in alone])
