"""The rows a second that a device would reach if a model were nothing but matrix multiplies."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch
import transformers

from batchwell.kinds.accel import linears
from batchwell.kinds.autotune.precision import DTYPES

_SECONDS = 0.3


def operations(source: str, texts: list[str], most_tokens: int = 256) -> float:
    """Those of the dense layers and of attention, on the real tokens of all the texts."""
    config = transformers.AutoConfig.from_pretrained(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    lengths = map(len, tokenizer(texts, truncation=True, max_length=most_tokens)["input_ids"])
    width = config.hidden_size
    weights = 4 * width**2 + 2 * width * config.intermediate_size
    return config.num_hidden_layers * sum(2 * n * (weights + 2 * n * width) for n in lengths)


def operations_per_s(device: str, precision: str) -> float:
    """The best of torch's and oneDNN's multiplies, on all cores together and on each by itself."""
    cores, found = torch.get_num_threads(), []
    size = 768 if device == "cpu" else 8192
    square = torch.randn(size, size).to(device, DTYPES[precision])
    for linear in (linears.Dense, linears.onednn) if device == "cpu" else (linears.Dense,):
        for calls in {1, cores} if device == "cpu" else {1}:
            with suppress(RuntimeError, AttributeError), ThreadPoolExecutor(calls) as pool:
                layer = linear(square, square[0])
                rates = [pool.submit(_rate, layer, square, cores // calls) for _ in range(calls)]
                found.append(sum(rate.result() for rate in rates))
    torch.set_num_threads(cores)
    return max(found)


def _rate(layer: linears.Layer, square: torch.Tensor, threads: int) -> float:
    torch.get_num_threads()  # A thread's first call takes the process's number.
    torch.set_num_threads(threads)
    layer(square)[0, 0].item()
    started, done = time.perf_counter(), 0
    while time.perf_counter() - started < _SECONDS:
        for _ in range(4):
            product = layer(square)
        product[0, 0].item()  # Waits for a GPU.
        done += 4
    return done * 2 * len(square) ** 3 / (time.perf_counter() - started)
