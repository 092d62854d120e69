"""python -m benchmarks.encoders TEXTS.jsonl [MODEL ...]: a job against sentence-transformers' best.

Batchwell has its defaults. The library runs in process, at its fastest precision and batch size.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from sentence_transformers import SentenceTransformer

from batchwell import ModelLoadError
from batchwell.weights import sources
from benchmarks import bench, inputs

# Each model's source, and rows that take it several seconds on two cores.
MODELS = {
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", 256),
    "modernbert": ("ibm-granite/granite-embedding-english-r2", 192),
    "qwen3": ("Qwen/Qwen3-Embedding-0.6B", 64),
}
_QWEN3: dict[str, Any] = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
_QWEN3 |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
_BATCH_SIZES = (2, 4, 8, 16, 32, 64, 128, 256)


def _source(name: str, folder: Path) -> str:
    """Where the decoder cannot be fetched, its shapes with random weights and a like tokenizer."""
    source, _ = MODELS[name]
    try:
        sources.fetch(source, folder)
    except ModelLoadError:
        if name != "qwen3":
            raise
        tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
        tokenizer.pad_token = tokenizer.eos_token
        tokenizer.save_pretrained(folder)
        torch.manual_seed(0)
        config = transformers.Qwen3Config(
            vocab_size=len(tokenizer), tie_word_embeddings=True, **_QWEN3
        )
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder)
        return str(folder)
    return source


def _tuned(models: dict[str, Any], rows: list[str]) -> tuple[str, int]:
    """The fastest precision on a few rows, and then its fastest batch size on all of them."""
    sample = sorted(rows, key=len)[len(rows) // 2 :][: len(rows) // 8]
    for model in models.values():
        model.encode(rows[:1])
    name = min(models, key=lambda name: bench.timed(partial(models[name].encode, sample)))
    seconds: dict[int, float] = {}
    for size in _BATCH_SIZES:
        seconds[size] = bench.timed(partial(models[name].encode, rows, batch_size=size))
        if seconds[size] > 1.1 * min(seconds.values()):  # Padding only grows from here.
            break
    return name, min(seconds, key=seconds.__getitem__)


def measure(name: str, texts: list[str], rounds: int, scale: int) -> bench.Lines:
    rows, found = texts[: MODELS[name][1] * scale], {}
    with tempfile.TemporaryDirectory(prefix="batchwell-") as folder:
        source = _source(name, Path(folder))
        dtypes = ["float32", "bfloat16", *["float16"] * torch.cuda.is_available()]
        models = {
            each: SentenceTransformer(source, model_kwargs={"dtype": each}) for each in dtypes
        }
        dtype, size = _tuned(models, rows)
        with bench.serving(f'kind = "embed"\nsource = "{source}"') as service:
            ways: dict[str, Callable[[Any], Any]] = {
                "Batchwell": service.client.infer,
                "library": partial(models[dtype].encode, batch_size=size),
            }
            service.client.infer(rows[:8])

            def run(way: str) -> None:
                found[way] = ways[way](rows)

            seconds = bench.race({way: partial(run, way) for way in ways}, rounds)
            choice = service.served().choice
    assert choice
    exact = models["float32"].encode(rows[::4], batch_size=size)
    ours, theirs = (bench.lowest_cosine(found[way][::4], exact) for way in ways)
    shown = f"{name}{'' if source == MODELS[name][0] else ', random weights'}"
    yield f"{shown}: lowest cosine", f"{ours:.5f}", ">= 0.999", f"the library {theirs:.5f}"
    detail = (
        f"{bench.rates(len(rows), seconds, 'rows/s')}; {choice.runtime} at {choice.precision} in "
        f"{choice.batch_tokens} tokens, against {dtype} in batches of {size}; {len(rows)} rows"
    )
    speed = bench.ratio(seconds["library"], seconds["Batchwell"])
    yield f"{shown}: speed", speed, ">= 1.2x", detail


def main() -> None:
    parser = bench.parser("benchmarks.encoders", MODELS)
    parser.add_argument("--scale", type=int, default=1, help="take so many times the rows")
    given = parser.parse_args()
    texts = inputs.texts(given.texts)
    bench.print_table(
        line
        for name in given.measures or MODELS
        for line in measure(name, texts, given.rounds, given.scale)
    )


if __name__ == "__main__":
    main()
