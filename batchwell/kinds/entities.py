"""kind = "entities": a text in, and out a list of the names in it, in whole words."""

import re
from itertools import islice
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from batchwell.data.text_limit import TextLimit
from batchwell.errors import ModelLoadError
from batchwell.kinds.autotune import precision
from batchwell.kinds.hf import pretrained, words
from batchwell.kinds.hf.encoders import Encoder
from batchwell.kinds.hf.pretrained import PROBES
from batchwell.kinds.hf.windows import Windows
from batchwell.kinds.hf.words import Word

_OUTSIDE = "O"
_LONGEST_IF_NO_LIMIT = 512
# For a text that does not fit. Models learn from short texts, and miss names in longer windows.
_WINDOW = 256


class EntityParams(msgspec.Struct, frozen=True):
    pass


class _Text(NamedTuple):
    text: str
    words: list[Word]
    windows: Windows


class _Tag(NamedTuple):
    label: str
    opens: bool
    closes: bool

    @classmethod
    def of(cls, name: str) -> "_Tag":
        """From a name in BIO, BIOES, BILOU or BMES, or one with no prefix."""
        prefix, label = (name[0], name[2:]) if re.match("[BIMESLU]-.", name) else ("I", name)
        return cls(label, opens=prefix in "BSU", closes=prefix in "ELSU")


class EntityFinder(Encoder[EntityParams]):
    Params = EntityParams
    example = "Ada Lovelace met Charles Babbage in London, at the Royal Society."
    _has_logits = True

    def load(self, device: str) -> None:
        (folder,), self._device = self.fetch(), torch.device(device)
        model = pretrained.model("AutoModelForTokenClassification", folder, self.settings)
        self._tokenizer = tokenizer = pretrained.Tokenizer(folder, self.settings, model)
        self._rust: Any = getattr(tokenizer.wrapper, "backend_tokenizer", None)
        if self._rust is None:
            raise ModelLoadError("Its tokenizer is in Python, and cannot say where a word is.")
        self._tags = [_Tag.of(name) for _, name in sorted(model.config.id2label.items())]
        self._is_outside = np.array([tag.label == _OUTSIDE for tag in self._tags])
        has_limit = tokenizer.limit < pretrained.NO_LIMIT
        self._longest = tokenizer.limit if has_limit else _LONGEST_IF_NO_LIMIT
        self._padding, probes = tokenizer.padding, tokenizer.encode([*PROBES[1:], self.example])
        self._choose_forward(model, probes, precision.LOGITS)
        tokenizer.stop_truncating()

    def prepare(self, batch: Any, **params: Any) -> list[_Text]:
        texts = list(map(pretrained.text, pretrained.rows_of(batch, "texts")))
        return list(map(self._text, texts, self._rust.encode_batch(texts)))

    def text_limit(self, **params: Any) -> TextLimit:
        return self._tokenizer.text_limit(self._longest)

    def cost(self, row: Any) -> int:
        return sum(map(len, row.windows.tokens))

    def is_truncated(self, row: Any) -> bool:
        return False

    def predict(self, batch: list[_Text], **params: Any) -> Any:
        logits = iter(self._each_output([each for row in batch for each in row.windows.tokens]))
        return [self._entities(row, list(islice(logits, len(row.windows.tokens)))) for row in batch]

    def _text(self, text: str, encoding: Any) -> _Text:
        size = self._longest if len(encoding) <= self._longest else min(self._longest, _WINDOW)
        return _Text(text, words.of(text, encoding, self._rust), Windows(encoding, size))

    def _entities(self, row: _Text, logits: list[Tensor]) -> list[dict[str, Any]]:
        """A word has its first token's label, and an entity the mean of its words' scores."""
        if not row.words:
            return []
        chances = [each.softmax(-1).numpy() for each in logits]
        joined = row.windows.join(chances, [self._is_outside[each.argmax(1)] for each in chances])
        by_word = joined[[first for first, _, _ in row.words]]
        tags, scores = [self._tags[id] for id in by_word.argmax(1).tolist()], by_word.max(1)
        found, first = [], 0
        for last, (tag, following) in enumerate(zip(tags, [*tags[1:], None], strict=True)):
            if following and following.label == tag.label and not (tag.closes or following.opens):
                continue
            if tag.label != _OUTSIDE:
                start, end = row.words[first][1], row.words[last][2]
                span = {"text": row.text[start:end], "start": start, "end": end}
                found.append(
                    {"label": tag.label, **span, "score": float(scores[first : last + 1].mean())}
                )
            first = last + 1
        return found
