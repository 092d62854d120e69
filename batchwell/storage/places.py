"""A file or folder, here or in an object store. Whatever fails in one is a `StorageError`."""

import io
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import fsspec

from batchwell.config.roots import is_local
from batchwell.errors import BatchwellError, InputError, StorageError

Info = dict[str, Any]

_HOST = r"(?:\[[^\]@/?]*\]|[^:@/?,\[]*)(?::\d*)?"
_SETTING = r"[\w%]+=[^&=]*"
POSTGRES_URL = re.compile(
    r"(?P<scheme>[\w+]+://)(?:(?P<user>[^:@/?]*)(?::[^@/]*)?@)?(?![^/]*@)"
    rf"(?P<database>{_HOST}(?:,{_HOST})*(?:/[^@?]*)?)(?:\?(?:{_SETTING}(?:&{_SETTING})*)?)?"
)
"""libpq would take part of the password in any other for a host or a setting, and show it."""
BAD_POSTGRES_URL = (
    "A Postgres URL is postgresql://USER:PASSWORD@HOST:PORT/DATABASE?NAME=VALUE, with libpq's "
    "names. In a password, write % as %25, @ as %40, / as %2F, & as %26, = as %3D and a space as "
    "%20, or put it in PGPASSWORD or ~/.pgpass."
)

_BUFFER_BYTES = 2**16
# s3fs would hold 50 MB for each open file.
_REMOTE_BLOCK_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Place:
    fs: Any
    path: str
    is_local: bool

    @classmethod
    def at(cls, location: str) -> Self:
        if is_local(location):
            return cls(fsspec.filesystem("file"), absolute(location).rstrip("/") or "/", True)
        try:
            fs, path = fsspec.core.url_to_fs(location)
        except (ImportError, ValueError) as error:
            raise InputError(f"Cannot open {shown(location)}: {error}") from None
        return cls(fs, path.rstrip("/"), False)

    @property
    def location(self) -> str:
        return self.path if self.is_local else self.fs.unstrip_protocol(self.path)

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    @property
    def parent(self) -> "Place":
        return self.with_path(self.path.rpartition("/")[0] or "/")

    def __str__(self) -> str:
        return shown(self.location)

    def __truediv__(self, name: str) -> "Place":
        return self.with_path(f"{self.path.rstrip('/')}/{name}")

    def with_path(self, path: str) -> "Place":
        return Place(self.fs, path, self.is_local)

    def info(self) -> Info | None:
        with self.reaching("read"), suppress(FileNotFoundError, NotADirectoryError):
            self.fs.invalidate_cache()
            return self.fs.info(self.path)
        return None

    def names(self) -> list[str]:
        """What lies directly in this folder."""
        with self.reaching("list"), suppress(FileNotFoundError):
            self.fs.invalidate_cache()
            return [path.rpartition("/")[2] for path in self.fs.ls(self.path, detail=False)]
        return []

    def sizes(self) -> dict[str, int]:
        """The bytes of each file below this folder, at any depth, by its path from here."""
        with self.reaching("list"), suppress(FileNotFoundError):
            self.fs.invalidate_cache()
            found = self.fs.find(self.path, detail=True)
            return {path[len(self.path) + 1 :]: info["size"] for path, info in found.items()}
        return {}

    def modified_at(self) -> float | None:
        with self.reaching("read"), suppress(FileNotFoundError):
            return self.fs.modified(self.path).timestamp()
        return None

    def reader(self) -> BinaryIO:
        return io.BufferedReader(_File(self, "rb"), _BUFFER_BYTES)

    def read(self, start: int | None = None) -> bytes:
        with self.reaching("read"):
            return self.fs.cat_file(self.path, start=start)

    def writer(self) -> BinaryIO:
        """Once it is closed, the bytes outlast a power cut."""
        return io.BufferedWriter(_File(self, "wb"), _BUFFER_BYTES)

    def put(self, data: Any, is_shared: bool = False) -> None:
        """The file has all of these bytes, or stays as it was.

        If it `is_shared`, others may put it at the same moment, so each needs a draft of its own.
        """
        if not self.is_local:
            with self.reaching("write"):
                self.fs.pipe_file(self.path, bytes(data))
            return
        own = f".{secrets.token_hex(4)}" if is_shared else ""
        staged = self.with_path(f"{self.path}{own}.draft")
        try:
            with staged.writer() as file:
                file.write(data)
            staged.move_to(self)
        except StorageError:
            with suppress(StorageError):  # On a full disk, each try would leave another draft.
                staged.remove()
            raise

    def put_first(self, data: bytes) -> None:
        """As `put`, unless the file exists. On a disk, its writers must share a lock."""
        if self.info():
            return
        if self.is_local:
            self.put(data, is_shared=True)
            return
        try:
            with self.reaching("write"):
                self.fs.pipe_file(self.path, data, mode="create")
        except StorageError:
            if not self.info():  # Stores differ in how they say that another was first.
                raise

    def make_folder(self) -> None:
        if self.is_local:
            with self.reaching("make"):
                Path(self.path).mkdir(parents=True, exist_ok=True)

    def move_to(self, target: "Place") -> None:
        with target.reaching("write"):
            if not self.is_local:
                self.fs.copy([self.path], [target.path])  # As lists, they are no patterns.
                self.fs.rm_file(self.path)
                return
            Path(self.path).replace(target.path)
            folder = os.open(target.parent.path, os.O_RDONLY)
            with suppress(OSError):  # Some network file systems cannot.
                os.fsync(folder)
            os.close(folder)

    def remove(self) -> None:
        """Delete the file, or the folder and all that is in it."""
        if (info := self.info()) is None:
            return
        with self.reaching("remove"), suppress(FileNotFoundError):
            if info["type"] != "directory" or info.get("islink"):
                self.fs.rm_file(self.path)
                return
            for name in self.names():
                (self / name).remove()
            if self.is_local:
                self.fs.rmdir(self.path)

    @contextmanager
    def reaching(self, verb: str) -> Iterator[None]:
        try:
            yield
        except BatchwellError:
            raise
        except Exception as error:  # Each store's library has errors of its own.
            cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
            cause = cause.replace(self.location, str(self)).rstrip(".")
            raise StorageError(f"Cannot {verb} {self}: {cause}.") from error


