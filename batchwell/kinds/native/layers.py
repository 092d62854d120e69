"""Hands an encoder's blocks to the kernels, which check nothing: the shapes are checked here."""

from ctypes import Structure, byref, c_float, c_int, c_void_p
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from batchwell.kinds.accel import attention
from batchwell.kinds.accel.linears import Dense
from batchwell.kinds.accel.packed import Packed
from batchwell.kinds.accel.unpadded import Unpadded
from batchwell.kinds.int8.rounding import ZERO, Rounded
from batchwell.kinds.native.library import can_compile, kernels

_WIDEST_PANEL = 64
# The kernel keeps one head's keys and values on its thread's stack.
_MOST_KEY_FLOATS = 2**16


def supports(config: Any) -> bool:
    inner = getattr(config, "intermediate_size", None) or config.hidden_dim
    return config.hidden_size % _WIDEST_PANEL == inner % _WIDEST_PANEL == 0 and can_compile()


def compiled(outline: Unpadded) -> Unpadded:
    """Each of the outline's dense layers is a `Dense` at fp32 or a `Rounded`. It uses GELU."""
    return outline.with_blocks(map(_Block, outline.blocks), attend)


def attend(projected: Tensor, packed: Packed, bias: Tensor | None = None) -> Tensor:
    tokens, _, heads, size = projected.shape
    attended, most_tokens = torch.empty(tokens, heads * size), _MOST_KEY_FLOATS // size
    kernels().attend(
        *map(_address, (projected, packed.offsets, bias, attended)),
        *(len(packed.lengths), heads, size, packed.longest, most_tokens, torch.get_num_threads()),
    )
    # Only the long rows go to torch, which rounds otherwise, or they would change their neighbours.
    for length, end in zip(packed.lengths, accumulate(packed.lengths), strict=True):
        if length > most_tokens:
            own, alone = slice(end - length, end), Packed([range(length)], projected.device)
            attended[own] = attention.by_runs(projected[own], alone, bias)
    return attended


class _Block:
    def __init__(self, block: Any) -> None:
        self.project = _Layer(block.project)
        self._merge = _Layer(block.merge, block.first_norm)
        self._widen = _Layer(block.widen, has_gelu=True)
        self._narrow = _Layer(block.narrow, block.last_norm)

    def finish(self, attended: Tensor, states: Tensor) -> Tensor:
        states = self._merge(attended, states)
        return self._narrow(self._widen(states), states)


class _Layer(Structure):
    _fields_ = (
        *((name, c_int) for name in ("inputs", "outputs", "has_gelu")),
        *((name, c_void_p) for name in ("weight", "bias")),
        ("group", c_int),
        *((name, c_void_p) for name in ("gain", "shift", "scales", "zeros")),
        ("epsilon", c_float),
        *((name, c_void_p) for name in ("norm_weight", "norm_bias")),
    )

    def __init__(self, layer: Dense | Rounded, norm: Any = None, has_gelu: bool = False) -> None:
        self.outputs, self.inputs = layer.weight.shape
        self.has_gelu = has_gelu
        words = layer.weight.contiguous().view(torch.int32)
        panels = words.unflatten(0, (-1, _constant("panel")))
        held = {"weight": panels.transpose(1, 2), "bias": layer.bias}
        if isinstance(layer, Rounded):
            if layer.weight.abs().max() > _constant("most_weight"):
                raise RuntimeError("This gcc does not know the processor's VNNI instructions.")
            self.group = len(layer.rotation)
            held |= {"gain": layer.gain, "shift": layer.shift, "scales": layer.scales}
            held["zeros"] = ZERO * layer.weight.sum(1, dtype=torch.int32)
        if norm:
            self.epsilon = norm.eps
            held |= {"norm_weight": norm.weight, "norm_bias": norm.bias}
        self._held = {name: each.detach().contiguous() for name, each in held.items()}
        for name, each in self._held.items():
            setattr(self, name, _address(each))

    def __call__(self, tokens: Tensor, residual: Tensor | None = None) -> Tensor:
        outputs = torch.empty(count := len(tokens), self.outputs)
        assert tokens.shape[1] == self.inputs
        assert residual is None or residual.shape == outputs.shape
        work: Any = None, None
        if self.group:
            work = torch.empty(count, self.inputs // 4, dtype=torch.int32), torch.empty(count)
        addresses = map(_address, (tokens, residual, outputs, *work))
        kernels().dense(byref(self), *addresses, count, torch.get_num_threads())
        return outputs


def _constant(name: str) -> int:
    return c_int.in_dll(kernels(), name).value


def _address(tensor: Tensor | None) -> c_void_p | None:
    if tensor is None:
        return None
    assert tensor.is_contiguous() and tensor.itemsize == 4 and tensor.is_cpu
    return c_void_p(tensor.data_ptr())
