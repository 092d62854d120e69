"""Reads what a sentence-transformers folder says to do around its transformer.

Whatever would change the answers and is not understood here is an error.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from batchwell.errors import ModelLoadError
from batchwell.kinds.accel.packed import Packed
from batchwell.kinds.hf import pretrained, sentence_inputs
from batchwell.kinds.hf.sentence_inputs import Saved, read_json, require_plain


def _by_position(states: Tensor, packed: Packed) -> Tensor:
    weights = packed.positions[:, None] + 1.0
    return packed.reduce(states * weights, "sum") / packed.reduce(weights, "sum")


def _by_root_of_length(states: Tensor, packed: Packed) -> Tensor:
    return packed.reduce(states, "sum") / packed.offsets.diff()[:, None].sqrt()


# Each pooling takes the hidden states of packed tokens, (tokens, width).
_POOLINGS: dict[str, Callable[[Tensor, Packed], Tensor]] = {
    "cls": lambda states, packed: states[packed.firsts],
    "max": lambda states, packed: packed.reduce(states, "max"),
    "mean": lambda states, packed: packed.reduce(states, "mean"),
    "mean_sqrt_len_tokens": _by_root_of_length,
    "weightedmean": _by_position,
    "lasttoken": lambda states, packed: states[packed.lasts],
}
# Older folders have a flag for each pooling, and join those that are set in the order above.
_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens")
_POOLING_FLAGS = dict(zip((*_FLAGS, "weightedmean_tokens", "lasttoken"), _POOLINGS, strict=True))

_OVERALL = "config_sentence_transformers.json"
_PLAIN_LAYER = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")


@dataclass
class SentenceModules:
    transformer: Saved
    poolings: list[str]
    layers: nn.Sequential = field(default_factory=nn.Sequential)
    dimensions: int | None = None
    pools_prompt: bool = True

    @property
    def normalizes(self) -> bool:
        return len(self.layers) > 0 and isinstance(self.layers[-1], _Normalize)

    def pool(
        self, states: Tensor, packed: Packed, poolings: list[str], normalize: bool | None
    ) -> Tensor:
        """One vector a row. Given `poolings`, the dense layers are skipped: they would not fit."""
        names = poolings or self.poolings
        pooled = torch.cat([_POOLINGS[name](states, packed) for name in names], 1)
        for layer in self.layers:
            if normalize is not False if isinstance(layer, _Normalize) else not poolings:
                pooled = layer(pooled)
        return pooled if poolings else pooled[:, : self.dimensions]


def read(folder: Path) -> SentenceModules:
    if not (modules := _modules(folder)):
        return _plain_transformer(folder)
    kinds = [kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= _LAYERS.keys():
        raise ModelLoadError(
            f'The model\'s modules are {", ".join(kinds)}, which is not supported. kind = "embed" '
            "runs Transformer and Pooling, then any of Dense and Normalize. "
            "Serve this model with a Predictor of your own."
        )
    (_, transformer), (_, pooling_folder), *layers = modules
    overall, pooling = read_json(folder / _OVERALL), read_json(pooling_folder / "config.json")
    saved = sentence_inputs.read(transformer, "feature-extraction", overall)
    if saved.prompt and not pooling.get("include_prompt", True):
        raise ModelLoadError("A default prompt that pooling leaves out is not supported.")
    return SentenceModules(
        transformer=saved,
        poolings=_poolings(pooling),
        layers=nn.Sequential(*(_LAYERS[kind](path) for kind, path in layers)),
        dimensions=overall.get("truncate_dim"),
        pools_prompt=pooling.get("include_prompt", True),
    )


def read_cross_encoder(folder: Path) -> tuple[Saved, str | None]:
    """Its transformer, and the name of the activation that was saved with it."""
    modules, overall = _modules(folder), read_json(folder / _OVERALL)
    if not modules or overall.get("model_type") != "CrossEncoder":
        return Saved(folder), None
    if (kinds := [kind for kind, _ in modules]) != ["Transformer"]:
        raise ModelLoadError(
            f'The model\'s modules are {", ".join(kinds)}, which is not supported. kind = "rerank" '
            "runs a Transformer alone. Serve this model with a Predictor of your own."
        )
    saved = sentence_inputs.read(modules[0][1], "sequence-classification", overall)
    return saved, overall.get("activation_fn")


def _modules(folder: Path) -> list[tuple[str, Path]]:
    return [(_kind(m["type"]), folder / m["path"]) for m in read_json(folder / "modules.json")]


def _plain_transformer(folder: Path) -> SentenceModules:
    """A folder with no modules is pooled as sentence-transformers would pool it."""
    config = read_json(folder / "config.json")
    if not config:
        raise ModelLoadError(f"{folder} holds no model: it has no modules.json or config.json.")
    architecture = (config.get("architectures") or [""])[0]
    is_causal = architecture.endswith("ForCausalLM") and config.get("is_causal", True)
    return SentenceModules(Saved(folder), ["lasttoken" if is_causal else "mean"])


def _kind(path: str) -> str:
    """A sentence-transformers class's bare name, as its module varies. Others keep their path."""
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def _poolings(config: dict[str, Any]) -> list[str]:
    if not config:
        raise ModelLoadError("The model's Pooling module has no config.json.")
    flagged = [name for flag, name in _POOLING_FLAGS.items() if config.get(f"pooling_mode_{flag}")]
    chosen = config.get("pooling_mode") or flagged or "mean"
    names = [chosen] if isinstance(chosen, str) else chosen
    if unknown := set(names) - _POOLINGS.keys():
        raise ModelLoadError(f"The model's pooling {', '.join(unknown)} is not supported.")
    return names


class _Normalize(nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        require_plain(read_json(folder / "config.json"), _PLAIN_LAYER, set())

    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors)


class _Dense(nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        config = read_json(folder / "config.json")
        understood = {"in_features", "out_features", "bias", "activation_function", "use_residual"}
        require_plain(config, _PLAIN_LAYER, understood)
        self.activation = pretrained.activation(config.get("activation_function", "torch.nn.Tanh"))
        shape = config["in_features"], config["out_features"]
        self.linear = nn.Linear(*shape, bias=config.get("bias", True))
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if shape[0] == shape[1] else nn.Linear(*shape, bias=False)
        if (folder / "model.safetensors").exists():
            self.load_state_dict(load_file(folder / "model.safetensors"))
        else:
            self.load_state_dict(torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True))

    def forward(self, vectors: Tensor) -> Tensor:
        found = self.activation(self.linear(vectors))
        return found if self.residual is None else found + self.residual(vectors)


_LAYERS: dict[str, Callable[[Path], nn.Module]] = {"Dense": _Dense, "Normalize": _Normalize}
