"""What a job says when the model reads only the start of many rows."""

from batchwell.data import text_limit
from batchwell.files.output.manifest import Counts, ModelVersion
from batchwell.files.plan import Plan

_MANY_SHARE = 0.01
_ROWS_TO_SAY_EARLY = 100


def note(plan: Plan, model: ModelVersion, counts: Counts, is_end: bool) -> str | None:
    least = max(1 if is_end else _ROWS_TO_SAY_EARLY, _MANY_SHARE * (counts.rows - counts.empty))
    if counts.truncated < least or plan.split:
        return None
    said = (
        f"{counts.truncated:,} of {'' if is_end else 'the first '}{counts.rows:,} rows were too "
        "long for the model, which read only a part of each."
    )
    if model.kind in text_limit.KINDS and len(plan.asked_columns) <= 1:
        said += " For a row for each passage, give --split TOKENS."
    return said if plan.truncated_column else f"{said} To mark them, give --truncated-column NAME."
