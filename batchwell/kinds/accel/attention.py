"""Self-attention within each row of packed tokens.

An `Attention` takes (tokens, 3, heads, head size), which holds queries, keys and values, and
returns (tokens, width).
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from batchwell.kinds.accel.packed import Packed

Attention = Callable[..., Tensor]

# Under a sliding window, this many queries are taken at a time, with the keys that they can reach.
_BLOCK = 128


def by_runs(projected: Tensor, packed: Packed, bias: Tensor | None = None) -> Tensor:
    query, key, value = projected.unbind(1)
    return within_rows(query, key, value, packed, bias=bias).flatten(1)


def within_rows(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packed: Packed,
    *,
    bias: Tensor | None = None,
    scale: float | None = None,
    is_causal: bool = False,
    reach: int | None = None,
) -> Tensor:
    """Each run of equally long rows is already a dense batch, and so needs no mask.

    It takes and returns (tokens, heads, head size). `bias` is added to the scores, and is (1,
    heads, longest, longest). With `reach`, a token sees only those at most so far from it.
    """
    if (groups := query.shape[1] // key.shape[1]) > 1:
        # On a card, `enable_gqa` may fall back to a kernel whose memory is quadratic.
        key, value = (each.repeat_interleave(groups, 1) for each in (key, value))
    attended, start = [], 0
    for rows, length in packed.runs():
        end = start + rows * length
        q, k, v = (
            each[start:end].unflatten(0, (rows, length)).transpose(1, 2)
            for each in (query, key, value)
        )
        if reach is not None and length > reach + 1:
            found = _windowed(q, k, v, reach, is_causal, scale)
        else:
            own = None if bias is None else bias[..., :length, :length]
            found = scaled_dot_product_attention(q, k, v, own, is_causal=is_causal, scale=scale)
        attended.append(found.transpose(1, 2).flatten(0, 1))
        start = end
    return torch.cat(attended)


def _windowed(
    query: Tensor, key: Tensor, value: Tensor, reach: int, is_causal: bool, scale: float | None
) -> Tensor:
    """Time and memory are linear in the length. One mask for the row would be quadratic."""
    ahead, blocks = 0 if is_causal else reach, []
    places = torch.arange(query.shape[2], device=query.device)
    for start in range(0, len(places), _BLOCK):
        own = slice(start, start + _BLOCK)
        seen = slice(max(start - reach, 0), own.stop + ahead)
        distances = places[seen] - places[own, None]
        mask = (distances >= -reach) & (distances <= ahead)
        parts = query[:, :, own], key[:, :, seen], value[:, :, seen]
        blocks.append(scaled_dot_product_attention(*parts, mask, scale=scale))
    return torch.cat(blocks, 2)


def flash(projected: Tensor, packed: Packed) -> Tensor:
    """One kernel for rows of any lengths. It needs 16 bits, and an Ampere card or a later one."""
    from torch.nn.attention.varlen import varlen_attn  # Older releases lack it.

    query, key, value = projected.unbind(1)
    offsets, longest = packed.offsets, packed.longest
    attended = varlen_attn(query, key, value, offsets, offsets, longest, longest)
    assert isinstance(attended, Tensor)
    return attended.flatten(1)
