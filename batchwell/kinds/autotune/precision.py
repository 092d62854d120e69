"""The precisions that a device is fast at, and how far from fp32 a model's outputs may be."""

import copy
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.initialization import no_init_weights

HOST = torch.device("cpu")

# At int8 only the dense layers' products have 8 bits.
DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int8": torch.float32,
}


class Tolerance(NamedTuple):
    error: Callable[[Tensor, Tensor], Tensor]
    """How far outputs are from the fp32 reference's. A NaN is beyond any limit."""
    limit: float


def _cosine_distance(found: Tensor, exact: Tensor) -> Tensor:
    is_same = (found == exact).all(1)  # Zero vectors have no cosine.
    return 1 - torch.cosine_similarity(found, exact).masked_fill(is_same, 1).min()


# Stricter than the cosine of 0.999 that is promised, as a few probes stand for every possible row.
VECTORS = Tolerance(_cosine_distance, 0.0005)
LOGITS = Tolerance(
    lambda found, exact: (found - exact).abs().max() / exact.abs().max().clamp(1), 0.02
)


def fast_precisions(device: torch.device) -> list[str]:
    """bf16 comes first: it has fp32's range, so rows unlike the probes cannot overflow it."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return ["bf16", "fp16"] if major >= 8 else ["fp16"] if major == 7 else []
    # Without these instructions a processor emulates 16 bits, more slowly than it runs 32.
    needs = {"bf16": ("avx512_bf16", "amx_bf16"), "fp16": ("avx512_fp16", "amx_fp16")}
    return [name for name, flags in needs.items() if processor_has(*flags)]


def processor_has(*instructions: str) -> bool:
    """Whether it has any of them. Older releases of torch cannot tell."""
    has = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return any(map(has.get, instructions))


def copy_at(model: Any, precision: str, device: torch.device) -> Any:
    """A copy of an fp32 model. Weights that need no conversion are shared."""
    dtype = DTYPES[precision]
    kept = set() if dtype == torch.float32 else _kept_in_fp32(model, dtype)
    converted = {}
    for name, tensor in _tensors(model):
        is_cast = tensor.dtype == torch.float32 and name not in kept
        data = tensor.detach().to(device, dtype if is_cast else tensor.dtype)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        converted[id(tensor)] = torch.nn.Parameter(data, False) if is_parameter else data
    made = copy.deepcopy(model, converted)
    made.config.dtype = dtype
    return made


def _kept_in_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    """The tensors that transformers leaves in fp32 when it loads this model at `dtype`.

    They are those that the model makes so, such as RoPE's frequencies, and those that it lists.
    """
    with no_init_weights():  # Memory that is never written costs nothing.
        empty = type(model)._from_config(copy.deepcopy(model.config), dtype=dtype)
    listed = [*(model._keep_in_fp32_modules_strict or ())]
    if dtype == torch.float16:
        listed += model._keep_in_fp32_modules or ()
    return {
        name
        for name, tensor in _tensors(empty)
        if tensor.dtype == torch.float32
        or any(re.search(glob.replace("*", ".*"), name) for glob in listed)
    }


def _tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    return chain(model.named_parameters(), model.named_buffers())
