"""Fails each row whose vector pgvector would refuse, or it would stop the whole job."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwell.errors import PredictorError
from batchwell.files.arrow import casting, cells
from batchwell.files.arrow.tables import ERROR, OUTPUT
from batchwell.files.causes import Causes
from batchwell.files.inflight.outcome import Outcome
from batchwell.files.inflight.workload import TableWorkload
from batchwell.files.input.section import Section
from batchwell.files.input.source import RowSource
from batchwell.files.output.manifest import Counts
from batchwell.files.plan import Plan
from batchwell.files.postgres import sql_types
from batchwell.files.postgres.target import Target
from batchwell.partial import PartialResult

_REFUSED = "The model's vector has a NaN or too large a number, which pgvector cannot hold."


class PostgresWorkload(TableWorkload):
    def __init__(self, source: RowSource, plan: Plan, pydantic_model: Any, target: Target) -> None:
        super().__init__(source, plan, pydantic_model)
        self._target = target

    def outcome(self, section: Section, result: PartialResult | None, causes: Causes) -> Outcome:
        done = super().outcome(section, result, causes)
        outputs = cells.plain(done.table[OUTPUT])
        if not len(refused := self._refused(outputs)):
            return done
        errors = done.table[ERROR].to_pylist()
        for at in refused.tolist():
            errors[at] = causes.line(section.first_row + at, PredictorError(_REFUSED), None)
        others = np.setdiff1d(np.arange(len(outputs)), refused)
        columns = dict(zip(done.table.column_names, done.table.columns, strict=True))
        columns[OUTPUT] = cells.spread(outputs.take(others), others, len(outputs))
        columns[ERROR] = pa.array(errors, pa.binary())
        counts = done.counts + Counts(failed=len(refused))
        return done._replace(table=pa.table(columns), counts=counts)

    def _refused(self, outputs: pa.Array) -> np.ndarray:
        """The indices of those rows."""
        kind, column = outputs.type, self._target.find(self._plan.output_column)
        is_vector = column.is_vector if column else sql_types.vector_width(kind)
        if not (
            is_vector and cells.is_list(kind) and cells.is_number(cells.stored(kind.value_type))
        ):
            return np.empty(0, int)
        items = cells.items_of(outputs)
        numbers = casting.convert(items, cells.stored(items.type)).to_numpy(zero_copy_only=False)
        with np.errstate(over="ignore"):
            stored = numbers.astype("f2" if column and column.item == "halfvec" else "f4")
        ends = pc.cumulative_sum(outputs.value_lengths().fill_null(0).cast(pa.int64())).to_numpy()
        return np.unique(np.searchsorted(ends, np.flatnonzero(~np.isfinite(stored)), "right"))
