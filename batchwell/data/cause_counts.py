"""Failures as anyone may see them: a type, a count and a row's number, and never a message."""

from collections.abc import Iterable

import msgspec

from batchwell.data.failures import Fields
from batchwell.errors import BatchwellError


class CauseCount(msgspec.Struct, frozen=True):
    type: str
    """The name of the predictor's exception, or else of Batchwell's error."""
    rows: int
    first_row: int

    def __str__(self) -> str:
        rows = f"{self.rows:,} rows, first on row" if self.rows > 1 else "row"
        return f"{self.type} on {rows} {self.first_row}"


def merged(counts: Iterable[CauseCount]) -> list[CauseCount]:
    """One for each type, the commonest first."""
    found: dict[str, CauseCount] = {}
    for each in counts:
        if last := found.get(each.type):
            each = CauseCount(each.type, each.rows + last.rows, min(each.first_row, last.first_row))
        found[each.type] = each
    return sorted(found.values(), key=lambda each: (-each.rows, each.first_row))


def of_error(error: BaseException) -> list[CauseCount]:
    """Empty unless one row is to blame."""
    fields = Fields.of(error) if isinstance(error, BatchwellError) else Fields()
    name = fields.cause_type or type(error).__name__
    return [] if fields.row is None else [CauseCount(name, 1, fields.row)]


def summary(error: BaseException) -> str:
    """Such as "ValueError on row 3."."""
    cause = Fields.of(error).cause_type if isinstance(error, BatchwellError) else None
    return f"{next(iter(of_error(error)), cause or type(error).__name__)}."
