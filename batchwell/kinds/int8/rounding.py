"""A dense layer at 8 bits.

A few of a layer's input channels are far larger than the rest, and would use up the 8 bits. They
are multiplied in float, as in LLM.int8(). The others are centred and evened out, as in SmoothQuant.
Each token is then scaled by its own largest value, so nothing is clipped, however unlike the
calibration it is, and no row depends on its neighbours.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from batchwell.kinds.accel.linears import Dense, Layer

_OUTLIERS = 16
# How much of the channels' unevenness moves from the inputs to the weights.
_SMOOTHING = 0.6
TINY = 1e-12


class Inputs(NamedTuple):
    """What calibration saw in each of a layer's input channels."""

    mean: Tensor
    lowest: Tensor
    highest: Tensor


class Rounded(NamedTuple):
    """With `even = tokens * gain + shift`, and `step` a token's largest of those over `levels`:

    codes = round(even / step) + zero
    output = (codes - zero) @ weight.T * scales * step + outlying(tokens[:, outliers])
    """

    gain: Tensor
    shift: Tensor
    zero: int
    weight: Tensor
    scales: Tensor
    outliers: Tensor
    outlying: Dense

    @property
    def levels(self) -> int:
        return 255 - self.zero


def rounded(dense: Dense, seen: Inputs, floor: float | None = None) -> Rounded:
    """`floor` is the least that an input can be, if it has one. No code is then spent below it."""
    centre = seen.mean if floor is None else torch.full_like(seen.mean, floor)
    reach = torch.maximum(seen.highest - centre, centre - seen.lowest)
    # A channel that was quiet in calibration may not be so on other text.
    reach = reach.clamp(min=max(float(reach.median()), TINY))
    norms = dense.weight.norm(dim=0)
    norms = norms.clamp(min=max(float(norms.median()) / 10, TINY))
    outliers = (reach * norms).topk(min(_OUTLIERS, len(reach) // 4)).indices.sort().values
    spread = reach**_SMOOTHING / norms ** (1 - _SMOOTHING)
    gain = (1 / spread).index_fill(0, outliers, 0)
    even = (dense.weight * spread).index_fill(1, outliers, 0)
    scales = even.abs().amax(1).clamp(min=TINY) / most_weight()
    weight = (even / scales[:, None]).round()
    # The bias makes up for the centring, and for what rounding the weights does to a mean input.
    lost = dense.weight @ seen.mean.index_fill(0, outliers, 0)
    bias = dense.bias + lost - weight @ ((seen.mean - centre) * gain) * scales
    outlying, zero = Dense(dense.weight[:, outliers], bias), 128 if floor is None else 0
    return Rounded(gain, -centre * gain, zero, weight.to(torch.int8), scales, outliers, outlying)


def most_weight() -> int:
    """Without VNNI, pairs of products are summed in 16 bits, which full-sized weights overflow."""
    has = torch.cpu.get_capabilities()
    return 127 if has.get("avx512_vnni") or has.get("avx_vnni") else 63


def onednn(layer: Rounded) -> Layer:
    """It uses torch's private operators. If a release lacks one, it raises."""
    packed = torch.ops.onednn.qlinear_prepack(layer.weight, None)
    weights = (packed, layer.scales, torch.zeros(len(layer.weight), dtype=torch.long))
    half_up = torch.tensor(layer.zero + 0.5)

    def run(tokens: Tensor) -> Tensor:
        even = torch.addcmul(layer.shift, tokens, layer.gain)
        largest = (even.abs() if layer.zero else even).amax(1, keepdim=True)
        step = largest.clamp_(min=TINY).div_(layer.levels)
        codes = torch.addcdiv(half_up, even, step, out=even).to(torch.uint8)
        found = torch.ops.onednn.qlinear_pointwise(
            codes, 1.0, layer.zero, *weights, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return layer.outlying(tokens.index_select(1, layer.outliers)).addcmul_(found, step)

    return run
