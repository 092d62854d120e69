"""Polars' DataFrame. A vector is an `Array`."""

import numpy as np
import polars as pl
import pyarrow as pa

from batchwell.data import series
from batchwell.files.frames.frame import Column, Frame


class PolarsFrame(Frame):
    def __init__(self, frame: pl.DataFrame) -> None:
        self._frame, self.names, self.rows = frame, frame.columns, len(frame)

    def read(self, at: int, start: int, stop: int) -> Column:
        return series.from_polars(self._frame.to_series(at)[start:stop])

    def repeated(self, kept: list[int] | None, rows: np.ndarray) -> Frame:
        columns = self._frame.get_columns()
        columns = columns if kept is None else [columns[at] for at in kept]
        return PolarsFrame(pl.DataFrame([column.gather(rows) for column in columns]))

    def extended(self, kept: list[int] | None, added: pa.Table) -> pl.DataFrame:
        first = self._frame.head(len(added)).get_columns()
        columns = first if kept is None else [first[at] for at in kept]
        return pl.DataFrame([*columns, *pl.DataFrame(added).get_columns()])
