"""Finds the header in the first rows of a CSV file or a sheet, and names the columns."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from batchwell.errors import InputError
from batchwell.files.arrow import columns, mending, selection, tables
from batchwell.files.plan import Plan

SAMPLE_ROWS = 200

_MAX_TITLE_ROWS = 30
_USUAL = {"text", "sentence", "content", "body", "review", "comment", "message", "question"}
_USUAL |= {"query", "prompt", "description", "title", "input", "id", "label", "name", "path"}


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def last_line(self) -> int:
        return self.line + sum(cell.count("\n") for cell in self.cells)

    @property
    def span(self) -> int:
        """Without the empty cells at its end."""
        return max((n for n, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


class Header(NamedTuple):
    line: int
    """0 if the file has none."""
    names: list[str]


def find(sample: Sequence[Row], plan: Plan, note: Callable[[str], None]) -> Header:
    """`sample` has no blank rows."""
    if not sample:
        raise InputError("it is empty.")
    if plan.header_line == 0:
        return Header(0, _names([], sample, plan))
    if plan.header_line:
        row = next((row for row in sample if row.line == plan.header_line), None)
        if row is None:
            raise InputError(f"no row near the top begins on --header-line {plan.header_line}.")
    else:
        row = with_asked_names(sample, plan) or _likely(sample)
        if row is not sample[0]:
            note(f"The header is on line {row.line}, and what is above it was skipped.")
    below = [other for other in sample if other.line > row.line]
    return Header(row.line, _names(row.cells, below, plan))


def with_asked_names(sample: Sequence[Row], plan: Plan) -> Row | None:
    """The upper one, as a cell under the header may happen to be the list `a,b`."""
    found = with_exact_names(sample, plan), with_listed_names(sample, plan)
    return min(filter(None, found), default=None)


def with_exact_names(sample: Sequence[Row], plan: Plan) -> Row | None:
    """The row in which each --column is one cell."""
    if sample and selection.ALL in plan.column:  # Under the header, a * is a footnote or a rating.
        span = _usual_span(sample)
        sample = sample[: 1 + next(at for at, row in enumerate(sample) if row.span >= span)]
    return _with_names(sample, plan.asked_columns)


def with_listed_names(sample: Sequence[Row], plan: Plan) -> Row | None:
    return _with_names(
        sample, [name for text in plan.asked_columns for name in selection.mentioned(text)]
    )


def _with_names(sample: Sequence[Row], names: Sequence[str]) -> Row | None:
    found = [
        row
        for row in sample[:_MAX_TITLE_ROWS]
        if names and all(columns.is_asked(asked, row.cells) for asked in names)
    ]
    # A title may be a column's name and no more.
    is_title = len(found) > 1 and found[0].span == 1 < min(found[1].span, _usual_span(sample))
    return found[is_title] if found else None


def usual_names(row: Row) -> int:
    """How many of its cells are such as `text` or `review_body`."""
    names = [key for key in map(columns.key, row.cells) if re.fullmatch(r"\w+", key)]
    return sum(not _USUAL.isdisjoint(name.split("_")) for name in names)


def _usual_span(sample: Sequence[Row]) -> int:
    spans = Counter(row.span for row in sample)
    wide = {span: count for span, count in spans.items() if span > 1 and count > 1}
    return max(wide or spans, key=lambda span: (spans[span], span))


def _likely(sample: Sequence[Row]) -> Row:
    first, span = sample[0], _usual_span(sample)
    is_named = usual_names(first) and (first.span > 1 or span == 1)
    row = (
        first if is_named else next((r for r in sample[:_MAX_TITLE_ROWS] if r.span >= span), first)
    )
    below = [other for other in sample if other.line > row.line]
    looks_like_data = _looks_like_data(row, below)
    if usual_names(Row(row.line, row.cells[:1]) if looks_like_data else row):
        return row
    if under_title := _under_wide_title(row, below, span):
        return under_title
    if span == 1 and below and below[0].line > row.last_line + 1:
        raise _ambiguous(row, "a header or a title")
    if looks_like_data or (row is not first and row.cells[-1].startswith(" ")):
        raise _ambiguous(row, "a header or a row")
    return row


def _under_wide_title(row: Row, below: Sequence[Row], span: int) -> Row | None:
    """A title that is as wide as the table shows only by its words, and the names under it."""
    for above, other in pairwise([row, *below[:4]]):
        has_gap = other.line > above.last_line + 1
        if not (has_gap or " " in ",".join(above.cells).strip()):
            return None
        if usual_names(other) and other.span >= span and not _looks_like_data(other, below):
            if has_gap or span == 1:
                return other
            raise _ambiguous(row, "a header or a title")
    return None


def _looks_like_data(row: Row, below: Sequence[Row]) -> bool:
    return any(
        columns.is_number_or_date(cell)
        or len(cell.split()) > 4
        or cell.rstrip().endswith(("?", "!", "."))
        or any(other.cells[at : at + 1] == [cell] and other.cells != row.cells for other in below)
        for at, cell in enumerate(row.cells)
        if cell.strip()
    )


def _ambiguous(row: Row, what: str) -> InputError:
    start = ", ".join(row.cells[:8])[:80]
    return InputError(
        f"line {row.line} could be {what}: {start!r}. Give the header's line with --header-line, "
        "or --header-line 0 if there is none."
    )


def _names(cells: list[str], below: Sequence[Row], plan: Plan) -> list[str]:
    """A cell with no name gets one if it has values under it."""
    filled = max((row.span for row in below), default=0)
    width = max(Row(0, cells).span, min(filled, len(cells))) if cells else filled
    tables.require_few(width)
    names: dict[str, None] = {}
    asked = set(
        selection.reach(plan.asked_columns, [mending.value(cell).strip() for cell in cells])
    )
    for number, cell in enumerate((cells + [""] * width)[:width], 1):
        name = mending.value(cell).strip() or f"column_{number}"
        if name in names and name in asked:
            raise InputError(f"two columns are named {name!r}. Rename one.")
        while name in names:
            name += f"_{number}"
        names[name] = None
    return list(names)
