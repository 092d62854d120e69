"""kind = "embed": text in, one vector a row out."""

from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import torch
from torch import Tensor

from batchwell.config.settings import DEFAULT_SOURCE
from batchwell.data.text_limit import TextLimit
from batchwell.errors import InputError, ModelLoadError, suggest
from batchwell.kinds.accel import transfers
from batchwell.kinds.accel.graphs import Forward
from batchwell.kinds.autotune import precision
from batchwell.kinds.hf import pretrained, quantization, sentence_modules, token_ids
from batchwell.kinds.hf.encoders import Encoder
from batchwell.kinds.hf.pretrained import PROBES, Tokens
from batchwell.kinds.hf.sentence_inputs import Inputs

_POOLINGS = {"first": "cls", "last": "lasttoken"}


class EmbedParams(msgspec.Struct, frozen=True):
    pooling: Literal["mean", "max", "mean+max", "first", "last", "none"] | None = None
    layer: int = -1
    normalize: bool | None = None
    prompt: str | None = None
    prefix: Annotated[str, msgspec.Meta(max_length=10_000)] | None = None
    return_tokens: bool = False
    count_tokens: bool = False
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None
    precision: quantization.Precision = "float32"


_PLAIN = EmbedParams()


class Embedder(Encoder[EmbedParams]):
    Params = EmbedParams
    default_source = DEFAULT_SOURCE
    example = PROBES[2]

    def load(self, device: str) -> None:
        self._device = torch.device(device)
        self._modules = modules = sentence_modules.read(*self.fetch())
        modules.layers.to(self._device).eval()
        model = self._load_transformer()
        self._inputs = Inputs(modules.transformer, self.settings, model)
        self._tokenizer = self._inputs.tokenizer
        if self._inputs.has_template:  # So that no job mixes in vectors made without it.
            self.revision = f"{self.revision}+formatted"
        self._layers, self._ids = model.config.num_hidden_layers, model.config.vocab_size
        self._padding = self._tokenizer.padding
        self._choose_forward(model, probes := self.prepare(PROBES), precision.VECTORS)
        self._own_width, self._state_width = (
            self.outputs(self._forward, probes[:1], asked).shape[1]
            for asked in (_PLAIN, EmbedParams(pooling="none"))
        )
        self.check_params()

    def check_params(self, **params: Any) -> None:
        asked = self.params(params)
        if not -self._layers - 1 <= asked.layer <= self._layers:
            raise InputError(f"layer must be from {-self._layers - 1} to {self._layers}.")
        width = self._state_width * len(_poolings(asked)) or self._own_width
        if asked.dimensions and asked.dimensions > width:
            raise InputError(
                f"dimensions is {asked.dimensions}, but its vectors have only {width}."
            )
        self._prefix(asked)

    def prepare(self, batch: Any, **params: Any) -> list[Tokens]:
        rows, prefix = pretrained.rows_of(batch, "texts"), self._prefix(self.params(params))
        if set(map(type, rows)) <= {str}:
            encoded = self._inputs.encode(rows, prefix)
        else:
            encoded = [self._tokens(row, prefix) for row in rows]
        # Some tokenizers give an empty text no tokens, and it would then pool its neighbour's.
        return [tokens or Tokens.of([self._tokenizer.padding]) for tokens in encoded]

    def predict(self, batch: list[Tokens], **params: Any) -> Any:
        asked = self.params(params)
        found = self._finite_outputs(batch or self.prepare([self.example]), asked=asked)
        vectors: Any = quantization.quantized(found.numpy(), asked.precision)
        if asked.pooling == "none":
            vectors = np.split(vectors, np.cumsum(list(map(len, batch)), dtype=int))[:-1]
        else:
            vectors = vectors[: len(batch)]
        more: dict[str, Any] = {}
        if asked.return_tokens:
            more["tokens"] = list(map(self._tokenizer.wrapper.convert_ids_to_tokens, batch))
            more["truncated"] = np.array([row.is_truncated for row in batch], bool)
        if asked.count_tokens:
            more["token_count"] = np.fromiter(map(len, batch), np.int64)
        return {"vector": vectors, **more} if more else vectors

    def text_limit(self, **params: Any) -> TextLimit:
        return self._inputs.text_limit(self._prefix(self.params(params)))

    def _sample_rows(self, texts: list[str]) -> list[Tokens]:
        return self.prepare(texts)

    def _prefix(self, asked: EmbedParams) -> str:
        prompts, default = self._modules.transformer.prompts, self._modules.transformer.prompt
        if asked.prompt is not None and asked.prompt not in prompts:
            raise InputError(f"it has no prompt {asked.prompt!r}. {suggest(asked.prompt, prompts)}")
        named = default if asked.prompt is None else prompts[asked.prompt]
        prefix = named if asked.prefix is None else asked.prefix
        if prefix and not self._modules.pools_prompt:
            raise InputError("a prompt that the model's pooling leaves out is not supported.")
        return prefix

    def _tokens(self, row: Any, prefix: str) -> Tokens:
        row = row.tolist() if isinstance(row, np.ndarray) else row
        if not isinstance(row, list):
            return self._inputs.encode([pretrained.text(row)], prefix)[0]
        if set(map(type, row)) <= {str}:
            if self._inputs.has_template:
                return self._inputs.encode([" ".join(row)], prefix)[0]
            return self._tokenizer.encode([[*prefix.split(), *row]], are_words=True)[0]
        token_ids.require_own(row, self._inputs, self._ids)
        if not all(type(id) is int and 0 <= id < self._ids for id in row):
            raise InputError(f"a list must be of words, or of token ids below {self._ids}.")
        return Tokens.of(row).cut(self._tokenizer.limit)

    def _load_transformer(self) -> Any:
        folder = self._modules.transformer.folder
        config = pretrained.config(folder, self.settings)
        is_t5 = config.model_type in ("t5", "mt5", "umt5")
        if config.is_encoder_decoder and not is_t5:
            raise ModelLoadError(f"Embedding with a {config.model_type} model is not supported.")
        loader = "AutoModelForTextEncoding" if is_t5 else "AutoModel"
        return pretrained.model(loader, folder, self.settings, unused="pooler")

    def outputs(self, forward: Forward, batch: list[Tokens], asked: EmbedParams = _PLAIN) -> Tensor:
        with transfers.running(self._device):
            packed, layers = self._packed(batch), asked.layer % (self._layers + 1)
            vectors = forward(packed, None if layers == self._layers else layers).float()
            normalize = asked.normalize
            if asked.pooling != "none":
                vectors = self._modules.pool(vectors, packed, _poolings(asked), normalize)
                if asked.dimensions and normalize is None:
                    normalize = self._modules.normalizes
            vectors = vectors[:, : asked.dimensions]
            if normalize:
                vectors = torch.nn.functional.normalize(vectors, dim=-1)
            return transfers.fetch(vectors)


def _poolings(asked: EmbedParams) -> list[str]:
    """In sentence-transformers' words. There are none if the model's own are wanted."""
    return [_POOLINGS.get(name, name) for name in (asked.pooling or "").split("+") if name]
