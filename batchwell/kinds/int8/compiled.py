"""Runs an encoder's blocks in OpenVINO or ONNX Runtime. Attention stays in torch, unpadded."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from batchwell.kinds.accel.graphs import Forward
from batchwell.kinds.int8.calibration import Calibration
from batchwell.kinds.kind import extra

_Session = Callable[[list[NDArray[Any]]], NDArray[Any]]
Engine = Callable[[bytes, int], _Session]
"""Compiles an ONNX graph for a number of threads."""


def runtimes(int8: Calibration, has_gelu: bool) -> dict[str, Callable[[], Forward]]:
    """Ours, and those that are installed. The graphs know no other activation than GELU."""

    def build(engine: Engine) -> Forward:
        forward = int8.outline()
        return forward.with_blocks(_Block(block, engine) for block in forward.blocks)

    engines = {"openvino": _openvino, "onnxruntime": _onnxruntime}
    usable = filter(find_spec, engines) if has_gelu and find_spec("onnx") else ()
    return {"onednn": int8.forward} | {name: partial(build, engines[name]) for name in usable}


class _Block:
    def __init__(self, block: Any, engine: Engine) -> None:
        from batchwell.kinds.int8 import onnx_graphs  # It needs an extra.

        self.project = _Sessions(onnx_graphs.project(block), engine)
        self.finish = _Sessions(onnx_graphs.finish(block), engine)


class _Sessions:
    """A session has a fixed number of threads, and serves one call at a time."""

    def __init__(self, graph: bytes, engine: Engine) -> None:
        self._graph, self._engine = graph, engine
        self._idle: dict[int, list[_Session]] = defaultdict(list)

    def __call__(self, *inputs: Tensor) -> Tensor:
        threads = torch.get_num_threads()  # This micro-batch's share of the cores.
        try:
            session = self._idle[threads].pop()
        except IndexError:
            session = self._engine(self._graph, threads)
        found = session([each.contiguous().numpy() for each in inputs])
        self._idle[threads].append(session)
        return torch.from_numpy(found)


def _openvino(graph: bytes, threads: int) -> _Session:
    core = extra("openvino", "openvino").Core()
    options = {
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": 1,
        "ENABLE_CPU_PINNING": False,
        "INFERENCE_PRECISION_HINT": "f32",
    }
    request = core.compile_model(core.read_model(graph), "CPU", options).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True)[0]


def _onnxruntime(graph: bytes, threads: int) -> _Session:
    onnxruntime = extra("onnxruntime", "onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]
