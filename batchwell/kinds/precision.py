"""Chooses a precision: 16 bits where the hardware is fast at them and the outputs still agree."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from batchwell.settings import ModelSettings

_Agree = Callable[[Tensor, Tensor], bool]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Stricter than the 0.999 that is promised, as a few probes stand for every possible row.
MIN_COSINE = 0.9995


def fast_precisions(device: torch.device) -> list[str]:
    """bf16 comes first: it has fp32's range, so rows unlike the probes cannot overflow it."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return ["bf16", "fp16"] if major >= 8 else ["fp16"] if major == 7 else []
    # Without these instructions a processor emulates 16 bits, more slowly than it runs 32.
    has = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    needs = {"bf16": ("avx512_bf16", "amx_bf16"), "fp16": ("avx512_fp16", "amx_fp16")}
    return [name for name, flags in needs.items() if any(has.get(flag) for flag in flags)]


def agree(vectors: Tensor, reference: Tensor, min_cosine: float = MIN_COSINE) -> bool:
    # A NaN fails the comparison, as it should.
    return bool((torch.cosine_similarity(vectors, reference) >= min_cosine).all())


def settle(
    settings: ModelSettings,
    models: list[Any],
    device: torch.device,
    probe: Callable[[Any], Tensor],
    agree: _Agree = agree,
) -> tuple[str, list[Any]]:
    """The precision that the settings ask for or leave open, and the fp32 `models` at it."""
    name: str = settings.precision or "auto"
    if name == "auto":

        def probe_at(name: str) -> Tensor:
            return torch.cat([probe(copy.deepcopy(model).to(DTYPES[name])) for model in models])

        name = choose(fast_precisions(device), probe_at, agree)
    return name, [model.to(DTYPES[name]) for model in models]


def choose(candidates: Iterable[str], probe: Callable[[str], Tensor], agree: _Agree = agree) -> str:
    """The first candidate at which `probe` gives the vectors that it gives at fp32."""
    reference = None
    for name in candidates:
        reference = probe("fp32") if reference is None else reference
        try:
            vectors = probe(name)
        except RuntimeError:
            continue  # The model uses an operator that this device lacks at this precision.
        if agree(vectors, reference):
            return name
    return "fp32"
