"""Keeps on disk the fragments of an input that can be read only once, to read them again."""

import tempfile
from collections.abc import Generator, Iterable, Iterator

import pyarrow as pa


class Spool:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._count = 0

    def fill(self, fragments: Iterable[pa.Table]) -> Iterator[pa.Table]:
        for fragment in fragments:
            with pa.ipc.new_stream(self._file, fragment.schema) as stream:
                stream.write(fragment)
            self._count += 1
            yield fragment

    def replay(self) -> Generator[pa.Table, None, None]:
        self._file.seek(0)
        for _ in range(self._count):
            yield pa.ipc.open_stream(self._file).read_all()

    def close(self) -> None:
        self._file.close()
