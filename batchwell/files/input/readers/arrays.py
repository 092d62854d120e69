"""NumPy's .npy and .npz, with rows on axis 0. Nothing in them is unpickled."""

import math
import zipfile
from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from batchwell.errors import InputError
from batchwell.files.arrow import selection, tables
from batchwell.files.input.readers.file import FRAGMENT_BYTES, FRAGMENT_ROWS, File


class _Array:
    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._stream, self.name = stream, name
        is_first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        self._shape, self._is_fortran, self._dtype = read_header(stream)
        self.rows = self._shape[0] if self._shape else None
        self.row_bytes = self._dtype.itemsize * math.prod(self._shape[1:])

    def fragments(self, size: int) -> Iterator[dict[str, np.ndarray]]:
        if self._dtype.hasobject:
            raise InputError(
                f"{self.name!r} holds pickled objects, which could run code. "
                "Save it with a plain dtype, as array.astype(str) gives."
            )
        if self.rows is None or not self.row_bytes:
            raise InputError(f"{self.name!r} has the shape {self._shape}, and so no rows.")
        # In Fortran order, each row is spread over the whole file.
        whole = self._read(self.rows).reshape(self._shape[::-1]).T if self._is_fortran else None
        for start in range(0, max(self.rows, 1), size):
            if whole is None:
                rows = self._read(min(size, self.rows - start)).reshape(-1, *self._shape[1:])
            else:
                rows = whole[start : start + size]
            rows = rows.astype(rows.dtype.newbyteorder("="), copy=False)
            yield {name: rows[name] for name in rows.dtype.names or ()} or {self.name: rows}

    def _read(self, rows: int) -> np.ndarray:
        data, size = bytearray(), rows * self.row_bytes
        # In steps, as the header may claim more than there is.
        while len(data) < size and (
            more := self._stream.read(min(size - len(data), FRAGMENT_BYTES))
        ):
            data += more
        if len(data) < size:
            raise InputError(f"it ends before its {self.rows:,} rows do. Was it cut short?")
        return np.frombuffer(data, self._dtype)


def read_npy(file: File) -> Iterator[pa.Table]:
    return _tables([_Array(file.stream, "input")], file)


def read_npz(file: File) -> Iterator[pa.Table]:
    archive = file.enter_context(zipfile.ZipFile(file.seekable))
    arrays = [
        _Array(file.enter_context(archive.open(name)), name.removesuffix(".npy"))
        for name in archive.namelist()
        if name.endswith(".npy")
    ]
    if not arrays:
        raise InputError("it is a zip file with no arrays or sheets in it. Unpack it first.")
    names = selection.reach(file.plan.asked_columns, [array.name for array in arrays])
    asked = [array for array in arrays if array.name in names]
    if len(lengths := {array.rows for array in asked or arrays}) > 1:
        listed = ", ".join(f"{array.name} has {array.rows or 0:,}" for array in arrays)
        raise InputError(f"its arrays differ in rows: {listed}. Choose with --column.")
    if others := [array.name for array in arrays if array.rows not in lengths]:
        file.note(f"Arrays of another length were left out: {', '.join(others)}.")
    return _tables([array for array in arrays if array.rows in lengths], file)


def _tables(arrays: list[_Array], file: File) -> Iterator[pa.Table]:
    file.rows = arrays[0].rows
    size = min(FRAGMENT_ROWS, FRAGMENT_BYTES // (1 + sum(array.row_bytes for array in arrays)) + 1)
    for fragments in zip(*(array.fragments(size) for array in arrays), strict=True):
        fields = {name: field for fragment in fragments for name, field in fragment.items()}
        if len(fields) < sum(map(len, fragments)):
            raise InputError("two of its columns have the same name.")
        rows = len(next(iter(fields.values())))
        unused = dict.fromkeys(fields.keys() - file.used(list(fields)), pa.nulls(rows))
        yield tables.of(fields | unused, rows, {})
