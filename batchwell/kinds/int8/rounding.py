"""A dense layer at 8 bits.

A few of a layer's input channels are far larger than the rest, and would use up the 8 bits. So the
channels are centred and evened out, as in SmoothQuant, and then mixed by a Hadamard matrix, as in
QuaRot. The weights undo both. Each token is scaled by its own largest value, so nothing is clipped,
however unlike the calibration it is, and no row depends on its neighbours.
"""

import math
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from batchwell.kinds.accel.linears import Dense, Layer
from batchwell.kinds.autotune.precision import processor_has

ZERO, LEVELS = 128, 127
TINY = 1e-12

_GROUP = 128
"""The most channels that are mixed with one another."""
_COLUMNS_AT_ONCE = 16
# The calibration has few tokens, so it is not trusted to show all that the inputs can be.
_DAMPING = 0.1


class Rounded(NamedTuple):
    """With `even` as each group of `tokens * gain + shift` times `rotation`:

    step = a token's largest magnitude in even / LEVELS
    output = round(even / step) @ weight.T * scales * step + bias
    """

    gain: Tensor
    shift: Tensor
    rotation: Tensor
    weight: Tensor
    scales: Tensor
    bias: Tensor


def rounded(dense: Dense, seen: Tensor) -> Rounded:
    """`seen` has the layer's inputs in calibration."""
    mean = seen.mean(0)
    centred = seen - mean
    # Between a channel's usual size and its largest. A quiet one may not be so on other text.
    sizes = (centred.square().mean(0).sqrt() * centred.abs().amax(0)).sqrt()
    gain = (_at_least(dense.weight.norm(dim=0), 0.1) / _at_least(sizes, 0.5)).sqrt()
    rotation = _hadamard(math.gcd(len(gain), _GROUP))
    weight = _rotated(dense.weight / gain, rotation) / len(rotation)
    scales = weight.abs().amax(1).clamp(min=TINY) / most_weight()
    codes = _round_weights(weight / scales[:, None], _rotated(centred.mul_(gain), rotation))
    return Rounded(gain, -mean * gain, rotation, codes, scales, dense(mean))


def most_weight() -> int:
    """Without VNNI, pairs of products are summed in 16 bits, which full-sized weights overflow."""
    return 127 if processor_has("avx512_vnni", "avx_vnni") else 63


def onednn(layer: Rounded) -> Layer:
    """It uses torch's private operators. If a release lacks one, it raises."""
    packed = torch.ops.onednn.qlinear_prepack(layer.weight, None)
    weights = (packed, layer.scales, torch.zeros(len(layer.weight), dtype=torch.long))
    half_up = torch.tensor(ZERO + 0.5)

    def run(tokens: Tensor) -> Tensor:
        even = _rotated(torch.addcmul(layer.shift, tokens, layer.gain), layer.rotation)
        step = even.abs().amax(1, keepdim=True).clamp_(min=TINY).div_(LEVELS)
        codes = torch.addcdiv(half_up, even, step, out=even).to(torch.uint8)
        found = torch.ops.onednn.qlinear_pointwise(
            codes, 1.0, ZERO, *weights, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(layer.bias, found, step, out=found)

    return run


def _round_weights(weight: Tensor, inputs: Tensor) -> Tensor:
    """As in GPTQ, the columns that are rounded later make up for the error of the earlier ones."""
    products = inputs.T @ inputs
    products.diagonal().add_(products.diagonal().mean() * _DAMPING + TINY)
    # The outputs' error is that of the weights times this triangle, so work from its narrow end.
    lower, most = torch.linalg.cholesky(products), most_weight()
    columns = weight.T.contiguous()
    codes, errors = torch.empty_like(columns), torch.empty_like(columns)
    for start in reversed(range(0, len(columns), _COLUMNS_AT_ONCE)):
        own, done = slice(start, start + _COLUMNS_AT_ONCE), slice(start + _COLUMNS_AT_ONCE, None)
        owed = lower[done, own].T @ errors[done]
        owed = torch.linalg.solve_triangular(lower[own, own].T, owed, upper=True)
        codes[own] = (columns[own] + owed).round().clamp(-most, most)
        errors[own] = columns[own] - codes[own]
    return codes.T.to(torch.int8).contiguous()


def _at_least(sizes: Tensor, of_median: float) -> Tensor:
    return sizes.clamp(min=max(float(sizes.median()) * of_median, 1e-6))


def _hadamard(size: int) -> Tensor:
    doubling = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    return reduce(torch.kron, [doubling] * (size.bit_length() - 1), torch.ones(1, 1))


def _rotated(rows: Tensor, rotation: Tensor) -> Tensor:
    return (rows.unflatten(1, (-1, len(rotation))) @ rotation).flatten(1)
