"""A job's output, and the files beside it. The output takes its name only when it is whole."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import pyarrow as pa

from batchwell.errors import InputError
from batchwell.files.arrow import tables
from batchwell.files.arrow.tables import ERROR
from batchwell.files.output import layout, number_types, writers
from batchwell.files.output.checkpoint import STAGED
from batchwell.files.output.manifest import Manifest
from batchwell.files.output.writers import Rows
from batchwell.files.plan import Plan
from batchwell.storage.places import Place

PART_BYTES = 2**29

_FIRST_PART = "part-00000.parquet"
_PART = re.compile(r"part-\d{5,}\.parquet|\.DS_Store|")
# Of a manifest, a file of digests, an error file, and a batch's error file.
_OUR_STARTS = (b'{\n  "version"', b'{"version":', b'{"row":', b'{"id":"batch_req_')
_CODECS = {".gz": "gzip", ".zst": "zstd"}
_CHOICES = ".parquet, .jsonl, .csv, .tsv or .npy, or with / for a folder of Parquet parts"


class Destination:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        named = Place.at(plan.output)
        # A symbolic link is followed, and not replaced.
        place = named.with_path(os.path.realpath(named.path)) if named.is_local else named
        self.place = place
        self.partial = place.with_path(f"{place.path}.partial")
        self._staged = self.partial / STAGED
        self.manifest = place.with_path(f"{place.path}.manifest.json")
        self.errors = place.with_path(f"{place.path}.errors.jsonl")
        self.digests = place.with_path(f"{place.path}.digests")
        self.staged_digests = self.partial / f"{STAGED}.digests"
        name = PurePosixPath(named.name.lower())
        self._is_folder = plan.output.endswith("/") or (not name.suffix and plan.output != "-")
        self.codec = None if self._is_folder else _CODECS.get(name.suffix)
        suffix = PurePosixPath(name.stem).suffix if self.codec else name.suffix
        formats: dict[str, Callable[[Rows, BinaryIO], None]] = {
            ".jsonl": writers.json_lines,
            ".ndjson": writers.json_lines,
            ".csv": partial(writers.csv, delimiter=",", is_exact=plan.exact_csv),
            ".tsv": partial(writers.csv, delimiter="\t", is_exact=plan.exact_csv),
        }
        if not self.codec:
            formats |= {".parquet": writers.parquet, ".npy": writers.array}
        if not (self._is_folder or suffix in formats):
            raise InputError(f"Cannot write {plan.output}. End the output's name with {_CHOICES}.")
        self._write = writers.parquet if self._is_folder else formats[suffix]
        self.suffix, self.is_exact_csv = ".parquet" if self._is_folder else suffix, plan.exact_csv
        self.keeps_input = self._write is not writers.array

    def require_free(self) -> None:
        for place in (self.manifest, self.errors, self.digests):
            info = place.info()
            if info and (info["type"] == "directory" or not _is_ours(place)):
                raise InputError(f"{place} is in the way, and no job made it. Move it.")
        if (info := self.place.info()) is None:
            return
        if info["type"] == "directory":
            names = self.place.names()
            if not self._is_folder or not all(map(_PART.fullmatch, names)):
                raise InputError(f"{self.place} is a folder that no job made. Name a new output.")
            path = Path(self.place.path)
            if self.place.is_local and (path.is_mount() or path == Path.cwd()):
                raise InputError(f"{self.place} cannot be replaced. Name a new folder inside it.")
            if not any(names):
                return
        if self._plan.update and self.manifest.info() is None:
            raise InputError(
                f"Cannot update {self.place}: {self.manifest.name}, which says what made it, is "
                "missing. To replace it, give --overwrite in place of --update."
            )
        if not (self._plan.overwrite or self._plan.update):
            raise InputError(
                f"{self.place} exists already. To replace it, give --overwrite. To compute only "
                "the rows that it lacks, give --update."
            )

    def files(self, is_staged: bool = False) -> list[Place]:
        """Those that the output has, in order."""
        place = self._staged if is_staged else self.place
        if not self._is_folder:
            return [place] if place.info() else []
        names = [name for name in place.names() if name.endswith(".parquet")]
        return [place / name for name in sorted(names, key=lambda name: (len(name), name))]

    def output_columns(self, schema: pa.Schema) -> list[str]:
        return list(layout.outputs(tables.empty(schema), self._plan.output_column))

    def require_fit(self, schema: pa.Schema) -> None:
        """Raises if rows like these cannot be written."""
        laid_out = self._laid_out(tables.empty(schema)).schema
        if self._write is writers.array:
            writers.array_form(laid_out)

    def write(self, rows: Rows) -> None:
        """Write the output to its staging place, in the checkpoint's folder."""
        schema = self._laid_out(tables.empty(rows.schema)).schema
        final = Rows(schema, lambda: map(self._laid_out, rows.tables()), rows.note)
        if self._write is writers.parquet and self.place.is_local:
            # Writing keeps pace with the job, and starts again only if a number is too long.
            with suppress(number_types.NotFloatError):
                self._stage(final.as_floats())
                return
            self._staged.remove()
        self._stage(final)

    def _stage(self, final: Rows) -> None:
        if not self._is_folder:
            self._write_file(final, self._staged)
            return
        final = final.typed()  # Once, so that all the parts have one schema.
        self._staged.make_folder()
        for number, part in enumerate(_parts(iter(final.tables()))):
            place = self._staged / f"part-{number:05}.parquet"
            self._write_file(final._replace(tables=partial(iter, part)), place)

    def write_errors(self, parts: Iterable[pa.Table]) -> None:
        staged = self.partial / f"{STAGED}.errors"
        with staged.writer() as file:
            for part in parts:
                file.writelines(self._error_lines(part))
        staged.move_to(self.errors)

    def has_arrived(self) -> bool:
        """Whether `publish` has begun to move a complete staged output to its final name."""
        first = self._staged / _FIRST_PART if self._is_folder else self._staged
        return self.place.info() is not None and first.info() is None

    def publish(self, manifest: Manifest) -> None:
        """Safe to repeat after a crash at any step."""
        staged = self._staged
        if staged.info():
            self.manifest.remove()
            self.digests.remove()
            if self._is_folder:
                self._move_folder(staged)
            else:
                staged.move_to(self.place)
        if self.staged_digests.info():
            self.staged_digests.move_to(self.digests)
        manifest.save(self.manifest)

    def _move_folder(self, staged: Place) -> None:
        if self.place.is_local:
            if self.place.info():
                self.place.move_to(self.partial / f"{STAGED}.old")
            staged.move_to(self.place)
            return
        # An object store cannot rename a folder. Old parts are removed before the first moves.
        if (staged / _FIRST_PART).info():
            self.place.remove()
        for name in sorted(staged.names()):
            (staged / name).move_to(self.place / name)

    def _write_file(self, rows: Rows, place: Place) -> None:
        with ExitStack() as stack:
            file = stack.enter_context(place.writer())
            if self.codec:
                file = stack.enter_context(pa.CompressedOutputStream(file, self.codec))
            try:
                self._write(rows, file)
            except (pa.ArrowException, OverflowError, TypeError) as error:
                raise InputError(
                    f"A column cannot be written to {self.place}: {error}. Choose another format, "
                    "or leave the column out with --keep."
                ) from error

    def _error_lines(self, table: pa.Table) -> Iterable[bytes]:
        return table[ERROR].drop_null().to_pylist()

    def _laid_out(self, table: pa.Table) -> pa.Table:
        return layout.laid_out(table, self._plan)


def _is_ours(place: Place) -> bool:
    with place.reader() as file:
        return file.read(max(map(len, _OUR_STARTS))).startswith(_OUR_STARTS)


def _parts(rest: Iterator[pa.Table]) -> Iterator[Iterator[pa.Table]]:
    """Group tables into part files, at least one. Exhaust each group before the next."""

    def part(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        room = PART_BYTES
        for table in tables:
            yield table
            if (room := room - table.nbytes) <= 0:
                return

    yield part(rest)
    for first in rest:
        yield part(chain([first], rest))
