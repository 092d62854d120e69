"""The protocol's tensors as arrays, and back. A BYTES tensor is an array of objects."""

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tritonclient.utils import serialize_byte_tensor, triton_to_np_dtype

from batchwell.api.refusals import wrong
from batchwell.data.signature import Tensor
from client.gateway import numbers

BYTES = "BYTES"
_INTEGERS = [f"{kind}{bits}" for kind in ("UINT", "INT") for bits in (8, 16, 32, 64)]
NAMES = ("BOOL", *_INTEGERS, "FP16", "FP32", "FP64", "BF16", BYTES)

_DTYPES = {name: np.dtype(triton_to_np_dtype(name)) for name in NAMES}
_BY_DTYPE = {dtype.name: name for name, dtype in _DTYPES.items()} | {"str": BYTES, "bytes": BYTES}
_LENGTH = struct.Struct("<I")
_MAX_AXES = 32
# A tensor with no elements can claim any shape, and whoever walks its rows would pay for that.
_MAX_EMPTY = 2**16


class Given(NamedTuple):
    """An input as it was sent."""

    name: str
    datatype: str
    shape: Sequence[int]
    data: list[Any] | bytes | memoryview


def name_of(dtype: str | None) -> str:
    """Numbers of an unknown or unlisted type travel as FP32."""
    return _BY_DTYPE.get(dtype or "", "FP32")


def empty(tensor: Tensor) -> NDArray[Any]:
    """An array of the tensor's type and shape, with no rows."""
    sizes = (max(size, 0) for size in (tensor.shape or [])[1:])
    return np.empty((0, *sizes), _DTYPES[name_of(tensor.dtype)])


def whole_body(tensor: Tensor, body: bytearray) -> Given | None:
    """An input that came with no shape. It is one row, unless the sizes of a row are all known."""
    if (datatype := name_of(tensor.dtype)) == BYTES:
        return Given(tensor.name, BYTES, [1], [bytes(body)])
    if not tensor.shape or (unknown := tensor.shape[1:].count(-1)) > 1:
        return None
    shape = [1, *tensor.shape[1:]] if unknown else tensor.shape
    step = _DTYPES[datatype].itemsize * abs(math.prod(shape)) or 1
    sizes = [len(body) // step if size < 0 else size for size in shape]
    return Given(tensor.name, datatype, sizes, memoryview(body))


def decode(tensor: Given, field: str) -> NDArray[Any]:
    _, datatype, shape, data = tensor
    if datatype not in NAMES:
        raise wrong(f"{field}.datatype", f"it must be one of {', '.join(NAMES)}.")
    if not 0 < len(shape) <= _MAX_AXES or min(shape) < 0:
        raise wrong(f"{field}.shape", f"it must be 1 to {_MAX_AXES} sizes, with the rows first.")
    if not (size := math.prod(shape)) and math.prod(filter(None, shape)) > _MAX_EMPTY:
        raise wrong(f"{field}.shape", "it is too large for a tensor with no elements.")
    try:
        found = _listed(data, datatype) if isinstance(data, list) else _raw(data, datatype, size)
    except (ValueError, struct.error):
        what = f"row {_bad_row(data, tensor)}" if isinstance(data, list) else "it"
        problem = f"{what} does not hold whole, valid {datatype} values."
        raise wrong(f"{field}.data", problem) from None
    if found.size != size or (found.ndim > 1 and found.shape != tuple(shape)):
        raise wrong(f"{field}.shape", f"{list(shape)} does not fit the values that were sent.")
    return found.reshape(shape)


def _bad_row(data: list[Any], tensor: Given) -> int:
    place = numbers.first_misfit(data, lambda some: _listed(some, tensor.datatype))
    is_flat = len(data) != tensor.shape[0]
    return place // (math.prod(tensor.shape[1:]) or 1) if is_flat else place


def _listed(data: list[Any], datatype: str) -> NDArray[Any]:
    if datatype != BYTES:
        return numbers.array(data, _DTYPES["FP32" if datatype == "BF16" else datatype])
    items, shape = numbers.flatten(data)
    if not set(map(type, items)) <= {str, bytes}:
        raise ValueError
    encoded = [each.encode() if isinstance(each, str) else each for each in items]
    return np.array(encoded, object).reshape(shape)


def _raw(data: bytes | memoryview, datatype: str, size: int) -> NDArray[Any]:
    if datatype == "BF16":  # Workers get float32, as NumPy itself has no bfloat16.
        return np.frombuffer(data, _DTYPES[datatype]).astype(np.float32)
    if datatype == "BOOL":
        return np.frombuffer(data, np.uint8) != 0
    if datatype != BYTES:
        return np.frombuffer(data, _DTYPES[datatype])
    # Unlike tritonclient's parser, this loop stops once there are more items than the shape has.
    items: list[bytes] = []
    end = 0
    while end < len(data) and len(items) <= size:
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        items.append(bytes(data[start:end]))
    if end > len(data):
        raise ValueError
    return np.array(items, object)


def raw(array: NDArray[Any]) -> bytes:
    if (datatype := name_of(array.dtype.name)) != BYTES:
        return array.astype(_DTYPES[datatype], copy=False).tobytes()
    return serialize_byte_tensor(array).item() if array.size else b""


def listed(array: NDArray[Any], name: str) -> Any:
    """For JSON, in row-major order."""
    if array.dtype != object:
        return array.ravel()
    try:
        return [each.decode() if isinstance(each, bytes) else each for each in array.ravel()]
    except UnicodeDecodeError:
        raise wrong("outputs", f"{name!r} is not UTF-8. Ask for it as binary_data.") from None
