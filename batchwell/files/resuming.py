"""Refuses to put rows from two inputs, models or sets of options in one output."""

import json
from typing import Any, Self

import pyarrow as pa

from batchwell.errors import InputError
from batchwell.files.arrow import cells
from batchwell.files.input.source import ResumableSource
from batchwell.files.output.manifest import Manifest, ModelVersion
from batchwell.files.plan import Plan
from batchwell.storage import places

_GIVE_NO_VECTORS = ("classify", "rerank", "entities", "zero-shot", "generate", "chat")
_DECIDE_OUTPUTS = ("params", "prompt", "system", "choices", "schema", "pool")
_SHOWN_CHARACTERS = 100


class ChangedError(InputError):
    """The job can only start again."""

    change: str

    @classmethod
    def of(cls, plan: Plan, change: str, first: str = "Change it back, or give") -> Self:
        error = cls(
            f"Cannot resume {places.shown(plan.output)}: {change}. {first} --restart to "
            "drop the rows that are done."
        )
        error.change = change
        return error


def require_same_work(manifest: Manifest, plan: Plan, source: ResumableSource) -> None:
    if plan.model not in (None, manifest.model.name):
        raise ChangedError.of(plan, f"the model was {manifest.model.name}, and is now {plan.model}")
    if changes := option_changes(manifest.options, plan.deciding):
        raise ChangedError.of(plan, changes)
    if not source.matches(manifest.input.fingerprint):
        raise ChangedError.of(plan, "the input has changed")
    if not source.resume_after(manifest.position):
        raise ChangedError.of(plan, "only with a --key can a job find its place again", "Give")


def same_model(then: ModelVersion, now: ModelVersion, plan: Plan) -> ModelVersion:
    """Raise if the model has changed. Precisions that overlap are merged, as workers may join."""
    if change := model_change(then, now):
        raise ChangedError.of(plan, change)
    precisions = sorted({*then.precisions, *now.precisions})
    return ModelVersion(now.name, now.revision, precisions, now.kind)


def why_not_reusable(then: Manifest, plan: Plan, model: ModelVersion) -> str | None:
    """A note for the user, if the same inputs may now have other outputs than an earlier job's."""
    before, after = (
        {name: value for name, value in options.items() if name in _DECIDE_OUTPUTS}
        for options in (then.options, plan.deciding)
    )
    change = model_change(then.model, model) or option_changes(before, after)
    return change and f"Nothing is reused, as {change}."


def model_change(then: ModelVersion, now: ModelVersion) -> str | None:
    before, after = set(then.precisions), set(now.precisions)
    is_replaced = before != after and before.isdisjoint(after)
    if is_replaced or (then.name, then.revision) != (now.name, now.revision):
        return f"the model was {then}, and is now {now}"
    if then.kind != now.kind:
        return f"the model's kind was {then.kind}, and is now {now.kind}"
    return None


def option_changes(before: dict[str, Any], after: dict[str, Any]) -> str | None:
    then, now = _by_name(before), _by_name(after)
    changes = [
        _change(name, *(str(options.get(name, "not set")) for options in (then, now)))
        for name in sorted(then.keys() | now.keys())
        if (name in then, then.get(name)) != (name in now, now.get(name))
    ]
    return "; ".join(changes) or None


def unstated_kind(outputs: pa.DataType, now: ModelVersion) -> str | None:
    """Release 0.1 stored no kind, and ran as `embed` every model that was not configured."""
    are_vectors = cells.is_list(outputs) and all(map(cells.is_number, cells.leaf_types(outputs)))
    return "embed" if are_vectors and now.kind in _GIVE_NO_VECTORS else now.kind


def _by_name(options: dict[str, Any]) -> dict[str, Any]:
    """Texts and schemas as JSON, in which a space shows, and the order of fields counts."""
    found = options | {f"params: {name}": v for name, v in options.get("params", {}).items()}
    for name in found.keys() & {"prompt", "system", "schema", "params: schema"}:
        found[name] = json.dumps(found[name], ensure_ascii=False)
    return {name: value for name, value in found.items() if name != "params"}


def _change(name: str, was: str, now: str) -> str:
    """Long values are shown from just before the place where they differ."""
    is_long = max(len(was), len(now)) > _SHOWN_CHARACTERS
    same = next((at for at, char in enumerate(was) if char != now[at : at + 1]), len(was))
    start = max(same - _SHOWN_CHARACTERS // 4, 0) if is_long else 0
    end = start + _SHOWN_CHARACTERS
    was, now = ("..." * (start > 0) + v[start:end] + "..." * (len(v) > end) for v in (was, now))
    return f"{name.replace('params: ', 'in params, ')} was {was}, and is now {now}"
