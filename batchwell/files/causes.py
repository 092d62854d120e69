"""Why rows have failed: their lines of the error file, and a count of each distinct cause."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from operator import attrgetter

import msgspec
import pyarrow as pa

from batchwell.data import cause_counts
from batchwell.data.answer_schemas import quoted
from batchwell.data.cause_counts import CauseCount
from batchwell.errors import BatchwellError
from batchwell.files.arrow.tables import ERROR

# A message may quote its row, and so differ for each of millions. Later ones are not told apart.
_MOST_CAUSES, _MOST_MESSAGES = 1000, 100
_SHOWN_CHARACTERS = 500
_FRAME = re.compile(r'^[ |]+(File ".*)', re.MULTILINE)
_PARTICULARS = re.compile(r"\d+|(?<!\w)'[^']*'|\"[^\"]*\"")


class RowFailure(msgspec.Struct, omit_defaults=True):
    row: int
    error: str
    cause: str
    input: str | None
    cause_type: str | None = None
    traceback: str | None = None
    same_as: int | None = None
    """The earlier row whose line has the traceback."""
    answer: str | None = None
    """A language model's whole text, which `cause` does not repeat."""


_decode = msgspec.json.Decoder(RowFailure).decode


def failures(parts: Iterable[pa.Table]) -> Iterator[RowFailure]:
    return (_decode(line) for part in parts for line in part[ERROR].drop_null().to_pylist())


class Cause:
    """One exception from one place, or else one message but for the values that it quotes."""

    def __init__(self, first: RowFailure) -> None:
        self.first_row, self.traceback, self.rows = first.row, first.traceback, 0
        self._messages: Counter[str] = Counter()
        self._first_rows: dict[str, int] = {}

    def add(self, failure: RowFailure) -> None:
        self.rows += 1
        message = failure.cause[:_SHOWN_CHARACTERS]
        if message in self._messages or len(self._messages) < _MOST_MESSAGES:
            self._messages[message] += 1
            self._first_rows.setdefault(message, failure.row)

    def __str__(self) -> str:
        ((message, _),) = self._messages.most_common(1)
        rows = f"{self.rows:,} rows, such as row" if self.rows > 1 else "row"
        return f"({rows} {self._first_rows[message]}): {message}"


class Causes:
    def __init__(self, earlier: Iterable[RowFailure] = ()) -> None:
        self._by_key: dict[Hashable, Cause] = {}
        self._by_first_row: dict[int | None, Cause] = {}
        self._by_type: dict[str, tuple[int, int]] = {}
        for failure in earlier:
            self._count(failure)

    def line(self, row: int, error: BatchwellError, input: str | None) -> bytes:
        """Count a failure, and give its line. Only the first of each cause has the traceback."""
        name, cause = type(error).__name__, str(error).removesuffix(quoted(error.answer))
        failure = RowFailure(
            row, name, cause, input, error.cause_type, error.traceback, answer=error.answer
        )
        if (first_row := self._count(failure).first_row) != row and failure.traceback:
            failure.traceback, failure.same_as = None, first_row
        return msgspec.json.encode(failure) + b"\n"

    def again(self, row: int, line: bytes) -> bytes:
        """The line of a row that fails as the one with this `line` has."""
        failure = _decode(line)
        if failure.traceback:
            failure.traceback, failure.same_as = None, failure.row
        failure.row = row
        self._count(failure)
        return msgspec.json.encode(failure) + b"\n"

    def counts(self) -> list[CauseCount]:
        return cause_counts.merged(CauseCount(name, *each) for name, each in self._by_type.items())

    def commonest(self) -> Cause:
        return max(self._by_key.values(), key=attrgetter("rows"))

    def __str__(self) -> str:
        return f"The {'commonest ' * (len(self._by_key) > 1)}cause {self.commonest()}"

    def _count(self, failure: RowFailure) -> Cause:
        key, name = _key(failure), failure.cause_type or failure.error
        rows, first_row = self._by_type.get(name, (0, failure.row))
        self._by_type[name] = rows + 1, min(first_row, failure.row)
        if not (cause := self._by_first_row.get(failure.same_as) or self._by_key.get(key)):
            cause = Cause(failure)
            if len(self._by_key) < _MOST_CAUSES:
                self._by_key[key] = self._by_first_row[failure.row] = cause
        cause.add(failure)
        return cause


def _key(failure: RowFailure) -> Hashable:
    if failure.traceback:
        return failure.error, failure.cause_type, *_FRAME.findall(failure.traceback)
    return failure.error, _PARTICULARS.sub("", failure.cause[:_SHOWN_CHARACTERS])
