"""Why rows have failed: their lines of the error file, and a count of each distinct cause."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter

import msgspec
import pyarrow as pa

from batchwell.errors import BatchwellError
from batchwell.files.arrow.tables import ERROR

# A message may quote its row, and so differ for each of millions. Later causes are not counted.
_MOST_CAUSES = 10_000
_SHOWN_CHARACTERS = 500
_FRAME = re.compile(r'^[ |]+File ".*', re.MULTILINE)
_PARTICULARS = re.compile(r"\d+|(?<!\w)'[^']*'|\"[^\"]*\"")


class RowFailure(msgspec.Struct, omit_defaults=True):
    row: int
    error: str
    cause: str
    input: str | None
    traceback: str | None = None
    same_as: int | None = None
    """The earlier row that has this cause's traceback."""


@dataclass
class Cause:
    first: RowFailure
    rows: int = 0


_decode = msgspec.json.Decoder(RowFailure).decode


def failures(parts: Iterable[pa.Table]) -> Iterator[RowFailure]:
    return (_decode(line) for part in parts for line in part[ERROR].drop_null().to_pylist())


class Causes:
    def __init__(self, earlier: Iterable[RowFailure] = ()) -> None:
        self._by_key: dict[tuple[str, ...], Cause] = {}
        self._by_first_row: dict[int | None, Cause] = {}
        for failure in earlier:
            self._count(failure)

    def line(self, row: int, error: BatchwellError, input: str | None) -> bytes:
        """Count a failure, and give its line. Only the first of each cause has the traceback."""
        failure = RowFailure(row, type(error).__name__, str(error), input, error.traceback)
        if (first := self._count(failure).first) is not failure and failure.traceback:
            failure.traceback, failure.same_as = None, first.row
        return msgspec.json.encode(failure) + b"\n"

    def commonest(self) -> Cause:
        return max(self._by_key.values(), key=attrgetter("rows"))

    def __str__(self) -> str:
        cause = self.commonest()
        rows = f"{cause.rows:,} rows, first row" if cause.rows > 1 else "row"
        lead = "The commonest cause" if len(self._by_key) > 1 else "The cause"
        return f"{lead} ({rows} {cause.first.row}): {cause.first.cause[:_SHOWN_CHARACTERS]}"

    def _count(self, failure: RowFailure) -> Cause:
        key = _key(failure)
        if not (cause := self._by_first_row.get(failure.same_as) or self._by_key.get(key)):
            cause = Cause(failure)
            if len(self._by_key) < _MOST_CAUSES:
                self._by_key[key] = self._by_first_row[failure.row] = cause
        cause.rows += 1
        return cause


def _key(failure: RowFailure) -> tuple[str, ...]:
    """One cause is one exception from one place, or else one message but for what it quotes."""
    if failure.traceback:
        return (*failure.cause.split(":", 2)[:2], *_FRAME.findall(failure.traceback))
    return failure.error, _PARTICULARS.sub("", failure.cause[:_SHOWN_CHARACTERS])
