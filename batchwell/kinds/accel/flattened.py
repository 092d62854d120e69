"""transformers' own forward pass over a micro-batch as one long row, with no padding tokens.

In a model with rotary positions only attention mixes tokens. So each row's positions start at 0,
and a function registered with transformers' attention interface keeps the rows apart.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from batchwell.kinds.accel import attention, linears, rotary
from batchwell.kinds.accel.linears import Linear
from batchwell.kinds.accel.packed import Packed

ARCHITECTURES = ("modernbert", "qwen2", "qwen3", "llama", "mistral", "gemma3_text")

_IMPLEMENTATION = "batchwell_packed"


def supports(config: Any) -> bool:
    return config.model_type in ARCHITECTURES and rotary.steady_length(config) is None


def runtimes(copy: Callable[[], Any], is_cpu: bool) -> dict[str, Callable[[], Any]]:
    plain = {"unpadded": lambda: Flattened(copy(), linears.Dense)}
    return plain | {"onednn": lambda: Flattened(copy(), linears.onednn)} if is_cpu else plain


class Flattened:
    """Gives each token's states, or a classifier's logits for each row or each token."""

    def __init__(self, model: Any, linear: Linear) -> None:
        """It changes the model that it is given."""
        model.set_attn_implementation(_IMPLEMENTATION)
        linears.replace(model.base_model, linear)
        self._model = model
        self._is_by_token = type(model).__name__.endswith("ForTokenClassification")

    def __call__(self, packed: Packed, layers: int | None = None) -> Tensor:
        model = self._model
        found = model.base_model(
            input_ids=packed.ids[None],
            position_ids=packed.positions[None],
            use_cache=False,
            output_hidden_states=False if layers is None else [layers],
            packed=packed,
        )
        states = (found.last_hidden_state if layers is None else found.hidden_states[layers])[0]
        if model.base_model is model:
            return states
        if not self._is_by_token:
            states = _pooled(states, packed, model.config)
        is_decoder = hasattr(model, "score")
        return model.score(states) if is_decoder else model.classifier(model.head(states))


def _pooled(states: Tensor, packed: Packed, config: Any) -> Tensor:
    """What a sequence classifier's head reads of each row."""
    if config.model_type == "modernbert":
        if config.classifier_pooling == "cls":
            return states[packed.firsts]
        return packed.reduce(states.float(), "mean").to(states.dtype)
    if config.pad_token_id is None:
        return states[packed.lasts]
    # A decoder's head reads the last token that is not the padding token, even within a text.
    places = packed.positions * (packed.ids != config.pad_token_id)
    return states[packed.firsts + packed.reduce(places.float(), "max").int()]


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    packed: Packed,
    scaling: float,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, head size). transformers makes no mask for a function of ours."""
    is_causal = module.is_causal if is_causal is None else is_causal
    # As in transformers' masks: a causal window counts the token itself, and any other is a radius.
    reach = sliding_window and (sliding_window - 1 if is_causal else module.config.sliding_window)
    q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
    found = attention.within_rows(q, k, v, packed, scale=scaling, is_causal=is_causal, reach=reach)
    return found[None], None


AttentionInterface.register(_IMPLEMENTATION, _attend)
