"""Vectors in fewer bytes. Each is converted by itself, so that none depends on its neighbours."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from batchwell.errors import InputError

Precision = Literal["float32", "float16", "int8", "binary", "ubinary"]

_LARGEST_CODE = 127
_LARGEST_FLOAT16 = float(np.finfo(np.float16).max)


def quantized(vectors: NDArray[np.float32], precision: Precision) -> NDArray[Any]:
    if precision == "float32":
        return vectors
    if precision in ("binary", "ubinary"):
        bits = np.packbits(vectors > 0, axis=1)
        # sentence-transformers' signed form is each byte less 128, not the same bits read as int8.
        return bits if precision == "ubinary" else (bits ^ 128).view(np.int8)
    largest = np.abs(vectors).max(1, keepdims=True)
    if precision == "int8":
        return np.rint(vectors / np.where(largest, largest, 1) * _LARGEST_CODE).astype(np.int8)
    if (largest > _LARGEST_FLOAT16).any():
        raise InputError("its vector is too large for float16. Set normalize, or ask for float32.")
    return vectors.astype(np.float16)
