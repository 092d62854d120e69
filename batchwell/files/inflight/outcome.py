"""A section's rows with their outputs and errors beside them."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwell.data import batches
from batchwell.data.failures import Fields, renumbered
from batchwell.errors import BatchwellError, InputError, PredictorError
from batchwell.files.arrow import cells, mending
from batchwell.files.arrow.tables import ERROR, OUTPUT, TRUNCATED, schema_of
from batchwell.files.causes import Causes, RowFailure, failures
from batchwell.files.inflight.answers import Answers
from batchwell.files.input.section import Section
from batchwell.files.output import layout
from batchwell.files.output.manifest import Counts
from batchwell.partial import PartialResult

_SHOWN_CHARACTERS = 200


class Exchange(NamedTuple):
    row: int
    input: Any
    """None if the row was not sent."""
    output: Any
    failure: RowFailure | None


class Outcome(NamedTuple):
    table: pa.Table
    counts: Counts
    section: Section

    def first_results(self, most: int) -> Iterator[tuple[str | None, Any]]:
        """The input, as the error file would quote it, and the output of rows that have one."""
        outputs, _ = layout.split(self.table)
        with_outputs = (
            at for at, _ in groupby(map(int, self.section.sent)) if outputs[at].is_valid
        )
        for at in islice(with_outputs, most):
            with suppress(OverflowError, ValueError):  # Such as a date that Python cannot hold.
                yield _shown(self.section, at), outputs[at].as_py()

    def exchanges(self) -> Iterator[Exchange]:
        """Every row, with all that the model was sent. This is for a trial of a few rows."""
        section, outputs = self.section, cells.values(layout.split(self.table)[0])
        sent = section.inputs.get(None)
        texts = cells.values(sent) if isinstance(sent, pa.Array) else sent or []
        inputs = dict(zip(section.sent.tolist(), texts, strict=False))
        failed = {each.row: each for each in failures([self.table])}
        for at, row in enumerate(range(section.first_row, section.first_row + section.rows)):
            quoted = _shown(section, at) if at in section.sent else None
            yield Exchange(row, inputs.get(at, quoted), outputs[at], failed.get(row))


def of(
    section: Section,
    result: PartialResult | None,
    causes: Causes,
    answers: Answers | None,
    marks_truncated: bool,
) -> Outcome:
    """`result` is None if the section had nothing to send. `causes` learns of the failures."""
    failed: dict[int, BatchwellError] = {at: InputError(why) for at, why in section.faults.items()}
    outputs, tokens = pa.nulls(section.rows), list[tuple[int, int]]()
    if result is not None:
        # The worker's number for the row counts from the section's start, so it is left out.
        failed |= {int(section.sent[row]): renumbered(e, None) for row, e in result.errors.items()}
        tokens += filter(None, (Fields.of(error).tokens for error in result.errors.values()))
        answered = section.sent[result.rows]
        if len(answered) and answers:
            read = answers.read(result.outputs)
            outputs = cells.spread(read.column, answered, section.rows)
            failed |= {int(answered[at]): error for at, error in read.errors.items()}
            tokens += read.tokens
        elif len(answered):
            outputs = _spread(result.outputs, answered, section.rows)
    errors = pa.nulls(section.rows, pa.binary())
    if places := sorted(failed):
        lines = [
            causes.line(section.first_row + at, failed[at], _shown(section, at)) for at in places
        ]
        errors = _spread(lines, places, section.rows)
    found = dict(zip(section.kept.column_names, section.kept.columns, strict=True))
    found |= {OUTPUT: outputs, ERROR: errors}
    truncated = section.sent[result.truncated if result else []]
    if marks_truncated:
        found[TRUNCATED] = pa.array(np.isin(np.arange(section.rows), truncated))
    counts = Counts(
        rows=section.rows,
        failed=len(failed),
        empty=section.rows - len(section.sent) - len(section.faults),
        truncated=len(truncated),
        prompt_tokens=sum(prompt for prompt, _ in tokens),
        completion_tokens=sum(completion for _, completion in tokens),
        documents=0 if section.documents is None else len(np.unique(section.documents)),
    )
    return Outcome(pa.table(found), counts, section)


def initial_schema(kept: pa.Schema, answers: Answers | None, marks_truncated: bool) -> pa.Schema:
    output = [(OUTPUT, pa.null())]
    if answers:
        output = schema_of(pa.table({OUTPUT: pa.nulls(0, answers.kind)}))
    marks = [(TRUNCATED, pa.bool_())] if marks_truncated else []
    return pa.schema([*kept, *output, (ERROR, pa.binary()), *marks])


def _spread(values: batches.Batch, places: batches.Indices | list[int], rows: int) -> pa.Array:
    try:
        column = cells.column(values)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise PredictorError(f"The model's outputs do not fit a table: {error}") from None
    return cells.spread(column, places, rows)


def _shown(section: Section, at: int) -> str | None:
    """The row's first input if that is a text, and otherwise its inputs as JSON."""
    row = {name: column[at : at + 1] for name, column in section.given.items()}
    first = next(iter(row.values()))
    if (cells.is_text(first.type) or first.type == cells.JSON) and not first.null_count:
        return mending.value(str(cells.values(first)[0])[:_SHOWN_CHARACTERS])
    try:
        values = {name: _brief(cells.values(cell)[0]) for name, cell in row.items()}
    except (OverflowError, ValueError, RecursionError):  # That is why the row has failed.
        return None
    if (value := values.get(None, values)) is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return mending.value(text[:_SHOWN_CHARACTERS])


def _brief(value: Any) -> Any:
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    return value[:_SHOWN_CHARACTERS] if isinstance(value, list | str) else value
