"""A table in memory as a job's source. Only the columns that the model gets are converted."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwell.errors import InputError
from batchwell.files.arrow import cells, columns, selection, tables
from batchwell.files.frames import objects
from batchwell.files.frames.frame import Frame, meant, place_of
from batchwell.files.input.prompt import Prompt
from batchwell.files.input.readers.file import FRAGMENT_ROWS
from batchwell.files.input.source import Fragments, RowSource
from batchwell.files.plan import Plan
from batchwell.storage.places import Place

_SAMPLE_ROWS = 200
_FRAGMENT_BYTES = 2**24

_Column: TypeAlias = pa.Array | pa.ChunkedArray


class FrameSource(RowSource):
    is_in_memory = True

    def __init__(
        self, frame: Frame, plan: Plan, note: Callable[[str], None], check: Callable[[], None]
    ) -> None:
        self._frame, self.note, self.check = frame, note, check
        self.has_file_rows, self.folder, self.roots = False, Place.at("."), None
        self.estimate = self._rows = (
            frame.rows if plan.limit is None else min(frame.rows, plan.limit)
        )
        self.column = plan.column if plan.asked_columns else self._only_plausible()
        """The plan's `column`, or the one chosen if it names none."""
        heading = pa.table(self._unread(0))
        if plan.prompt:
            inputs = Prompt(plan, heading.column_names).inputs
        else:
            inputs = selection.inputs(self.column, heading) if frame.names else {}
        self.sent = {name: place_of(name, frame.names) for name in inputs.values()}
        """The place of each column that the model gets."""

    def fragments(self) -> Fragments:
        step = self._frame.rows_at_once or self._rows or 1
        for start in range(0, self._rows or 1, step):
            yield from self._cut(start, min(start + step, self._rows))

    def _only_plausible(self) -> list[str]:
        names = self._frame.names
        if not self._frame.rows:
            return names[:1]
        if not names:
            raise InputError("The table has no columns.")
        sample = {name: self._sample(names.index(name)) for name in names}
        chosen = columns.only_plausible(pa.table(sample), list(sample))
        if len(names) > 1:
            self.note(f"The model gets the column {chosen!r}. For another, give column=.")
        return [chosen]

    def _sample(self, at: int) -> pa.Array:
        column = _plain(self._read(at, 0, min(self._frame.rows, _SAMPLE_ROWS))[0])
        if column.type != objects.ENCODED:
            return column
        # Mixed values are judged by their texts, and containers as any list is.
        values = cells.values(column)
        if any(isinstance(value, list | dict | bytes | np.ndarray) for value in values):
            return pa.nulls(len(column), pa.list_(pa.null()))
        return pa.array([value if isinstance(value, str) else None for value in values])

    def _read(self, at: int, start: int, stop: int) -> tuple[_Column, dict[int, str]]:
        column = self._frame.read(at, start, stop)
        if isinstance(column, list):
            column, faults = objects.column(column)
            lead = f"Its value in column {self._frame.names[at]!r} cannot be sent"
            return column, {row: f"{lead}: {cause}" for row, cause in faults.items()}
        return meant(column, pa.field(self._frame.names[at], column.type)), {}

    def _cut(self, start: int, stop: int) -> Iterator[pa.Table]:
        read, faults, rows = {}, dict[int, str](), stop - start
        for name, at in self.sent.items():
            read[name], found = self._read(at, start, stop)
            faults = found | faults
        nbytes = sum(column.nbytes for column in read.values())
        size = min(FRAGMENT_ROWS, 1 + _FRAGMENT_BYTES * rows // (1 + nbytes))
        for first in range(0, rows or 1, size):
            count = min(size, rows - first)
            sent = _without_nan(
                {name: _plain(c[first : first + count]) for name, c in read.items()}
            )
            its_faults = faults and {
                n: faults[first + n] for n in range(count) if first + n in faults
            }
            yield tables.of(self._unread(count) | sent, count, its_faults)

    def _unread(self, rows: int) -> dict[str, pa.Array]:
        return dict.fromkeys(self._frame.names, pa.nulls(rows))


def _plain(column: _Column) -> pa.Array:
    """A copy, as Arrow cannot cast a slice that starts more than 2 GiB into its buffer."""
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    array = pa.concat_arrays(chunks or [pa.nulls(0, column.type)])
    if isinstance(array.type, pa.ExtensionType) and array.type != objects.ENCODED:
        array = array.storage
    return cells.plain(array)


def _without_nan(sent: dict[str, pa.Array]) -> dict[str, pa.Array]:
    """A row that has only NaN and nulls is empty. Beside other values, a NaN is sent as it is."""
    floats = [name for name, column in sent.items() if pa.types.is_floating(column.type)]
    if not floats:
        return sent
    is_empty = reduce(pc.and_, map(_is_missing, sent.values()))
    return sent | {name: pc.if_else(is_empty, None, sent[name]) for name in floats}


def _is_missing(column: pa.Array) -> pa.Array:
    if cells.is_text(column.type):
        return cells.is_blank(column).fill_null(True)
    return column.is_null(nan_is_null=True)
