"""A job's input as one stream of rows, whatever files it is in."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache
from typing import BinaryIO, Protocol
from urllib.parse import unquote

import pyarrow as pa

from batchwell.config.roots import Roots
from batchwell.data.failures import prefixed
from batchwell.errors import BatchwellError, InputError
from batchwell.files.arrow import columns, tables
from batchwell.files.input.listing import Listing
from batchwell.files.input.readers import formats
from batchwell.files.input.readers.file import FRAGMENT_ROWS, File
from batchwell.files.input.stdin import Stdin
from batchwell.files.plan import STDIN, Plan
from batchwell.storage.places import Place

Fragments = Generator[pa.Table, None, None]
Position = list[str] | None
"""The key of the last committed row, where rows may have come or gone by the next run."""

_FRAGMENTS_AHEAD = 4
# A report holds few notes, and one that every file gets must leave room for others.
_FILES_PER_NOTE = 3


class RowSource(Protocol):
    """Where a job's rows come from."""

    estimate: int | None
    """An estimate of the total rows, which is exact once all are read."""
    is_in_memory: bool = False
    has_file_rows: bool
    folder: Place
    """Where the relative paths in the rows start."""
    roots: Roots | None
    note: Callable[[str], None]
    check: Callable[[], None]
    """Raises if the job is to stop."""

    def fragments(self) -> Fragments:
        """The rows as small tables, any of which may be empty. Each call starts from the first."""

    def fragments_after(self, rows: int) -> Fragments | None:
        """The rows that an earlier run did not commit. None if they are found by counting."""
        return None


class ResumableSource(RowSource, Protocol):
    """One that a later run can know again, and go on reading."""

    def fingerprint(self) -> str: ...

    def matches(self, fingerprint: str) -> bool:
        """Whether this is the input that an earlier run read. Call it before reading any rows."""

    def position(self, rows: int) -> Position:
        """Where it is after this many rows, which are about to be committed."""
        return None

    def resume_after(self, position: Position) -> bool:
        """False if it cannot find that place again."""
        return True


