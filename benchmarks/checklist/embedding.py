"""Tokens a second of `embed`, against sentence-transformers and the device's matrix multiply."""

import json
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers
from sentence_transformers import SentenceTransformer

from batchwell.system.threads import Periodic
from benchmarks import ceiling, checks, inputs
from benchmarks.bench import Bench, Lines, Service, race, rates, ratio, serving
from benchmarks.checklist.host import DEVICE, HAS_GPU
from benchmarks.checklist.worker import command
from benchmarks.verdicts import Verdict, agreement, attempt

_ROUNDS = 3
_LIMIT = 512
# The tokens in a job, and in the batches that `encode` is tried with.
_JOB_TOKENS = 1_000_000 if HAS_GPU else 8000
_BATCH_TOKENS = (8192, 32768) if HAS_GPU else (1024,)
_SHORT_ROW = 27


def runtimes(folder: Path) -> Lines:
    texts, source = inputs.texts(None), inputs.encoder(folder)
    return checks.checks(Bench(texts, source, folder, 1, len(texts), None, None, None))


def small(folder: Path) -> Lines:
    source = inputs.random_model(folder / "small", "bert", limit=_LIMIT, **inputs.MINILM)
    with serving(f'kind = "embed"\nsource = "{source}"') as service:
        texts = _short(_JOB_TOKENS)
        yield attempt("MiniLM's shapes, short texts", partial(_job, service, source, texts))
        yield attempt("`batchwell profile`", partial(_profile, service, folder / "profile.json"))


def base(folder: Path) -> Lines:
    source = inputs.random_model(folder / "base", "bert", limit=_LIMIT)
    tokens = _JOB_TOKENS if HAS_GPU else _JOB_TOKENS // 8
    words = " ".join(inputs.texts(None)).split()
    long = [" ".join(random.choices(words, k=_LIMIT - 2)) for _ in range(tokens // _LIMIT)]
    with serving(f'kind = "embed"\nsource = "{source}"') as service:
        for name, texts in {"short texts": _short(tokens), f"{_LIMIT} tokens": long}.items():
            yield attempt(f"BERT-base's shapes, {name}", partial(_job, service, source, texts))


@torch.inference_mode()
def cudnn(folder: Path) -> Lines:
    """The stock pass over padded batches, each of a shape that the process has not seen."""
    config = transformers.BertConfig(**inputs.MINILM)
    model = transformers.BertModel(config).to(DEVICE, torch.bfloat16).eval()

    def milliseconds(rows: int, length: int) -> float:
        ids = torch.randint(1000, (rows, length), device=DEVICE)
        mask = torch.ones_like(ids).tril(length - rows)
        started = time.perf_counter()
        model(input_ids=ids, attention_mask=mask)[0].sum().item()
        return (time.perf_counter() - started) * 1e3

    shapes, found = [(8 + n % 5, 20 + 3 * n) for n in range(12)], {}
    for shape in shapes:  # So that neither side pays for the first use of a multiply's kernel.
        torch.backends.cuda.enable_cudnn_sdp(False)
        milliseconds(*shape)
    for name, is_on in {"off": False, "new": True, "seen": True}.items():
        torch.backends.cuda.enable_cudnn_sdp(is_on)
        found[name] = statistics.median(milliseconds(*shape) for shape in shapes)
    detail = "ms a batch: off {off:.1f}; on {new:.1f}, and {seen:.1f} the second time"
    figure = f"{found['new'] / found['off']:.2f}x"
    yield "A new shape's time with cuDNN's attention", figure, "", detail.format(**found)


def _short(tokens: int) -> list[str]:
    return random.Random(0).choices(inputs.texts(None), k=tokens // _SHORT_ROW)


def _job(service: Service, source: str, texts: list[str]) -> Verdict:
    peer = SentenceTransformer(source, device=DEVICE)
    tokens = sum(map(len, peer.tokenizer(texts)["input_ids"]))
    reference = peer.encode(texts[:200])
    if HAS_GPU:
        peer.half()
    encode, setup = _tuned(peer, texts[: max(len(texts) // 8, 1)], tokens / len(texts))
    busy: list[int] = []

    def ours() -> None:
        with _sampling_load(busy):
            service.client.infer(texts)

    cosine = agreement(service.client.infer(texts)[: len(reference)], reference)
    seconds = race({"Batchwell": ours, "`encode`": partial(encode, texts)}, _ROUNDS)
    choice = service.served().choice
    assert choice
    most = ceiling.operations_per_s(DEVICE, choice.precision)
    share = ceiling.operations(source, texts, _LIMIT) / statistics.median(seconds["Batchwell"])
    details = [
        f"{rates(tokens, seconds, 'tokens/s')} ({setup})",
        f"{share / most:.0%} of the multiply's {most / 1e12:.3g} TFLOP/s",
        *([f"card {statistics.mean(busy):.0f}% busy"] if busy else []),
        f"{choice.runtime} at {choice.precision}, {choice.batch_tokens:,} tokens; cosine {cosine}",
    ]
    return ratio(seconds["`encode`"], seconds["Batchwell"]), "; ".join(details)


def _tuned(peer: Any, sample: list[str], row_tokens: float) -> tuple[Callable[..., Any], str]:
    """`encode` at its best batch size, with or without cuDNN's attention, once that is warm."""

    def encode(size: int, has_cudnn: bool, texts: list[str]) -> None:
        torch.backends.cuda.enable_cudnn_sdp(has_cudnn)
        peer.encode(texts, batch_size=size)

    sizes = [round(tokens / row_tokens) for tokens in _BATCH_TOKENS]
    ways = {
        f"batches of {size}{', cuDNN' * has_cudnn}": partial(encode, size, has_cudnn)
        for size, has_cudnn in product(sizes, {False, HAS_GPU})
    }
    seconds = race({name: partial(way, sample) for name, way in ways.items()}, 2)
    best = min(seconds, key=lambda name: min(seconds[name]))
    return ways[best], best


@contextmanager
def _sampling_load(percents: list[int]) -> Iterator[None]:
    """The share of the time in which the card runs a kernel, whichever process launched it."""
    sampler = Periodic(
        "read the card's load", lambda: percents.append(torch.cuda.utilization()), 0.1
    )
    if HAS_GPU:
        sampler.start()
    try:
        yield
    finally:
        sampler.stop()


def _profile(service: Service, path: Path) -> Verdict:
    command(service, "profile", "--output", str(path), "--max-size", "1024" if HAS_GPU else "4")
    return "ok", json.dumps(json.loads(path.read_text())["ms_by_rows"])
