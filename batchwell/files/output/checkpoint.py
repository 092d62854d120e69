"""The folder OUTPUT.partial, in which a job keeps what it has committed.

manifest.json           rows are committed once its count includes them
<first>-<end>.arrow     those rows, as an Arrow stream; the last part's schema fits them all
output, output.digests  the output and its digests, until they are whole
lock                    held by the running job, on a local disk
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import pyarrow as pa
from filelock import lock_descriptor

from batchwell.errors import InputError, WireError
from batchwell.files.output import manifest
from batchwell.files.output.manifest import Manifest
from batchwell.storage.places import Place

STAGED = "output"

_MANIFEST, _LOCK = "manifest.json", "lock"
_PART = re.compile(r"(\d{12})-(\d{12})\.arrow")
_OURS = re.compile(
    rf"({_PART.pattern}|{_MANIFEST}|{_LOCK}|{STAGED}(\.errors|\.digests|\.old)?)(\.draft)?"
    r"|\.DS_Store|"
)


class Checkpoint(ExitStack):
    def __init__(self, folder: Place) -> None:
        super().__init__()
        self.folder = folder
        self.staged = folder / STAGED
        self.parts: list[str] = []
        self.schema = pa.schema([])

    def try_lock(self) -> bool:
        """False if another job holds the folder. An object store has no locks, so never there."""
        if others := [name for name in self.folder.names() if not _OURS.fullmatch(name)]:
            raise InputError(f"{self.folder} is in the way: it holds {others[0]}. Move it.")
        self.folder.make_folder()
        if not self.folder.is_local:
            return True
        with self.folder.reaching("write in"), ExitStack() as stack:
            lock = stack.enter_context(Path(self.folder.path, _LOCK).open("a"))
            with suppress(OSError):  # On a file system without locks, the job runs unlocked.
                if not lock_descriptor(lock.fileno(), blocking=False):
                    return False
            self.push(stack.pop_all())
        return True

    def load(self) -> Manifest | None:
        return manifest.load(self.folder / _MANIFEST)

    def save(self, state: Manifest) -> None:
        state.save(self.folder / _MANIFEST)

    def is_empty(self) -> bool:
        return not any(_PART.fullmatch(name) or name == STAGED for name in self.folder.names())

    def resume(self, rows: int, schema: pa.Schema) -> None:
        """Drop what was written beyond the committed rows. With no rows, `schema` is used."""
        self.parts = self._chain(rows)
        self._keep_only(self.parts)
        self.schema = self.read(-1).schema if self.parts else schema

    def roll_back(self, state: Manifest) -> None:
        self.save(state)
        self.resume(state.counts.rows, self.schema)

    def add(self, table: pa.Table, first_row: int) -> None:
        """The table's schema must fit the rows before it too."""
        self.schema, sink = table.schema, pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as stream:
            stream.write(table)
        self.parts.append(f"{first_row:012}-{first_row + len(table):012}.arrow")
        (self.folder / self.parts[-1]).put(sink.getvalue())

    def read(self, index: int) -> pa.Table:
        name = self.parts[index]
        data = (self.folder / name).read()
        first, end = map(int, name.removesuffix(".arrow").split("-"))
        with suppress(pa.ArrowException, OSError):
            if len(table := pa.ipc.open_stream(data).read_all()) == end - first:
                return table
        raise self._damaged(f"{name} cannot be read")

    def tables(self) -> Iterator[pa.Table]:
        return map(self.read, range(len(self.parts)))

    def clear(self) -> None:
        """The manifest goes first, so that it never counts rows that are gone."""
        (self.folder / _MANIFEST).remove()
        self._keep_only([])

    def remove(self) -> None:
        """The manifest goes last, so that a job that dies here can still finish."""
        self._keep_only([])
        (self.folder / _MANIFEST).remove()
        with suppress(OSError):  # NFS renames the open lock file, so the folder is not empty.
            self.folder.remove()

    def _keep_only(self, parts: list[str]) -> None:
        for name in set(self.folder.names()) - {*parts, _MANIFEST, _LOCK, ""}:
            (self.folder / name).remove()

    def _chain(self, rows: int) -> list[str]:
        parts = filter(None, map(_PART.fullmatch, self.folder.names()))
        by_end, chain = {int(part[2]): part for part in parts}, []
        while rows:
            if rows not in by_end:
                raise self._damaged(f"the part that ends at row {rows:,} is missing")
            chain.append(by_end[rows][0])
            rows = int(by_end[rows][1])
        return chain[::-1]

    def _damaged(self, what: str) -> WireError:
        return WireError(f"{self.folder} is damaged: {what}. To start again, give --restart.")
