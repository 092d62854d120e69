"""Ways to run a dense layer. Each takes its weight and bias, and returns a function of tokens.

`onednn` and `int8` use torch's private operators. If a release lacks one, they raise, and the
tuner skips that runtime.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

Layer = Callable[[Tensor], Tensor]
Linear = Callable[[Tensor, Tensor], Layer]

# oneDNN chooses a layout for inputs of about this many tokens.
_USUAL_TOKENS = 512
_ZERO_POINT = 128


def plain(weight: Tensor, bias: Tensor) -> Layer:
    return partial(torch.nn.functional.linear, weight=weight, bias=bias)


def onednn(weight: Tensor, bias: Tensor, then: str = "none") -> Layer:
    """The weight is prepacked once, and not at each call. `then` is an activation to fuse."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_TOKENS)
    return lambda tokens: torch.ops.mkldnn._linear_pointwise(tokens, packed, bias, then, [], "none")


def for_onednn(model: torch.nn.Module) -> None:
    """Give each of the model's dense layers a prepacked weight in place of its own."""
    replace(model, onednn)


def replace(model: torch.nn.Module, linear: Linear) -> None:
    for parent in list(model.modules()):
        for name, dense in parent.named_children():
            if type(dense) is torch.nn.Linear:
                setattr(parent, name, made := torch.nn.Module())
                made.forward = linear(dense.weight.detach(), dense.bias)


def int8(weight: Tensor, bias: Tensor) -> Layer:
    """Scales are per output channel and per token, so no row depends on its neighbours."""
    # Without VNNI, pairs of products are summed in 16 bits, which full-sized weights overflow.
    has = torch.cpu.get_capabilities()
    most = 127 if has.get("avx512_vnni") or has.get("avx_vnni") else 63
    scales = _scales(weight, most)
    packed = torch.ops.onednn.qlinear_prepack((weight / scales).round().to(torch.int8), None)
    weights = (packed, scales.flatten(), torch.zeros(len(weight), dtype=torch.long))

    def layer(tokens: Tensor) -> Tensor:
        own = _scales(tokens, 127)
        codes = (tokens / own).add_(_ZERO_POINT + 0.5).to(torch.uint8)
        found = torch.ops.onednn.qlinear_pointwise(
            codes, 1.0, _ZERO_POINT, *weights, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return found.mul_(own).add_(bias)

    return layer


def _scales(rows: Tensor, most: int) -> Tensor:
    return rows.abs().amax(1, keepdim=True).clamp_(min=1e-12) / most
