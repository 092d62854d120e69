"""CSV and TSV. Every cell stays the text that it is."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from batchwell.errors import InputError
from batchwell.files.input.readers import header, regular_csv
from batchwell.files.input.readers.file import File
from batchwell.files.input.readers.grid import Grid
from batchwell.files.input.readers.header import Row
from batchwell.files.plan import Plan
from batchwell.storage.text import MAX_ROW_CHARACTERS, split_lines

_DELIMITERS = ",;\t|"
# For a file of one column, in which a comma is a comma. No decoder here makes this character.
_NO_DELIMITER = "\ud800"
_EXCELS_HINT = re.compile(r'"?sep=(.)"?\1*[\r\n]', re.IGNORECASE)
_NO_QUOTES = 'If no cell is quoted, give --no-quotes; if a quote is \\", give --backslash-quotes.'


class Dialect(NamedTuple):
    delimiter: str
    has_quotes: bool = True
    is_padded: bool = False
    """A space follows each delimiter."""
    has_backslashes: bool = False

    def parse(self, lines: Iterable[str]) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
        if self.has_backslashes:
            lines = map(_without_backslashes, lines)
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE,
            skipinitialspace=self.is_padded,
            strict=True,
        )


def _without_backslashes(line: str) -> str:
    return re.sub(r'\\([\\"])', lambda found: found[1].replace('"', '""'), line)


class Sample(NamedTuple):
    dialect: Dialect
    rows: list[Row]
    errors: int

    @property
    def evenness(self) -> float:
        """The share of its rows that have the same number of cells, if that is more than one."""
        widths = Counter(len(row.cells) for row in self.rows if len(row.cells) > 1)
        return max(widths.values(), default=0) / max(len(self.rows) + self.errors, 1)


def read(file: File) -> Iterator[pa.Table]:
    sample = _sniff(file)
    dialect, found = sample.dialect, header.find(sample.rows, file.plan, file.note)
    grid = Grid(found.names, file, "Quote the cells that hold the delimiter.")
    blocks = file.text.whole_lines()
    lines = _Lines(blocks)
    records = dialect.parse(lines)
    # Between two texts' own quotes, the rows of a TSV that quotes nothing would pass for one cell.
    doubts_quotes = dialect.delimiter == "\t" and file.plan.quotes is None
    for block in blocks:
        table = None
        if lines.count >= found.line and not (dialect.is_padded or dialect.has_backslashes):
            table = regular_csv.parse(block, found.names, dialect.delimiter, dialect.has_quotes)
        if table is not None and not (doubts_quotes and len(table) < _count_lines(block)):
            lines.count += _count_lines(block)
            yield table
            continue
        lines.waiting.extend(split_lines(block))
        while lines.waiting:
            blocks_read, line = file.text.blocks_read, lines.count + 1
            cells = _record(records, lines)
            if line <= found.line:
                continue
            if cells is None:
                grid.add_fault(f"Line {line} has a stray quote. {_NO_QUOTES}")
            else:
                if doubts_quotes and lines.count > line:
                    _refuse_swallowed_rows(cells, line, lines.count)
                grid.add(cells, line)
            if file.text.blocks_read != blocks_read:
                yield grid.take()
        yield grid.take()


class _Lines:
    """Those of one block, and of the next ones for as long as a quoted cell goes on."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks = blocks
        self.waiting: deque[str] = deque()
        self.count = 0

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        while not self.waiting:
            self.waiting.extend(split_lines(next(self._blocks)))
        self.count += 1
        return self.waiting.popleft()


def _record(records: Iterator[list[str]], lines: _Lines) -> list[str] | None:
    """None for a line with a stray quote."""
    line = lines.count + 1
    try:
        return next(records)
    except csv.Error as error:
        if lines.count == line and "end of data" not in str(error):
            return None
        # Nothing tells where the rows after this one begin.
        raise InputError(f"a quote on line {line} is not closed ({error}). {_NO_QUOTES}") from None


