"""kind = "zero-shot": the caller's own labels, scored by a natural language inference model."""

from itertools import chain, cycle
from typing import Annotated, Any

import msgspec
import torch

from batchwell.data.text_limit import TextLimit
from batchwell.errors import InputError, ModelLoadError
from batchwell.kinds.classify import LOADER, SequenceModel
from batchwell.kinds.hf import labels, pretrained
from batchwell.kinds.hf.labels import LabelParams
from batchwell.kinds.hf.pretrained import PROBES, Tokens

_MOST_LABELS = 1000
_TEMPLATE = "This example is {}."


class ZeroShotParams(LabelParams, frozen=True):
    labels: str | list[str] = ""
    hypothesis_template: Annotated[str, msgspec.Meta(max_length=10_000)] = _TEMPLATE
    multi_label: bool = False

    @property
    def names(self) -> list[str]:
        given = self.labels
        if isinstance(given, str):
            given = list(filter(None, map(str.strip, given.split(","))))
        return list(dict.fromkeys(given))  # A label given twice would halve its score.

    @property
    def hypotheses(self) -> list[str]:
        return [self.hypothesis_template.replace("{}", name) for name in self.names]


class ZeroShotClassifier(SequenceModel[ZeroShotParams]):
    """A prepared row is a list of pairs: its text with each label's hypothesis."""

    Params = ZeroShotParams
    example = PROBES[2]
    warming = {"labels": "travel, food"}  # noqa: RUF012

    def load(self, device: str) -> None:
        (folder,), self._device = self.fetch(), torch.device(device)
        self._against, self._entailment = _verdicts(pretrained.config(folder, self.settings))
        model = pretrained.model(LOADER, folder, self.settings)
        self._tokenizer = pretrained.Tokenizer(folder, self.settings, model)
        self._tokenizer.truncate_only_first()
        self.check_params(**{} if self.params({}).labels else self.warming)
        probes = self._tokenizer.encode_pairs(PROBES, [_TEMPLATE.format("travel")])
        self._start(model, list(chain.from_iterable(probes)))

    def check_params(self, **params: Any) -> None:
        asked, tokenizer = self.params(params), self._tokenizer
        if not asked.names:
            raise InputError(
                'it needs labels, as in params={"labels": ["a", "b"]} or --param labels=a,b.'
            )
        if len(asked.names) > _MOST_LABELS or not all(map(str.strip, asked.names)):
            raise InputError(f"it takes up to {_MOST_LABELS:,} labels, and none may be blank.")
        if "{}" not in asked.hypothesis_template:
            raise InputError("hypothesis_template needs a {} where the label goes.")
        room = tokenizer.limit - tokenizer.wrapper.num_special_tokens_to_add(pair=True)
        for name, hypothesis in zip(asked.names, asked.hypotheses, strict=True):
            if len(tokenizer.whole(hypothesis)) >= room:
                raise InputError(
                    f"the label {name[:50]!r}, in its template, leaves none of the model's "
                    f"{tokenizer.limit} tokens for the text."
                )

    def prepare(self, batch: Any, **params: Any) -> list[list[Tokens]]:
        texts = list(map(pretrained.text, pretrained.rows_of(batch, "texts")))
        return self._tokenizer.encode_pairs(texts, self.params(params).hypotheses)

    def text_limit(self, **params: Any) -> TextLimit:
        tokenizer = self._tokenizer
        longest = max(len(tokenizer.whole(each)) for each in self.params(params).hypotheses)
        special = tokenizer.wrapper.num_special_tokens_to_add(pair=True)
        return tokenizer.text_limit(tokenizer.limit - special - longest, add_special=False)

    def _sample_rows(self, texts: list[str]) -> list[Tokens]:
        topics = cycle(["travel", "money", "sport", "science", "a complaint"])
        return self._tokenizer.encode([(text, _TEMPLATE.format(next(topics))) for text in texts])

    def cost(self, row: Any) -> int:
        return sum(map(len, row))

    def is_truncated(self, row: Any) -> bool:
        return any(pair.is_truncated for pair in row)

    def predict(self, batch: list[list[Tokens]], **params: Any) -> Any:
        if not batch:
            return []
        asked, pairs = self.params(params), list(chain.from_iterable(batch))
        logits = torch.stack(self._each_output(pairs)).unflatten(0, (len(batch), -1))
        if asked.multi_label or len(asked.names) == 1:
            scores = (logits[..., self._entailment] - logits[..., self._against]).sigmoid()
        else:
            scores = logits[..., self._entailment].softmax(-1)
        return labels.best(scores, asked.names, asked.top_k)


def _verdicts(config: Any) -> tuple[int, int]:
    """The ids of contradiction and entailment. A model of two labels has no contradiction."""
    ids = {name.lower(): id for id, name in config.id2label.items()}
    entailment = next((id for name, id in ids.items() if name.startswith("entail")), None)
    if entailment is None or len(ids) < 2:
        raise ModelLoadError(
            "Zero-shot needs an NLI model, with entailment among the labels in its config. This "
            f'one has {", ".join(list(config.id2label.values())[:10])}. Try kind = "classify".'
        )
    other = -1 if entailment == 0 else 0
    return next((id for name, id in ids.items() if name.startswith("contra")), other), entailment
