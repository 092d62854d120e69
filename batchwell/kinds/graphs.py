"""Replays a forward pass as a CUDA graph, at the sizes where launching kernels takes longest."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from batchwell.kinds import speeds
from batchwell.kinds.packed import Packed

Forward = Callable[[Packed, int | None], Tensor]

_SIZES = (64, 128, 256, 512, 1024, 2048, 4096)
_TOKENS_A_ROW = 8
_WORTHWHILE = 0.8


class Frame(Packed):
    """Stays at one address and size. The tokens that a micro-batch leaves over are one more row."""

    def __init__(self, tokens: int, device: torch.device) -> None:
        super().__init__([[0] * tokens, *[[]] * (tokens // _TOKENS_A_ROW)], device)
        self.positions.zero_()  # The model may have fewer than the frame has tokens.

    def fits(self, packed: Packed) -> bool:
        return len(packed.ids) <= len(self.ids) and len(packed.offsets) < len(self.offsets)

    def load(self, packed: Packed) -> None:
        self.offsets[len(packed.offsets) :].fill_(len(self.ids))
        for name in ("ids", "types", "positions", "offsets"):
            given = getattr(packed, name)
            getattr(self, name)[: len(given)].copy_(given)


class _Captured(NamedTuple):
    frame: Frame
    graph: torch.cuda.CUDAGraph
    outputs: Tensor


class Graphs:
    def __init__(self, forward: Forward, device: torch.device, is_by_row: bool) -> None:
        self._forward, self._is_by_row = forward, is_by_row
        self._replaying = threading.Lock()
        self._captured: list[_Captured] = []
        for size in _SIZES:
            if not (captured := self._capture(Frame(size, device))):
                break
            self._captured.append(captured)

    def __call__(self, packed: Packed, layers: int | None = None) -> Tensor:
        captured = next((each for each in self._captured if each.frame.fits(packed)), None)
        if captured is None or layers is not None:
            return self._forward(packed, layers)
        with self._replaying:
            captured.frame.load(packed)
            captured.graph.replay()
            outputs = captured.outputs[: len(packed.lengths if self._is_by_row else packed.ids)]
            outputs = outputs.clone()
            torch.cuda.current_stream().synchronize()  # The next thread writes to the same frame.
        return outputs

    def _capture(self, frame: Frame) -> _Captured | None:
        """None if the graph would be little faster."""
        launched_s = _seconds(lambda: self._forward(frame, None))  # Also the warm-up that it needs.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = self._forward(frame, None)
        is_faster = _seconds(graph.replay) < launched_s * _WORTHWHILE
        return _Captured(frame, graph, outputs) if is_faster else None


def _seconds(launch: Callable[[], object]) -> float:
    def run(turn: int) -> None:
        launch()
        torch.cuda.synchronize()

    return speeds.least_seconds(run)