class _File(io.RawIOBase):
    """Tells a failure of the storage from one of whatever parses the bytes."""

    def __init__(self, place: Place, mode: str) -> None:
        self._place, self._verb = place, "read" if mode == "rb" else "write"
        self._file: Any = None
        with place.reaching(self._verb):
            if place.is_local:
                self._file = io.FileIO(place.path, mode)
            else:
                self._file = place.fs.open(place.path, mode, block_size=_REMOTE_BLOCK_BYTES)

    def readable(self) -> bool:
        return self._verb == "read"

    def writable(self) -> bool:
        return self._verb == "write"

    def seekable(self) -> bool:
        return self.readable() and self._file.seekable()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def readinto(self, buffer: Any) -> int:
        with self._place.reaching("read"):
            return self._file.readinto(buffer)

    def write(self, data: Any) -> int:
        with self._place.reaching("write"):
            return self._file.write(data)

    def close(self) -> None:
        file, self._file = self._file, None
        super().close()
        if file is not None:
            with self._place.reaching(self._verb), file:
                if self.writable() and self._place.is_local:
                    os.fsync(file.fileno())

    def abandon(self) -> None:
        file, self._file = self._file, None
        super().close()
        if file is None:
            return
        with self._place.reaching("write"):
            if self._place.is_local:
                file.close()
            else:
                file.closed = True  # fsspec would finish the upload when the file is collected.
                file.discard()


def abandon(writer: Any) -> None:
    """Close what `Place.writer` gave, without finishing it. A local file stays, cut short."""
    writer.raw.abandon()


def absolute(location: str) -> str:
    """The same place from any working directory. A last "/" stays, as it asks for a folder."""
    if not is_local(location):
        return location
    path = Path(location.removeprefix("file://")).expanduser().absolute()
    if ".." in path.parts:
        path = path.resolve()  # After a link, ".." is not the folder that the path shows.
    return str(path) + "/" * location.endswith("/")


def is_postgres(location: str) -> bool:
    """SQLAlchemy's URLs, such as postgresql+psycopg://, count too."""
    return bool(re.match(r"postgres(ql)?(\+\w+)?://", location, re.IGNORECASE))


def shown(location: str) -> str:
    """Without a URL's password, or the query in which a signed link has its key."""
    if is_local(location):
        return os.fsencode(location).decode(errors="replace")
    if is_postgres(location):
        if not (url := POSTGRES_URL.fullmatch(location)):
            return "postgresql://..."
        return url["scheme"] + (f"{url['user']}@" if url["user"] else "") + url["database"]
    location = re.sub(r"://[^/]*:[^/]*@", "://", location)
    return location.partition("?")[0] if location.startswith("http") else location
