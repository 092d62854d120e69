"""Turns a classifier's logits into labels and scores, as transformers' pipelines do."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
from torch import Tensor


class LabelParams(msgspec.Struct, frozen=True):
    top_k: Annotated[int, msgspec.Meta(ge=1, le=100_000)] | None = None


def scores(logits: Tensor, config: Any) -> Tensor:
    logits = logits.float().cpu()
    if config.problem_type == "regression":
        return logits
    is_each_alone = config.problem_type == "multi_label_classification" or config.num_labels == 1
    return logits.sigmoid() if is_each_alone else logits.softmax(-1)


def best(found: Tensor, names: Mapping[int, str] | Sequence[str], top_k: int | None) -> list[Any]:
    """For each row its best label, or with `top_k` a list of them."""
    top = found.topk(min(top_k or 1, found.shape[1]))
    rows = [
        [{"label": names[id], "score": score} for score, id in zip(*row, strict=True)]
        for row in zip(top.values.tolist(), top.indices.tolist(), strict=True)
    ]
    return rows if top_k else [row[0] for row in rows]
