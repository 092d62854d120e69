"""The binary format of every message, payload and result. It can name no code to run.

    "BW" | version: u16 | length of the tree: u32 | tree | arrays          (little-endian)

The tree is MessagePack. An array stands in it as [dtype, shape, offset], and its raw bytes follow
the tree, aligned, so that reading an array copies nothing.
"""

import datetime
import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from enum import IntEnum
from functools import partial
from itertools import chain
from typing import Any
from uuid import UUID

import msgpack
import msgspec
import numpy as np
from numpy.typing import NDArray

from batchwell.data import series
from batchwell.data.batches import as_array
from batchwell.data.failures import Failure, RowError
from batchwell.data.formats import require_version
from batchwell.errors import BatchwellError, InputError, LimitError, WireError

MAGIC = b"BW"
VERSION = 1
MAX_NESTING = 100

Buffer = bytes | bytearray | memoryview

_PREFIX = struct.Struct("<2sHI")
_ALIGNMENT = 16
# An array with no bytes can claim any shape, and whoever walks its rows would pay for that.
_MAX_EMPTY_ITEMS = 2**24
_CONTAINERS = (list, tuple, dict)
_RAW_KINDS = "biufcmMSU"


class Reference(msgspec.Struct, frozen=True, array_like=True):
    """Encoded bytes that wait in Redis."""

    name: str
    size: int


class FileName(msgspec.Struct, frozen=True, array_like=True):
    """A row that the predictor's process reads from storage."""

    location: str
    encoding: str | None = None
    """None for the file's bytes. For its text, a codec's name or "auto"."""


class Parcel(msgspec.Struct, frozen=True, array_like=True):
    """A batch that stays encoded on its way. Each part is some rows, inline or by reference."""

    rows: int
    parts: list[bytes | Reference]
    errors: list[RowError] | None = None
    """The rows that the parts leave out, if the caller asked for a partial result."""
    truncated: list[int] = []
    """With `errors`: the rows of which the model saw only a part."""

    @property
    def size(self) -> int:
        return sum(part.size if isinstance(part, Reference) else len(part) for part in self.parts)

    def __repr__(self) -> str:
        # Celery puts a result's repr in events and logs.
        return f"{self.rows:,} row{'' if self.rows == 1 else 's'}"


class _Code(IntEnum):
    ARRAY = 1
    SCALAR = 2
    PARCEL = 3
    FILE_NAME = 4
    FAILURE = 5


_STRUCTS: dict[int, type] = {
    _Code.PARCEL: Parcel,
    _Code.FILE_NAME: FileName,
    _Code.FAILURE: Failure,
}


# Types that travel as their `str`. A datetime is also a date, so it comes first.
_TEXT_TYPES: dict[int, tuple[type, Callable[[str], Any]]] = {
    16: (datetime.datetime, datetime.datetime.fromisoformat),
    17: (datetime.date, datetime.date.fromisoformat),
    18: (datetime.time, datetime.time.fromisoformat),
    19: (Decimal, Decimal),
    20: (UUID, UUID),
}


def dumps(value: Any) -> bytes:
    return b"".join(buffers(value))


def buffers(value: Any) -> list[Buffer]:
    """The encoding, in buffers that share the memory of its arrays."""
    writer = _Writer()
    try:
        tree = msgpack.packb(value, default=writer.extend)
    except UnicodeEncodeError:
        raise InputError(
            "Text holds a lone surrogate, such as half an emoji, which is not valid Unicode. "
            "Clean it with text.encode(errors='replace').decode(), or send bytes."
        ) from None
    except BatchwellError:
        raise
    except (TypeError, OverflowError) as error:  # It was alone inside an array of objects.
        raise InputError(f"A value cannot be sent: {error}") from None
    except (ValueError, RecursionError) as error:
        raise LimitError(f"A value is too large, too deep, or holds itself: {error}") from None
    return [*_framed([tree]), *writer.buffers]


def frame(tree: Sequence[Buffer]) -> bytes:
    """The format around MessagePack that has been encoded already."""
    return b"".join(_framed(tree))


def _framed(tree: Sequence[Buffer]) -> list[Buffer]:
    length = sum(map(len, tree))
    head = _PREFIX.pack(MAGIC, VERSION, length)
    return [head, *tree, _padding(len(head) + length)]


def dumps_from_caller(value: Any) -> bytes:
    """Also refuses nesting that would overflow the stack of whatever walks the value next."""
    data, level = dumps(value), [value]
    for _ in range(MAX_NESTING + 1):
        if not any(issubclass(kind, _CONTAINERS) for kind in set(map(type, level))):
            return data
        level = list(chain.from_iterable(map(_contents, level)))
    raise LimitError(f"Lists and dicts may be nested {MAX_NESTING} deep, and no deeper.")


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple):
        return value
    return value.values() if isinstance(value, dict) else ()