def _refuse_swallowed_rows(cells: list[str], first: int, last: int) -> None:
    if all(line.count("\t") == len(cells) - 1 for line in split_lines("\t".join(cells))):
        raise InputError(
            f"lines {first} to {last} could be one row with a quoted cell, or a row each. "
            "Give --quotes or --no-quotes."
        )


def _count_lines(block: str) -> int:
    lone_returns = block.count("\r") - block.count("\r\n") if "\r" in block else 0
    return block.count("\n") + lone_returns


def samples(file: File) -> list[Sample]:
    return [_sample(file.text.head, delimiter, file.plan) for delimiter in _DELIMITERS]


def _sniff(file: File) -> Sample:
    """The start of the file, in the dialect that fits it."""
    plan, head = file.plan, file.text.head
    hint = _EXCELS_HINT.match(head)
    if delimiter := plan.delimiter or (hint and hint[1]):
        sample = _sample(head, delimiter, plan)
        return sample._replace(rows=sample.rows[bool(hint) :])
    tried, lone = samples(file), _sample(head, _NO_DELIMITER, plan)
    named = [(sample, header.with_exact_names(sample.rows, plan)) for sample in tried]
    if wide := [sample for sample, row in named if row and len(row.cells) > 1]:
        return _evenest(wide, file)
    listed = [s for s in tried if (row := header.with_listed_names(s.rows, plan)) and row.span > 1]
    if any(row for _, row in named):
        # The header a,b is also the list of its own columns. In prose, a space follows a comma.
        even = [s for s in listed if s.evenness >= 0.5 and not s.dialect.is_padded]
        if listed and not even:
            file.note("Each line is read as one cell. To split it, give --delimiter.")
        return _evenest(even, file) if even else lone
    if listed:
        return _evenest(listed, file)
    likely = [s for s in tried if s.evenness >= 0.5 or (s.rows and s.rows[0].span > 1)]
    if lone.rows and header.usual_names(lone.rows[0]):
        # It may yet be a title such as "Review", above a header.
        likely = [s for s in likely if any(map(header.usual_names, s.rows[1:4]))]
    return _evenest(likely, file) if likely else lone


def _evenest(samples: list[Sample], file: File) -> Sample:
    best = max(sample.evenness for sample in samples)
    found = {s.dialect.delimiter: s for s in samples if s.evenness == best}
    if "\t" in found and "tsv" in (file.plan.format, file.suffix[1:]):
        return found["\t"]
    if len(found) > 1:
        choices = " or ".join(map(repr, found))
        raise InputError(f"its cells could be separated by {choices}. Give --delimiter.")
    return found.popitem()[1]


def _sample(head: str, delimiter: str, plan: Plan) -> Sample:
    sample = _parsed(
        head, Dialect(delimiter, plan.quotes is not False, False, plan.backslash_quotes)
    )
    starts = [cell[0] for row in sample.rows for cell in row.cells[1:] if cell]
    if delimiter != "\t" and starts[:1] == [" "] and starts.count(" ") > 0.8 * len(starts):
        sample = _parsed(head, sample.dialect._replace(is_padded=True))
    if delimiter == "\t" and plan.quotes is None and sample.errors:
        # Many programs write TSV with no quoting, so that a text may begin with a quote.
        bare = _parsed(head, Dialect(delimiter, has_quotes=False))
        return bare if bare.evenness > sample.evenness else sample
    return sample


def _parsed(head: str, dialect: Dialect) -> Sample:
    reader, errors = dialect.parse(split_lines(head)), 0
    rows: list[Row] = []
    with suppress(StopIteration):
        while len(rows) + errors < header.SAMPLE_ROWS:
            try:
                row = Row(reader.line_num + 1, next(reader))
                if row.span:
                    rows.append(row)
            except csv.Error as error:
                errors += "end of data" not in str(error)  # The head may end inside a cell.
    return Sample(dialect, rows, errors)