class Source(ResumableSource):
    """Files, or standard input."""

    def __init__(
        self,
        plan: Plan,
        output: Place | None = None,
        roots: Roots | None = None,
        note: Callable[[str], None] = lambda text: None,
        check: Callable[[], None] = lambda: None,
        transcribes: Callable[[], bool] = lambda: False,
    ) -> None:
        """`check` is called while standard input is silent, and may raise.

        `transcribes` is asked about the model only if recordings lie among other files.
        """
        self._plan, self.roots, self.note, self.check = plan, roots, note, check
        output = output or Place.at(plan.output)
        is_stdin = plan.input == [STDIN]
        self._input = Stdin(check) if is_stdin else Listing(plan, output, roots, note, transcribes)
        self.has_file_rows, self.folder = self._input.has_file_rows, self._input.folder
        self.is_one_file = isinstance(self._input, Listing) and self._input.is_one_file
        self._fingerprint: str | None = None
        self._spellings = columns.Spellings()
        self._notes: Counter[str] = Counter()
        self._rows_read = 0
        self.estimate: int | None = None

    def fingerprint(self) -> str:
        if isinstance(self._input, Stdin):
            return self._input.fingerprint
        self._fingerprint = self._fingerprint or self._input.fingerprint()
        return self._fingerprint

    def matches(self, fingerprint: str) -> bool:
        if isinstance(self._input, Stdin):
            self._input.catch_up(fingerprint)
        return self.fingerprint() == fingerprint

    def fragments(self) -> Fragments:
        """Standard input can be read only once."""
        self._rows_read, self._notes = 0, Counter()
        if isinstance(self._input, Stdin):
            if self._plan.format == "files":
                raise InputError("--format files needs a folder. For a list of paths, use --paths.")
            for fragment, _ in self._read(self._input.reader(), "Standard input"):
                yield fragment
        elif self._input.has_file_rows:
            yield from self._paths(self._input)
        else:
            yield from _prefetched(self._tables(self._input))
        self.estimate = self._rows_read

    def _paths(self, listing: Listing) -> Fragments:
        self.estimate = self._rows_read = len(listing.entries)
        names = map(listing.name, listing.entries)
        while some := list(itertools.islice(names, FRAGMENT_ROWS)):
            yield tables.of({"path": some}, len(some), {})

    def _tables(self, listing: Listing) -> Fragments:
        all_bytes, bytes_before = sum(entry.size for entry in listing.entries), 0
        for entry in listing.entries:
            if not entry.size and all_bytes:
                continue
            place, rows_before = listing.folder.with_path(entry.path), self._rows_read
            path = place.path if place.is_local else None
            for fragment, file in self._read(place.reader(), str(place), path):
                # Extrapolate the total rows from the share of the bytes that has been read.
                rows = self._rows_read if file.rows is None else rows_before + file.rows
                size = bytes_before + (file.bytes_read if file.rows is None else entry.size)
                self.estimate = rows * all_bytes // size if size and all_bytes else None
                yield _with_partition(fragment, listing.name(entry))
            listing.require_unchanged(entry)
            bytes_before += entry.size

    def _read(
        self, raw: BinaryIO, name: str, path: str | None = None
    ) -> Iterator[tuple[pa.Table, File]]:
        @cache
        def note(text: str) -> None:
            self._notes[text] += 1
            is_named = self._notes[text] <= _FILES_PER_NOTE
            self.note(f"{name.rpartition('/')[2] if is_named else 'More files'}: {text}")

        suffix = formats.suffix_of(name)
        with _naming(name), raw, File(raw, suffix, self._plan, note, path) as file:
            for fragment in formats.read(file):
                self._rows_read += len(fragment)
                yield self._respelled(fragment), file

    def _respelled(self, fragment: pa.Table) -> pa.Table:
        """A column keeps the spelling that it first had, from one file to the next."""
        names = tables.users_columns(fragment)
        changes = self._spellings.changes(names)
        tables.require_few(len(self._spellings.names))
        if not changes:
            return fragment
        if tables.MENDED in fragment.column_names:
            rows = fragment[tables.MENDED].to_pylist()
            renamed = [some and [changes.get(name, name) for name in some] for some in rows]
            fragment = fragment.drop_columns(tables.MENDED).append_column(tables.MENDED, [renamed])
        return fragment.rename_columns(changes)


def _prefetched(fragments: Fragments) -> Fragments:
    """Read ahead on a thread, while the job waits for the disk or for Redis."""
    with closing(fragments), ThreadPoolExecutor(1, "reader") as thread:
        reads = deque(thread.submit(next, fragments, None) for _ in range(_FRAGMENTS_AHEAD))
        try:
            while (fragment := reads.popleft().result()) is not None:
                reads.append(thread.submit(next, fragments, None))
                yield fragment
        finally:
            thread.shutdown(cancel_futures=True)


def _with_partition(fragment: pa.Table, name: str) -> pa.Table:
    """Spark and pandas keep a column in the names of folders, as in lang=en/part-0.parquet."""
    for folder in name.split("/")[:-1]:
        column, _, value = map(unquote, folder.partition("="))
        if value and column not in fragment.column_names:
            text = None if value == "__HIVE_DEFAULT_PARTITION__" else value
            values = pa.repeat(pa.scalar(text, pa.string()), len(fragment))
            fragment = fragment.append_column(column, values)
    return fragment


@contextmanager
def _naming(name: str) -> Iterator[None]:
    """Put the file's name before a reader's error. A damaged file can raise any exception."""
    try:
        yield
    except InputError as error:
        raise prefixed(f"{name}: ", error) from None
    except BatchwellError:
        raise
    except pa.ArrowNotImplementedError as error:
        raise InputError(
            f"{name}: it has a type or an encoding that Arrow cannot read ({error}). "
            "Save that column as another type, such as text."
        ) from error
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip()[:200]}"
        raise InputError(
            f"{name}: it is damaged, or in another format ({cause}). Check it, or give --format."
        ) from error
