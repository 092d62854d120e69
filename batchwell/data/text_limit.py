"""How long a text a model takes, with all that a caller needs to measure one."""

import zlib
from collections.abc import Container
from typing import Self

import msgspec

from batchwell.data.formats import Format
from batchwell.errors import InputError

VERSION = 1
PARAM = "batchwell:text_limit"
"""A file job's section with this parameter is not run. Its output is the model's `TextLimit`."""
KINDS = ("embed", "classify", "entities", "zero-shot", "generate", "chat")
"""Those that have one."""
MARK = "batchwelltext"
"""Stands for the text while a template is filled."""


def require_not_asked(params: Container[str]) -> None:
    """For a caller's parameters that will go with sections, which are answered if they ask."""
    if PARAM in params:
        raise InputError(f"The parameter {PARAM!r} is reserved.")


class TextLimit(msgspec.Struct, frozen=True, kw_only=True):
    """A text is whole if `before + text + after` has at most `tokens`, adding no special ones."""

    version: int = VERSION
    tokenizer: str
    """As the library `tokenizers` saves it."""
    tokens: int
    before: str = ""
    after: str = ""
    spells_special: bool = False
    """Whether a special token's spelling in a text is ordinary text. `tokenizer` omits that."""

    def packed(self) -> bytes:
        return zlib.compress(msgspec.json.encode(self), 1)

    @classmethod
    def unpacked(cls, data: bytes) -> Self:
        return Format("tokenizer", VERSION, cls).load(zlib.decompress(data))
