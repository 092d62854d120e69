"""Two ways to run Whisper's decoder a token at a time: transformers' own, and a lean one.

Each is called with the features of a batch of windows, and returns the `Steps` that decode them.
"""

import inspect
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from batchwell.kinds.accel import linears
from batchwell.system import progress

# The encoder's activations for one window fill a processor's caches.
_ENCODED_AT_ONCE = {"cpu": 1, "cuda": 8}


class Steps(Protocol):
    def feed(self, tokens: Tensor) -> None:
        """Take the next token of each window."""

    def logits(self) -> Tensor:
        """For the token after that."""

    def keep(self, rows: Tensor) -> None:
        """Go on with only these windows."""


Runtime = Callable[[Tensor], Steps]


def _encoded(model: Any, features: Tensor) -> Tensor:
    encoded = []
    for part in features.to(model.device, model.dtype).split(_ENCODED_AT_ONCE[model.device.type]):
        progress.report()
        encoded.append(model.model.encoder(part).last_hidden_state)
    return torch.cat(encoded)


class Stock:
    def __init__(self, model: Any, features: Tensor) -> None:
        self._model, self._sound = model, _encoded(model, features)
        # The name of the KV cache's argument differs between releases of transformers.
        parameters = inspect.signature(model.model.decoder.forward).parameters
        self._name = "cache" if "cache" in parameters else "past_key_values"
        self._cache: Any = None

    def feed(self, tokens: Tensor) -> None:
        found = self._model.model.decoder(
            input_ids=tokens[:, None].to(self._sound.device),
            encoder_hidden_states=self._sound,
            use_cache=True,
            **{self._name: self._cache},
        )
        self._state, self._cache = found[0][:, 0], found[1]

    def logits(self) -> Tensor:
        return self._model.proj_out(self._state).float()

    def keep(self, rows: Tensor) -> None:
        self._sound = self._sound[rows]
        self._cache.reorder_cache(rows)


class Lean:
    def __init__(self, model: Any, linear: linears.Linear) -> None:
        self.model, self.decoder = model, model.model.decoder
        self.layers = [_Layer(layer, linear) for layer in self.decoder.layers]
        self.head = _joined(linear, model.proj_out)

    def __call__(self, features: Tensor) -> Steps:
        return _LeanSteps(self, _encoded(self.model, features))


class _LeanSteps:
    def __init__(self, lean: Lean, sound: Tensor) -> None:
        self._lean, self._sound = lean, sound[:, None]
        self._caches = [layer.empty_cache(sound) for layer in lean.layers]

    def feed(self, tokens: Tensor) -> None:
        decoder, position = self._lean.decoder, self._caches[0].shape[3]
        state = decoder.embed_tokens(tokens.to(self._sound.device))
        state = state + decoder.embed_positions.weight[position]
        for at, layer in enumerate(self._lean.layers):
            state, self._caches[at] = layer(state, self._caches[at], self._sound)
        self._state = state

    def logits(self) -> Tensor:
        return self._lean.head(self._lean.decoder.layer_norm(self._state)).float()

    def keep(self, rows: Tensor) -> None:
        self._sound, self._caches = self._sound[rows], [cache[rows] for cache in self._caches]


class _Layer:
    """It attends to the encoder's output itself, and projects the query in place of the keys.

    The usual cache of that output's keys and values takes 490 MB a window in the large models.
    """

    def __init__(self, layer: Any, linear: linears.Linear) -> None:
        own, cross = layer.self_attn, layer.encoder_attn
        self._stock, self._heads = layer, (own.num_heads, own.head_dim)
        self._own_in = _joined(linear, own.q_proj, own.k_proj, own.v_proj)
        self._own_out, self._query, self._cross_out, self._wide, self._narrow = (
            _joined(linear, each)
            for each in (own.out_proj, cross.q_proj, cross.out_proj, layer.fc1, layer.fc2)
        )
        self._keys = cross.k_proj.weight.unflatten(0, self._heads)
        self._values = cross.v_proj.weight.unflatten(0, self._heads).mT

    def empty_cache(self, sound: Tensor) -> Tensor:
        """(windows, key and value, heads, tokens, head size)"""
        return sound.new_empty(len(sound), 2, self._heads[0], 0, self._heads[1])

    def __call__(self, state: Tensor, cache: Tensor, sound: Tensor) -> tuple[Tensor, Tensor]:
        stock, (heads, size) = self._stock, self._heads
        new = self._own_in(stock.self_attn_layer_norm(state)).view(-1, 3, heads, 1, size)
        cache = torch.cat([cache, new[:, 1:]], 3)
        attended = scaled_dot_product_attention(new[:, 0], cache[:, 0], cache[:, 1])
        state = state + self._own_out(attended.flatten(1))

        query = self._query(stock.encoder_attn_layer_norm(state)).view(-1, heads, size)
        query = (query.transpose(0, 1) @ self._keys).transpose(0, 1)[:, None]
        heard = scaled_dot_product_attention(query, sound, sound, scale=size**-0.5)[:, 0]
        heard = (heard.transpose(0, 1) @ self._values).transpose(0, 1).flatten(1)
        state = state + self._cross_out(heard + stock.encoder_attn.v_proj.bias)

        wide = stock.activation_fn(self._wide(stock.final_layer_norm(state)))
        return state + self._narrow(wide), cache


def _joined(linear: linears.Linear, *layers: Any) -> linears.Layer:
    """One dense layer with the outputs of all of these."""
    weights = [each.weight for each in layers]
    biases = [
        w.new_zeros(len(w)) if each.bias is None else each.bias
        for each, w in zip(layers, weights, strict=True)
    ]
    return linear(torch.cat(weights) if weights[1:] else weights[0], torch.cat(biases))
