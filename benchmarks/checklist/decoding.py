"""New tokens a second of `generate` and `chat`, against transformers' `generate` on one batch."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import inputs
from benchmarks.bench import Lines, race, rates, ratio, serving
from benchmarks.checklist.host import DEVICE, HAS_GPU
from benchmarks.verdicts import Verdict, attempt

# SmolLM2-135M's.
_SHAPES = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
_SHAPES |= {"num_attention_heads": 9, "num_key_value_heads": 3}
_ROWS, _NEW_TOKENS = (400, 32) if HAS_GPU else (4, 4)
_ROUNDS = 2
_PRECISION, _DTYPE = ("bf16", torch.bfloat16) if HAS_GPU else ("fp32", torch.float32)
_WAYS = {"greedy": {}, "sampled": {"temperature": 0.8, "top_p": 0.9}}
_JOBS = 2 * len(_WAYS) * (1 + _ROUNDS)


def generate(folder: Path) -> Lines:
    return _speeds(folder, "generate", {"min_new_tokens": _NEW_TOKENS})


def chat(folder: Path) -> Lines:
    return _speeds(folder, "chat", {"details": True})


def _speeds(folder: Path, kind: str, params: dict[str, Any]) -> Lines:
    source, supply = inputs.random_chat_model(folder / "llama", **_SHAPES), inputs.texts(None)
    # Each job has new prompts, so that none is cached. They are cut, to spare the peer's padding.
    jobs = ([text[:60] for text in supply[at::_JOBS][:_ROWS]] for at in range(_JOBS))
    with serving(f'kind = "{kind}"\nsource = "{source}"\nprecision = "{_PRECISION}"') as service:

        def ours(sampling: dict[str, float]) -> None:
            asked = params | sampling | {"max_new_tokens": _NEW_TOKENS}
            found = service.client.submit(next(jobs), params=asked).get(60)
            if kind == "chat":  # A row may end early, though it seldom does among so many tokens.
                made = sum(row["completion_tokens"] for row in found)
                assert made >= 0.98 * _ROWS * _NEW_TOKENS, f"it made only {made} tokens"

        def compare(sampling: dict[str, float]) -> Verdict:
            runners: dict[str, Callable[[], object]] = {
                "Batchwell": partial(ours, sampling),
                "transformers": lambda: _theirs(source, next(jobs), sampling),
            }
            seconds = {name: each[1:] for name, each in race(runners, 1 + _ROUNDS).items()}
            figure = ratio(seconds["transformers"], seconds["Batchwell"])
            return figure, f"{rates(_ROWS * _NEW_TOKENS, seconds, 'new tokens/s')}; {_PRECISION}"

        for name, sampling in _WAYS.items():
            yield attempt(f"SmolLM2-135M's shapes, {name}", partial(compare, sampling))


@cache
def _peer(source: str) -> tuple[Any, Any]:
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would build a plan for each step's length.
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=_DTYPE)
    return model.to(DEVICE), transformers.AutoTokenizer.from_pretrained(source, padding_side="left")


def _theirs(source: str, rows: list[str], sampling: dict[str, float]) -> None:
    model, tokenizer = _peer(source)
    prompts = tokenizer(rows, padding=True, return_tensors="pt").to(DEVICE)
    options = sampling | {"do_sample": True, "top_k": 0} if sampling else {}
    made = model.generate(
        **prompts, min_new_tokens=_NEW_TOKENS, max_new_tokens=_NEW_TOKENS, pad_token_id=0, **options
    )
    tokenizer.batch_decode(made[:, -_NEW_TOKENS:])
