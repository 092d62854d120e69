"""The parts of a block that take each token by itself, as ONNX graphs.

A runtime that compiles one can join the small steps between two multiplies into one pass.
"""

from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from batchwell.kinds.accel.linears import Dense
from batchwell.kinds.int8.rounding import LEVELS, TINY, ZERO, Rounded

_OPSET, _IR_VERSION = 20, 9


def project(block: Any) -> bytes:
    graph = _Graph()
    return graph.saved(["states"], graph.dense(block.project, "states"), block)


def finish(block: Any) -> bytes:
    graph = _Graph()
    states = graph.add("Add", graph.dense(block.merge, "attended"), "states")
    states = graph.norm(block.first_norm, states)
    wide = graph.add("Gelu", graph.dense(block.widen, states))
    states = graph.add("Add", graph.dense(block.narrow, wide), states)
    return graph.saved(["attended", "states"], graph.norm(block.last_norm, states), block)


class _Graph:
    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Each input is an earlier result's name, or a constant. Returns this result's name."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        name = f"{operator}{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def norm(self, norm: torch.nn.LayerNorm, tokens: str) -> str:
        return self.add("LayerNormalization", tokens, norm.weight, norm.bias, epsilon=norm.eps)

    def dense(self, layer: Rounded | Dense, tokens: str) -> str:
        add = self.add
        if isinstance(layer, Dense):
            return add("Add", add("MatMul", tokens, layer.weight.T), layer.bias)
        even = add("Add", add("Mul", tokens, layer.gain), layer.shift)
        groups = add("Reshape", even, np.array([-1, len(layer.rotation)]))
        even = add(
            "Reshape", add("MatMul", groups, layer.rotation), np.array([-1, len(layer.gain)])
        )
        largest = add("ReduceMax", add("Abs", even), np.array([1]))
        step = add("Mul", add("Max", largest, np.float32(TINY)), np.float32(1 / LEVELS))
        # Runtimes recognise this pair before a multiply, and then multiply the integers.
        unit = np.float32(1), np.uint8(ZERO)
        codes = add("DequantizeLinear", add("QuantizeLinear", add("Div", even, step), *unit), *unit)
        zeros = np.zeros(len(layer.scales), np.int8)
        weight = add("DequantizeLinear", layer.weight.T, layer.scales, zeros, axis=1)
        return add("Add", add("Mul", add("MatMul", codes, weight), step), layer.bias)

    def saved(self, inputs: list[str], output: str, block: Any) -> bytes:
        shape: list[str | int] = ["tokens", len(block.last_norm.weight)]
        given = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in inputs]
        made = helper.make_tensor_value_info(output, TensorProto.FLOAT, ["tokens", None])
        graph = helper.make_graph(self._nodes, "block", given, [made], self._constants)
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
        return model.SerializeToString()

    def _constant(self, value: Any) -> str:
        array = value.detach().numpy() if isinstance(value, Tensor) else np.asarray(value)
        self._constants.append(numpy_helper.from_array(array, f"constant{len(self._constants)}"))
        return self._constants[-1].name
