"""Reads the metadata at the start of a GGUF file.

The `gguf` package takes seconds over a vocabulary, as it makes an array of each token.
"""

import mmap
import struct
from pathlib import Path
from typing import Any

from batchwell.errors import ModelLoadError

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}


def metadata(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            magic, version, _, entries = _unpack(data, "4sIQQ")
            if magic != b"GGUF" or version < 2:
                raise ValueError
            return {
                _value(data, _STRING): _value(data, *_unpack(data, "I")) for _ in range(entries)
            }
    except (ValueError, KeyError, OverflowError, struct.error):
        raise ModelLoadError(f"{path} is not a GGUF file, or is cut short.") from None


def _value(data: mmap.mmap, type: int) -> Any:
    if type == _STRING:
        return data.read(*_unpack(data, "Q")).decode(errors="replace")
    if type == _ARRAY:
        inner, count = _unpack(data, "IQ")
        return [_value(data, inner) for _ in range(count)]
    return _unpack(data, _NUMBERS[type])[0]


def _unpack(data: mmap.mmap, layout: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{layout}", data.read(struct.calcsize(f"<{layout}")))
