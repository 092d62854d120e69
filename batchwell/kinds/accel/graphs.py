"""Replays a forward pass as a CUDA graph, at the sizes where launching kernels takes longest."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from batchwell.kinds.accel.packed import Packed
from batchwell.kinds.autotune import precision, speeds

logger = logging.getLogger("batchwell")

Forward = Callable[[Packed, int | None], Tensor]

_SIZES = (64, 128, 256, 512, 1024, 2048, 4096)
_TOKENS_A_ROW = 8
# Flash attention launches blocks for every row as if it were the longest, and a graph fixes that.
_LONGEST_ROW = 512
_WORTHWHILE = 0.8


class Frame(Packed):
    """A graph's static input buffers. Tokens that a micro-batch leaves unused form dummy rows."""

    def __init__(self, tokens: int, device: torch.device) -> None:
        longest, self._most_rows = min(tokens, _LONGEST_ROW), tokens // _TOKENS_A_ROW
        super().__init__([[0] * longest] * (tokens // longest) + [[]] * self._most_rows, device)
        self.positions.zero_()  # The frame may have more tokens than the model has positions.
        self._dummy_ends = self.offsets[1:].clone()

    def fits(self, packed: Packed) -> bool:
        return (
            len(packed.ids) <= len(self.ids)
            and len(packed.lengths) <= self._most_rows
            and packed.longest <= self.longest
        )

    def load(self, packed: Packed) -> None:
        ends = self.offsets[len(packed.offsets) :]
        torch.add(self._dummy_ends[: len(ends)], len(packed.ids), out=ends)
        ends.clamp_(max=len(self.ids))
        for name in ("ids", "types", "positions", "offsets"):
            given = getattr(packed, name)
            getattr(self, name)[: len(given)].copy_(given)


class _Captured(NamedTuple):
    frame: Frame
    graph: torch.cuda.CUDAGraph
    outputs: Tensor


class Graphs:
    """Replays the smallest captured graph that fits, or else runs the forward pass itself."""

    def __init__(self, forward: Forward, sample: Callable[[int], Packed], is_by_row: bool) -> None:
        """`sample` makes a micro-batch of so many tokens."""
        self._forward, self._is_by_row = forward, is_by_row
        self._replaying = threading.Lock()
        # Graphs that are captured on one stream share a cuBLAS workspace, in the first one's
        # memory. On torch's usual stream, that could be the memory of a model that is later freed.
        self._stream = torch.cuda.Stream()
        self.captured: list[_Captured] = []
        try:
            for size in _SIZES:
                if not (captured := self._capture(size, sample(size * 3 // 4))):
                    break
                self.captured.append(captured)
        except Exception as error:
            logger.warning("Passed over CUDA graphs: %s", str(error).partition("\n")[0])

    def __call__(self, packed: Packed, layers: int | None = None) -> Tensor:
        captured = next((each for each in self.captured if each.frame.fits(packed)), None)
        if captured is None or layers is not None:
            return self._forward(packed, layers)
        return self._replay(captured, packed)

    def _replay(self, captured: _Captured, packed: Packed) -> Tensor:
        with self._replaying:
            captured.frame.load(packed)
            captured.graph.replay()
            outputs = captured.outputs[: len(packed.lengths if self._is_by_row else packed.ids)]
            outputs = outputs.clone()
            torch.cuda.current_stream().synchronize()  # The next thread writes to the same frame.
        return outputs

    def _capture(self, size: int, sample: Packed) -> _Captured | None:
        """None if the graph would be little faster."""
        frame = Frame(size, sample.ids.device)
        self._forward(frame, None)  # Warm up: libraries may not initialise during a capture.
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=self._stream):
            captured = _Captured(frame, graph, self._forward(frame, None))
        replay, launch = (
            partial(self._replay, captured, sample),
            partial(self._forward, sample, None),
        )
        if (
            not precision.VECTORS.error(replay().float(), launch().float())
            <= precision.VECTORS.limit
        ):
            raise RuntimeError(f"at {size} tokens, a replay gives other answers")
        return captured if _seconds(replay) < _seconds(launch) * _WORTHWHILE else None


def _seconds(launch: Callable[[], object]) -> float:
    def run(turn: int) -> None:
        launch()
        torch.cuda.synchronize()

    return speeds.least_seconds(run)
