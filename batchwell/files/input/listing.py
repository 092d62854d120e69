"""The files that an input names, in order, and the fingerprint by which a job knows them again."""

import glob
import hashlib
import os
import posixpath
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from batchwell.config.roots import Roots
from batchwell.data import pictures, recordings
from batchwell.errors import InputError
from batchwell.files.input import saved_datasets
from batchwell.files.input.readers.formats import TABLES, suffix_of
from batchwell.files.plan import Plan
from batchwell.storage import contents
from batchwell.storage.places import Info, Place

# What file managers, Spark, Excel and earlier jobs leave in a folder.
_IGNORED_STARTS = (".", "_SUCCESS", "_metadata", "_common_metadata", "_temporary", "__MACOSX", "~$")
_IGNORED_ENDS = (
    "Thumbs.db",
    "desktop.ini",
    ".manifest.json",
    ".errors.jsonl",
    ".digests",
    ".partial",
)
# Metadata that changes whenever a file does. The first key that the store gives is used.
_STAMPS = ("ETag", "etag", "md5Hash", "mtime", "LastModified", "last_modified", "updated")


class Entry(NamedTuple):
    path: str
    size: int
    stamp: str


class Listing:
    def __init__(
        self,
        plan: Plan,
        output: Place,
        roots: Roots | None,
        note: Callable[[str], None],
        transcribes: Callable[[], bool],
    ) -> None:
        self._plan, self._roots, self._output = plan, roots, output
        self._output_paths = (f"{output.path}/", f"{Place.at(plan.output).path}/")
        places = list(map(Place.at, plan.input))
        if len({(type(place.fs), place.path[:1] == "/") for place in places}) > 1:
            raise InputError("The inputs must all be on one kind of storage.")
        self._folders: list[str] = []
        entries = [entry for place in places for entry in self._entries(place)]
        self.folder = places[0].with_path(_common_folder(self._folders))
        """The folder that file names, and paths in the rows, are relative to."""
        self.is_one_file = [entry.path for entry in entries] == [places[0].path]
        is_recording = [suffix_of(entry.path) in recordings.SUFFIXES for entry in entries]
        # Recordings lie beside their transcripts, and photos beside videos. The model decides.
        has_recordings = any(is_recording) and not plan.format
        self._are_recordings = has_recordings and (all(is_recording) or transcribes())
        self.has_file_rows = self._has_file_rows(entries)
        self.entries = self._of_one_kind(entries, note)

    def name(self, entry: Entry) -> str:
        return entry.path.removeprefix(self.folder.path).lstrip("/")

    def fingerprint(self) -> str:
        """A digest of the files' bytes if a second read is cheap, or else of their stamps."""
        is_cheap = self.folder.is_local and not self.has_file_rows and self._plan.limit is None
        digest = hashlib.sha256()
        for entry in self.entries:
            name, stamp = self.name(entry), entry.stamp
            name = suffix_of(name) if self.is_one_file else name  # A lone file may be renamed.
            if is_cheap:
                with self.folder.with_path(entry.path).reader() as file:
                    stamp = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
            digest.update(os.fsencode(f"{name}\0{entry.size}\0{stamp}\0"))
        return f"{'bytes' if is_cheap else 'stamps'}:{digest.hexdigest()}"

    def require_unchanged(self, entry: Entry) -> None:
        place = self.folder.with_path(entry.path)
        if entry_of(entry.path, place.info() or {}) != entry:
            raise InputError(f"{place} changed while it was being read.")

    def _entries(self, place: Place) -> Iterator[Entry]:
        self._admit(place)
        real = os.path.realpath(place.path) if place.is_local else place.location
        if f"{real}/".startswith(f"{self._output.location}/"):
            raise InputError(f"{place} is both the input and the output. Name another output.")
        info = place.info()
        if info and info["type"] != "directory":
            if info["type"] != "file":
                raise InputError(f"{place} is not a file. To read a pipe, give - and pipe it in.")
            self._folders.append(place.parent.path)
            yield entry_of(place.path, info)
            return
        folder = place
        while info is None and glob.has_magic(folder.path):
            folder = folder.parent
        if info is None and folder is place:
            raise InputError(f"There is no file or folder {place}.")
        self._admit(folder)
        self._folders.append(folder.path)
        with place.reaching("list"):
            found = (place.fs.find if info else place.fs.glob)(place.path, detail=True)
        drops_rows = self._plan.update or self._plan.table is not None
        if drops_rows and place.is_local and (info or "**" in place.path):
            _require_readable(folder.path)
        if any("/_delta_log/" in path for path in found):
            raise InputError(
                f"{place} is a Delta table, with old rows in its files. Export it first."
            )
        paths = [path for path in found if self._is_wanted(path, found[path], folder)]
        if not paths:
            raise InputError(
                f"There are no files in {place}." if info else f"No file matches {place}."
            )
        files = list(map(place.with_path, sorted(paths)))
        for file in files:
            self._admit(file)
        has_shards = self._plan.format in (None, "arrow")
        for file in saved_datasets.with_shards(files) if has_shards else files:
            info = found[file.path]
            yield entry_of(file.path, (info.get("islink") and file.info()) or info)

    def _is_wanted(self, path: str, info: Info, folder: Place) -> bool:
        parts = PurePosixPath(path.removeprefix(folder.path)).parts
        is_ignored = any(p.startswith(_IGNORED_STARTS) or p.endswith(_IGNORED_ENDS) for p in parts)
        is_output = f"{path}/".startswith(self._output_paths)
        is_file = info["type"] != "directory" and not path.endswith("/")
        return is_file and not is_ignored and not is_output

    def _admit(self, place: Place) -> None:
        if self._roots:
            self._roots.require(place.location)

    def _has_file_rows(self, entries: list[Entry]) -> bool:
        if self._plan.format:
            return self._plan.format == "files"
        suffixes = {suffix_of(entry.path) for entry in entries}
        is_media = self._are_recordings or _are_pictures(entries)
        return is_media or not (self.is_one_file or suffixes & TABLES.keys())

    def _of_one_kind(self, entries: list[Entry], note: Callable[[str], None]) -> list[Entry]:
        """Keep the first kind of file that the input has. The rest are labels or notes."""
        if self._plan.format or self.is_one_file:
            return entries
        tables = {suffix for suffix, format in TABLES.items() if format != "arrow"}
        if tables.isdisjoint(suffix_of(entry.path) for entry in entries):
            tables = set(TABLES)  # Beside other tables, an Arrow file is often a copy of one.
        kinds = {
            "recordings": recordings.SUFFIXES if self._are_recordings else set(),
            "images": pictures.SUFFIXES if _are_pictures(entries) else set(),
            "tables": tables,
            "texts": contents.TEXT_SUFFIXES,
        }
        for kind, suffixes in kinds.items():
            others = [entry for entry in entries if suffix_of(entry.path) not in suffixes]
            if len(others) == len(entries):
                continue
            example = others and self.name(others[0])
            rivals = sum(suffix_of(entry.path) in tables for entry in others)
            kept = len(entries) - len(others)
            are_few = len(others) > max(len(entries) // 2, 3) or rivals >= kept
            if are_few and kind != "recordings":
                raise InputError(
                    f"The input has a few {kind} among other files, such as {example}. "
                    "Choose with a pattern such as '*.txt', or give --format."
                )
            if others:
                note(f"Files that are not {kind} were skipped: {len(others):,}, as {example}.")
            if kind == "texts":
                note("Each file is one row. For a row on each line, give --format lines.")
            return [entry for entry in entries if suffix_of(entry.path) in suffixes]
        return entries


def _are_pictures(entries: list[Entry]) -> bool:
    suffixes = [suffix_of(entry.path) for entry in entries]
    rivals = sum(suffix in TABLES or suffix in contents.TEXT_SUFFIXES for suffix in suffixes)
    found = [suffix for suffix in suffixes if suffix in pictures.SUFFIXES]
    return len(found) > rivals or not pictures.COMMON.isdisjoint(found)


def entry_of(path: str, info: Info) -> Entry:
    stamp = next((info[key] for key in _STAMPS if key in info), "")
    return Entry(path, info.get("size") or 0, str(stamp))


def _common_folder(folders: list[str]) -> str:
    # commonpath would fold the two slashes of an https:// path.
    return folders[0] if len(set(folders)) == 1 else posixpath.commonpath(folders)


def _require_readable(folder: str) -> None:
    """fsspec passes over a folder that it cannot read, whose files would then count as gone."""

    def refuse(error: OSError) -> None:
        raise InputError(
            f"Cannot list {error.filename}: {error.strerror}. Its files would be dropped from the "
            "output. Make it readable, or name the other folders."
        )

    for _, inner, _ in os.walk(folder, onerror=refuse):
        inner[:] = [n for n in inner if not n.startswith(_IGNORED_STARTS) and n != "lost+found"]
