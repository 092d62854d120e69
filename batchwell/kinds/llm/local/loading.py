"""Chooses a chat model's precision and dense layers, and the sizes of its steps and KV cache."""

import gc
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from batchwell.config.settings import ModelSettings
from batchwell.data.choice import Choice
from batchwell.kinds.accel import linears, rotary
from batchwell.kinds.autotune import precision
from batchwell.kinds.autotune.tuning import STOCK, Trial, Tuner
from batchwell.kinds.hf import pretrained
from batchwell.kinds.llm.local.batching import Sizes

# The share of a machine's memory, or of a card's free memory, that a KV cache may take.
# On a CPU the share grows with `max_batch_rows` above its default, up to the second figure.
_OF_HOST, _MOST_OF_HOST, _OF_CARD = 0.1, 0.5, 0.7


def wanted_precision(folder: Path, settings: ModelSettings, device: torch.device) -> str:
    """What `auto` means here. A language model seldom passes the tuner's check at 16 bits.

    So a CPU does not spend its start on that check, and a card does not give up half its memory
    for a model that was published at bf16.
    """
    if settings.precision not in (None, "auto"):
        return str(settings.precision)
    if device.type != "cuda":
        return "fp32"
    is_bf16 = pretrained.config(folder, settings).dtype == torch.bfloat16
    return "bf16" if is_bf16 and "bf16" in precision.fast_precisions(device) else "auto"


def tuned(
    exact: Any, tokenizer: pretrained.Tokenizer, asked: str, device: torch.device
) -> tuple[Choice, Any]:
    """The model on its device, with the fewest bits that are asked for or that pass the check."""

    def prepacked(name: str) -> Any:
        linears.for_onednn(model := precision.copy_at(exact, name, device))
        return model

    def runtimes(name: str) -> dict[str, Any]:
        stock = {STOCK: partial(precision.copy_at, exact, name, device)}
        has_onednn = device.type == "cpu" and torch.backends.mkldnn.is_available()
        return {"onednn": partial(prepacked, name)} | stock if has_onednn else stock

    (short,) = tokenizer.encode([" ".join(pretrained.PROBES[:-1])])
    trial = Trial(
        runtimes,
        partial(_probe, short.cut(pretrained.positions(exact))),
        precision.VECTORS,
        on_host=lambda: exact,
        long_probe=partial(_probe, pretrained.long_probe(exact, tokenizer)),
    )
    return Tuner(trial, exact, device).choose(asked)


@torch.inference_mode()
def _probe(tokens: list[int], model: Any) -> Tensor:
    """The probabilities of the next token, at each of the last few positions."""
    ids = torch.tensor([tokens], device=model.device)
    logits = model(input_ids=ids, use_cache=False, logits_to_keep=8).logits
    return logits[0, -8:].float().softmax(1).cpu()


def sizes(model: Any, settings: ModelSettings) -> Sizes:
    gc.collect()  # The fp32 weights, and any precision that was passed over.
    if model.device.type == "cuda":
        torch.cuda.empty_cache()
        memory = _OF_CARD * torch.cuda.mem_get_info(model.device)[0]
        rows, step_tokens, row_tokens, page = 256, 2048, 2048, 16
    else:
        rows, step_tokens, row_tokens, page = 64, 512, 384, 8
        share = _OF_HOST * max(1, (settings.max_batch_rows or rows) / rows)
        memory = min(share, _MOST_OF_HOST) * _host_memory()
    rows, context = settings.max_batch_rows or rows, _context(model)
    return Sizes(
        rows=rows,
        step_tokens=settings.max_batch_tokens or max(step_tokens, 2 * rows),
        page=page,
        context=context,
        cache_tokens=max(rows * row_tokens, context + page),
        cache_bytes=int(memory),
    )


def _host_memory() -> int:
    """The machine's, or its container's limit."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # With no limit, the file is missing or says "max".
        return min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory


def _context(model: Any) -> int:
    config = model.config.get_text_config()  # A model that also sees images nests it.
    stated = getattr(config, "max_position_embeddings", None)
    return rotary.steady_length(config) or pretrained.positions(model, stated)
