"""kind = "embed": text in, one float32 vector a row out."""

import copy
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from tokenizers import normalizers
from torch import Tensor

from batchwell.errors import InputError, ModelLoadError
from batchwell.kinds import precision, sentence_modules, sources, unpadded
from batchwell.predictor import Predictor
from batchwell.settings import DEFAULT_SOURCE, ModelSettings

Tokens = list[int]
_Forward = Callable[[Any, Tensor, Tensor], Tensor]

_SAME_COSINE = 0.999995

_PROBES = [
    "",
    "ok",
    "Where is the nearest station, and when does the last train leave?",
    "Invoice 2024-0117: 3 x 49.90 EUR, due 31/12 (ref. #A7-QZ)",
    "Straße, café, 東京, привет 🙂",
    "def mean(values): return sum(values) / len(values)",
    "The committee met again on Tuesday. After a long debate, it put off the vote. " * 6,
]


class _Truncated(Tokens):
    pass


class Embedder(Predictor):
    example = _PROBES[2]

    def __init__(self, settings: ModelSettings, base: Path) -> None:
        self._source = settings.source or DEFAULT_SOURCE
        self._wanted = settings.precision or "auto"
        self._base = base

    def load(self, device: str) -> None:
        transformers.logging.disable_progress_bar()
        self._device = torch.device(device)
        folder = sources.fetch(self._source, self._base)
        self.revision = sources.revision(folder)
        self._modules = modules = sentence_modules.read(folder)
        modules.layers.to(self._device).eval()
        model = _load_transformer(modules.transformer).to(self._device)
        self._load_tokenizer(model.config)
        self._choose_forward(model)
        self.precision = self._wanted if self._wanted != "auto" else self._fastest(model)
        self._model = model.to(precision.DTYPES[self.precision])

    def prepare(self, batch: Any) -> list[Tokens]:  # type: ignore[override]
        texts = batch.tolist() if isinstance(batch, np.ndarray) else batch
        if isinstance(texts, dict):
            raise InputError("it takes a list of texts, not a dict. Send one of the columns.")
        for text in texts:
            if not isinstance(text, str):
                raise InputError(f"it takes text, not {type(text).__name__}.")
        prompted = [self._modules.prompt + text for text in texts]
        encodings = self._tokenizer.encode_batch_fast(prompted)
        return [_Truncated(each.ids) if each.overflowing else each.ids for each in encodings]

    def is_truncated(self, row: Tokens) -> bool:
        return isinstance(row, _Truncated)

    def cost(self, row: Tokens) -> int:
        return len(row)

    def predict(self, batch: list[Tokens]) -> NDArray[np.float32]:  # type: ignore[override]
        return self._embed(self._model, batch or self.prepare([self.example]))[: len(batch)].numpy()

    def _load_tokenizer(self, config: Any) -> None:
        wrapper = transformers.AutoTokenizer.from_pretrained(
            self._modules.transformer, trust_remote_code=False
        )
        positions = getattr(config, "max_position_embeddings", -1)
        own_limit = min(wrapper.model_max_length, positions if positions > 0 else 1 << 20)
        self._padding = wrapper.pad_token_id or 0
        # The Rust tokenizer itself: its wrapper changes settings on every call, so threads clash.
        self._tokenizer = tokenizer = wrapper.backend_tokenizer
        tokenizer.no_padding()
        tokenizer.enable_truncation(
            self._modules.max_tokens or own_limit, direction=wrapper.truncation_side
        )
        if self._modules.lower_case:
            steps = [normalizers.Lowercase(), tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([step for step in steps if step])

    def _choose_forward(self, model: Any) -> None:
        """Without padding, if the architecture is known and the probes' vectors stay the same."""
        self._forward: _Forward = _stock_forward
        if model.config.model_type not in unpadded.ARCHITECTURES:
            return
        probes = self.prepare(_PROBES)
        reference = self._embed(model, probes)
        self._forward = unpadded.forward
        with suppress(AttributeError, TypeError, RuntimeError):  # Its layers have been rearranged.
            if precision.agree(self._embed(model, probes), reference, _SAME_COSINE):
                return
        self._forward = _stock_forward

    def _fastest(self, model: Any) -> str:
        probes = self.prepare(_PROBES)

        def probe(name: str) -> Tensor:
            return self._embed(copy.deepcopy(model).to(precision.DTYPES[name]), probes)

        return precision.choose(precision.fast_precisions(self._device), probe)

    @torch.inference_mode()
    def _embed(self, model: Any, batch: list[Tokens]) -> Tensor:
        lengths = np.array([len(row) for row in batch])
        is_token = np.arange(lengths.max()) < lengths[:, None]
        padded = np.full(is_token.shape, self._padding)
        padded[is_token] = np.concatenate(batch)
        ids, mask = (torch.from_numpy(array).to(self._device) for array in (padded, is_token))
        return self._modules.pool(self._forward(model, ids, mask), mask).cpu()


def _stock_forward(model: Any, ids: Tensor, mask: Tensor) -> Tensor:
    return model(input_ids=ids, attention_mask=mask.long()).last_hidden_state


def _load_transformer(folder: Path) -> Any:
    options = {"trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(folder, **options)
    is_t5 = config.model_type in ("t5", "mt5", "umt5")
    if config.is_encoder_decoder and not is_t5:
        raise ModelLoadError(f"Embedding with a {config.model_type} model is not supported.")
    loader = transformers.AutoModelForTextEncoding if is_t5 else transformers.AutoModel
    model, found = loader.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    # transformers fills missing weights with random numbers. Only the pooler's go unused here.
    if missing := sorted(key for key in found["missing_keys"] if "pooler" not in key):
        raise ModelLoadError(f"The model's files lack {len(missing)} weights, as {missing[0]}.")
    return model.eval()