def loads(data: Buffer) -> Any:
    """Arrays share the memory of `data` if it is writable, and are copies if it is not."""
    view = memoryview(data)
    if len(view) < _PREFIX.size or view[:2] != MAGIC:
        raise WireError("These bytes are not in Batchwell's format.")
    _, version, length = _PREFIX.unpack_from(view)
    require_version(version, VERSION, "message")
    end = _PREFIX.size + length
    arrays = view[end + len(_padding(end)) :]
    arrays = memoryview(bytearray(arrays)) if arrays.readonly else arrays
    unpack = partial(msgpack.unpackb, view[_PREFIX.size : end], strict_map_key=False)
    try:
        with suppress(TypeError):  # A key was a tuple. That is rare, and its hook is slow.
            return unpack(ext_hook=_Reader(arrays).restore)
        return unpack(ext_hook=_Reader(arrays).restore, object_pairs_hook=_with_tuple_keys)
    except Exception as error:
        # Not the error's own words, which may quote the caller's data.
        raise WireError(f"A message is damaged ({type(error).__name__}).") from None


def _with_tuple_keys(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    return {_as_key(key): value for key, value in pairs}


def _as_key(key: Any) -> Any:
    return tuple(map(_as_key, key)) if isinstance(key, list) else key


def weight(piece: Buffer) -> int:
    """How much a stream's piece counts toward the limits on unread pieces: 1, and 1 per 64 KiB."""
    return 1 + len(piece) // 2**16


def _padding(length: int) -> bytes:
    return bytes(-length % _ALIGNMENT)


class _Writer:
    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self._offset = 0

    def extend(self, value: Any) -> Any:
        """What MessagePack should write for a value that it does not know."""
        for code, kind in _STRUCTS.items():
            if isinstance(value, kind):
                return msgpack.ExtType(code, msgspec.msgpack.encode(value))
        is_scalar = isinstance(value, np.generic)
        array = as_array(np.asarray(value) if is_scalar else value)
        if array is not None:
            if array.dtype.kind not in _RAW_KINDS:
                return array.tolist()
            return msgpack.ExtType(_Code.SCALAR if is_scalar else _Code.ARRAY, self._place(array))
        for code, (kind, parse) in _TEXT_TYPES.items():
            if isinstance(value, kind):
                # A subclass may print what cannot be read back, as pandas's NaT does.
                with suppress(ValueError, ArithmeticError):
                    if type(value) is not kind:
                        parse(str(value))
                    return msgpack.ExtType(code, str(value).encode())
                break
        if isinstance(value, Mapping):
            return dict(value)
        if (column := series.plain(value)) is not value:  # In a later step of a chain.
            return column if isinstance(column, list) else self.extend(column)
        if isinstance(value, int):
            raise InputError("An integer does not fit in 64 bits. Send it as text.")
        raise InputError(
            f"Values of type {type(value).__name__} cannot be sent. Convert them to text, bytes, "
            "numbers, dates, lists, dicts, arrays, tensors or None."
        )

    def _place(self, array: NDArray[Any]) -> bytes:
        header = msgpack.packb([array.dtype.str, array.shape, self._offset])
        raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        padding = _padding(len(raw))
        self.buffers += [raw.data, padding]
        self._offset += len(raw) + len(padding)
        return header


class _Reader:
    def __init__(self, arrays: memoryview) -> None:
        self._arrays = arrays
        self._offset = 0

    def restore(self, code: int, data: bytes) -> Any:
        if code in _STRUCTS:
            return msgspec.msgpack.decode(data, type=_STRUCTS[code])
        if code == _Code.ARRAY:
            return self._array(data)
        if code == _Code.SCALAR:
            return self._array(data)[()]
        return _TEXT_TYPES[code][1](data.decode())

    def _array(self, header: bytes) -> NDArray[Any]:
        name, shape, offset = msgspec.msgpack.decode(header, type=tuple[str, list[int], int])
        dtype = np.dtype(name)
        # No two arrays share bytes, so copying them all costs no more than was sent.
        if dtype.kind not in _RAW_KINDS or min([offset - self._offset, *shape]) < 0:
            raise ValueError("an array's header is invalid")
        # A view, so a header that claims more than was sent fails without allocating.
        array = np.frombuffer(self._arrays, dtype, math.prod(shape), offset).reshape(shape)
        if not array.nbytes and math.prod(filter(None, shape)) > _MAX_EMPTY_ITEMS:
            raise ValueError("an empty array's shape is too large")
        self._offset = offset + array.nbytes
        return array
