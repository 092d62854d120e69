"""Polars' DataFrame. A vector is an `Array`."""

import polars as pl
import pyarrow as pa

from batchwell.files.frames.frame import Column, Frame


class PolarsFrame(Frame):
    def __init__(self, frame: pl.DataFrame) -> None:
        self._frame, self.names, self.rows = frame, frame.columns, len(frame)

    def read(self, at: int, start: int, stop: int) -> Column:
        column = self._frame.to_series(at)[start:stop]
        # Arrow would get an object's address, and has no integer of 128 bits.
        is_foreign = column.dtype in (pl.Object, pl.Int128, pl.UInt128)
        return column.to_list() if is_foreign else column.to_arrow()

    def extended(self, kept: list[int] | None, added: pa.Table) -> pl.DataFrame:
        first = self._frame.head(len(added)).get_columns()
        columns = first if kept is None else [first[at] for at in kept]
        return pl.DataFrame([*columns, *pl.DataFrame(added).get_columns()])
