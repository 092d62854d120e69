"""The forward pass of a BERT-family model, with no padding tokens."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from batchwell.kinds.accel import linears
from batchwell.kinds.accel.attention import Attention
from batchwell.kinds.accel.linears import Layer, Linear
from batchwell.kinds.accel.packed import Packed

_Parts = Callable[[Any], tuple[Any, ...]]

# Where a layer keeps its parts, in the order that `Block.of` takes them.
_BERT: _Parts = attrgetter(
    *(f"attention.self.{name}" for name in ("query", "key", "value")),
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense", "output.LayerNorm"),
)
_DISTILBERT: _Parts = attrgetter(
    *(f"attention.{name}_lin" for name in ("q", "k", "v", "out")),
    *("sa_layer_norm", "ffn.lin1", "ffn.activation", "ffn.lin2", "output_layer_norm"),
)
_MPNET: _Parts = attrgetter(
    *(f"attention.attn.{name}" for name in "qkvo"),
    "attention.LayerNorm",
    *("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense", "output.LayerNorm"),
)

_ROBERTAS = ("roberta", "xlm-roberta", "camembert", "mpnet")
ARCHITECTURES = ("bert", "distilbert", "electra", *_ROBERTAS)


class Unpadded:
    """Gives each token's states, or a classifier's logits for each row or each token."""

    def __init__(self, model: Any, linear: Linear, attend: Attention, fuses: bool = False) -> None:
        """With `fuses`, oneDNN applies the GELU as it multiplies."""
        base, self._type = model.base_model, model.config.model_type
        self._embeddings, self._attend = base.embeddings, attend
        self._project = getattr(base, "embeddings_project", torch.nn.Identity())
        self._heads = model.config.num_attention_heads
        is_distilled = self._type == "distilbert"
        stack, parts = (base.transformer, _DISTILBERT) if is_distilled else (base.encoder, _BERT)
        self._bias: _RelativeBias | None = None
        if self._type == "mpnet":
            parts, self._bias = _MPNET, _RelativeBias(stack)
        self.blocks = [Block.of(parts(layer), linear, fuses) for layer in stack.layer]
        is_by_token = type(model).__name__.endswith("ForTokenClassification")
        self._is_by_row = base is not model and not is_by_token
        self._head = _row_head(model) if self._is_by_row else getattr(model, "classifier", None)

    def __call__(self, packed: Packed, layers: int | None = None) -> Tensor:
        states = self._project(self._embed(packed))
        attend = partial(self._attend, bias=self._bias(packed)) if self._bias else self._attend
        for layer in self.blocks[:layers]:
            projected = layer.project(states).unflatten(1, (3, self._heads, -1))
            attended = attend(projected, packed)
            if self._is_by_row and layer is self.blocks[-1]:  # The head reads only first tokens.
                attended, states = attended[packed.firsts], states[packed.firsts]
            states = layer.finish(attended, states)
        return self._head(states) if self._head else states

    def with_blocks(self, blocks: Iterable[Any], attend: Attention | None = None) -> "Unpadded":
        """A copy that runs these, which need only `project` and `finish`."""
        made = copy.copy(self)
        made.blocks, made._attend = list(blocks), attend or self._attend
        return made

    def _embed(self, packed: Packed) -> Tensor:
        tables, positions = self._embeddings, packed.positions
        if self._type in _ROBERTAS:
            positions = _robertas_positions(packed, tables.padding_idx)
        states = tables.word_embeddings(packed.ids)
        if hasattr(tables, "token_type_embeddings"):
            states += tables.token_type_embeddings(packed.types)
        return tables.LayerNorm(states.add_(tables.position_embeddings(positions)))


@dataclass
class Block:
    """One of the model's layers, but for its attention, which goes from `project` to `finish`."""

    project: Layer
    merge: Layer
    first_norm: Layer
    widen: Layer
    activation: Layer
    narrow: Layer
    last_norm: Layer

    @classmethod
    def of(cls, parts: tuple[Any, ...], linear: Linear, fuses: bool) -> "Block":
        *qkv, merge, first_norm, widen, activation, narrow, last_norm = parts
        project = linear(*map(torch.cat, zip(*map(_weights, qkv), strict=True)))
        merge, narrow = linear(*_weights(merge)), linear(*_weights(narrow))
        if fuses:
            widen, activation = linears.onednn(*_weights(widen), then="gelu"), torch.nn.Identity()
        else:
            widen = linear(*_weights(widen))
        return cls(project, merge, first_norm, widen, activation, narrow, last_norm)

    def finish(self, attended: Tensor, states: Tensor) -> Tensor:
        states = self.first_norm(self.merge(attended).add_(states))
        return self.last_norm(self.narrow(self.activation(self.widen(states))).add_(states))


class _RelativeBias:
    """What MPNet adds to each head's scores, by the distance from the query to the key."""

    def __init__(self, encoder: Any) -> None:
        self._table, self._bucket = (
            encoder.relative_attention_bias,
            encoder.relative_position_bucket,
        )

    def __call__(self, packed: Packed) -> Tensor:
        places = torch.arange(packed.longest, device=packed.ids.device)
        return self._table.weight.T[None, :, self._bucket(places - places[:, None])].contiguous()


def _weights(dense: Any) -> tuple[Tensor, Tensor]:
    return dense.weight.detach(), dense.bias.detach()


def _row_head(model: Any) -> Layer:
    """The classifier's head, over each row's first token. It holds no other weights alive."""
    steps = [torch.nn.Unflatten(1, (1, -1)), model.classifier]
    if model.config.model_type == "bert":
        steps.insert(1, model.base_model.pooler)
    elif model.config.model_type == "distilbert":
        steps = [model.pre_classifier, torch.nn.ReLU(), model.classifier]
    return torch.nn.Sequential(*steps)


def _robertas_positions(packed: Packed, padding: int) -> Tensor:
    """RoBERTa's positions start after the padding id, and skip padding tokens in the text."""
    counts = packed.ids != padding
    seen = counts.cumsum(0)
    starts = torch.arange(len(seen), device=seen.device) - packed.positions
    return (seen - (seen - counts.long())[starts]) * counts + padding
