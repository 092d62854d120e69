"""Ways to run a dense layer. Each takes its weight and bias, and returns a function of tokens.

`onednn` uses torch's private operators. If a release lacks one, it raises, and the tuner skips that
runtime.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Layer = Callable[[Tensor], Tensor]
Linear = Callable[[Tensor, Tensor], Layer]

# oneDNN chooses a layout for inputs of about this many tokens.
_USUAL_TOKENS = 512


@dataclass(frozen=True)
class Dense:
    weight: Tensor
    bias: Tensor

    def __call__(self, tokens: Tensor) -> Tensor:
        return torch.nn.functional.linear(tokens, self.weight, self.bias)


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
