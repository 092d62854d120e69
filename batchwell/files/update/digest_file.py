"""OUTPUT.digests, by which a later job knows the inputs of an output that does not hold them.

It has a line of JSON, the `_Header`, and then a `_RECORD` for each row of the output.
"""

import hashlib
from collections.abc import Iterable
from typing import BinaryIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwell.data.formats import Format
from batchwell.errors import WireError
from batchwell.files.arrow import cells
from batchwell.files.arrow.tables import DIGEST, ERROR, TRUNCATED
from batchwell.files.update.digests import SIZE
from batchwell.storage.places import Place

VERSION = 1

_RECORD = np.dtype([("digest", f"V{SIZE}"), ("truncated", "i1")])
"""The digest is all zeros if the row has none or failed. Then comes 1, 0, or -1 for unknown."""


class _Header(msgspec.Struct):
    version: int
    job: str
    output: str
    """The SHA-256 of its bytes. Digests go by position, so they are of no use once it is edited."""


_FORMAT = Format("file of digests", VERSION, _Header)


def write(place: Place, job: str, output: list[Place], parts: Iterable[pa.Table]) -> None:
    with place.writer() as file:
        file.write(msgspec.json.encode(_Header(VERSION, job, _fingerprint(output))) + b"\n")
        for part in parts:
            # The output may not show that a row has failed: a lone CSV column has an empty text.
            digests = pc.if_else(part[ERROR].is_null(), part[DIGEST], None)
            digests = cells.plain(digests).fill_null(bytes(SIZE)).cast(pa.binary(SIZE))
            records = np.empty(len(part), _RECORD)
            records["digest"] = np.frombuffer(digests.buffers()[1], f"V{SIZE}", len(part))
            records["truncated"] = part[TRUNCATED].cast(pa.int8()).fill_null(-1)
            file.write(records.tobytes())


def is_of(file: BinaryIO, job: str, output: list[Place]) -> bool:
    """Reads the header. Whether that job wrote the file, for the output as it is now."""
    header = _FORMAT.load(file.readline())
    return header.job == job and header.output == _fingerprint(output)


def read(file: BinaryIO, rows: int) -> dict[str, pa.Array]:
    """`DIGEST` and `TRUNCATED` for the next rows."""
    if len(data := file.read(rows * _RECORD.itemsize)) < rows * _RECORD.itemsize:
        raise WireError("The output's file of digests is cut short. Delete it, and try again.")
    records, none = np.frombuffer(data, _RECORD), bytes(SIZE)
    digests = [None if digest == none else digest for digest in records["digest"].tolist()]
    truncated = pa.array(records["truncated"] == 1, mask=records["truncated"] < 0)
    return {DIGEST: pa.array(digests, pa.binary()), TRUNCATED: truncated}


def _fingerprint(files: list[Place]) -> str:
    digest = hashlib.sha256()
    for place in files:
        with place.reader() as file:
            hashlib.file_digest(file, lambda: digest)  # type: ignore[call-overload]
    return digest.hexdigest()
