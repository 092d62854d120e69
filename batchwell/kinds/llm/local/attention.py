"""Attention over a paged KV cache, for a step that packs new tokens of many rows.

transformers' own, without flash attention, scores every token of a step against every row's keys
and masks most of them out. Here rows that share a prefix form a tile, which reads that prefix once,
and tiles of about one shape form a batch, which is one call of torch's kernel.
"""

import math
from collections.abc import Callable, Iterator
from itertools import takewhile
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from batchwell.kinds.accel import transfers

NAME = "batchwell"

# Costs, in scores of one query against one key: of reading a key, and of one more call.
_READ = 12
_CALL = {"cpu": 2_000, "cuda": 500_000}
# Bounds the keys that a call gathers. On a CPU they then stay in its caches.
_MOST_KEYS = {"cpu": 2048, "cuda": 131_072}
# The owners of a page that all of a tile's rows read, and of one that pads a tile.
_ALL, _NOBODY = -1, -2


class Span(NamedTuple):
    """A row's part in a step."""

    past: int
    new: int
    blocks: list[int]
    """Its blocks of the cache, in order, with room for the new tokens."""


class _Tile(NamedTuple):
    rows: list[int]
    shared: list[int]
    """The blocks with which all of its rows begin."""
    queries: int
    pages: int


class _Batch(NamedTuple):
    pages: Tensor
    """The first layer's pages to gather: those of the keys, and then those of the values."""
    distances: Tensor
    """(tiles, queries, keys): how far the key is behind the query. Negative if it is not seen."""


