"""Checks at load that a model gives the same logits with our attention as with its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from batchwell.kinds.autotune.precision import LOGITS
from batchwell.kinds.llm.local.attention import Span

# A window that is short enough to change the probe's logits.
_NARROW = 2


class Probe:
    """It is made while the model has its own attention, and later writes to blocks 1 and 2."""

    def __init__(self, model: Any, page: int, windows: dict[int, int]) -> None:
        self._page, self._windows = page, windows
        self._limit = 0.002 if model.dtype == torch.float32 else 0.2
        self._ids = torch.arange(10, 12 + page, device=model.device)
        self._exact = self._exact_if_narrow = self._own(model)
        if windows:
            config = model.config.get_text_config()
            window, config.sliding_window = config.sliding_window, _NARROW
            self._exact_if_narrow = self._own(model)
            config.sliding_window = window

    def require_same(self, forward: Callable[..., Tensor]) -> None:
        error = LOGITS.error(self._ours(forward, self._windows), self._exact)
        if self._exact.isfinite().all() and not error <= self._limit:
            raise NotImplementedError("its logits differ there from its own forward pass's")

    def has_same_windows(self, forward: Callable[..., Tensor]) -> bool:
        """A config may name a window that the model's forward pass ignores, as Llama's does."""
        found = self._ours(forward, dict.fromkeys(self._windows, _NARROW))
        to_beat = min(self._limit, float(LOGITS.error(found, self._exact)))
        return float(LOGITS.error(found, self._exact_if_narrow)) < to_beat

    def _own(self, model: Any) -> Tensor:
        return model(input_ids=self._ids[None], use_cache=False).logits[0, -1].float()

    def _ours(self, forward: Callable[..., Tensor], windows: dict[int, int]) -> Tensor:
        """The row follows another in its first pass, and takes two."""
        ids, page = self._ids, self._page
        places = torch.arange(len(ids), device=ids.device)
        start, both = places[:page], [Span(0, page, [1]), Span(0, page, [2])]
        two_rows = torch.cat([start + 50, ids[:page]])
        forward(two_rows, start.repeat(2), places[:1], both, windows=windows)
        rest = [Span(page, 2, [2, 1])]
        return forward(ids[page:], places[page:], places[1:2], rest, windows=windows)[0]
