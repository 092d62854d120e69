"""Arrow's tables and record batches."""

import numpy as np
import pyarrow as pa

from batchwell.files.arrow import cells
from batchwell.files.frames.frame import Column, Frame, meant


class ArrowFrame(Frame):
    def __init__(self, table: pa.Table | pa.RecordBatch) -> None:
        self._table, self.names, self.rows = table, table.column_names, len(table)

    def read(self, at: int, start: int, stop: int) -> Column:
        # Where pandas has not defined its types, only the field tells of one.
        return meant(self._table.column(at)[start:stop], self._table.field(at))

    def repeated(self, kept: list[int] | None, rows: np.ndarray) -> Frame:
        table = self._table if kept is None else self._table.select(kept)
        columns = [cells.repeated(column, rows) for column in table.columns]
        if isinstance(table, pa.RecordBatch):
            columns = [c if isinstance(c, pa.Array) else c.combine_chunks() for c in columns]
        return ArrowFrame(type(table).from_arrays(columns, schema=table.schema))

    def extended(self, kept: list[int] | None, added: pa.Table) -> pa.Table | pa.RecordBatch:
        table = (self._table if kept is None else self._table.select(kept))[: len(added)]
        schema = pa.schema([*table.schema, *added.schema], table.schema.metadata)
        new = added.columns if isinstance(table, pa.Table) else [c.combine_chunks() for c in added]
        return type(table).from_arrays([*table.columns, *new], schema=schema)