class Step:
    """What all layers of one forward pass share.

    `cache` is (blocks, layers, 2, page, heads, head size), and its block 0 is all zeros.
    `windows` has the layers that see only so many tokens.
    """

    def __init__(
        self,
        cache: Tensor,
        spans: list[Span],
        windows: dict[int, int],
        may_share: bool = True,
        between_layers: Callable[[], None] = lambda: None,
    ) -> None:
        self._cache, self._spans, self._between_layers = cache, spans, between_layers
        self._windows = windows
        self._stride, self._page = 2 * cache.shape[1], cache.shape[3]
        self._firsts = np.cumsum([0, *(span.new for span in spans)]).tolist()
        self._masks: dict[int | None, list[Tensor]] = {}
        self._slots = self._send(
            [
                span.blocks[at // self._page] * self._stride * self._page + at % self._page
                for span in spans
                for at in range(span.past, span.past + span.new)
            ]
        )
        tiles = sorted(_tiles(spans, may_share), key=lambda tile: (tile.queries, tile.pages))
        queries: list[int] = []
        self._batches = [self._batch(each, queries) for each in self._alike(tiles)]
        self._queries = self._send(queries)
        self._order = self._send(np.unique(queries, return_index=True)[1])

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        """Takes (heads, tokens, head size), and returns (tokens, heads, head size)."""
        self._between_layers()
        heads, _, size = key.shape
        group = len(query) // heads
        pages = self._cache.flatten(0, 2)[2 * layer :]
        pages.flatten(0, 1).index_copy_(0, self._slots, key.transpose(0, 1))
        pages[1:].flatten(0, 1).index_copy_(0, self._slots, value.transpose(0, 1))
        # The query heads that share a key head are treated as more queries of that one head.
        by_token = query.transpose(0, 1).index_select(0, self._queries)
        queries = by_token.unflatten(1, (heads, group)).transpose(1, 2).flatten(0, 1)
        masks = self._masks_for(self._windows.get(layer), group)
        parts = queries.split([len(mask) * mask.shape[2] for mask in masks])
        found = []
        for batch, mask, part in zip(self._batches, masks, parts, strict=True):
            gathered = pages.index_select(0, batch.pages).view(2, len(mask), -1, heads, size)
            asking = part.view(len(mask), -1, heads, size).transpose(1, 2)
            keys, values = gathered.transpose(2, 3)
            found.append(_kernel(asking, keys, values, mask, options).transpose(1, 2).flatten(0, 1))
        attended = torch.cat(found).unflatten(0, (-1, group)).index_select(0, self._order)
        return attended.transpose(1, 2).flatten(1, 2)

    def _alike(self, tiles: list[_Tile]) -> Iterator[list[_Tile]]:
        """A tile joins a batch if the padding that it brings costs less than another call."""
        device = self._cache.device.type
        batch: list[_Tile] = []
        widest = 0
        for tile in tiles:
            if batch:
                pages = max(widest, tile.pages)
                apart = len(batch) * _cost(batch[-1].queries, widest) + _cost(*tile[2:])
                padding = (len(batch) + 1) * _cost(tile.queries, pages) - apart
                is_full = (len(batch) + 1) * pages * self._page > _MOST_KEYS[device]
                if is_full or padding * self._page > _CALL[device]:
                    yield batch
                    batch, widest = [], 0
            batch.append(tile)
            widest = max(widest, tile.pages)
        yield batch

    def _batch(self, tiles: list[_Tile], all_queries: list[int]) -> _Batch:
        """It also appends its queries' places in the step to `all_queries`."""
        height, width = tiles[-1].queries, max(tile.pages for tile in tiles)
        pages, queries = [], []
        for tile in tiles:
            read = [(block, _ALL, at) for at, block in enumerate(tile.shared)]
            asking = []
            for row in tile.rows:
                past, new, blocks = self._spans[row]
                read += [(blocks[at], row, at) for at in range(len(tile.shared), len(blocks))]
                asking += [(self._firsts[row] + at, row, past + at) for at in range(new)]
            pages.append(read + [(0, _NOBODY, 0)] * (width - len(read)))
            queries.append(asking + asking[-1:] * (height - len(asking)))
            all_queries += [place for place, *_ in queries[-1]]
        blocks_read, owners, numbers = self._send(pages)[:, None].unbind(3)
        _, askers, positions = self._send(queries)[:, :, None].unbind(3)
        is_read = (owners == askers) | (owners == _ALL)
        behind = (positions - numbers * self._page).where(is_read, -1).int()
        within = torch.arange(self._page, dtype=torch.int32, device=behind.device)
        first = blocks_read.flatten() * self._stride
        return _Batch(torch.cat([first, first + 1]), (behind[..., None] - within).flatten(2))

    def _masks_for(self, window: int | None, group: int) -> list[Tensor]:
        if window not in self._masks:
            self._masks[window] = []
            for _, distances in self._batches:
                is_hidden = (distances < 0) | (distances >= window) if window else distances < 0
                mask = self._cache.new_zeros(distances.shape).masked_fill_(is_hidden, -math.inf)
                self._masks[window].append(mask.repeat_interleave(group, 1)[:, None])
        return self._masks[window]

    def _send(self, numbers: Any) -> Tensor:
        return transfers.send(np.array(numbers), self._cache.device)


def _cost(queries: int, pages: int) -> int:
    return pages * (_READ + queries)


def _are_equal(pair: tuple[int, int]) -> bool:
    return pair[0] == pair[1]


def _tiles(spans: list[Span], may_share: bool) -> list[_Tile]:
    """A row joins a tile if reading their prefix once saves more than the masked scores cost."""
    tiles: list[_Tile] = []
    for row in sorted(range(len(spans)), key=lambda at: (spans[at].new > 1, spans[at].blocks)):
        _, new, blocks = spans[row]
        if tiles and may_share:
            last = tiles[-1]
            shared = [a for a, _ in takewhile(_are_equal, zip(last.shared, blocks, strict=False))]
            unshared = (len(last.shared) - len(shared)) * (len(last.rows) - 1)
            pages = last.pages + unshared + len(blocks) - len(shared)
            if _cost(last.queries + new, pages) < _cost(*last[2:]) + _cost(new, len(blocks)):
                tiles[-1] = _Tile([*last.rows, row], shared, last.queries + new, pages)
                continue
        tiles.append(_Tile([row], blocks, new, len(blocks)))
    return tiles


def _kernel(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: dict[str, Any]
) -> Tensor:
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    if cap := options.get("softcap"):  # torch's kernel cannot cap its scores.
        scores = (query @ key.mT * (scale / cap)).tanh_() * cap + mask
        return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
    return scaled_dot_product_attention(query, key, value, mask, scale=scale)


def shapes(model: Any) -> dict[int, list[tuple[torch.Size, torch.dtype, torch.device]]]:
    """Each layer's keys and values, from a pass over one token."""
    found = {}

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, _: Any) -> Tensor:
        found[layer] = [(each[None].shape, each.dtype, each.device) for each in (key, value)]
        return query.new_zeros(1, len(query), value.shape[-1])

    zero = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    if model.config._attn_implementation == NAME:
        model(input_ids=zero, use_cache=False, step=SimpleNamespace(attend=attend))
    if not found:
        raise NotImplementedError("its attention cannot be replaced")
    return found


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, step: Step, **options: Any
) -> tuple[Tensor, None]:
    if any(options.get(name) is not None for name in ("s_aux", "position_bias")):
        raise NotImplementedError("its attention has sinks or a bias")
    return step.attend(module.layer_idx, query[0], key[0], value[0], options)[None], None


transformers.AttentionInterface.register(NAME, _attention)
