"""Memory as a job's sink. It holds only the outputs, which then join the table's own columns."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from batchwell.data.answer_schemas import quoted
from batchwell.errors import InputError
from batchwell.files import causes
from batchwell.files.arrow import cells, columns, passage_columns, tables
from batchwell.files.frames.frame import Frame
from batchwell.files.output import layout, number_types
from batchwell.files.output.manifest import Counts, ModelVersion
from batchwell.files.output.sink import Sink
from batchwell.files.plan import Plan


class FrameSink(Sink):
    def __init__(
        self, frame: Frame, plan: Plan, error_column: str | None, sent: Collection[str]
    ) -> None:
        """`sent` has the columns that the model gets."""
        self._frame, self._plan, self._error_column = frame, plan, error_column
        self._kept, self._names = None, frame.names
        if plan.keep is not None:
            self._names = list(dict.fromkeys(columns.find(name, frame.names) for name in plan.keep))
            self._kept = [
                at for kept in self._names for at, n in enumerate(frame.names) if n == kept
            ]
        self._own = passage_columns.SCHEMA.names if plan.split and not plan.pool else []
        if self._own:
            if plan.keep is None and not plan.paths:
                self._kept = [at for at, name in enumerate(frame.names) if name not in sent]
                self._names = [frame.names[at] for at in self._kept]
            self._names = [*passage_columns.require_free(self._names), *self._own]
        self._parts: list[pa.Table] = []
        self.counts = Counts()

    def prepare(self, schema: pa.Schema) -> pa.Schema:
        self.require_fit(schema)
        self._schema = schema
        return schema

    def require_fit(self, schema: pa.Schema) -> None:
        outputs = layout.added(tables.empty(schema), self._plan, self._names)
        name = self._error_column
        if name and columns.key(name) in map(columns.key, [*self._names, *outputs]):
            raise InputError(f"There is a column {name!r} already. Give another error_column.")

    def begin(self, model: ModelVersion) -> None:
        pass

    def commit(self, table: pa.Table, counts: Counts) -> None:
        self._parts.append(table)
        self._schema, self.counts = table.schema, counts

    def tables(self) -> Iterator[pa.Table]:
        return iter(self._parts)

    def give_up(self, last: list[pa.Table]) -> str:
        return 'To get the table all the same, give max_errors="100%" and an error_column.'

    def result(self) -> Any:
        """The table with the outputs, of the types that a Parquet file would have."""
        parts = [tables.conform(part, self._schema) for part in self._parts]
        schema = number_types.choose(self._schema, lambda: parts)
        # Part by part, as one array holds only 2 GiB of texts or bytes.
        added = pa.concat_tables(
            self._laid_out(tables.conform(part, schema)) for part in parts or [tables.empty(schema)]
        )
        if not self._own:
            return self._frame.extended(self._kept, added)
        documents = np.cumsum(added[passage_columns.INDEX].to_numpy() == 0) - 1
        return self._frame.repeated(self._kept, documents).extended(None, added)

    def _laid_out(self, part: pa.Table) -> pa.Table:
        added = {name: part[name] for name in self._own}
        added |= layout.added(part, self._plan, self._names)
        if self._error_column:
            failed = causes.failures([part])
            texts = pa.array([each.cause + quoted(each.answer) for each in failed], pa.string())
            places = np.flatnonzero(part[tables.ERROR].is_valid().to_numpy())
            added[self._error_column] = cells.spread(texts, places, len(part))
        return pa.table(added)
