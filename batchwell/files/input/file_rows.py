"""Rows that are paths: the model gets each file's contents, read here or by its own worker."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from batchwell.config.roots import Roots, is_local
from batchwell.data import recordings
from batchwell.data.wire import FileName
from batchwell.errors import InputError
from batchwell.files.input.readers.formats import suffix_of
from batchwell.files.plan import Plan
from batchwell.storage import contents
from batchwell.storage.places import Place

AT_ONCE = 16

_Row = str | bytes | FileName | InputError | None


class FileRows:
    def __init__(self, folder: Place, plan: Plan, roots: Roots | None) -> None:
        self._folder, self._plan, self._roots = folder, plan, roots
        self._readers = ThreadPoolExecutor(AT_ONCE)
        self.at_once = 1
        """How many to load next. Recordings go one at a time, as each may fill a section."""

    def load(self, paths: list[Any]) -> list[_Row]:
        """A row for each path. A file that cannot be read has its error in its place."""
        self.at_once = 1 if suffix_of(str(paths[-1])) in recordings.SUFFIXES else AT_ONCE
        is_remote = not self._folder.is_local or not all(is_local(str(path)) for path in paths)
        is_slow = is_remote and not self._plan.by_reference
        return list(self._readers.map(self._row, paths) if is_slow else map(self._row, paths))

    def _row(self, path: Any) -> _Row:
        if not isinstance(path, str | None):
            return InputError(f"A path is text, not {type(path).__name__}.")
        if not path:
            return None
        is_whole = not is_local(path) or path.startswith(("/", "file://"))
        location = path if is_whole else (self._folder / path).location
        encoding = contents.encoding_of(path, self._plan.encoding)
        if self._plan.by_reference:
            return FileName(location, encoding)
        try:
            location = self._roots.require(location) if self._roots else location
            return contents.read(Place.at(location), encoding)
        except InputError as error:
            return error
