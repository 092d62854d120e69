"""A BERT-family encoder's own layers, run on real tokens alone. Only attention sees padding."""

from typing import Any

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

ARCHITECTURES = ("bert", "roberta", "xlm-roberta")


def forward(model: Any, ids: Tensor, mask: Tensor, layers: int) -> Tensor:
    """The states after so many layers, (rows, tokens, width). Those at padding mean nothing."""
    flat = mask.flatten()
    real = flat.nonzero().squeeze(1)
    # Padding repeats the token before it, and the mask hides that from attention.
    spread = (flat.cumsum(0) - 1).clamp(min=0)
    heads = model.config.num_attention_heads

    def pack(states: Tensor) -> Tensor:
        return states.reshape(len(flat), -1).index_select(0, real)

    def pad(states: Tensor) -> Tensor:
        return states.index_select(0, spread).unflatten(0, mask.shape)

    states = pack(model.embeddings(input_ids=ids))
    for layer in model.encoder.layer[:layers]:
        own = layer.attention.self
        query, key, value = (
            pad(linear(states)).unflatten(2, (heads, -1)).transpose(1, 2)
            for linear in (own.query, own.key, own.value)
        )
        attended = scaled_dot_product_attention(query, key, value, mask[:, None, None])
        states = layer.attention.output(pack(attended.transpose(1, 2)), states)
        states = layer.output(layer.intermediate(states), states)
    return pad(states)
