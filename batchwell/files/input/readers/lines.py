"""Plain text with a row on each line. A blank line is an empty row, so line numbers hold."""

from collections.abc import Iterator
from itertools import repeat

import pyarrow as pa

from batchwell.errors import InputError
from batchwell.files.arrow import tables
from batchwell.files.input.readers.file import FRAGMENT_ROWS, File


def read(file: File) -> Iterator[pa.Table]:
    if not file.text.head:
        raise InputError("it is empty.")
    return read_any(file)


def read_any(file: File) -> Iterator[pa.Table]:
    """Even if there are none."""
    text = file.text
    rows: list[str] = []
    blocks_read = 1
    for row in _without_last_blanks(text.lines()):
        rows.append(row)
        if text.blocks_read != blocks_read or len(rows) == FRAGMENT_ROWS:
            blocks_read = text.blocks_read
            yield tables.of({"text": rows}, len(rows), {})
            rows = []
    yield tables.of({"text": rows}, len(rows), {})


def _without_last_blanks(lines: Iterator[str]) -> Iterator[str]:
    blanks = 0
    for line in lines:
        if line.isspace():
            blanks += 1
            continue
        if blanks:
            yield from repeat("", blanks)
            blanks = 0
        yield line.rstrip("\r\n")
