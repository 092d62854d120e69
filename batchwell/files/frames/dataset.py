"""Hugging Face's `datasets.Dataset`. A vector is a `List` of fixed length."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from uuid import uuid4

import datasets
import numpy as np
import pyarrow as pa

from batchwell.data.series import FILE_FEATURES
from batchwell.errors import InputError
from batchwell.files.frames.frame import Column, Frame
from batchwell.storage import contents
from batchwell.storage.places import Place

_ROWS_AT_ONCE, _MEDIA_AT_ONCE = 2**15, 64


class DatasetFrame(Frame):
    def __init__(self, dataset: datasets.Dataset) -> None:
        self._dataset, self.names, self.rows = dataset, dataset.column_names, len(dataset)
        self._columns: dict[int, datasets.Dataset] = {}
        kinds = {name: type(feature).__name__ for name, feature in dataset.features.items()}
        self._media = {name for name, kind in kinds.items() if kind in FILE_FEATURES}
        self.rows_at_once = _MEDIA_AT_ONCE if self._media else _ROWS_AT_ONCE

    def read(self, at: int, start: int, stop: int) -> Column:
        if at not in self._columns:
            self._columns[at] = self._dataset.with_format("arrow").select_columns(self.names[at])
        column = self._columns[at][start:stop].column(0)
        return list(map(_file, column.to_pylist())) if self.names[at] in self._media else column

    def repeated(self, kept: list[int] | None, rows: np.ndarray) -> Frame:
        names = self.names if kept is None else [self.names[at] for at in kept]
        found = self._dataset.select(rows, keep_in_memory=True, new_fingerprint=uuid4().hex)
        return DatasetFrame(found.select_columns(names))

    def extended(self, kept: list[int] | None, added: pa.Table) -> datasets.Dataset:
        names = self.names if kept is None else [self.names[at] for at in kept]
        if not names:
            return datasets.Dataset(added, split=self._dataset.split, fingerprint=uuid4().hex)
        found = self._dataset.with_format(None)
        if len(added) < self.rows:
            found = found.select(range(len(added)))
        with _no_bars():
            found = found.select_columns(names)
            for name, column in zip(added.column_names, added.columns, strict=True):
                # With no fingerprint given, it would hash every value.
                found = found.add_column(name, column, new_fingerprint=uuid4().hex)
        shown = self._dataset.format
        if set(shown["columns"]) == set(self.names):
            shown["columns"] = None
        else:
            shown["columns"] = [
                *(name for name in shown["columns"] if name in names),
                *added.column_names,
            ]
        return found.with_format(**shown.pop("format_kwargs"), **shown)


def _file(stored: dict[str, Any] | None) -> str | bytes | InputError | None:
    """A picture or a recording is kept as its file's bytes, or else as its path."""
    if stored is None or stored["bytes"] or not stored["path"]:
        return stored["bytes"] if stored else None
    try:
        return contents.read(Place.at(stored["path"]), None)
    except InputError as error:
        return error


@contextmanager
def _no_bars() -> Iterator[None]:
    """Adding a column to a selection copies its rows, with a bar of that library's own."""
    were_on = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if were_on:
            datasets.enable_progress_bars()
