"""Arrow's tables and record batches."""

from collections.abc import Mapping

import pyarrow as pa

from batchwell.files.frames.frame import Column, Frame


class ArrowFrame(Frame):
    def __init__(self, table: pa.Table | pa.RecordBatch) -> None:
        self._table, self.names, self.rows = table, table.column_names, len(table)

    def read(self, at: int, start: int, stop: int) -> Column:
        return self._table.column(at)[start:stop]

    def extended(
        self, kept: list[int] | None, rows: int, added: Mapping[str, pa.Array]
    ) -> pa.Table | pa.RecordBatch:
        table = self._table[:rows] if kept is None else self._table[:rows].select(kept)
        fields = [*table.schema, *((name, column.type) for name, column in added.items())]
        schema = pa.schema(fields, table.schema.metadata)
        return type(table).from_arrays([*table.columns, *added.values()], schema=schema)
