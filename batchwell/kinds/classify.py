"""kind = "classify" and "rerank": a sequence classifier on texts, or on pairs of them."""

from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from batchwell.data import batches
from batchwell.data.text_limit import TextLimit
from batchwell.errors import InputError, ModelLoadError
from batchwell.kinds.accel.graphs import Forward
from batchwell.kinds.autotune import precision
from batchwell.kinds.hf import labels, pretrained, sentence_modules
from batchwell.kinds.hf.encoders import Encoder
from batchwell.kinds.hf.labels import LabelParams
from batchwell.kinds.hf.pretrained import PROBES, Tokens
from batchwell.kinds.hf.sentence_inputs import Inputs
from batchwell.kinds.kind import P

_ROW_KEYS = (("text", "text_pair"), ("query", "passage"), ("text",))
LOADER = "AutoModelForSequenceClassification"
_PAIRS = list(zip(PROBES, reversed(PROBES), strict=True))


class SequenceModel(Encoder[P]):
    _has_logits = _is_by_row = True

    def _start(self, model: Any, probes: list[Tokens]) -> None:
        self._config, self._padding = model.config, model.config.pad_token_id
        self._choose_forward(model, self._filled(probes), precision.LOGITS)

    def _filled(self, rows: list[Tokens]) -> list[Tokens]:
        """Some tokenizers give an empty text no tokens, which no model can run."""
        return [tokens or Tokens.of([self._tokenizer.padding]) for tokens in rows]

    def outputs(self, forward: Forward, batch: list[Tokens]) -> Tensor:
        return super().outputs(forward, batch) if batch else torch.empty(0, self._config.num_labels)


class Classifier(SequenceModel[LabelParams]):
    Params = LabelParams
    example = PROBES[2]

    def load(self, device: str) -> None:
        (folder,), self._device = self.fetch(), torch.device(device)
        model = pretrained.model(LOADER, folder, self.settings)
        self._tokenizer = pretrained.Tokenizer(folder, self.settings, model)
        self._start(model, self._tokenizer.encode([*PROBES, *_PAIRS]))

    def prepare(self, batch: Any, **params: Any) -> list[Tokens]:
        return self._filled(self._tokenizer.encode(list(map(_text_or_pair, batches.rows(batch)))))

    def text_limit(self, **params: Any) -> TextLimit:
        return self._tokenizer.text_limit(self._tokenizer.limit)

    def _sample_rows(self, texts: list[str]) -> list[Tokens]:
        return self._tokenizer.encode([*texts, *_paired(texts[::8])])

    def predict(self, batch: list[Tokens], **params: Any) -> Any:
        scores = labels.scores(self._finite_outputs(batch), self._config)
        return labels.best(scores, self._config.id2label, self.params(params).top_k)


class RerankParams(msgspec.Struct, frozen=True):
    query: str | None = None
    normalize: bool = False


class Reranker(SequenceModel[RerankParams]):
    Params = RerankParams
    example = (PROBES[2], PROBES[3])

    def load(self, device: str) -> None:
        self._device = torch.device(device)
        saved, activation = sentence_modules.read_cross_encoder(*self.fetch())
        model = pretrained.model(LOADER, saved.folder, self.settings)
        if model.config.num_labels != 1:
            raise ModelLoadError('It gives several scores a row. Serve it as kind = "classify".')
        # sentence-transformers has saved the activation in three places.
        self._activation = pretrained.activation(
            activation
            or getattr(model.config, "sentence_transformers", {}).get("activation_fn")
            or getattr(model.config, "sbert_ce_default_activation_function", None)
            or "torch.nn.Sigmoid"
        )
        self._inputs, self._prompt = (
            Inputs(saved, self.settings, model, are_pairs=True),
            saved.prompt,
        )
        self._tokenizer = self._inputs.tokenizer
        if self._inputs.has_template or saved.prompt or saved.lower_case or saved.max_tokens:
            # So that no job mixes in scores made without them.
            self.revision = f"{self.revision}+formatted"
        probes = self._tokenizer.encode(PROBES) + self._inputs.encode(_PAIRS, self._prompt)
        self._start(model, probes)

    def prepare(self, batch: Any, **params: Any) -> list[Tokens]:
        query, rows = self.params(params).query, list(map(_text_or_pair, batches.rows(batch)))
        if query is None and str in map(type, rows):
            raise InputError('it takes [query, passage], or a passage with params={"query": ...}.')
        pairs = [(query, row) if isinstance(row, str) else row for row in rows]
        return self._filled(self._inputs.encode(pairs, self._prompt))

    def _sample_rows(self, texts: list[str]) -> list[Tokens]:
        return self._inputs.encode(_paired(texts), self._prompt)

    def predict(self, batch: list[Tokens], **params: Any) -> Any:
        activation = torch.sigmoid if self.params(params).normalize else self._activation
        return activation(self._finite_outputs(batch))[:, 0]


def _paired(texts: list[str]) -> list[tuple[str, str]]:
    """Every other text is paired with its own opening, and the rest with another's."""
    return [(" ".join(texts[n - n % 2].split()[:4]), text) for n, text in enumerate(texts)]


def _text_or_pair(row: Any) -> str | tuple[str, str]:
    if isinstance(row, dict):
        names = next((names for names in _ROW_KEYS if row.keys() == set(names)), None)
        if names is None:
            raise InputError("a pair's names are text and text_pair, or query and passage.")
        row = [row[name] for name in names] if len(names) > 1 else row["text"]
    if isinstance(row, list | tuple | np.ndarray) and len(row) == 2:
        return str(pretrained.text(row[0])), str(pretrained.text(row[1]))
    return str(pretrained.text(row))
