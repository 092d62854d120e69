"""A digest of what the model gets for each row. Stored outputs depend on these staying the same."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from hashlib import sha256
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from batchwell.config.roots import Roots
from batchwell.data import wire
from batchwell.errors import BatchwellError
from batchwell.files.arrow import cells
from batchwell.files.input.file_rows import AT_ONCE
from batchwell.files.input.listing import entry_of
from batchwell.files.input.section import Section
from batchwell.storage.places import Place

SIZE = 16

Digests = list[bytes | None]
"""None for a row that is not sent, or whose file cannot be seen from here."""

# No UTF-8 text begins with one of these bytes, so only a text is hashed without a mark.
_BYTES, _VALUE, _ARRAY, _FILE, _NAMED, _SEVERAL = (bytes([n]) for n in range(0xF8, 0xFE))


def of(section: Section, roots: Roots | None = None) -> Digests:
    """`roots` limits the files that may be looked at, if they are sent by reference."""
    columns = {name: _of_column(column, roots) for name, column in section.inputs.items()}
    if (found := columns.get(None)) is None:
        names = _NAMED + wire.dumps(list(columns))
        found = [_joined(names, row) for row in zip(*columns.values(), strict=True)]
    if np.array_equal(section.sent, np.arange(section.rows)):
        return found
    by_row: Digests = [None] * section.rows
    for at, inputs in groupby(zip(section.sent.tolist(), found, strict=True), itemgetter(0)):
        first, *others = map(itemgetter(1), inputs)
        by_row[at] = _joined(_SEVERAL, [first, *others]) if others else first
    return by_row


def _of_column(column: pa.Array | list[Any], roots: Roots | None) -> Digests:
    if isinstance(column, list) and any(isinstance(value, wire.FileName) for value in column):
        with ThreadPoolExecutor(AT_ONCE) as threads:  # An object store answers slowly.
            return _hashed(threads.map(partial(_of_reference, roots=roots), column))
    if isinstance(column, list):
        return _hashed(map(_encoded, column))
    if column.type == pa.string() and not column.null_count:
        return _hashed(column.view(pa.binary()).to_pylist())
    if (numbers := cells.as_numpy(column.drop_null())) is not None:
        rows = _of_numbers(numbers)
        return _hashed(next(rows) if ok else _encoded(None) for ok in column.is_valid().to_pylist())
    return _hashed(map(_encoded, cells.values(column)))


def _of_numbers(numbers: np.ndarray) -> Iterator[bytes]:
    head = _ARRAY + f"{numbers.dtype.str}{numbers.shape[1:]}".encode()
    return (head + row.tobytes() for row in numbers)


def _encoded(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, bytes):
        return _BYTES + value
    # Numbers are an array in one section, and not in another that has a value of a different form.
    kinds = set(map(type, value if isinstance(value, list) else [value]))
    if len(kinds) == 1 and (kind := kinds.pop()) in (int, float, bool):
        with suppress(OverflowError):
            return next(_of_numbers(np.array([value], kind)))
    return _VALUE + wire.dumps(value)


def _of_reference(name: Any, roots: Roots | None) -> bytes | None:
    """Only its worker reads the file, so it is known by its place, size and time or ETag."""
    if not isinstance(name, wire.FileName):
        return _encoded(name)
    with suppress(BatchwellError):
        place = Place.at(roots.require(name.location) if roots else name.location)
        if (entry := entry_of(place.location, place.info() or {})).stamp:
            return _FILE + ascii((*entry, name.encoding)).encode()
    return None


def _hashed(values: Iterable[bytes | None]) -> Digests:
    return [None if value is None else sha256(value).digest()[:SIZE] for value in values]


def _joined(mark: bytes, digests: Iterable[Any]) -> bytes | None:
    parts = [mark, *digests]
    return None if None in parts else sha256(b"".join(parts)).digest()[:SIZE]
